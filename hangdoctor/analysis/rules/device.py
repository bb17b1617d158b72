"""`device`: a rank enqueued the work, and its device never finished it.

A GPU that spins, or a driver that does not answer, is as often a victim's. So neither names a culprit.
"""

import math
from collections.abc import Iterator
from functools import cache

from hangdoctor.analysis import activity, device_words
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.device_state import standstills
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.explanations import Explanation
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.hardware import gpu_faults, gpu_state
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.analysis.ledgers import ledgers
from hangdoctor.analysis.waits import Wait
from hangdoctor.model.operations import needs_everyone
from hangdoctor.model.snapshot import LONGEST_DEFAULT_STALL_S
from hangdoctor.model.streams import FATAL_ERRORS

_MAX_EXPLAINED = 4
_ALSO_A_VICTIMS = (220, 226, 719)  # a link has two ends, and a kernel may trap when it gives up on a peer
_FIND_KERNEL = "Find the kernel with `cuda-gdb -batch -p PID -ex 'info cuda kernels'`."
_ADVICE = "Check `nvidia-smi` and `dmesg` on that host for Xid errors, or rerun with CUDA_LAUNCH_BLOCKING=1."


def _errors(member: Rank, of_its_own: bool) -> list[Explanation]:
    codes = [s.error for s in member.process.streams if s.error and (s.error not in _ALSO_A_VICTIMS) == of_its_own]
    return [
        Explanation(f"The CUDA driver of {member.name} reports {FATAL_ERRORS.get(code, code)}.") for code in codes[:1]
    ]


def _faults(job: Job, member: Rank) -> list[Explanation]:
    return [*gpu_faults(job, member), *_errors(member, of_its_own=True)]


def _unanswered_s(job: Job, member: Rank) -> float:
    return max((job.age_s(member, s.query_ns) for s in member.process.streams if s.query_ns), default=0.0)


def _is_left_behind(wait: Wait) -> bool:
    """Every other member has finished the operation, or one has finished a later one that needs them all."""
    op, group = wait.operation, wait.group
    if op is None or group is None or op.counted_apart or not op.seq or len(group.members) < 2:
        return False
    others = (member for member in group.members if member != wait.rank.number)
    is_binding = needs_everyone(op) or bool(op.replay_ns)  # a root finishes a broadcast whether or not it arrives
    return op.seq < group.finished_by_any or (is_binding and all(group.has_finished(other, op.seq) for other in others))


def _is_surely_behind(graph: WaitGraph, behind: dict[Rank, Wait]) -> bool:
    """A marker or a dump asks the device. Without them, any rank that is not waiting may be the real cause."""
    asked = (rank.process.from_dump or (w.operation and w.operation.started_ns) for rank, w in behind.items())
    ranks = range(graph.job.world_size)
    return all(asked) or all(map(graph.is_blocked, ranks))


def _unfinished(graph: WaitGraph) -> list[Wait]:
    """Overdue waits on a device that lack no rank."""
    on_device = (w for w in graph.all_waits() if w.group and w.group.first_view.on_device and not w.failed)
    lacking_none = (w for w in on_device if not (w.needs.missing or w.needs.unknown or w.background))
    return [w for w in lacking_none if graph.is_overdue(w) and not (w.group and w.group.shows_only_waiting)]


def _is_moving(job: Job, member: Rank) -> bool:
    return any(job.age_s(member, s.moved_ns) < job.snapshot.patience.stall_after_s / 2 for s in member.process.streams)


def _unclaimed_patience_s(job: Job) -> float:
    """With nobody held up, it may be in one long kernel, or wait unseen for a peer that has a reason to be late."""
    members, patience = job.members.values(), job.snapshot.patience
    if any(activity.is_compiling(other) and activity.is_busy(job, other) for other in members):
        return math.inf
    # The threshold of `attach` is only as long as its look.
    usual_s = (
        patience.stall_after_s if patience.chosen_by_user and not job.snapshot.watched_s else LONGEST_DEFAULT_STALL_S
    )
    return max(filter(None, map(job.budget_s, members)), default=usual_s)


def _halted(graph: WaitGraph, is_stalled: bool) -> dict[Rank, float]:
    """Devices that stand in no wait, with for how long."""
    job, found, unclaimed_s = graph.job, {}, cache(_unclaimed_patience_s)
    for member in (m for m in job.members.values() if not graph.is_blocked(m.number)):
        end = graph.ends.get(member.number)
        for halt in graph.standstills(member)[:1] if end is None or end.standing != "clean" else ():
            lasted_s = min(halt.lasted_s, job.age_s(member, halt.since_ns))
            claims = [wait for wait in graph.earliest_on(member.number) if graph.is_overdue(wait, member)]
            patience_s = job.patience_s(member) if claims else math.inf if _is_moving(job, member) else unclaimed_s(job)
            if lasted_s >= (job.progress_s / 2 if is_stalled else patience_s) or any(map(graph.nears_timeout, claims)):
                found[member] = lasted_s
    return found


def _stands_alone(graph: WaitGraph, suspect: Rank) -> bool:
    """Any other rank that is stuck out of sight may be what its kernel waits for."""
    job = graph.job
    others = [rank for rank in job.ranks.values() if rank is not suspect]
    if not others or len(job.ranks) < job.world_size:
        return len(job.ranks) >= job.world_size
    accounted = (
        graph.is_blocked(rank.number) or (not standstills(rank.process) and activity.waits_for_input(job, rank))
        for rank in others
    )
    return bool(graph.waits_on([suspect.number])) and all(accounted)


def _what(member: Rank, behind: dict[Rank, Wait]) -> str:
    if wait := behind.get(member):
        replay = device_words.replay_at(member, wait.operation.replay_ns) if wait.operation else None
        what = device_words.replay_words(replay) if replay else words.waited_in(wait)
        return f"never finished {what}, which its peers did"
    halts = standstills(member.process)
    return f"stopped {device_words.halt_words(member, halts[0])}" if halts else "never finished its work"


def _draft(graph: WaitGraph, suspects: list[Rank], blamed: bool, what: str, waits: list[Wait]) -> Draft:
    job, numbers = graph.job, [member.number for member in suspects]
    claims = [*graph.waits_on(numbers), *waits]
    onsets = [halt.since_ns for member in suspects for halt in standstills(member.process)]
    onset_ns = min([*onsets, *(wait.since_ns for wait in claims)], default=0)
    involved = {*numbers, *(wait.rank.number for wait in waits)}
    headline = f"the device of {words.name_members(job, numbers)} {what}"
    draft = Draft("device", "likely" if blamed else "possible", numbers if blamed else [], involved, onset_ns, headline)
    suspected = set(suspects)
    own = [wait for wait in waits if wait.rank in suspected and _is_left_behind(wait)]
    for wait in [*own, *claims][:1]:
        draft.group, draft.divergences = wait.group, [{wait.rank.number: wait.call}]
    for member in suspects[:_MAX_EXPLAINED]:
        draft.explain(_faults(job, member))
        if state := gpu_state(job, member):
            draft.evidence.append(f"On {member.name}, {state}.")
    draft.advice += [_ADVICE] if job.snapshot.post_mortem else [_FIND_KERNEL, _ADVICE]
    return draft


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    job = graph.job
    if explained or graph.crashed or graph.stopped:
        return
    has_streams = any(member.process.streams for member in job.members.values())
    is_stalled = (has_streams or bool(job.snapshot.hardware)) and any(ledger.is_stalled for ledger in ledgers(job))
    waits, halted = _unfinished(graph), _halted(graph, is_stalled)
    if not (waits or halted or is_stalled):
        return
    behind = {wait.rank: wait for wait in waits if _is_left_behind(wait)}
    suspects = list(dict.fromkeys([*halted, *behind]))
    silent = [member for member in job.members.values() if _unanswered_s(job, member) >= job.patience_s(member) / 2]
    if failed := [member for member in job.members.values() if _faults(job, member)]:
        draft = _draft(graph, failed, True, f"failed, and {_what(failed[0], behind)}", waits)
        draft.confidence = "proven" if set(failed) <= set(suspects) else "likely"
        draft.involved |= {member.number for member in suspects}
    elif behind:
        is_sure = _is_surely_behind(graph, behind)
        draft = _draft(graph, list(behind), is_sure, _what(next(iter(behind)), behind), [*behind.values()])
        if len(behind) > 1:
            who = words.name_members(job, (member.number for member in behind))
            draft.headline = f"the devices of {who} never finished work that their peers did"
            draft.evidence[:0] = [f"The device of {member.name} {_what(member, behind)}." for member in behind][
                :_MAX_EXPLAINED
            ]
        draft.involved |= {member.number for member in halted}
        if not is_sure:
            draft.involved |= {number for number in job.ranks if not graph.waits[number]}
            draft.evidence.append("Its watchdog may only have stopped noting what finished, so no rank is blamed.")
    elif suspects:
        (first, *rest), what = suspects, _what(suspects[0], behind)
        blamed = not rest and first.halt is not None and _stands_alone(graph, first)
        is_same = all(_what(member, behind) == what for member in rest)
        draft = _draft(graph, suspects, blamed, what if is_same else "stopped", [])
        if not blamed:
            draft.involved |= {number for number in job.ranks if not graph.waits[number]}
            draft.evidence.append("A kernel may wait for a peer in a way that is not on record, so no rank is blamed.")
        elif len(job.ranks) > 1:
            draft.evidence.append(
                "If that stretch holds communication that is not on record, a peer may have skipped it."
            )
    elif silent:
        draft = _draft(graph, silent, False, "does not answer", waits)
        draft.evidence.append("A driver also stays locked while it waits for a peer, so no rank is blamed.")
    else:
        return
    for member in silent[:_MAX_EXPLAINED]:
        draft.evidence.append(
            f"A query to the driver of {member.name} has not returned for {_unanswered_s(job, member):.0f} s."
        )
    draft.explain(said for member in job.members.values() for said in _errors(member, of_its_own=False))
    draft.lasted_s = max(halted.values(), default=0.0)
    yield draft
