"""`undecided`: ranks have waited too long for ranks of which nothing is known."""

from collections.abc import Iterator

from hangdoctor.analysis import activity
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.ends import is_communication_error
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.rules import lost_node
from hangdoctor.analysis.waits import Wait
from hangdoctor.model.diagnosis import Kind
from hangdoctor.model.ranges import name_ranks
from hangdoctor.model.snapshot import LONGEST_DEFAULT_STALL_S, SHORTEST_DEFAULT_STALL_S, Snapshot


def _a_rank_is_coming(snapshot: Snapshot) -> bool:
    spawned = (process for process in snapshot.processes if process.role == "helper" and process.target)
    return any(p.observed_ns - p.busy_ns < snapshot.patience.stall_after_s * 1e9 for p in spawned)


def _is_stuck(graph: WaitGraph, wait: Wait, is_coming: bool) -> bool:
    """A parked rank whose source is out of sight may well be idle."""
    if (
        not wait.needs.unknown
        or wait.needs.missing
        or wait.background
        or (wait.group and wait.group.shows_only_waiting)
    ):
        return False
    if wait.rank.process.from_dump:  # torch writes one when it gives up
        return graph.is_overdue(wait)
    if wait.failed:
        end = graph.ends.get(wait.rank.number)
        return end is not None and end.standing == "consequence"
    # Nothing shows whether a rank on another node, or one that has no journal yet, is still starting up.
    snapshot = graph.job.snapshot
    grace_s = SHORTEST_DEFAULT_STALL_S if snapshot.patience.chosen_by_user else LONGEST_DEFAULT_STALL_S
    may_be_starting = wait.operation is None and not snapshot.watched_s and not snapshot.post_mortem
    if wait.is_parked or (may_be_starting and (is_coming or graph.age_s(wait) < grace_s)):
        return False
    return graph.is_overdue(wait)


def _from_waits(graph: WaitGraph, stuck: list[Wait]) -> Draft:
    first = stuck[0]
    waiters = {wait.rank.number for wait in stuck}
    unknown = {number for needed in {wait.needs.unknown for wait in stuck} for number in needed if number >= 0}
    unseen = unknown - graph.job.ranks.keys()
    verb = f"{name_ranks(waiters)} failed" if first.failed else words.do(waiters, "waits")
    headline = f"{verb} in {words.waited_in(first)}"
    kind: Kind = "undecided" if first.operation else "init"
    draft = Draft(kind, "possible", [], waiters, first.since_ns, headline, group=first.group)
    if unseen:
        draft.headline += f", and nothing is known of {name_ranks(unseen)}"
        unwatched = "ended, or of unknown rank" if graph.job.snapshot.watched_s else "or without the agent"
        draft.evidence = [
            f"There is no trace of {name_ranks(unseen)} here: on another node, never started, {unwatched}."
        ]
        draft.advice = ["Look at the node that should run them, and check that they were started."]
        if first.rank.process.from_dump:
            draft.evidence = [f"There is no dump of {name_ranks(unseen)}. A rank that has died or frozen writes none."]
            draft.advice = ["Look for their dumps on the other nodes. If there are none, read those ranks' logs first."]
    else:
        draft.evidence = ["The group's members or positions are not on record, so the ranks cannot be compared."]
        draft.advice = ["Compare the stacks in the bundle: the rank that stands elsewhere is the one to look at."]
        if first.rank.process.from_dump:
            draft.advice = [
                "Give the job's logs as well. Next time, `hangdoctor attach` or `run` will show the stacks."
            ]
    return draft


def _all_wait_unseen(graph: WaitGraph) -> Draft | None:
    """With no agent, gloo's isend and irecv leave no trace but a line that waits."""
    job = graph.job
    threads = [rank.process.thread_of(rank.stack(0)) for rank in job.ranks.values()]
    is_whole = 1 < len(job.ranks) == job.world_size and not any(thread is None or thread.has_run for thread in threads)
    if not (
        job.snapshot.watched_s and is_whole and all(activity.waits_for_a_peer(job, r, None) for r in job.ranks.values())
    ):
        return None
    draft = Draft("undecided", "possible", [], set(job.ranks), 0, "every rank waits for a peer, and none is running")
    draft.evidence = ["What they wait for is not on record, as with isend and irecv on gloo."]
    draft.advice = ["Check that each receive has its send. Under `hangdoctor run`, both are recorded."]
    return draft


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    if explained or graph.crashed:
        return
    is_coming = _a_rank_is_coming(graph.job.snapshot)
    if stuck := sorted((w for w in graph.all_waits() if _is_stuck(graph, w, is_coming)), key=lambda w: w.since_ns):
        yield _from_waits(graph, stuck)
        return
    if draft := lost_node.behind_a_cut(graph) or _all_wait_unseen(graph):
        yield draft
        return
    failed = [
        (end, error)
        for end in graph.ends.values()
        if end.standing == "consequence" and (error := end.rank.uncaught) and is_communication_error(error)
    ]
    if failed and len(graph.ends) == len(graph.job.ranks) > 1:
        end, error = failed[0]
        headline = f"the job ended after a communication error on rank {end.rank.number}, whose cause is not on record"
        draft = Draft("undecided", "possible", [], {end.rank.number}, end.at_ns, headline)
        draft.evidence = [f"Rank {end.rank.number} got {words.error_words(error)}."]
        draft.advice = ["The rank that reports such an error is usually a victim. Read the other ranks' logs."]
        yield draft
