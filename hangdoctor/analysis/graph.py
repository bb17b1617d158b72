"""The wait-for graph. Its sinks hold the job up, its cycles are deadlocks, and the rest are victims.

Edges run from a rank to the meeting that it waits in, and from a meeting to each rank that it
needs, so the graph stays linear in size however many ranks wait for however many.
"""

from collections.abc import Hashable, Iterable
from functools import cached_property

import networkx as nx

from hangdoctor.analysis.device_state import Halt, standstills
from hangdoctor.analysis.ends import End, judge_ends, timed_out
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.analysis.waits import Needs, Wait, WaitFinder

_FEW = 64


class WaitGraph:
    def __init__(self, job: Job) -> None:
        self.job = job
        finder = WaitFinder(job)
        self.waits = {number: finder.waits_of(rank) for number, rank in job.members.items()}
        self._free_the_parked()
        failed = {number for number, waits in self.waits.items() if any(wait.failed for wait in waits)}
        overdue = {number for number, waits in self.waits.items() if any(map(self._is_hopeless, waits))}
        self.ends: dict[int, End] = judge_ends(job, failed, overdue)
        self.stopped = {n for n, rank in job.members.items() if rank.process.stopped_by and not rank.has_ended}
        self.crashed = {number for number, end in self.ends.items() if end.standing == "cause"}
        for number in self.stopped | self.crashed:
            self.waits[number] = []
        for number, end in self.ends.items():
            if end.standing == "clean":  # it left these behind, and nothing held it back
                self.waits[number] = [wait for wait in self.waits[number] if wait.failed]
        self._needed: dict[Needs, frozenset[int]] = {}
        self._waits_in: dict[tuple[Hashable, ...], list[Wait]] = {}
        self._behind: dict[frozenset[int], set[int]] = {}
        self._order: dict[Hashable, tuple[bool, int]] = {}
        self._earliest: dict[Hashable, list[Wait]] = {}
        self._meetings: dict[Hashable, list[Wait]] = {}
        self._graph: nx.DiGraph[Hashable] = nx.DiGraph()
        self._graph.add_nodes_from(job.members)
        for wait in self.all_waits():
            self._graph.add_edge(wait.rank.number, meeting := wait.meeting)
            if meeting not in self._meetings:
                self._graph.add_edges_from((meeting, needed) for needed in self.needed_by(wait))
            self._meetings.setdefault(meeting, []).append(wait)

    def _free_the_parked(self) -> None:
        """A worker that waits for its next command while peers need it in this step has left it; that is no cycle."""
        parked = {id(wait) for wait in self.all_waits() if wait.operation and wait.operation.parks}
        in_step: dict[frozenset[int], set[int]] = {}
        for wait in (wait for wait in self.all_waits() if parked and not wait.is_parked):
            in_step.setdefault(wait.needs.missing, set()).add(wait.rank.number)
        for missing, waiters in in_step.items():
            for number in missing & self.waits.keys():
                own = self.waits[number]
                self.waits[number] = [w for w in own if id(w) not in parked or waiters.isdisjoint(w.needs.missing)]

    def all_waits(self) -> list[Wait]:
        return [wait for waits in self.waits.values() for wait in waits]

    def needed_by(self, wait: Wait) -> frozenset[int]:
        """A rank that died or was stopped inside an operation holds it up as much as one outside it."""
        if (needed := self._needed.get(needs := wait.needs)) is None:
            halted = (
                others & ranks for others in (needs.inside, needs.unknown) for ranks in (self.stopped, self.crashed)
            )
            needed = self._needed[needs] = needs.missing.union(*halted)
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
        return self.age_s(wait) >= self.job.patience_s(*([awaited] if awaited else []), wait.rank)

    def _is_hopeless(self, wait: Wait) -> bool:
        return not wait.background and not wait.is_parked and self.is_overdue(wait)

    def is_blocked(self, number: int) -> bool:
        return any(not wait.background for wait in self.waits.get(number, ()))

    def standstills(self, rank: Rank) -> list[Halt]:
        """Less those that a listener thread's wait may explain."""
        listening_ns = [wait.call.entered_ns for wait in self.waits[rank.number] if wait.background]
        halts = standstills(rank.process)
        return [halt for halt in halts if halt == rank.halt or all(at > halt.marker.at_ns for at in listening_ns)]

    def waits_on(self, numbers: Iterable[int]) -> list[Wait]:
        """The waits that need one of these ranks directly. First come those that nothing else holds up.
        Ranks that are needed in the same meetings share one list."""
        meetings = tuple(dict.fromkeys(meeting for number in numbers for meeting in self._graph.predecessors(number)))
        if meetings not in self._waits_in:
            self._waits_in[meetings] = [
                w for meeting in sorted(meetings, key=self._directness) for w in self._meetings[meeting]
            ]
        return self._waits_in[meetings]

    def earliest_on(self, number: int) -> list[Wait]:
        """Of `waits_on`, the longest wait of each sort in each meeting. Those beside it tell no more of that rank."""
        meetings = sorted(self._graph.predecessors(number), key=self._directness)
        return [wait for meeting in meetings for wait in self._earliest_in(meeting)]

    def _earliest_in(self, meeting: Hashable) -> list[Wait]:
        waits = self._meetings[meeting]
        if len(waits) > _FEW and meeting not in self._earliest:
            sorts = {self._sort_of(wait): wait for wait in sorted(waits, key=self.age_s)}
            self._earliest[meeting] = sorted(sorts.values(), key=lambda wait: wait.rank.number)
        return self._earliest.get(meeting, waits)

    def _sort_of(self, wait: Wait) -> Hashable:
        ended = wait.failed, wait.failed and timed_out(wait.rank), wait.rank.has_ended
        return ended, wait.background, wait.is_parked, self.nears_timeout(wait), self.job.budget_s(wait.rank)

    def _directness(self, meeting: Hashable) -> tuple[bool, int]:
        if meeting not in self._order:
            waits = self._meetings[meeting]
            self._order[meeting] = any(map(self.is_blocked, waits[0].needs.missing)), min(w.since_ns for w in waits)
        return self._order[meeting]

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
    def _components(self) -> list[set[Hashable]]:
        return [nodes for nodes in nx.strongly_connected_components(self._graph) if len(nodes) > 1]

    def knots(self) -> list[set[int]]:
        """Sets of ranks that wait for each other and for nobody else."""
        knots = (self._ranks_in(nodes) for nodes in self._components if not nx.node_boundary(self._graph, nodes))
        return [ranks for ranks in knots if len(ranks) > 1]

    def cycles(self) -> list[set[int]]:
        """Sets of ranks that wait for each other, whatever else happens."""
        loose = [
            (wait.rank.number, wait.meeting)
            for wait in self.all_waits()
            if wait.background or (wait.from_any_source and len(wait.needs.missing) > 1)
        ]
        firm = nx.DiGraph(self._graph.subgraph(node for nodes in self._components for node in nodes))
        firm.remove_edges_from(loose)
        cycles = sorted(map(self._ranks_in, nx.strongly_connected_components(firm)), key=sorted)
        return [ranks for ranks in cycles if len(ranks) > 1]

    @staticmethod
    def _ranks_in(nodes: Iterable[Hashable]) -> set[int]:
        return {node for node in nodes if isinstance(node, int)}
