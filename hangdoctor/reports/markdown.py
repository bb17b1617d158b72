"""The report to paste into an issue.

All that comes from the job is inside fences. Outside them GitHub makes a link of `#4812` and a mention of `@name`,
however they are escaped.
"""

import io
import re
import textwrap
from collections.abc import Iterable, Iterator

from hangdoctor.model.blame import Blame
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.overview import Cell, Lineup, Overview, WaitPicture
from hangdoctor.model.snapshot import Snapshot
from hangdoctor.reports.environment import Fact, environment, variables
from hangdoctor.reports.excerpts import excerpts
from hangdoctor.reports.outline import outlines
from hangdoctor.reports.stacks import merge_stacks
from hangdoctor.reports.terminal import render_report
from hangdoctor.reports.text import printable
from hangdoctor.reports.wording import NO_RECORD, SIGNATURE, missing_lines, read_lines

_MAX_BYTES = 60_000  # GitHub takes 65,536 characters, and the user has something to say too
_SECTION_BYTES = 9_000
_WIDTH = 120
_MAX_LINE = 1_000
_HANGING = re.compile(r" *(?:\S+ {3,})?")
_CUT = "[cut short to fit an issue]"


def _wrapped(line: str) -> list[str]:
    line = printable(line[:_MAX_LINE]) + ("..." if len(line) > _MAX_LINE else "")
    hanging = _HANGING.match(line)
    indent = " " * min(24, max(2, hanging.end() if hanging else 0))
    pieces = textwrap.wrap(line, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    # Four spaces in, backticks cannot close a fence.
    return [f"    {piece}" if piece.lstrip().startswith("```") else piece for piece in pieces or [""]]


def _fenced(lines: Iterable[str], room: int) -> str:
    kept = []
    for piece in (piece for line in lines for piece in _wrapped(line)):
        if (room := room - len(piece.encode()) - 1) < 0:
            kept.append(_CUT)
            break
        kept.append(piece)
    return "\n".join(["```text", *kept, "```"]) if kept else ""


def _aligned(facts: list[Fact]) -> Iterator[str]:
    width = min(40, max((len(name) for name, _ in facts), default=0))
    return (f"{name:{width}}   {value}" for name, value in facts)


def _waits(picture: WaitPicture) -> Iterator[str]:
    if picture.arrows:
        yield "Some on the left wait for some on the right. Implied arrows are left out."
    for arrow in picture.arrows:
        source, target = picture.parties[arrow.source], picture.parties[arrow.target]
        yield f"{source.who}  --{arrow.relation}-->  {target.who}"


def _cell(cell: Cell) -> str:
    if not cell.name:
        return NO_RECORD[cell.state]
    return ", ".join(filter(None, [cell.name, cell.arguments, cell.where])) + f" [{cell.state}]"


def _operations(lineups: list[Lineup], blame: Blame) -> Iterator[str]:
    for lineup in lineups:
        yield lineup.title
        for row in lineup.rows:
            yield row.who + f" ({blame.word})" * row.is_culprit
            for index, (column, cell) in enumerate(zip(lineup.columns, row.cells, strict=True)):
                yield f"{'>' if index == lineup.focus else ' '} {column:9} {_cell(cell)}"
        if lineup.left_out:
            yield f"Not shown: {lineup.left_out}"


def _source(snapshot: Snapshot, diagnosis: Diagnosis) -> Iterator[str]:
    for excerpt in excerpts(snapshot, diagnosis):
        yield f"{excerpt.who}: {excerpt.place.file}:{excerpt.place.line} in {excerpt.place.function}"
        yield from (f"{'>' if at == excerpt.place.line else ' '} {at:5}  {text}" for at, text in excerpt.lines)


def _stacks(snapshot: Snapshot, blame: Blame) -> Iterator[str]:
    for stack in merge_stacks(snapshot, blame, full=True):
        yield stack.title + f" ({blame.word})" * stack.is_culprit
        yield from (f"  {frame}" for frame in stack.native)
        yield from (f"  {frame.file}:{frame.line} in {frame.function}" for frame in stack.frames)


def _sections(diagnosis: Diagnosis, snapshot: Snapshot, overview: Overview) -> Iterator[tuple[str, Iterable[str]]]:
    """Each as a template and its lines, the most needed first."""
    folded = "<details><summary>{}</summary>\n\n{{}}\n\n</details>".format
    blame = Blame(diagnosis.findings)
    kinds = "".join(f" (`{finding.kind}`, {finding.confidence})" for finding in diagnosis.findings[:1])
    verdict = render_report(diagnosis, snapshot, None, io.StringIO()).splitlines()
    yield f"## Diagnosis by hangdoctor: {diagnosis.state}{kinds}\n\n{{}}", verdict
    yield "### Environment\n\n{}", _aligned(environment(snapshot))
    yield folded("Environment variables"), _aligned(variables(snapshot))
    yield folded("Missing evidence"), missing_lines(snapshot)
    yield folded("Who waits for whom"), _waits(overview.waits)
    yield folded("Operations"), _operations(overview.lineups, blame)
    yield folded("Source lines"), _source(snapshot, diagnosis)
    yield from ((folded(title), lines) for title, lines in outlines(snapshot).items())
    yield folded("Whole stacks, innermost first"), _stacks(snapshot, blame)
    yield folded("Files read"), read_lines(snapshot)


def render_markdown(diagnosis: Diagnosis, snapshot: Snapshot, overview: Overview) -> str:
    text = f"<!-- {SIGNATURE} -->\n"
    for template, lines in _sections(diagnosis, snapshot, overview):
        if block := _fenced(lines, min(_SECTION_BYTES, _MAX_BYTES - len(text.encode()))):
            text += f"\n{template.format(block)}\n"
    return text
