"""The source lines that a report or a rule will want, since a bundle travels without the code."""

import ast
import functools
import os
import stat
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator

from hangdoctor.collectors.symbols import as_seen_by
from hangdoctor.model.code import Frame, SourceLine
from hangdoctor.model.layers import is_own_code
from hangdoctor.model.snapshot import Process
from hangdoctor.readers.masking import mask_code

_MAX_FILE_BYTES = 2 << 20
_MAX_LINE = 200
_RECENT_SITES = 256


def _frames_of(process: Process) -> Iterator[Frame]:
    for stack in process.stacks:
        yield from (*stack.frames, *stack.earlier)
    for hotspot in process.hotspots:
        yield from hotspot.frames
    for error in process.exceptions:
        yield from error.frames
    recent = dict.fromkeys(call.site for call in reversed(process.calls))
    for site in list(recent)[:_RECENT_SITES]:
        yield from process.sites.get(site, ())


@functools.lru_cache(maxsize=64)
def _parse(path: str, modified_ns: int) -> tuple[list[str], list[tuple[range, str]], list[tuple[range, str]]]:
    """The file's lines, and the lines that each `if` and each loop governs, with its test."""
    with tokenize.open(path) as file:
        text = file.read()
    branches: list[tuple[range, str]] = []
    loops: list[tuple[range, str]] = []

    def visit(node: ast.AST) -> None:
        if isinstance(node, ast.If | ast.IfExp):
            test = ast.unparse(node.test)
            for branch, shown in ((node.body, test), (node.orelse, f"not ({test})")):
                parts = branch if isinstance(branch, list) else [branch]
                if parts:
                    branches.append((range(parts[0].lineno, (parts[-1].end_lineno or 0) + 1), shown))
        elif isinstance(node, ast.For | ast.AsyncFor | ast.While):
            span = range(node.lineno, (node.body[-1].end_lineno or 0) + 1)
            loops.append((span, ast.unparse(node.test) if isinstance(node, ast.While) else ""))
        for child in ast.iter_child_nodes(node):
            visit(child)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            visit(ast.parse(text))
    except (SyntaxError, RecursionError):  # written for a newer Python
        branches.clear()
    return text.split("\n"), branches, loops


def read_sources(processes: Iterable[Process]) -> dict[str, dict[int, SourceLine]]:
    wanted = defaultdict(set)
    seen_by: dict[str, int] = {}
    for process in processes:
        for frame in _frames_of(process):
            if is_own_code(frame):
                wanted[frame.file].add(frame.line)
                seen_by.setdefault(frame.file, 0 if process.ending else process.pid)
    sources = {}
    for path, numbers in wanted.items():
        try:
            here = str(as_seen_by(seen_by[path], path))
            found = os.stat(here)
            if not stat.S_ISREG(found.st_mode) or found.st_size > _MAX_FILE_BYTES:
                continue
            lines, branches, loops = _parse(here, found.st_mtime_ns)
        except (OSError, SyntaxError, ValueError):
            continue
        sources[path] = {
            number: SourceLine(
                mask_code(lines[number - 1].strip())[:_MAX_LINE],
                tuple(mask_code(test)[:_MAX_LINE] for span, test in branches if number in span),
                tuple((span.start, mask_code(test)[:_MAX_LINE]) for span, test in loops if number in span),
            )
            for number in sorted(numbers)
            if 0 < number <= len(lines)
        }
    return sources
