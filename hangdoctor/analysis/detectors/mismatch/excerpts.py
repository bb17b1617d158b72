"""A mismatch that the histories do not show, since it is overwritten or inside a batch. Excerpts of call logs do."""

from msgspec.structs import replace

from hangdoctor.analysis.align.group import SharedGroup
from hangdoctor.analysis.align.job import Job
from hangdoctor.model.operations import Excerpt, Group
from hangdoctor.model.snapshot import Process


def _is_on_record(group: SharedGroup, excerpts: dict[int, Excerpt]) -> bool:
    return all(excerpt.seq_in_history in group.collectives[n] for n, excerpt in excerpts.items())


def _are_aligned(group: SharedGroup, excerpts: dict[int, Excerpt]) -> bool:
    """Sends from C++ move the backend's positions unequally, and the history may not show them."""
    if len({(each.is_recorded, each.calls[-1].seq) for each in excerpts.values()}) > 1:
        return False
    first = next(iter(excerpts.values()))
    recorder_agrees = first.recorded_seq and all(each.recorded_seq == first.recorded_seq for each in excerpts.values())
    may_have_drifted = any(group.views[number].numbering == "recorder" for number in excerpts)
    counts_agree = all(each.count == first.count for each in excerpts.values()) and (
        first.count or not may_have_drifted
    )
    return bool(first.is_recorded or recorder_agrees or counts_agree)


def _at_that_time(process: Process, excerpt: Excerpt | None, view: Group | None) -> Process:
    """Its members are job ranks already. The digests of call sites are left out, as they cover what came later."""
    groups = [replace(view, digest_stride=0, digest=(), membership=None, numbering="either")] if view else []
    operations = excerpt.calls if excerpt else []
    return replace(process, groups=groups, operations=operations, left_out=None, links=[], setup_calls=[])


def replayed(job: Job, group: SharedGroup) -> tuple[Job, SharedGroup, int] | None:
    """The job and the group with the excerpts as their histories, and the position at which those end."""
    excerpts = {n: view.excerpt for n, view in group.comparable.items() if view.excerpt and view.excerpt.calls}
    if len(excerpts) < 2 or _is_on_record(group, excerpts) or not _are_aligned(group, excerpts):
        return None
    earlier = {n: _at_that_time(rank.process, excerpts.get(n), group.views.get(n)) for n, rank in job.ranks.items()}
    then = Job(replace(job.snapshot, processes=list(earlier.values()), nodes=[]))
    number, excerpt = next(iter(excerpts.items()))
    return then, then.ranks[number].groups[group.views[number].id], excerpt.calls[-1].seq or 0
