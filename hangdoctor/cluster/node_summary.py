"""Reduces a node's evidence to a few digests, by which the leader sees which nodes are in the same state."""

import hashlib
from collections.abc import Hashable, Iterable
from functools import cache
from itertools import pairwise

import msgspec
from msgspec import Struct

from hangdoctor.cluster.rank_state import RankState, is_open
from hangdoctor.model.hardware import Hardware
from hangdoctor.model.operations import Group, Operation, needs_everyone
from hangdoctor.model.snapshot import Process, Snapshot, Thresholds


class NodeSummary(Struct, array_like=True, gc=False):
    ranks: list[int] = []
    state: int = 0
    """Equal for nodes that differ only in their names, times, tensors, peers, variants and details. 0 if no other can
    stand for it."""
    groups: list[int] = []
    """A key for each group that it shares with other nodes. Nodes in the same state list them in the same order."""
    arguments: list[int] = []
    """For each of those groups, a digest of the arguments of its collectives."""
    peers: list[int] = []
    """The ranks of other nodes that it sends to or receives from."""
    needs_every_rank: bool = False
    """It waits for something that the groups and peers do not show, so the analysis must see the whole job."""
    thresholds: Thresholds | None = None
    """Each node learns its own, and the longest hold for the job."""
    awaited_groups: list[int] = []
    awaited_peers: list[int] = []
    """Those of `groups` and `peers` that it waits for now."""
    variants: list[int] = []
    details: list[tuple[int, int]] = []
    stops_ms: list[list[int]] = []
    """These three are by rank: see `RankState`."""
    anchor: int = 0
    """The collective from whose end `stops_ms` counts. If 0, it counts from when the evidence was collected."""
    queues: list[bytes] = []
    """For each of `groups`, a short digest of each collective that is queued on the device, in order."""


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(msgspec.msgpack.encode(value), digest_size=8).digest(), "little") or 1


def numbered(values: Iterable[Hashable]) -> list[int]:
    """Equal values get the same number, in the order in which they first come."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _call(op: Operation, is_under_way: bool = False) -> object:
    # The sizes in an all_to_all differ by design, and matter only while it is under way.
    may_differ = op.name.startswith("all_to_all") and not is_under_way
    tensors = None if may_differ else (op.inputs, op.outputs, op.input_splits, op.output_splits)
    return op.seq, op.name, op.peer, op.reduce_op, tensors


def _arguments(rank: RankState, view: Group) -> int:
    collectives = (op for op in rank.reached if op.group == view.id and not op.counted_apart)
    kept = view.excerpt.calls if view.excerpt else []
    # Splits that differ show only in pairs of ranks, so no rank can stand for another.
    own = [rank.process.rank for op in kept[-1:] if op.name.startswith("all_to_all") and op.outputs]
    return _digest([*own, *(_call(op, is_open(op)) for op in (*kept, *collectives))])


def _queue(rank: RankState, view: Group) -> bytes:
    """Up to the first gap, as a long queue is trimmed."""
    queued = [op for op in rank.queue if op.group == view.id and op.seq and not op.counted_apart]
    unbroken = (op for place, op in enumerate(queued) if op.seq == (queued[0].seq or 0) + place)
    return b"".join(_digest(_call(op)).to_bytes(8, "little")[:2] for op in unbroken)


def queues_agree(queues: Iterable[tuple[int, bytes]]) -> bool:
    """Each comes with the digest of the calls before it. One host may be further ahead than another."""
    neighbours = pairwise(sorted(set(queues)))
    return all(before != same or longer.startswith(queue) for (before, queue), (same, longer) in neighbours)


def _anchor(ranks: list[Process]) -> tuple[int, int]:
    """The latest finished collective of the widest group, and its time. It ties the clocks of that group's hosts."""
    for process in ranks:
        for view in sorted(process.groups, key=lambda view: -len(view.members or ())):
            finished = (op for op in reversed(process.operations) if op.state == "finished" and op.finished_ns)
            op = next((op for op in finished if op.group == view.id and needs_everyone(op)), None)
            if op and len(view.members or ()) > len(ranks):
                return _digest((view.key, op.seq)), op.finished_ns
    return 0, max((process.observed_ns for process in ranks), default=0)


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


def _is_unusual(process: Process) -> bool:
    return bool(process.stopping_ns or process.incomplete or process.history_unread)


def _needs_every_rank(process: Process) -> bool:
    waits_in_setup = any(call.state != "finished" for call in process.setup_calls[-1:])
    waits_outside = process.request or (process.store and process.store.waits)
    has_own_ranks = process.role != "rank" or process.rank is None or process.world or process.stand_alone
    has_unknown_peers = any(not view.members or view.is_queue for view in process.groups)
    return bool(waits_in_setup or waits_outside or has_own_ranks or has_unknown_peers)


class _Summariser:
    def __init__(self, ranks: list[Process]) -> None:
        self.awaited_groups: set[int] = set()
        self._places = {process.rank: place for place, process in enumerate(ranks)}
        self.peers: dict[int, int] = {}
        self.arguments: dict[int, list[int]] = {}
        self.queues: dict[int, list[bytes]] = {}
        self.sizes: dict[int, int] = {}

    def _peer(self, rank: int | None, is_link: bool) -> int | None:
        """A place on this node, or below 0 a place in `peers`. A root elsewhere shows in its own node's state."""
        if rank is None or rank in self._places:
            return None if rank is None else self._places[rank]
        return -1 - self.peers.setdefault(rank, len(self.peers)) if is_link else -1

    def _group_state(self, rank: RankState, view: Group) -> object:
        self.arguments.setdefault(key := _digest(view.key), []).append(_arguments(rank, view))
        self.queues.setdefault(key, []).append(_queue(rank, view))
        self.sizes[key] = len(view.members or ())
        if any(op.group == view.id and not op.counted_apart for op in rank.waits):
            self.awaited_groups.add(key)
        kind = view.label, view.backend, view.generation, view.exact, view.numbering, bool(view.closed_ns)
        return list(self.arguments).index(key), self.sizes[key], kind

    def digests(self, rank: RankState) -> tuple[int, int, tuple[int, int]]:
        """Its state, variant and details."""
        process = rank.process
        groups = {view.id: place for place, view in enumerate(process.groups)}
        site = cache(lambda number: _digest(process.sites.get(number)))

        def entry(op: Operation) -> object:
            call = op.name, groups.get(op.group), op.seq, self._peer(op.peer, op.counted_apart), op.tag, site(op.site)
            return call, op.state, op.queued, op.awaited, bool(op.started_ns), bool(op.exception), op.thread_name

        history = list(map(entry, rank.reached))
        links = [(groups.get(k.group), k.name, self._peer(k.peer, True), k.tag, k.count) for k in process.links]
        views = [self._group_state(rank, view) for view in process.groups]
        counters = sorted(links, key=repr), rank.counters
        variant = rank.variant, None if rank.is_host_ahead else (rank.stacks, counters)
        queue = [(entry(op), op.inputs, op.reduce_op) for op in rank.queue]
        # A rank that does not wait may hold up its peers, so its variant must set them apart as well.
        state = history, views, rank.settings, None if rank.waits else variant
        return _digest(state), _digest(variant), (_digest(rank.stacks), _digest((queue, counters)))


def summarise(part: Snapshot) -> NodeSummary:
    processes = sorted((p for p in part.ranks if p.rank is not None), key=lambda process: process.rank or 0)
    node, ranks = _Summariser(processes), [RankState(process, part.interrupted_ns) for process in processes]
    by_rank = list(map(node.digests, ranks))
    agreement = [
        (numbered(digests), queues_agree(zip(digests, node.queues[key], strict=True)))
        for key, digests in node.arguments.items()
    ]
    state = _digest(([state for state, _, _ in by_rank], agreement, list(map(_hardware_state, part.hardware))))
    shared = {key: digests for key, digests in node.arguments.items() if len(digests) < node.sizes[key]}
    awaited = {op.peer for rank in ranks for op in rank.waits if op.counted_apart}
    anchor, anchor_ns = _anchor(processes)
    return NodeSummary(
        ranks=[process.rank or 0 for process in processes],
        state=state if ranks and not any(map(_is_unusual, processes)) else 0,
        groups=list(shared),
        arguments=list(map(_digest, shared.values())),
        peers=list(node.peers),
        needs_every_rank=any(map(_needs_every_rank, part.watched)) or bool(part.served or part.ras),
        thresholds=part.thresholds,
        awaited_groups=[key for key in shared if key in node.awaited_groups],
        awaited_peers=[peer for peer in node.peers if peer in awaited],
        variants=[variant for _, variant, _ in by_rank],
        details=[details for _, _, details in by_rank],
        stops_ms=[rank.stops_ms(anchor_ns) for rank in ranks],
        anchor=anchor,
        queues=[max(node.queues[key], key=len) for key in shared],
    )
