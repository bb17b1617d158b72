"""Locks: Python's own, those that came through fork, and those on files."""

import re

from hangdoctor.analysis import activity
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.explanations.subject import Explanation, Subject
from hangdoctor.model.code import Stack
from hangdoctor.model.layers import user_frame

_ACQUIRES = re.compile(r"\.acquire\(|^with (?!open\b)[\w.\[\], ]+:")
_NAMES_A_LOCK = re.compile(r"(?i)\.acquire\(|^with .*(lock|mutex)")
_THREADING_WAITS = {"join": "another thread to end", "result": "a future", "wait": "an event or a condition"}


def _waits_for_lock(subject: Subject, stack: Stack | None) -> bool:
    """Taking a lock leaves no frame, so this needs the line, and the kernel's word where there is one."""
    if stack is None or not stack.frames or stack.is_moving or subject.process.gil_held:
        return False
    thread, innermost = subject.process.thread_of(stack), stack.frames[0]
    if thread and (thread.state == "R" or (thread.blocker and thread.blocker.kind != "futex")):
        return False
    if innermost.function in ("acquire", "_acquireLock", "__enter__") and not user_frame(stack.frames[:1]):
        return "/multiprocessing/" not in innermost.file
    return bool((_ACQUIRES if thread and thread.blocker else _NAMES_A_LOCK).search(subject.job.source_text(innermost)))


def _python_lock(subject: Subject) -> Explanation | None:
    if not _waits_for_lock(subject, subject.stack):
        return None
    others = [stack for stack in subject.process.stacks if stack is not subject.stack]
    said = f"{subject.name} waits for a Python lock at {subject.place}"
    if stuck := next((stack for stack in others if _waits_for_lock(subject, stack)), None):
        return Explanation(
            f'{said}, and its thread "{stuck.name}" for a lock at {words.place(user_frame(stuck.frames))}.',
            "If each holds what the other wants, take the locks in the same order everywhere.",
        )
    if any(user_frame(stack.frames) for stack in others):
        return Explanation(
            f"{said}.", "Read its other threads' stacks for the holder, unless this thread took the lock twice."
        )
    if subject.process.forked:
        return Explanation(
            f"{said}, and has no other thread to release it. It was forked, so unless it took the lock twice, "
            "its parent held it at that moment.",
            "Start it with spawn or forkserver, or make the lock anew in os.register_at_fork(after_in_child=...).",
        )
    return Explanation(
        f"{said}, and has no other thread to release it.",
        "Look for a lock that this thread takes twice, or that a path with an exception never released.",
    )


def _thread_wait(subject: Subject) -> Explanation | None:
    inner, caller = activity.split_at_standard_library(subject.frames)
    if not inner or not inner[0].file.endswith("/threading.py") or caller != user_frame(subject.frames):
        return None
    if inner[-1].function not in _THREADING_WAITS or "/multiprocessing/" in inner[-1].file:
        return None
    return Explanation(f"{subject.name} waits for {_THREADING_WAITS[inner[-1].function]} at {subject.place}.")


def _file_lock(subject: Subject) -> Explanation | None:
    blocker = subject.blocker
    if blocker and blocker.kind == "file lock":
        held = f", which {subject.name_holders(blocker.holders)} holds" if blocker.holders else ""
        return Explanation(
            f"{subject.name} waits for a file lock{f' on {blocker.what}' if blocker.what else ''}{held}.",
            "Find why the holder keeps it. On a shared file system it may be on another host.",
        )
    if subject.is_in("/filelock/"):
        return Explanation(
            f"{subject.name} waits for a file lock, through the filelock package.",
            "`lslocks` shows who holds it. On a shared file system the holder may be on another host.",
        )
    return None


def _build_lock(subject: Subject) -> Explanation | None:
    if not subject.is_in("/torch/utils/file_baton.py"):
        return None
    stacks = (stack.frames for process in subject.job.snapshot.processes for stack in process.stacks)
    if any(activity.is_in_compiler(frames) and "file_baton" not in frames[0].file for frames in stacks):
        return Explanation(f"{subject.name} waits for the build lock of a torch extension, which is being built.")
    return Explanation(
        f"{subject.name} waits for the build lock of a torch extension. No process of this job here is building, "
        "so the lock is probably stale.",
        "Delete the file `lock` in the extension's build folder, under TORCH_EXTENSIONS_DIR or "
        "~/.cache/torch_extensions, unless another host is building there.",
    )


RULES = (_python_lock, _thread_wait, _file_lock, _build_lock)
