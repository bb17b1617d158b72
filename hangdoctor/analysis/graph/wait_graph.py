"""The wait-for graph. Its sinks hold the job up, its cycles are deadlocks, and the rest are victims.

Edges run from a rank to the operation that it waits in, and from an operation to each rank that it
needs, so the graph stays linear in size however many ranks wait for however many.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import TypeVar, cast

import networkx as nx

from hangdoctor.analysis.align.device_state import StalledStream, stalled_streams
from hangdoctor.analysis.align.exits import ProcessExit, classify_exits, timed_out
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.graph.needs import Needs
from hangdoctor.analysis.graph.outside_edges import outside_edges
from hangdoctor.analysis.graph.waits import Wait, WaitFinder

_Result = TypeVar("_Result")
_FEW = 64


class WaitGraph:
    def __init__(self, job: Job) -> None:
        self.job = job
        finder = WaitFinder(job)
        self.waits = {number: finder.waits_of(rank) for number, rank in job.members.items()}
        self._release_parked_workers()
        failed = {number for number, waits in self.waits.items() if any(wait.failed for wait in waits)}
        self.exits: dict[int, ProcessExit] = classify_exits(job, failed, self._hopeless_ranks())
        self.stopped = {n for n, rank in job.members.items() if rank.process.stopped_by and not rank.has_ended}
        self.crashed = {number for number, end in self.exits.items() if end.role == "cause"}
        for number in self.stopped | self.crashed:
            self.waits[number] = []
        for number, end in self.exits.items():
            if end.role == "clean":  # it left these behind, and nothing held it back
                self.waits[number] = [wait for wait in self.waits[number] if wait.failed]
        for wait in list(outside_edges(job, self.waits)):
            self.waits[wait.rank.number].append(wait)
        self._results: dict[object, object] = {}
        self._needed: dict[Needs, frozenset[int]] = {}
        self._waits_in: dict[tuple[Hashable, ...], list[Wait]] = {}
        self._behind: dict[frozenset[int], set[int]] = {}
        self._order: dict[Hashable, tuple[bool, bool, int]] = {}
        self._earliest: dict[Hashable, list[Wait]] = {}
        self._waits_by_key: dict[Hashable, list[Wait]] = {}
        self._graph: nx.DiGraph[Hashable] = nx.DiGraph()
        self._graph.add_nodes_from(job.members)
        for wait in self.all_waits():
            self._graph.add_edge(wait.rank.number, key := wait.operation_key)
            if key not in self._waits_by_key:
                self._graph.add_edges_from((key, needed) for needed in self.needed_by(wait))
            self._waits_by_key.setdefault(key, []).append(wait)

    def _release_parked_workers(self) -> None:
        """A worker that waits for its next command while peers need it in this step has left it; that is no cycle."""
        parked = {id(wait) for wait in self.all_waits() if wait.operation and wait.operation.parks}
        in_step: dict[frozenset[int], set[int]] = {}
        for wait in (wait for wait in self.all_waits() if parked and not wait.is_parked):
            in_step.setdefault(wait.needs.missing, set()).add(wait.rank.number)
        for missing, waiters in in_step.items():
            for number in missing & self.waits.keys():
                own = self.waits[number]
                self.waits[number] = [w for w in own if id(w) not in parked or waiters.isdisjoint(w.needs.missing)]

    def computed_once(self, compute: "Callable[[WaitGraph], _Result]") -> _Result:
        """For work that several detectors share."""
        if compute not in self._results:
            self._results[compute] = compute(self)
        return cast(_Result, self._results[compute])

    def all_waits(self) -> list[Wait]:
        return [wait for waits in self.waits.values() for wait in waits]

    def needed_by(self, wait: Wait) -> frozenset[int]:
        """A rank that died or was stopped inside an operation holds it up as much as one outside it."""
        if (needed := self._needed.get(needs := wait.needs)) is None:
            inactive = (
                others & ranks for others in (needs.inside, needs.unknown) for ranks in (self.stopped, self.crashed)
            )
            needed = self._needed[needs] = needs.missing.union(*inactive)
        return needed

    def age_s(self, wait: Wait) -> float:
        return self.job.age_s(wait.rank, wait.since_ns)

    def nears_timeout(self, wait: Wait) -> bool:
        return wait.operation is not None and not wait.is_parked and self.job.nears_timeout(wait.rank, wait.operation)

    def is_given_up(self, wait: Wait) -> bool:
        """The job itself has timed out on it, or is about to."""
        return (wait.failed and timed_out(wait.rank)) or self.nears_timeout(wait)

    def is_overdue(self, wait: Wait, awaited: Rank | None = None) -> bool:
        if self.is_given_up(wait):
            return True
        return self.age_s(wait) >= self.threshold_s(wait, awaited)

    def threshold_s(self, wait: Wait, awaited: Rank | None = None) -> float:
        ranks, learned = [awaited, wait.rank] if awaited else [wait.rank], self.job.snapshot.thresholds.by_call_site
        has_phase_timeout = any(map(self.job.phase_timeout_s, ranks))
        at_site_s = learned.get(wait.site_digest, 0.0) if learned and not has_phase_timeout else 0.0
        return max(self.job.threshold_s(*ranks), at_site_s)

    def _hopeless_ranks(self) -> set[int]:
        """A receive may be an idle worker's. But while others hang, one that reaches its timeout is part of that."""
        waits = [wait for wait in self.all_waits() if not wait.background]
        hung = {wait.rank.number for wait in waits if not wait.is_parked and self.is_overdue(wait)}
        rest = (wait for wait in waits if hung and wait.rank.number not in hung)
        return hung | {w.rank.number for w in rest if w.operation and self.job.nears_timeout(w.rank, w.operation)}

    @property
    def is_whole_job_paused(self) -> bool:
        members = self.job.members.items()
        return bool(self.stopped) and all(number in self.stopped or member.has_ended for number, member in members)

    def is_blocked(self, number: int) -> bool:
        return any(not wait.background for wait in self.waits.get(number, ()))

    def stalled_streams(self, rank: Rank) -> list[StalledStream]:
        """Less those that a listener thread's wait may explain."""
        listening_ns = [wait.call.entered_ns for wait in self.waits[rank.number] if wait.background]
        stalls = stalled_streams(rank.process)
        return [
            stall
            for stall in stalls
            if stall == rank.stalled_stream or all(at > stall.event.at_ns for at in listening_ns)
        ]

    def waits_on(self, numbers: Iterable[int]) -> list[Wait]:
        """The waits that need one of these ranks directly. First come those that nothing else holds up.
        Ranks that are needed in the same operations share one list."""
        keys = tuple(dict.fromkeys(key for number in numbers for key in self._graph.predecessors(number)))
        if keys not in self._waits_in:
            self._waits_in[keys] = [w for key in sorted(keys, key=self._directness) for w in self._waits_by_key[key]]
        return self._waits_in[keys]

    def earliest_on(self, number: int) -> list[Wait]:
        """Of `waits_on`, the longest wait of each sort in each operation. Those beside it tell no more of that rank."""
        keys = sorted(self._graph.predecessors(number), key=self._directness)
        return [wait for key in keys for wait in self._earliest_in(key)]

    def _earliest_in(self, key: Hashable) -> list[Wait]:
        waits = self._waits_by_key[key]
        if len(waits) > _FEW and key not in self._earliest:
            sorts = {self._sort_of(wait): wait for wait in sorted(waits, key=self.age_s)}
            self._earliest[key] = sorted(sorts.values(), key=lambda wait: wait.rank.number)
        return self._earliest.get(key, waits)

    def _sort_of(self, wait: Wait) -> Hashable:
        ended = wait.failed, wait.failed and timed_out(wait.rank), wait.rank.has_ended
        return ended, wait.background, wait.is_parked, self.nears_timeout(wait), self.job.phase_timeout_s(wait.rank)

    def _directness(self, key: Hashable) -> tuple[bool, bool, int]:
        if key not in self._order:
            waits = self._waits_by_key[key]
            is_held_up = any(map(self.is_blocked, waits[0].needs.missing))
            self._order[key] = waits[0].is_outside, is_held_up, min(w.since_ns for w in waits)
        return self._order[key]

    def behind(self, numbers: Iterable[int]) -> set[int]:
        """Every rank that waits for one of these, directly or through others."""
        start = set(numbers)
        if (key := frozenset(start)) not in self._behind:
            layers = nx.bfs_layers(self._reversed, list(start)) if start else []
            self._behind[key] = {node for layer in layers for node in layer if isinstance(node, int)} - start
        return set(self._behind[key])

    @cached_property
    def _reversed(self) -> "nx.DiGraph[Hashable]":
        return self._graph.reverse(copy=False)

    @cached_property
    def _strong_components(self) -> list[set[Hashable]]:
        return [nodes for nodes in nx.strongly_connected_components(self._graph) if len(nodes) > 1]

    @cached_property
    def component_of(self) -> dict[int, int]:
        """By rank: the number of its connected part. Nothing on record links the ranks of two parts."""
        parts = enumerate(nx.weakly_connected_components(self._graph))
        return {number: index for index, nodes in parts for number in self._ranks_in(nodes)}

    def affected_by(self, scope: Iterable[int]) -> set[int]:
        ranks = set(scope)
        return ranks | self.behind(ranks)

    def knots(self) -> list[set[int]]:
        """Sets of ranks that wait for each other and for nobody else."""
        knots = (self._ranks_in(nodes) for nodes in self._strong_components if not nx.node_boundary(self._graph, nodes))
        return [ranks for ranks in knots if len(ranks) > 1]

    def cycles(self) -> list[set[int]]:
        """Sets of ranks that wait for each other, whatever else happens."""
        loose = [
            (wait.rank.number, wait.operation_key)
            for wait in self.all_waits()
            if wait.background or (wait.from_any_source and len(wait.needs.missing) > 1)
        ]
        firm = nx.DiGraph(self._graph.subgraph(node for nodes in self._strong_components for node in nodes))
        firm.remove_edges_from(loose)
        cycles = sorted(map(self._ranks_in, nx.strongly_connected_components(firm)), key=sorted)
        return [ranks for ranks in cycles if len(ranks) > 1]

    @staticmethod
    def _ranks_in(nodes: Iterable[Hashable]) -> set[int]:
        return {node for node in nodes if isinstance(node, int)}
