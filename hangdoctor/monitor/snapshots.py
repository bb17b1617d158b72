"""Builds snapshots of a job that has agents: its journals first, then the sources of evidence."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.detectors import slowdown, straggler
from hangdoctor.collectors.collector import shared_collector
from hangdoctor.collectors.deadline import gather
from hangdoctor.collectors.discovery.children import unlisted_children
from hangdoctor.collectors.discovery.job_name import job_name
from hangdoctor.collectors.discovery.journal_roles import with_role
from hangdoctor.collectors.discovery.launches import number_launches
from hangdoctor.collectors.source import Agent, Stage, Target
from hangdoctor.collectors.stacks import agent_stacks
from hangdoctor.journal.transfers import read_transfers
from hangdoctor.model.snapshot import Process, Role, Snapshot, Thresholds
from hangdoctor.monitor.targets.job.call_logs import KeptCalls, with_kept_calls
from hangdoctor.monitor.tracked_process import TrackedProcess
from hangdoctor.readers.snapshot_masking import mask_snapshot

Members = Mapping[TrackedProcess, Role]

WATCHED = ("rank", "engine")
TAIL_OPERATIONS = 64

_ASK_S = 3.0
_MAX_PAUSE_S = 1.5


class SnapshotBuilder:
    """For one sample of a job. After `ask_agents`, its snapshots also hold the agents' answers."""

    def __init__(
        self, members: Members, thresholds: Thresholds, interrupted_ns: int, kept: Sequence[KeptCalls] = ()
    ) -> None:
        self._members, self._thresholds, self._interrupted_ns, self._kept = members, thresholds, interrupted_ns, kept
        self._answers: dict[TrackedProcess, bool | None] = {}
        self._collector = shared_collector()

    def _snapshot(self, newest: int | None, everyone: bool = False) -> Snapshot:
        snapshot = self._unmasked(lambda tracked: tracked.read(newest, self._answers.get(tracked)), everyone)
        return with_kept_calls(mask_snapshot(snapshot), self._kept)

    def _unmasked(self, read: Callable[[TrackedProcess], Process], everyone: bool = False) -> Snapshot:
        processes = []
        for tracked, role in self._members.items():
            # A spawned worker may be a rank that has not initialised yet, and another job's scheduler may be a peer.
            may_matter = role == "helper" and (tracked.identity.target or tracked.identity.title)
            if everyone or role in WATCHED or may_matter:
                processes.append(process := with_role(read(tracked), role))
                process.is_reaped = role == "helper" and tracked.has_ended and tracked.exit.stat() is None
        number_launches(processes, {tracked.pid: tracked.identity for tracked in self._members})
        processes.sort(key=lambda process: (process.role != "rank", process.rank or 0, process.pid))
        return Snapshot(processes, self._thresholds, interrupted_ns=self._interrupted_ns)

    def journal_tails(self, operations: int = TAIL_OPERATIONS) -> Snapshot:
        """The latest operations of each process. This asks nothing of the job."""
        return self._snapshot(operations)

    def with_progress_history(self, with_operations: bool) -> Snapshot:
        """The journal tails, and the recent counters of one rank and of each process that reports pending work."""
        return self._add_progress_history(self._snapshot(TAIL_OPERATIONS if with_operations else 1))

    def shows_signs_of_slowness(self, tails: Snapshot | None) -> bool:
        """False if a diagnosis of `with_progress_history` would find no slowdown, straggler or stuck KV transfer.

        `tails` has the latest operations. Without it, only the counters are judged.
        """
        transfers = (read_transfers(tracked.file) for tracked, role in self._members.items() if role in WATCHED)
        if any(each and each.peers for each in transfers):
            return True
        processes = tails.processes if tails else self._unmasked(TrackedProcess.as_polled).processes  # no text is shown
        job = Job(self._add_progress_history(Snapshot(processes, self._thresholds)))
        return any(slowdown.detect(job)) or any(straggler.detect(job))

    def _add_progress_history(self, snapshot: Snapshot) -> Snapshot:
        histories = {tracked.pid: tracked.counter_history for tracked in self._members}
        counting = [
            process for process in snapshot.watched if process.progress and process.progress.pending is not None
        ]
        for process in {each.pid: each for each in (*snapshot.watched[:1], *counting)}.values():
            process.history = histories[process.pid].read(process.observed_ns)
        return snapshot

    def add_profile(self, snapshot: Snapshot) -> None:
        self._collector.collect(self._target(snapshot), Stage.PROFILE)

    def ask_agents(self, dump_after_s: float | None) -> None:
        ranks = [tracked for tracked, role in self._members.items() if role in WATCHED]
        answers = gather({tracked: partial(tracked.ask, dump_after_s) for tracked in ranks}, _ASK_S)
        self._answers = {tracked: answer for tracked, answer in answers.items() if isinstance(answer, bool)}

    def with_stacks(self) -> Snapshot:
        snapshot = self.journal_tails()
        self._collector.collect(Target(snapshot), Stage.SAMPLE)
        return snapshot

    def full(self) -> Snapshot:
        snapshot = self._snapshot(None, everyone=True)
        snapshot.processes += unlisted_children(snapshot)
        snapshot.name, target = job_name(snapshot), self._target(snapshot)
        self._collector.prepare(target)
        self._collector.collect(target, Stage.ACTIVITY)
        self._collector.collect(target, Stage.FULL)
        snapshot.gaps += [gap for tracked in self._members for gap in tracked.gaps()]
        return mask_snapshot(snapshot)

    def _target(self, snapshot: Snapshot) -> Target:
        agents = {tracked.pid: _agent(tracked, bool(self._answers.get(tracked))) for tracked in self._members}
        return Target(snapshot, agents=agents)


def _agent(tracked: TrackedProcess, has_answered: bool) -> Agent:
    by_signal = partial(agent_stacks.read_by_signal, tracked.file, tracked.identity.main_thread)
    return Agent(
        tracked.ask_for_stacks, by_signal, tracked.add_stack_history, tracked.ask_for_tasks if has_answered else None
    )


def add_native_stacks(snapshot: Snapshot, suspect: Process) -> None:
    """This pauses the process, and the user did not ask for that, so the pause is kept short."""
    shared_collector().collect(Target(snapshot, suspects=[suspect], max_pause_s=_MAX_PAUSE_S), Stage.PAUSE)
