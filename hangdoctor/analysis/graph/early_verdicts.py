"""Faults that will not end by themselves. They need only a short confirmation, and not the whole threshold.

Each rule asks for proof that the job will still be stuck at the threshold. Without that proof, the threshold holds.
"""

from collections.abc import Collection

from hangdoctor.analysis.align import activity, baseline
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.align.steady_loop import loop_thread
from hangdoctor.analysis.align.wakeups import all_stay_asleep, no_thread_can_wake
from hangdoctor.analysis.graph.wait_graph import WaitGraph
from hangdoctor.analysis.graph.waits import Wait
from hangdoctor.model.operations import POINT_TO_POINT
from hangdoctor.model.snapshot import LASTING_STOP_CONFIRMATIONS, SHORTEST_DEFAULT_STALL_S, USAGE_WINDOW_S


def _is_confirmed(job: Job, age_s: float) -> bool:
    return 0 < job.snapshot.thresholds.confirm_after_s <= age_s


def _is_fully_recorded(rank: Rank) -> bool:
    return rank.coverage.has_python_waits and not (rank.process.incomplete or rank.has_ended or rank.process.gil_held)


def _has_a_timeout_of_its_own(job: Job, rank: Rank) -> bool:
    return bool(job.phase_timeout_s(rank) or job.allowance_s(rank)) or any(p.idle for p in rank.process.phases)


def _may_get_a_callback(rank: Rank) -> bool:
    """The future of an unfinished operation runs its callbacks on one of torch's threads."""
    return any(op.awaited and op.state in ("issued", "unknown") for op in rank.process.operations)


def _cannot_leave(job: Job, wait: Wait) -> bool:
    """Only its peers can end the wait."""
    rank, op, default_s = wait.rank, wait.operation, SHORTEST_DEFAULT_STALL_S
    # A wait of a stream or of C++ is only inferred, and the rank may be computing beside it.
    if op is None or op.state != "blocked" or op.parks or wait.from_any_source or _may_get_a_callback(rank):
        return False
    # A collective times out on one of torch's threads. A send or a receive times out on the thread that waits.
    may_time_out = not op.counted_apart and op.host_timeout_s < default_s
    is_stuck = all(stack.sleeps_s >= default_s for stack in rank.process.stacks if stack.thread == op.thread)
    are_threads_known = rank.coverage.has_stacks or job.snapshot.thresholds.is_preliminary
    return _is_fully_recorded(rank) and are_threads_known and is_stuck and not may_time_out


def _other_threads_sleep(job: Job, wait: Wait) -> bool:
    has_other_ends = any(stack.other_ends for stack in wait.rank.process.stacks)
    return not has_other_ends and all_stay_asleep(job, wait.rank, SHORTEST_DEFAULT_STALL_S, wait.call.thread)


def _is_routine(wait: Wait) -> bool:
    """Its thread has called from that site before."""
    earlier = baseline.before(wait.rank, wait.operation) if wait.operation else ()
    return any((op.site, op.thread) == (wait.call.site, wait.call.thread) for op in earlier)


def is_certain_cycle(graph: WaitGraph, waits: Collection[Wait]) -> bool:
    """No rank can leave its call, and none of its other threads will make the call that its peers need."""
    job = graph.job
    if not all(_is_confirmed(job, graph.age_s(wait)) and _cannot_leave(job, wait) for wait in waits):
        return False
    needs = {(wait.group, wait.needs.missing) for wait in waits}
    # Threads cannot share a group's collectives, but any thread may send or receive on it.
    new_transfers = (wait for wait in waits if wait.call.name in POINT_TO_POINT and not _is_routine(wait))
    other_ends = {number for wait in new_transfers for number in wait.needs.missing}

    def is_its_only_caller(wait: Wait) -> bool:
        loop = loop_thread(wait.rank, [group for group, missing in needs if wait.rank.number in missing])
        return loop is not None and loop.thread == wait.call.thread and wait.rank.number not in other_ends

    return all(_other_threads_sleep(job, wait) or is_its_only_caller(wait) for wait in waits)


def is_lasting_stop(graph: WaitGraph, rank: Rank) -> bool:
    """A debugger or a profiler may need seconds for one stack, so its stops get the whole threshold."""
    job, process = graph.job, rank.process
    is_exempt = job.snapshot.thresholds.chosen_by_user or process.stopped_by == "a debugger"
    if is_exempt or not rank.coverage.has_heartbeat or _has_a_timeout_of_its_own(job, rank):
        return False
    waits = [wait for wait in graph.waits_on([rank.number]) if not wait.background and not wait.is_parked]
    has_pending_work = any(m.process.progress and m.process.progress.pending for m in job.members.values())
    # A node whose ranks are all stopped takes that for a pause of the whole job, and counts no time.
    elsewhere_s = max((graph.age_s(w) for w in waits if not job.is_local(process, w.rank.process)), default=0.0)
    stopped_s = max(job.age_s(rank, process.heartbeat_ns), min(elsewhere_s, (rank.now_ns - process.heartbeat_ns) / 1e9))
    return (bool(waits) or has_pending_work) and _is_confirmed(job, stopped_s / LASTING_STOP_CONFIRMATIONS)


def _loop_cannot_wake(rank: Rank, wait: Wait, threshold_s: float) -> bool:
    """A peer that waits at a new call site has left the loop too, and what comes after it may be another thread's."""
    loop = loop_thread(rank, [wait.group]) if _is_routine(wait) else None
    return loop is not None and no_thread_can_wake(rank, loop, threshold_s)


def _other_ends_wait_for_it(graph: WaitGraph, rank: Rank) -> bool:
    """Every rank that could write to a pipe or a socket that this one reads is stuck until this one comes."""
    job, pids = graph.job, {pid for stack in rank.process.stacks for pid in stack.other_ends}
    waits = (wait for wait in graph.waits_on([rank.number]) if wait.rank.process.pid in pids) if pids else ()
    stuck = (wait.rank.process for wait in waits if _cannot_leave(job, wait) and _other_threads_sleep(job, wait))
    return pids <= {process.pid for process in stuck if job.is_local(rank.process, process)}


def cannot_wake_in_time(graph: WaitGraph, rank: Rank, wait: Wait) -> bool:
    """The thread of this late rank that could make the call will still be asleep at the threshold."""
    job, stacks = graph.job, rank.process.stacks
    quiet_s = min(graph.age_s(wait), activity.quiet_s(job, rank))
    if job.snapshot.thresholds.chosen_by_user or not _is_confirmed(job, quiet_s) or wait.background:
        return False
    is_excused = _has_a_timeout_of_its_own(job, rank) or _has_a_timeout_of_its_own(job, wait.rank)
    # A native thread or a child may be at work, and may wake it with a callback or a signal.
    is_busy = job.age_s(rank, rank.process.busy_ns) < USAGE_WINDOW_S
    if is_excused or is_busy or _may_get_a_callback(rank) or not activity.has_reached_steady_state(rank):
        return False
    threshold_s = graph.threshold_s(wait, rank)
    if not _is_fully_recorded(rank) or not stacks:
        return False
    # Workers in a broadcast may be idle while their sender waits for a lock or a pipe, but not during a long sleep.
    is_asleep = not wait.is_parked and all_stay_asleep(job, rank, threshold_s) and _other_ends_wait_for_it(graph, rank)
    return is_asleep or _loop_cannot_wake(rank, wait, threshold_s)
