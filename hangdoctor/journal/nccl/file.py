"""Reads the bytes of an NCCL trace while its process runs, is stopped or has died."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from hangdoctor.journal import layout
from hangdoctor.journal.slot_file import SlotFile
from hangdoctor.model.errors import DamagedFile, NewerFormat

SUFFIX = ".nccl"
_NAME = re.compile(r"(\d+)-(\d+)" + re.escape(SUFFIX))
_COMMUNICATORS = layout.Region(layout.TRACE_HEADER.size, layout.TRACE_COMMUNICATORS, layout.TRACE_COMMUNICATOR)
_LINKS = layout.Region(_COMMUNICATORS.end, layout.TRACE_LINKS, layout.TRACE_LINK)
_CALLS = layout.Region(_LINKS.end, layout.TRACE_CALLS, layout.TRACE_CALL)
_DIGESTS = layout.Region(_CALLS.end, layout.TRACE_COMMUNICATORS, layout.CALL_DIGEST)
_KINDS = layout.Region(_DIGESTS.end, layout.TRACE_KINDS, layout.TRACE_KIND)
_LOGGED_COUNT = layout.Region(_KINDS.end, 1, 8)
_LOG = layout.Region(_LOGGED_COUNT.end, layout.TRACE_LOGGED_CALLS, layout.TRACE_LOGGED_CALL)


class TraceHeader(NamedTuple):
    magic: bytes
    version: int
    flags: int
    calls: int
    kernel_ns: int
    communicators: int
    exit_ns: int
    exit_status: int


class Communicator(NamedTuple):
    serial: int
    flags: int
    hash: int
    rank: int
    size: int
    created_ns: int
    closed_ns: int
    issued: int


class Call(NamedTuple):
    id: int
    flags: int
    communicator: int
    seq: int
    thread: int
    entered_ns: int
    started_ns: int
    finished_ns: int
    elements: int
    peer: int
    capture: int
    channels_started: int
    channels_stopped: int
    function: bytes
    datatype: bytes

    @property
    def has_finished(self) -> bool:
        # Not by the number of channels that NCCL announces: for a send, older releases report on fewer.
        return 0 < self.channels_started <= self.channels_stopped

    @property
    def is_outstanding(self) -> bool:
        return bool(self.flags & layout.CALL_HAS_KERNEL) and not self.has_finished


class LoggedCall(NamedTuple):
    entered_ns: int
    elements: int
    position: int
    communicator: int
    peer: int
    kind: int


class LinkCount(NamedTuple):
    communicator: int
    name: str
    peer: int
    total: int


def trace_path(folder: Path, pid: int, start_ticks: int) -> Path:
    return folder / f"{pid}-{start_ticks:016d}{SUFFIX}"


def writer_of(name: str) -> tuple[int, int] | None:
    """The pid and start ticks in a trace's file name. None for another file."""
    found = _NAME.fullmatch(name)
    return (int(found[1]), int(found[2])) if found else None


class TraceFile(SlotFile):
    def _check(self) -> None:
        header = self.header()
        if header.magic != layout.TRACE_MAGIC:
            raise DamagedFile("it is not an NCCL trace", "move it out of the folder", self.path)
        if header.version != layout.TRACE_VERSION:
            cause = f"it has trace format {header.version}, and this hangdoctor reads {layout.TRACE_VERSION}"
            raise NewerFormat(cause, path=self.path)
        self.read(_CALLS.end - 1, 1)
        self._has_log = os.fstat(self._fd).st_size >= _LOG.end

    def header(self) -> TraceHeader:
        return TraceHeader._make(layout.TRACE_HEADER.unpack(self.read(0, layout.TRACE_HEADER.size)))

    def communicators(self) -> list[Communicator]:
        slots = self.slots(_COMMUNICATORS, 0, self.header().communicators, stamp_size=4)
        found = (Communicator._make(layout.TRACE_COMMUNICATOR.unpack(raw)) for raw in slots)
        return sorted(known for known in found if 0 <= known.rank < known.size <= layout.MAX_GROUP_SIZE)

    def links(self) -> list[LinkCount]:
        counts = layout.TRACE_LINK.iter_unpack(self.read(_LINKS.start, _LINKS.end - _LINKS.start))
        return [
            LinkCount(key >> 33, "recv" if key >> 32 & 1 else "send", key % (1 << 32) - 1, total)
            for key, total in counts
            if key
        ]

    def calls(self, newest: int | None) -> list[Call]:
        """Oldest first. If the host is more than `newest` calls ahead of its device, all are read."""
        written = self.header().calls
        count = min(written, _CALLS.slots, newest or _CALLS.slots)
        slots = self.slots(_CALLS, written - count + 1, count)
        calls = sorted(Call._make(layout.TRACE_CALL.unpack(raw)) for raw in slots)
        return self.calls(None) if newest and any(call.is_outstanding for call in calls) else calls

    def digests(self) -> list[tuple[int, int, int, bytes]]:
        """One may be torn, which only costs a look at the calls."""
        count = min(self.header().communicators, _DIGESTS.slots) if self._has_log else 0
        stored = layout.CALL_DIGEST.iter_unpack(self.read(_DIGESTS.start, count * _DIGESTS.slot_size))
        return [fields for fields in stored if fields[2]]

    def kinds(self) -> dict[int, tuple[bytes, bytes]]:
        """The function and the data type that each `LoggedCall.kind` stands for."""
        stored = layout.TRACE_KIND.iter_unpack(self.read(_KINDS.start, _KINDS.end - _KINDS.start))
        return {index: (function, datatype) for index, (_, function, datatype) in enumerate(stored) if function[0]}

    def logged_calls(self, communicator: int) -> list[LoggedCall]:
        """In no order."""
        logged = int.from_bytes(self.read(_LOGGED_COUNT.start, _LOGGED_COUNT.slot_size), "little")
        calls = map(LoggedCall._make, layout.TRACE_LOGGED_CALL.iter_unpack(b"".join(self.slots(_LOG, 0, logged))))
        return [call for call in calls if call.communicator == communicator]
