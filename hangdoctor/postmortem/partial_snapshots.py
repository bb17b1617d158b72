"""What one bundle, or one launch in a folder of journals, shows about the job and the moment that it comes from."""

import ipaddress
from collections.abc import Hashable
from functools import cached_property

from hangdoctor.model.operations import Group, needs_everyone
from hangdoctor.model.snapshot import Input, Process, Snapshot

SAME_AGE_S = 120.0
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")
_RECENT = 256


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _group_key(view: Group) -> Hashable:
    return view.key, view.numbering


def _is_counted(view: Group) -> bool:
    return view.exact and bool(view.members) and view.numbering != "stacks" and not view.is_queue


def _seen_ns(rank: Process) -> int:
    return min(rank.ending.at_ns, rank.observed_ns) if rank.ending else rank.observed_ns


class PartialSnapshot:
    """Hosts' clocks may be hours apart, so it knows only durations and counts."""

    def __init__(self, snapshot: Snapshot, inputs: list[Input], start: str = "") -> None:
        """`start` says which it is, where one folder holds several launches."""
        self.snapshot, self.inputs, self.start = snapshot, inputs, start
        self.ranks = snapshot.ranks
        self.rank_numbers = {rank.rank for rank in self.ranks} | snapshot.represented
        self.world_size = max((rank.world_size or 0 for rank in self.ranks), default=0)
        self.has_ended = bool(snapshot.watched) and all(process.ending for process in self.ranks or snapshot.watched)
        self.connections = {digest for rank in self.ranks for digest in rank.connections}
        launch = snapshot.launch
        self.job, self.attempt = (launch.job, launch.attempt) if launch else ("", "")
        self.incident = launch.incident if launch else 0

    @property
    def is_whole(self) -> bool:
        """It needs no other node's evidence, or cannot be matched with any."""
        return not self.job and (len(self.rank_numbers) >= self.world_size or None in self.rank_numbers)

    def variable(self, name: str) -> str:
        return next((rank.environment[name] for rank in self.ranks if name in rank.environment), "")

    @cached_property
    def job_variables(self) -> dict[str, str]:
        """The node that hosts the rendezvous may know it as loopback."""
        values = {name: self.variable(name) for name in _JOB_VARIABLES}
        return {name: value for name, value in values.items() if value and not _is_loopback(value)}

    @cached_property
    def counted_by(self) -> str:
        """How its positions were counted. Empty before there is any group."""
        views = [view for rank in self.ranks for view in rank.groups]
        if not views:
            return ""
        if any(rank.heartbeat_ns for rank in self.ranks):
            return "the agent"
        return "stacks alone" if any(view.numbering == "stacks" for view in views) else "the Flight Recorder"

    @cached_property
    def age_s(self) -> float:
        """The age of its oldest rank when the evidence was collected, or when that rank ended."""
        timed = [process for process in self.ranks or self.snapshot.watched if process.started_ns]
        return max((_seen_ns(process) - process.started_ns for process in timed), default=0) / 1e9

    @cached_property
    def _quiet_from_s(self) -> float:
        entered = (op.entered_ns - rank.started_ns for rank in self.ranks for op in rank.operations[-1:])
        return max(entered, default=0) / 1e9

    def is_as_old_as(self, other: "PartialSnapshot") -> bool:
        """A node that died is younger than its peers by as long as they went on waiting for it."""
        younger, older = sorted((self, other), key=lambda part: part.age_s)
        since_s = min(older._quiet_from_s, older.age_s) if younger.has_ended else older.age_s
        return younger.age_s >= since_s - SAME_AGE_S

    @cached_property
    def entered(self) -> dict[Hashable, int]:
        """By group: the last position that all its members here have entered."""
        entered: dict[Hashable, int] = {}
        for view in (view for rank in self.ranks for view in rank.groups if _is_counted(view)):
            if not view.closed_ns:
                key = _group_key(view)
                entered[key] = min(view.issued, entered.get(key, view.issued))
        return entered

    @cached_property
    def finished(self) -> dict[Hashable, int]:
        """By group: the last position that every member, on any node, must have entered."""
        finished: dict[Hashable, int] = {}
        for rank in self.ranks:
            keys = {view.id: _group_key(view) for view in rank.groups if _is_counted(view)}
            # gloo's recorder retires a failed operation like any other.
            may_have_failed = bool(rank.ending or rank.exceptions)
            for op in reversed(rank.operations[-_RECENT:]):
                is_sure = op.state == "finished" and (op.source == "python" or not may_have_failed)
                if op.seq and is_sure and op.group in keys and needs_everyone(op):
                    key = keys.pop(op.group)
                    finished[key] = max(op.seq, finished.get(key, 0))
        return finished
