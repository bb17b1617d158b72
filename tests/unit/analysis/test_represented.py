"""A finding of a large job lists the ranks that were not read, in every field that is about them."""

from typing import get_args

from msgspec import Struct, structs

from hangdoctor.analysis.explain.represented import RANK_LISTS
from hangdoctor.analysis.facts import Fact
from hangdoctor.analysis.wording.lines import words
from hangdoctor.model.diagnosis import Finding

NOT_RANKS = {"shape", "elements", "numbers", "busy_percent", "power_w", "power_limit_w", "culprit_pids"}
MEMBERSHIPS = {"group_ranks", "communicator_ranks", "new_ranks", "world_ranks"}
NEED_OWN_EVIDENCE = {"culprits", "culprit_hosts", "failed_ranks", "unseen", "ranks_without_dump"}


def lists_of_numbers(kind):
    if isinstance(kind, type) and not get_args(kind) and issubclass(kind, Struct):
        for field in structs.fields(kind):
            if any(int in get_args(each)[:1] for each in (field.type, *get_args(field.type)) if is_sequence(each)):
                yield field.name
            yield from lists_of_numbers(field.type)
    for inner in get_args(kind):
        yield from lists_of_numbers(inner)


def is_sequence(kind):
    return getattr(kind, "__origin__", None) in (list, tuple)


def test_every_list_of_numbers_is_known_to_be_extended_or_not():
    """If a new field lists the ranks of which something was found, add its name to RANK_LISTS. If not, add it here."""
    kinds = [Finding, *(kind for kind in words.registry if issubclass(kind, Fact))]
    names = {name for kind in kinds for name in lists_of_numbers(kind)}
    assert names - NOT_RANKS - MEMBERSHIPS - NEED_OWN_EVIDENCE == set(RANK_LISTS)
