"""Follows the digests of one rank's call logs, in its journal and in its NCCL trace."""

import hashlib
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import chain

from hangdoctor.journal import call_log, records
from hangdoctor.journal.call_log import DigestFields
from hangdoctor.journal.file import JournalFile
from hangdoctor.journal.nccl import call_log as trace_log
from hangdoctor.journal.nccl.file import TraceFile, TraceHeader
from hangdoctor.journal.nccl.history import to_group
from hangdoctor.model.call_log import Digest, LogKind
from hangdoctor.model.operations import Group
from hangdoctor.monitor.tracked_process import TrackedProcess

KINDS = range(len(LogKind))
_TAPS, _RECORDER = int(LogKind.TAPS), int(LogKind.RECORDER)  # an enum's members are slow to look up
_TRACE = -1
"""In place of a LogKind. A communicator is a group of its own, so the key for the taps is free for its log."""


def _key(group: Group) -> int:
    """Add a LogKind to it."""
    identity = group.membership and group.membership.world, group.key
    hashed = int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=7).digest(), "little")
    return hashed * len(LogKind)


@dataclass
class RankDigests:
    file: JournalFile
    start_ticks: int
    all_events: int = 0
    trace_header: TraceHeader | None = None
    events: dict[int, int] = field(default_factory=dict)
    """By LogKind: the header's count when its digests were read."""
    serials: dict[int, list[int]] = field(default_factory=dict)
    """By LogKind: the groups that have a digest, even if they have left the journal."""
    keys: dict[int, int | None] = field(default_factory=dict)
    """By the group's serial. None if the group cannot be compared."""
    groups: dict[int, Group] = field(default_factory=dict)
    """By key."""
    digests: dict[int, Digest] = field(default_factory=dict)
    """By key."""

    @property
    def trace(self) -> TraceFile | None:
        return self.file.trace(self.start_ticks)

    def _learn_groups(self, rank: TrackedProcess) -> None:
        world = rank.identity.default_world if rank.identity.is_numbered_apart else None
        slots = records.read_groups(self.file, self.file.header(), rank.identity.rank, world)
        communicators = self.trace.communicators() if rank.is_traced and self.trace else []
        known, self.keys, self.groups = self.keys, dict.fromkeys(chain(*self.serials.values())), {}
        for group in (*(slot.group for slot in slots.values()), *map(to_group, communicators)):
            if len(group.members or ()) > 1:
                self.keys[group.id] = key = known.get(group.id) or _key(group)
                self.groups |= {key + kind: group for kind in KINDS}
        self.digests = {key: each for key, each in self.digests.items() if key in self.groups}

    def has_new_events(self, rank: TrackedProcess) -> bool:
        before, self.all_events = self.all_events, rank.header.tap_events + rank.header.recorder_events
        return self.all_events != before

    def refresh(self, rank: TrackedProcess, kind: int, followed: Container[int], moved: set[int]) -> None:
        """Adds to `moved` each group that has moved on, if it is followed already or its digest covers a call."""
        header = rank.header
        events = header.recorder_events if kind == _RECORDER else header.tap_events
        if events == self.events.get(kind) or not (kind in self.events or call_log.is_written(self.file, kind)):
            return
        self.events[kind] = events
        self._update(rank, kind, call_log.read_digests(self.file, header.group_limit, kind), followed, moved)

    def refresh_trace(self, rank: TrackedProcess, moved: set[int]) -> None:
        if rank.trace_header != self.trace_header and self.trace:
            self.trace_header = rank.trace_header
            self._update(rank, _TRACE, trace_log.read_digests(self.trace), (), moved)

    def _update(
        self, rank: TrackedProcess, kind: int, stored: list[DigestFields], followed: Container[int], moved: set[int]
    ) -> None:
        for serial, calls, position, sums in stored:
            if serial not in self.keys:
                self.serials[kind] = [serial for serial, *_ in stored]
                self._learn_groups(rank)
            if (key := self.keys[serial]) is None:
                continue
            known = self.digests.get(key := key + (_TAPS if kind == _TRACE else kind))
            if known is None or known.position != position:
                self.digests[key] = Digest(key, rank.pid, position, sums)
                if calls or key in followed:
                    moved.add(key)
