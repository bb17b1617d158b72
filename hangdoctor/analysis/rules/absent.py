"""`absent`: a live rank never issued what others wait in. During set-up the kind is `init`."""

from collections.abc import Iterator
from enum import Enum

from hangdoctor.analysis import activity, habits
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft, standing_frame
from hangdoctor.analysis.explanations import explain_ranks
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Rank
from hangdoctor.analysis.rules.outlasting import has_finished, outlasting_draft
from hangdoctor.analysis.waits import Wait
from hangdoctor.model.diagnosis import Kind
from hangdoctor.model.operations import LOADING
from hangdoctor.model.ranges import name_ranks
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S

_GLOO_DUMP = "gloo's dumps show no send or receive"
_NEXT_TIME = "A dump has no stacks. Next time, `hangdoctor attach` or `hangdoctor run` will show the line."


class Lateness(Enum):
    IN_TIME = "in time"
    IDLE = "idle"
    WARMING_UP = "warming up"
    UNCLEAR = "unclear"
    ABSENT = "absent"


def _claims_on(graph: WaitGraph, rank: Rank) -> list[Wait]:
    """The waits that this rank alone can be asked to end. A listener's is not one."""
    return [
        wait
        for wait in graph.earliest_on(rank.number)
        if not (wait.background and wait.is_parked) and not (wait.from_any_source and len(wait.needs.missing) > 1)
    ]


def _has_queued_it(graph: WaitGraph, rank: Rank) -> bool:
    queued = {(rank.groups.get(op.group), op.seq) for op in rank.process.operations if op.queued}
    waits = graph.earliest_on(rank.number) if queued else ()
    return any(wait.operation and (wait.group, wait.operation.seq) in queued for wait in waits)


def sinks(graph: WaitGraph) -> dict[int, list[Wait]]:
    """Live ranks that wait for nobody, with the waits on them. A listener thread does not count as waiting."""
    in_knots = {number for knot in graph.knots() for number in knot}
    found = {}
    for number, rank in graph.job.ranks.items():
        end = graph.ends.get(number)
        if number in graph.stopped or (end and end.standing in ("cause", "clean")) or graph.is_blocked(number):
            continue
        if graph.standstills(rank) or _has_queued_it(graph, rank):  # its host is not what is late
            continue
        if (not graph.waits[number] or number in in_knots) and (claims := _claims_on(graph, rank)):
            found[number] = claims
    return found


def _is_idle(wait: Wait) -> bool:
    return wait.is_parked or any(phase.idle for phase in wait.rank.process.phases)


def _everyone_is_parked(graph: WaitGraph, rank: Rank, claims: list[Wait]) -> bool:
    """A server's ranks also wait behind each other, but never in a reduction."""
    if not all(_is_idle(wait) for wait in claims if wait.rank is not rank):
        return False
    return all(_is_idle(wait) for number in graph.behind([rank.number]) for wait in graph.waits[number])


def _judge_parked(graph: WaitGraph, rank: Rank, wait: Wait) -> Lateness | None:
    process = rank.process
    pending = process.progress.pending if process.progress else None
    if any(phase.idle for phase in process.phases):
        return Lateness.IDLE
    if process.gil_held or has_finished(rank) or rank.uncaught:
        return None
    stack = rank.stack_for(wait.group)
    if wait.operation and habits.left_its_step(rank, stack, wait.rank, wait.operation):
        return None
    # If that input can never come, or work is pending meanwhile, it is a stall: no collective is to blame.
    if pending == 0 or activity.waits_for_input(graph.job, rank, wait.group):
        return Lateness.IDLE
    return None if process.stacks or pending or process.from_dump else Lateness.UNCLEAR


def _is_starting_up(wait: Wait) -> bool:
    operation = wait.operation
    if wait.group and wait.group.is_uncounted:  # with no history, only the kind of call hints at it
        return wait.call.name in LOADING
    seen_before = operation is not None and any(
        op.site == operation.site and op.name == operation.name for op in habits.before(wait.rank, operation)
    )
    seen_before = seen_before or wait.call.site in habits.left_out_sites(wait.rank)
    return not seen_before and not activity.has_reached_steady_state(wait.rank)


def judge(graph: WaitGraph, rank: Rank, claims: list[Wait]) -> Lateness:
    job = graph.job
    if any(map(graph.is_given_up, claims)):
        return Lateness.ABSENT
    if has_finished(rank) and any(wait.failed for wait in claims):  # its exit is about to tell more
        quiet_s = job.age_s(rank, max(rank.process.leaving_ns, activity.last_active_ns(rank, None)))
        return Lateness.IN_TIME if quiet_s < job.patience_s(rank) and not rank.has_ended else Lateness.ABSENT
    overdue = [wait for wait in claims if graph.is_overdue(wait, rank)]
    wait = (overdue or claims)[0]
    parked = _judge_parked(graph, rank, wait) if _everyone_is_parked(graph, rank, claims) else None
    if parked is Lateness.IDLE:
        return parked
    patience_s = job.patience_s(rank, wait.rank)
    if not overdue or job.age_s(rank, activity.last_active_ns(rank, wait.group)) < patience_s:
        return Lateness.IN_TIME
    budgeted = job.budget_s(rank) is not None
    if not budgeted and activity.is_busy(job, rank) and (activity.is_compiling(rank) or _is_starting_up(wait)):
        return Lateness.WARMING_UP
    # One that has just left its idle wait or its long phase starts afresh.
    excuse_has_ended = not budgeted and not activity.waits_for_input(job, rank, wait.group)
    if excuse_has_ended and rank.process.excused_ns and job.age_s(rank, rank.process.excused_ns) < patience_s:
        return Lateness.IN_TIME
    return parked or Lateness.ABSENT


def _headline(culprits: list[int], wait: Wait) -> str:
    who, what = name_ranks(culprits), words.numbered(wait.rank, wait.call)
    if wait.call.name in ("send", "recv"):
        return f"{who} never answered the {what} that rank {wait.rank.number} waits in{words.on_group(wait.group)}"
    return f"{who} never called {what}{words.on_group(wait.group)}"


def _draft(graph: WaitGraph, culprits: list[int], wait: Wait) -> Draft:
    job, first = graph.job, graph.job.ranks[culprits[0]]
    unsure = any(activity.may_wait_for_a_peer(job, job.ranks[n], wait.group) for n in culprits)
    # With no agent, a rank that runs may be sending and receiving unseen.
    thread = first.process.thread_of(first.stack_for(wait.group))
    unsure = unsure or bool(thread and thread.has_run and not first.process.heartbeat_ns)
    unsure = unsure or bool(graph.waits[first.number]) or wait.is_parked or not first.process.stacks
    kind: Kind = "absent" if wait.operation else "init"
    draft = Draft(
        kind,
        "likely" if unsure else "proven",
        culprits,
        set(culprits),
        wait.since_ns,
        _headline([number for number in culprits if number in wait.needs.missing] or culprits, wait),
    )
    if wait.needs.missing.intersection(culprits) and (elsewhere := set(culprits) - wait.needs.missing):
        draft.headline += f"; {words.do(elsewhere, 'holds')} up others in the same way"
    draft.group, draft.divergences = wait.group, [{wait.rank.number: wait.call}]
    places: dict[str, list[int]] = {}
    for number in culprits:
        frame = standing_frame(graph, job.ranks[number], wait.group)
        text = job.source_text(frame) if frame else ""
        if frame:
            places.setdefault(words.place(frame) + (f": `{text}`" if text else ""), []).append(number)
    draft.evidence = [words.sentence(f"{words.do(ranks, 'is', 'are')} at {place}") for place, ranks in places.items()]
    target = words.call_place(wait.rank, wait.call)
    draft.advice = [f"Find what keeps {name_ranks(culprits)} from reaching {target or wait.call.name}."]
    if first.process.from_dump:
        draft.advice.append(_NEXT_TIME)
        draft.evidence += [f"{_GLOO_DUMP}, so it may be waiting in one."] if _has_only_gloo_dump(first) else []
    elif not job.snapshot.watched_s:
        draft.advice[0] += " If it is only slow, raise --stall-after, or use hangdoctor.phase(name, timeout=...)."
    if wait.is_parked and not first.process.from_dump:
        draft.advice.append("If it only waits for work there, mark that with `with hangdoctor.idle():`.")
    if job.snapshot.post_mortem and not wait.failed and graph.age_s(wait) < SHORTEST_DEFAULT_STALL_S:
        draft.confidence = "possible"
        draft.evidence.append(
            f"The journals end {graph.age_s(wait):.0f} s into the wait, so it may only have been slow."
        )
    draft.explain(explain_ranks(job, culprits, wait.group))
    return draft


def _has_only_gloo_dump(rank: Rank) -> bool:
    return rank.process.from_dump and not any(view.on_device for view in rank.process.groups)


def _may_be_in_gloo(graph: WaitGraph, rank: Rank, late: dict[int, Wait]) -> bool:
    """Some other rank may be what it waits for, in a way that its dump cannot show."""
    if not _has_only_gloo_dump(rank):
        return False
    others = (number for number in range(graph.job.world_size) if number != rank.number)
    if len(late) > 1 or not all(map(graph.is_blocked, others)):
        return True
    last = rank.process.operations[-1:]
    in_subgroup = [op for op in last if len(rank.groups[op.group].members) < graph.job.world_size]
    return any(rank.groups[op.group].finished_by_any < (op.seq or 0) for op in in_subgroup)


def _tie(graph: WaitGraph, late: dict[int, Wait]) -> Draft:
    wait = min(late.values(), key=lambda wait: wait.since_ns)
    draft = Draft(
        "undecided", "possible", [], set(late), wait.since_ns, _headline(sorted(late), wait), group=wait.group
    )
    draft.evidence = [
        words.sentence(f"{words.do(late, 'waits')} for something that another rank may owe, so no rank is blamed")
    ]
    draft.advice = ["Read the lines at which the ranks stand, and look at the rank that should have served that wait."]
    draft.involved |= {number for number in graph.job.ranks if not graph.waits[number] and number not in graph.ends}
    draft.explain(explain_ranks(graph.job, sorted(late), wait.group))
    return draft


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    job = graph.job
    late = {
        number: claims[0]
        for number, claims in sinks(graph).items()
        if number not in explained and judge(graph, job.ranks[number], claims) is Lateness.ABSENT
    }
    if not explained and any(_may_be_in_gloo(graph, job.ranks[number], late) for number in late):
        tie = _tie(graph, late)
        tie.evidence = [
            f"{_GLOO_DUMP}, nor who is in a subgroup. So any of them may be waiting too, and none is blamed."
        ]
        tie.advice = [_NEXT_TIME]
        yield tie
        return
    # One that waits on a store or for input may only be waiting for the real culprit.
    for is_secondary in (activity.may_wait_for_a_peer, activity.waits_for_input):
        secondary = {n for n, wait in late.items() if is_secondary(job, job.ranks[n], wait.group)}
        if explained or len(secondary) < len(late):
            late = {number: wait for number, wait in late.items() if number not in secondary}
        elif is_secondary is activity.may_wait_for_a_peer and (
            len(late) > 1 or any(activity.waits_for_a_peer(job, job.ranks[n], w.group) for n, w in late.items())
        ):
            yield _tie(graph, late)
            return
    for in_setup in (True, False):
        waits = {number: wait for number, wait in late.items() if (wait.operation is None) == in_setup}
        if waits:
            first = min(waits.values(), key=lambda wait: wait.since_ns)
            if len(waits) > 1 and not waits.keys() <= first.needs.missing:
                first = next((w for w in graph.waits_on(waits) if waits.keys() <= w.needs.missing), first)
            yield outlasting_draft(graph, first) or _draft(graph, sorted(waits), first)
