"""Works out which time counts as waiting, and learns the job's default thresholds from the waits that have ended."""

from hangdoctor.analysis.align.progress import holds_work_up
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S, Thresholds
from hangdoctor.monitor.settings import Settings
from hangdoctor.monitor.snapshots import WATCHED, Members
from hangdoctor.monitor.thresholds import CallSiteHistory, ProgressHistory
from hangdoctor.monitor.tracked_process import TrackedProcess

_CONFIRM_AFTER_S = 1.4


class WaitTimer:
    def __init__(self) -> None:
        self.counting_from_ns = 0
        """Earlier time does not count: the job was paused, or the clock was set."""
        self.progress_from_ns = 0
        """Until this time, some process had a good reason to delay the work."""
        self.call_sites, self._progress = CallSiteHistory(), ProgressHistory()
        self._paused: set[TrackedProcess] = set()
        self._stopped: set[TrackedProcess] = set()

    def thresholds(self, settings: Settings) -> Thresholds:
        is_learned = not settings.stall_after
        return Thresholds(
            stall_after_s=settings.stall_after or SHORTEST_DEFAULT_STALL_S,
            progress_s=self._progress.stall_after_s if is_learned else None,
            by_call_site=self.call_sites.thresholds_s if is_learned else {},
            busy_after_s=settings.busy_after,
            chosen_by_user=bool(settings.stall_after),
            phase_budgets=settings.phase_budgets,
            counting_from_ns=self.counting_from_ns,
            progress_from_ns=self.progress_from_ns,
            confirm_after_s=_CONFIRM_AFTER_S,
        )

    def update(self, members: Members, settings: Settings, now_ns: int, in_incident: bool = False) -> None:
        thresholds = self.thresholds(settings)
        live = [process for process, role in members.items() if role in WATCHED and not process.has_ended]
        paused = {process for process in live if process.heartbeat_is_stale(now_ns)}
        stopped = {process for process in paused if process.stopped_by(now_ns)}
        # After a pause of the whole job, its ranks do not all resume at once.
        if live and len(stopped) == len(live):
            self.counting_from_ns = now_ns
        for process in live:
            has_resumed = process in self._paused and process not in paused
            if has_resumed or thresholds.phase_timeout(process.phases) or any(phase.idle for phase in process.phases):
                process.excused_ns = now_ns
            pending, is_engine = process.progress.pending if process.progress else None, members[process] == "engine"
            was_stopped = has_resumed and process in self._stopped
            if was_stopped or holds_work_up(process.phases, pending, is_engine, thresholds, now_ns):
                self.progress_from_ns = now_ns
        self._paused, self._stopped = paused, stopped
        self.learn_from_progress(live, in_incident)
        self._learn_from_waits(live, [process for process in live if members[process] == "rank"], now_ns, in_incident)

    def learn_from_progress(self, live: list[TrackedProcess], in_incident: bool = False) -> None:
        """Call this at every poll, or several steps are taken for one long one."""
        advanced_ns = max((process.advanced_ns for process in live), default=0)
        pending_since_ns = min(filter(None, (process.pending_since_ns for process in live)), default=0)
        self._progress.observe_progress(
            advanced_ns, pending_since_ns, max(self.counting_from_ns, self.progress_from_ns), in_incident
        )

    def _learn_from_waits(
        self, live: list[TrackedProcess], ranks: list[TrackedProcess], now_ns: int, in_incident: bool
    ) -> None:
        excused_ns = max([self.counting_from_ns, *(rank.excused_ns for rank in ranks)])
        waiting_since_ns = {since for process in live for since in process.waiting_since_ns}
        self.call_sites.observe(waiting_since_ns, now_ns, excused_ns, in_incident)
