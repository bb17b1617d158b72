"""Follows one launch of a job, and decides when to look at it and how closely."""

import time
from collections.abc import Iterator

import msgspec

from hangdoctor.analysis.diagnose import diagnose, excused_pids
from hangdoctor.collectors import procfs
from hangdoctor.coordinator import close_look
from hangdoctor.coordinator.evidence import Evidence, Members
from hangdoctor.coordinator.incident import Incident, Recovery, holds_up_job
from hangdoctor.coordinator.patience import WaitHistory
from hangdoctor.coordinator.settings import Settings
from hangdoctor.coordinator.tracked import TrackedProcess
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.snapshot import Patience, Snapshot

_NS = 1_000_000_000
_FIRST_LOOK_S = 1.0  # into a wait; enough for a mismatch, and too short for anything else
_CLOSE_WATCH_S = 0.4
_ROUTINE_S = 5.0
_NATIVE_S = 1.5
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


class JobWatch:
    def __init__(self, members: Members) -> None:
        self.members = members
        self.is_over = False
        self._history = WaitHistory()
        self._counting_from_ns = self._looked_ns = self._suspicious_since_ns = 0
        self._paused: set[TrackedProcess] = set()
        self._ended_when_looked = 0
        self._wrong_result_reported = False
        self._open_incident: Incident | None = None
        self._refuted_ns = 0

    @property
    def ranks(self) -> list[TrackedProcess]:
        return [tracked for tracked, role in self.members.items() if role == "rank"]

    def restart_clock(self) -> None:
        self._counting_from_ns = time.time_ns()

    def _patience(self, settings: Settings) -> Patience:
        stall_after_s = settings.stall_after or self._history.stall_after_s
        return Patience(stall_after_s, bool(settings.stall_after), settings.phase_budgets, self._counting_from_ns)

    def _keep_time(self, patience: Patience, now_ns: int) -> None:
        live = [rank for rank in self.ranks if not rank.has_ended]
        paused = {rank for rank in live if rank.heartbeat_is_stale(now_ns)}
        # After a pause of the whole job, its ranks do not all resume at once.
        if live and paused == set(live) and all(rank.stopped_by(now_ns) for rank in live):
            self.restart_clock()
        for rank in live:
            resumed = rank in self._paused and rank not in paused
            if resumed or patience.budget(rank.phases) or any(phase.idle for phase in rank.phases):
                rank.excused_ns = now_ns
        self._paused = paused
        excused_ns = max([self._counting_from_ns, *(rank.excused_ns for rank in live)])
        self._history.observe({since for rank in live for since in rank.waiting_since_ns}, now_ns, excused_ns)

    def _is_due(self, patience: Patience, now_ns: int) -> bool:
        ranks, since_look_s = self.ranks, (now_ns - self._looked_ns) / _NS
        ended = [rank.observed.ending.at_ns for rank in ranks if rank.observed.ending]
        if len(ended) != self._ended_when_looked or since_look_s < 0:
            return True
        limits = [patience.stall_after_s, *filter(None, (patience.budget(rank.phases) for rank in ranks))]
        if self._suspicious_since_ns or ended:
            fresh_ns = max([self._suspicious_since_ns, *ended])
            is_fresh = not self._open_incident and now_ns - fresh_ns < (min(limits) + 3) * _NS
            return since_look_s >= (_CLOSE_WATCH_S if is_fresh else min(max(_CLOSE_WATCH_S, min(limits) / 5), 2.0))
        live = [rank for rank in ranks if not rank.has_ended]
        clocks = [since for rank in live for since in (*rank.waiting_since_ns, rank.moved_ns)]
        ripe = [since + _FIRST_LOOK_S * _NS for since in clocks if now_ns - since >= _FIRST_LOOK_S * _NS]
        if any(at > self._looked_ns for at in ripe):
            return since_look_s >= _CLOSE_WATCH_S
        is_blind = any(rank.is_blind for rank in live)
        return since_look_s >= (min(min(limits) / 5, 1.0 if is_blind else 2.0) if ripe else _ROUTINE_S)

    def tick(self, settings: Settings, interrupted_ns: int) -> Iterator[Incident | Recovery]:
        now_ns, patience = time.time_ns(), self._patience(settings)
        self._keep_time(patience, now_ns)
        if self._is_due(patience, now_ns):
            self._looked_ns, self._ended_when_looked = now_ns, sum(rank.has_ended for rank in self.ranks)
            self.is_over = self._ended_when_looked == len(self.ranks)
            yield from self._look(self._patience(settings), interrupted_ns)

    def _sample_usage(self) -> None:
        tree = procfs.ProcessTree()
        for tracked, role in self.members.items():
            if not tracked.has_ended and (role == "rank" or (role == "helper" and tracked.identity.target)):
                tracked.sample_usage(tree)

    def _is_news(self, diagnosis: Diagnosis) -> bool:
        return any(holds_up_job(finding) or not self._wrong_result_reported for finding in diagnosis.findings)

    def _look(self, patience: Patience, interrupted_ns: int) -> Iterator[Incident | Recovery]:
        """Goes only as far as what it finds: a glance at the journals, then stacks, then everything."""
        evidence, now_ns = Evidence(self.members, patience, interrupted_ns), time.time_ns()
        is_still = any(now_ns - rank.moved_ns >= _FIRST_LOOK_S * _NS for rank in self.ranks if not rank.has_ended)
        if is_still or self._suspicious_since_ns:
            self._sample_usage()
        asked = is_still and any(rank.is_blind for rank in self.ranks)
        if asked:
            evidence.ask_agents(dump_after_s=patience.stall_after_s * _SUSPICIOUS_SHARE)
        snapshot = evidence.glance()
        verdict = diagnose(_shortened(snapshot))
        is_suspicious = self._is_news(verdict) or verdict.state in ("unknown", "idle")
        self._suspicious_since_ns = (self._suspicious_since_ns or now_ns) if is_suspicious else 0
        if is_suspicious and not self.is_over:
            if not asked:
                evidence.ask_agents(dump_after_s=None)
            snapshot = evidence.with_stacks()
            verdict, excused = diagnose(snapshot), excused_pids(snapshot)
            for rank in self.ranks:
                rank.excused_ns = now_ns if rank.pid in excused else rank.excused_ns
        if self._open_incident:
            if not self._is_news(verdict) and self._open_incident.is_overcome(snapshot):
                yield Recovery((now_ns - self._open_incident.began_ns) / _NS)
                self._open_incident = None
        elif self.is_over or (self._is_news(verdict) and now_ns - self._refuted_ns > _FIRST_LOOK_S * _NS):
            yield from self._confirm(evidence)

    def _confirm(self, evidence: Evidence) -> Iterator[Incident]:
        snapshot = evidence.whole()
        incident = Incident(snapshot, diagnose(snapshot))
        findings = incident.diagnosis.findings
        if not self._is_news(incident.diagnosis):
            self._refuted_ns = time.time_ns()
            return
        culprits = {number for finding in findings for number in finding.culprits}
        # Only a native stack shows what holds a GIL, and it costs a pause, so it waits for the verdict.
        if holder := next((rank for rank in snapshot.ranks if rank.rank in culprits and rank.gil_held), None):
            close_look.try_native_stacks(snapshot, holder, has_python=True, seconds=_NATIVE_S)
            incident = Incident(snapshot, diagnose(snapshot))
        self._wrong_result_reported |= not all(map(holds_up_job, findings))
        self._open_incident = incident if any(map(holds_up_job, findings)) else None
        yield incident
