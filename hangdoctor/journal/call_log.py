"""Reads a journal's call logs and their digests."""

from collections.abc import Iterator
from itertools import islice
from struct import Struct
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.journal import layout, records
from hangdoctor.journal.file import JournalFile
from hangdoctor.model.call_log import CallRange, LogKind
from hangdoctor.model.operations import Excerpt, Group, Operation

_MODULUS = 1 << 32
_TAPPED = 1 << layout.LOGGED_TAPPED_SHIFT


class _Regions(NamedTuple):
    counts: layout.Region
    digests: layout.Region
    descriptions: layout.Region
    entries: layout.Region


_REGIONS = (
    _Regions(layout.CALL_LOG_COUNTS_AT, layout.CALL_DIGESTS, layout.CALL_DESCRIPTIONS, layout.CALL_LOG),
    _Regions(layout.RECORDER_LOG_COUNTS_AT, layout.RECORDER_DIGESTS, layout.RECORDER_DESCRIPTIONS, layout.RECORDER_LOG),
    _Regions(layout.SPLITS_LOG_COUNTS_AT, layout.SPLITS_DIGESTS, layout.SPLITS_DESCRIPTIONS, layout.SPLITS_LOG),
)
"""In the order of LogKind, and of the counts in the file."""
_DESCRIBED_IN_EACH = Struct("<" + "8xI4x" * len(_REGIONS))


DigestFields = tuple[int, int, int, bytes]
"""Those of `StoredDigest`, as a plain tuple."""


class StoredDigest(NamedTuple):
    group: int
    calls: int
    position: int
    sums: bytes


class _Counts(NamedTuple):
    logged: int
    described: int


class _Entry(NamedTuple):
    position: int
    description: int
    entered_ns: int


class _Description(NamedTuple):
    group: int
    name: int
    site: int
    exception: int
    peer: int
    reduce_op: int
    details_size: int


def read_digests(file: JournalFile, group_limit: int, kind: int = LogKind.TAPS) -> list[DigestFields]:
    """One may be torn, which only costs a look at the calls."""
    region = _REGIONS[kind].digests
    content = _read(file, region, min(group_limit, region.slots))
    return [fields for fields in layout.CALL_DIGEST.iter_unpack(content) if fields[2]]


def described_bytes(file: JournalFile) -> tuple[int, ...]:
    """By LogKind. 0 for a log that has no call of its own, or that the journal is too old to have."""
    return _DESCRIBED_IN_EACH.unpack(file.read(_REGIONS[0].counts.start, _DESCRIBED_IN_EACH.size))


def _read(file: JournalFile, region: layout.Region, slots: int | None = None) -> bytes:
    return file.read(region.start, (region.slots if slots is None else slots) * region.slot_size)


def _read_counts(file: JournalFile, kind: int = LogKind.TAPS) -> _Counts:
    return _Counts._make(layout.CALL_LOG_COUNTS.unpack(_read(file, _REGIONS[kind].counts)))


def is_written(file: JournalFile, kind: int) -> bool:
    return bool(_read_counts(file, kind).logged)


def recorded_position(file: JournalFile, entered_ns: int) -> int:
    """The Flight Recorder's position of a tapped call, modulo 2**32. 0 if the recorder log does not have it."""
    content = _read(file, layout.RECORDER_LOG) if is_written(file, LogKind.RECORDER) else b""
    at = content.find((entered_ns | _TAPPED).to_bytes(8, "little"))
    return 0 if at % layout.LOGGED_CALL.size else int(layout.LOGGED_CALL.unpack_from(content, at)[-1])


def read_turns(file: JournalFile) -> float:
    """How many times the process has filled its log."""
    return _read_counts(file).logged / layout.CALL_LOG.slots


class RawLog:
    """A copy of the log, for all groups. The process cannot overwrite it."""

    def __init__(self, file: JournalFile, kind: LogKind = LogKind.TAPS) -> None:
        self.digests, regions = read_digests(file, file.header().group_limit, kind), _REGIONS[kind]
        before = _read_counts(file, kind)
        content, self.descriptions = _read(file, regions.entries), _read(file, regions.descriptions)
        self.counts = _read_counts(file, kind)
        slots, size = regions.entries.slots, layout.LOGGED_CALL.size
        intact = max(0, min(before.logged, slots, slots - 1 - (self.counts.logged - before.logged)))
        end = before.logged % slots * size
        self.entries = memoryview(content[end:] + content[:end])[(slots - intact) * size :]


class CallLog:
    """One group's calls, in an earlier copy of the log or in a new one."""

    def __init__(self, file: JournalFile, group: Group, raw: RawLog | None = None) -> None:
        self._group, self._decoder = group, records.Decoder(file, {group.id: group})
        slot, raw = records.read_groups(file, file.header()).get(group.id), raw or RawLog(file)
        self._flags = slot.flags if slot else layout.GROUP_RACED
        digests = (digest for digest in map(StoredDigest._make, raw.digests) if digest.group == group.id)
        self._digest = next(digests, StoredDigest(group.id, 0, 0, b""))
        self._entries, self._descriptions, self._counts = raw.entries, raw.descriptions, raw.counts
        self._calls: dict[int, Operation | None] = {}

    def _description(self, at: int, size: int) -> bytes:
        start = at % len(self._descriptions)
        first = self._descriptions[start : start + size]
        return first + self._descriptions[: size - len(first)]

    def _head(self, at: int) -> _Description | None:
        """None if the call is in another group, or its description has been overwritten."""
        if (self._counts.described - at) % _MODULUS > len(self._descriptions):
            return None
        head = _Description._make(layout.CALL_DESCRIPTION.unpack(self._description(at, layout.CALL_DESCRIPTION.size)))
        return head if head.group == self._group.id else None

    def _operation(self, record: records.Record) -> Operation | None:
        return self._decoder.python_call(record)

    def _decode(self, at: int) -> Operation | None:
        if (head := self._head(at)) is None:
            return None
        group, name, site, exception, peer, reduce_op, size = head
        details = self._description(at + layout.CALL_DESCRIPTION.size, size)
        fields = (layout.OP_FINISHED, name, group, site, 0, exception, peer, 0, reduce_op, size, 0, details)
        return self._operation(records.Record._make((*[0] * 8, *fields)))

    def _all_entries(self) -> Iterator[tuple[int, int, int]]:
        """Of all groups, the newest first, as plain tuples of `_Entry`'s fields."""
        words = self._entries.cast("I")
        return zip(words[::-4], words[-2::-4], self._entries.cast("Q")[-2::-2], strict=True)

    def _newest_first(self) -> Iterator[tuple[int, int, int]]:
        """The group's entries up to its digest."""
        if self._flags & layout.GROUP_RACED:  # its positions mean nothing to other ranks
            return
        calls, last = self._calls, self._digest.position
        for position, at, entered_ns in self._all_entries():
            if at not in calls:
                calls[at] = self._decode(at)
            if calls[at] and (behind := (last - position) % _MODULUS) < _MODULUS // 2:
                yield last - behind, at, entered_ns

    def range(self, first: int, last: int) -> CallRange:
        indexes: dict[int, int] = {}
        calls = {}
        for position, at, _ in self._newest_first():
            if position < first:
                break
            if position <= last:
                calls[position] = indexes.setdefault(at, len(indexes))
        return CallRange([call for at in indexes if (call := self._calls[at])], calls)

    def excerpt(self, position: int, length: int) -> Excerpt | None:
        """None if it has no call at that position."""
        entries = self._newest_first()
        later, newest = next(((n, entry) for n, entry in enumerate(entries) if entry[0] <= position), (0, None))
        if newest is None or newest[0] != position:
            return None
        oldest_first = map(_Entry._make, reversed([newest, *islice(entries, length - 1)]))
        calls = [
            replace(call, seq=entry.position, entered_ns=entry.entered_ns)
            for entry in oldest_first
            if (call := self._calls[entry.description])
        ]
        is_self_counted = self._flags & layout.GROUP_SELF_COUNTED
        return Excerpt(calls, 0 if is_self_counted else (self._digest.calls - later) % _MODULUS)


class RecorderLog(CallLog):
    """One group's calls at the Flight Recorder's positions. Those that Python issued are taken from the taps' log."""

    def __init__(self, file: JournalFile, group: Group) -> None:
        super().__init__(file, group, RawLog(file, LogKind.RECORDER))
        self._taps = CallLog(file, group)
        self._unread_tapped, self._tapped, self._tapped_from_ns = self._taps._newest_first(), dict[int, int](), _TAPPED

    def _operation(self, record: records.Record) -> Operation | None:
        return next(iter(self._decoder.recorder_entries([record])), None)

    def _tapped_call(self, entered_ns: int) -> int | None:
        """Its key in `_calls`, which is negative."""
        while 0 < entered_ns < self._tapped_from_ns:
            _, at, self._tapped_from_ns = next(self._unread_tapped, (0, 0, 0))
            if self._tapped_from_ns:
                self._tapped[self._tapped_from_ns], self._calls[~at] = ~at, self._taps._calls[at]
        return self._tapped.get(entered_ns)

    def _newest_first(self) -> Iterator[tuple[int, int, int]]:
        """Of several entries at one position, only the newest counts."""
        if self._flags & layout.GROUP_RACED and self._flags & layout.GROUP_IN_GRAPHS:  # a capture was miscounted
            return
        calls, last, previous = self._calls, self._digest.position, -1
        for position, at, entered_ns in self._all_entries():
            is_tapped = entered_ns >= _TAPPED
            if not is_tapped and at not in calls:
                calls[at] = self._decode(at)
            is_own = at == self._group.id if is_tapped else calls[at]
            if is_own and previous < (behind := (last - position) % _MODULUS) < _MODULUS // 2:
                previous, entered_ns = behind, entered_ns % _TAPPED
                if (key := self._tapped_call(entered_ns) if is_tapped else at) is not None:
                    yield last - behind, key, entered_ns

    def excerpt(self, position: int, length: int) -> Excerpt | None:
        found = super().excerpt(position, length)
        return found and Excerpt(found.calls, 0, is_recorded=True)


class SplitsLog(CallLog):
    """One group's all_to_all calls, with their sizes."""

    def __init__(self, file: JournalFile, group: Group) -> None:
        super().__init__(file, group, RawLog(file, LogKind.SPLITS))

    def _operation(self, record: records.Record) -> Operation | None:
        return super()._operation(record._replace(peer=-1))

    def range(self, first: int, last: int) -> CallRange:
        """It does not decode the splits, as there can be millions."""
        balances, newest = {}, self._digest.position
        for stored, at, _ in () if self._flags & layout.GROUP_RACED else self._all_entries():
            if first <= (position := newest - (newest - stored) % _MODULUS) <= last and (head := self._head(at)):
                balances[position] = head.peer % _MODULUS
        return CallRange([], {}, balances)

    def excerpt(self, position: int, length: int) -> Excerpt | None:
        """The calls before it say nothing about its splits."""
        return super().excerpt(position, 1)
