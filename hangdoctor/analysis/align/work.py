"""Whether a late process is working: it moves data, computes, or its GPU finishes kernels."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hangdoctor.analysis.align import busy_loops, gpu_placement
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.model.activity import Activity, ActivityKind
from hangdoctor.model.code import Stack
from hangdoctor.model.layers import is_own_code

WorkKind = Literal[ActivityKind, "gpu"]

_CURRENT_SHARE = 1 / 3  # of the threshold
_MIN_CURRENT_S = 1.5
_MAX_CURRENT_S = 10.0
_DELEGATES = ("/subprocess.py", "/multiprocessing/", "/concurrent/", "/socket.py", "/ssl.py", "/http/")


class Work(NamedTuple):
    kind: WorkKind
    rate: float
    """Bytes a second, cores, or the share of the time in which the GPU was busy."""
    age_s: float
    is_current: bool
    """Otherwise it may have ended."""
    activity: Activity | None = None
    stack: Stack | None = None
    """Of the process's own thread that does it."""


def _stack_of(rank: Rank, tid: int) -> Stack | None:
    stacks = (stack for stack in rank.process.stacks if stack.frames)
    return next((s for s in stacks if tid and tid == (rank.process.pid if s.is_main else s.tid)), None)


def _uses_device(rank: Rank) -> bool:
    return bool(rank.process.streams or rank.process.gpus or any(view.on_device for view in rank.process.groups))


def _has_ended(rank: Rank, tid: int) -> bool:
    threads = rank.process.threads
    return bool(threads) and all(thread.tid != tid for thread in threads)


def _task_of(stack: Stack) -> tuple[str, str] | None:
    """The outermost function of the job's own that the thread runs."""
    return next(((frame.file, frame.function) for frame in reversed(stack.frames) if is_own_code(frame)), None)


def _with_its_pool(rank: Rank, stack: Stack) -> list[Stack]:
    """Threads that compete for the GIL leave few samples of each. Together they show the places of their task."""

    def is_running(other: Stack) -> bool:
        thread = rank.process.thread_of(other)
        return other.has_moved or (thread is not None and thread.has_run)

    task = _task_of(stack)
    pool = [other for other in rank.process.stacks if other is stack or (_task_of(other) == task and is_running(other))]
    return pool if task else [stack]


def _runs_bytecode(rank: Rank, pool: list[Stack]) -> bool:
    """It holds the GIL and yet lets the agent answer, so it is not inside one long native call."""
    return rank.coverage.has_heartbeat and not rank.process.gil_held and any(stack.holds_gil for stack in pool)


def _stacks_of(rank: Rank, activity: Activity) -> list[Stack]:
    """Of its threads that run Python. Several, as one may be cut short or be of a thread outside the pool."""
    return [stack for tid in (activity.tid, *activity.pool_tids) if (stack := _stack_of(rank, tid))]


def _most_compute(job: Job, rank: Rank, stacks: list[Stack], activity: Activity) -> bool:
    def computes(stack: Stack) -> bool:
        pool = [busy_loops.without_polls_before(job, each, activity.since_ns) for each in _with_its_pool(rank, stack)]
        return busy_loops.computes(job, pool, activity.at_ns, _uses_device(rank), _runs_bytecode(rank, pool))

    return 2 * sum(map(computes, stacks)) >= len(stacks)


def _is_computing(job: Job, rank: Rank, activity: Activity, is_latest: bool) -> bool:
    if activity.child_pid:
        stacks = activity.child_stacks
        return not stacks or any(busy_loops.computes(job, [stack], activity.at_ns, False) for stack in stacks)
    stacks = _stacks_of(rank, activity)
    if rank.coverage.calls_from_native_thread and not stacks:
        return True  # nothing tells its work from a spin
    main = rank.working_stack()
    if not activity.tid or _has_ended(rank, activity.tid):  # short-lived children or threads
        return main is None or not busy_loops.polls_until_something_changes(job, main)
    # If it has stopped, it was no endless spin, and its stack shows only what came next.
    if stacks and (not is_latest or _most_compute(job, rank, stacks, activity)):
        return True
    if 2 * len(stacks) > 1 + len(activity.pool_tids):
        return False
    # A native thread may be a library's worker, or a backend's that spins all the time.
    main = main and busy_loops.without_polls_before(job, main, activity.since_ns)
    is_led = main is not None and bool(main.visits) and not busy_loops.polls(job, main)
    return is_led and main is not None and busy_loops.computes(job, [main], activity.at_ns, uses_device=True)


def _is_moving_data(job: Job, rank: Rank, activity: Activity) -> bool:
    is_by_the_ended = not (activity.tid or activity.child_pid)
    stack = rank.working_stack() if is_by_the_ended else _stack_of(rank, activity.tid)
    if stack is None or activity.kind in ("sending", "receiving"):
        return True
    if activity.kind == "writing":
        return not busy_loops.logs_in_a_loop(job, stack)
    reads_on_in_a_file = bool(activity.target)
    return reads_on_in_a_file or not busy_loops.polls_until_something_changes(job, stack)


def _on_host(job: Job, rank: Rank) -> Iterator[Work]:
    current_s = min(max(job.threshold_s(rank) * _CURRENT_SHARE, _MIN_CURRENT_S), _MAX_CURRENT_S)
    for activity in rank.process.activities:
        age_s = job.age_s(rank, activity.at_ns)
        is_latest = activity.at_ns >= rank.process.measured_ns
        is_computing = activity.kind == "computing"
        if _is_computing(job, rank, activity, is_latest) if is_computing else _is_moving_data(job, rank, activity):
            is_current = is_latest or (age_s < current_s and not is_computing)
            yield Work(activity.kind, activity.rate, age_s, is_current, activity, _stack_of(rank, activity.tid))


def _on_device(job: Job, rank: Rank) -> Iterator[Work]:
    for gpu in gpu_placement.own_gpus(job, rank):
        is_its_alone = (gpu.process_count or 1) == 1 and not gpu_placement.shares(job, rank, gpu.uuid)
        if is_its_alone and not gpu.failure and (gpu.is_working or gpu.worked_ns):
            age_s = 0.0 if gpu.is_working else job.age_s(rank, gpu.worked_ns)
            yield Work("gpu", (gpu.busy_percent or 0) / 100, age_s, is_current=gpu.is_working)


def _most_telling(works: list[Work]) -> Work | None:
    """Moving data takes CPU time too, and a socket's bytes may also count as reading or writing."""

    def order(work: Work) -> tuple[bool, bool, bool, bool, float]:
        has_target = bool(work.activity and work.activity.target)
        return work.is_current, work.kind != "computing", has_target, work.kind != "reading", work.rate

    return max(works, key=order, default=None)


def _all_work(job: Job, rank: Rank) -> list[Work]:
    is_running = not (rank.has_ended or rank.process.stopped_by)
    return [*_on_host(job, rank), *_on_device(job, rank)] if is_running else []


def _recent_work(job: Job, rank: Rank) -> list[Work]:
    return [work for work in _all_work(job, rank) if work.age_s < max(job.threshold_s(rank), _MIN_CURRENT_S)]


def work_of(job: Job, rank: Rank) -> Work | None:
    """Of any of its threads and children, within the last threshold."""
    return _most_telling(_recent_work(job, rank))


def _of_its_step(member: Rank, works: list[Work]) -> list[Work]:
    """Only of the thread that runs the steps. A stuck server's other threads still accept requests."""
    stack = member.working_stack()
    delegates = stack is not None and any(part in frame.file for frame in stack.frames[:3] for part in _DELEGATES)
    return [work for work in works if work.kind == "gpu" or (work.stack is stack if work.stack else delegates)]


def seconds_since_work(job: Job, member: Rank, only_its_step: bool = False) -> float:
    """Infinite if it was never seen working."""
    works = _of_its_step(member, _all_work(job, member)) if only_its_step else _all_work(job, member)
    return min((work.age_s for work in works), default=math.inf)


def work_of_its_step(job: Job, member: Rank) -> Work | None:
    return _most_telling(_of_its_step(member, _recent_work(job, member)))


def is_within_allowance(job: Job, member: Rank) -> bool:
    """It is in a framework's slow phase, and has not been silent there for longer than that allows."""
    if not (allowance_s := job.allowance_s(member)):
        return False
    entered_s = job.age_s(member, max(phase.since_ns for phase in member.process.phases if phase.allowance_s))
    return min(entered_s, seconds_since_work(job, member)) < allowance_s
