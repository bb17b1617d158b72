"""The report that a person reads: the verdict, then the evidence, then what to do."""

import io
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import TextIO

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from hangdoctor.model.diagnosis import Diagnosis, Finding
from hangdoctor.model.hardware import Gpu, Hardware, Rise
from hangdoctor.model.ranges import fold, name_ranks
from hangdoctor.model.snapshot import Snapshot
from hangdoctor.reports.stacks import merge_stacks
from hangdoctor.reports.text import printable

_UNWRAPPED = 100_000  # a line that goes to a log stays one line, for grep
_MAX_ROWS = 8
_MAX_STACKS = 4
_CALM = {
    "healthy": "no rank holds another up",
    "idle": "the job is waiting for work",
    "unknown": "the evidence does not tell whether the job is hung",
}

Row = tuple[Text, ...]


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style)


def _grid(rows: Iterable[Row]) -> Iterator[RenderableType]:
    if listed := list(rows):
        if not any(row[-1].plain for row in listed):  # rich takes an empty column's width from its neighbour
            listed = [row[:-1] for row in listed]
        table = Table.grid(padding=(0, 3))
        table.add_column(no_wrap=len(max((row[0].plain for row in listed), key=len)) < 24, overflow="fold")
        for _ in listed[0][1:]:
            table.add_column(overflow="fold")
        for row in listed:
            table.add_row(*row)
        yield Padding(table, (1, 0, 0, 2), expand=False)


def _labelled(label: str, lines: Iterable[str]) -> Iterator[Row]:
    for index, line in enumerate(lines):
        yield _text("" if index else label, "bold"), _text(line)


def _verdict(finding: Finding, state: str | None) -> Text:
    lead = "ALSO" if state is None else state.upper()
    style = "bold yellow" if finding.kind == "straggler" else "bold red"
    if state == "hung" and finding.waited_s >= 1:
        lead += f" for {finding.waited_s:.0f} s"
    tag = f"  [{finding.kind}, {finding.confidence}]"
    return Text.assemble(_text(f"{lead}: ", style), _text(finding.headline, "bold"), _text(tag, "dim"))


def _standings(finding: Finding, full: bool) -> Iterator[Row]:
    shown = finding.standings if full else finding.standings[:_MAX_ROWS]
    for standing in shown:
        style = "bold red" if standing.is_culprit else ""
        yield (
            _text(standing.who, style),
            _text(standing.doing, style),
            _text(standing.where, "cyan"),
        )
    if rest := [rank for standing in finding.standings[len(shown) :] for rank in standing.ranks]:
        yield _text(name_ranks(rest)), _text("see the bundle's summary.txt", "dim"), _text("")


def _stacks(snapshot: Snapshot, diagnosis: Diagnosis, full: bool) -> Iterator[Row]:
    if diagnosis.state == "slow" and not full:  # one moment's stacks say little of a job that moves
        return
    culprits = {pid for finding in diagnosis.findings for pid in finding.culprit_pids}
    merged = merge_stacks(snapshot, culprits, full)
    for index, stack in enumerate(merged if full else merged[:_MAX_STACKS]):
        yield (
            _text("" if index else "Stacks", "bold"),
            _text(stack.title, "bold red" if stack.is_culprit else "bold"),
        )
        yield from ((_text(""), _text(f"  {frame}")) for frame in stack.native)
        for frame in stack.frames:
            file = frame.file if full else frame.file.rpartition("/")[2]
            source = snapshot.source(frame)
            line = _text(f"  {file}:{frame.line} in {frame.function}")
            yield _text(""), Text.assemble(line, _text(f"   {source.text}" if source else "", "dim"))


def _ago(host: Hardware, at_ns: int) -> str:
    seconds = max(0, host.observed_ns - at_ns) / 1e9
    return f"{seconds:.0f} s ago" if seconds < 600 else f"{timedelta(seconds=round(seconds))} ago"


def _risen(host: Hardware, rises: list[Rise]) -> Iterator[str]:
    return (f"{rise.counter} +{rise.by} seen {_ago(host, rise.noticed_ns)}" for rise in rises)


def _gpu_facts(host: Hardware, gpu: Gpu) -> Iterator[str]:
    yield gpu.state or "not read"
    if gpu.blocked_in:
        yield f"{gpu.blocked_in} did not return"
    if gpu.is_spinning:
        yield f"{gpu.busy_percent}% busy"
    if gpu.busy_percent:
        yield f"memory {gpu.memory_busy_percent}% busy"
    if gpu.power_w and gpu.power_limit_w:
        yield f"{gpu.power_w} of {gpu.power_limit_w} W"
    if gpu.used_bytes is not None and gpu.total_bytes:
        yield f"{gpu.used_bytes / 2**30:.1f} of {gpu.total_bytes / 2**30:.0f} GiB"
    if gpu.throttled_by:
        yield f"throttled by {' and '.join(gpu.throttled_by)}"
    if gpu.ecc_errors:
        yield f"{gpu.ecc_errors} uncorrectable ECC in all"
    if gpu.remapping:
        yield f"row remapping {gpu.remapping}"
    if gpu.links_lost:
        yield f"NVLink {fold(gpu.links_lost)} went down"
    yield from _risen(host, gpu.rises)
    yield from (f"Xid {xid.code} {_ago(host, xid.at_ns)}" for xid in gpu.xids)


def _users(snapshot: Snapshot, gpu: Gpu) -> str:
    users = [process for process in snapshot.watched if gpu.uuid in process.gpus]
    ranks = [process.rank for process in users if process.role == "rank" and process.rank is not None]
    others = [process.name for process in users if process.role != "rank" or process.rank is None]
    return ", ".join([*([name_ranks(ranks)] if ranks else []), *others])


def _gpus(snapshot: Snapshot, full: bool) -> Iterator[str]:
    """Failed ones first. Those that the job is known to leave alone are only in the bundle."""
    is_mapped = all(process.gpus for process in snapshot.ranks or snapshot.watched)
    listed = [(host, gpu, _users(snapshot, gpu)) for host in snapshot.hardware for gpu in host.gpus]
    listed = [(host, gpu, users) for host, gpu, users in listed if full or users or gpu.failure or not is_mapped]
    listed.sort(key=lambda row: (not row[1].failure, not row[1].xids))
    for host, gpu, users in listed[: None if full else _MAX_ROWS]:
        where = f" of {host.host}" if len(snapshot.hardware) > 1 else ""
        yield f"{gpu.title}{where}{f' ({users})' if users else ''}: {'; '.join(_gpu_facts(host, gpu))}"
    if not full and len(listed) > _MAX_ROWS:
        yield f"and {len(listed) - _MAX_ROWS} more; see the bundle's summary.txt"


def _links(snapshot: Snapshot) -> Iterator[str]:
    """Only those with something amiss."""
    for host in snapshot.hardware:
        for port in host.ports:
            if port.rises or port.went_down_ns or (port.was_used and not port.is_active):
                yield f"{port.name} of {host.host}: {'; '.join([port.state, *_risen(host, port.rises)])}"
        for xid in host.switch_xids:
            yield f"SXid {xid.code} on {host.host} {_ago(host, xid.at_ns)}: {xid.text}"


def _gaps(snapshot: Snapshot) -> Iterator[str]:
    ranks = {process.pid: process.rank for process in snapshot.ranks if process.rank is not None}
    grouped: dict[tuple[str, str], list[int]] = {}
    for gap in snapshot.gaps:
        grouped.setdefault((gap.what, gap.why), []).extend([ranks[gap.pid]] if gap.pid in ranks else [])
    for (what, why), affected in grouped.items():
        yield f"{what}{f' of {name_ranks(affected)}' if affected else ''}: {why}"


def _parts(diagnosis: Diagnosis, snapshot: Snapshot, bundle: Path | None, full: bool) -> Iterator[RenderableType]:
    if not diagnosis.findings:
        yield _text(f"{diagnosis.state.upper()}: {_CALM.get(diagnosis.state, '')}", "bold")
    closing: list[Row] = []
    for index, finding in enumerate(diagnosis.findings):
        if index:
            yield from _grid(closing)
            yield Text()
        yield _verdict(finding, None if index else diagnosis.state)
        yield from _grid(_standings(finding, full))
        closing = [*_labelled("Why", finding.evidence), *_labelled("Next", finding.advice)]
    closing += _labelled("Note", diagnosis.remarks)
    if diagnosis.state not in ("healthy", "idle"):
        closing += _labelled("GPUs", _gpus(snapshot, full))
        closing += _labelled("Links", list(_links(snapshot))[: None if full else _MAX_ROWS])
    closing += _stacks(snapshot, diagnosis, full)
    closing += _labelled("Missing", list(_gaps(snapshot))[: None if full else _MAX_ROWS])
    closing += _labelled("Bundle", [str(bundle)] if bundle else [])
    yield from _grid(closing)


def _render(parts: Iterable[RenderableType], stream: TextIO | None) -> str:
    buffer = io.StringIO()
    if stream is not None and stream.isatty():
        console = Console(file=buffer, force_terminal=True, width=Console(file=stream).width)
    else:
        console = Console(file=buffer, force_terminal=False, color_system=None, width=_UNWRAPPED)
    for part in parts:
        console.print(part)
    return "".join(line.rstrip() + "\n" for line in buffer.getvalue().splitlines())


def render_report(diagnosis: Diagnosis, snapshot: Snapshot, bundle: Path | None, stream: TextIO) -> str:
    """Coloured and wrapped if the stream is a terminal, else plain."""
    return _render(_parts(diagnosis, snapshot, bundle, full=False), stream)


def render_summary(diagnosis: Diagnosis, snapshot: Snapshot) -> str:
    """For the bundle: plain, with every thread's whole stack."""
    return _render(_parts(diagnosis, snapshot, None, full=True), None)
