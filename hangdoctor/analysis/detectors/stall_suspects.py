"""Who holds up a stalled job when no collective shows it.

A process that is blocked may only be waiting, out of sight, for the one at fault. So one is named only on
evidence that its trouble is its own.
"""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from hangdoctor.analysis import describe
from hangdoctor.analysis.align import activity
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.native_threads import may_call_into_python
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.align.replicas import Replicas
from hangdoctor.analysis.facts import Fact, Place, Who
from hangdoctor.analysis.graph.wait_graph import WaitGraph
from hangdoctor.model.code import Frame, RaisedError, Stack
from hangdoctor.model.diagnosis import Confidence
from hangdoctor.model.layers import is_own_code, layer_of
from hangdoctor.model.snapshot import pause_of

_UNTIMED_GET = re.compile(r"\.get\((True|block=True)?\)|iter\([\w.]+\.get,")
_LOCAL_WAIT = re.compile(r"(?i)sleep\(|\.acquire\(|^with .*(lock|mutex)")
_LOCAL_BLOCKERS = ("file lock", "file", "child", "full pipe")
_STILL_LOOPING_S = 2.0


Trouble = Literal["stuck", "waits", "loops", "empty_queue"]


class LostThread(Fact, frozen=True):
    """A thread of these processes died as the work came to a stop."""

    who: Who
    thread: str
    error_type: str


class LostTask(Fact, frozen=True):
    """An asyncio task of this process died, and nothing noticed."""

    who: Who
    error: str
    place: Place | None


class UnreadQueue(Struct, frozen=True):
    """A message queue of which a reader has taken only `read` of `written` messages."""

    queue: str
    read: int
    written: int


class ProcessStuck(Fact, frozen=True):
    """Where the process that holds up the work is, and how it is stuck."""

    who: Who
    trouble: Trouble
    phase: str
    place: Place | None
    unread: UnreadQueue | None


class Suspicion(NamedTuple):
    members: list[Rank]
    confidence: Confidence
    fact: Fact


def _waits_on_own_queue(job: Job, stack: Stack) -> bool:
    inner, caller = activity.split_at_standard_library(stack.frames)
    calls = [(frame.file.rpartition("/")[2], frame.function) for frame in inner]
    is_get = calls == [("threading.py", "wait"), ("queue.py", "get")] and not stack.is_moving and bool(stack.earlier)
    return is_get and caller is not None and is_own_code(caller) and bool(_UNTIMED_GET.search(job.source_text(caller)))


def is_starved(job: Job, member: Rank) -> bool:
    """Every thread that could put something into a queue of this process waits on one, with no timeout."""
    stacks = [s for s in member.process.stacks if s.frames and not any("/tqdm/" in frame.file for frame in s.frames)]
    if not stacks or member.has_ended or may_call_into_python(member):
        return False
    return all(_waits_on_own_queue(job, stack) for stack in stacks)


def lost_thread(job: Job, member: Rank) -> RaisedError | None:
    """One that died as the work came to a stop. A job that went on without it did not need it."""
    last_ns = member.now_ns - int(activity.quiet_s(job, member) * 1e9)
    progress = member.process.progress
    if progress and progress.pending:  # a loop that waits for the thread may well go on communicating
        last_ns = max(progress.advanced_ns, member.process.started_ns)
    dead = (error for error in member.process.exceptions if error.fate == "ended a thread")
    return next((error for error in dead if last_ns - error.at_ns < job.progress_s * 1e9), None)


def is_looping(job: Job, member: Rank) -> bool:
    progress = member.process.progress
    if progress and progress.reported_ns > progress.advanced_ns and not member.process.front_end:
        return job.age_s(member, progress.reported_ns) < _STILL_LOOPING_S or _is_communicating(job, member)
    return _is_communicating(job, member)


def _is_communicating(job: Job, member: Rank) -> bool:
    return bool(member.process.operations or member.messages) and activity.quiet_s(job, member) < _STILL_LOOPING_S


def _polls(job: Job, frame: Frame) -> bool:
    """In a `while` that sleeps until its own test changes, as on a flag in shared memory."""
    line = job.source(frame)
    if line is None or not line.loops:
        return False
    start, test = line.loops[-1]
    return bool(test) and frame.line - start <= (2 if test != "True" else 6)


def is_waiting(graph: WaitGraph, member: Rank, or_polling: bool = True) -> bool:
    """For something that another process may owe it."""
    job, stack = graph.job, member.working_stack()
    if graph.is_blocked(member.number) or member.awaited_message or member.process.front_end:
        return True
    if pause_of(member.process.phases) or stack is None or not stack.frames:
        return True
    if member.process.gil_held:
        return False
    inner, caller = activity.split_at_standard_library(stack.frames)
    return (
        activity.stack_waits_for_input(job, stack)
        or activity.may_wait_for_a_peer(job, member, None)
        or any(frame.file.endswith("/threading.py") or "/multiprocessing/" in frame.file for frame in inner)
        or (or_polling and caller is not None and _polls(job, caller))
    )


def _is_own_trouble(job: Job, member: Rank) -> bool:
    stack = member.working_stack()
    thread, frame = member.process.thread_of(stack), stack.frames[0] if stack else None
    if thread and thread.blocker and thread.blocker.kind in _LOCAL_BLOCKERS:
        return True
    return bool(stack and frame and (stack.is_moving or _LOCAL_WAIT.search(job.source_text(frame))))


def _stuck_at(members: list[Rank], trouble: Trouble, unread: UnreadQueue | None = None) -> Suspicion:
    stack = members[0].working_stack()
    phase = next((phase.name for phase in reversed(members[0].process.phases) if not phase.idle), "")
    place = describe.place(stack.frames) if stack else None
    return Suspicion(members, "likely", ProcessStuck(describe.who(*members), trouble, phase, place, unread))


def _lost_threads(graph: WaitGraph, live: list[Rank]) -> Suspicion | None:
    if not (lost := {member: error for member in live if (error := lost_thread(graph.job, member))}):
        return None
    error = next(iter(lost.values()))
    return Suspicion(list(lost), "likely", LostThread(describe.who(*lost), error.thread_name, error.type))


def _dead_tasks(graph: WaitGraph, live: list[Rank]) -> Suspicion | None:
    """A task's death has no time, so it counts only in a process that has work pending."""
    for member in (member for member in live if member.process.progress and member.process.progress.pending):
        if task := next((task for task in member.process.tasks if task.error), None):
            fact = LostTask(describe.who(member), task.error, describe.place(task.frames))
            return Suspicion([member], "possible", fact)
    return None


def _starved(graph: WaitGraph, live: list[Rank]) -> Suspicion | None:
    starved = [member for member in live if is_starved(graph.job, member)]
    return _stuck_at(starved, "empty_queue") if starved else None


def _lagging_readers(graph: WaitGraph, live: list[Rank]) -> Iterator[tuple[Rank, UnreadQueue]]:
    """Those that leave messages unread which another reader, or a blocked writer, has got past."""
    ends: dict[str, list[tuple[Rank, int, bool]]] = {}
    for member in live:
        writes = {op.group for op in member.messages if op.name == "enqueue"}
        for queue in (queue for queue in member.queues.values() if queue.exact and not queue.closed_ns):
            blocked = any(op.group == queue.id and op.state == "blocked" for op in member.messages)
            ends.setdefault(queue.name, []).append((member, queue.issued - blocked, queue.id in writes))
    for name, found in ends.items():
        written = max((count for _, count, writes in found if writes), default=0)
        readers = [(member, count) for member, count, writes in found if not writes]
        is_full = any(writes and (op := m.awaited_message) and op.name == "enqueue" for m, _, writes in found)
        behind = [(member, count) for member, count in readers if count < written and not member.awaited_message]
        for member, count in behind if is_full or len(behind) < len(readers) else ():
            label = next(queue.label for queue in member.queues.values() if queue.name == name)
            yield member, UnreadQueue(label, count, written)


def _is_awaited(live: list[Rank], member: Rank) -> bool:
    written = {member.queues[op.group].name for op in member.messages if op.name == "enqueue"}
    awaited = ((other, other.awaited_message) for other in live if other is not member)
    return any(op and not op.parks and other.queues[op.group].name in written for other, op in awaited)


def _stuck(graph: WaitGraph, live: list[Rank]) -> Suspicion | None:
    job = graph.job
    stuck = [member for member in live if not is_waiting(graph, member) and not is_looping(job, member)]
    lagging = dict(_lagging_readers(graph, live))
    stuck = [member for member in stuck if member in lagging] or stuck
    if len(stuck) != 1:
        return None
    (member,) = stuck
    # A device's host blocks in whatever comes next, also when it is a peer that the device waits for.
    has_devices = any(group.first_view.on_device for group in job.groups)
    world_size = member.process.world.size if member.process.world else job.world_size
    is_only_rank = [other for other in live if other.number >= 0] == [member] and world_size <= 1
    is_only_worker = len(live) == 1 or is_only_rank
    is_shown = not has_devices and (member in lagging or _is_awaited(live, member))
    if not (is_only_worker or is_shown or _is_own_trouble(job, member)):
        return None
    return _stuck_at(stuck, "stuck", lagging.get(member))


def _has_no_peer(job: Job, live: list[Rank]) -> list[Rank]:
    """The job's only process, or the only one at work in a data-parallel engine of one rank. Else empty."""
    if len(job.members) == 1 and job.world_size <= 1:
        return [member for member in live if member.coverage.has_heartbeat]
    replicas, worlds = Replicas(job), [member.process.world for member in live if member.number >= 0]
    if [world and world.size for world in worlds] != [1] or not all(member in replicas.of for member in live):
        return []
    at_work = [m for m in live if not m.awaited_message and not activity.waits_for_input(job, m)]
    at_work = [member for member in at_work if member.number >= 0] or at_work  # its scheduler waits for a rank
    return at_work if len(at_work) == 1 and at_work[0].working_stack() else []


def _alone(graph: WaitGraph, members: list[Rank]) -> Suspicion | None:
    if not (live := _has_no_peer(graph.job, members)):
        return None
    is_in_step = any(
        not phase.idle and graph.job.age_s(live[0], phase.since_ns) > _STILL_LOOPING_S
        for phase in live[0].process.phases
    )
    return _stuck_at(live, "loops" if is_looping(graph.job, live[0]) and not is_in_step else "waits")


_STEPS: tuple[Callable[[WaitGraph, list[Rank]], Suspicion | None], ...] = (
    _lost_threads,
    _starved,
    _stuck,
    _dead_tasks,
    _alone,
)


def find_suspects(graph: WaitGraph, members: list[Rank]) -> Suspicion | None:
    return next(filter(None, (step(graph, members) for step in _STEPS)), None)


def needed_its_thread(job: Job, member: Rank, error: RaisedError) -> bool:
    """With no pending count: the job was at work, or the thread was its own and it now waits for a thread."""
    stack = member.working_stack()
    inner, _ = activity.split_at_standard_library(stack.frames if stack else ())
    waits_for_thread = any(frame.file.endswith("/threading.py") for frame in inner[:1])
    if not stack or stack.is_moving or not (waits_for_thread or activity.waits_for_input(job, member)):
        return False
    is_own = any(layer_of(frame.file) == "user" for frame in error.frames)
    return activity.has_reached_steady_state(member) or (is_own and waits_for_thread)
