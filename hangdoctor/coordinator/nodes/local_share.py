"""This node's ranks, as its team needs to know them. It outlasts their journals."""

import time

from hangdoctor.coordinator.job_watch import JobWatch
from hangdoctor.coordinator.nodes.joint_look import aged
from hangdoctor.coordinator.nodes.meeting import Site, site_of
from hangdoctor.coordinator.nodes.messages import Alarm, Standing
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.snapshot import Snapshot


class LocalShare:
    def __init__(self, watch: JobWatch) -> None:
        self.watch, self.standing = watch, Standing()
        self._site, self._seen_s = site_of(watch), time.monotonic()
        self.is_running = True
        self.ended_s: float | None = None
        self._last: Snapshot | None = None
        self._excused_ns = 0

    @property
    def site(self) -> Site:
        return self._site._replace(age_s=self._site.age_s + time.monotonic() - self._seen_s)

    @property
    def stall_after_s(self) -> float:
        return self.watch.patience.stall_after_s

    def refresh(self, is_over: bool) -> None:
        """Called while the journals are still there."""
        if self.ended_s is not None:
            return
        watch, now_ns = self.watch, time.time_ns()
        self._site, self._seen_s = site_of(watch), time.monotonic()
        endings = [(rank.identity.rank or 0, ending) for rank in watch.ranks if (ending := rank.observed.ending)]
        failed = tuple(number for number, ending in endings if ending.status or ending.signal)
        is_idle = watch.state == "idle" or any(phase.idle for tracked in watch.watched for phase in tracked.phases)
        moved_ns = max((tracked.last_moved_ns for tracked in watch.watched), default=0)
        self._excused_ns = max([now_ns if is_idle else self._excused_ns, *(rank.excused_ns for rank in watch.ranks)])
        stirred_ns = max(moved_ns, self._excused_ns)
        quiet = stirred_ns if now_ns - stirred_ns >= self.stall_after_s * 1e9 else 0
        alarm = Alarm.FAULT if watch.sees_fault else Alarm.DOUBT if watch.has_doubts else Alarm.NONE
        self.standing, self.is_running = Standing(alarm, failed, is_over, is_idle, moved_ns, quiet), not endings
        if is_over:
            self._last = watch.collect() if alarm or failed else watch.glance()
            self.ended_s, self.is_running = time.monotonic(), False

    def collect(self) -> Snapshot:
        if self._last is None or self.ended_s is None:
            return self.watch.collect()
        return aged(self._last, time.monotonic() - self.ended_s)

    def is_news(self, diagnosis: Diagnosis) -> bool:
        return self.watch.is_news(diagnosis)

    def note(self, diagnosis: Diagnosis | None) -> None:
        self.watch.note_joint_verdict(diagnosis)
