"""Takes snapshots of a live job, from a glance that touches nothing to everything that a bundle holds."""

import time
from collections.abc import Mapping
from functools import partial

from hangdoctor.collectors import agent_stacks, profile, pyspy
from hangdoctor.collectors.deadline import Unavailable, gather
from hangdoctor.collectors.host import read_host
from hangdoctor.collectors.roles import cast
from hangdoctor.coordinator import close_look, hardware_watch
from hangdoctor.coordinator.tracked import TrackedProcess
from hangdoctor.journal import counters
from hangdoctor.model.code import Hotspot, Stack
from hangdoctor.model.snapshot import Gap, Patience, Process, Role, Snapshot

Members = Mapping[TrackedProcess, Role]

WATCHED = ("rank", "engine")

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
        hardware_watch.this_host()  # from the first look on, since Xids are told only to those who listen

    def _snapshot(self, newest: int | None, everyone: bool = False) -> Snapshot:
        processes = []
        for tracked, role in self._members.items():
            # A spawned worker may be a rank that has yet to initialise.
            if everyone or role in WATCHED or (role == "helper" and tracked.identity.target):
                processes.append(cast(tracked.read(newest, self._answers.get(tracked)), role))
        processes.sort(key=lambda process: (process.role != "rank", process.rank or 0, process.pid))
        return Snapshot(processes, self._patience, interrupted_ns=self._interrupted_ns)

    def glance(self) -> Snapshot:
        """The end of each journal."""
        return self._snapshot(_GLANCE_OPERATIONS)

    def with_history(self, with_operations: bool) -> Snapshot:
        """A glance, with the last minutes of the counters of those that count work, and of one rank."""
        snapshot = self._snapshot(_GLANCE_OPERATIONS if with_operations else 1)
        files = {tracked.pid: tracked.file for tracked in self._members}
        counting = [
            process for process in snapshot.watched if process.progress and process.progress.pending is not None
        ]
        for process in (*snapshot.watched[:1], *counting):
            process.history = counters.read_history(files[process.pid], process.observed_ns)
        return snapshot

    def add_hotspots(self, snapshot: Snapshot) -> None:
        tracked = {member.pid: member for member in self._members}

        def sample(process: Process, seconds: int) -> list[Hotspot]:
            try:
                return profile.by_pyspy(process.pid, seconds)
            except Unavailable:
                return profile.by_asking(tracked[process.pid].ask_for_stacks, seconds)

        close_look.add_hotspots(snapshot, sample)

    def ask_agents(self, dump_after_s: float | None) -> None:
        ranks = [tracked for tracked, role in self._members.items() if role in WATCHED]
        answers = gather({tracked: partial(tracked.ask, dump_after_s) for tracked in ranks}, _ASK_S)
        self._answers = {tracked: answer for tracked, answer in answers.items() if isinstance(answer, bool)}

    def with_stacks(self) -> Snapshot:
        return close_look.add_sources(self.glance())

    def whole(self) -> Snapshot:
        snapshot = self._snapshot(None, everyone=True)
        close_look.add_children(snapshot)
        conditions, until = close_look.ConditionWatch(snapshot.processes), time.monotonic() + _CONDITIONS_S
        self._add_stacks(snapshot)
        self._add_tasks(snapshot)
        if not all(rank.ending for rank in snapshot.watched):
            time.sleep(max(0, until - time.monotonic()))
            conditions.finish(snapshot)
        elif any(rank.ending and rank.ending.status != 0 for rank in snapshot.watched):
            hardware_watch.this_host().add_to(snapshot)
        snapshot.gaps += [gap for tracked in self._members for gap in tracked.gaps()]
        snapshot.host, snapshot.name = read_host(), close_look.job_name(snapshot)
        return close_look.add_sources(snapshot)

    def _add_tasks(self, snapshot: Snapshot) -> None:
        answering = {tracked.pid: tracked.ask_for_tasks for tracked, answered in self._answers.items() if answered}
        looping = [p for p in snapshot.watched if any("/asyncio/" in f.file for s in p.stacks for f in s.frames)]
        found = gather({p.pid: answering[p.pid] for p in looping if p.pid in answering}, _ASK_S)
        for process in looping:
            process.tasks = tasks if isinstance(tasks := found.get(process.pid), list) else []

    def _add_stacks(self, snapshot: Snapshot) -> None:
        tracked = {member.pid: member for member in self._members}
        live = [p for p in snapshot.processes if not p.ending and p.role != "launcher" and p.pid in tracked]
        wanted = live[: len(snapshot.watched) + _MAX_CHILD_STACKS]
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
