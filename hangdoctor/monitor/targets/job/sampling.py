"""Decides when the next sample of a job is due: rarely while it makes progress, and often when a fault is near."""

from collections.abc import Sequence

from hangdoctor.model.snapshot import Snapshot, Thresholds
from hangdoctor.monitor.tracked_process import TrackedProcess

FIRST_SAMPLE_NS = 1_000_000_000  # into a wait; enough for a mismatch, and too short for any other fault

_FAST_INTERVAL_S = 0.4
_WAITING_INTERVAL_S = 2.0
_WAITING_INTERVAL_WITHOUT_RECORDER_S = 1.0
_WORKING_INTERVAL_S = 1.0
_MIN_ROUTINE_INTERVAL_S = 5.0  # of a job that makes progress, for a mismatch that the call log cannot show
_SPOT_CHECK_COVERS_NS, _SPOT_CHECKS_AT_FULL_RATE = 5_000_000_000, 4
_SAMPLES_PER_THRESHOLD = 5
_FAST_AFTER_THRESHOLD_S = 3.0


class SamplingSchedule:
    def __init__(self) -> None:
        self.ended_at_last_sample = 0
        self.suspect_since_ns = 0
        self.is_following_work = False
        """A late rank is working. Many samples of its stacks are needed to tell that from a spin."""
        self.has_differing_calls = False
        """The call logs show a mismatch that has not been reported."""
        self.may_confirm_early = False
        self._sampled_ns = self._spot_checks = 0

    def sampled(self, watched: Sequence[TrackedProcess], now_ns: int) -> None:
        self._sampled_ns, self.ended_at_last_sample = now_ns, sum(process.has_ended for process in watched)

    def note_coverage(self, tails: Snapshot, now_ns: int) -> None:
        """In a fast loop a sample sees few of the calls since the last one, so taking it less often loses little."""
        oldest_ns = min((op.entered_ns for rank in tails.ranks for op in rank.operations[:1]), default=0)
        is_spot_check = now_ns - oldest_ns < _SPOT_CHECK_COVERS_NS and not self.suspect_since_ns
        self._spot_checks = self._spot_checks + 1 if is_spot_check else 0

    def is_due(self, watched: Sequence[TrackedProcess], thresholds: Thresholds, in_incident: bool, now_ns: int) -> bool:
        elapsed_s = (now_ns - self._sampled_ns) / 1e9
        ended_ns = [process.observed.ending.at_ns for process in watched if process.observed.ending]
        if len(ended_ns) != self.ended_at_last_sample or elapsed_s < 0:
            return True
        if self.has_differing_calls or self.may_confirm_early:
            return elapsed_s >= _FAST_INTERVAL_S
        phase_timeouts = filter(None, (thresholds.phase_timeout(process.phases) for process in watched))
        threshold_s = min([thresholds.stall_after_s, *phase_timeouts])
        waiting_interval_s = min(threshold_s / _SAMPLES_PER_THRESHOLD, _WAITING_INTERVAL_S)
        if self.is_following_work:
            waiting_interval_s = min(waiting_interval_s, _WORKING_INTERVAL_S)
        if self.suspect_since_ns or ended_ns:
            suspect_for_s = (now_ns - max([self.suspect_since_ns, *ended_ns])) / 1e9
            expects_verdict = not in_incident and suspect_for_s < threshold_s + _FAST_AFTER_THRESHOLD_S
            return elapsed_s >= (_FAST_INTERVAL_S if expects_verdict else max(_FAST_INTERVAL_S, waiting_interval_s))
        wait_starts_ns = [ns for process in watched for ns in (*process.waiting_since_ns, process.progressed_ns)]
        wait_starts_ns += [process.pending_since_ns for process in watched if process.pending_since_ns]
        first_samples_ns = [ns + FIRST_SAMPLE_NS for ns in wait_starts_ns if now_ns - ns >= FIRST_SAMPLE_NS]
        if not first_samples_ns:
            interval_s = max(_MIN_ROUTINE_INTERVAL_S, 2 * threshold_s)
            return elapsed_s >= interval_s * (2 if self._spot_checks >= _SPOT_CHECKS_AT_FULL_RATE else 1)
        if max(first_samples_ns) > self._sampled_ns:
            return elapsed_s >= _FAST_INTERVAL_S
        if any(process.lacks_recorder for process in watched):
            return elapsed_s >= min(waiting_interval_s, _WAITING_INTERVAL_WITHOUT_RECORDER_S)
        return elapsed_s >= waiting_interval_s
