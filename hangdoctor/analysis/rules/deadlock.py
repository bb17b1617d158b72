"""`deadlock`: ranks wait for each other, across groups or in sends and receives."""

from collections.abc import Hashable, Iterator
from functools import cache
from itertools import islice

from hangdoctor.analysis import habits
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.explanations import explain_ranks
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import SharedGroup
from hangdoctor.analysis.rules.mismatch import only_the_latest
from hangdoctor.analysis.waits import Wait
from hangdoctor.model.operations import POINT_TO_POINT, Operation
from hangdoctor.model.ranges import name_ranks

_MAX_PEERS = 32
_MAX_LINES = 7


def _departing_from_peers(graph: WaitGraph, operations: dict[int, Operation]) -> list[int]:
    """Measures each rank of the cycle against the ranks outside it that have had the same role."""
    job = graph.job

    @cache
    def outsiders(group: SharedGroup | None) -> list[int]:
        return list(islice((n for n in (group.views if group else job.ranks) if n not in operations), _MAX_PEERS))

    verdicts: dict[int, bool | None] = {}
    for number, operation in operations.items():
        rank = job.ranks[number]
        # In a large job, those that share its smallest groups are the likeliest to have its role.
        groups = sorted(rank.groups.values(), key=lambda group: len(group.views))
        peers = list(dict.fromkeys(peer for group in (*groups, None) for peer in outsiders(group)))[:_MAX_PEERS]
        verdicts[number] = None
        for peer in peers:
            if (follows := habits.follows_peer(rank, operation, job.ranks[peer])) is not None:
                verdicts[number] = follows
            if follows:
                break
        if verdicts[number] is None:
            return []
    return habits.departing(verdicts)


def _blame(graph: WaitGraph, waits: dict[int, Wait]) -> tuple[list[int], str]:
    job = graph.job
    if raised := [n for n, wait in waits.items() if habits.new_exception(wait.rank, wait.call)]:
        return (raised, "raised an exception") if len(raised) < len(waits) else ([], "")
    operations = {number: wait.operation for number, wait in waits.items() if wait.operation}
    if len(operations) < len(waits):
        return [], ""
    own = {number: habits.keeps_own_order(job.ranks[number], op) for number, op in operations.items()}
    by_peers, by_habit = _departing_from_peers(graph, operations), habits.departing(own)
    if by_peers:
        contradicted = by_habit not in ([], by_peers) or any(own[number] for number in by_peers)
        return ([], "") if contradicted else (by_peers, "took another order than the other ranks")
    return by_habit, "took another order than in earlier steps"


def _differing_tags(waits: dict[int, Wait]) -> str | None:
    for sender, wait in waits.items():
        send = wait.operation
        other = waits.get(send.peer) if send and send.name == "send" and send.peer is not None else None
        receive = other.operation if other and other.group is wait.group else None
        if send and receive and receive.name == "recv" and receive.peer == sender and receive.tag != send.tag:
            return f"Rank {sender} sends with tag {send.tag}, and rank {send.peer} receives with tag {receive.tag}."
    return None


def _draft(graph: WaitGraph, cycle: set[int], is_closed: bool) -> Draft | None:
    waits = {}
    for number in sorted(cycle):
        inside = [
            wait for wait in graph.waits[number] if not wait.background and not cycle.isdisjoint(wait.needs.missing)
        ]
        if not inside or not (graph.is_overdue(inside[0]) or inside[0].rank.has_ended):
            return None
        waits[number] = inside[0]
    if not any(map(graph.is_overdue, waits.values())):
        return None
    culprits, reason = _blame(graph, waits) if is_closed else ([], "")
    # The first divergence is the operation that the culprit should have been in.
    blamed = set(culprits)
    first = next((w for w in waits.values() if not blamed.isdisjoint(w.needs.missing)), waits[min(cycle)])
    names = " and ".join(dict.fromkeys(wait.call.name for wait in waits.values()))
    headline = f"{name_ranks(cycle)} wait for each other in {names}"
    if culprits:
        headline += f"; {name_ranks(culprits)} {reason}"
    onset_ns = min(wait.since_ns for wait in waits.values())
    divergence = {first.rank.number: first.call}
    draft = Draft("deadlock", "likely" if culprits else "proven", culprits, cycle, onset_ns, headline, [divergence])
    alike: dict[Hashable, list[Wait]] = {}
    for number, wait in waits.items():
        alike.setdefault(wait.meeting if len(waits) > _MAX_LINES else number, []).append(wait)
    draft.evidence = [
        f"{words.capital(words.do((other.rank.number for other in same), 'waits'))} "
        f"for {name_ranks(wait.needs.missing & cycle)} in "
        f"{words.waited_in(wait)}{words.called_from(wait.rank, wait.call)}."
        for same in list(alike.values())[:_MAX_LINES]
        for wait in same[:1]
    ]
    if len(alike) > _MAX_LINES:
        draft.evidence.append(f"And {len(alike) - _MAX_LINES} more like these.")
    if not culprits:
        draft.evidence.insert(0, "No rank departs from its peers or from its own earlier steps, so none is blamed.")
    if shortened := only_the_latest(graph.job, *(culprits[:1] or [first.rank.number]), min(cycle)):
        draft.evidence.insert(int(not culprits), shortened)
    if tags := _differing_tags(waits):
        draft.evidence.insert(0, tags)
        draft.advice = ["Give a send and its receive the same tag, or post them in the same order."]
    elif all(wait.call.name in POINT_TO_POINT for wait in waits.values()):
        draft.advice = [
            "Post sends and receives together with batch_isend_irecv, or let every second rank receive first."
        ]
    else:
        draft.advice = ["Ranks that share several groups must use them in the same order, and skip none."]
    draft.explain(explain_ranks(graph.job, culprits, None))
    return draft


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    knots = graph.knots()
    cycles = graph.cycles()
    # Ranks that receive from any source are stuck only if all of their sources are.
    in_cycles, in_knots = set[int]().union(*cycles), set[int]().union(*knots)
    cycles += [knot for knot in knots if knot.isdisjoint(in_cycles)]
    for cycle in cycles:
        is_closed = cycle <= in_knots
        if explained.isdisjoint(cycle) and (draft := _draft(graph, cycle, is_closed)):
            yield draft
