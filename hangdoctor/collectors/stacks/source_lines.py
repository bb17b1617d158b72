"""The source lines that reports and detectors need. A bundle is read on machines that do not have the code."""

import ast
import contextlib
import functools
import os
import stat
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from hangdoctor.collectors.deadline import Deadline
from hangdoctor.collectors.memory.symbols import as_seen_by
from hangdoctor.collectors.source import Result, Source, Stage, Target, Update
from hangdoctor.collectors.stacks.control_flow import ControlFlow, Spans, control_flow
from hangdoctor.collectors.stacks.surrounding_lines import surrounding
from hangdoctor.model.code import Frame, Frames, SourceLine
from hangdoctor.model.layers import is_app_code, is_own_code, user_frame
from hangdoctor.model.snapshot import Process
from hangdoctor.readers.masking import mask_code

_MAX_FILE_BYTES = 2 << 20
_MAX_LINE = 200
_RECENT_SITES = 256


def _stacks_of(process: Process) -> Iterator[Frames]:
    for stack in (*process.stacks, *(stack for activity in process.activities for stack in activity.child_stacks)):
        yield from (stack.frames, stack.earlier, *(visit.frames for visit in stack.visits))
    yield from (hotspot.frames for hotspot in process.hotspots)
    yield from (error.frames for error in process.exceptions)
    excerpts = (view.excerpt for view in process.groups if view.excerpt)
    yield from (process.sites.get(call.site, ()) for excerpt in excerpts for call in excerpt.calls[-1:])
    recent = dict.fromkeys(call.site for call in reversed(process.calls))
    yield from (process.sites.get(site, ()) for site in list(recent)[:_RECENT_SITES])


@functools.lru_cache(maxsize=64)
def _parse(path: str, modified_ns: int, is_app: bool) -> tuple[tuple[str, ...], ControlFlow]:
    with tokenize.open(path) as file:
        text = file.read()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            flow = control_flow(ast.parse(text), is_app)
    except (SyntaxError, RecursionError):  # written for a newer Python
        flow = ControlFlow()
    return tuple(text.split("\n")), flow


def _read(pid: int, path: str, is_app: bool) -> tuple[tuple[str, ...], ControlFlow]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        here = str(as_seen_by(pid, path))
        found = os.stat(here)
        if stat.S_ISREG(found.st_mode) and found.st_size <= _MAX_FILE_BYTES:
            return _parse(here, found.st_mtime_ns, is_app)
    return (), ControlFlow()


def read_lines(pid: int, frame: Frame) -> tuple[str, ...]:
    """Of the frame's file, and not masked. Empty if it cannot be read."""
    return _read(pid, frame.file, is_app_code(frame))[0]


def _source_line(text: str, flow: ControlFlow, number: int) -> SourceLine:
    def starts(spans: Spans) -> tuple[tuple[int, str], ...]:
        return tuple((span.start, mask_code(test)[:_MAX_LINE]) for span, test in spans if number in span)

    def tests(spans: Spans) -> tuple[str, ...]:
        return tuple(test for _, test in starts(spans))

    return SourceLine(
        mask_code(text.strip())[:_MAX_LINE],
        tests(flow.conditions),
        starts(flow.loops),
        tests(flow.guards),
        tests(flow.decorators),
        starts(flow.loop_exits),
        len(text[: len(text) - len(text.lstrip())].expandtabs(4)) if text.strip() else 0,
    )


def read_sources(
    processes: Iterable[Process], is_wanted: Callable[[Frame], bool] = is_own_code, with_surroundings: bool = False
) -> dict[str, dict[int, SourceLine]]:
    """The surroundings are those of the lines that a finding can point at."""
    wanted, innermost = defaultdict(set), defaultdict(set)
    seen_by: dict[str, int] = {}
    for process in processes:
        for frames in _stacks_of(process):
            if with_surroundings and (own := user_frame(frames)):
                innermost[own.file].add(own.line)
            for frame in filter(is_wanted, frames):
                wanted[frame.file, is_app_code(frame)].add(frame.line)
                seen_by.setdefault(frame.file, 0 if process.ending else process.pid)
    sources: dict[str, dict[int, SourceLine]] = {}
    for (path, is_app), numbers in wanted.items():
        lines, flow = _read(seen_by[path], path, is_app)
        if not lines:
            continue
        numbers |= surrounding(lines, innermost[path])
        known = (number for number in sorted(numbers) if 0 < number <= len(lines))
        sources[path] = {number: _source_line(lines[number - 1], flow, number) for number in known}
    return sources


class SourceLines(Source):
    name = "source lines"
    stages = (Stage.SAMPLE, Stage.FULL, Stage.PROFILE)
    timeout_s = 1.0

    def applies_to(self, target: Target) -> bool:
        return True

    def collect(self, target: Target, deadline: Deadline) -> Iterator[Result]:
        snapshot = target.snapshot
        # The application first, since a library's large files can take up all the time.
        yield Update(snapshot, sources=snapshot.sources | read_sources(snapshot.processes, is_app_code))
        yield Update(snapshot, sources=read_sources(snapshot.processes))
        yield Update(snapshot, sources=read_sources(snapshot.processes, with_surroundings=True))  # only for reports
