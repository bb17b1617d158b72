"""`mismatch` where the ranks that are missing did nothing wrong: the waiter issued a collective too many."""

from hangdoctor.analysis import habits
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.causes import Side, classic_cause
from hangdoctor.analysis.divergence import find_parting
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.explanations import explain_ranks
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Rank
from hangdoctor.analysis.rules import mismatch
from hangdoctor.analysis.waits import Wait
from hangdoctor.model.operations import Operation
from hangdoctor.model.ranges import name_ranks


def has_finished(rank: Rank) -> bool:
    """It came to the end of its program, or of its use of torch.distributed, with no exception."""
    process = rank.process
    last = process.setup_calls[-1] if process.setup_calls else None
    if last and last.name == "destroy_process_group" and last.whole_job:
        return not last.exception and not rank.uncaught
    return bool(process.leaving_ns) and not rank.uncaught and not (process.ending and process.ending.status)


def _open_question(graph: WaitGraph, wait: Wait, operation: Operation, callers: list[int], missing: list[int]) -> Draft:
    """A call under a rank condition may be one too many, or its other half may be still to come."""
    job, what = graph.job, words.waited_in(wait)
    headline = f"{name_ranks(callers)} issued {what} under a rank condition, and {name_ranks(missing)} never did"
    draft = Draft("undecided", "possible", [], {*callers, *missing}, operation.entered_ns, headline, group=wait.group)
    draft.explain(classic_cause(job, Side(wait.rank, operation), Side(job.ranks[missing[0]], None)))
    draft.explain(explain_ranks(job, missing, wait.group))
    draft.evidence.append("Either the call is one too many or the others are stuck before theirs, so none is blamed.")
    return draft


def outlasting_draft(graph: WaitGraph, wait: Wait) -> Draft | None:
    job, group, operation = graph.job, wait.group, wait.operation
    if group is None or operation is None or operation.seq is None or operation.counted_apart:
        return None
    calls, missing = group.at(operation.seq), sorted(wait.needs.missing)
    if not missing or wait.needs.unknown or len(calls) + len(missing) < len(group.members):
        return None
    callers, other = sorted(calls), job.ranks[missing[0]]
    finished = all(has_finished(job.ranks[number]) for number in missing)
    guarded = len(callers) <= len(missing) and bool(habits.rank_condition(job, wait.rank, operation))
    in_handler = all(habits.new_exception(job.ranks[number], call) for number, call in calls.items())
    if not finished and not in_handler:
        on_own_path = any(habits.stands_under_rank_condition(job, job.ranks[number]) for number in missing)
        is_open = guarded and not on_own_path and wait.call.name not in ("broadcast", "scatter")
        return _open_question(graph, wait, operation, callers, missing) if is_open else None
    parting = find_parting(group, wait.rank, other, operation.seq)
    culprits = callers if guarded or in_handler or len(callers) < len(missing) else []
    if parting and not culprits:
        culprits = missing if len(missing) < len(callers) else mismatch.blame_at_parting(job, group, parting)[0]
    if not culprits and not parting:
        return None
    went = "had finished" if finished else "never did"
    headline = f"{name_ranks(callers)} issued {words.waited_in(wait)}, but {name_ranks(missing)} {went}"
    involved = {*callers, *missing}
    draft = Draft("mismatch", "likely", culprits, involved, operation.entered_ns, headline, [calls], group)
    sides = [Side(wait.rank, operation), Side(other, None)]
    if parting and parting.is_exact:
        sides = [Side(side.rank, group.at(parting.first)[side.rank.number]) for side in sides]
    odd, usual = sides[::-1] if other.number in culprits else sides
    if parting:
        mismatch.add_parting(draft, job, group, parting, odd.rank.number, usual.rank.number)
    elif not guarded and not in_handler:
        shortened = mismatch.only_the_latest(job, odd.rank.number, usual.rank.number)
        draft.evidence.append(shortened or mismatch.unplaced(operation.seq))
    draft.advice = ["Every member of a group must issue the same number of collectives."]
    draft.explain(classic_cause(job, odd, usual))
    if not culprits:
        draft.evidence.append(mismatch.TIE)
    return draft
