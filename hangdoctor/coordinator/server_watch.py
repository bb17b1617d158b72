"""Watches a server that has no agent, through its metrics, and looks at its processes when those call for it."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.analysis.rules.slowdown import window_s
from hangdoctor.collectors import procfs
from hangdoctor.collectors.discovery import Host
from hangdoctor.collectors.metrics import Endpoint
from hangdoctor.coordinator import hardware_watch
from hangdoctor.coordinator.attachment import Attachment, find_job
from hangdoctor.coordinator.incident import Event, Incident, Recovery, Remark
from hangdoctor.coordinator.pace_watch import CLEAR_WINDOWS
from hangdoctor.coordinator.patience import WaitHistory
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.errors import InputError
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S, Ending, Patience, Process, Snapshot

_EVERY_S = 1.0
_LOOK_S = 2.0
_SUSPENDED_S = 10.0
_MAX_DEPARTED = 16
_JUST_THEN_NS = 4_000_000_000


def judge_metrics(endpoint: Endpoint, stall_after_s: float) -> Diagnosis:
    return diagnose(Snapshot([], Patience(progress_s=stall_after_s), served=endpoint.served()))


def follow(endpoint: Endpoint, seconds: float, stall_after_s: float, tell: Callable[[str], None]) -> None:
    """For `attach`: reads for that long, and then for as long as it takes to tell a long step from a stall."""
    until = time.monotonic() + seconds
    while True:
        served, is_early = endpoint.served(), time.monotonic() < until
        is_open = served.progress.pending and not served.progress.advanced_ns
        if not is_early and (not is_open or judge_metrics(endpoint, stall_after_s).is_fault):
            return
        tell("reading the metrics" if is_early else "work is pending and none gets done; waiting to be sure")
        time.sleep(_EVERY_S)
        endpoint.read()


class ServerWatch:
    def __init__(self, pids: Sequence[int], endpoint: Endpoint, stall_after_s: float | None, may_pause: bool) -> None:
        self._pids, self._endpoint, self._chosen_s, self._may_pause = pids, endpoint, stall_after_s, may_pause
        host = Host()
        find_job(host, pids, is_server=True)
        self._started = {pid: host.processes[pid].stat.start_ticks for pid in pids}
        hardware_watch.this_host()  # an Xid event reaches only those who listened before it
        self._history = WaitHistory()
        self._open: Incident | None = None
        self._stopped_since: dict[int, float] = {}
        self._family: dict[tuple[int, int], tuple[Process, float]] = {}
        self._departed: list[Process] = []
        self._next_look_s = self._slow_until_s = 0.0
        self._is_silent = self._has_remarked = False

    @property
    def _stall_after_s(self) -> float:
        return self._chosen_s or self._history.stall_after_s

    def _is_running(self) -> bool:
        stats = ((procfs.read_stat(pid), ticks) for pid, ticks in self._started.items())
        return any(stat and not stat.has_ended and stat.start_ticks == ticks for stat, ticks in stats)

    def _follow_family(self, stats: dict[int, procfs.Stat], now_s: float) -> None:
        """Keeps those that end after a long life: a look at the processes would find only their survivors."""
        live = {(pid, stat.start_ticks) for pid, stat in stats.items() if not stat.has_ended}
        for key in self._family.keys() - live:
            process, since_s = self._family.pop(key)
            if now_s - since_s >= self._stall_after_s:
                process.observed_ns, process.ending = time.time_ns(), Ending(time.time_ns())
                self._departed = [*self._departed[-_MAX_DEPARTED:], process]
        since_s = now_s if self._family else -math.inf
        for pid, ticks in live - self._family.keys():
            self._family[pid, ticks] = Process(pid, 0, role="engine", title=stats[pid].name), since_s

    def _has_stopped_process(self, now_s: float) -> bool:
        """A gauge that went stale at 0 hides the requests that came after a worker froze."""
        tree = procfs.ProcessTree()
        family = (member for pid in self._pids for member in (pid, *tree.descendants(pid)))
        stats = {pid: stat for pid in family if (stat := procfs.read_stat(pid))}
        self._follow_family(stats, now_s)
        stopped = [pid for pid, stat in stats.items() if procfs.stopped_by(pid, stat)]
        self._stopped_since = {pid: self._stopped_since.get(pid, now_s) for pid in stopped}
        return any(now_s - since_s >= self._stall_after_s for since_s in self._stopped_since.values())

    def _look(self, stall_after_s: float) -> Incident | None:
        try:
            attachment = Attachment(host := Host(), find_job(host, self._pids, is_server=True), lambda message: None)
        except InputError:  # it has just ended
            return None
        snapshot = attachment.take_snapshot(_LOOK_S, keep_locals=False)
        self._endpoint.read()
        snapshot.served, snapshot.patience.progress_s = self._endpoint.served(), stall_after_s
        known, advanced_ns = {process.pid for process in snapshot.watched}, snapshot.served.progress.advanced_ns
        just_then = (p for p in self._departed if abs(p.observed_ns - advanced_ns) < _JUST_THEN_NS)
        snapshot.processes += [process for process in just_then if process.pid not in known]
        for process in snapshot.processes:
            process.role = "engine" if process.role == "helper" and process.stopped_by else process.role
        return attachment.conclude(self._may_pause)

    def _tick(self) -> Iterator[Event]:
        now_s, served = time.monotonic(), self._endpoint.served()
        progress, silent_s = served.progress, served.silent_s
        self._history.observe_progress(progress.advanced_ns, progress.pending_since_ns if progress.pending else 0, 0)
        was_silent, self._is_silent = self._is_silent, silent_s >= self._stall_after_s
        if self._is_silent != was_silent:
            silent = f"has not answered for {silent_s:.0f} s ({self._endpoint.failure})"
            yield Remark(f"the metrics endpoint {silent if self._is_silent else 'answers again'}")
        is_frozen = self._has_stopped_process(now_s)
        self._has_remarked &= progress.advanced_ns < served.observed_ns
        if self._open:
            has_moved = progress.advanced_ns > self._open.seen_ns or not (progress.pending or silent_s)
            if has_moved and not self._stopped_since:
                yield Recovery((time.time_ns() - self._open.began_ns) / 1e9)
                self._open = None
            return
        # The threshold that is learnt grows with a slowdown, so that is judged by the shortest.
        shortest_s = self._chosen_s or SHORTEST_DEFAULT_STALL_S
        is_hung = (
            is_frozen
            or (self._is_silent and not served.refuses)
            or judge_metrics(self._endpoint, self._stall_after_s).state == "hung"
        )
        is_slow = not is_hung and judge_metrics(self._endpoint, shortest_s).state == "slow"
        is_known = is_slow and now_s < self._slow_until_s
        if (is_hung or is_slow) and not is_known and now_s >= self._next_look_s:
            incident = self._look(self._stall_after_s if is_hung else shortest_s)
            if incident is None or not incident.diagnosis.is_fault:
                self._next_look_s = time.monotonic() + window_s(shortest_s)
                remarks = " ".join(incident.diagnosis.remarks) if incident else ""
                if remarks and not self._has_remarked:
                    self._has_remarked = True
                    is_open = incident and incident.diagnosis.state == "unknown"
                    yield Remark(f"{'cannot tell whether it is hung' if is_open else 'no fault found'}. {remarks}")
                return
            self._open, is_known = None if incident.diagnosis.state == "slow" else incident, True
            yield incident
        if is_slow and is_known:
            self._slow_until_s = now_s + CLEAR_WINDOWS * window_s(shortest_s)

    def events(self) -> Iterator[Event]:
        """Until the server has ended."""
        while self._is_running():
            yield from self._tick()
            before = time.time()
            time.sleep(_EVERY_S)
            if not 0 < time.time() - before < _SUSPENDED_S:
                self._endpoint.restart_clock()
            self._endpoint.read()
