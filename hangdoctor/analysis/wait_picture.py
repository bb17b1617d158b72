"""Folds the wait-for graph into a few parties of alike ranks."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import networkx as nx

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import standing_frame
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Rank
from hangdoctor.analysis.waits import Wait
from hangdoctor.model.blame import Blame
from hangdoctor.model.diagnosis import Diagnosis, Standing
from hangdoctor.model.overview import Arrow, Part, Party, Relation, WaitPicture
from hangdoctor.model.ranges import name_ranks

_DEEPEST = 3
_MAX_AT_ONE_DEPTH = 4
_PARTS: tuple[Part, ...] = ("culprit", "waiting", "other", "unseen")


class _Stance(NamedTuple):
    part: Part
    doing: str
    where: str = ""
    gist: str = ""
    """`doing`, less positions and arguments."""


class _Meeting(NamedTuple):
    waiters: list[int]
    relation: Relation
    needed: frozenset[int]


def _needs(graph: WaitGraph, wait: Wait) -> tuple[Relation, frozenset[int]]:
    if needed := graph.needed_by(wait):
        return "waits for", needed
    if unknown := frozenset(number for number in wait.needs.unknown if number >= 0):
        return "may wait for", unknown
    return "meets", wait.needs.inside


def _meetings(graph: WaitGraph) -> list[_Meeting]:
    meetings: dict[Hashable, _Meeting] = {}
    for wait in graph.all_waits():
        if wait.meeting not in meetings:
            meetings[wait.meeting] = _Meeting([], *_needs(graph, wait))
        meetings[wait.meeting].waiters.append(wait.rank.number)
    return list(meetings.values())


def _condition(rank: Rank) -> str:
    if rank.has_ended or rank.process.stopped_by:
        return "ended" if rank.has_ended else "stopped"
    if phases := rank.process.phases:
        return f'in phase "{phases[-1].name}"'
    return "its operations are not on record" if rank.process.history_unread else "in no recorded operation"


def _stance(graph: WaitGraph, rank: Rank, is_culprit: bool, standing: Standing | None) -> _Stance:
    wait = min(graph.waits[rank.number], key=lambda wait: wait.background, default=None)
    doing = gist = _condition(rank)
    if wait:
        verb = words.wait_verb(wait)
        group = f' on group "{wait.group.title}"' if wait.group else ""
        doing = f"{verb} {words.numbered(rank, wait.call)}{group}"
        gist = f"{verb} {words.purpose(rank, wait.call)}{group}"
    part: Part = "culprit" if is_culprit else "waiting" if wait else "other"
    if standing:
        return _Stance(part, standing.doing, standing.where, gist)
    return _Stance(part, doing, words.place(standing_frame(graph, rank, None)), gist)


def _depths(stances: dict[int, _Stance], meetings: list[_Meeting]) -> dict[int, int]:
    """A rank stands behind all that it waits for. A culprit is at the head, and a cycle is unrolled from one side."""
    held_up: nx.DiGraph[Hashable] = nx.DiGraph()
    held_up.add_nodes_from(stances)
    for index, meeting in enumerate(meeting for meeting in meetings if meeting.needed):
        held_up.add_edges_from((number, (index,)) for number in meeting.needed)
        held_up.add_edges_from(((index,), number) for number in meeting.waiters if stances[number].part != "culprit")
    knots = nx.condensation(held_up)
    steps: dict[Hashable, int] = {}  # two to a wait: from a rank to a meeting, and on to those who wait in it
    for knot in nx.topological_sort(knots):
        nodes = knots.nodes[knot]["members"]
        first = max((steps[ahead] + 1 for node in nodes for ahead in held_up.pred[node] if ahead in steps), default=0)
        ranks = sorted(node for node in nodes if isinstance(node, int))
        first += first % 2 if ranks else 0
        side = [number for number in ranks if stances[number] == stances[ranks[0]]]
        for offset, layer in enumerate(nx.bfs_layers(held_up.subgraph(nodes), side) if len(nodes) > 1 else [nodes]):
            steps |= dict.fromkeys(layer, first + offset)
    return {number: min(steps[number] // 2, _DEEPEST) for number in stances}


def _without_implied(arrows: set[Arrow]) -> set[Arrow]:
    """Ranks in a collective of the whole job wait for everyone, which would hide the chain."""
    firm = {arrow for arrow in arrows if arrow.relation == "waits for" and arrow.source > arrow.target}
    chain = nx.transitive_reduction(nx.DiGraph([(arrow.source, arrow.target) for arrow in firm]))
    return arrows - {arrow for arrow in firm if not chain.has_edge(arrow.source, arrow.target)}


def _split(numbers: list[int], stances: dict[int, _Stance]) -> list[list[int]]:
    """As finely as there is room for."""
    keys: tuple[Callable[[_Stance], Hashable], ...] = (
        lambda stance: stance,
        lambda stance: (stance.part, stance.gist),
        lambda stance: stance.part,
    )
    for key in keys:
        alike: dict[Hashable, list[int]] = {}
        for number in numbers:
            alike.setdefault(key(stances[number]), []).append(number)
        if len(alike) <= _MAX_AT_ONE_DEPTH:
            break
    return sorted(alike.values(), key=lambda party: _PARTS.index(stances[party[0]].part))


def _party(graph: WaitGraph, numbers: list[int], stances: dict[int, _Stance], depth: int) -> Party:
    own = [stances[number] for number in numbers]
    doing, gists = own[0].doing, Counter(stance.gist for stance in own)
    if any(stance.doing != doing for stance in own):
        gist, times = gists.most_common(1)[0]
        doing = gist if len(gists) == 1 else f"{times:,} {gist}; {len(own) - times:,} otherwise"
    places = {stance.where for stance in own}
    where = own[0].where if len(places) == 1 else f"at {len(places)} places"
    if numbers[0] >= 0:
        who = name_ranks(numbers)
    else:  # some have no rank
        who = words.name_members(graph.job, numbers) if len(numbers) < 3 else f"{len(numbers):,} processes"
    return Party(who, len(numbers), own[0].part, doing, where, depth)


def picture_waits(graph: WaitGraph, diagnosis: Diagnosis) -> WaitPicture:
    blame, meetings = Blame(diagnosis.findings), _meetings(graph)
    standings = {rank: row for found in reversed(diagnosis.findings) for row in found.standings for rank in row.ranks}
    stances = {
        number: _stance(graph, rank, rank.process in blame, standings.get(number))
        for number, rank in graph.job.members.items()
    }
    for number in {number for meeting in meetings for number in meeting.needed} - stances.keys():
        stances[number] = _Stance("unseen", "not in the evidence")
    depths = _depths(stances, meetings)
    picture, party_of = WaitPicture(), dict[int, int]()
    for depth in range(_DEEPEST + 1):
        for numbers in _split([number for number in sorted(stances) if depths[number] == depth], stances):
            party_of |= dict.fromkeys(numbers, len(picture.parties))
            picture.parties.append(_party(graph, numbers, stances, depth))
    arrows = set()
    for waiters, relation, needed in meetings:
        targets = {party_of[number] for number in needed}
        for source in {party_of[number] for number in waiters}:
            for target in targets:
                if relation != "meets":
                    arrows.add(Arrow(source, target, relation))
                elif source != target:  # it has no direction
                    arrows.add(Arrow(max(source, target), min(source, target), relation))
    picture.arrows = sorted(_without_implied(arrows))
    return picture
