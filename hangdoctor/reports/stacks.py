"""Merges the stacks that several ranks share."""

from collections.abc import Collection
from typing import NamedTuple

from hangdoctor.model.code import Frames
from hangdoctor.model.layers import is_own_code
from hangdoctor.model.ranges import name_ranks
from hangdoctor.model.snapshot import Process, Snapshot

_BRIEF_FRAMES = 5


class MergedStack(NamedTuple):
    title: str
    frames: Frames
    is_culprit: bool


def _brief(frames: Frames) -> Frames:
    """The application's frames, under the one library call that it is in."""
    first_own = next((index for index, frame in enumerate(frames) if is_own_code(frame)), None)
    if first_own is None:
        return frames[:_BRIEF_FRAMES]
    library = [frame for frame in frames[:first_own] if frame.function not in ("wrapper", "decorate_context")]
    return (*library[-1:], *filter(is_own_code, frames[first_own:]))[:_BRIEF_FRAMES]


def _owner(process: Process, snapshot: Snapshot) -> str:
    parent = next((rank for rank in snapshot.ranks if rank.pid == process.parent_pid), None)
    return f"{process.role} {process.pid}" + (f" of rank {parent.rank}" if parent else "")


def merge_stacks(snapshot: Snapshot, culprits: Collection[int], full: bool) -> list[MergedStack]:
    """Culprits first. In brief, only the ranks' main threads and a culprit's threads in its own code."""
    shared: dict[tuple[bool, str, Frames], list[int]] = {}
    others = []
    for process in snapshot.processes:
        guilty = process.role == "rank" and process.rank in culprits
        for stack in process.stacks:
            if not (full or stack.is_main or (guilty and any(map(is_own_code, stack.frames)))):
                continue
            thread = "" if stack.is_main else f', thread "{stack.name or stack.tid or stack.thread}"'
            frames = stack.frames if full else _brief(stack.frames)
            if process.role == "rank" and process.rank is not None:
                shared.setdefault((not guilty, thread, frames), []).append(process.rank)
            elif full:
                others.append(MergedStack(_owner(process, snapshot) + thread, frames, False))
    ordered = sorted(shared.items(), key=lambda item: (item[0][0], bool(item[0][1]), min(item[1])))
    merged = [
        MergedStack(name_ranks(ranks) + thread, frames, not innocent) for (innocent, thread, frames), ranks in ordered
    ]
    return merged + others
