"""A snapshot arranged for the rules: ranks by number, and each group with every member's view of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from msgspec import structs

from hangdoctor.analysis import device_state
from hangdoctor.analysis.clocks import Clocks
from hangdoctor.model.code import Frame, Frames, RaisedError, Stack
from hangdoctor.model.diagnosis import Location
from hangdoctor.model.hardware import Gpu
from hangdoctor.model.layers import is_own_code
from hangdoctor.model.operations import COUNTED_APART, Group, Operation, SetupCall, needs_everyone
from hangdoctor.model.snapshot import Process, Snapshot, is_side_thread

Site = tuple[tuple[str, int, str], ...]
"""A call site in a form that is equal on every rank that called from there."""
_SITE_DEPTH = 6  # as deep as the taps record
_PARTS_APART_NS = 60 * 10**9  # nodes are not looked at in one instant
_WATCHDOG_LEAD_S = 15.0
_PIDS_OF_A_HOST = 1 << 32


@dataclass(eq=False)
class SharedGroup:
    first_view: Group
    views: dict[int, Group] = field(default_factory=dict)
    collectives: dict[int, dict[int, Operation]] = field(default_factory=dict)
    """By rank, then by position."""
    left_out: dict[int, int] = field(default_factory=dict)
    """The ranks whose history was shortened, each with the last position there that all had entered."""
    callers: set[str] = field(default_factory=set)
    """The application's functions under which a member is blocked in it."""

    @property
    def members(self) -> tuple[int, ...]:
        return self.first_view.members or ()

    @property
    def title(self) -> str:
        return self.first_view.title

    @property
    def is_uncounted(self) -> bool:
        return self.first_view.numbering == "stacks"

    @property
    def shows_only_waiting(self) -> bool:
        """A device's host runs ahead, so its stack tells that it waits, and nothing of what for."""
        return self.is_uncounted and self.first_view.on_device

    @cached_property
    def comparable(self) -> dict[int, Group]:
        """The views whose positions mean the same thing."""
        renumbered = any(view.numbering == "recorder" for view in self.views.values())
        return {
            rank: view
            for rank, view in self.views.items()
            if view.exact and not (renumbered and view.numbering == "backend" and view.issued)
        }

    @cached_property
    def reached_by_all(self) -> int:
        if len(self.comparable) < len(self.members):
            return 0
        return min((view.issued for view in self.comparable.values()), default=0)

    @cached_property
    def finished_by_any(self) -> int:
        """The last position that needs every member and that one of them has finished."""
        histories = (reversed(self.collectives[rank].items()) for rank in self.comparable)
        lasts = (
            next((seq for seq, op in own if op.state == "finished" and needs_everyone(op)), 0) for own in histories
        )
        return max([0, *lasts, *(seq for rank, seq in self.left_out.items() if rank in self.comparable)])

    def has_finished(self, rank: int, seq: int) -> bool:
        if known := self.collectives.get(rank, {}).get(seq):
            return known.state == "finished"
        return rank in self.comparable and seq <= self.comparable[rank].completed

    def unkept(self, seq: int) -> int:
        """How many members issued something at that position which was left out."""
        views = self.comparable
        return sum(n in views and views[n].issued >= seq and seq not in self.collectives[n] for n in self.left_out)

    def at(self, seq: int) -> dict[int, Operation]:
        return {rank: self.collectives[rank][seq] for rank in self.comparable if seq in self.collectives[rank]}


class Rank:
    """A process that the rules look at. One that has no rank has a negative number."""

    def __init__(self, number: int, process: Process, host: str = "") -> None:
        self.host = host
        """Empty unless the job spans hosts."""
        # A queue may have a process with no rank at one end, so its messages stay out of the wait-for graph.
        self.queues = {group.id: group for group in process.groups if group.is_queue}
        self.messages = [op for op in process.operations if op.group in self.queues] if self.queues else []
        if self.queues:
            process = structs.replace(
                process,
                groups=[group for group in process.groups if not group.is_queue],
                operations=[op for op in process.operations if op.group not in self.queues],
            )
        self.number, self.process = number, process
        self.groups: dict[int, SharedGroup] = {}
        self._sites: dict[int, Site] = {}

    @property
    def name(self) -> str:
        return f"rank {self.number}" if self.number >= 0 else self.process.name + self.on_host

    @property
    def on_host(self) -> str:
        return f" on {self.host}" if self.host else ""

    @property
    def awaited_message(self) -> Operation | None:
        """A wait for an answer or for room, before one for the next command."""
        return min((op for op in self.messages if op.state == "blocked"), key=lambda op: op.parks, default=None)

    @property
    def has_ended(self) -> bool:
        return self.process.ending is not None

    @property
    def now_ns(self) -> int:
        """For a rank that has ended, time stands still."""
        ending = self.process.ending
        return min(ending.at_ns, self.process.observed_ns) if ending else self.process.observed_ns

    @cached_property
    def halt(self) -> device_state.Halt | None:
        """Where its device has stopped, if that is in no recorded operation."""
        return device_state.own_halt(self.process)

    def is_ahead_of_device(self, operation: Operation) -> bool:
        group = self.groups.get(operation.group)
        if group is None or not group.first_view.on_device or operation.state in ("finished", "failed"):
            return False
        return operation.queued or bool(self.halt and operation.entered_ns > self.halt.marker.at_ns)

    def frames(self, call: Operation | SetupCall) -> Frames:
        """The taps stop a few frames into installed packages. A blocked call's thread still shows the rest."""
        recorded = self.process.sites.get(call.site, ())
        if call.state == "blocked" and len(own := [*filter(is_own_code, recorded)]) >= _SITE_DEPTH:
            stacks = ([*filter(is_own_code, stack.frames)] for stack in self.process.stacks)
            outer = {tuple(frames[len(own) :]) for frames in stacks if frames[: len(own)] == own}
            if len(outer) == 1:
                return recorded + outer.pop()
        return recorded

    def position(self, operation: Operation) -> int | None:
        group = self.groups.get(operation.group)
        return None if group and group.is_uncounted else operation.seq

    def site(self, call: Operation | SetupCall) -> Site:
        if call.site not in self._sites:
            own = islice(filter(is_own_code, self.frames(call)), _SITE_DEPTH)
            self._sites[call.site] = tuple((f.file.rpartition("/")[2], f.line, f.function) for f in own)
        return self._sites[call.site]

    def location(self, frame: Frame) -> Location:
        number = self.number if self.number >= 0 else None
        return Location(number, frame.file, frame.line, frame.function, self.process.pid, self.host)

    def error(self, serial: int) -> RaisedError | None:
        return next((error for error in self.process.exceptions if error.serial == serial), None)

    @property
    def uncaught(self) -> RaisedError | None:
        return next((error for error in self.process.exceptions if error.fate == "uncaught"), None)

    @cached_property
    def side_threads(self) -> set[int]:
        named = {(op.thread, op.thread_name) for op in self.process.operations}
        named |= {(stack.thread, stack.name) for stack in self.process.stacks if not stack.is_main}
        return {thread for thread, name in named if is_side_thread(name)}

    @property
    def uses_side_threads(self) -> bool:
        return not self.side_threads.isdisjoint([op.thread for op in self.process.operations])

    def lane(self, thread: int) -> int:
        """0 for the main thread and those that act for it."""
        return thread if thread in self.side_threads else 0

    def stack(self, lane: int) -> Stack | None:
        stacks = self.process.stacks
        own = next((stack for stack in stacks if lane and stack.thread == lane), None)
        if own and own.frames and own.frames[0].file.endswith("/concurrent/futures/thread.py"):
            own = None  # a pool's thread between tasks: whoever submits them decides what comes next
        return own or next((stack for stack in stacks if stack.is_main), stacks[-1] if stacks else None)

    def stack_for(self, group: SharedGroup | None) -> Stack | None:
        """Of the thread that should issue the group's next operation."""
        return self.stack(self.lanes_of(group)[0])

    def working_stack(self, group: SharedGroup | None = None) -> Stack | None:
        """Of the thread that uses the group; with none given, first of all that which is in a phase."""
        threads = [phase.thread for phase in self.process.phases if not phase.idle and group is None]
        in_phase = (stack for stack in self.process.stacks if stack.thread in threads[-1:])
        return next(in_phase, None) or self.stack_for(group)

    def lanes_of(self, group: SharedGroup | None) -> list[int]:
        """The free lanes that have used the group, the latest first; failing that, the likeliest one."""
        listeners = {self.lane(op.thread) for op in self.process.operations if op.state == "blocked"} - {0}
        operations = [op for op in reversed(self.process.operations) if op.thread not in listeners]
        used = dict.fromkeys(self.lane(op.thread) for op in operations if self.groups.get(op.group) is group)
        lanes = dict.fromkeys(self.lane(op.thread) for op in operations)
        return list(used or ([0] if 0 in lanes else lanes) or [self._likeliest_lane(group, listeners)])

    def _likeliest_lane(self, group: SharedGroup | None, listeners: set[int]) -> int:
        """With no history: the thread that runs the functions from which the peers issue their operations."""
        shared = {
            stack.thread: len({frame.function for frame in stack.frames if is_own_code(frame)} & group.callers)
            for stack in sorted(self.process.stacks, key=lambda stack: not stack.is_main)
            if group and stack.thread not in listeners
        }
        return self.lane(max(shared, key=shared.__getitem__, default=0))


class Job:
    def __init__(self, snapshot: Snapshot) -> None:
        self.clocks = Clocks(snapshot)
        snapshot = self.clocks.aligned(snapshot)
        self._counting_from_ns = {node.host: node.counting_from_ns for node in snapshot.nodes}
        hosts = {host: index for index, host in enumerate(dict.fromkeys(p.host for p in snapshot.watched))}
        self._spans_hosts = len(hosts.keys() - {""}) > 1 or bool(snapshot.launch)
        self.snapshot, self.source, self.source_text = snapshot, snapshot.source, snapshot.source_text
        self.ranks: dict[int, Rank] = {}
        self.duplicates: list[Rank] = []
        for process in device_state.settled(snapshot.ranks):
            if process.rank is not None:
                rank = self._member(process.rank, process)
                if self.ranks.setdefault(process.rank, rank) is not rank:
                    self.duplicates.append(rank)
        self._identify_last_rank()
        self.ranks = dict(sorted(self.ranks.items()))
        self.groups = self._share_groups()
        self.engines = [
            self._member(-process.pid - hosts[process.host] * _PIDS_OF_A_HOST, process)
            for process in snapshot.watched
            if process.role == "engine" or process.rank is None
        ]
        self.members = self.ranks | {engine.number: engine for engine in self.engines}
        self.stopping = [member for member in self.members.values() if member.process.stopping_ns]
        self.interruptions = {node.host: node.interrupted_ns for node in snapshot.nodes if node.interrupted_ns}
        self.first_interruption = min(((at_ns, host) for host, at_ns in self.interruptions.items()), default=None)

    def _member(self, number: int, process: Process) -> Rank:
        return Rank(number, process, process.host if self._spans_hosts else "")

    @property
    def is_mixed(self) -> bool:
        """Several jobs' processes are here, and claim the same ranks."""
        return any(rank.process.groups for rank in self.duplicates)

    def is_local(self, one: Process, other: Process) -> bool:
        """A pid that one of them knows means the same to the other."""
        return one.host == other.host or not self.snapshot.nodes

    def hosts_of(self, numbers: Iterable[int]) -> dict[str, list[int]]:
        """With their pids there. Empty unless the job spans hosts."""
        hosts: dict[str, list[int]] = {}
        for member in (self.members[number] for number in sorted(numbers)):
            if member.host:
                hosts.setdefault(member.host, []).extend(filter(None, [member.process.pid]))
        return hosts

    @cached_property
    def world_size(self) -> int:
        return max((rank.process.world_size or 0 for rank in self.ranks.values()), default=0)

    def _identify_last_rank(self) -> None:
        """A spawned worker has no rank until it initialises, unless every other rank is taken."""
        if len(self.ranks) + 1 != self.world_size or self.duplicates:
            return
        kinds: dict[str, set[tuple[int, str]]] = {}
        for known in (rank.process for rank in self.ranks.values()):
            kinds.setdefault(known.host, set()).add((known.parent_pid, known.target))
        candidates = [
            process
            for process in self.snapshot.processes
            if process.role == "helper"
            and process.target
            and kinds.get(process.host) == {(process.parent_pid, process.target)}
        ]
        free = set(range(self.world_size)) - self.ranks.keys()
        if len(candidates) == len(free) == 1:
            self.ranks[min(free)] = self._member(min(free), candidates[0])

    def _share_groups(self) -> list[SharedGroup]:
        keys, shared = device_state.GroupKeys(), dict[object, SharedGroup]()
        for rank in self.ranks.values():
            for view in rank.process.groups:
                key = keys.of(view) if view.members else (rank.number, view.id)
                group = shared.get(key) or shared.setdefault(key, SharedGroup(view))
                group.views[rank.number] = view
                group.collectives[rank.number] = {}
                rank.groups[view.id] = group
                if left_out := rank.process.left_out:
                    group.left_out[rank.number] = left_out.entered_by_all.get(view.id, 0)
            current = {group.views[rank.number].id: group.collectives[rank.number] for group in rank.groups.values()}
            for op in rank.process.operations:
                if op.state == "blocked" and (known := rank.groups.get(op.group)):
                    known.callers |= {frame.function for frame in rank.frames(op) if is_own_code(frame)}
                if op.seq and op.group in current and op.name not in COUNTED_APART:
                    current[op.group].setdefault(op.seq, op)
        return list(shared.values())

    def age_s(self, rank: Rank, since_ns: int) -> float:
        counted_from = self._counting_from_ns.get(rank.process.host, self.snapshot.patience.counting_from_ns)
        spread_ns = _PARTS_APART_NS if self.snapshot.nodes else 0
        if since_ns > rank.process.observed_ns + spread_ns and counted_from:  # the clock was set back
            since_ns = counted_from
        return max(0.0, (rank.now_ns - max(since_ns, counted_from)) / 1e9)

    def nears_timeout(self, rank: Rank, operation: Operation) -> bool:
        """torch's watchdog is about to end the job, whatever the threshold or the excuse."""
        due_s = operation.timeout_s - min(operation.timeout_s / 3, _WATCHDOG_LEAD_S)
        return bool(due_s) and self.age_s(rank, operation.entered_ns) >= due_s

    def budget_s(self, rank: Rank) -> float | None:
        return self.snapshot.patience.budget(rank.process.phases)

    def patience_s(self, *ranks: Rank) -> float:
        """The budget of the first of these ranks that is in a phase with one."""
        budgets = (self.budget_s(rank) for rank in ranks)
        return next((budget for budget in budgets if budget), self.snapshot.patience.stall_after_s)

    @property
    def progress_s(self) -> float:
        """How long pending work may go without progress."""
        return self.snapshot.patience.progress_s or self.snapshot.patience.stall_after_s

    def descendants(self, process: Process) -> list[Process]:
        found, local = [process], [other for other in self.snapshot.processes if self.is_local(process, other)]
        for parent in found:
            children = (p for p in local if parent.pid and p.parent_pid == parent.pid)
            found += [child for child in children if all(child is not known for known in found)]
        return found[1:]

    @cached_property
    def creations(self) -> dict[tuple[str, int], list[SetupCall]]:
        """The set-up calls, by the name and the generation of the group that they make."""
        found: dict[tuple[str, int], list[SetupCall]] = {}
        for call in (call for rank in self.ranks.values() for call in rank.process.setup_calls):
            found.setdefault((str(call.counter), call.generation), []).append(call)
        return found

    @cached_property
    def gpus(self) -> dict[str, Gpu]:
        return {gpu.uuid: gpu for host in self.snapshot.hardware for gpu in host.gpus if gpu.uuid}

    @cached_property
    def gpu_users(self) -> dict[str, list[Rank]]:
        users: dict[str, list[Rank]] = {}
        for rank in self.ranks.values():
            for uuid in rank.process.gpus:
                users.setdefault(uuid, []).append(rank)
        return users
