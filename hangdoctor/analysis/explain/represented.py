"""Extends what was found of the representatives of a large job to the ranks that they stand for."""

from typing import Any

from msgspec import Struct, structs

from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.candidate import Outvoted
from hangdoctor.analysis.resolve.notes import NotesDiffer
from hangdoctor.model.rank_classes import with_represented

RANK_LISTS = ("ranks", "others", "callers", "waiting", "awaited", "needed", "finished", "only_on", "readers")
"""The fields that list the ranks of which something was found. A test knows every other list of numbers."""


def extended(job: Job, value: Any, scope: frozenset[int] = frozenset()) -> Any:
    """Of a finding, a fact, or a sequence of them. Culprits stay as they are, since each needs its own evidence."""
    classes = job.snapshot.rank_classes
    if isinstance(value, NotesDiffer):  # the ranks of a class may have noted other values
        return value
    if isinstance(value, Outvoted):
        are_all_voters = value.voters == len(scope)
        more = len(with_represented(scope.difference(value.ranks), classes)) + len(value.ranks) - len(scope)
        return Outvoted(value.ranks, value.majority + more, value.voters + more) if are_all_voters else value
    if isinstance(value, list | tuple):
        return type(value)(extended(job, item, scope) for item in value) if _holds(value, Struct) else value
    if not isinstance(value, Struct):
        return value
    changes = {
        name: type(held)(with_represented(held, classes))
        if name in RANK_LISTS and _holds(held, int)
        else extended(job, held, scope)
        for name, held in structs.asdict(value).items()
    }
    return structs.replace(value, **changes)


def _holds(value: object, kind: type) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kind)
