"""Ranks wait for a node that has fallen silent. It may be dead or cut off, or have lost only its coordinator."""

from collections.abc import Iterator

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.ends import timed_out
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job
from hangdoctor.analysis.waits import Wait
from hangdoctor.model.nodes import Silence
from hangdoctor.model.operations import needs_everyone
from hangdoctor.model.ranges import name_ranks

_LAST_WORD_S = 2.0  # a node's last word may come this long before its end, and longer in a large job
_RANKS_A_SECOND = 2048
_NAMED = 4
_LINKS = "Check the switches, routes and firewalls between those nodes."
_ITS_OWN_PART = "run `hangdoctor attach` there, or fetch its part, and give both bundles to `hangdoctor analyze`."


def _name(silence: Silence) -> str:
    return f"node {silence.host} ({name_ranks(silence.ranks)})" if silence.ranks else f"node {silence.host}"


def _names(silences: list[Silence]) -> str:
    rest = f" and {len(silences) - _NAMED} more" if len(silences) > _NAMED else ""
    return ", ".join(map(_name, silences[:_NAMED])) + rest


def _lost(job: Job) -> list[Silence]:
    """One for each node that left no part, on the word of a node that heard it directly where there is one."""
    unseen = [s for s in job.snapshot.silences if s.ranks and job.ranks.keys().isdisjoint(s.ranks)]
    best_last = sorted(unseen, key=lambda s: (not s.was_relayed, s.knock != "not tried", s.heard_by))
    return sorted({silence.ranks: silence for silence in best_last}.values(), key=lambda silence: silence.ranks)


def _ranks_went_on(job: Job, silence: Silence) -> bool:
    """Collectives that need its ranks were entered and finished well after its last word."""
    within_ns = (silence.lasted_s - _LAST_WORD_S - job.world_size / _RANKS_A_SECOND) * 1e9
    return any(
        op.state == "finished"
        and needs_everyone(op)
        and job.ranks[number].process.observed_ns - op.entered_ns < within_ns
        for group in job.groups
        if within_ns > 0 and not set(silence.ranks).isdisjoint(group.members)
        for number, history in group.collectives.items()
        for op in history.values()
        if op.from_python  # gloo's recorder retires a failed operation like any other
    )


def _is_held_up(graph: WaitGraph, wait: Wait, gone: set[int]) -> bool:
    """A parked rank may be idle, unless its source's machine is out of reach."""
    if wait.background or wait.needs.missing:
        return False
    return wait.failed or (graph.is_overdue(wait) and (not wait.is_parked or not gone.isdisjoint(wait.needs.unknown)))


def _reading(job: Job, silence: Silence) -> str:
    said = f"{_name(silence)} fell silent"
    if silence.failed:
        return f"{said}; by its last word, {name_ranks(silence.failed)} had failed"
    if _ranks_went_on(job, silence):
        return f"{said}, and its ranks went on after that, so only its coordinator was lost"
    meaning = {
        "refused": "Its machine answers and its coordinator is gone",
        "answered": "Its coordinator exists, but is stopped or cannot reach the others",
        "unanswered": "Its machine does not answer. It is down or cut off, and from here those look the same",
        "not tried": "Nothing shows whether its machine, its link or only its coordinator has failed",
    }
    return f"{said}. {meaning[silence.knock]}"


def _has_died(job: Job, silence: Silence, stuck: list[Wait]) -> bool:
    """Its machine has closed the coordinator's port and the ranks' connections at one stroke."""
    were_dropped = any(wait.failed and not timed_out(wait.rank) for wait in stuck)
    return silence.knock == "refused" and were_dropped and not silence.failed and not _ranks_went_on(job, silence)


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    job = graph.job
    lost = [silence for silence in _lost(job) if not silence.was_relayed]
    if not lost or explained or graph.crashed:
        return
    ranks = {number for silence in lost for number in silence.ranks}
    gone = {number for silence in lost if silence.knock == "unanswered" for number in silence.ranks}
    waits = graph.all_waits()
    awaiting = {unknown for unknown in {wait.needs.unknown for wait in waits} if not ranks.isdisjoint(unknown)}
    stuck = [wait for wait in waits if wait.needs.unknown in awaiting and _is_held_up(graph, wait, gone)]
    if not stuck:
        return
    first, waiters = min(stuck, key=lambda wait: wait.since_ns), {wait.rank.number for wait in stuck}
    call = words.waited_in(first)
    verb = f"{name_ranks(waiters)} failed" if first.failed else words.do(waiters, "waits")
    draft = Draft("undecided", "possible", [], waiters, first.since_ns, "", group=first.group)
    draft.evidence = [words.sentence(_reading(job, silence)) for silence in lost[:_NAMED]]
    if len(lost) == 1 and _has_died(job, lost[0], stuck):
        draft.headline = f"the processes of {_name(lost[0])} are gone, and {verb} in {call}"
        draft.advice = [
            f"Read the scheduler's log and the kernel's on {lost[0].host}: pre-emption, eviction or memory."
        ]
        if len(job.ranks) + len(ranks) == job.world_size:
            draft.kind, draft.confidence, draft.unseen_culprits = "exited", "likely", sorted(ranks)
        else:
            draft.evidence.append("Other nodes are out of sight too, and one of them may have gone first.")
            draft.advice.insert(0, "Give the bundles of all nodes to `hangdoctor analyze`.")
    else:
        draft.headline = f"{verb} in {call}, and {_names(lost)} fell silent"
        draft.advice = [f"Check {lost[0].host} and its link. If it is up, {_ITS_OWN_PART}"]
    yield draft


def _cuts(job: Job) -> list[tuple[str, ...]]:
    """A node that was alive, and that another could not reach, shows where the network failed."""
    alive = (s for s in job.snapshot.silences if s.knock == "unanswered" and not job.ranks.keys().isdisjoint(s.ranks))
    return sorted({tuple(sorted((silence.host, silence.heard_by))) for silence in alive})


def behind_a_cut(graph: WaitGraph) -> Draft | None:
    """Ranks that use the CPU are taken to be moving data, but not over a link that is known to be down."""
    waits = graph.all_waits() if _cuts(graph.job) else []
    inside = (w for w in waits if w.operation and not (w.background or w.needs.unknown or graph.needed_by(w)))
    if not (stuck := [wait for wait in inside if graph.is_overdue(wait)]):
        return None
    first, involved = min(stuck, key=lambda wait: wait.since_ns), {wait.rank.number for wait in stuck}
    headline = f"every rank entered {words.waited_in(first)}, and it never finished"
    return Draft("transport", "likely", [], involved, first.since_ns, headline, group=first.group, advice=[_LINKS])


def add_to(draft: Draft, job: Job) -> None:
    if not job.snapshot.silences:
        return
    cuts = _cuts(job)
    if cuts and draft.kind in ("transport", "init") and not draft.culprits:
        one, other = cuts[0]
        more = f", and {len(cuts) - 1} more" if cuts[1:] else ""
        draft.headline += f"; the link between nodes {one} and {other} is cut{more}"
        draft.evidence.insert(0, f"Nodes {one} and {other} are both up, and a connection between them got no answer.")
    elif (lost := _lost(job)) and lost[0].host not in draft.headline:
        draft.evidence.append(f"Nothing was heard from {_names(lost)}.")
