"""Reads a journal's call log and its digests."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.journal import layout, records
from hangdoctor.journal.file import JournalFile
from hangdoctor.model.call_log import CallRange
from hangdoctor.model.operations import Excerpt, Group, Operation

_MODULUS = 1 << 32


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


def read_digests(file: JournalFile, group_limit: int) -> list[StoredDigest]:
    """One may be torn. It then differs from the others for a moment, which only costs a look at the calls."""
    content = _read(file, layout.CALL_DIGESTS, min(group_limit, layout.CALL_DIGESTS.slots))
    return [StoredDigest._make(fields) for fields in layout.CALL_DIGEST.iter_unpack(content) if fields[2]]


def has_call_log(file: JournalFile) -> bool:
    return bool(_read_counts(file).logged)


def _read(file: JournalFile, region: layout.Region, slots: int | None = None) -> bytes:
    return file.read(region.start, (region.slots if slots is None else slots) * region.slot_size)


def _read_counts(file: JournalFile) -> _Counts:
    return _Counts._make(layout.CALL_LOG_COUNTS.unpack(_read(file, layout.CALL_LOG_COUNTS_AT)))


def read_turns(file: JournalFile) -> float:
    """How many times the process has filled its log."""
    return _read_counts(file).logged / layout.CALL_LOG.slots


class RawLog:
    """A copy of the log, for all groups. The process cannot overwrite it."""

    def __init__(self, file: JournalFile) -> None:
        self.digests = read_digests(file, file.header().group_limit)
        before = _read_counts(file)
        content, self.descriptions = _read(file, layout.CALL_LOG), _read(file, layout.CALL_DESCRIPTIONS)
        self.counts = _read_counts(file)
        slots, size = layout.CALL_LOG.slots, layout.LOGGED_CALL.size
        intact = max(0, min(before.logged, slots, slots - 1 - (self.counts.logged - before.logged)))
        end = before.logged % slots * size
        self.entries = memoryview(content[end:] + content[:end])[(slots - intact) * size :]


class CallLog:
    """One group's calls, in an earlier copy of the log or in a new one."""

    def __init__(self, file: JournalFile, group: Group, raw: RawLog | None = None) -> None:
        self._group, self._decoder = group, records.Decoder(file, {group.id: group})
        slot, raw = records.read_groups(file, file.header()).get(group.id), raw or RawLog(file)
        self._flags = slot.flags if slot else layout.GROUP_RACED
        digests = (digest for digest in raw.digests if digest.group == group.id)
        self._digest = next(digests, StoredDigest(group.id, 0, 0, b""))
        self._entries, self._descriptions, self._counts = raw.entries, raw.descriptions, raw.counts
        self._calls: dict[int, Operation | None] = {}

    def _description(self, at: int, size: int) -> bytes:
        start = at % len(self._descriptions)
        first = self._descriptions[start : start + size]
        return first + self._descriptions[: size - len(first)]

    def _decode(self, at: int) -> Operation | None:
        """None if the call is in another group, or its description has been overwritten."""
        if (self._counts.described - at) % _MODULUS > len(self._descriptions):
            return None
        head = layout.CALL_DESCRIPTION
        group, name, site, exception, peer, reduce_op, size = head.unpack(self._description(at, head.size))
        if group != self._group.id:
            return None
        details = self._description(at + head.size, size)
        fields = (layout.OP_FINISHED, name, group, site, 0, exception, peer, 0, reduce_op, size, 0, details)
        return self._decoder.python_call(records.Record._make((*[0] * 8, *fields)))

    def _newest_first(self) -> Iterator[tuple[int, int, int]]:
        """The group's entries up to its digest, as plain tuples of `_Entry`'s fields."""
        if self._flags & layout.GROUP_RACED:  # its positions mean nothing to other ranks
            return
        words, calls, last = self._entries.cast("I"), self._calls, self._digest.position
        for position, at, entered_ns in zip(words[::-4], words[-2::-4], self._entries.cast("Q")[-2::-2], strict=True):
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
