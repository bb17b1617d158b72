"""Follows one launch of a job, and decides when to look at it and how closely."""

import time
from collections.abc import Iterator

import msgspec

from hangdoctor.analysis.diagnose import diagnose, excused_pids, is_compiling
from hangdoctor.analysis.doubts import needs_other_nodes
from hangdoctor.analysis.ledgers import holds_work_up
from hangdoctor.collectors import procfs
from hangdoctor.coordinator import close_look
from hangdoctor.coordinator.evidence import WATCHED, Evidence, Members
from hangdoctor.coordinator.incident import Aftermath, Event, Incident, Recovery, holds_up_job
from hangdoctor.coordinator.pace_watch import PaceWatch
from hangdoctor.coordinator.patience import WaitHistory
from hangdoctor.coordinator.settings import Settings
from hangdoctor.coordinator.tracked import USAGE_WINDOW_S, TrackedProcess
from hangdoctor.model.diagnosis import Diagnosis, State
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S, Patience, Snapshot

_NS = 1_000_000_000
_FIRST_LOOK_S = 1.0  # into a wait; enough for a mismatch, and too short for anything else
_CLOSE_WATCH_S = 0.4
_ROUTINE_S = 5.0  # at the least; a job that moves is looked at only for a mismatch that does not stop it
_NATIVE_S = 1.5
_RAREST_ASK_S = 10.0
_SUSPICIOUS_SHARE = 0.5  # of the threshold, from which on stacks are asked for


def _shortened(snapshot: Snapshot) -> Snapshot:
    """The same moment, judged with less patience and no excuses."""
    patience, share = snapshot.patience, _SUSPICIOUS_SHARE
    budgets = {name: budget * share for name, budget in patience.phase_budgets.items()}
    snapshot.patience = msgspec.structs.replace(
        patience, stall_after_s=patience.stall_after_s * share, phase_budgets=budgets
    )
    for process in snapshot.processes:
        process.excused_ns = process.busy_ns = 0
        for phase in process.phases:
            phase.timeout_s = phase.timeout_s and phase.timeout_s * share
    return snapshot


def _add_native_stack(incident: Incident) -> bool:
    """Only a native stack shows what holds a GIL or a step, and it costs a pause, so it waits for the verdict."""
    snapshot, findings = incident.snapshot, incident.diagnosis.findings
    culprits = {pid: finding.kind for finding in findings for pid in finding.culprit_pids}
    live = (process for process in snapshot.watched if process.pid in culprits and not process.ending)
    if stuck := next((p for p in live if p.gil_held or (culprits[p.pid] == "stall" and p.phases)), None):
        close_look.try_native_stacks(snapshot, stuck, has_python=True, seconds=_NATIVE_S)
    return stuck is not None


class JobWatch:
    def __init__(self, members: Members) -> None:
        self.members = members
        self.is_over = False
        self._history = WaitHistory()
        self._counting_from_ns = self._looked_ns = self._suspicious_since_ns = 0
        self._paused: set[TrackedProcess] = set()
        self._stopped: set[TrackedProcess] = set()
        self._ended_when_looked = 0
        self._wrong_result_reported = False
        self._open_incident: Incident | None = None
        self._refuted_ns = self._progress_from_ns = self._asked_ns = 0
        self._pace, self._is_idle = PaceWatch(), False
        self.patience, self._interrupted_ns = Patience(), 0
        self.spans_nodes = self.sees_fault = self.has_doubts = False
        """Where the job spans nodes, this one only raises the alarm. Its team gives the verdict."""
        self._joint_state: State | None = None

    @property
    def ranks(self) -> list[TrackedProcess]:
        return [tracked for tracked, role in self.members.items() if role == "rank"]

    @property
    def watched(self) -> list[TrackedProcess]:
        return [tracked for tracked, role in self.members.items() if role in WATCHED]

    @property
    def has_open_incident(self) -> bool:
        return bool(self._open_incident or self._joint_state)

    @property
    def state(self) -> State:
        if self._joint_state:
            return self._joint_state
        if self._open_incident:
            return self._open_incident.diagnosis.state
        counts = [t.progress.pending for t in self.watched if t.progress and t.progress.pending is not None]
        is_idle = not any(counts) if counts else self._is_idle
        return "slow" if self._pace.is_slow else "idle" if is_idle else "healthy"

    def has_all_moved(self, since_ns: int) -> bool:
        is_calm = not (self._suspicious_since_ns or self.has_open_incident or self.spans_nodes)
        return is_calm and all(not tracked.has_ended and tracked.moved_ns >= since_ns for tracked in self.watched)

    def restart_clock(self) -> None:
        self._counting_from_ns = time.time_ns()

    def _patience(self, settings: Settings) -> Patience:
        stall_after_s = settings.stall_after or self._history.stall_after_s
        patience = Patience(stall_after_s, bool(settings.stall_after), settings.phase_budgets, self._counting_from_ns)
        patience.progress_from_ns = self._progress_from_ns
        return patience

    def _keep_time(self, patience: Patience, now_ns: int) -> None:
        live = [rank for rank in self.watched if not rank.has_ended]
        paused = {rank for rank in live if rank.heartbeat_is_stale(now_ns)}
        # After a pause of the whole job, its ranks do not all resume at once.
        if live and paused == set(live) and all(rank.stopped_by(now_ns) for rank in live):
            self.restart_clock()
        for rank in live:
            resumed = rank in self._paused and rank not in paused
            if resumed or patience.budget(rank.phases) or any(phase.idle for phase in rank.phases):
                rank.excused_ns = now_ns
            pending, is_engine = rank.progress.pending if rank.progress else None, self.members[rank] == "engine"
            if (resumed and rank in self._stopped) or holds_work_up(rank.phases, pending, is_engine, patience, now_ns):
                self._progress_from_ns = now_ns
        self._paused, self._stopped = paused, {rank for rank in paused if rank.stopped_by(now_ns)}
        advanced_ns, held_ns = max((rank.advanced_ns for rank in live), default=0), self._progress_from_ns
        self._history.observe_progress(
            advanced_ns, min(self._owed_since_ns(), default=0), max(self._counting_from_ns, held_ns)
        )
        excused_ns = max([self._counting_from_ns, *(rank.excused_ns for rank in live if self.members[rank] == "rank")])
        self._history.observe({since for rank in live for since in rank.waiting_since_ns}, now_ns, excused_ns)

    def _owed_since_ns(self) -> list[int]:
        reports = (tracked.progress for tracked in self.watched if not tracked.has_ended)
        return [max(p.pending_since_ns, p.advanced_ns) for p in reports if p and p.pending]

    def _is_due(self, patience: Patience, now_ns: int) -> bool:
        ranks, since_look_s = self.watched, (now_ns - self._looked_ns) / _NS
        ended = [rank.observed.ending.at_ns for rank in ranks if rank.observed.ending]
        if len(ended) != self._ended_when_looked or since_look_s < 0:
            return True
        limits = [patience.stall_after_s, *filter(None, (patience.budget(rank.phases) for rank in ranks))]
        if self._suspicious_since_ns or ended:
            fresh_ns = max([self._suspicious_since_ns, *ended])
            is_fresh = not self.has_open_incident and now_ns - fresh_ns < (min(limits) + 3) * _NS
            return since_look_s >= (_CLOSE_WATCH_S if is_fresh else min(max(_CLOSE_WATCH_S, min(limits) / 5), 2.0))
        live = [rank for rank in ranks if not rank.has_ended]
        clocks = [since for rank in live for since in (*rank.waiting_since_ns, rank.moved_ns)]
        clocks += self._owed_since_ns()
        ripe = [since + _FIRST_LOOK_S * _NS for since in clocks if now_ns - since >= _FIRST_LOOK_S * _NS]
        if any(at > self._looked_ns for at in ripe):
            return since_look_s >= _CLOSE_WATCH_S
        is_blind, routine_s = any(rank.is_blind for rank in live), max(_ROUTINE_S, 2 * min(limits))
        return since_look_s >= (min(min(limits) / 5, 1.0 if is_blind else 2.0) if ripe else routine_s)

    def tick(self, settings: Settings, interrupted_ns: int) -> Iterator[Event | Aftermath]:
        now_ns, patience = time.time_ns(), self._patience(settings)
        self._keep_time(patience, now_ns)
        launchers = (tracked for tracked, role in self.members.items() if role not in WATCHED)
        interrupted_ns = max([interrupted_ns, *(tracked.identity.stopping_ns for tracked in launchers)])
        self.patience, self._interrupted_ns = self._patience(settings), interrupted_ns
        if self._is_due(patience, now_ns):
            self._looked_ns, self._ended_when_looked = now_ns, sum(rank.has_ended for rank in self.watched)
            self.is_over = all(tracked.has_ended for tracked in self.ranks or self.watched)
            yield from self._look(self._patience(settings), interrupted_ns)
            if self.is_over and self._open_incident and not interrupted_ns:
                yield Aftermath({t.pid: ending for t in self.watched if (ending := t.read(1).ending)})
        if not self.has_open_incident and not self._ended_when_looked:
            # The threshold that is learnt grows with the very slowdown that is looked for.
            patience.progress_s = settings.stall_after or SHORTEST_DEFAULT_STALL_S
            yield from self._pace.look(Evidence(self.members, patience, interrupted_ns), patience.progress_s)

    def _sample_usage(self) -> None:
        tree = procfs.ProcessTree()
        for tracked, role in self.members.items():
            if not tracked.has_ended and (role in WATCHED or (role == "helper" and tracked.identity.target)):
                tracked.sample_usage(tree)

    def is_news(self, diagnosis: Diagnosis) -> bool:
        faults = diagnosis.findings if diagnosis.state in ("hung", "failed") else ()
        return any(holds_up_job(finding) or not self._wrong_result_reported for finding in faults)

    def _is_long_silent(self, patience: Patience, now_ns: int) -> bool:
        """Only stacks can tell why. A job may rightly compute in silence for hours, so it is asked ever more rarely."""
        silent_s = (now_ns - max(tracked.last_moved_ns for tracked in self.watched)) / _NS
        if silent_s < patience.stall_after_s * _SUSPICIOUS_SHARE:
            return False
        has_grace = silent_s > 2 * patience.stall_after_s
        return not has_grace or (now_ns - self._asked_ns) / _NS >= min(silent_s / 10, _RAREST_ASK_S)

    def _look(self, patience: Patience, interrupted_ns: int) -> Iterator[Event]:
        """Goes only as far as what it finds: a glance at the journals, then stacks, then everything."""
        evidence, now_ns = Evidence(self.members, patience, interrupted_ns), time.time_ns()
        is_still = any(now_ns - rank.moved_ns >= _FIRST_LOOK_S * _NS for rank in self.watched if not rank.has_ended)
        if is_still or self._suspicious_since_ns:
            self._sample_usage()
        asked = is_still and any(rank.is_blind for rank in self.ranks)
        if asked:
            evidence.ask_agents(dump_after_s=patience.stall_after_s * _SUSPICIOUS_SHARE)
        snapshot = evidence.glance()
        self.has_doubts = self.spans_nodes and needs_other_nodes(snapshot)
        verdict = diagnose(_shortened(snapshot))
        is_half_due = self.spans_nodes and needs_other_nodes(snapshot)
        is_counted = any(t.progress and t.progress.pending is not None for t in self.watched)
        is_unclear = verdict.state == "unknown" or (verdict.state == "idle" and not is_counted)
        is_suspicious = self.is_news(verdict) or is_unclear or is_half_due
        self._suspicious_since_ns = (self._suspicious_since_ns or now_ns) if is_suspicious else 0
        if not self.is_over and (is_suspicious or (not is_counted and self._is_long_silent(patience, now_ns))):
            self._asked_ns = now_ns
            if not asked:
                evidence.ask_agents(dump_after_s=None)
            snapshot = evidence.with_stacks()
            verdict, excused = diagnose(snapshot), excused_pids(snapshot)
            for rank in self.ranks:
                rank.excused_ns = now_ns if rank.pid in excused else rank.excused_ns
            self._progress_from_ns = now_ns if is_compiling(snapshot) else self._progress_from_ns
            self._is_idle = verdict.state == "idle"
        elif not is_still:
            self._is_idle = False
        if self.spans_nodes and not self._open_incident:
            self.sees_fault = self.is_news(diagnose(evidence.glance()) if self.is_over else verdict)
        elif self._open_incident:
            if not self.is_news(verdict) and self._open_incident.is_overcome(snapshot):
                yield Recovery((now_ns - self._open_incident.began_ns) / _NS)
                self._open_incident = None
        elif self.is_over or (self.is_news(verdict) and now_ns - self._refuted_ns > _FIRST_LOOK_S * _NS):
            yield from self._confirm(evidence)

    def _measure_usage(self) -> None:
        """CPU use excuses a rank that compiles, and takes two readings. A crowded host may have allowed one."""
        for _ in range(2):
            self._sample_usage()
            recently_ns = time.time_ns() - _FIRST_LOOK_S * _NS
            if all(t.has_ended or t.measured_ns > recently_ns for t in self.watched) or self._ended_when_looked:
                return
            time.sleep(USAGE_WINDOW_S)

    def _confirm(self, evidence: Evidence) -> Iterator[Incident]:
        self._measure_usage()
        snapshot = evidence.whole()
        incident = Incident(snapshot, diagnose(snapshot))
        findings = incident.diagnosis.findings
        if not self.is_news(incident.diagnosis):
            self._refuted_ns = time.time_ns()
            return
        # Ranks that are told to stop together die one by one, so an end during the look calls for another.
        is_unproven_end = any(finding.kind == "exited" and finding.confidence != "proven" for finding in findings)
        if is_unproven_end and any(rank.exit.ending() for rank in self.watched if not rank.has_ended):
            return
        if _add_native_stack(incident):
            incident = Incident(snapshot, diagnose(snapshot))
        self._wrong_result_reported |= not all(map(holds_up_job, findings))
        self._open_incident = incident if any(map(holds_up_job, findings)) else None
        yield incident

    def glance(self) -> Snapshot:
        return Evidence(self.members, self.patience, self._interrupted_ns).glance()

    def collect(self) -> Snapshot:
        """This node's part of the whole job's evidence."""
        evidence = Evidence(self.members, self.patience, self._interrupted_ns)
        self._measure_usage()
        evidence.ask_agents(dump_after_s=self.patience.stall_after_s * _SUSPICIOUS_SHARE)
        snapshot = evidence.whole()
        if self.sees_fault:
            _add_native_stack(Incident(snapshot, diagnose(snapshot)))
        return snapshot

    def note_joint_verdict(self, diagnosis: Diagnosis | None) -> None:
        """None once the job has recovered."""
        findings = diagnosis.findings if diagnosis else []
        self._wrong_result_reported |= not all(map(holds_up_job, findings))
        self._joint_state = diagnosis.state if diagnosis and any(map(holds_up_job, findings)) else None
