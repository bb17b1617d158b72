"""Decides from the nodes' heartbeats when to start a collection round, and when the job has recovered."""

import math
from collections.abc import Mapping

from hangdoctor.cluster.messages import Alarm, KillStage, NodeStatus
from hangdoctor.model.clock import Clock

Statuses = Mapping[str, NodeStatus]

_MIN_INTERVAL_S = 1.0
_MAX_INTERVAL_S = {Alarm.SUSPECT: 600.0, Alarm.FAULT: 60.0}
_FIRST_EARLY_INTERVAL_S = 2.0
_RECOVERED_AFTER_S = 2.0
_MIN_RECHECK_INTERVAL_S = _RECOVERED_AFTER_S + 1  # a recovery is seen only between rounds


def _has_failure(statuses: Statuses) -> bool:
    return any(status.failed_ranks for status in statuses.values())


def _has_worsened(before: NodeStatus, now: NodeStatus) -> bool:
    has_stalled_again = now.stall_token not in (0, before.stall_token)
    sees_another_fault = now.new_fault_token not in (0, before.new_fault_token)
    return (
        now.alarm > before.alarm or now.failed_ranks != before.failed_ranks or has_stalled_again or sees_another_fault
    )


class RoundSchedule:
    """A round is work for every node, so the interval doubles after each one, until a node's status gets worse."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._at_last_round: dict[str, NodeStatus] = {}
        self._at_fault: dict[str, NodeStatus] = {}
        self._round_ended_s = -math.inf
        self._rounds_without_change = 0
        self._was_idle = False
        self._last_alarm_s = 0.0
        self._early_interval_s = 0.0
        self.latest_round_s = math.inf

    def _any_worsened(self, statuses: Statuses) -> bool:
        return any(
            _has_worsened(self._at_last_round.get(sender, NodeStatus()), now) for sender, now in statuses.items()
        )

    def _is_early_round_due(self, statuses: Statuses, elapsed_s: float) -> bool:
        """No rank is running, and they are not all in one operation: that may be a wait cycle or a stopped rank."""
        places = [status.standstill for status in statuses.values()]
        if not all(places) or len(set().union(*places)) == 1 or elapsed_s < self._early_interval_s:
            return False
        self._early_interval_s = max(_FIRST_EARLY_INTERVAL_S, 2 * self._early_interval_s)  # slow transfers look alike
        return True

    def is_due(self, statuses: Statuses, stall_after_s: float) -> bool:
        elapsed_s = self._clock.monotonic() - self._round_ended_s
        worst = max(status.alarm for status in statuses.values())
        if worst is Alarm.NONE:
            self._at_last_round = {}
            return self._is_early_round_due(statuses, elapsed_s)
        if self._clock.monotonic() >= self.latest_round_s and elapsed_s >= _MIN_INTERVAL_S:
            self.latest_round_s = math.inf
            return True
        is_still_idle = worst is Alarm.SUSPECT and self._was_idle and any(s.is_idle for s in statuses.values())
        has_changed = _has_failure(statuses) if is_still_idle else self._any_worsened(statuses)
        if has_changed and elapsed_s >= _MIN_INTERVAL_S:
            self._rounds_without_change = 0
            return True
        if is_still_idle:
            return elapsed_s >= _MAX_INTERVAL_S[worst]
        first_interval_s = _MIN_INTERVAL_S if _has_failure(statuses) else max(_MIN_INTERVAL_S, stall_after_s / 2)
        interval_s = first_interval_s * 2.0 ** min(self._rounds_without_change - 1, 16)
        return elapsed_s >= min(interval_s, _MAX_INTERVAL_S[worst])

    def is_due_during_incident(self, statuses: Statuses) -> bool:
        """A node whose status gets worse may have a second fault. Once ranks end, the job is only shutting down."""
        is_ending = _has_failure(statuses) or any(status.has_ended for status in statuses.values())
        has_alarm = any(status.alarm for status in statuses.values())
        is_allowed = has_alarm and not is_ending and self._clock.monotonic() - self._round_ended_s >= _MIN_INTERVAL_S
        return is_allowed and self._any_worsened(statuses)

    def is_recheck_due(self, statuses: Statuses) -> bool:
        """A node wants new evidence before it ends the job."""
        is_wanted = max(status.kill_stage for status in statuses.values()) is KillStage.WANTS_RECHECK
        is_repeat = any(status.kill_stage for status in self._at_last_round.values())
        interval_s = _MIN_RECHECK_INTERVAL_S if is_repeat else 0
        return is_wanted and self._clock.monotonic() - self._round_ended_s >= interval_s

    def round_started(self, statuses: Statuses) -> None:
        self._at_last_round = dict(statuses)

    def round_ended(self, was_idle: bool) -> None:
        self._round_ended_s = self._last_alarm_s = self._clock.monotonic()
        self._rounds_without_change, self._was_idle = self._rounds_without_change + 1, was_idle

    def fault_found(self) -> None:
        """By the round that started last."""
        self._at_fault = {sender: s for sender, s in self._at_last_round.items() if s.alarm or s.standstill}
        self._early_interval_s = 0.0

    def has_recovered(self, statuses: Statuses) -> bool:
        """Silence is not recovery: every node that raised an alarm must have made progress, and no rank may be lost."""
        has_progressed = bool(self._at_fault) and all(
            sender in statuses and statuses[sender].progress_token != before.progress_token
            for sender, before in self._at_fault.items()
        )
        if not has_progressed or any(status.alarm or status.failed_ranks for status in statuses.values()):
            self._last_alarm_s = self._clock.monotonic()
        return self._clock.monotonic() - self._last_alarm_s >= _RECOVERED_AFTER_S
