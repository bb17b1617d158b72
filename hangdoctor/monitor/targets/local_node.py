"""This node's ranks, as the cluster sees them. It keeps their evidence after their journals are gone."""

from hangdoctor.cluster.joining import aged
from hangdoctor.cluster.local_node import LaunchInfo
from hangdoctor.cluster.messages import Alarm, KillStage, NodeStatus
from hangdoctor.cluster.rendezvous import heartbeat_period_s
from hangdoctor.model.call_log import Digest
from hangdoctor.model.clock import Clock
from hangdoctor.model.snapshot import Snapshot
from hangdoctor.monitor.faults import origin_ranks
from hangdoctor.monitor.job_monitor import JobMonitor
from hangdoctor.monitor.targets.job.call_logs import with_kept_calls

_PERIODS_UNTIL_ASKED, _SLACK_S = 6, 7.0  # from a call until the leader's request for it has arrived


class JobNode:
    def __init__(self, job: JobMonitor, clock: Clock) -> None:
        self._job, self._clock = job, clock
        self.status, self.is_running = NodeStatus(), True
        self.call_logs = job.target.call_logs
        self.digests: tuple[Digest, ...] = ()
        self.ended_s: float | None = None
        self._launch, self._refreshed_s = job.launch_info(), clock.monotonic()
        self._final_snapshot: Snapshot | None = None
        self._excused_ns = 0

    @property
    def launch(self) -> LaunchInfo:
        return self._launch._replace(age_s=self._launch.age_s + self._clock.monotonic() - self._refreshed_s)

    @property
    def stall_after_s(self) -> float:
        return self._job.target.thresholds.stall_after_s

    def _read_status(self, has_ended: bool) -> NodeStatus:
        target, now_ns = self._job.target, self._clock.time_ns()
        endings = ((rank.identity.rank or 0, ending) for rank in target.ranks if (ending := rank.observed.ending))
        is_idle = self._job.state == "idle" or any(phase.idle for p in target.watched for phase in p.phases)
        active_ns = max((process.last_activity_ns for process in target.watched), default=0)
        self._excused_ns = max([now_ns if is_idle else self._excused_ns, *(rank.excused_ns for rank in target.ranks)])
        stalled_since_ns = max(active_ns, self._excused_ns)
        new_origins = frozenset(rank for finding in target.unreported for rank in origin_ranks(finding))
        return NodeStatus(
            alarm=Alarm.FAULT if target.sees_fault else Alarm.SUSPECT if target.needs_other_nodes else Alarm.NONE,
            failed_ranks=tuple(rank for rank, ending in endings if ending.status or ending.signal),
            has_ended=has_ended,
            is_idle=is_idle,
            progress_token=active_ns,
            stall_token=stalled_since_ns if now_ns - stalled_since_ns >= self.stall_after_s * 1e9 else 0,
            new_fault_token=hash(new_origins) if new_origins and self._job.faults.open else 0,
            kill_stage=KillStage.NONE if has_ended else self._job.kill_stage,
            standstill=target.early_signs.standstill(target.ranks, target.thresholds, now_ns),
        )

    def refresh(self, has_ended: bool) -> None:
        """Call this while the journals still exist."""
        if self.ended_s is not None:
            return
        target = self._job.target
        self._launch, self._refreshed_s = self._job.launch_info(), self._clock.monotonic()
        self.status, self.digests = self._read_status(has_ended), tuple(self.call_logs.shared_digests(target.ranks))
        if self.digests:
            needed_for_s = _PERIODS_UNTIL_ASKED * heartbeat_period_s(self._launch) + _SLACK_S
            files = {rank.pid: rank.file for rank in target.ranks}
            self.call_logs.histories.refresh(files, needed_for_s, self._refreshed_s)
        self.is_running = not has_ended and not any(rank.has_ended for rank in target.ranks)
        if has_ended:
            needs_detail = self.status.alarm or self.status.failed_ranks
            self._final_snapshot = target.collect_part() if needs_detail else target.read_journals()
            self.call_logs.outlive_journals()
            self.ended_s = self._clock.monotonic()

    def latest_operations(self, count: int) -> Snapshot:
        return self._job.target.read_journals(count)

    def collect(self) -> Snapshot:
        requested, self.call_logs.requested = self.call_logs.requested, []
        if self._final_snapshot is None or self.ended_s is None:
            return self._job.target.collect_part(requested)
        return aged(with_kept_calls(self._final_snapshot, requested), self._clock.monotonic() - self.ended_s)
