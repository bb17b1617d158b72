"""Whether a rank that waits on a queue, a pipe or a pool waits for a child that has died."""

import re

from hangdoctor.analysis.align import activity
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.model.code import Stack
from hangdoctor.model.conditions import Thread
from hangdoctor.model.layers import is_own_code
from hangdoctor.model.snapshot import Process

_MEANT_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")
_POOL = "/multiprocessing/pool.py"
_TIMEOUT = re.compile(r"(?i)timeout(?!\s*=\s*None)|\.(get|poll|join|wait|next)\((True, *)?[\w.]+\)")
_WAITS_FOR_A_TASK = ("empty pipe", "futex")  # one worker reads the queue, and the others wait for its lock
_DIED_WITHIN_THRESHOLDS = 4  # what it had queued may last for some more steps
_SETTLED_AFTER_THRESHOLDS = 0.5


def _shows_failure(helper: Process) -> bool:
    ending = helper.ending
    if ending is None or ending.signal in _MEANT_SIGNALS:
        return False
    return bool(ending.signal or ending.status or any(error.fate == "uncaught" for error in helper.exceptions))


def _is_in(stack: Stack | None, part_of_path: str) -> bool:
    inner, _ = activity.split_at_standard_library(stack.frames if stack else ())
    return any(part_of_path in frame.file for frame in inner)


def _is_pool_worker(helper: Process) -> bool:
    return "multiprocessing.pool." in helper.target


def _has_failed(helper: Process, children: list[Process]) -> bool:
    """A pool collects a killed worker at once, so its status is lost. A pool that shuts down ends all its workers."""
    ending = helper.ending
    if ending is None or ending.status is not None or ending.signal or not _is_pool_worker(helper):
        return _shows_failure(helper)
    return any(_is_pool_worker(each) and not each.ending and each.started_ns < ending.at_ns for each in children)


def ended_helpers(job: Job, process: Process, stack: Stack | None) -> list[Process]:
    """The children whose end can explain its wait on a queue, a pipe or a pool. The latest that failed comes first."""
    if not _is_in(stack, "/multiprocessing/"):  # an executor notices a dead process by itself
        return []
    children = [child for child in job.children(process) if child.role in ("helper", "loader worker")]
    if _is_in(stack, _POOL):  # without an agent, a child's target is not known
        children = [child for child in children if _is_pool_worker(child) or not child.started_ns]
    running = {child.target for child in children if not child.ending}
    failed = {child.pid for child in children if _has_failed(child, children)}
    ended = [each for each in children if each.pid in failed or (each.ending and each.target not in {"", *running})]
    return sorted(ended, key=lambda child: (child.pid not in failed, -(child.ending.at_ns if child.ending else 0)))


def _was_noticed(job: Job, rank: Rank, helper: Process) -> bool:
    """The rank collected its exit status, and then got on. A pool does that by itself, and still loses the task."""
    if helper.ending is None or not helper.is_reaped or _is_pool_worker(helper):
        return False
    starts_ns = (child.started_ns for child in job.children(rank.process))
    return max(activity.last_active_ns(rank, None), *starts_ns) > helper.ending.at_ns


def _child_has_just_started_or_ended(job: Job, rank: Rank) -> bool:
    """A recent death counts too, so that the rank has time to notice it."""
    recent_s = _SETTLED_AFTER_THRESHOLDS * job.snapshot.thresholds.stall_after_s
    timed = (child for child in job.children(rank.process) if child.started_ns)
    changes_ns = (child.ending.at_ns if child.ending else child.started_ns for child in timed)
    return any(job.age_s(rank, at_ns) < recent_s for at_ns in changes_ns)


def _sleeps_on_a_queue(thread: Thread | None) -> bool:
    return bool(thread and thread.blocker and thread.blocker.kind in _WAITS_FOR_A_TASK)


def _may_deliver(job: Job, rank: Rank, helper: Process) -> bool:
    """For a live child. One look can find a busy worker between two tasks, or fail to read its stack."""
    stack = next((stack for stack in helper.stacks if stack.is_main and stack.frames), None)
    thread, frames = helper.thread_of(stack), stack.frames if stack else ()
    shares_queues = bool(helper.target) or any("/multiprocessing/" in frame.file for frame in frames)
    if shares_queues and thread and thread.has_run:
        return True
    if stack is None:  # a quick sample reads no threads, and must lead on to a full look
        return shares_queues and bool(rank.process.threads) and not _sleeps_on_a_queue(thread)
    if _is_in(stack, "/multiprocessing/"):
        return frames[0].file.endswith(_POOL)  # it runs a task that has no Python frame
    return shares_queues or not activity.stack_waits_for_input(job, stack)


def _is_fed_from_outside(job: Job, rank: Rank, stack: Stack) -> bool:
    """A process that is not its child can write to the queue or pipe, as a server's front end does."""
    thread = rank.process.thread_of(stack)
    if thread is None or thread.blocker is None or thread.blocker.kind != "empty pipe":
        return False
    family = {process.pid for process in (rank.process, *job.descendants(rank.process))}
    return any(holder.pid not in family for holder in thread.blocker.holders)


def _only_forwards(stack: Stack) -> bool:
    """It is one of the threads that multiprocessing starts for a queue or a pool, and no worker of a ThreadPool."""
    runs_tasks = any(is_own_code(frame) or frame.function == "worker" for frame in stack.frames)
    return _is_in(stack, "/multiprocessing/") and not runs_tasks


def _may_be_fed_by_a_thread(rank: Rank, waiter: Stack) -> bool:
    """Another of its threads may bring the result, or start the helper again."""
    return not all(_only_forwards(stack) for stack in rank.process.stacks if stack.frames and stack is not waiter)


def _has_a_timeout(job: Job, stack: Stack) -> bool:
    caller = activity.split_at_standard_library(stack.frames)[1]
    return bool(caller and _TIMEOUT.search(job.source_text(caller)))


def waits_for_a_dead_helper(job: Job, rank: Rank, stack: Stack) -> bool:
    """A child failed shortly before the rank stopped, and nothing else can end the wait."""
    within_s = activity.quiet_s(job, rank) + _DIED_WITHIN_THRESHOLDS * job.snapshot.thresholds.stall_after_s
    children = job.children(rank.process)
    failed = (helper for helper in ended_helpers(job, rank.process, stack) if _has_failed(helper, children))
    recent = (helper for helper in failed if helper.ending and job.age_s(rank, helper.ending.at_ns) < within_s)
    if all(_was_noticed(job, rank, helper) for helper in recent):
        return False
    if _child_has_just_started_or_ended(job, rank) or _has_a_timeout(job, stack):
        return False
    if _is_fed_from_outside(job, rank, stack) or _may_be_fed_by_a_thread(rank, stack):
        return False
    live = (child for child in job.descendants(rank.process) if child.role == "helper" and not child.ending)
    return not any(_may_deliver(job, rank, helper) for helper in live)
