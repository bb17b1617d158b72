"""What the Python interpreter of a live culprit is doing."""

from hangdoctor.analysis import activity
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.explanations.subject import Explanation, Subject
from hangdoctor.model.layers import user_frame


def _gil(subject: Subject) -> Explanation | None:
    if not subject.process.gil_held:
        return None
    holder = next((stack for stack in subject.process.stacks if stack.holds_gil), None)
    who = (
        f'thread "{holder.name or holder.tid}", at {words.place(user_frame(holder.frames))},' if holder else "a thread"
    )
    return Explanation(
        f"{subject.name} is alive, but {who} holds the GIL in native code, so no other Python thread can run.",
        "Bound the time of that native call, or move it to another process.",
    )


def _left_the_step(subject: Subject) -> Explanation | None:
    if (
        subject.rank.has_ended
        or not subject.process.operations
        or not activity.waits_for_input(subject.job, subject.rank)
    ):
        return None
    last = subject.process.operations[-1]
    return Explanation(
        f"{subject.name} left the step after {words.numbered(subject.rank, last)} and waits for its next command "
        "or for input.",
        "Look for an exception that the worker loop swallowed, an early return, or a command that never reached it.",
    )


def _data_loader(subject: Subject) -> Explanation | None:
    if not any("/torch/utils/data/dataloader.py" in frame.file for frame in subject.frames):
        return None
    return Explanation(
        f"{subject.name} waits for its DataLoader to produce a batch.",
        "Give the dataset's reads a timeout, and pass timeout= to the DataLoader.",
    )


RULES = (_gil, _left_the_step, _data_loader)
