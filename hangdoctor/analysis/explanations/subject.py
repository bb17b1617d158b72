"""What an explanation is about, and what it says."""

from typing import NamedTuple

from hangdoctor.analysis.job import Job, Rank
from hangdoctor.model.code import Frames, Stack
from hangdoctor.model.snapshot import Process


class Explanation(NamedTuple):
    evidence: str
    advice: str = ""


class Subject(NamedTuple):
    job: Job
    rank: Rank
    process: Process
    stack: Stack | None
    """Of the thread that should have issued the operation."""
    name: str

    @property
    def frames(self) -> Frames:
        return self.stack.frames if self.stack else ()
