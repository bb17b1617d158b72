"""What became of a mismatched call whose end nothing shows.

That is a call in an NCCL trace with no kernel events, or one whose Work the job has dropped without a wait.
"""

from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.detectors.mismatch.attribution import Operations
from hangdoctor.analysis.graph.wait_graph import WaitGraph
from hangdoctor.model.operations import Operation

_HOST_AHEAD_NS = 1_000_000_000


def _is_unseen(call: Operation) -> bool:
    is_dropped = call.source == "python" and not call.awaited
    return call.state == "unknown" and (call.source == "nccl" or is_dropped)


def are_unseen(calls: Operations) -> bool:
    unfinished = [call for call in calls.values() if call.state != "finished"]
    return bool(unfinished) and all(map(_is_unseen, unfinished))


def _last_call_ns(rank: Rank) -> int:
    return rank.process.operations[-1].entered_ns


def _exit_role(graph: WaitGraph, number: int) -> str | None:
    return graph.exits[number].role if number in graph.exits else None


def have_gone_on(graph: WaitGraph, calls: Operations) -> bool:
    return all(
        _last_call_ns(graph.job.ranks[n]) - call.entered_ns >= _HOST_AHEAD_NS or _exit_role(graph, n) == "clean"
        for n, call in calls.items()
    )


def have_ended(graph: WaitGraph, calls: Operations) -> bool:
    """A host soon stops when its device does. But it can go on for ever beside a Work that it has dropped."""
    return all(call.source == "nccl" for call in calls.values()) and have_gone_on(graph, calls)


def hold_up_job(graph: WaitGraph, calls: Operations) -> bool:
    """A job with long steps is silent after its calls too, so silence counts only at the threshold."""
    job = graph.job
    if any(_exit_role(graph, number) not in (None, "clean") for number in calls):
        return True
    ranks = [job.ranks[number] for number in calls]
    is_silent = all(job.age_s(rank, _last_call_ns(rank)) >= job.threshold_s(rank) for rank in ranks)
    return not have_gone_on(graph, calls) and (is_silent or not job.coverage.is_live)
