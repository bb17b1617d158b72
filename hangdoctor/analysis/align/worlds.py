"""Translates the ranks of each world and stand-alone group into the job's ranks, so that all share one wait graph."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.model.operations import Group, Operation, SetupCall
from hangdoctor.model.snapshot import Process, Snapshot
from hangdoctor.model.worlds import WorldRank

_WorldKey = tuple[str, int]


def _key(membership: WorldRank) -> _WorldKey:
    return membership.world, membership.size


def _memberships(process: Process) -> Iterator[WorldRank]:
    records: list[Group | SetupCall] = [*process.groups, *process.setup_calls]
    return filter(None, (process.world, *process.stand_alone, *(record.membership for record in records)))


def _joins(process: Process) -> Iterator[SetupCall]:
    return (call for call in process.setup_calls if call.name == "init_process_group")


class Worlds:
    def __init__(self, ranks: list[Process]) -> None:
        self._claims: dict[_WorldKey, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        for process in ranks:
            for membership in _memberships(process) if process.rank is not None else ():
                self._claims[_key(membership)][membership.rank].add(process.rank or 0)
        calls = [call for process in ranks for call in _joins(process)] if self._claims else []
        main_stores = {(call.rendezvous, call.prefix) for call in calls if not call.membership and call.rendezvous}
        # Such a rank only gave the wrong size.
        self._mistaken = {c.membership for c in calls if c.membership and (c.rendezvous, c.prefix) in main_stores}
        self._identify_last_member(ranks)
        self._members: dict[tuple[_WorldKey, tuple[int, ...]], tuple[int, ...] | None] = {}

    def _identify_last_member(self, ranks: list[Process]) -> None:
        """One world lacks one rank, and one rank has joined no world."""
        default_worlds = {_key(process.world) for process in ranks if process.world}
        free = [(key, rank) for key in default_worlds for rank in range(key[1]) if rank not in self._claims[key]]
        if len(free) != 1 or len(ranks) < max(process.world_size or 0 for process in ranks):
            return
        outside = [process.rank for process in ranks if not process.groups and not process.setup_calls]
        if len(outside) == 1 and outside[0] is not None:
            self._claims[free[0][0]][free[0][1]] = {outside[0]}

    def _ranks(self, membership: WorldRank, within: tuple[int, ...] | None) -> tuple[int, ...] | None:
        """None unless each of them is exactly one process. A process that drives several GPUs has several ranks."""
        if within is None:
            return None
        if (key := (_key(membership), within)) not in self._members:
            claims = [self._claims[key[0]].get(rank, set()) for rank in within]
            is_one_each = all(len(found) == 1 for found in claims) and len(set().union(*claims)) == len(claims)
            self._members[key] = tuple(map(min, claims)) if is_one_each else None
        return self._members[key]

    def _call(self, call: SetupCall) -> SetupCall:
        if (membership := call.membership) is None or membership in self._mistaken:
            return replace(call, membership=None)
        if call.name != "init_process_group":
            return replace(call, members=self._ranks(membership, call.members))
        return replace(call, members=self._ranks(membership, tuple(range(membership.size))))

    def in_job_ranks(self, process: Process) -> Process:
        if not self._claims or not any(_memberships(process)):
            return process
        groups, peers = [], dict[int, dict[int | None, int]]()

        def peer_in_job(group: int, peer: int | None) -> int | None:
            return peers.get(group, {}).get(peer, peer)

        def translated(operations: list[Operation]) -> list[Operation]:
            return [op if op.peer is None else replace(op, peer=peer_in_job(op.group, op.peer)) for op in operations]

        for view in process.groups:
            members = self._ranks(view.membership, view.members) if view.membership else view.members
            peers[view.id] = dict(zip(view.members or (), members or (), strict=False))
            excerpt = view.excerpt and replace(view.excerpt, calls=translated(view.excerpt.calls))
            groups.append(replace(view, members=members, excerpt=excerpt))

        return replace(
            process,
            world=None if process.world in self._mistaken else process.world,
            groups=groups,
            operations=translated(process.operations),
            links=[replace(link, peer=peer_in_job(link.group, link.peer)) for link in process.links],
            setup_calls=[self._call(call) for call in process.setup_calls],
        )


def with_job_ranks(snapshot: Snapshot) -> Snapshot:
    worlds = Worlds(snapshot.ranks)
    return replace(snapshot, processes=[worlds.in_job_ranks(process) for process in snapshot.processes])
