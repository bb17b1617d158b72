"""Looks now and then for a job that moves, but ever more slowly or behind one rank."""

import time
from collections.abc import Iterator

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.analysis.rules.slowdown import window_s
from hangdoctor.coordinator.evidence import Evidence
from hangdoctor.coordinator.incident import Incident, Remark
from hangdoctor.model.diagnosis import Diagnosis

_LOOKS_A_WINDOW = 5
CLEAR_WINDOWS = 4  # before the same slowdown is news again


class PaceWatch:
    def __init__(self) -> None:
        self.is_slow = False
        self._due_s = self._close_look_s = time.monotonic()
        self._slow_until_s = 0.0
        self._straggling: tuple[list[int], float] | None = None
        self._named: set[int] = set()

    def look(self, evidence: Evidence, progress_s: float) -> Iterator[Incident | Remark]:
        now_s, window = time.monotonic(), window_s(progress_s)
        if now_s < self._due_s:
            return
        self._due_s = now_s + window / _LOOKS_A_WINDOW
        # Operations cost the most to read, and only a straggler needs them before anything is suspected.
        is_close = bool(self._straggling) or self.is_slow or now_s >= self._close_look_s
        verdict = diagnose(evidence.with_history(is_close))
        if is_close:
            self._close_look_s = now_s + window / 2
            yield from self._follow_straggler(verdict, now_s, window)
        was_reported, self.is_slow = now_s < self._slow_until_s, verdict.state == "slow"
        if self.is_slow and not was_reported:
            evidence.ask_agents(dump_after_s=None)
            snapshot = evidence.whole()
            evidence.add_hotspots(snapshot)
            incident = Incident(snapshot, diagnose(snapshot))
            self.is_slow = incident.diagnosis.state == "slow"
            if self.is_slow:
                yield incident
            else:
                self._due_s = now_s + window
        if self.is_slow:
            self._slow_until_s = now_s + CLEAR_WINDOWS * window

    def _follow_straggler(self, verdict: Diagnosis, now_s: float, window: float) -> Iterator[Remark]:
        finding = next((finding for finding in verdict.findings if finding.kind == "straggler"), None)
        if finding is None:
            self._straggling = None
        elif self._straggling is None or self._straggling[0] != finding.culprits:
            self._straggling = finding.culprits, now_s
        elif now_s - self._straggling[1] >= window and self._named.isdisjoint(finding.culprits):
            self._named.update(finding.culprits)
            yield Remark(f"straggler: {finding.headline}. {finding.evidence[0]}")
