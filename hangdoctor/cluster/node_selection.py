"""Chooses which nodes of a large job the leader reads.

Representatives come with all their peers, so they are a smaller job in which every wait still has its cause. Other
nodes are read only for their own sake, and come with just the nodes that they wait for.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hangdoctor.cluster.node_classes import REPRESENTATIVES, NodeClasses
from hangdoctor.model.diagnosis import Finding
from hangdoctor.model.rank_classes import RankClass

_DETAILS = 2


class _Alike(NamedTuple):
    """The ranks at one place on the nodes of one class, that have one variant."""

    nodes: list[int]
    place: int
    variant: int


def _alike_ranks(classes: NodeClasses) -> Iterator[_Alike]:
    for nodes in classes.by_class():
        for place, variants in enumerate(zip(*(classes.summaries[node].variants for node in nodes), strict=False)):
            by_variant = defaultdict(list)
            for node, variant in zip(nodes, variants, strict=True):
                by_variant[variant].append(node)
            yield from (_Alike(same, place, variant) for variant, same in by_variant.items())


def _suspects(finding: Finding) -> Sequence[int]:
    """Its culprits. If it has none, the ranks that wait for each other, or those of which one ended first."""
    cause: dict[str, Any] = finding.facts[0]
    tied = {"wait_cycle": cause, "exited": cause.get("who")}.get(cause["code"])
    return finding.culprits or (tied["ranks"] if tied else [])


def may_hold_for_all(finding: Finding) -> bool:
    """Otherwise the ranks that were left out might break a tie."""
    blames_network = finding.kind == "transport" and all(fact["code"] != "ras_counts_differ" for fact in finding.facts)
    return bool(_suspects(finding)) or blames_network


def _unlisted(finding: Finding) -> Iterator[int]:
    return (rank for fact in finding.facts if fact["code"] == "more_findings" for rank in fact["ranks"])


class NodeSelection:
    """Where any node would do, it takes the first. So it has node 0."""

    def __init__(self, classes: NodeClasses) -> None:
        self._classes, self._summaries = classes, classes.summaries
        self.nodes: set[int] = set()
        self._choose_representatives()
        self._add(self._first_to_stop(self._alike))

    def _choose_representatives(self) -> None:
        self._alike = list(_alike_ranks(self._classes))
        self._representatives, self._complete_groups, self._awaited_groups = set[int](), set[int](), set[int]()
        self._represent(node for nodes in self._classes.by_class() for node in nodes[:REPRESENTATIVES])
        for alike in sorted(self._alike, key=lambda alike: len(alike.nodes)):
            for details in zip(*(self._summaries[node].details[alike.place] for node in alike.nodes), strict=True):
                self._represent(self._unlike_representatives(alike.nodes, details))

    @property
    def is_worthwhile(self) -> bool:
        return 2 * len(self.nodes) <= len(self._summaries)

    def _witnesses(self, group: int, chosen: set[int]) -> Iterator[int]:
        for nodes in self._classes.sides(group):
            yield from sorted(nodes, key=lambda node: node not in chosen)[:REPRESENTATIVES]

    def _close(self, chosen: set[int], nodes: Iterable[int], needed_by: Callable[[int], Iterable[int]]) -> None:
        pending = [nodes]
        while pending:
            new = [node for node in dict.fromkeys(pending.pop()) if node >= 0 and node not in chosen]
            chosen.update(new)
            pending += map(needed_by, new)

    def _in_groups(self, groups: Iterable[int], visited: set[int]) -> Iterator[int]:
        for group in groups:
            if group not in visited:
                visited.add(group)
                yield from self._witnesses(group, self._representatives)

    def _represent(self, nodes: Iterable[int]) -> None:
        def needed_by(node: int) -> Iterator[int]:
            yield from self._classes.peers[node]
            yield from self._in_groups(self._summaries[node].groups, self._complete_groups)

        self._close(self._representatives, nodes, needed_by)
        self.nodes |= self._representatives

    def _add(self, nodes: Iterable[int]) -> None:
        def needed_by(node: int) -> Iterator[int]:
            yield from (self._classes.node_of.get(rank, -1) for rank in self._summaries[node].awaited_peers)
            yield from self._in_groups(self._summaries[node].awaited_groups, self._awaited_groups)

        self._close(self.nodes, nodes, needed_by)

    def _unlike_representatives(self, nodes: Sequence[int], details: Sequence[int]) -> list[int]:
        """A node for each of the rarest details, until two are known. So none is taken to hold for the class."""
        counts, node_with = Counter(details), dict(zip(reversed(details), reversed(nodes), strict=True))
        known = {detail for node, detail in zip(nodes, details, strict=True) if node in self._representatives}
        unknown = sorted((detail for detail in counts if detail not in known), key=counts.__getitem__)
        return [node_with[detail] for detail in unknown[: max(0, _DETAILS - len(known))]]

    def _first_to_stop(self, classes: Iterable[_Alike]) -> Iterator[int]:
        """If the first of a variant only followed another rank's end, then so did all the others."""
        firsts: dict[tuple[int, int, int], tuple[int, int]] = {}
        for alike in classes:
            for node in alike.nodes if self._summaries[alike.nodes[0]].stops_ms[alike.place] else ():
                summary = self._summaries[node]
                for measure, value in enumerate(summary.stops_ms[alike.place]):
                    key = summary.anchor, alike.variant, measure
                    if key not in firsts or value < firsts[key][0]:
                        firsts[key] = value, node
        return (node for _, node in firsts.values())

    def _ranks(self, alike: _Alike, nodes: Iterable[int]) -> tuple[int, ...]:
        return tuple(self._summaries[node].ranks[alike.place] for node in nodes)

    def _add_like(self, suspects: set[int], involved: set[int]) -> None:
        """No rank is blamed, or passed over, for what another one did."""
        read, cleared = set(self.nodes), []
        for alike in self._alike:
            ranks = self._ranks(alike, alike.nodes)
            if involved.isdisjoint(ranks):
                cleared.append(alike)
            elif not read.issuperset(alike.nodes):
                self._add(alike.nodes)
            elif not suspects.isdisjoint(ranks):  # the ranks that wait for the others may be what is missing
                passed_over = (node for node, rank in zip(alike.nodes, ranks, strict=True) if rank not in involved)
                self._add(peer for node in passed_over for peer in self._classes.peers[node])
        self._add(self._first_to_stop(cleared))

    def extend_for(self, findings: Sequence[Finding]) -> bool:
        """Returns whether the findings may change. If not, they hold for the whole job."""
        count, suspects = len(self.nodes), set[int]().union(*map(_suspects, findings))
        unlisted = set[int]().union(*map(_unlisted, findings))
        self._add_like(suspects, suspects | unlisted)
        if len(self.nodes) > count:
            return True
        if is_divided := not unlisted and self._classes.set_apart(suspects):
            self._choose_representatives()
        # Each finding lists the ranks that wait behind its own suspects.
        self._represent(self._classes.node_of.get(rank, -1) for f in findings for rank in _suspects(f)[:1])
        return is_divided or len(self.nodes) > count

    def rank_classes(self) -> list[RankClass]:
        found = []
        for alike in self._alike:
            if rest := self._ranks(alike, (node for node in alike.nodes if node not in self.nodes)):
                found.append(
                    RankClass(self._ranks(alike, filter(self._representatives.__contains__, alike.nodes)), rest)
                )
        return found
