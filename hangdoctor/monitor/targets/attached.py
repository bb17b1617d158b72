"""The target of `hangdoctor attach`: a running job that is observed from outside for a moment."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.analysis.escalation import SAMPLES_OF_A_SPIN, is_unproven_spin, suspects_by_nccl_counters
from hangdoctor.collectors.attach.attached_job import AttachedJob
from hangdoctor.collectors.discovery.host_jobs import HostProcesses, ProcessInfo
from hangdoctor.model.clock import SYSTEM_CLOCK, Clock
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.progress import ServerMetrics
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S, Gap, Process, Snapshot, Thresholds
from hangdoctor.monitor import settings
from hangdoctor.monitor.faults import ReportedFaults
from hangdoctor.monitor.incident import Incident
from hangdoctor.monitor.state_machine import Confirmed, Monitor, Refuted
from hangdoctor.monitor.target import Sample, Symptom, Target
from hangdoctor.monitor.thresholds import threshold_from_operations, threshold_from_progress
from hangdoctor.readers.snapshot_masking import mask_snapshot

if TYPE_CHECKING:
    from hangdoctor.collectors.engines.metrics import Endpoint

METRICS_PERIOD_S = 1.0
SUSPENDED_AFTER_S = 9.0

_PROCESS_WATCH_S = 2.0  # with metrics, the rest of the time is spent reading them
_MIN_METRICS_WATCH_S = 1.0
_NATIVE_STACKS_PER_FINDING = 2
_NATIVE_STACKS_WITHOUT_SUSPECT = 8


def diagnose_metrics(endpoint: "Endpoint", stall_after_s: float) -> Diagnosis:
    return diagnose(Snapshot([], Thresholds(progress_s=stall_after_s), served=endpoint.served()))


class Attachment:
    """Gives one snapshot of a job, and its diagnosis."""

    def __init__(
        self,
        host: HostProcesses,
        candidates: list[ProcessInfo],
        show_progress: Callable[[str], None],
        asked_pids: Collection[int] = (),
    ) -> None:
        self._job = AttachedJob(host, candidates, show_progress, asked_pids)
        self._snapshot = self._job.snapshot

    def take_snapshot(
        self, seconds: float, keep_locals: bool, read_metrics: Callable[[], ServerMetrics] | None = None
    ) -> Snapshot:
        snapshot = self._job.collect(seconds, keep_locals, read_metrics)
        chosen = settings.merge([settings.from_environment(self._job.environment)[0], *self._job.agent_options])
        stall_after_s = max(threshold_from_operations(snapshot.ranks, seconds), chosen.stall_after or 0)
        snapshot.thresholds = Thresholds(stall_after_s, True, chosen.phase_budgets, busy_after_s=chosen.busy_after)
        snapshot.thresholds.progress_s = chosen.stall_after or threshold_from_progress(snapshot.watched)
        return mask_snapshot(snapshot)

    def diagnose(self, may_pause: bool) -> Incident:
        """Diagnoses the snapshot, and again if the verdict calls for more evidence."""
        snapshot = self._snapshot
        diagnosis = diagnose(snapshot)
        unproven = (finding for finding in diagnosis.findings if is_unproven_spin(finding, snapshot))
        if busy := {pid for finding in unproven for pid in finding.culprit_pids}:
            self._job.add_stack_samples(busy, SAMPLES_OF_A_SPIN)
            diagnosis = diagnose(mask_snapshot(snapshot))
        if diagnosis.state == "slow" and diagnosis.is_fault:
            self._job.add_profile()
        elif not (may_pause and self._job.add_native_stacks(self._native_stack_suspects(diagnosis))):
            return Incident(snapshot, diagnosis)
        return Incident(snapshot, diagnose(snapshot))

    def _native_stack_suspects(self, diagnosis: Diagnosis) -> list[Process]:
        """Reading a native stack pauses a process. One that has Python stacks is paused only if there is a fault."""
        live = [process for process in self._snapshot.watched if not process.ending and not process.stopped_by]
        suspects = suspects_by_nccl_counters(self._snapshot, diagnosis.findings if diagnosis.is_fault else [])
        for finding in diagnosis.findings if diagnosis.is_fault else ():
            if finding.kind == "stall" and not finding.culprit_pids:  # only the stacks can show more
                suspects += live[:_NATIVE_STACKS_WITHOUT_SUSPECT]
                continue
            culprits = [process for process in live if process.pid in finding.culprit_pids]
            first_waiting = [process for process in live if process.rank in finding.waiting[:1]]
            suspects += (culprits or first_waiting)[:_NATIVE_STACKS_PER_FINDING]
        return suspects + [process for process in live if not self._job.has_python(process)]


class AttachOptions(NamedTuple):
    watch_s: float
    keep_locals: bool
    may_pause: bool
    show_progress: Callable[[str], None]


class AttachTarget(Target):
    """Collects once, whether or not there is a fault. With metrics, it first waits until they are conclusive."""

    def __init__(
        self, attachment: Attachment, endpoint: "Endpoint | None", options: AttachOptions, clock: Clock
    ) -> None:
        self._attachment, self._options, self._clock = attachment, options, clock
        self._is_endpoint_silent = endpoint is not None and endpoint.is_silent
        self._endpoint = None if self._is_endpoint_silent else endpoint
        self._stall_after_s = settings.merge([settings.from_environment()[0]]).stall_after or SHORTEST_DEFAULT_STALL_S
        self._metrics_until_s = clock.monotonic() + (options.watch_s - _PROCESS_WATCH_S or _MIN_METRICS_WATCH_S)

    def restart_clock(self) -> None:
        if self._endpoint:
            self._endpoint.restart_clock()

    def sample(self) -> Sample:
        if self._endpoint is None:
            return Sample(is_last=True)
        engines = self._endpoint.read_latest().engines
        if self._clock.monotonic() < self._metrics_until_s:
            self._options.show_progress("reading the metrics")
            return Sample()
        may_be_long_step = any(engine.pending and not engine.advanced_ns for engine in engines)
        if may_be_long_step and not diagnose_metrics(self._endpoint, self._stall_after_s).is_fault:
            self._options.show_progress("work is pending and none gets done; waiting to be sure")
            return Sample(is_suspect=True)
        return Sample(is_last=True)

    def collect(self, symptom: Symptom) -> Incident:
        watch_s, keep_locals, may_pause, _ = self._options
        if self._endpoint:
            watch_s = min(watch_s, _PROCESS_WATCH_S)
            snapshot = self._attachment.take_snapshot(watch_s, keep_locals, self._endpoint.read_latest)
            snapshot.thresholds.progress_s = self._stall_after_s
        else:
            snapshot = self._attachment.take_snapshot(watch_s, keep_locals)
        if self._is_endpoint_silent:
            snapshot.gaps.append(Gap("the metrics", "the endpoint did not answer"))
        return self._attachment.diagnose(may_pause)


def diagnose_once(
    attachment: Attachment, endpoint: "Endpoint | None", options: AttachOptions, clock: Clock = SYSTEM_CLOCK
) -> Incident:
    monitor = Monitor(AttachTarget(attachment, endpoint, options, clock), ReportedFaults(), clock)
    events = monitor.run(METRICS_PERIOD_S, SUSPENDED_AFTER_S)
    return next(event.incident for event in events if isinstance(event, Confirmed | Refuted))
