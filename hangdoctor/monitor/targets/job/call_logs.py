"""Compares the call logs of a node's ranks on every tick, and keeps the calls that differ until they are reported."""

import contextlib
import hashlib
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hangdoctor.analysis.align.digests import DigestComparison, classes, first_difference
from hangdoctor.journal import call_log, records
from hangdoctor.journal.call_log_history import CallLogHistories, ExtendedCallLog
from hangdoctor.journal.file import JournalFile
from hangdoctor.model.call_log import CallRange, Digest
from hangdoctor.model.code import Frames
from hangdoctor.model.errors import InputError
from hangdoctor.model.operations import Excerpt, Group
from hangdoctor.model.snapshot import Process, Snapshot
from hangdoctor.monitor.tracked_process import TrackedProcess
from hangdoctor.readers.snapshot_masking import mask_snapshot

_LONGEST_EXCERPT = 256  # enough to show what a rank usually does
_CALLS_IN_ALL_EXCERPTS = 4096
_MAX_SHARED_GROUPS = 32


@dataclass
class KeptCalls:
    pid: int
    excerpt: Excerpt
    sites: dict[int, Frames]

    def add_to(self, process: Process) -> None:
        *earlier, call = self.excerpt.calls
        same = (op for op in process.operations if (op.group, op.entered_ns) == (call.group, call.entered_ns))
        known = next(same, replace(call, seq=None))
        excerpt = Excerpt([*earlier, replace(call, state=known.state)], self.excerpt.count, known.seq or 0)
        process.groups = [replace(view, excerpt=excerpt) if view.id == call.group else view for view in process.groups]
        process.sites = self.sites | process.sites


def with_kept_calls(snapshot: Snapshot, kept: Sequence[KeptCalls]) -> Snapshot:
    if not kept:
        return snapshot
    processes = {process.pid: replace(process) for process in snapshot.processes}
    for calls in kept:
        if calls.pid in processes:
            calls.add_to(processes[calls.pid])
    return mask_snapshot(replace(snapshot, processes=list(processes.values())))


def _key(group: Group) -> int:
    identity = group.membership and group.membership.world, group.generation, group.name, group.backend, group.members
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=7).digest(), "little")


@dataclass
class _RankLog:
    file: JournalFile
    tap_events: int = -1
    keys: dict[int, int | None] = field(default_factory=dict)
    """By the group's serial. None if the group cannot be compared."""
    groups: dict[int, Group] = field(default_factory=dict)
    digests: dict[int, Digest] = field(default_factory=dict)
    """Like `groups`, by key."""

    def _learn_groups(self, rank: TrackedProcess, serials: Iterable[int]) -> None:
        world = rank.identity.default_world if rank.identity.is_numbered_apart else None
        slots = records.read_groups(self.file, self.file.header(), rank.identity.rank, world)
        known, self.keys, self.groups = self.keys, dict.fromkeys(serials), {}
        for serial, (group, *_) in slots.items():
            if len(group.members or ()) > 1:
                self.keys[serial] = key = known.get(serial) or _key(group)
                self.groups[key] = group

    def refresh(self, rank: TrackedProcess) -> set[int]:
        """Returns the keys of the groups that have moved on."""
        header = rank.header
        has_calls = header.grown and header.tap_events != self.tap_events
        if not has_calls or not (self.keys or call_log.has_call_log(self.file)):
            return set()
        self.tap_events, stored = header.tap_events, call_log.read_digests(self.file, header.group_limit)
        if any(each.group not in self.keys for each in stored):
            self._learn_groups(rank, (each.group for each in stored))
        keyed = ((self.keys[each.group], each) for each in stored)
        before = self.digests
        self.digests = {key: Digest(key, rank.pid, each.position, each.sums) for key, each in keyed if key}
        return {key for key, digest in self.digests.items() if digest != before.get(key)}


class CallLogs:
    def __init__(self) -> None:
        self._ranks: dict[int, _RankLog] = {}
        self._comparisons: dict[int, DigestComparison[int]] = {}
        """By key, the group that has moved on last at the end."""
        self._uncompared: set[int] = set()
        self._copies: dict[tuple[int, int], ExtendedCallLog] = {}
        self.histories = CallLogHistories()
        self.found: list[KeptCalls] = []
        """The calls that differ among this node's ranks."""
        self.requested: list[KeptCalls] = []
        """Those that a cluster's leader has asked for."""

    def _digests(self, key: int) -> dict[int, Digest]:
        return {pid: rank.digests[key] for pid, rank in self._ranks.items() if key in rank.digests}

    def _is_local(self, key: int) -> bool:
        views = [rank.groups[key] for rank in self._ranks.values() if key in rank.groups]
        return bool(views) and len(views) >= len(views[0].members or ())

    def _refresh(self, ranks: Sequence[TrackedProcess]) -> None:
        known = {rank.file: rank for rank in self._ranks.values()}
        self._ranks = {rank.pid: known.get(rank.file) or _RankLog(rank.file) for rank in ranks}
        moved = set[int]().union(*(self._ranks[rank.pid].refresh(rank) for rank in ranks))
        if not moved <= self._comparisons.keys():  # a new group may have taken the place of a destroyed one
            self._comparisons = {key: each for key, each in self._comparisons.items() if self._digests(key)}
        for key in moved:
            self._comparisons[key] = self._comparisons.pop(key) if key in self._comparisons else DigestComparison()
        self._uncompared |= moved

    def compare(self, ranks: Sequence[TrackedProcess], spans_nodes: bool, now_s: float) -> bool:
        """Returns whether it has found calls that differ. A cluster's leader compares the groups that span nodes."""
        known, is_last = len(self.found), all(rank.has_ended for rank in ranks)
        self._refresh(ranks)
        for key in list(self._uncompared):
            comparison = self._comparisons.get(key)
            if comparison and comparison.is_paused(now_s) and not is_last:
                continue
            self._uncompared.remove(key)
            if comparison and (not spans_nodes or self._is_local(key)):
                self._compare_group(key, comparison, now_s)
        return len(self.found) > known

    def _compare_group(self, key: int, comparison: DigestComparison[int], now_s: float) -> None:
        if (suspicion := comparison.compare(self._digests(key))) is None:
            return
        logs = {pid: self._copy(key, pid) for pid in suspicion.members}
        position = first_difference([log.range(suspicion.first, suspicion.last) for log in logs.values()])
        comparison.conclude(position is not None, now_s)
        if position is not None:
            self.found += self._keep(key, position, {(key, pid): log for pid, log in logs.items()})

    def _copy(self, key: int, pid: int) -> ExtendedCallLog:
        return self.histories.log(pid, self._ranks[pid].file, self._ranks[pid].groups[key])

    def _keep(self, key: int, position: int, copies: dict[tuple[int, int], ExtendedCallLog]) -> list[KeptCalls]:
        logs = {pid: copies.get((key, pid)) or self._copy(key, pid) for pid in self._digests(key)}
        kept = []
        for pid, log in logs.items():
            rank = self._ranks[pid]
            length = max(1, min(_LONGEST_EXCERPT, _CALLS_IN_ALL_EXCERPTS // len(rank.groups[key].members or ())))
            if excerpt := log.excerpt(position, length):
                sites = {call.site: rank.file.site(call.site) for call in excerpt.calls if call.site}
                kept.append(KeptCalls(pid, excerpt, sites))
        return kept

    def shared_digests(self, ranks: Sequence[TrackedProcess]) -> list[Digest]:
        """Of the groups that span nodes and were used last: one for each class of this node's ranks."""
        self._refresh(ranks)
        shared = []
        for key in [key for key in self._comparisons if not self._is_local(key)][-_MAX_SHARED_GROUPS:]:
            if digests := self._digests(key):
                found = classes(digests)
                pids = [min(members) for members in found.by_sum.values()] if found else list(digests)
                shared += [digests[pid] for pid in pids]
        return shared

    def hold(self, key: int | None) -> None:
        self._copies = {(key, pid): self._copy(key, pid) for pid in self._digests(key)} if key else {}

    def read_range(self, key: int, pid: int, first: int, last: int) -> CallRange:
        log = self._copies.get((key, pid))
        return log.range(first, last) if log else CallRange([], {})

    def keep(self, key: int, position: int) -> None:
        self.requested = self._keep(key, position, self._copies)

    def outlive_journals(self) -> None:
        """The journals are closed and deleted when the ranks have ended, and the leader may ask after that."""
        ranks, self._ranks = self._ranks, {}
        for pid, rank in ranks.items():
            with contextlib.suppress(OSError, InputError):  # something has deleted the journal already
                rank.file, self._ranks[pid] = JournalFile(rank.file.path), rank
                weakref.finalize(rank, rank.file.close)
