"""Tells the rank whose end began the trouble from those that only followed it.

When a rank dies, its peers get connection errors and the launcher kills the rest, all within moments,
and a victim can be gone before the culprit is.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.model.code import RaisedError

ExitRole = Literal["cause", "consequence", "clean", "external"]

_REQUESTS_TO_STOP = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
_COMMUNICATION = re.compile(
    r"^Dist(Backend|Network|Store)Error|/gloo/|NCCL (error|communicator)|ncclRemoteError|monitoredBarrier"
    r"|Connection (closed|reset) by peer|Timed out waiting|Gloo connectFullMesh"
)
_TIMEOUT = re.compile(r"(?i)timed? ?out|failed to pass monitoredBarrier")
_LOST_PEER = ("EOFError", "BrokenPipeError", "ConnectionResetError")
_BEAT_NS = 60_000_000
_OUTLIVED_NS = 300_000_000
_ONE_MOMENT_NS = 2_000_000_000
_SHUTDOWN_NS = 120_000_000_000


def is_communication_error(error: RaisedError) -> bool:
    return bool(_COMMUNICATION.search(f"{error.type}: {error.message}"))


def timed_out(rank: Rank) -> bool:
    errors = rank.process.exceptions
    return any(is_communication_error(error) and _TIMEOUT.search(error.message) for error in errors)


@dataclass
class ProcessExit:
    rank: Rank
    at_ns: int
    last_alive_ns: int
    how: str
    """`exception`, `status`, `clean`, `unknown` or a signal's name."""
    role: ExitRole = "cause"
    is_contested: bool = False
    """Another host had an end that may have come first, and the clocks cannot tell."""

    @property
    def was_asked_to_stop(self) -> bool:
        return self.how in _REQUESTS_TO_STOP

    @property
    def is_unexplained(self) -> bool:
        ending = self.rank.process.ending
        return self.how == "unknown" and not (ending and ending.out_of_memory)

    @property
    def was_killed(self) -> bool:
        return self.was_asked_to_stop or self.how in ("SIGKILL", "unknown")


def read_end(rank: Rank) -> ProcessExit:
    process, error = rank.process, rank.uncaught
    ending = process.ending
    assert ending is not None
    events = [process.heartbeat_ns, *(op.last_event_ns for op in process.operations[-4:])]
    last_alive_ns = min(ending.at_ns, max(events) or ending.at_ns)
    if error:
        how = "SIGINT" if error.type == "KeyboardInterrupt" else "exception"
        return ProcessExit(rank, error.at_ns, error.at_ns, how)
    if ending.status == 0 or (process.leaving_ns and ending.status is None):
        return ProcessExit(rank, process.leaving_ns or ending.at_ns, last_alive_ns, "clean", "clean")
    how = "status" if ending.status else ending.signal or "unknown"
    return ProcessExit(rank, process.leaving_ns or ending.at_ns, last_alive_ns, how)


def _uncertainty_ns(job: Job, one: ProcessExit, other: ProcessExit) -> int:
    return job.clocks.uncertainty_ns(one.rank.process.host, other.rank.process.host)


class _Earliest:
    """The few ends that matter to whether any came before a given one, as to ask all would take quadratic time."""

    def __init__(self, job: Job, ends: Iterable[ProcessExit], time_of: Callable[[ProcessExit], int]) -> None:
        self._local: dict[str, list[ProcessExit]] = {}
        for end in sorted(ends, key=time_of):
            self._local.setdefault(end.rank.process.host, []).append(end)
        hosts = sorted(self._local, key=lambda host: time_of(self._local[host][0]) + job.clocks.error_ns(host))
        self._leaders = [self._local[host][0] for host in hosts[:2]]

    def beside(self, end: ProcessExit) -> list[ProcessExit]:
        return [
            other for other in (*self._local.get(end.rank.process.host, [])[:2], *self._leaders) if other is not end
        ]


def _follows_from_another(
    job: Job, end: ProcessExit, silent: list[ProcessExit], gone: list[ProcessExit], failed: set[int], overdue: set[int]
) -> bool:
    """`silent` has the others that were the first to give no sign of life, `gone` the first to end badly."""
    error = end.rank.uncaught
    if end.how == "exception" and error:
        lost_peer = error.type in _LOST_PEER and any(
            o.last_alive_ns < end.at_ns + _uncertainty_ns(job, end, o) for o in silent
        )
        if lost_peer or is_communication_error(error):
            return True
    # torch's watchdog aborts a rank that waits too long, and people kill a job that hangs.
    ended_for_hanging = end.how == "SIGABRT" or (end.was_killed and not job.coverage.is_live)
    if end.rank.number in failed or (ended_for_hanging and end.rank.number in overdue):
        return True
    return end.was_killed and any(other.at_ns + _uncertainty_ns(job, end, other) < end.last_alive_ns for other in gone)


def _is_same_fault(end: ProcessExit, first: ProcessExit, uncertainty_ns: int) -> bool:
    mine, theirs = end.rank.uncaught, first.rank.uncaught
    if end.how == first.how == "exception" and mine and theirs:
        return mine.type == theirs.type and mine.frames[:1] == theirs.frames[:1]
    return end.how == first.how != "status" and end.last_alive_ns <= first.at_ns + uncertainty_ns


def _may_have_led(job: Job, end: ProcessExit, first: ProcessExit) -> bool:
    """It seems to be later only by an estimate of two clocks. The same exception twice is no matter of order."""
    uncertainty_ns = _uncertainty_ns(job, end, first)
    if not uncertainty_ns or (end.was_asked_to_stop and not first.was_asked_to_stop):
        return False
    if end.how == "exception" and _is_same_fault(end, first, uncertainty_ns):
        return False
    return end.at_ns - first.at_ns <= uncertainty_ns or (
        _is_same_fault(end, first, uncertainty_ns) and end.last_alive_ns > first.at_ns - uncertainty_ns
    )


def _is_external(together: list[ProcessExit], ends: list[ProcessExit], job: Job) -> bool:
    """A scheduler, a launcher or Ctrl-C stopped the job as a whole."""
    first = together[0]
    if not first.was_killed:
        return False
    if first.was_asked_to_stop and (len(together) > 1 or (first.rank.uncaught and len(ends) == len(job.ranks))):
        return True
    killed = [
        end
        for end in ends
        if end.was_killed and abs(end.at_ns - first.at_ns) < _ONE_MOMENT_NS + _uncertainty_ns(job, end, first)
    ]
    if len(killed) < sum(end.how != "clean" for end in ends) or len(ends) < len(job.ranks):
        return False
    # With no status, a launcher's clean-up and a kill of everything look the same.
    return len(killed) > 1 and (2 * len(together) > len(killed) or all(end.how == "unknown" for end in killed))


def crashed_engines(job: Job) -> list[ProcessExit]:
    """Processes with no rank that died of themselves, the first first."""
    ends = (read_end(engine) for engine in job.engines if engine.has_ended and engine.coverage.has_heartbeat)
    crashes = (end for end in ends if end.how not in ("clean", "status") and not end.was_asked_to_stop)
    return sorted((end for end in crashes if not was_meant(job, end)), key=lambda end: end.last_alive_ns)


def was_meant(job: Job, end: ProcessExit) -> bool:
    """The job had been told to stop, or had begun to, while this process was still well."""

    def is_after(host: str, lapse_ns: int) -> bool:
        uncertainty_ns = job.clocks.uncertainty_ns(host, end.rank.process.host)
        # A crash may be why another node was told to stop.
        return (-uncertainty_ns if end.was_killed or left_at_once else uncertainty_ns) <= lapse_ns < _SHUTDOWN_NS

    # As a Ray actor that is killed does, sooner than its next heartbeat.
    left_at_once = end.how == "status" and not end.rank.process.leaving_ns
    own = job.interruptions.get(end.rank.process.host, job.snapshot.interrupted_ns)
    if own and 0 <= end.at_ns - own < _SHUTDOWN_NS:
        return True
    if (
        job.first_interruption
        and not own
        and is_after(job.first_interruption[1], end.at_ns - job.first_interruption[0])
    ):
        return True
    others = (member.process for member in job.stopping if member is not end.rank)
    well_ns = end.at_ns if left_at_once else end.last_alive_ns
    if end.was_asked_to_stop:  # a shutdown sends that signal sooner than the next heartbeat
        well_ns = min(end.at_ns, well_ns + _OUTLIVED_NS)
    elif end.is_unexplained:  # a shutdown may have ended it before its next heartbeat, and the status was lost
        well_ns = min(end.at_ns, well_ns + _BEAT_NS)
    return any(is_after(other.host, well_ns - other.stopping_ns - 1) for other in others)


def was_outlived(job: Job, end: ProcessExit) -> bool:
    """Some process went on after it, so it did not just fall with the rest."""
    return any(member.process.heartbeat_ns > end.last_alive_ns + _OUTLIVED_NS for member in job.members.values())


def classify_exits(job: Job, failed: set[int], overdue: set[int]) -> dict[int, ProcessExit]:
    """`failed` has the ranks whose last operation failed, `overdue` those that had waited too long."""
    ends = sorted((read_end(rank) for rank in job.ranks.values() if rank.has_ended), key=lambda end: end.at_ns)
    engines = crashed_engines(job)[:1]
    silent = _Earliest(job, ends, lambda end: end.last_alive_ns)
    gone = _Earliest(job, (end for end in ends if end.how != "clean"), lambda end: end.at_ns)
    for end in ends:
        if was_meant(job, end):
            end.role = "external"
        elif any(end.last_alive_ns > e.last_alive_ns + _BEAT_NS + _uncertainty_ns(job, end, e) for e in engines) or (
            end.how != "clean"
            and _follows_from_another(job, end, silent.beside(end), gone.beside(end), failed, overdue)
        ):
            end.role = "consequence"
    if candidates := [end for end in ends if end.role == "cause"]:
        first = candidates[0]
        if first.was_asked_to_stop:  # the launcher may have been quicker than a crash was to be seen
            crashes = (
                end
                for end in candidates
                if not end.was_asked_to_stop and end.last_alive_ns < first.at_ns + _uncertainty_ns(job, end, first)
            )
            first = next(crashes, first)
        together = [
            first,
            *(
                end
                for end in candidates
                if end is not first and _is_same_fault(end, first, _uncertainty_ns(job, end, first))
            ),
        ]
        external = _is_external(together, ends, job)
        rivals = [end for end in candidates if _may_have_led(job, end, first)]
        causes = {end.rank for end in (*together, *rivals)}
        is_contested = bool(rivals) or any(
            first.last_alive_ns + _uncertainty_ns(job, first, engine) > engine.last_alive_ns + _BEAT_NS
            for engine in engines
        )
        for end in ends:
            if external and end.at_ns >= first.at_ns - _ONE_MOMENT_NS and end.how != "clean":
                end.role = "external"
            elif end.role == "cause" and end.rank not in causes:
                end.role = "consequence"
            end.is_contested = is_contested and end.role == "cause"
    return {end.rank.number: end for end in ends}
