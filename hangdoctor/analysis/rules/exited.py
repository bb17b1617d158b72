"""`exited`: a rank's process ended while others needed it."""

from collections.abc import Iterator

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.ends import End, crashed_engines, was_outlived
from hangdoctor.analysis.explanations import explain_ranks
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.ledgers import ledgers, pending_work
from hangdoctor.analysis.rules.outlasting import outlasting_draft
from hangdoctor.analysis.waits import Wait
from hangdoctor.model.diagnosis import Confidence
from hangdoctor.model.ranges import name_ranks

_SETTLED_S = 0.5  # a waiter may only be slow to wake


def _how(end: End) -> str:
    ending, error = end.rank.process.ending, end.rank.uncaught
    if error:
        return f"died of {error.type}"
    if end.how == "unknown" or ending is None:
        return "ended, with no status on record,"
    if end.how == "clean":
        return "exited with status 0" if ending.status == 0 else "finished its program"
    return f"exited with status {ending.status}" if end.how == "status" else f"was killed by {end.how}"


def _everyone_has_come(graph: WaitGraph, waits: list[Wait], end: End) -> bool:
    awaited = {number for missing in {wait.needs.missing for wait in waits} for number in missing}
    if all(number in graph.ends or number in graph.stopped or graph.is_blocked(number) for number in awaited):
        return True
    return end.rank.process.observed_ns - end.at_ns >= graph.job.snapshot.patience.stall_after_s * 1e9


def _draft(graph: WaitGraph, ends: list[End], waits: list[Wait]) -> Draft:
    culprits = sorted(end.rank.number for end in ends)
    how = _how(ends[0]) if len(culprits) == 1 else _how(ends[0]).replace("was ", "were ").replace(" its ", " their ")
    headline = f"{words.name_members(graph.job, culprits)} {how}"
    if waits:
        first = waits[0]
        inside = culprits[0] not in first.needs.missing
        needed = words.waited_in(first)
        if first.call.name in ("send", "recv") or not ends[0].rank.process.started_ns:  # or it has no history
            headline += f" while rank {first.rank.number} was in {needed}"
        else:
            headline += f" {'inside' if inside else 'before'} {needed}"
    confidence: Confidence = "likely" if ends[0].was_asked_to_stop or ends[0].how == "unknown" else "proven"
    group = waits[0].group if waits else None
    draft = Draft("exited", confidence, culprits, set(culprits), ends[0].at_ns, headline.rstrip(","), group=group)
    draft.explain(explain_ranks(graph.job, culprits, group, exited=True))
    if len(ends) > 1 and not any(end.rank.process.started_ns for end in ends):
        draft.culprits = []
        draft.evidence.append("Nothing shows which of them ended first, so none is blamed.")
    elif ends[0].is_contested:
        if len({_how(end) for end in ends}) > 1:
            draft.headline = f"{words.name_members(graph.job, culprits)} ended at about the same time"
        draft.culprits, draft.confidence = [], "likely"
        draft.evidence.insert(0, "The hosts' clocks cannot tell which process ended first, so none is blamed.")
    if followers := [number for number, end in graph.ends.items() if end.standing == "consequence"]:
        draft.evidence.append(words.sentence(f"{name_ranks(followers)} ended only as a result"))
    return draft


def _waits_on(graph: WaitGraph, ends: list[End]) -> list[Wait]:
    waits = graph.waits_on(end.rank.number for end in ends)
    return [wait for wait in waits if not wait.background]


def _was_serving(graph: WaitGraph, end: End) -> bool:
    """An engine needs each of its processes, whether or not anything waits for it on record."""
    job = graph.job
    if end.was_asked_to_stop or end.how == "status":
        return False
    if any(ledger.is_stalled for ledger in ledgers(job)):  # it was stuck before it ended, which says more
        return any(not member.has_ended for member in job.members.values()) and not job.snapshot.post_mortem
    if len(job.members) == 1:
        return bool(pending_work(job)) and not end.was_killed
    return pending_work(job) is not None and was_outlived(job, end)


def _engine_crashes(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    for end in crashed_engines(graph.job)[:1]:
        if not explained and not graph.crashed and _was_serving(graph, end):
            yield _draft(graph, [end], [])


def _crashes(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    # Of one that left no history, only a wait on it shows that it had not simply finished.
    ends = [graph.ends[number] for number in sorted(graph.crashed)]
    ends = [
        end
        for end in ends
        if end.rank.process.started_ns or any(not w.background for w in graph.waits_on([end.rank.number]))
    ]
    # A mismatch explains an abort or an exception, but not a kill from outside.
    if not ends or (graph.crashed & explained and not any(end.how == "SIGKILL" for end in ends)):
        return
    waits = _waits_on(graph, ends)
    took_others_down = sum(end.how != "clean" for end in graph.ends.values()) > 1
    is_needed = waits or took_others_down or _was_serving(graph, ends[0])
    if is_needed and _everyone_has_come(graph, waits, ends[0]):
        yield _draft(graph, ends, waits)


def _departures(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    def is_needed(end: End) -> bool:
        return any(
            (wait.failed or graph.age_s(wait) >= _SETTLED_S)
            and graph.ends.get(wait.rank.number, end).standing != "external"
            and (not wait.from_any_source or wait.needs.missing <= graph.ends.keys())
            for wait in graph.waits_on([end.rank.number])
            if not wait.background
        )

    left = (end for number, end in graph.ends.items() if end.standing == "clean" and number not in explained)
    ends = [end for end in left if not graph.waits[end.rank.number] and is_needed(end)]
    waits = _waits_on(graph, ends)
    if not ends or graph.crashed or not _everyone_has_come(graph, waits, ends[0]):
        return
    yield outlasting_draft(graph, waits[0]) or _draft(graph, ends, waits)


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    yield from _crashes(graph, explained)
    yield from _engine_crashes(graph, explained)
    yield from _departures(graph, explained)
