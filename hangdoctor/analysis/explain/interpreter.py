"""What the Python interpreter of a live suspect is doing."""

import re

from hangdoctor.analysis import describe
from hangdoctor.analysis.align import activity
from hangdoctor.analysis.align.coverage import Coverage
from hangdoctor.analysis.explain.subject import Subject
from hangdoctor.analysis.facts import Call, Fact, Place, Who
from hangdoctor.model.code import Stack
from hangdoctor.model.layers import telling_native_frames

_WORKING_SHARE = 0.1
_COLLECTOR = re.compile(r"^_?(gc_collect|PyGC_Collect|collect_with_callback|collect_generations)")
_COMPILER_PROGRAMS = re.compile(r"(?:^|/)(cc1(plus)?|[gc]\+\+|g?cc|clang\S*|nvcc|ptxas|cicc|ninja)$")


class CollectsGarbage(Fact, frozen=True):
    """The process is in Python's garbage collection."""

    who: Who


class HoldsGil(Fact, frozen=True):
    """One thread keeps the GIL. Unless `is_confirmed`, it may be in a loop; with no `thread`, many may compete."""

    who: Who
    thread: str
    place: Place | None
    native_frame: str
    is_confirmed: bool


class EventLoopBlocked(Fact, frozen=True):
    """An asyncio task of the process does not yield."""

    who: Who
    place: Place


class Compiling(Fact, frozen=True):
    """The process is compiling. `program` is a compiler among its children."""

    who: Who
    program: str


class StillRunning(Fact, frozen=True):
    """The process uses the CPU, and was seen at so many different lines in so many samples."""

    who: Who
    cpu_share: float
    lines: int
    samples: int


class InNativeCall(Fact, frozen=True):
    """The native frames that the process is in, the innermost first."""

    who: Who
    frames: tuple[str, ...]
    kernel_function: str


class WaitsForDevice(Fact, frozen=True):
    """The process is at a line that waits for its device."""

    who: Who


class InLibraryCommunication(Fact, frozen=True):
    """The process stands in a call of a library, such as DeepEP, that waits for other ranks."""

    who: Who
    library: str


class LeftStep(Fact, frozen=True):
    """After this call the process went back to waiting for input, while its peers are still in the step."""

    who: Who
    call: Call


def _gil_holder(subject: Subject) -> Stack | None:
    return next((stack for stack in subject.process.stacks if stack.holds_gil), None)


def _native_frames(subject: Subject, stack: Stack | None) -> tuple[str, ...]:
    thread = subject.process.thread_of(stack)
    return thread.native_frames if thread else ()


def _collects_garbage(subject: Subject) -> bool:
    stack = _gil_holder(subject) or subject.stack
    line = subject.job.source_text(stack.frames[0]) if stack and stack.frames else ""
    return "gc.collect(" in line or any(map(_COLLECTOR.search, _native_frames(subject, stack)))


def _garbage_collection(subject: Subject) -> Fact | None:
    return CollectsGarbage(subject.who) if _collects_garbage(subject) else None


def _keeps_gil(subject: Subject) -> bool:
    if Coverage(subject.process).has_heartbeat:  # an agent was asked, and its answer or its silence settles it
        return subject.process.gil_held
    holder = _gil_holder(subject)
    if holder is None or not holder.earlier or holder.has_moved:
        return False
    # A few samples of a short loop may all hit one line. One with no call cannot keep the GIL for long.
    line = subject.job.source_text(holder.frames[0]) if holder.frames else ""
    return not line or "(" in line or "**" in line


def _gil(subject: Subject) -> Fact | None:
    if not _keeps_gil(subject) or _collects_garbage(subject):
        return None
    holder = _gil_holder(subject)
    thread, place = (holder.name or str(holder.tid), describe.place(holder.frames)) if holder else ("", None)
    native = next((frame for frame in _native_frames(subject, holder) if not frame.startswith(("0x", "?"))), "")
    is_confirmed = subject.process.gil_held and holder is not None and not holder.is_moving
    return HoldsGil(subject.who, thread, place, native, is_confirmed)


def _event_loop(subject: Subject) -> Fact | None:
    for stack in subject.process.stacks:
        runs_callback = any(f.function == "_run" and f.file.endswith("/asyncio/events.py") for f in stack.frames)
        if runs_callback and not stack.is_moving and (place := describe.place(stack.frames)):
            return EventLoopBlocked(subject.who, place)
    return None


def _compiling(subject: Subject) -> Fact | None:
    programs = [
        found[1]
        for process in subject.job.descendants(subject.process)
        if not process.ending and (found := _COMPILER_PROGRAMS.search("".join(process.command[:1])))
    ]
    if subject.is_in("/file_baton.py") or not (programs or activity.is_in_compiler(subject.frames)):
        return None
    return Compiling(subject.who, programs[-1] if programs else "")


def _waits_for_a_core(subject: Subject) -> bool:
    """On a loaded host, a thread that never sleeps still uses little CPU time."""
    thread = subject.thread
    return thread is not None and thread.state == "R" and subject.process.is_computing(thread.tid)


def _running(subject: Subject) -> Fact | None:
    stack, share = subject.stack, subject.thread.cpu_share if subject.thread else 0.0
    if stack is None or not (stack.is_moving or share >= _WORKING_SHARE or _waits_for_a_core(subject)):
        return None
    if _keeps_gil(subject) or _collects_garbage(subject) or activity.waits_for_input(subject.job, subject.rank):
        return None
    if activity.waits_for_its_device(subject.job, subject.rank, stack) or activity.awaited_library(subject.job, stack):
        return None  # such a wait spins
    return StillRunning(subject.who, share, len({*stack.earlier, *stack.frames[:1]}), len(stack.earlier) + 1)


def _native_call(subject: Subject) -> Fact | None:
    shown = telling_native_frames(_native_frames(subject, subject.stack))
    if not shown or _keeps_gil(subject) or activity.waits_for_input(subject.job, subject.rank):
        return None
    return InNativeCall(subject.who, tuple(shown), subject.thread.kernel_function if subject.thread else "")


def _device(subject: Subject) -> Fact | None:
    if subject.rank.has_ended:
        return None
    if library := activity.awaited_library(subject.job, subject.stack):
        return InLibraryCommunication(subject.who, library)
    waits = activity.waits_for_its_device(subject.job, subject.rank, subject.stack)
    return WaitsForDevice(subject.who) if waits else None


def left_the_step(subject: Subject) -> Fact | None:
    operations = [op for op in subject.process.operations if not (op.parks and op.state == "blocked")]
    if subject.rank.has_ended or not operations or not activity.waits_for_input(subject.job, subject.rank):
        return None
    return LeftStep(subject.who, describe.call(subject.rank, operations[-1]))


OF_ANY_PROCESS = (_garbage_collection, _gil, _event_loop, _compiling)
OF_A_WORKING_RANK = (_garbage_collection, _compiling)
OF_A_RANK = (_running, _native_call, _device)
