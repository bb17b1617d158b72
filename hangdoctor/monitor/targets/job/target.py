"""Samples and collects a job through its journals, going only as deep as the signs of a fault call for."""

from collections.abc import Callable, Sequence

from msgspec import structs

from hangdoctor.analysis.align.coverage import Coverage
from hangdoctor.analysis.detectors.slowdown import window_s
from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.analysis.escalation import (
    excused_pids,
    is_compiling,
    needs_another_look,
    needs_other_nodes,
    open_waits,
    stuck_transfers,
    suspects_by_nccl_counters,
    working_pids,
)
from hangdoctor.collectors.activity.meter import sample_all
from hangdoctor.collectors.proc import procfs
from hangdoctor.model.clock import Clock
from hangdoctor.model.diagnosis import Diagnosis, Finding
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S, USAGE_WINDOW_S, Process, Snapshot, Thresholds
from hangdoctor.monitor.faults import OpenFault, ReportedFaults, blocks_job, ended_ranks, faults_in
from hangdoctor.monitor.incident import Incident
from hangdoctor.monitor.settings import Settings
from hangdoctor.monitor.slow_waits import slow_waits_in
from hangdoctor.monitor.snapshots import TAIL_OPERATIONS, WATCHED, Members, SnapshotBuilder, add_native_stacks
from hangdoctor.monitor.stragglers import StragglerTracker, straggler_message
from hangdoctor.monitor.target import Sample, Symptom, Target
from hangdoctor.monitor.targets.job import recovery
from hangdoctor.monitor.targets.job.call_logs import CallLogs, KeptCalls, has_open_kept_call
from hangdoctor.monitor.targets.job.early_signs import EarlySigns
from hangdoctor.monitor.targets.job.remarks import BackgroundWaitTracker
from hangdoctor.monitor.targets.job.sampling import FIRST_SAMPLE_NS, SamplingSchedule
from hangdoctor.monitor.targets.job.stuck_transfers import StuckTransferTracker
from hangdoctor.monitor.targets.job.wait_timer import WaitTimer
from hangdoctor.monitor.tracked_process import TrackedProcess

_SUSPECT_SHARE = 0.5  # of a threshold; from then on, the agents are asked for stacks
_MEASURED_AFTER_SHARE = 0.2
_MAX_STACK_INTERVAL_S = 10.0
_RETRY_AFTER_S = 1.0
_COLLECTIONS_FOR_KEPT_CALLS = 3
_SETTLED_AFTER_S = 1.4
_EXCUSE_FOLLOWED_NS = 5_000_000_000
_SPEED_SAMPLES_PER_WINDOW = 5


def _with_early_thresholds(snapshot: Snapshot) -> Snapshot:
    """Changes the snapshot so that it shows a fault early: the thresholds are shorter, and no delay is excused."""
    thresholds = snapshot.thresholds
    timeouts = {name: seconds * _SUSPECT_SHARE for name, seconds in thresholds.phase_budgets.items()}
    snapshot.thresholds = structs.replace(
        thresholds,
        stall_after_s=thresholds.stall_after_s * _SUSPECT_SHARE,
        progress_s=thresholds.progress_s and thresholds.progress_s * _SUSPECT_SHARE,
        by_call_site={site: seconds * _SUSPECT_SHARE for site, seconds in thresholds.by_call_site.items()},
        phase_budgets=timeouts,
        confirm_after_s=thresholds.confirm_after_s * _SUSPECT_SHARE**2,  # so that the first sample of a wait shows it
        is_preliminary=True,
    )
    for process in snapshot.processes:
        process.excused_ns, process.busy_ns, process.activities = 0, 0, []
        for phase in process.phases:
            phase.timeout_s, phase.allowance_s = phase.timeout_s and phase.timeout_s * _SUSPECT_SHARE, 0.0
    return snapshot


def _culprit_in_native_code(snapshot: Snapshot, findings: list[Finding]) -> Process | None:
    """Only a native stack shows what holds the GIL, what blocks a step, or what a thread with no Python waits for."""

    def needs_native_stack(process: Process) -> bool:
        is_step_blocked = kinds[process.pid] == "stall" and bool(process.phases)
        return process.gil_held or is_step_blocked or Coverage(process).calls_from_native_thread

    kinds = {pid: finding.kind for finding in findings for pid in finding.culprit_pids}
    culprits = (process for process in snapshot.watched if process.pid in kinds and not process.ending)
    return next(filter(needs_native_stack, culprits), None)


def _add_native_stacks(snapshot: Snapshot, findings: list[Finding]) -> bool:
    """Returns whether any was tried."""
    culprit = _culprit_in_native_code(snapshot, findings)
    suspects = [culprit] if culprit else suspects_by_nccl_counters(snapshot, findings)
    for suspect in suspects:
        add_native_stacks(snapshot, suspect)
    return bool(suspects)


def _is_unsettled_mismatch(finding: Finding) -> bool:
    """The digests show a mismatch at once. The ranks and threads need a moment to get to where they wait for it."""
    has_completed = any(fact["code"] == "completed_wrongly" for fact in finding.facts)
    may_block = blocks_job(finding) or not has_completed
    return finding.kind == "mismatch" and may_block and finding.waited_s < _SETTLED_AFTER_S


def _is_slowdown(diagnosis: Diagnosis) -> bool:
    return diagnosis.state == "slow" and not slow_waits_in(diagnosis)


class JobTarget(Target):
    def __init__(self, members: Members, faults: ReportedFaults, clock: Clock, say: Callable[[str], None]) -> None:
        self.members, self._faults, self._clock, self._say = members, faults, clock, say
        self.settings, self.thresholds, self.interrupted_ns = Settings(), Thresholds(), 0
        self.has_ended = self.looks_idle = False
        self.spans_nodes = False
        """If so, the cluster's leader gives the verdict, and a sample only sets the next three fields."""
        self.sees_fault = self.needs_other_nodes = False
        self.unreported: list[Finding] = []
        self._timer, self._schedule = WaitTimer(), SamplingSchedule()
        self.early_signs = EarlySigns()
        self._stragglers = StragglerTracker(faults.stragglers)
        self._background_waits, self._stuck_transfers = BackgroundWaitTracker(), StuckTransferTracker()
        self.call_logs, self._collections_with_kept_calls = CallLogs(), 0
        self._builder: SnapshotBuilder | None = None
        self._latest: Snapshot | None = None
        self._asked_for_stacks_ns = self._polled_ns = 0
        self._seems_slow = self._has_said_mixed = False
        self._speed_due_s = self._operations_due_s = clock.monotonic()
        self._sampled_in_this_tick: Snapshot | None = None

    @property
    def ranks(self) -> list[TrackedProcess]:
        return [process for process, role in self.members.items() if role == "rank"]

    @property
    def watched(self) -> list[TrackedProcess]:
        return [process for process, role in self.members.items() if role in WATCHED]

    @property
    def pending_counts(self) -> list[int]:
        """Of the processes that report how much work is pending."""
        return [p.progress.pending for p in self.watched if p.progress and p.progress.pending is not None]

    @property
    def retry_after_s(self) -> float:
        return _RETRY_AFTER_S

    @property
    def retry_while_slow_s(self) -> float:
        return self.thresholds.stall_after_s / 3

    @property
    def _speed_threshold_s(self) -> float:
        """Not the learned threshold, because that grows with the slowdown."""
        return self.settings.stall_after or SHORTEST_DEFAULT_STALL_S

    @property
    def slowdown_window_s(self) -> float:
        return window_s(self._speed_threshold_s)

    def restart_clock(self) -> None:
        self._timer.counting_from_ns = self._clock.time_ns()

    def _new_builder(self, progress_s: float | None = None, kept: Sequence[KeptCalls] = ()) -> SnapshotBuilder:
        thresholds = structs.replace(self.thresholds, progress_s=progress_s or self.thresholds.progress_s)
        return SnapshotBuilder(self.members, thresholds, self.interrupted_ns, kept)

    def _forget_settled_calls(self, snapshot: Snapshot, diagnosis: Diagnosis) -> None:
        """Once reported or refuted, a wrong result must not hide what the job does next."""
        is_unreported = any(finding.kind == "mismatch" for finding in self._faults.unreported(faults_in(diagnosis)))
        if not is_unreported or self._collections_with_kept_calls >= _COLLECTIONS_FOR_KEPT_CALLS:
            self._schedule.has_differing_calls, self._collections_with_kept_calls = False, 0
            if not has_open_kept_call(snapshot):
                self.call_logs.found = []

    def _shows_fault(self, diagnosis: Diagnosis) -> bool:
        return any(map(self._faults.is_active, faults_in(diagnosis)))

    def _compare_calls(self) -> None:
        if self.call_logs.compare(self.ranks, self.spans_nodes, self._clock.monotonic()):
            self._schedule.has_differing_calls, self._collections_with_kept_calls = True, 0

    def poll_lightly(self) -> bool:
        """Reads each process's counters and digests. True if they show only progress, so `sample` can wait."""
        now_ns, watched = self._clock.time_ns(), self.watched
        # A wait or an excuse is timed by the polls that see it.
        waits_ns = (since_ns for process in watched for since_ns in process.waiting_since_ns)
        has_long_wait = any(self._polled_ns - since_ns >= FIRST_SAMPLE_NS for since_ns in waits_ns)
        is_excused = now_ns - self._timer.progress_from_ns < _EXCUSE_FOLLOWED_NS
        if has_long_wait or is_excused or not all(process.poll_lightly() for process in watched):
            return False
        self._timer.learn_from_progress(watched)
        self._compare_calls()
        return not self._schedule.has_differing_calls

    def sample(self) -> Sample | None:
        now_ns, watched, self._sampled_in_this_tick = self._clock.time_ns(), self.watched, None
        self._polled_ns = now_ns
        self._timer.update(self.members, self.settings, now_ns, in_incident=bool(self._faults.open))
        self.thresholds = self._timer.thresholds(self.settings)
        self._compare_calls()
        if not self._schedule.is_due(watched, self.thresholds, bool(self._faults.open), now_ns):
            return None
        self._schedule.sampled(watched, now_ns)
        self.has_ended = all(process.has_ended for process in self.ranks or watched)
        self._builder = builder = self._new_builder(kept=self.call_logs.found)
        snapshot, diagnosis = self._diagnose_sample(builder, now_ns)
        self._latest = snapshot
        self._schedule.note_coverage(snapshot, now_ns)
        self._forget_settled_calls(snapshot, diagnosis)
        is_suspect, ended = bool(self._schedule.suspect_since_ns), ended_ranks(snapshot)
        if remark := self._background_waits.observe(diagnosis, self.thresholds.stall_after_s):
            self._say(remark)
        if not self._has_said_mixed and any(fact["code"] == "jobs_mixed" for fact in diagnosis.facts):
            self._has_said_mixed = True
            self._say(f"not diagnosing this job: {diagnosis.remarks[0]} Start each job under its own `hangdoctor run`")
        slow_waits = slow_waits_in(diagnosis)
        self._schedule.is_following_work, self._sampled_in_this_tick = bool(slow_waits), snapshot
        if not self.spans_nodes:
            return Sample(faults_in(diagnosis), ended, is_suspect, is_last=self.has_ended, slow_waits=slow_waits)
        self.needs_other_nodes |= bool(slow_waits)  # the leader reports it
        diagnosis = diagnose(builder.journal_tails()) if self.has_ended else diagnosis
        self.sees_fault = self._shows_fault(diagnosis)
        self.unreported = self._faults.unreported(faults_in(diagnosis), ended)
        return Sample(is_suspect=is_suspect)

    def _diagnose_sample(self, builder: SnapshotBuilder, now_ns: int) -> tuple[Snapshot, Diagnosis]:
        """Reads the end of each journal. If that looks suspect, adds stacks and applies the real thresholds."""
        is_waiting = any(now_ns - p.progressed_ns >= FIRST_SAMPLE_NS for p in self.watched if not p.has_ended)
        if is_waiting or self._schedule.suspect_since_ns:
            self._sample_usage()
        self._sample_activity(now_ns)
        if has_asked := is_waiting and any(rank.lacks_recorder for rank in self.ranks):
            builder.ask_agents(dump_after_s=self.thresholds.stall_after_s * _SUSPECT_SHARE)
        snapshot = builder.journal_tails()
        if not self.settings.stall_after and any(process.waiting_since_ns for process in self.watched):
            self._timer.call_sites.identify(open_waits(snapshot))
        self.needs_other_nodes = self.spans_nodes and needs_other_nodes(snapshot)
        diagnosis, counts_work = diagnose(_with_early_thresholds(snapshot)), bool(self.pending_counts)
        is_unclear = diagnosis.state == "unknown" or (diagnosis.state == "idle" and not counts_work)
        is_suspect = self._shows_fault(diagnosis) or is_unclear or (self.spans_nodes and needs_other_nodes(snapshot))
        self._schedule.suspect_since_ns = (self._schedule.suspect_since_ns or now_ns) if is_suspect else 0
        needs_stacks = is_suspect or (not counts_work and self._is_silence_due_for_stacks(now_ns))
        self.early_signs.observe(self.ranks, snapshot, self.thresholds, now_ns)
        self._schedule.may_confirm_early = self.early_signs.needs_next_sample
        if self.has_ended or not (needs_stacks or self.early_signs.needs_stacks):
            self.looks_idle &= is_waiting
            return snapshot, diagnosis
        self._asked_for_stacks_ns = now_ns
        if not has_asked:
            builder.ask_agents(dump_after_s=None)
        snapshot = builder.with_stacks()
        diagnosis = diagnose(snapshot)
        self._note_excuses(snapshot, now_ns)
        self.looks_idle = diagnosis.state == "idle"
        return snapshot, diagnosis

    def _is_silence_due_for_stacks(self, now_ns: int) -> bool:
        """Only stacks explain silence. A healthy job may compute for hours, so it is asked less and less often."""
        active_ns: dict[str, int] = {}  # one world may stop while another goes on
        for process in self.watched:
            world = process.identity.default_world.world if process.identity.default_world else ""
            active_ns[world] = max(active_ns.get(world, 0), process.last_activity_ns)
        of_worlds_ns = [at_ns for world, at_ns in active_ns.items() if world]
        silent_s = (now_ns - (min(of_worlds_ns) if of_worlds_ns[1:] else max(active_ns.values()))) / 1e9
        if silent_s < self.thresholds.stall_after_s * _SUSPECT_SHARE:
            return False
        is_near_threshold = silent_s <= 2 * self.thresholds.stall_after_s
        since_asked_s = (now_ns - self._asked_for_stacks_ns) / 1e9
        return is_near_threshold or since_asked_s >= min(silent_s / 10, _MAX_STACK_INTERVAL_S)

    def _note_excuses(self, snapshot: Snapshot, now_ns: int) -> None:
        excused = excused_pids(snapshot) | working_pids(snapshot)
        for rank in self.ranks:
            if rank.pid in excused:
                rank.excused_ns = now_ns
        if is_compiling(snapshot):
            self._timer.progress_from_ns = now_ns

    @property
    def _measurable(self) -> list[TrackedProcess]:
        """A spawned worker may be a rank that has not initialised yet."""
        live = ((process, role) for process, role in self.members.items() if not process.has_ended)
        return [p for p, role in live if role in WATCHED or (role == "helper" and p.identity.target)]

    def _sample_usage(self) -> None:
        tree = procfs.ProcessTree()
        for process in self._measurable:
            process.sample_usage(tree)

    def _sample_activity(self, now_ns: int) -> None:
        """Only of processes that others may be waiting for, so an idle or advancing job is not measured."""
        meters, quiet_from_ns = {}, now_ns - self.thresholds.stall_after_s * _MEASURED_AFTER_SHARE * 1e9
        is_suspect, counts = bool(self._schedule.suspect_since_ns), self.pending_counts
        is_idle = self.looks_idle or (bool(counts) and not any(counts) and not is_suspect)
        for process in self._measurable:
            is_late = process.progressed_ns <= quiet_from_ns and not process.waiting_since_ns
            if (is_late or is_suspect) and not is_idle:
                meters[process.pid] = process.meter
            else:
                process.meter.skip()
        awaited = {process.pid for process in self._measurable if is_suspect and not process.waiting_since_ns}
        sample_all(meters, {process.pid for process in self.watched}, awaited)

    def _measure_usage(self, kept: Sequence[KeptCalls]) -> None:
        """CPU use excuses a rank that compiles. That needs two readings, and on a busy host there may be only one."""
        moving_from_ns = self._clock.time_ns() - FIRST_SAMPLE_NS
        if kept and all(process.progressed_ns > moving_from_ns for process in self.watched):
            return  # the job has run past a mismatch, and nobody is late
        for _ in range(2):
            self._sample_usage()
            recently_ns = self._clock.time_ns() - FIRST_SAMPLE_NS
            is_measured = all(process.has_ended or process.measured_ns > recently_ns for process in self.watched)
            if is_measured or self._schedule.ended_at_last_sample:
                return
            self._clock.sleep(USAGE_WINDOW_S)

    def collect(self, symptom: Symptom) -> Incident | None:
        return self._collect_slowdown() if symptom is Symptom.SLOWDOWN else self._collect_fault()

    def _collect_fault(self) -> Incident | None:
        self._measure_usage(self.call_logs.found)
        self._collections_with_kept_calls += 1
        builder = self._builder or self._new_builder()
        if any(rank.has_current_dump for rank in self.ranks):  # one that stopped a moment later has none yet
            builder.ask_agents(dump_after_s=0.0)
        snapshot = builder.full()
        diagnosis = diagnose(snapshot)
        new_findings = self._faults.unreported(faults_in(diagnosis), ended_ranks(snapshot))
        # Ranks that are told to stop together end one by one, so a rank that has just ended changes the picture.
        has_unproven_exit = any(f.kind == "exited" and f.confidence != "proven" for f in new_findings)
        if has_unproven_exit and any(process.exit.ending() for process in self.watched if not process.has_ended):
            return None
        if any(finding.kind == "absent" for finding in new_findings) and self._has_moved_on(snapshot):
            return None
        is_found_by_digests = self._schedule.has_differing_calls and not ended_ranks(snapshot)
        if is_found_by_digests and any(map(_is_unsettled_mismatch, new_findings)):
            return None
        if needs_another_look(new_findings, snapshot):
            return None
        # Reading a native stack pauses the process, so it waits until there is a verdict.
        if _add_native_stacks(snapshot, new_findings):
            diagnosis = diagnose(snapshot)
        return Incident(snapshot, diagnosis)

    def _has_moved_on(self, snapshot: Snapshot) -> bool:
        """Every wait ended while the evidence was collected, so the stacks show only what came next."""
        later = self.read_journals()
        open_before, open_now = recovery.unfinished_calls(snapshot), recovery.unfinished_calls(later)
        return bool(open_before) and open_before.isdisjoint(open_now) and not ended_ranks(later)

    def has_recovered(self, fault: OpenFault) -> bool:
        return not self.spans_nodes and self._latest is not None and recovery.has_recovered(fault, self._latest)

    def sample_speed(self) -> bool | None:
        now_s, window = self._clock.monotonic(), self.slowdown_window_s
        # Operations cost the most to read. Until something is suspected, only those of a sample are used.
        tails = self._sampled_in_this_tick if now_s >= self._operations_due_s else None
        if self._schedule.ended_at_last_sample or (now_s < self._speed_due_s and not tails):
            return None
        self._speed_due_s = now_s + window / _SPEED_SAMPLES_PER_WINDOW
        is_following = self._stragglers.has_candidate or self._seems_slow
        if reads_operations := is_following or tails is not None:
            self._operations_due_s = self._speed_due_s
        builder = self._new_builder(self._speed_threshold_s)
        if not (is_following or self._stuck_transfers.has_any or builder.shows_signs_of_slowness(tails)):
            return False
        snapshot = builder.with_progress_history(reads_operations)
        diagnosis = diagnose(snapshot)
        for message in self._stuck_transfers.observe(snapshot):
            self._say(message)
        if reads_operations and (straggler := self._stragglers.observe(diagnosis, now_s, window)):
            self._say(straggler_message(straggler))
        self._seems_slow, self.slowdown_causes = _is_slowdown(diagnosis), stuck_transfers(diagnosis)
        return self._seems_slow

    def _collect_slowdown(self) -> Incident | None:
        builder = self._new_builder(self._speed_threshold_s)
        builder.ask_agents(dump_after_s=None)
        snapshot = builder.full()
        builder.add_profile(snapshot)
        diagnosis = diagnose(snapshot)
        self._seems_slow = _is_slowdown(diagnosis)
        if faults_in(diagnosis) or slow_waits_in(diagnosis):  # by a threshold that is too short to prove a hang
            self._speed_due_s = self._operations_due_s = self._clock.monotonic() + self.slowdown_window_s
            return None
        self._stuck_transfers.add(incident := Incident(snapshot, diagnosis))
        return incident

    def read_journals(self, operations: int = TAIL_OPERATIONS) -> Snapshot:
        """Only the end of each journal. No process is asked for anything."""
        return self._new_builder().journal_tails(operations)

    def collect_part(self, requested: Sequence[KeptCalls] = ()) -> Snapshot:
        """This node's part of the evidence of a job that spans nodes."""
        self._collections_with_kept_calls += 1
        builder = self._new_builder(kept=(kept := [*self.call_logs.found, *requested]))
        self._measure_usage(kept)
        builder.ask_agents(dump_after_s=self.thresholds.stall_after_s * _SUSPECT_SHARE)
        snapshot = builder.full()
        if self.unreported:
            _add_native_stacks(snapshot, diagnose(snapshot).findings)
        return snapshot
