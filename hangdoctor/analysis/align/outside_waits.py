"""What a rank that is in no collective waits for: a store, or another rank's socket or pipe."""

from typing import NamedTuple

from hangdoctor.analysis.align import activity
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.model.code import Frames, Stack
from hangdoctor.model.conditions import Blocker
from hangdoctor.model.layers import is_own_code
from hangdoctor.model.requests import is_in_request
from hangdoctor.model.stores import StoreWait

_CONNECTIONS = {"socket": "socket", "empty pipe": "pipe", "full pipe": "pipe"}
_HANDLERS = ("handle_one_request", "finish_request")


class PeerConnection(NamedTuple):
    name: str
    address: str
    peer: Rank
    expects_answer: bool
    """It sends, or has sent a request. Otherwise it may only be waiting for its next command."""


def store_wait(job: Job, rank: Rank, stack: Stack | None) -> StoreWait | None:
    """With no agent, only the line and the connection show it, and its keys are not known."""
    if stack is None or rank.process.gil_held:
        return None
    if rank.process.store is None:
        method = activity.unrecorded_store_call(job, rank, stack)
        return StoreWait(stack.thread, f"store.{method}", 0) if method and not stack.is_moving else None
    wait = next((wait for wait in rank.process.store.waits if wait.thread == stack.thread), None)
    return None if wait and wait.is_answered and not _is_in_while_loop(job, stack) else wait


def _is_in_while_loop(job: Job, stack: Stack) -> bool:
    lines = (job.source(frame) for frame in stack.frames if is_own_code(frame))
    return next((bool(line.loops[-1][1]) for line in lines if line and line.loops), False)


def handler_frames(stack: Stack) -> Frames:
    """What the handler of an HTTP request has called. Empty if the thread is in none."""
    return stack.frames[: next((at for at, frame in enumerate(stack.frames) if frame.function in _HANDLERS), 0)]


def works_on_a_request(job: Job, rank: Rank) -> bool:
    """A handler that waits for input serves a long poll."""
    handlers = (stack for stack in rank.process.stacks if any(map(is_own_code, handler_frames(stack))))
    return any(not activity.stack_waits_for_input(job, stack) for stack in handlers)


def _holder(job: Job, rank: Rank, blocker: Blocker) -> Rank | None:
    """A forked child inherits its parent's descriptors, so it is no further holder."""
    pids = {holder.pid for holder in blocker.holders}
    holders = [holder for pid in pids if (holder := job.rank_with_pid(rank.process, pid))]
    if len(holders) != 1 or holders[0] is rank:
        return None
    family = {process.pid for process in (holders[0].process, *job.descendants(holders[0].process))}
    return holders[0] if pids <= family else None


def peer_connection(job: Job, rank: Rank, stack: Stack | None) -> PeerConnection | None:
    thread = rank.process.thread_of(stack)
    request = rank.process.request if stack and stack.is_main else None
    blocker = request or (thread.blocker if thread and not thread.has_run else None)
    if stack is None or blocker is None or blocker.kind not in _CONNECTIONS or stack.is_moving:
        return None
    if (peer := _holder(job, rank, blocker)) is None or store_wait(job, rank, stack):
        return None
    is_request = is_in_request(stack.frames)
    name = "HTTP request" if is_request else _CONNECTIONS[blocker.kind]
    expects_answer = is_request or not activity.stack_waits_for_input(job, stack)
    return PeerConnection(
        name, blocker.what.removeprefix("to ") if blocker.kind == "socket" else "", peer, expects_answer
    )
