"""Reports of many lines that are read as a whole: RAS as text or JSON, and py-spy's JSON."""

import contextlib
import re
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from hangdoctor.model.errors import InputError
from hangdoctor.model.logs import Writer
from hangdoctor.model.ras import RasReport
from hangdoctor.readers import nccl_ras
from hangdoctor.readers.logs.prefixes import Line
from hangdoctor.readers.logs.record import Format, Record
from hangdoctor.readers.logs.stack_dumps import StackDumps
from hangdoctor.readers.masking import mask_text
from hangdoctor.readers.pyspy_json import DumpedThread

_MAX_BYTES = 96 << 20
_LINE_OVERHEAD, _COPIES = 60, 4  # what a line costs in memory until it has been decoded
_MAX_OPEN = 4096
_MAX_LINES = 50_000
_RAS_OPENING = re.compile(r"NCCL version \S+ compiled with CUDA|Job summary$")
_RAS_FINDING = re.compile(r"#\d+-\d+ \([0-9a-f]+\) [A-Z]+$|(?:INCOMPLETE|DEAD)$")
_RAS_LINE = re.compile(r"[\d#(=]|[A-Z]+$|Rank |Process |Communicator|Missing |The |Errors|Warnings|Group |Job |Nodes ")
_JSON_LINE = re.compile(r'["{}\]]|\[$')
_RAS_JSON = re.compile(r'(?:\{\s*)?"nccl_version": ?"')
_THREAD_JSON = re.compile(r'"pid": \d+,$')
_LISTENS = 50


@dataclass
class _Open:
    kind: Literal["RAS text", "RAS JSON", "thread"]
    lines: list[str] = field(default_factory=list)
    depth: int = 0
    size: int = 0


def _outside_strings(line: str) -> str:
    return "".join(line.replace("\\\\", "").replace('\\"', "").split('"')[::2])


class Documents(Format):
    TRIGGERS = ("compiled with CUDA", "Job summary", "MISMATCH", "INCOMPLETE", "DEAD", ") ERROR", '"nccl_v', '"pid":')

    def __init__(self, record: Record, stack_dumps: StackDumps) -> None:
        super().__init__(record)
        self._stack_dumps = stack_dumps
        self._open: dict[Writer, _Open] = {}
        self._size = 0

    def feed(self, line: Line) -> None:
        text, begun = line.text.strip(), self._open.get(line.writer)
        if begun and begun.kind == "RAS text" and (_RAS_OPENING.match(text) and len(begun.lines) > 2):
            self._close(line.writer)
            begun = None
        if begun is None and (begun := self._begin(line.writer, text)) is None:
            return
        if begun.lines and not (_RAS_LINE if begun.kind == "RAS text" else _JSON_LINE).match(text):
            return
        begun.lines.append(text)
        size = _LINE_OVERHEAD + _COPIES * len(text)
        begun.size, self._size = begun.size + size, self._size + size
        self.listen(_LISTENS)
        if begun.kind != "RAS text" and ("{" in text or "}" in text):
            bare = _outside_strings(text)
            begun.depth += bare.count("{") - bare.count("}")
        if begun.kind != "RAS text" and begun.depth <= 0:
            self._close(line.writer)
        elif self._size > _MAX_BYTES:
            if begun.kind == "RAS JSON":
                raise InputError("its RAS report is too large to read; give the text form, from `ncclras -v`")
            self.flush()
        elif begun.kind != "RAS JSON" and len(begun.lines) > _MAX_LINES:
            self._close(line.writer)

    def flush(self) -> None:
        for writer in list(self._open):
            self._close(writer)

    def _begin(self, writer: Writer, text: str) -> _Open | None:
        if '"owns_gil"' in text and text.startswith("["):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                for thread in msgspec.json.decode(text, type=list[DumpedThread]):
                    self._stack_dumps.take_json(writer, thread)
        elif len(self._open) >= _MAX_OPEN:
            return None
        elif _RAS_OPENING.match(text) or _RAS_FINDING.match(text):
            self._open[writer] = _Open("RAS text")
        elif _RAS_JSON.match(text):
            self._open[writer] = _Open("RAS JSON") if text.startswith("{") else _Open("RAS JSON", ["{"], 1)
        elif _THREAD_JSON.match(text):
            self._open[writer] = _Open("thread", ["{"], 1)
        return self._open.get(writer)

    def _close(self, writer: Writer) -> None:
        begun = self._open.pop(writer)
        self._size -= begun.size
        text = "\n".join(begun.lines).rstrip(",")
        # Other programs print JSON that begins alike.
        with contextlib.suppress(InputError, msgspec.DecodeError, RecursionError):
            if begun.kind == "thread":
                self._stack_dumps.take_json(writer, msgspec.json.decode(text, type=DumpedThread))
            elif begun.kind == "RAS JSON":
                self._take_ras(nccl_ras.read_report(text.encode(errors="replace")))
            else:
                self._take_ras(nccl_ras.read_excerpt(text))

    def _take_ras(self, report: RasReport | None) -> None:
        if report:
            self.recognise("NCCL RAS output")
            for known in report.communicators:
                known.troubles = {mask_text(trouble): cohort for trouble, cohort in known.troubles.items()}
            self.record.ras = report
