"""Takes snapshots of a live job, from a glance that touches nothing to everything that a bundle holds."""

import time
from collections.abc import Mapping
from functools import partial

from hangdoctor.collectors import agent_stacks, pyspy
from hangdoctor.collectors.deadline import Unavailable, gather
from hangdoctor.collectors.host import read_host
from hangdoctor.coordinator import close_look
from hangdoctor.coordinator.tracked import TrackedProcess
from hangdoctor.model.code import Stack
from hangdoctor.model.snapshot import Gap, Patience, Process, Role, Snapshot

Members = Mapping[TrackedProcess, Role]

_GLANCE_OPERATIONS = 64
_ASK_S = 3.0
_STACKS_S = 1.0
_CONDITIONS_S = 0.25
_MAX_CHILD_STACKS = 16


class Evidence:
    """One look at a job. Each method goes further than the one before, and builds on it."""

    def __init__(self, members: Members, patience: Patience, interrupted_ns: int) -> None:
        self._members, self._patience, self._interrupted_ns = members, patience, interrupted_ns
        self._answers: dict[TrackedProcess, bool | None] = {}

    def _snapshot(self, newest: int | None, everyone: bool = False) -> Snapshot:
        processes = []
        for tracked, role in self._members.items():
            # A spawned worker may be a rank that has yet to initialise.
            if everyone or role == "rank" or (role == "helper" and tracked.identity.target):
                processes.append(tracked.read(newest, self._answers.get(tracked)))
                processes[-1].role = role
        processes.sort(key=lambda process: (process.role != "rank", process.rank or 0, process.pid))
        return Snapshot(processes, self._patience, interrupted_ns=self._interrupted_ns)

    def glance(self) -> Snapshot:
        """The end of each journal."""
        return self._snapshot(_GLANCE_OPERATIONS)

    def ask_agents(self, dump_after_s: float | None) -> None:
        ranks = [tracked for tracked, role in self._members.items() if role == "rank"]
        answers = gather({tracked: partial(tracked.ask, dump_after_s) for tracked in ranks}, _ASK_S)
        self._answers = {tracked: answer for tracked, answer in answers.items() if isinstance(answer, bool)}

    def with_stacks(self) -> Snapshot:
        return close_look.add_sources(self.glance())

    def whole(self) -> Snapshot:
        snapshot = self._snapshot(None, everyone=True)
        close_look.add_children(snapshot)
        conditions, until = close_look.ConditionWatch(snapshot.processes), time.monotonic() + _CONDITIONS_S
        self._add_stacks(snapshot)
        if not all(rank.ending for rank in snapshot.ranks):
            time.sleep(max(0, until - time.monotonic()))
            conditions.finish(snapshot)
        snapshot.gaps += [gap for tracked in self._members for gap in tracked.gaps()]
        snapshot.host, snapshot.name = read_host(), close_look.job_name(snapshot)
        return close_look.add_sources(snapshot)

    def _add_stacks(self, snapshot: Snapshot) -> None:
        tracked = {member.pid: member for member in self._members}
        live = [p for p in snapshot.processes if not p.ending and p.role != "launcher" and p.pid in tracked]
        wanted = live[: len(snapshot.ranks) + _MAX_CHILD_STACKS]
        tasks = {p.pid: partial(_best_stacks, tracked[p.pid], p, snapshot.gaps) for p in wanted}
        found = gather(tasks, 3 * _STACKS_S)
        for process in wanted:
            stacks = found[process.pid]
            if not isinstance(stacks, Unavailable):
                process.stacks = stacks
            elif not process.stacks:
                snapshot.gaps.append(Gap("Python stacks", str(stacks), process.pid))


def _best_stacks(tracked: TrackedProcess, process: Process, gaps: list[Gap]) -> list[Stack]:
    try:
        if stacks := agent_stacks.without_responder(pyspy.read_stacks(process.pid, _STACKS_S)):
            return tracked.trace(stacks)
        raise Unavailable("no thread is running Python")
    except Unavailable as error:
        if not process.stacks and not process.gil_held:
            raise
        gaps.append(Gap("py-spy's stacks", f"{error}; faulthandler's are shown", process.pid))
    return process.stacks or agent_stacks.read_by_signal(tracked.file, tracked.identity.main_thread, _STACKS_S / 2)
