"""`stall`: work is pending and none gets done, and no collective explains it."""

from collections.abc import Iterator

from hangdoctor.analysis import activity, suspects
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.explanations import explain_ranks
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.analysis.ledgers import Ledger, ledgers, pending_work
from hangdoctor.analysis.suspects import Suspicion
from hangdoctor.model.layers import user_frame
from hangdoctor.model.snapshot import LONGEST_DEFAULT_STALL_S

_REAL_WAIT_S = 1.0
_MAX_TASKS = 3


def _draft(graph: WaitGraph, symptom: str, lasted_s: float, suspicion: Suspicion | None) -> Draft:
    job = graph.job
    culprits = [member.number for member in suspicion.members] if suspicion else []
    headline = f"{words.name_members(job, culprits)} {suspicion.what}; {symptom}" if suspicion else symptom
    now_ns = max((member.now_ns for member in job.members.values()), default=0)
    confidence = suspicion.confidence if suspicion else "likely"
    draft = Draft("stall", confidence, culprits, set(job.members), now_ns - int(lasted_s * 1e9), headline)
    draft.lasted_s = lasted_s
    draft.explain([*(suspicion.explanations if suspicion else ()), *explain_ranks(job, culprits, None, in_step=False)])
    return draft


def _another_rule_will_tell(graph: WaitGraph, ledger: Ledger) -> bool:
    """A wait or a stop that began just after the last progress is not overdue yet, and says more."""
    waits = (wait for wait in graph.all_waits() if not wait.background and not graph.is_overdue(wait))
    is_coming = graph.stopped or any(graph.age_s(wait) >= _REAL_WAIT_S for wait in waits)
    return bool(is_coming) and ledger.stalled_s < 2 * ledger.patience_s and not graph.job.snapshot.post_mortem


def _is_warming_up(job: Job, ledger: Ledger) -> bool:
    busy = [member for member in job.members.values() if activity.is_busy(job, member)]
    if any(map(activity.is_compiling, busy)):
        return True
    # The first step of all may load and tune. A loop that reports that it has done nothing is past that.
    has_begun = ledger.member is None or any(other.progress.advanced_ns for other in ledgers(job))
    is_loading = any(not suspects.is_looping(job, member) for member in busy)
    return not has_begun and is_loading and ledger.stalled_s < LONGEST_DEFAULT_STALL_S


def gauge_is_stale(job: Job, ledger: Ledger) -> bool:
    """Metrics say that work is pending, and every process stands where a plugin knows it to be idle."""
    served, members = job.snapshot.served, [m for m in job.members.values() if not m.process.front_end]
    if ledger.member or not served or served.silent_s > 0 or not members:
        return False
    return all(any(s.idle for s in m.process.stacks) and not m.process.stopped_by for m in members)


def _tasks(member: Rank) -> Iterator[str]:
    waiting = [(task, frame) for task in member.process.tasks if not task.error and (frame := user_frame(task.frames))]
    if places := [f"{task.count} at {words.place(frame)}" for task, frame in waiting[:_MAX_TASKS]]:
        more = ", and more in the bundle" if len(waiting) > _MAX_TASKS else ""
        yield f"The asyncio tasks of {member.name} wait: {', '.join(places)}{more}."


def _without_culprit(graph: WaitGraph, draft: Draft, live: list[Rank]) -> None:
    job = graph.job
    if looping := [member.number for member in live if suspects.is_looping(job, member)]:
        draft.evidence.append(
            f"The loop of {words.name_members(job, looping)} keeps turning and produces nothing. "
            "CPU use and collectives that complete are not progress."
        )
        draft.advice.append(
            "Look at what the scheduler waits to admit: a request that can never fit, or capacity that is never freed."
        )
    elif live and all(activity.waits_for_input(job, member) for member in live):
        draft.evidence.append("Every process waits for input, so a request or a wake-up was lost on its way.")
        draft.advice.append("If the pending count is merely out of date, report pending=0 before waiting for work.")
    else:
        draft.advice.append("Compare the stacks: look first at the process that stands apart from its peers.")
    draft.evidence.append("Nothing shows which process is at fault, so none is blamed.")


def _with_pending_work(graph: WaitGraph, ledger: Ledger) -> Draft:
    job, pending = graph.job, ledger.progress.pending or 0
    members = [member for member in job.members.values() if not member.has_ended or job.snapshot.post_mortem]
    members = members or list(job.members.values())
    advancing = {m for m in members if (p := m.process.progress) and job.age_s(m, p.advanced_ns) < ledger.patience_s}
    symptom = f"{words.count(pending, 'request')} pending, and no work done for {ledger.stalled_s:.0f} s"
    present = set(members)
    left = [rank for rank in job.ranks.values() if rank.has_ended and rank not in present]
    suspicion = suspects.find_suspects(graph, [member for member in members if member not in advancing])
    served = None if ledger.member else job.snapshot.served
    silent_s = served.silent_s if served else 0.0
    if silent_s > ledger.stalled_s - ledger.patience_s:  # what it got done meanwhile is unknown
        suspicion = None
        symptom = f"the server stopped answering with {words.count(pending, 'request')} pending"
    left += [engine for engine in job.engines if engine.has_ended and served]
    if left and (served or not suspicion):
        suspicion = Suspicion(left, "possible", "ended")
    draft = _draft(graph, symptom, ledger.stalled_s, suspicion)
    if suspicion and suspicion.members is left:
        draft.kind = "exited"
    draft.figures = {"pending": pending, "done": ledger.progress.done}
    draft.evidence.append(
        f"According to {ledger.name}, {words.count(ledger.progress.done, 'unit')} of work got done before that."
    )
    if ledger.member and ledger.member.has_ended:
        draft.evidence += [found.evidence for found in explain_ranks(job, [ledger.member.number], None, exited=True)]
    if silent_s:
        draft.evidence.append(f"The endpoint has not answered for {silent_s:.0f} s.")
        draft.confidence = draft.confidence if suspicion else "possible"
    if suspicion is None:
        _without_culprit(graph, draft, members)
    for member in suspicion.members if suspicion else filter(None, [ledger.member]):
        draft.evidence += _tasks(member)
    if ledger.member and not job.snapshot.watched_s:
        draft.advice.append(
            "If one step may take this long, raise --stall-after or use hangdoctor.phase(name, timeout=...)."
        )
    draft.advice = draft.advice or ["Start from the stacks below; the bundle has those of every thread."]
    return draft


def _past_budget(graph: WaitGraph) -> Draft | None:
    job, overdue = graph.job, []
    for member in (m for m in job.members.values() if not m.has_ended and not graph.waits[m.number]):
        for phase in member.process.phases[-1:]:
            budget_s = job.snapshot.patience.budget(member.process.phases)
            lasted_s = min(job.age_s(member, phase.since_ns), activity.quiet_s(job, member))
            if budget_s and lasted_s >= budget_s and not phase.idle:
                overdue.append((member, phase, budget_s, lasted_s))
    if not overdue or any(not graph.is_overdue(wait) for wait in graph.waits_on(m.number for m, *_ in overdue)):
        return None
    _, phase, budget_s, lasted_s = overdue[0]
    who = words.name_members(job, [member.number for member, *_ in overdue])
    symptom = f'phase "{phase.name}" of {who} has overrun its budget of {budget_s:g} s'
    draft = _draft(graph, symptom, lasted_s, suspects.find_suspects(graph, list(job.members.values())))
    draft.advice.append("If the phase may take this long, raise its timeout.")
    return draft


def _in_silence(graph: WaitGraph) -> Draft | None:
    """With no count to go by, only a wait that cannot end tells a stall from an idle server."""
    job = graph.job
    live = [member for member in job.members.values() if not member.has_ended and not member.process.leaving_ns]
    quiet_s = min((activity.quiet_s(job, member) for member in live), default=0.0)
    if quiet_s < job.snapshot.patience.stall_after_s or pending_work(job) is not None:
        return None
    stuck = [
        member
        for member in live
        if not any(phase.idle for phase in member.process.phases)
        and (
            suspects.is_starved(job, member)
            or ((error := suspects.lost_thread(job, member)) and suspects.needed_its_thread(job, member, error))
        )
    ]
    suspicion = suspects.find_suspects(graph, stuck) if stuck else None
    return _draft(graph, "the job has been silent since", quiet_s, suspicion) if suspicion else None


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    job = graph.job
    if explained or (graph.stopped and graph.stopped >= {n for n, m in job.members.items() if not m.has_ended}):
        return
    ledger = next((ledger for ledger in ledgers(job) if ledger.is_stalled), None)
    if ledger is None:
        yield from filter(None, [None if graph.stopped else _past_budget(graph) or _in_silence(graph)])
    elif not (_another_rule_will_tell(graph, ledger) or _is_warming_up(job, ledger) or gauge_is_stale(job, ledger)):
        yield _with_pending_work(graph, ledger)
