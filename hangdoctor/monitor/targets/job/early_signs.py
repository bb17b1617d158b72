"""Cheap signs that a fault could be proved before the threshold. They only decide when to collect more."""

import zlib
from collections.abc import Sequence

from hangdoctor.cluster.messages import STOPPED
from hangdoctor.collectors.proc import procfs
from hangdoctor.collectors.proc.process_waits import ProcessWaits
from hangdoctor.collectors.proc.sleeps import read_sleep
from hangdoctor.model.snapshot import LASTING_STOP_CONFIRMATIONS, Process, Snapshot, Thresholds, is_side_thread
from hangdoctor.monitor.targets.job.sampling import FIRST_SAMPLE_NS
from hangdoctor.monitor.tracked_process import TrackedProcess

_EARLY_UNTIL_S = 6.0
_MAX_PLACES = 2  # enough to show that they differ
_ASLEEP, _IN_INFERRED_WAIT = STOPPED + 1, STOPPED + 2


def _place_of_wait(process: Process) -> int:
    """Equal for the ranks of all nodes that are inside one collective, or at the two ends of one transfer."""
    views = {view.id: view for view in process.groups}
    blocked = (op for op in reversed(process.operations) if op.state == "blocked" and op.group in views)
    if (op := next(blocked, None)) is None:
        return _IN_INFERRED_WAIT
    ends = {"send": (process.rank, op.peer), "recv": (op.peer, process.rank)}.get(op.name)
    return zlib.crc32(repr((views[op.group].key, op.seq, op.tag, ends)).encode())


def _issues_from_side_thread(process: Process) -> bool:
    return any(is_side_thread(op.thread_name) for op in process.operations[-1:])


def _is_in_long_sleep(pid: int, tid: int, threshold_s: float) -> bool:
    """Or waits for a mutex that it holds."""
    sleep = read_sleep(pid, tid)
    return sleep.sleeps_s >= threshold_s and (not sleep.on_futex or sleep.mutex_owner == tid)


def _may_not_wake(process: Process, waits: ProcessWaits, threshold_s: float) -> bool:
    """Only stacks tell which side thread is the one that issues."""
    pid, side_tids = process.pid, procfs.thread_ids(process.pid) if _issues_from_side_thread(process) else ()
    is_main_asleep = waits.read(pid, pid).sleeps_s >= threshold_s
    return is_main_asleep or any(_is_in_long_sleep(pid, tid, threshold_s) for tid in side_tids)


class EarlySigns:
    def __init__(self) -> None:
        self.needs_stacks = False
        """They could show that a late rank cannot wake."""
        self.needs_next_sample = False
        """A late rank has just begun a sleep that no healthy job takes, so one more sample may confirm the fault."""
        self._places: dict[TrackedProcess, tuple[int, int]] = {}
        """Where each rank stood, with the time of its last progress before that."""

    def observe(self, ranks: Sequence[TrackedProcess], tails: Snapshot, thresholds: Thresholds, now_ns: int) -> None:
        self.needs_stacks, self.needs_next_sample, self._places = False, False, {}
        processes, late = {process.pid: process for process in tails.ranks}, []
        for rank in (rank for rank in ranks if not rank.has_ended and rank.pid in processes):
            if rank.waiting_since_ns:
                self._places[rank] = rank.progressed_ns, _place_of_wait(processes[rank.pid])
            elif now_ns - rank.progressed_ns >= FIRST_SAMPLE_NS and processes[rank.pid].operations:
                late.append(rank)
        starts_ns = [since_ns for rank in ranks for since_ns in rank.waiting_since_ns]
        waited_s = (now_ns - min(starts_ns or [rank.progressed_ns for rank in late], default=0)) / 1e9
        if thresholds.chosen_by_user or waited_s > _EARLY_UNTIL_S:
            return
        on_main = (rank for rank in late if not _issues_from_side_thread(processes[rank.pid]))
        asleep = [rank for rank in on_main if _is_in_long_sleep(rank.pid, rank.pid, thresholds.stall_after_s)]
        self._places |= {rank: (rank.progressed_ns, _ASLEEP) for rank in asleep}
        if starts_ns:
            waits, is_confirmed = ProcessWaits(list(processes)), waited_s >= thresholds.confirm_after_s
            # Read in the first second too, since the stop of a child is timed from the first look.
            may_sleep = any(_may_not_wake(processes[rank.pid], waits, thresholds.stall_after_s) for rank in late)
            self.needs_stacks = is_confirmed and may_sleep
            self.needs_next_sample = bool(asleep) and waited_s < 2 * thresholds.confirm_after_s

    def _place(self, rank: TrackedProcess, confirm_after_s: float, now_ns: int) -> int | None:
        if rank.heartbeat_is_stale(now_ns):
            is_lasting = now_ns - rank.header.heartbeat_ns >= confirm_after_s * LASTING_STOP_CONFIRMATIONS * 1e9
            return STOPPED if is_lasting and rank.stopped_by(now_ns) else None
        progressed_ns, place = self._places.get(rank, (0, None))
        since_ns = max(rank.waiting_since_ns, default=progressed_ns)
        return place if progressed_ns == rank.progressed_ns and now_ns - since_ns >= confirm_after_s * 1e9 else None

    def standstill(self, ranks: Sequence[TrackedProcess], thresholds: Thresholds, now_ns: int) -> tuple[int, ...]:
        """Digests of where the ranks stand. Empty unless every one waits, is stopped, or is in a long sleep."""
        places = set()
        for rank in ranks:
            if (place := self._place(rank, thresholds.confirm_after_s, now_ns)) is None:
                return ()
            places.add(place)
        return tuple(sorted(places)[:_MAX_PLACES])
