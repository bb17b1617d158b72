"""What the installed plugins know of their engines, for those that look from outside."""

import functools
from collections.abc import Iterable
from importlib.metadata import entry_points

from hangdoctor.model.code import Frames
from hangdoctor.model.snapshot import Process
from hangdoctor.plugin.description import ENTRY_POINT_GROUP, Plugin

Chain = tuple[tuple[str, str], ...]


@functools.cache
def installed() -> tuple[Plugin, ...]:
    found = []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            found.append(entry.load())
        except Exception:  # the agent names a broken plugin, in the job that it is for
            continue
    return tuple(plugin for plugin in found if isinstance(plugin, Plugin))


def parse_chain(text: str) -> Chain:
    """Innermost first, as frames are."""
    calls = (call.strip().rpartition(":") for call in reversed(text.split(">")))
    return tuple((f"/{file}", function) for file, _, function in calls)


@functools.cache
def _idle_chains() -> list[Chain]:
    return [parse_chain(text) for plugin in installed() for text in plugin.idle]


def _holds(frames: Frames, chain: Chain) -> bool:
    return any(
        all(
            frame.function == name and frame.file.endswith(file) for frame, (file, name) in zip(run, chain, strict=True)
        )
        for run in (frames[at : at + len(chain)] for at in range(len(frames) - len(chain) + 1))
    )


def mark_idle_stacks(processes: Iterable[Process]) -> None:
    for stack in (stack for process in processes for stack in process.stacks):
        frames = tuple(frame for frame in stack.frames if "/hangdoctor/agent/" not in frame.file)
        stack.idle = any(_holds(frames, chain) for chain in _idle_chains())
