"""Whether anything inside a process can wake one of its Python threads before a threshold."""

import re

from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.native_threads import may_call_into_python
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.model.code import Stack
from hangdoctor.model.layers import is_app_code, is_own_code

# Native code makes the same system calls, to wait for threads that Python does not know. So the wait must be in one of
# these files or on such a line. By `Stack.sleeps_on`.
_PYTHON_WAITS = {
    "": (("/threading.py", "/concurrent/futures/thread.py"), re.compile(r"\.acquire\(|^with [\w.]+:")),
    "read": (("/subprocess.py", "/multiprocessing/connection.py", "/socket.py"), re.compile(r"\.(recv|read)\w*\(")),
    "poll": (("/selectors.py",), None),
}
_JOINS, _BARRIER_WAIT = ("join", "_shutdown"), "_wait"


def _is_known_wait(job: Job, rank: Rank, stack: Stack) -> bool:
    if stack.mutex_owner:
        return any(rank.process.tid_of(other) == stack.mutex_owner for other in rank.process.stacks)
    if not stack.on_futex or stack.sleeps_on == "child":
        return True
    files, line = _PYTHON_WAITS[stack.sleeps_on]
    return any(f.file.endswith(files) or (line and line.search(job.source_text(f))) for f in stack.frames[:1])


def _sleeps_past(stack: Stack, threshold_s: float) -> bool:
    return stack.sleeps_s >= threshold_s and not stack.takes_signals


def _never_ends(job: Job, ticker: Stack) -> bool:
    outermost = next(filter(is_own_code, reversed(ticker.frames)), None)
    line = job.source(outermost) if outermost and is_app_code(outermost) else None  # a library's exits are not read
    return line is not None and any(test == "True" for _, test in line.loops) and not line.loop_exits


def _wakes_nobody(job: Job, rank: Rank, stack: Stack) -> bool:
    if any(frame.file.endswith("/tqdm/_monitor.py") for frame in stack.frames):
        return True  # it only redraws progress bars
    calls = {f.function for other in rank.process.stacks for f in other.frames if f.file.endswith("/threading.py")}
    # The `wait` that it calls may be that of a Barrier, and its end wakes a thread that joins it.
    return stack.only_ticks and _BARRIER_WAIT not in calls and (calls.isdisjoint(_JOINS) or _never_ends(job, stack))


def all_stay_asleep(job: Job, rank: Rank, threshold_s: float, other_than: int | None = None) -> bool:
    """Each thread only ticks, or sleeps past the threshold unless another, or one of its `other_ends`, wakes it."""
    stacks = [s for s in rank.process.stacks if s.thread != other_than and not _wakes_nobody(job, rank, s)]
    if any(stack.on_futex for stack in stacks) and may_call_into_python(rank):
        return False
    return all(_sleeps_past(stack, threshold_s) and _is_known_wait(job, rank, stack) for stack in stacks)


def no_thread_can_wake(rank: Rank, stack: Stack, threshold_s: float) -> bool:
    """It is in a long sleep, or waits for a native mutex whose owner is in one, or in a cycle of such waits."""
    by_tid, seen = {rank.process.tid_of(other): other for other in rank.process.stacks}, set()
    while stack.thread not in seen:
        seen.add(stack.thread)
        if not _sleeps_past(stack, threshold_s):
            return False
        if stack.mutex_owner not in by_tid:
            return not stack.on_futex
        stack = by_tid[stack.mutex_owner]
    return True
