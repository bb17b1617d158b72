"""Sorts the nodes of a large job into classes that the analysis cannot tell apart.

Two nodes are in one class if they are in the same state, and so are their peers, the peers of those, and so on. That is
colour refinement. It knows nothing of who waits for whom, so it cannot disagree with the analysis about that.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence, Set

from hangdoctor.cluster.node_summary import NodeSummary, numbered, queues_agree

REPRESENTATIVES = 3
"""Of each class, in the job and in each group. So one odd rank is still outvoted."""
_MAX_REFINEMENTS = 64  # a difference spreads by one stage of a pipeline in each


def _own_states(summaries: Sequence[NodeSummary]) -> Iterable[int]:
    """A variant that only a few ranks have makes their nodes stand apart, and so their peers too."""
    counts = Counter(variant for summary in summaries for variant in summary.variants)
    rare = {variant for variant, count in counts.items() if count <= REPRESENTATIVES}
    for node, summary in enumerate(summaries):
        yield summary.state if summary.state and rare.isdisjoint(summary.variants) else -1 - node


def _members(summaries: Sequence[NodeSummary]) -> dict[int, dict[int, Hashable]]:
    """By group and node: its arguments. The queued calls count only in a group whose members differ in them."""
    calls: dict[int, dict[int, tuple[int, bytes]]] = defaultdict(dict)
    for node, summary in enumerate(summaries):
        for group, arguments, queue in zip(summary.groups, summary.arguments, summary.queues, strict=False):
            calls[group][node] = arguments, queue
    return {
        group: {node: made[0] for node, made in by_node.items()} if queues_agree(by_node.values()) else dict(by_node)
        for group, by_node in calls.items()
    }


class NodeClasses:
    """Nodes go by their index in `summaries`."""

    def __init__(self, summaries: Sequence[NodeSummary]) -> None:
        self.summaries = summaries
        self.node_of = {rank: node for node, summary in enumerate(summaries) for rank in summary.ranks}
        self.peers = [[self.node_of.get(rank, -1) for rank in summary.peers] for summary in summaries]
        self._members, self._states = _members(summaries), list(_own_states(summaries))
        self._classes = self._by_own_state()
        has_each_rank_once = len(self.node_of) == sum(len(summary.ranks) for summary in summaries)
        needs_every_rank = any(summary.needs_every_rank for summary in summaries)
        self.can_stand_for_job = self._refine() and has_each_rank_once and not needs_every_rank

    def _by_own_state(self) -> list[int]:
        """And by how many agree with it. Tensors may differ between replicas, but not within a group."""
        places = {rank: place for summary in self.summaries for place, rank in enumerate(summary.ranks)}
        votes = {group: Counter(by_node.values()) for group, by_node in self._members.items()}
        return numbered(
            (
                state,
                tuple(votes[group][self._members[group][node]] for group in summary.groups),
                tuple(len(self._members[group]) for group in summary.groups),
                tuple(map(places.get, summary.peers)),
            )
            for node, (state, summary) in enumerate(zip(self._states, self.summaries, strict=True))
        )

    def set_apart(self, ranks: Set[int]) -> bool:
        """From those that seemed to be like them, and so their peers too. Returns whether that divides a class."""
        marks = (ranks.isdisjoint(s.ranks) or tuple(rank in ranks for rank in s.ranks) for s in self.summaries)
        before, self._classes = self._classes, numbered(zip(self._classes, marks, strict=True))
        if is_divided := self._classes != before:
            self.can_stand_for_job &= self._refine()
        return is_divided

    def _refine(self) -> bool:
        """Returns whether it came to an end with classes that are worth having."""
        for _ in range(_MAX_REFINEMENTS):
            count, class_of = max(self._classes) + 1, [*self._classes, -1].__getitem__
            if 2 * count > len(self._classes):
                break
            mixes = numbered(frozenset(map(class_of, members)) for members in self._members.values())
            mix_of = dict(zip(self._members, mixes, strict=True)).__getitem__
            self._classes = numbered(
                (own, *map(mix_of, summary.groups), *map(class_of, peers))
                for own, summary, peers in zip(self._classes, self.summaries, self.peers, strict=True)
            )
            if max(self._classes) + 1 == count:
                return True
        return False

    def by_class(self) -> list[list[int]]:
        found: dict[int, list[int]] = defaultdict(list)
        for node, number in enumerate(self._classes):
            found[number].append(node)
        return list(found.values())

    def most_telling_first(self) -> list[int]:
        """The first node of each class, then the second of each, and so on. The rarest states come first."""
        alike = Counter(self._states)
        order = {
            node: (place, alike[state] if (state := self._states[node]) > 0 else 0, len(nodes))
            for nodes in self.by_class()
            for place, node in enumerate(nodes)
        }
        return sorted(order, key=order.__getitem__)

    def sides(self, group: int) -> Iterable[list[int]]:
        """Its nodes, by their class and their arguments."""
        sides: dict[tuple[int, Hashable], list[int]] = defaultdict(list)
        for node, arguments in self._members[group].items():
            sides[self._classes[node], arguments].append(node)
        return sides.values()
