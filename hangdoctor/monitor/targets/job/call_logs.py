"""Compares the call logs of a node's ranks on every tick, and keeps the calls that differ until they are reported."""

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

from msgspec.structs import replace

from hangdoctor.analysis.align.digests import (
    DigestComparison,
    classes,
    comparison_of,
    first_difference,
    sum_of_balances,
    sum_of_digests,
)
from hangdoctor.journal import call_log
from hangdoctor.journal.call_log import CallLog, RecorderLog, SplitsLog
from hangdoctor.journal.call_log_history import CallLogHistories, ExtendedCallLog
from hangdoctor.journal.file import JournalFile
from hangdoctor.journal.nccl.call_log import TraceLog
from hangdoctor.journal.nccl.history import FIRST_GROUP_ID
from hangdoctor.model.call_log import CallRange, Digest, LogKind, log_kind
from hangdoctor.model.code import Frames
from hangdoctor.model.errors import InputError
from hangdoctor.model.operations import Excerpt, Operation
from hangdoctor.model.snapshot import Process, Snapshot
from hangdoctor.monitor.targets.job.rank_digests import KINDS, RankDigests
from hangdoctor.monitor.tracked_process import TrackedProcess
from hangdoctor.readers.snapshot_masking import mask_snapshot

_LONGEST_EXCERPT = 256  # enough to show what a rank usually does
_CALLS_IN_ALL_EXCERPTS = 4096
_MAX_SHARED_GROUPS = 32
_RECORDER_LAG_S = 1.0
_LATE_MEMBER_S = 2.0

_Log = CallLog | ExtendedCallLog | TraceLog


@dataclass
class KeptCalls:
    pid: int
    excerpt: Excerpt
    sites: dict[int, Frames]

    def _is_last_call(self, operation: Operation) -> bool:
        call = self.excerpt.calls[-1]
        has_its_position = self.excerpt.is_recorded and operation.seq == call.seq and not operation.counted_apart
        return operation.group == call.group and (has_its_position or operation.entered_ns == call.entered_ns)

    def add_to(self, process: Process) -> None:
        *earlier, call = self.excerpt.calls
        known = next(filter(self._is_last_call, process.operations), replace(call, seq=None))
        calls = [*earlier, replace(call, state=known.state)]
        seq_in_history = 0 if known.batch else known.seq or 0  # there, the members of a batch share one position
        excerpt = replace(self.excerpt, calls=calls, seq_in_history=seq_in_history)
        process.groups = [replace(view, excerpt=excerpt) if view.id == call.group else view for view in process.groups]
        process.sites = self.sites | process.sites


@dataclass
class _Difference:
    """Two members can show it before the others, which tell who is wrong, have made that call."""

    key: int
    position: int
    group_size: int
    found_s: float
    kept: list[KeptCalls]

    @property
    def needs_recorder(self) -> bool:
        """Only the recorder can show that it is the same call."""
        return len({calls.excerpt.count for calls in self.kept}) > 1

    def is_ready(self, now_s: float) -> bool:
        lacks_members = len(self.kept) < self.group_size
        return now_s - self.found_s >= max(_RECORDER_LAG_S * self.needs_recorder, _LATE_MEMBER_S * lacks_members)


def with_kept_calls(snapshot: Snapshot, kept: Sequence[KeptCalls]) -> Snapshot:
    if not kept:
        return snapshot
    processes = {process.pid: replace(process) for process in snapshot.processes}
    for calls in kept:
        if calls.pid in processes:
            calls.add_to(processes[calls.pid])
    return mask_snapshot(replace(snapshot, processes=list(processes.values())))


def has_open_kept_call(snapshot: Snapshot) -> bool:
    """If the ranks wait for it later, only its excerpts can show why they hang."""
    excerpts = (view.excerpt for rank in snapshot.ranks for view in rank.groups if view.excerpt)
    return any(not each.seq_in_history and each.calls[-1].state in ("issued", "blocked") for each in excerpts)


class CallLogs:
    def __init__(self) -> None:
        self._ranks: dict[int, RankDigests] = {}
        self._comparisons: dict[int, DigestComparison[int]] = {}
        """By key, the group that has moved on last at the end."""
        self._uncompared: set[int] = set()
        self._kinds: set[int] = set()
        """The logs that some rank has had a use for. The others are not read."""
        self._copies: dict[tuple[int, int], _Log] = {}
        self._incomplete: list[_Difference] = []
        self.histories = CallLogHistories()
        self.found: list[KeptCalls] = []
        """The calls that differ among this node's ranks."""
        self.requested: list[KeptCalls] = []
        """Those that a cluster's leader has asked for."""

    def _members(self, key: int) -> dict[int, Digest]:
        return {pid: rank.digests[key] for pid, rank in self._ranks.items() if key in rank.digests}

    def _digests(self, key: int) -> dict[int, Digest]:
        """Of splits, the first rank has the sum of all."""
        digests = self._members(key)
        if not digests or log_kind(key) != LogKind.SPLITS:
            return digests
        first = next(iter(digests))
        return {first: sum_of_digests(list(digests.values()), len(self._ranks[first].groups[key].members or ()))}

    def _is_local(self, key: int) -> bool:
        views = [rank.groups[key] for rank in self._ranks.values() if key in rank.groups]
        return bool(views) and len(views) >= len(views[0].members or ())

    def _refresh(self, ranks: Sequence[TrackedProcess]) -> None:
        known = {rank.file: rank for rank in self._ranks.values()}
        self._ranks = {
            rank.pid: known.get(rank.file) or RankDigests(rank.file, rank.identity.start_ticks) for rank in ranks
        }
        grown = [(rank, self._ranks[rank.pid]) for rank in ranks if rank.header.grown]
        active = [log.file for rank, log in grown if log.has_new_events(rank)]
        for file in active:
            self._kinds.update(compress(KINDS, call_log.described_bytes(file)))
        moved: set[int] = set()
        for rank in ranks:
            self._ranks[rank.pid].refresh_trace(rank, moved)
        for kind in self._kinds if active else ():
            for rank, log in grown:
                log.refresh(rank, kind, self._comparisons, moved)
        if not moved <= self._comparisons.keys():  # a new group may have taken the place of a destroyed one
            self._comparisons = {key: each for key, each in self._comparisons.items() if self._members(key)}
        for key in moved:
            self._comparisons[key] = self._comparisons.pop(key) if key in self._comparisons else comparison_of(key)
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
        for difference in list(self._incomplete):
            self._add_late_members(difference)
            if is_last or difference.is_ready(now_s):
                self._incomplete.remove(difference)
                kept = difference.kept
                self.found += self._with_recorded_positions(kept) if difference.needs_recorder else kept
        return len(self.found) > known

    def _compare_group(self, key: int, comparison: DigestComparison[int], now_s: float) -> None:
        if (suspicion := comparison.compare(self._digests(key))) is None:
            return
        pids = self._members(key) if log_kind(key) == LogKind.SPLITS else suspicion.members
        logs = {pid: self._copy(key, pid) for pid in pids}
        position = first_difference([log.range(suspicion.first, suspicion.last) for log in logs.values()])
        comparison.conclude(position is not None, now_s)
        if position is None:
            return
        kept = self._keep(key, position, self._members(key), {(key, pid): log for pid, log in logs.items()})
        group_size = len(self._ranks[next(iter(pids))].groups[key].members or ())
        self._incomplete.append(_Difference(key, position, group_size, now_s, kept))

    def _add_late_members(self, difference: _Difference) -> None:
        key, position, known = difference.key, difference.position, {calls.pid for calls in difference.kept}
        arrived = (pid for pid, digest in self._members(key).items() if digest.position >= position)
        difference.kept += self._keep(key, position, [pid for pid in arrived if pid not in known], {})

    def _with_recorded_positions(self, kept: list[KeptCalls]) -> list[KeptCalls]:
        for calls in kept:
            if calls.pid in self._ranks and not calls.excerpt.is_recorded:
                file, call = self._ranks[calls.pid].file, calls.excerpt.calls[-1]
                calls.excerpt.recorded_seq = call_log.recorded_position(file, call.entered_ns)
        return kept

    def _copy(self, key: int, pid: int) -> _Log:
        file, group = self._ranks[pid].file, self._ranks[pid].groups[key]
        if group.id >= FIRST_GROUP_ID and (trace := self._ranks[pid].trace):
            return TraceLog(trace, group)
        if log_kind(key) == LogKind.TAPS:
            return self.histories.log(pid, file, group)
        return RecorderLog(file, group) if log_kind(key) == LogKind.RECORDER else SplitsLog(file, group)

    def _keep(
        self, key: int, position: int, pids: Iterable[int], copies: dict[tuple[int, int], _Log]
    ) -> list[KeptCalls]:
        logs = {pid: copies.get((key, pid)) or self._copy(key, pid) for pid in pids}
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
        self._copies = {(key, pid): self._copy(key, pid) for pid in self._members(key)} if key else {}

    def read_range(self, key: int, pid: int, first: int, last: int) -> CallRange:
        if log_kind(key) == LogKind.SPLITS:
            return sum_of_balances([log.range(first, last) for log in self._copies.values()])
        log = self._copies.get((key, pid))
        return log.range(first, last) if log else CallRange([], {})

    def keep(self, key: int, position: int) -> None:
        self.requested = self._with_recorded_positions(self._keep(key, position, self._members(key), self._copies))

    def outlive_journals(self) -> None:
        """The journals are closed and deleted when the ranks have ended, and the leader may ask after that."""
        ranks, self._ranks = self._ranks, {}
        for pid, rank in ranks.items():
            with contextlib.suppress(OSError, InputError):  # something has deleted the journal already
                rank.file, self._ranks[pid] = JournalFile(rank.file.path), rank
                weakref.finalize(rank, rank.file.close)
                rank.file.trace(rank.start_ticks)  # opens it
