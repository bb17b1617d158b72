"""A process that waits for a DataLoader worker or another child."""

from collections.abc import Iterator

from hangdoctor.analysis import activity
from hangdoctor.analysis.explanations.subject import Explanation, Subject
from hangdoctor.model.layers import user_frame
from hangdoctor.model.snapshot import Process

_MAX_CHILDREN = 2
_WAITS_FOR_CHILDREN = ("/subprocess.py", "/multiprocessing/popen_", "/multiprocessing/pool.py")
_HOUSEKEEPING = ("resource_tracker", "forkserver")


def _as_subject(parent: Subject, child: Process, kind: str) -> Subject:
    stack = next((stack for stack in child.stacks if stack.is_main), None)
    return Subject(parent.job, parent.rank, child, stack, f"{kind} (pid {child.pid})")


def _whereabouts(child: Subject) -> str:
    if ending := child.process.ending:
        return f"{child.name} has ended" + (f" by {ending.signal}." if ending.signal else ".")
    if frame := user_frame(child.frames):
        text = child.job.source_text(frame)
        return f"{child.name} is at {child.place}" + (f": `{text}`." if text else ".")
    command = " ".join(child.process.command)[:100]
    doing = "running" if activity.is_running(child.process) else "asleep"
    return f"{child.name}{f', `{command}`,' if command else ''} is {doing}."


def _workers(subject: Subject, children: list[Process]) -> Iterator[tuple[Explanation, Subject | None]]:
    advice = "Give the dataset's reads a timeout, and pass timeout= to the DataLoader."
    yield Explanation(f"{subject.name} waits for its DataLoader to produce a batch.", advice), None
    workers = [_as_subject(subject, child, "Its loader worker") for child in children if child.role == "loader worker"]
    # An idle worker waits for indices; one with a batch to make is inside the fetcher.
    working = [worker for worker in workers if worker.is_in("/_utils/fetch.py")]
    working = working or [worker for worker in workers if not worker.is_in("/multiprocessing/queues.py")]
    for worker in working[:_MAX_CHILDREN]:
        yield Explanation(_whereabouts(worker)), worker


def awaited(subject: Subject) -> Iterator[tuple[Explanation, Subject | None]]:
    """Each with the child to look into, if there is one."""
    job, parent = subject.job, subject.process
    children = [
        p for p in job.snapshot.processes if p.parent_pid == parent.pid and job.is_local(parent, p) and not p.ending
    ]
    blocker = subject.blocker
    if subject.waits_for_loader:
        yield from _workers(subject, children)
        return
    named = [child for child in children if blocker and child.pid in {holder.pid for holder in blocker.holders}]
    inner, _ = activity.split_at_standard_library(subject.frames)
    if not named and any(file in frame.file for frame in inner for file in _WAITS_FOR_CHILDREN):
        named = [
            child
            for child in children
            if child.role != "loader worker" and not any(word in " ".join(child.command) for word in _HOUSEKEEPING)
        ]
        named.sort(key=lambda child: not any(user_frame(stack.frames) for stack in child.stacks))
    if named and not (blocker and blocker.kind in ("full pipe", "socket", "file lock")):
        advice = "Give the wait for the child a timeout." if subject.stack else ""
        yield Explanation(f"{subject.name} waits for a child process.", advice), None
    for process in named[:_MAX_CHILDREN]:
        child = _as_subject(subject, process, "Its child")
        yield Explanation(_whereabouts(child)), child
