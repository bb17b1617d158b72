"""Reads a journal's streams, and tells from their markers how far each operation has got."""

import uuid
from collections.abc import Iterable
from typing import NamedTuple, get_args

from hangdoctor.journal import layout
from hangdoctor.journal.file import JournalFile
from hangdoctor.model.operations import Operation
from hangdoctor.model.streams import FATAL_ERRORS, Marker, MarkerKind, Stream

_KINDS: tuple[MarkerKind, ...] = get_args(MarkerKind)
_STALE_NS = 1_000_000_000


class Markers(NamedTuple):
    streams: list[Stream]
    gpus: list[str]
    unpassed: dict[tuple[int, MarkerKind], bool]
    """By call. False where no recent query has looked, as during a capture."""
    reached_ns: dict[int, int]
    """By call, for those that a stream has just entered."""


def read_counts(file: JournalFile) -> list[tuple[Stream, bytes]]:
    """Each stream without its markers, and its GPU's UUID."""
    content = file.read(
        layout.STREAMS.start, min(file.header().stream_limit, layout.STREAMS.slots) * layout.STREAM.size
    )
    return [
        (Stream(device, handle, enqueued, passed, moved_ns=moved, checked_ns=checked, query_ns=query, error=error), gpu)
        for handle, gpu, device, error, enqueued, passed, moved, checked, query in layout.STREAM.iter_unpack(content)
    ]


def read_markers(file: JournalFile) -> Markers:
    """Call it after reading the operations: one is flagged as marked only once its marker is here."""
    found, heartbeat_ns = Markers([], [], {}, {}), file.header().heartbeat_ns
    for (stream, gpu), ring in zip(read_counts(file), layout.MARKERS, strict=False):
        if any(gpu) and (name := f"GPU-{uuid.UUID(bytes=gpu)}") not in found.gpus:
            found.gpus.append(name)
        slots = map(layout.MARKER.unpack, file.slots(ring, stream.passed, max(0, stream.enqueued - stream.passed) + 1))
        markers = {serial: Marker(_KINDS[kind % len(_KINDS)], at_ns, call_ns) for serial, at_ns, call_ns, kind in slots}
        is_fresh = stream.checked_ns > heartbeat_ns - _STALE_NS and not stream.error
        waiting = [marker for serial, marker in sorted(markers.items()) if stream.passed < serial <= stream.enqueued]
        for marker in waiting:
            found.unpassed[marker.call_ns, marker.kind] = is_fresh and marker.at_ns < stream.checked_ns
        stream.last_enqueued, stream.last_passed = markers.get(stream.enqueued), markers.get(stream.passed)
        if waiting and found.unpassed[waiting[0].call_ns, waiting[0].kind]:
            stream.stands_before = waiting[0]
        if stream.last_passed and stream.last_passed.kind == "before":
            found.reached_ns[stream.last_passed.call_ns] = stream.moved_ns
        if not stream.error or stream.error in FATAL_ERRORS:  # any other is about our markers, not the job
            found.streams.append(stream)
    return found


def apply_markers(calls: Iterable[tuple[Operation, int]], markers: Markers) -> None:
    """Each call comes with its flags. Markers outrank the Flight Recorder, which retires some operations at issue."""
    for call, flags in calls:
        if not flags & layout.OP_MARKED_BEFORE or call.state == "failed":
            continue
        key = call.replay_ns or call.entered_ns
        before, after, wait = (markers.unpassed.get((key, kind)) for kind in _KINDS[:3])
        if (flags & layout.OP_MARKED_AFTER and after is None) or (flags & layout.OP_MARKED_WAIT and wait is None):
            call.state = "finished"
            continue
        if before or after or (wait and (call.state == "unknown" or call.batch)):
            call.state, call.finished_ns = "blocked" if call.state == "blocked" else "issued", 0
        call.queued = bool(before)
        if after and before is None:
            call.started_ns = markers.reached_ns.get(key, key)
