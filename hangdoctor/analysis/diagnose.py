"""Runs the rules over a snapshot."""

from collections.abc import Iterator

from hangdoctor.analysis import activity, calm_dumps, decisions, device_evidence, logs, ras
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.aftermath import aftermath
from hangdoctor.analysis.drafts import Draft, finish
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job
from hangdoctor.analysis.ledgers import Ledger, ledgers, pending_work
from hangdoctor.analysis.rules import (
    absent,
    deadlock,
    device,
    exited,
    frozen,
    init,
    link_mismatch,
    lost_node,
    mismatch,
    slowdown,
    stall,
    straggler,
    transport,
    undecided,
)
from hangdoctor.analysis.rules.absent import Lateness
from hangdoctor.model.diagnosis import Diagnosis, State
from hangdoctor.model.heap import collector_paused
from hangdoctor.model.ranges import name_ranks
from hangdoctor.model.snapshot import Snapshot

# Each rule is told which ranks the earlier ones have explained, so a cause outranks what it leads to.
_RULES = (
    init,
    mismatch,
    link_mismatch,
    exited,
    frozen,
    deadlock,
    absent,
    device,
    lost_node,
    transport,
    undecided,
    stall,
)
_JUST_NOW_S = 1.0
_MAX_NAMED = 16
_MAX_FINDINGS = 32
_REMARKS = {
    Lateness.IDLE: ("waits", "for work, and the ranks behind it for a command"),
    Lateness.WARMING_UP: ("keeps", "others waiting, but is still busy with start-up or compilation"),
    Lateness.UNCLEAR: (
        "keeps",
        "others in a broadcast or receive; with no stack, idle cannot be told from stuck",
    ),
}


def _drafts(graph: WaitGraph) -> list[Draft]:
    drafts: list[Draft] = []
    explained: set[int] = set()
    for rule in _RULES:
        found = list(rule.find(graph, explained))
        if found[_MAX_FINDINGS:]:  # one fault in each of a large job's replicas
            rest = {number for draft in found[_MAX_FINDINGS:] for number in draft.involved}
            if any(draft.holds_up_job for draft in found[_MAX_FINDINGS:]):
                explained |= rest | graph.behind(rest)
            said = f"{len(found) - _MAX_FINDINGS:,} more findings of this kind, on {name_ranks(rest)}, are not listed."
            found[0].evidence.append(said)
            del found[_MAX_FINDINGS:]
        drafts += found
        for draft in found:
            decisions.add_to(draft, graph.job)
            device_evidence.add_to(draft, graph)
            ras.add_to(draft, graph)
            lost_node.add_to(draft, graph.job)
            if draft.holds_up_job:
                explained |= draft.involved | graph.behind(draft.involved)
    return sorted(drafts, key=lambda draft: draft.onset_ns)


def _fault_state(graph: WaitGraph, drafts: list[Draft]) -> State:
    died = any(end.standing in ("cause", "consequence") for end in graph.ends.values())
    hangs = any(draft.holds_up_job and draft.kind != "exited" for draft in drafts)
    died = died or {member.has_ended for member in graph.job.members.values()} == {True}
    still_waits = any(not wait.rank.has_ended and not wait.failed for wait in graph.all_waits())
    return "hung" if (still_waits and any(d.holds_up_job for d in drafts)) or (hangs and not died) else "failed"


def _standing_still(graph: WaitGraph) -> set[int]:
    """Live ranks that were not seen to move, and that do not just wait for one that was."""
    live = {number: rank for number, rank in graph.job.ranks.items() if not rank.has_ended}
    moving = {number for number, rank in live.items() if activity.was_seen_moving(graph.job, rank)}
    return live.keys() - moving - {number for number in graph.behind(moving) if graph.waits[number]}


def _glimpsed(graph: WaitGraph, judged: dict[Lateness, list[int]]) -> Iterator[str]:
    """`attach` has seen only a moment of the job, so it also says what it could not settle."""
    job = graph.job
    still = _standing_still(graph)
    late = sorted(still.intersection(judged.get(Lateness.IN_TIME, ())))
    if graph.stopped:
        yield words.sentence(
            f"{words.name_members(job, graph.stopped)} {'is' if len(graph.stopped) == 1 else 'are'} stopped; "
            "`kill -CONT` resumes a process"
        )
    elif late:
        yield (
            f"{words.do(late, 'keeps').capitalize()} others waiting, but not yet for the "
            f"{job.patience_s(job.ranks[late[0]]):.0f} s that this job's settings or its earlier "
            "waits at that call allow. Attach again after that."
        )
    elif still and not judged:
        yield f"No operation of {name_ranks(still)} was seen to finish in {job.snapshot.watched_s:g} s."


def _by_the_count(
    graph: WaitGraph, counted: list[Ledger], remarks: list[str], judged: dict[Lateness, list[int]]
) -> Diagnosis:
    """A count of pending work settles what stacks and CPU use only hint at."""
    job, first, served = graph.job, counted[0], graph.job.snapshot.served
    if first.is_stalled and stall.gauge_is_stale(job, first):
        stale = f"{words.capital(first.name)} show work pending, but every process waits for work: the gauge is stale."
        return Diagnosis(state="idle", remarks=[*remarks, stale])
    if job.snapshot.watched_s and graph.stopped:
        return Diagnosis(state="unknown", remarks=[*remarks, *_glimpsed(graph, judged)])
    if served and served.silent_s > 0:
        silence = f"The endpoint has not answered for {served.silent_s:.0f} s."
        return Diagnosis(state="unknown", remarks=[*remarks, silence])
    if job.snapshot.watched_s and first.stalled_s >= job.snapshot.watched_s:
        doubt = (
            f"Work is pending and none got done for {first.stalled_s:.0f} s, of the {first.patience_s:.0f} s allowed."
        )
        return Diagnosis(state="unknown", remarks=[*remarks, doubt])
    is_working = any(
        ledger.member and job.age_s(ledger.member, ledger.progress.advanced_ns) < _JUST_NOW_S for ledger in counted
    )
    return Diagnosis(state="healthy" if pending_work(job) or is_working else "idle", remarks=remarks)


def _with_pace(job: Job, calm: Diagnosis) -> Diagnosis:
    slow = [] if job.snapshot.post_mortem else list(slowdown.find(job))
    late = [] if calm.state == "idle" else list(straggler.find(job))
    return Diagnosis(state="slow" if slow else calm.state, findings=slow + late, remarks=calm.remarks)


def _calm(graph: WaitGraph) -> Diagnosis:
    judged: dict[Lateness, list[int]] = {}
    for number, claims in absent.sinks(graph).items():
        judged.setdefault(absent.judge(graph, graph.job.ranks[number], claims), []).append(number)
    remarks = [
        words.sentence(f"{words.do(judged[lateness], verb)} {rest}")
        for lateness, (verb, rest) in _REMARKS.items()
        if lateness in judged
    ]
    if Lateness.UNCLEAR in judged:
        return Diagnosis(state="unknown", remarks=remarks)
    live = [rank for rank in graph.job.ranks.values() if not rank.has_ended]
    all_wait_for_input = bool(live) and all(activity.waits_for_input(graph.job, rank) for rank in live)
    idle = all_wait_for_input or (Lateness.IDLE in judged and Lateness.IN_TIME not in judged)
    if counted := [ledger for ledger in ledgers(graph.job) if ledger.progress.pending is not None]:
        return _by_the_count(graph, counted, remarks, judged)
    if graph.job.snapshot.watched_s and not idle and _standing_still(graph):
        return Diagnosis(state="unknown", remarks=[*remarks, *_glimpsed(graph, judged)])
    return Diagnosis(state="idle" if idle else "healthy", remarks=remarks)


@collector_paused()
def diagnose(snapshot: Snapshot) -> Diagnosis:
    graph = WaitGraph(job := Job(snapshot))
    diagnosis = _judge(graph)
    unknown = [f"{member.process.pid}{member.on_host}" for member in job.engines if member.process.role == "rank"]
    if unknown and len(snapshot.ranks) > 1:
        unknown[_MAX_NAMED:] = [f"and {len(unknown) - _MAX_NAMED} more"] if unknown[_MAX_NAMED:] else []
        diagnosis.remarks.append(f"Nothing tells the rank of pid {', '.join(unknown)}.")
    diagnosis.remarks += aftermath(job.snapshot)
    return logs.conclude(graph, diagnosis)


def _judge(graph: WaitGraph) -> Diagnosis:
    job = graph.job
    if not job.ranks and not job.snapshot.served and not any(e.process.heartbeat_ns for e in job.engines):
        stopped = _glimpsed(graph, {})
        return Diagnosis(
            state="unknown", remarks=[*stopped, "No process here has a rank, so there is nothing to compare."]
        )
    if job.is_mixed:
        return Diagnosis(
            state="unknown", remarks=["Several jobs are mixed here, and their ranks cannot be told apart."]
        )
    drafts = _drafts(graph)
    if not drafts and all(rank.process.from_dump for rank in job.ranks.values()) and job.ranks:
        return Diagnosis(state="unknown", remarks=list(calm_dumps.remarks(graph)))
    if not drafts:
        return _with_pace(job, _calm(graph))
    return Diagnosis(state=_fault_state(graph, drafts), findings=[finish(graph, draft) for draft in drafts])


def is_compiling(snapshot: Snapshot) -> bool:
    job = Job(snapshot)
    return any(activity.is_compiling(member) and activity.is_busy(job, member) for member in job.members.values())


def excused_pids(snapshot: Snapshot) -> set[int]:
    """The ranks that have a good reason to be silent right now."""
    job = Job(snapshot)
    return {
        rank.process.pid
        for rank in job.ranks.values()
        if activity.waits_for_input(job, rank) or (activity.is_compiling(rank) and activity.is_busy(job, rank))
    }
