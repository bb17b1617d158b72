"""The journal of a live process, for `attach`. The job's own coordinator may be watching it too."""

import contextlib
import time
from pathlib import Path

from hangdoctor.collectors.deadline import wait_until
from hangdoctor.collectors.journals.journal_folder import journal_paths
from hangdoctor.collectors.journals.process_journal import load_observed, read_journal
from hangdoctor.collectors.stacks import agent_stacks, pyspy
from hangdoctor.journal import control, layout
from hangdoctor.journal.file import JournalFile
from hangdoctor.journal.reader import read_identity
from hangdoctor.model.errors import InputError
from hangdoctor.model.snapshot import Process

_GIL_HELD_AFTER_S = 1.0
_SEEN_FROM_OUTSIDE = (
    *("pid", "parent_pid", "role", "forked", "command"),
    *("stopped_by", "busy_ns", "activities", "measured_ns", "threads", "pressure"),
)


class LiveJournal:
    def __init__(self, path: Path) -> None:
        """Asks the agent at once, so that it has had enough time to answer when the journal is read."""
        self.path, self._file = path, JournalFile(path, writable=True)  # kept open, since it goes when the job does
        self.identity = read_identity(self._file)
        can_answer = self.identity.answers and not self.identity.leaving_ns
        self._question, self._asked_s = (
            control.ask(self._file, layout.WANT_TASKS) if can_answer else 0,
            time.monotonic(),
        )

    def read(self, outside: Process) -> Process:
        """Adds what was seen of the process from outside, which has the pids of our namespace."""
        file, left_s = self._file, self._asked_s + _GIL_HELD_AFTER_S - time.monotonic()
        answered = bool(self._question) and wait_until(lambda: file.header().answered >= self._question, left_s)
        process = read_journal(file, self.identity, load_observed(file), time.time_ns(), has_answered=answered)
        process.ending, process.stacks = process.ending or outside.ending, outside.stacks
        if answered and not process.stacks and not process.ending:
            process.stacks = agent_stacks.read_answer(file, self.identity.main_thread)
        process.tasks = agent_stacks.read_tasks(file) if answered else []
        for name in _SEEN_FROM_OUTSIDE:
            setattr(process, name, getattr(outside, name))
        process.environment, process.gpus = outside.environment, process.gpus or outside.gpus
        can_answer = bool(self._question) and not (process.stopped_by or process.ending or process.leaving_ns)
        process.gil_held = can_answer and not answered and not pyspy.shares_gil(outside.pid, outside.stacks)
        return process


def ended_ranks(live: list[LiveJournal]) -> list[Process]:
    """The job's other ranks, whose journals are in the same folder and record their exit."""
    found: dict[int, Process] = {}
    taken, first = {journal.identity.rank for journal in live}, live[0].identity
    for path in journal_paths(live[0].path.parent):
        with contextlib.suppress(InputError, OSError), contextlib.closing(JournalFile(path)) as file:
            identity = read_identity(file)
            if identity.initialised and identity.world == first.world and identity.rank not in taken:
                process = read_journal(file, identity, load_observed(file), time.time_ns())
                if process.ending and process.rank is not None:
                    process.role, found[process.rank] = "rank", process
    return list(found.values())
