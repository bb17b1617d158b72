"""Reduces a node's evidence to a few digests, by which the leader sees which nodes are in the same state."""

import hashlib
from collections.abc import Hashable, Iterable
from functools import cache

import msgspec
from msgspec import Struct

from hangdoctor.analysis.explain.links import MAY_DIFFER, MAY_DIFFER_BY_HOST
from hangdoctor.model.hardware import Hardware
from hangdoctor.model.operations import Group, Operation
from hangdoctor.model.snapshot import Process, Snapshot, Thresholds, last_facts


class NodeSummary(Struct, array_like=True, gc=False):
    ranks: list[int]
    state: int
    """Equal for nodes that differ only in their names, times, tensors and peers. 0 if no other can stand for it."""
    groups: list[int]
    """A key for each group that it shares with other nodes. Nodes in the same state list them in the same order."""
    arguments: list[int]
    """For each of those groups, a digest of the arguments of its collectives."""
    peers: list[int]
    """The ranks of other nodes that it sends to or receives from."""
    needs_every_rank: bool = False
    """It waits for something that the groups and peers do not show, so the analysis must see the whole job."""
    thresholds: Thresholds | None = None
    """Each node learns its own, and the longest hold for the job."""


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=8).digest(), "little") or 1


def numbered(values: Iterable[Hashable]) -> list[int]:
    """Equal values get the same number, in the order in which they first come."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _is_open(op: Operation) -> bool:
    return op.state not in ("finished", "unknown")


def _arguments(process: Process, view: Group) -> int:
    def of(op: Operation) -> object:
        # The sizes in an all_to_all differ by design, and matter only while it is unfinished.
        may_differ = op.name.startswith("all_to_all") and not _is_open(op)
        tensors = None if may_differ else (op.inputs, op.outputs, op.input_splits, op.output_splits)
        return op.seq, op.name, op.peer, op.reduce_op, tensors

    collectives = (op for op in process.operations if op.group == view.id and not op.counted_apart)
    kept = view.excerpt.calls if view.excerpt else []
    # Splits that differ show only in pairs of ranks, so no rank can stand for another.
    own = [process.rank for op in kept[-1:] if op.name.startswith("all_to_all") and op.outputs]
    return _digest([*own, *map(of, [*kept, *collectives])])


def _group_key(view: Group) -> int:
    """Not all its members, which would take the square of the world's size."""
    members = view.members or ()
    return _digest((view.generation, view.name, view.backend, len(members), members[:2], members[-1:]))


def _hardware_state(host: Hardware) -> object:
    gpus = [
        (
            (gpu.failure, gpu.remapping, gpu.is_degraded, gpu.is_working, bool(gpu.busy_percent)),
            (sorted(gpu.links_lost), [xid.code for xid in gpu.xids], [delta.counter for delta in gpu.deltas]),
        )
        for gpu in host.gpus
    ]
    ports = [(port.state, bool(port.went_down_ns), [delta.counter for delta in port.deltas]) for port in host.ports]
    return host.driver, gpus, ports, bool(host.switch_xids), bool(host.acs_bridges), host.iommu_translates


def _condition(process: Process) -> object:
    """All that the analysis looks at beside the history and the groups."""
    open_threads = {op.thread for op in process.operations if _is_open(op)}
    stacks = [(s.frames, s.is_moving) for s in process.stacks if s.is_main or s.thread in open_threads]
    work = [] if open_threads else sorted({activity.kind for activity in process.activities})
    streams = [(s.stands_before and s.stands_before.kind, bool(s.query_ns), s.error) for s in process.streams]
    nccl = [(c.size, c.launched, c.troubles) for c in process.nccl.communicators] if process.nccl else None
    settings = [
        (name, None if name in MAY_DIFFER_BY_HOST else value)
        for name, value in process.environment.items()
        if "NCCL_" in name and not MAY_DIFFER.fullmatch(name)
    ]
    return (
        (stacks, work, streams, nccl, [phase.name for phase in process.phases], last_facts(process.notes).get("step")),
        (bool(process.progress and process.progress.pending), sorted({error.type for error in process.handled})),
        (sorted(settings), process.versions, process.installation, process.links_complete),
    )


def _is_unusual(process: Process) -> bool:
    has_stopped = process.ending or process.stopped_by or process.gil_held or process.leaving_ns or process.stopping_ns
    return bool(has_stopped or process.exceptions or process.incomplete or process.history_unread)


def _needs_every_rank(process: Process) -> bool:
    waits_in_setup = any(call.state != "finished" for call in process.setup_calls[-1:])
    waits_outside = process.request or (process.store and process.store.waits)
    has_own_ranks = process.role != "rank" or process.rank is None or process.world or process.stand_alone
    has_unknown_peers = any(not view.members or view.is_queue for view in process.groups)
    return bool(waits_in_setup or waits_outside or has_own_ranks or has_unknown_peers)


class _Summariser:
    def __init__(self, ranks: list[Process]) -> None:
        self._places = {process.rank: place for place, process in enumerate(ranks)}
        self.peers: dict[int, int] = {}
        self.arguments: dict[int, list[int]] = {}
        self.sizes: dict[int, int] = {}

    def _peer(self, rank: int | None, is_link: bool) -> int | None:
        """A place on this node, or below 0 a place in `peers`. A root elsewhere shows in its own node's state."""
        if rank is None or rank in self._places:
            return None if rank is None else self._places[rank]
        return -1 - self.peers.setdefault(rank, len(self.peers)) if is_link else -1

    def _group_state(self, process: Process, view: Group) -> object:
        self.arguments.setdefault(key := _group_key(view), []).append(_arguments(process, view))
        self.sizes[key] = len(view.members or ())
        kind = view.label, view.backend, view.generation, view.exact, view.numbering, bool(view.closed_ns)
        return list(self.arguments).index(key), self.sizes[key], kind, view.issued, view.completed, view.digest

    def rank_state(self, process: Process) -> int:
        groups = {view.id: place for place, view in enumerate(process.groups)}
        site = cache(lambda number: _digest(process.sites.get(number)))
        history = [
            (
                (op.name, groups.get(op.group), op.seq, self._peer(op.peer, op.counted_apart), op.tag, site(op.site)),
                (op.state, op.queued, op.awaited, bool(op.started_ns), bool(op.exception), op.thread_name),
            )
            for op in process.operations
        ]
        links = [(groups.get(k.group), k.name, self._peer(k.peer, True), k.tag, k.count) for k in process.links]
        views = [self._group_state(process, view) for view in process.groups]
        return _digest((history, links, views, _condition(process)))


def summarise(part: Snapshot) -> NodeSummary:
    ranks = sorted(part.ranks, key=lambda process: process.rank or 0)
    node = _Summariser(ranks)
    states = [node.rank_state(process) for process in ranks]
    agreement = list(map(numbered, node.arguments.values()))
    state = _digest((states, agreement, list(map(_hardware_state, part.hardware))))
    shared = {key: digests for key, digests in node.arguments.items() if len(digests) < node.sizes[key]}
    return NodeSummary(
        [process.rank for process in ranks if process.rank is not None],
        state if ranks and not any(map(_is_unusual, ranks)) else 0,
        list(shared),
        list(map(_digest, shared.values())),
        list(node.peers),
        any(map(_needs_every_rank, part.watched)) or bool(part.served or part.ras),
        part.thresholds,
    )
