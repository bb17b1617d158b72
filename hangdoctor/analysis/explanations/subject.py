"""What an explanation is about, and what it says."""

from typing import NamedTuple

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.model.code import Frames, Stack
from hangdoctor.model.conditions import Blocker, Holder, Thread
from hangdoctor.model.layers import user_frame
from hangdoctor.model.snapshot import Process


class Explanation(NamedTuple):
    evidence: str
    advice: str = ""


class Subject(NamedTuple):
    job: Job
    rank: Rank
    process: Process
    """The rank's own, or that of a child that it waits for."""
    stack: Stack | None
    """Of the thread that should have issued the operation."""
    name: str

    @property
    def frames(self) -> Frames:
        return self.stack.frames if self.stack else ()

    @property
    def thread(self) -> Thread | None:
        return self.process.thread_of(self.stack)

    @property
    def blocker(self) -> Blocker | None:
        return self.thread.blocker if self.thread else None

    @property
    def place(self) -> str:
        return words.place(user_frame(self.frames))

    @property
    def waits_for_loader(self) -> bool:
        """For a DataLoader's workers. Inside the fetcher, it makes the batch itself."""
        return self.is_in("/torch/utils/data/dataloader.py") and not self.is_in("/_utils/fetch.py")

    def is_in(self, *files: str) -> bool:
        return any(file in frame.file for frame in self.frames for file in files)

    def name_holders(self, holders: tuple[Holder, ...]) -> str:
        local = (rank for rank in self.job.ranks.values() if self.job.is_local(self.process, rank.process))
        ranks = {rank.process.pid: rank.name for rank in local}
        ranks[self.process.pid] = "the process itself"
        return " and ".join(ranks.get(pid := holder.pid, f"pid {pid} (`{holder.command}`)") for holder in holders[:3])
