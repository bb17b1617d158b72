"""Decodes a journal's groups, links and operation records into the model."""

import struct
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

import msgspec

from hangdoctor.journal import layout
from hangdoctor.journal.file import Header, JournalFile
from hangdoctor.model import torch_names
from hangdoctor.model.operations import Group, Link, Operation, OperationSource, OperationState, Tensor
from hangdoctor.model.recorder_entry import RecorderCall, RecorderEntry, fold_batches, to_operation
from hangdoctor.model.worlds import WorldRank

Tensors = tuple[Tensor, ...] | None
Details = tuple[Tensors, Tensors, tuple[int, ...], tuple[int, ...]]
_NO_DETAILS: Details = (None, None, (), ())


class Record(NamedTuple):
    id: int
    seq: int
    thread: int
    entered_ns: int
    returned_ns: int
    waited_ns: int
    finished_ns: int
    spill_at: int
    flags: int
    name: int
    group: int
    site: int
    thread_name: int
    exception: int
    peer: int
    tag: int
    reduce_op: int
    details_size: int
    batch: int
    details: bytes


class _Description(msgspec.Struct, array_like=True):
    name: str
    label: str
    backend: str
    generation: int
    own_rank: int | None = None
    membership: WorldRank | None = None
    remade: int = 0


class GroupSlot(NamedTuple):
    group: Group
    flags: int
    recorded: int


def read_groups(
    file: JournalFile, header: Header, rank: int | None = None, world: WorldRank | None = None
) -> dict[int, GroupSlot]:
    slots = {}
    for raw in file.slots(layout.GROUPS, 0, header.group_limit, stamp_size=4):
        serial, flags, issued, recorded, _, created, closed, _, members, stride, digest, description = (
            layout.GROUP.unpack(raw)
        )
        try:
            said = msgspec.json.decode(description.rstrip(b"\0"), type=_Description)
        except (msgspec.DecodeError, UnicodeError):
            continue
        group = Group(serial, said.name, file.members(members), said.label, said.backend, said.generation)
        group.membership, group.remade = said.membership, said.remade
        if flags & layout.GROUP_FOREIGN:
            group.foreign, group.is_queue = True, bool(flags & layout.GROUP_QUEUE)
            group.exact = not flags & layout.GROUP_RACED
            if not said.membership and world and said.own_rank == world.rank:
                group.membership = world
            elif not said.membership and said.own_rank != rank:  # it numbers the ranks in a way of its own
                group.members = None
        group.on_device = bool(flags & layout.GROUP_ON_DEVICE)
        group.issued, group.created_ns, group.closed_ns = issued, created, closed
        if stride:
            group.digest_stride, group.digest = stride, struct.unpack("<64I", digest)[: issued // stride]
        slots[serial] = GroupSlot(group, flags, recorded)
    return slots


def global_rank(group: Group, peer: int | None) -> int | None:
    if peer is None or peer < 0:
        return None
    if group.members is None:
        return peer
    return group.members[peer] if peer < len(group.members) else None


def read_links(file: JournalFile, groups: dict[int, GroupSlot]) -> list[Link]:
    content = file.read(layout.LINKS.start, layout.LINKS.end - layout.LINKS.start)
    return [
        Link(group, file.string(name), global_rank(groups[group].group, peer), tag, count)
        for group, name, peer, tag, count in layout.LINK.iter_unpack(content)
        if group in groups
    ]


def read_open(file: JournalFile, header: Header, source: OperationSource) -> list[Record]:
    stored = SOURCES[source]
    return [Record._make(layout.OP.unpack(raw)) for raw in file.slots(stored.open_slots, 0, stored.open_limit(header))]


def read_records(file: JournalFile, source: OperationSource, newest: int | None) -> list[Record]:
    # A record enters the ring before it leaves the open slots, so this order misses none.
    by_id = {record.id: record for record in read_open(file, file.header(), source)}
    ring, closed = SOURCES[source].ring, SOURCES[source].closed_count(file.header())
    count = min(closed, ring.slots, newest or ring.slots)
    for raw in file.slots(ring, closed - count, count):
        record = Record._make(layout.OP.unpack(raw))
        by_id[record.id] = record
    return sorted(by_id.values())


def _state(flags: int) -> OperationState:
    if flags & layout.OP_FAILED:
        return "failed"
    if flags & layout.OP_FINISHED:
        return "finished"
    if flags & layout.OP_BLOCKING:
        return "blocked"
    return "unknown" if flags & layout.OP_UNTRACKED else "issued"


def varints(content: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in content:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number & (1 << 63) - 1
            number = shift = 0


def _parse_details(content: bytes, dtype_name: Callable[[int], str]) -> Details:
    """Two lists of (dtype, sizes), each closed by 0, then two lists of splits."""
    numbers = varints(content)

    def sizes() -> tuple[int, ...]:
        return tuple([next(numbers) for _ in range(next(numbers))])

    def tensors() -> Tensors:
        return tuple([Tensor(dtype_name(dtype), sizes()) for dtype in iter(numbers.__next__, 0)])

    try:
        return tensors(), tensors(), sizes(), sizes()
    except StopIteration:
        return _NO_DETAILS


def _scalar_type(code: int) -> str:
    return torch_names.dtype_by_number(code - 1)  # 0 ends a list


class Decoder:
    """Most operations of a job repeat, so equal shapes are parsed once and shared."""

    def __init__(self, file: JournalFile, groups: dict[int, Group]) -> None:
        self._file, self._groups = file, groups
        self._details: dict[tuple[OperationSource, bytes], Details] = {}

    def _python_dtype(self, text_id: int) -> str:
        return self._file.string(text_id).removeprefix("torch.")

    def details(self, record: Record) -> bytes:
        size = record.details_size
        return record.details[:size] if size <= len(record.details) else self._file.spilled(record.spill_at, size)

    def _read_details(self, record: Record, source: OperationSource, dtype_name: Callable[[int], str]) -> Details:
        content = self.details(record)
        if (source, content) not in self._details:
            self._details[source, content] = _parse_details(content, dtype_name)
        return self._details[source, content]

    def python_call(self, record: Record) -> Operation:
        inputs, outputs, input_splits, output_splits = self._read_details(record, "python", self._python_dtype)
        return Operation(
            name=self._file.string(record.name),
            group=record.group,
            seq=record.seq or None,
            state=_state(record.flags),
            entered_ns=record.entered_ns,
            returned_ns=record.returned_ns,
            waited_ns=record.waited_ns,
            finished_ns=record.finished_ns,
            awaited=bool(record.flags & layout.OP_AWAITED),
            inputs=inputs,
            outputs=outputs,
            input_splits=input_splits,
            output_splits=output_splits,
            peer=global_rank(self._groups[record.group], record.peer),
            tag=record.tag,
            reduce_op=torch_names.reduce_op_by_number(record.reduce_op),
            batch=record.batch,
            site=record.site,
            thread=record.thread,
            thread_name=self._file.string(record.thread_name),
            exception=record.exception,
            parks=bool(record.flags & layout.OP_PARKS),
        )

    def python_calls(self, records: list[Record]) -> list[Operation]:
        return [self.python_call(record) for record in records]

    def _recorder_entry(self, record: Record) -> RecorderEntry:
        """The agent keeps the timeout in `tag`, and the p2p number in `batch`."""
        inputs, outputs, _, _ = self._read_details(record, "flight_recorder", _scalar_type)
        backend, name, peer = torch_names.parse_profiling_name(self._file.string(record.name))
        group_name = self._groups[record.group].name
        is_over, is_untracked = bool(record.flags & layout.OP_FINISHED), bool(record.flags & layout.OP_UNTRACKED)
        return RecorderEntry(
            RecorderCall(group_name, backend, name, peer, inputs, outputs, record.thread, record.tag, record.site),
            record.id,
            record.seq,
            record.batch,
            record.entered_ns,
            retired=is_over,
            completed=is_over and not is_untracked,
            retired_ns=record.finished_ns,
            is_outdated=is_untracked and not is_over,
        )

    def recorder_entries(self, records: list[Record]) -> list[Operation]:
        return fold_batches([to_operation(self._recorder_entry(r), self._groups[r.group]) for r in records])


class JournalSource(NamedTuple):
    """Where a journal keeps one source's records, and how they become operations."""

    open_slots: layout.Region
    open_limit: Callable[[Header], int]
    ring: layout.Region
    closed_count: Callable[[Header], int]
    decode: Callable[[Decoder, list[Record]], list[Operation]]


SOURCES: dict[OperationSource, JournalSource] = {
    "python": JournalSource(
        layout.TAP_OPEN, attrgetter("tap_open_limit"), layout.TAP_RING, attrgetter("tap_closed"), Decoder.python_calls
    ),
    "flight_recorder": JournalSource(
        layout.RECORDER_OPEN,
        attrgetter("recorder_open_limit"),
        layout.RECORDER_RING,
        attrgetter("recorder_closed"),
        Decoder.recorder_entries,
    ),
}
"""In the order in which one call passes through them."""
