"""What each rank is blocked on, and which ranks that needs."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from hangdoctor.analysis import activity
from hangdoctor.analysis.job import Job, Rank, SharedGroup
from hangdoctor.model.operations import UNNAMED, Operation, SetupCall, needs_everyone

_COUNTERPART = {"send": "recv", "recv": "send", "monitored_barrier": "monitored_barrier"}
_OPEN = ("blocked", "issued")
_FEW = 256  # in a larger group, a set for each member would take quadratic room


def _receives(rank: Rank, operation: Operation) -> bool:
    return operation.parks or (operation.name in ("broadcast", "scatter", "recv") and operation.peer != rank.number)


def _only_listens(rank: Rank, lane: int, operations: list[Operation]) -> bool:
    """This thread does nothing but receive, and another does the rank's work."""
    active = {rank.lane(op.thread) for op in operations if not _receives(rank, op)}
    return bool(active) and lane not in active


def _is_first_from_cpp(rank: Rank, op: Operation) -> bool:
    """As DDP's constructor issues it. Only the counter shows it until the communicator has been created."""
    if op.name != UNNAMED or op.seq != 1 or op.replay_ns or not rank.groups[op.group].first_view.on_device:
        return False
    resting = (stack.frames[0] for stack in rank.process.stacks if stack.frames and not stack.is_moving)
    return op.state == "unknown" and any(frame.file.endswith("/torch/distributed/utils.py") for frame in resting)


@dataclass(frozen=True)
class Needs:
    missing: frozenset[int] = frozenset()
    """Ranks known not to have done their part."""
    unknown: frozenset[int] = frozenset()
    """Ranks of which the evidence cannot say."""
    inside: frozenset[int] = frozenset()
    """Ranks that entered it and have not finished."""


@dataclass(eq=False)
class Wait:
    rank: Rank
    call: Operation | SetupCall
    group: SharedGroup | None
    needs: Needs
    since_ns: int
    failed: bool = False
    background: bool = False
    """The rank does its work on another thread."""

    @property
    def operation(self) -> Operation | None:
        return self.call if isinstance(self.call, Operation) else None

    @property
    def from_any_source(self) -> bool:
        return self.call.name == "recv" and self.operation is not None and self.operation.peer is None

    @property
    def is_in_replay(self) -> bool:
        return self.operation is not None and bool(self.operation.replay_ns)

    @property
    def may_create_communicator(self) -> bool:
        """NCCL does that inside a group's first operation."""
        op, view = self.operation, self.group.first_view if self.group else None
        if op is None or view is None or view.foreign or not view.on_device or view.numbering == "stacks":
            return False
        return (op.state == "blocked" and op.seq == 1 and not op.waited_ns) or _is_first_from_cpp(self.rank, op)

    @property
    def is_parked(self) -> bool:
        """The way in which a worker waits for its next command."""
        return self.operation is not None and _receives(self.rank, self.operation)

    @property
    def meeting(self) -> Hashable:
        """Equal for ranks that wait in the same thing, for the same ranks."""
        operation = self.operation
        if operation is None or operation.counted_apart:
            return self.call.name, self.group, self.needs
        return self.group, operation.seq, self.needs.missing


class WaitFinder:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._needs_at = cache(self._collective_needs)
        self._everyone_in = cache(self._members_of)
        self._setups: dict[Hashable, Needs] = {}
        self._counts = {
            (number, rank.groups[link.group], link.name, link.peer, link.tag): link.count
            for number, rank in job.ranks.items()
            for link in rank.process.links
            if link.group in rank.groups
        }
        self._first_queued = {number: self._first_on_device(rank) for number, rank in job.ranks.items()}

    @staticmethod
    def _first_on_device(rank: Rank) -> dict[int, Operation]:
        """By lane: a thread of the application's own has a stream of its own."""
        first: dict[int, Operation] = {}
        for op in rank.process.operations:
            if op.state == "issued" and op.awaited and op.group in rank.groups and not op.queued:
                first.setdefault(rank.lane(op.thread), op)
        return {lane: op for lane, op in first.items() if rank.groups[op.group].first_view.on_device}

    @staticmethod
    def _members_of(group: SharedGroup) -> frozenset[int]:
        return frozenset(group.members)

    def _is_known(self, number: int) -> bool:
        return number in self._job.ranks and not self._job.ranks[number].process.history_unread

    def _is_queued(self, number: int, group: SharedGroup, operation: Operation) -> bool:
        """A device runs its queue in order, so an operation behind another has not started."""
        ahead = self._first_queued[number].get(self._job.ranks[number].lane(operation.thread))
        if self._job.ranks[number].is_ahead_of_device(operation):
            return True
        if ahead is None or not group.first_view.on_device or operation.state != "issued" or operation.started_ns:
            return False
        return ahead.entered_ns < operation.entered_ns and not (ahead.batch and ahead.batch == operation.batch)

    def _was_cut(self, number: int, line: Iterable[Operation], seq: int) -> bool:
        """That position of a group or link was left out of its history for being far down its device's queue."""
        left_out = self._job.ranks[number].process.left_out
        if not left_out or not left_out.queue_ns:
            return False
        states = {op.seq: op.state for op in line if op.seq}
        return seq not in states and any(at < seq and state == "issued" for at, state in states.items())

    def _collective_needs(self, group: SharedGroup, seq: int) -> Needs:
        missing: set[int] = set()
        inside: set[int] = set()
        unknown = set()
        for member in group.members:
            view, theirs = group.comparable.get(member), group.collectives.get(member, {}).get(seq)
            if not self._is_known(member) or (view is None and member in group.views):
                unknown.add(member)
            elif view is None or view.issued < seq:
                missing.add(member)
            elif not group.has_finished(member, seq):
                earlier = group.collectives[member].values()
                queued = self._is_queued(member, group, theirs) if theirs else self._was_cut(member, earlier, seq)
                (missing if queued else inside).add(member)
        return Needs(frozenset(missing), frozenset(unknown), frozenset(inside))

    def _has_answered(self, waiter: Rank, operation: Operation, group: SharedGroup, peer: Rank) -> bool | None:
        """Whether the peer has issued the other half of a send, receive or monitored barrier."""
        name = _COUNTERPART[operation.name]
        towards = None if name == "monitored_barrier" else waiter.number
        receiver = waiter if operation.name == "recv" else peer
        any_source = towards is not None and (receiver.number, group, "recv", None, operation.tag) in self._counts
        count = self._counts.get((peer.number, group, name, towards, operation.tag))
        halves = [
            op
            for op in peer.process.operations
            if op.name == name and peer.groups.get(op.group) is group and op.peer in (towards, None)
        ]
        counted = all(op.from_python for op in halves) and (count is not None or peer.process.links_complete)
        if operation.seq and counted and not any_source:
            queued = any(op.seq == operation.seq and self._is_queued(peer.number, group, op) for op in halves)
            queued = queued or self._was_cut(
                peer.number, (op for op in halves if op.tag == operation.tag), operation.seq
            )
            return (count or 0) >= operation.seq and not queued
        if any(
            op.state in _OPEN and op.tag == operation.tag and not self._is_queued(peer.number, group, op)
            for op in halves
        ):
            return True
        return None if group.first_view.on_device and any(op.state == "unknown" for op in halves) else False

    def _link_needs(self, waiter: Rank, operation: Operation, group: SharedGroup) -> Needs:
        peers = [operation.peer] if operation.peer is not None else group.members
        answers = {
            peer: self._has_answered(waiter, operation, group, self._job.ranks[peer]) if self._is_known(peer) else None
            for peer in peers
            if peer != waiter.number
        }
        if operation.name == "recv" and any(answers.values()):
            answers = {peer: True for peer, answer in answers.items() if answer}
        missing, unknown, inside = (
            frozenset(peer for peer, answer in answers.items() if answer is wanted) for wanted in (False, None, True)
        )
        return Needs(missing, unknown, inside)

    def needs(self, rank: Rank, operation: Operation) -> Needs:
        group = rank.groups[operation.group]
        if not group.members:
            return Needs(unknown=frozenset([-1]))
        if operation.counted_apart:
            return self._link_needs(rank, operation, group)
        if operation.seq is None or rank.number not in group.comparable:
            everyone = self._everyone_in(group)
            return Needs(unknown=everyone - {rank.number} if len(everyone) <= _FEW else everyone)
        needs = self._needs_at(group, operation.seq)
        root = frozenset([operation.peer] if operation.peer is not None else [])
        # Until the root sends, nobody else is holding a receiver up.
        if operation.name in ("broadcast", "scatter") and (root & needs.missing or root & needs.unknown):
            return Needs(root & needs.missing, root & needs.unknown)
        return needs

    def _setup_needs(self, call: SetupCall) -> Needs:
        members = range(call.world_size or 0) if call.name == "init_process_group" else call.members or ()
        if (key := (call.name, call.generation, call.counter, id(call.members), call.world_size)) in self._setups:
            return self._setups[key]
        missing, inside = set(), set()
        unknown = {member for member in members if not self._is_known(member)} if members else {-1}
        for member in filter(self._is_known, members):
            theirs = matching_call(self._job.ranks[member], call)
            if theirs is None and _may_have_been_left_out(self._job.ranks[member], call):
                unknown.add(member)
            elif theirs is None:
                missing.add(member)
            elif theirs.state != "finished":
                inside.add(member)
        return self._setups.setdefault(key, Needs(frozenset(missing), frozenset(unknown), frozenset(inside)))

    def _failed_at_the_end(self, rank: Rank, operations: list[Operation]) -> Operation | None:
        """The first of the operations that the rank's history ends with, and that all failed."""
        first = None
        for op in reversed(operations):
            # gloo's recorder retires a failed operation like any other.
            impossible = op.state == "finished" and not op.from_python and needs_everyone(op)
            impossible = impossible and any(n in rank.groups[op.group].views for n in self.needs(rank, op).missing)
            if not impossible and not (op.state == "failed" and (op.seq or op.counted_apart)):
                break
            first = op
        return first

    def _unseen_waits(self, rank: Rank, operations: list[Operation]) -> Iterator[Operation]:
        """Where a stream or C++ waits: the oldest unfinished operation, and the oldest that lacks a rank."""
        in_torch, unfinished = None, None
        for op in [op for op in operations if op.state in ("issued", "unknown")]:
            group = rank.groups[op.group]
            is_awaited = op.awaited or self._job.nears_timeout(rank, op)
            if not is_awaited or group.views[rank.number].closed_ns:
                continue
            if not group.first_view.on_device:
                in_torch = activity.is_in_torch(self._job, rank) if in_torch is None else in_torch
                if not in_torch:
                    continue
            # On a device the rest is only queued behind it, but a replay may stand at any of its operations.
            if unfinished and rank.groups[unfinished.group].first_view.on_device and not op.started_ns:
                continue
            everyone_came = not op.counted_apart and (op.seq or 0) <= group.reached_by_all and not op.started_ns
            if not everyone_came and self.needs(rank, op).missing:
                yield from [op] if unfinished is None or unfinished.replay_ns else [unfinished, op]
                return
            unfinished = unfinished or (op if op.state == "issued" or _is_first_from_cpp(rank, op) else None)
        yield from filter(None, [unfinished])

    def waits_of(self, rank: Rank) -> list[Wait]:
        operations = [op for op in rank.process.operations if op.group in rank.groups]
        reached = [op for op in operations if op.state == "finished" or not rank.is_ahead_of_device(op)]
        blocked = [op for op in reached if op.state == "blocked"]
        failed = self._failed_at_the_end(rank, operations)
        waits = []
        lanes = (
            {rank.lane(thread) for thread in {op.thread for op in reached}}
            if self._first_queued.get(rank.number) and rank.uses_side_threads
            else ()
        )
        queues = [[op for op in reached if rank.lane(op.thread) == lane] for lane in sorted(lanes)] or [reached]
        unseen = (op for queue in queues for op in self._unseen_waits(rank, queue))
        for op in [*blocked, *unseen, *([failed] if failed else [])]:
            since_ns, lane = max(op.entered_ns, op.waited_ns), rank.lane(op.thread)
            later = [other for other in operations if other.entered_ns > since_ns]
            background = lane != 0 and (
                any(rank.lane(other.thread) != lane for other in later)
                or _only_listens(rank, lane, operations)
                # With no agent, what the main thread sends is not on record.
                or (
                    not op.from_python and _receives(rank, op) and activity.main_thread_waits_for_input(self._job, rank)
                )
            )
            if op.state != "blocked":
                since_ns = max([since_ns, *(other.entered_ns for other in later if rank.lane(other.thread) == lane)])
            if rank.groups[op.group].first_view.on_device:  # its host may have enqueued it long before it began
                earlier = [other.finished_ns for other in operations if other.entered_ns < op.entered_ns]
                since_ns = max([since_ns, op.started_ns, *earlier])
            waits.append(
                Wait(rank, op, rank.groups[op.group], self.needs(rank, op), since_ns, op is failed, background)
            )
        for call in rank.process.setup_calls[-1:]:
            is_last = not operations or operations[-1].entered_ns < call.entered_ns
            is_stuck = call.state == "blocked" or (call.state == "failed" and is_last)
            if is_stuck and call.name != "destroy_process_group":
                waits.append(Wait(rank, call, None, self._setup_needs(call), call.entered_ns, call.state == "failed"))
        return waits


def _may_have_been_left_out(rank: Rank, call: SetupCall) -> bool:
    left_out, kept = rank.process.left_out, rank.process.setup_calls
    if not left_out or not left_out.setup_calls:
        return False
    counted = [(own.generation, own.counter) for own in kept if own.counter is not None]
    return call.counter is None or not counted or (call.generation, call.counter) < min(counted)


def matching_call(rank: Rank, call: SetupCall) -> SetupCall | None:
    """The rank's own call for the same rendezvous, whatever arguments it gave."""
    for theirs in reversed(rank.process.setup_calls):
        if (theirs.name, theirs.generation, theirs.counter) != (call.name, call.generation, call.counter):
            continue
        by_members = call.name == "new_group" and call.counter is None
        if not by_members or theirs.members == call.members:
            return theirs
    return None
