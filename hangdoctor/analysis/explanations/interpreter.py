"""What the Python interpreter of a live culprit is doing."""

import re

from hangdoctor.analysis import activity
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.explanations.subject import Explanation, Subject
from hangdoctor.model.code import Stack
from hangdoctor.model.layers import telling_native_frames, user_frame

_WORKING_SHARE = 0.1
_COLLECTOR = re.compile(r"^_?(gc_collect|PyGC_Collect|collect_with_callback|collect_generations)")
_COMPILER_PROGRAMS = re.compile(r"(?:^|/)(cc1(plus)?|[gc]\+\+|g?cc|clang\S*|nvcc|ptxas|cicc|ninja)$")


def _gil_holder(subject: Subject) -> Stack | None:
    return next((stack for stack in subject.process.stacks if stack.holds_gil), None)


def _native_frames(subject: Subject, stack: Stack | None) -> tuple[str, ...]:
    thread = subject.process.thread_of(stack)
    return thread.native_frames if thread else ()


def _collects_garbage(subject: Subject) -> bool:
    stack = _gil_holder(subject) or subject.stack
    line = subject.job.source_text(stack.frames[0]) if stack and stack.frames else ""
    return "gc.collect(" in line or any(map(_COLLECTOR.search, _native_frames(subject, stack)))


def _garbage_collection(subject: Subject) -> Explanation | None:
    if not _collects_garbage(subject):
        return None
    return Explanation(
        f"{subject.name} is in Python's garbage collection, which stops all of its threads.",
        "Call gc.freeze() after start-up, or switch automatic collection off and collect on all ranks at one step.",
    )


def _keeps_gil(subject: Subject) -> bool:
    if subject.process.heartbeat_ns:  # an agent was asked, and its answer or its silence settles it
        return subject.process.gil_held
    holder = _gil_holder(subject)
    return holder is not None and bool(holder.earlier) and not holder.has_moved


def _gil(subject: Subject) -> Explanation | None:
    holder = _gil_holder(subject)
    if not _keeps_gil(subject) or _collects_garbage(subject):
        return None
    who = (
        f'thread "{holder.name or holder.tid}", at {words.place(user_frame(holder.frames))},' if holder else "a thread"
    )
    named = [frame for frame in _native_frames(subject, holder) if not frame.startswith(("0x", "?"))]
    inside = f" ({named[0]})" if named else ""
    if subject.process.gil_held:
        seen = f"holds the GIL in native code{inside}, so no other Python thread can run"
    else:  # with no agent to ask, a loop on one line looks the same
        seen = f"held the GIL there at every look, in a long native call{inside} or a tight loop"
    return Explanation(
        f"{subject.name} is alive, but {who} {seen}.",
        "Bound the time of that call, or move it to another process.",
    )


def _event_loop(subject: Subject) -> Explanation | None:
    for stack in subject.process.stacks:
        runs_callback = any(f.function == "_run" and f.file.endswith("/asyncio/events.py") for f in stack.frames)
        if runs_callback and not stack.is_moving and (frame := user_frame(stack.frames)):
            return Explanation(
                f"{subject.name} has a blocked event loop: the task at {words.place(frame)} does not yield, "
                "so no other task runs.",
                "Await an asynchronous version of that call, or move it to a thread with asyncio.to_thread.",
            )
    return None


def _compiling(subject: Subject) -> Explanation | None:
    programs = [
        found[1]
        for process in subject.job.descendants(subject.process)
        if not process.ending and (found := _COMPILER_PROGRAMS.search("".join(process.command[:1])))
    ]
    if subject.is_in("/file_baton.py") or not (programs or activity.is_in_compiler(subject.frames)):
        return None
    return Explanation(
        f"{subject.name} is compiling{f', with {programs[-1]} running' if programs else ''}.",
        "Compile on all ranks at one step, with the same shapes, or give it a budget with hangdoctor.phase.",
    )


def _advancing(subject: Subject) -> Explanation | None:
    stack, share = subject.stack, subject.thread.cpu_share if subject.thread else 0.0
    if stack is None or not (stack.is_moving or share >= _WORKING_SHARE):
        return None
    if _keeps_gil(subject) or _collects_garbage(subject) or activity.waits_for_input(subject.job, subject.rank):
        return None
    if activity.waits_for_its_device(subject.job, subject.rank, stack):  # such a wait spins
        return None
    places = len({*stack.earlier, *stack.frames[:1]})
    seen = f"advancing, at {places} places in {len(stack.earlier) + 1} looks" if stack.has_moved else "running"
    return Explanation(
        f"{subject.name} is alive and {seen}, using {share:.0%} of a core. It may only be late, or be in a loop "
        "that does not end.",
        "If its share of the work is larger than its peers', balance the work or bound it.",
    )


def _native_call(subject: Subject) -> Explanation | None:
    shown = telling_native_frames(_native_frames(subject, subject.stack))
    if not shown or _keeps_gil(subject) or activity.waits_for_input(subject.job, subject.rank):
        return None
    kernel = (
        f", asleep in the kernel's {thread.kernel_function}"
        if (thread := subject.thread) and thread.kernel_function
        else ""
    )
    return Explanation(f"{subject.name} is in a native call{kernel}: {', under '.join(shown)}.")


def _device(subject: Subject) -> Explanation | None:
    if subject.rank.has_ended or not activity.waits_for_its_device(subject.job, subject.rank, subject.stack):
        return None
    return Explanation(
        f"{subject.name} waits there for its device: for a kernel, or for communication that is not on record.",
        "Rerun with CUDA_LAUNCH_BLOCKING=1, which stops the host at the kernel that does not finish.",
    )


def _left_the_step(subject: Subject) -> Explanation | None:
    operations = [op for op in subject.process.operations if not (op.parks and op.state == "blocked")]
    if subject.rank.has_ended or not operations or not activity.waits_for_input(subject.job, subject.rank):
        return None
    return Explanation(
        f"{subject.name} left the step after {words.numbered(subject.rank, operations[-1])} and waits for its next "
        "command or for input.",
        "Look for an exception that the worker loop swallowed, an early return, or a command that never reached it.",
    )


RULES = (_garbage_collection, _gil, _event_loop, _compiling)
RANK_RULES = (_advancing, _native_call, _device)
STEP_RULES = (_left_the_step,)
