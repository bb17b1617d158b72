"""A fault that has been diagnosed, and how to tell that it is over."""

from typing import NamedTuple

from hangdoctor.model.diagnosis import Diagnosis, Finding
from hangdoctor.model.snapshot import Ending, Process, Snapshot


def holds_up_job(finding: Finding) -> bool:
    """False for a slow job, and for a mismatch that only gave a wrong result."""
    return bool(finding.standings) or finding.kind == "stall"


def _last_success_ns(process: Process) -> int:
    """The start of the last call that did not fail, or the end of the last that finished."""
    calls = (call for call in process.calls if call.state != "failed")
    return max((max(call.entered_ns, call.finished_ns) for call in calls), default=0)


def _has_failed(process: Process, since_ns: int) -> bool:
    ended_badly = process.ending is not None and process.ending.status != 0
    return ended_badly or any(error.fate == "uncaught" and error.at_ns > since_ns for error in process.exceptions)


class Incident(NamedTuple):
    snapshot: Snapshot
    diagnosis: Diagnosis

    @property
    def seen_ns(self) -> int:
        return max(process.observed_ns for process in self.snapshot.processes)

    @property
    def began_ns(self) -> int:
        return self.seen_ns - int(max(finding.waited_s for finding in self.diagnosis.findings) * 1e9)

    def is_overcome(self, later: Snapshot) -> bool:
        """Silence is no recovery: the ranks that were held up must have moved, and none may have died."""
        waiting = {number for finding in self.diagnosis.findings for number in finding.waiting}
        seen_ns = self.seen_ns
        if any(process.stopped_by or _has_failed(process, seen_ns) for process in later.watched):
            return False
        if self.diagnosis.findings[0].kind != "stall":
            return all(_last_success_ns(process) > seen_ns for process in later.ranks if process.rank in waiting)
        reports = [process.progress for process in later.watched if process.progress and not process.ending]
        if any(progress.pending for progress in reports):
            return any(progress.advanced_ns > seen_ns for progress in reports)
        left_phase = any(p.phases for p in self.snapshot.watched) and not any(p.phases for p in later.watched)
        moved = any(_last_success_ns(process) > seen_ns for process in later.watched)
        return left_phase or moved or any(progress.reported_ns > seen_ns for progress in reports)


class Joined(NamedTuple):
    """A fault that this node found in the evidence of all."""

    incident: Incident
    part: Snapshot


class Told(NamedTuple):
    """One that another node found."""

    diagnosis: Diagnosis
    host: str
    report: str
    bundle: str | None
    part: Snapshot | None


class Recovery(NamedTuple):
    lasted_s: float

    @property
    def text(self) -> str:
        return f"the job has recovered, after about {self.lasted_s:.0f} s"


class Aftermath(NamedTuple):
    """The job has ended with an incident open."""

    endings: dict[int, Ending]


class Remark(NamedTuple):
    """Worth a line, and no bundle."""

    text: str


Event = Incident | Recovery | Remark
