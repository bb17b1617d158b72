"""Pipes, sockets and files that a thread is blocked on."""

from hangdoctor.analysis.explanations.subject import Explanation, Subject


def _full_pipe(subject: Subject) -> Explanation | None:
    blocker = subject.blocker
    if blocker is None or blocker.kind != "full pipe":
        return None
    reader = subject.name_holders(blocker.holders) or "a process that cannot be seen from here"
    return Explanation(
        f"{subject.name} is blocked writing to a full pipe{f', its {blocker.what}' if blocker.what else ''}. "
        f"The reader, {reader}, has stopped reading.",
        "Make the reader drain the pipe, or write to a file.",
    )


def _empty_pipe(subject: Subject) -> Explanation | None:
    blocker = subject.blocker
    if blocker is None or blocker.kind != "empty pipe" or not blocker.holders or subject.is_in("/subprocess.py"):
        return None
    if subject.waits_for_loader:
        return None
    return Explanation(
        f"{subject.name} reads from a pipe that {subject.name_holders(blocker.holders)} should write to."
    )


def _socket(subject: Subject) -> Explanation | None:
    blocker = subject.blocker
    if blocker is None or blocker.kind != "socket":
        return None
    if not blocker.what.startswith("to "):
        return Explanation(f"{subject.name} is blocked on a socket{f' ({blocker.what})' if blocker.what else ''}.")
    peer = f", whose other end is {subject.name_holders(blocker.holders)}" if blocker.holders else ""
    return Explanation(
        f"{subject.name} is blocked on a socket {blocker.what}{peer}.",
        "Check that peer, and give the connection a timeout.",
    )


def _uninterruptible(subject: Subject) -> Explanation | None:
    thread, blocker = subject.thread, subject.blocker
    if thread is None or thread.state != "D" or thread.has_run:
        return None
    file = f" on {blocker.what}" if blocker and blocker.kind == "file" else ""
    inside = f", in the kernel's {thread.kernel_function}" if thread.kernel_function else ""
    return Explanation(
        f"{subject.name} is in uninterruptible {'I/O' if file else 'sleep'}{file}{inside}.",
        "Check that file system's server or the driver, and `dmesg` for hung tasks.",
    )


RULES = (_full_pipe, _empty_pipe, _socket, _uninterruptible)
