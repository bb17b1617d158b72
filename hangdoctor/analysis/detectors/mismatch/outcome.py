"""What became of mismatched calls: whether they completed, and whether they hold up the job."""

from typing import NamedTuple

from hangdoctor.analysis.align.activity import waits_for_input
from hangdoctor.analysis.align.group import SharedGroup
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.align.work import work_of
from hangdoctor.analysis.detectors.mismatch.attribution import Operations
from hangdoctor.analysis.graph.wait_graph import WaitGraph
from hangdoctor.analysis.graph.waits import Wait
from hangdoctor.model.operations import Operation

_HOST_AHEAD_NS = 1_000_000_000
_SOON_AFTER = 8  # operations
_PASSING_S = 5.0


class Outcome(NamedTuple):
    has_completed: bool
    holds_up_job: bool


def _last_call_ns(rank: Rank) -> int:
    return rank.process.operations[-1].entered_ns if rank.process.operations else 0


def _exit_role(graph: WaitGraph, number: int) -> str | None:
    return graph.exits[number].role if number in graph.exits else None


def _has_crashed(graph: WaitGraph, calls: Operations) -> bool:
    return any(_exit_role(graph, number) not in (None, "clean") for number in calls)


def _have_gone_on(graph: WaitGraph, calls: Operations) -> bool:
    return all(
        _last_call_ns(graph.job.ranks[n]) - call.entered_ns >= _HOST_AHEAD_NS or _exit_role(graph, n) == "clean"
        for n, call in calls.items()
    )


def _has_fallen_silent(job: Job, rank: Rank, call: Operation, at_least_s: float) -> bool:
    """A job with long steps is silent after its calls too, so silence counts only at the threshold."""
    process, threshold_s = rank.process, max(at_least_s, job.threshold_s(rank))
    since_ns = max(_last_call_ns(rank), process.leaving_ns)
    if call.source == "nccl" and rank.coverage.calls_from_native_thread:
        return job.age_s(rank, since_ns) >= threshold_s  # it spins while it waits for its device, which looks like work
    if waits_for_input(job, rank):
        return False
    if work_of(job, rank):
        return job.age_s(rank, since_ns) >= max(threshold_s, job.snapshot.thresholds.busy_after_s)
    return job.age_s(rank, max(since_ns, process.excused_ns)) >= threshold_s


def _have_fallen_silent(graph: WaitGraph, calls: Operations, at_least_s: float = 0) -> bool:
    job, have_all_finished = graph.job, all(_exit_role(graph, number) == "clean" for number in calls)
    are_silent = (_has_fallen_silent(job, job.ranks[number], call, at_least_s) for number, call in calls.items())
    return not have_all_finished and (not job.coverage.is_live or all(are_silent))


def _is_only_traced(call: Operation) -> bool:
    """Nothing shows the end of a call in an NCCL trace with no kernel events."""
    return call.source == "nccl" and call.state == "unknown"


def _of_traced(graph: WaitGraph, calls: Operations) -> Outcome:
    """A host soon stops when its device does."""
    have_gone_on = _have_gone_on(graph, calls)
    has_completed = have_gone_on and all(call.source == "nccl" for call in calls.values())
    has_stopped = not have_gone_on and _have_fallen_silent(graph, calls)
    return Outcome(has_completed, has_stopped or _has_crashed(graph, calls))


def _is_left_running(call: Operation) -> bool:
    """The job has issued it asynchronously and has not waited for it. It may have dropped its Work."""
    return call.source == "python" and call.state in ("issued", "unknown") and not call.awaited


def _have_stopped_at(graph: WaitGraph, group: SharedGroup, open_calls: Operations) -> bool:
    """A job can run on beside an asynchronous call, and is then in some other operation whenever it is looked at."""

    def is_held_up(wait: Wait, call: Operation) -> bool:
        is_stuck_behind_it = not wait.needs.missing and graph.age_s(wait) >= _PASSING_S
        return wait.failed or wait.call.entered_ns <= call.entered_ns or is_stuck_behind_it

    waits = ((wait, call) for n, call in open_calls.items() for wait in graph.waits[n] if wait.group is group)
    if _has_crashed(graph, open_calls) or any(is_held_up(wait, call) for wait, call in waits):
        return True
    may_have_finished = all(call.state in ("unknown", "finished") for call in open_calls.values())
    if may_have_finished and _have_gone_on(graph, open_calls):
        return False
    # No wait is seen, so only a long silence suggests that the ranks poll for it, or wait for their devices.
    return _have_fallen_silent(graph, open_calls, graph.job.threshold_with_no_waiter_s)


def _is_passing(graph: WaitGraph, wait: Wait, seq: int) -> bool:
    """A job that has gone far beyond the mismatch is in some operation whenever it is looked at."""
    is_far_beyond = wait.operation is not None and (wait.operation.seq or 0) > seq + _SOON_AFTER
    is_running = wait.rank.coverage.was_inspected and not wait.failed
    return is_far_beyond and is_running and graph.age_s(wait) < _PASSING_S


def _led_to_trouble(graph: WaitGraph, group: SharedGroup, seq: int, calls: Operations) -> bool:
    waits = (wait for number in calls for wait in graph.waits[number] if wait.group is group)
    is_stuck = any(not wait.needs.missing and not _is_passing(graph, wait, seq) for wait in waits)
    return is_stuck or _has_crashed(graph, calls)


def of_recorded(graph: WaitGraph, group: SharedGroup, seq: int, calls: Operations, aspect: str | None) -> Outcome:
    """Of calls in the ranks' histories, which differ in that aspect."""
    unfinished = [call for call in calls.values() if call.state != "finished"]
    if unfinished and all(map(_is_only_traced, unfinished)):
        return _of_traced(graph, calls)
    has_failed = any(wait.failed and wait.call is calls[number] for number in calls for wait in graph.waits[number])
    if unfinished or has_failed:
        are_unawaited = all(_is_left_running(call) or _is_only_traced(call) for call in unfinished)
        may_run_on = are_unawaited or _have_gone_on(graph, calls)
        return Outcome(False, not may_run_on or _have_stopped_at(graph, group, calls))
    keeps_ranks_in_step = aspect == "reduce op"
    return Outcome(True, not keeps_ranks_in_step and _led_to_trouble(graph, group, seq, calls))


def of_logged(graph: WaitGraph, group: SharedGroup, calls: Operations) -> Outcome:
    """Of calls that only the excerpts of call logs show."""
    unfinished = ((n, call) for n, call in calls.items() if call.state not in ("finished", "unknown"))
    open_calls = {number: call for number, call in unfinished if not graph.job.ranks[number].has_finished}
    return Outcome(not open_calls, bool(open_calls) and _have_stopped_at(graph, group, open_calls))
