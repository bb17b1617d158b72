"""What became of a mismatched call in an NCCL trace with no kernel events. Such a trace does not show a call's end."""

from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.detectors.mismatch.attribution import Operations
from hangdoctor.analysis.graph.wait_graph import WaitGraph

_HOST_AHEAD_NS = 1_000_000_000


def are_unseen(calls: Operations) -> bool:
    return all(call.source == "nccl" and call.state == "unknown" for call in calls.values())


def _last_call_ns(rank: Rank) -> int:
    return next(op.entered_ns for op in reversed(rank.process.operations) if op.source == "nccl")


def _exit_role(graph: WaitGraph, number: int) -> str | None:
    return graph.exits[number].role if number in graph.exits else None


def have_ended(graph: WaitGraph, calls: Operations) -> bool:
    """What followed shows it, because a host soon stops when its device does."""
    return all(
        _last_call_ns(graph.job.ranks[n]) - call.entered_ns >= _HOST_AHEAD_NS or _exit_role(graph, n) == "clean"
        for n, call in calls.items()
    )


def hold_up_job(graph: WaitGraph, calls: Operations) -> bool:
    """A job with long steps is silent after its calls too, so silence counts only at the threshold."""
    job = graph.job
    if any(_exit_role(graph, number) not in (None, "clean") for number in calls):
        return True
    ranks = [job.ranks[number] for number in calls]
    is_silent = all(job.age_s(rank, _last_call_ns(rank)) >= job.threshold_s(rank) for rank in ranks)
    return not have_ended(graph, calls) and (is_silent or not job.coverage.is_live)
