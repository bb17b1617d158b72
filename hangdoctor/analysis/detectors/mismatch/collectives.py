"""At one position of one group, ranks issued different operations or arguments."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import Struct

from hangdoctor.analysis import describe
from hangdoctor.analysis.align import conditions, signatures
from hangdoctor.analysis.align.divergence import find_divergence, have_met
from hangdoctor.analysis.align.group import SharedGroup
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.signatures import BadPair, Disagreement
from hangdoctor.analysis.candidate import Candidate, blame, nobody
from hangdoctor.analysis.detectors.mismatch.attribution import (
    Operations,
    attribute,
    attribute_at_divergence,
    caveats,
    with_unseen_members,
)
from hangdoctor.analysis.detectors.mismatch.causes import AT_ONE_SITE, IN_MISMATCH, known_cause
from hangdoctor.analysis.detectors.mismatch.excerpts import replayed
from hangdoctor.analysis.detectors.mismatch.first_divergence import calls_at, divergence_fact, no_earlier_divergence
from hangdoctor.analysis.detectors.mismatch.outcome import Outcome, of_logged, of_recorded
from hangdoctor.analysis.detectors.mismatch.rank_call import RankCall
from hangdoctor.analysis.detectors.mismatch.repeated_work import differ_only_in_checkpointing
from hangdoctor.analysis.detectors.missing_evidence import truncation
from hangdoctor.analysis.facts import Call, Fact, Who
from hangdoctor.analysis.graph.wait_graph import WaitGraph

_MAX_SIDES = 8
_MAX_PAIRS = 16


class Side(Struct, frozen=True):
    """Processes that made the same call."""

    who: Who
    call: Call


class CallsDiffer(Fact, frozen=True):
    """At one position of one group, the ranks' calls differ in this aspect. The culprits' side comes first."""

    aspect: str
    sides: tuple[Side, ...]
    are_counterparts: bool = True
    """The calls are written to meet each other. If not, their arguments are not what is wrong."""


class Split(Struct, frozen=True):
    """What one rank sends to another in an all_to_all, and what that one expects."""

    sender: int
    receiver: int
    sent_bytes: int
    expected_bytes: int


class SplitsDiffer(Fact, frozen=True):
    """In an all_to_all, some ranks send another size than their receivers expect."""

    call: Call
    splits: tuple[Split, ...]


class RankIssued(Fact, frozen=True):
    """The call of one rank, with its arguments and its line."""

    rank: int
    call: Call


class TotalSize(Fact, frozen=True):
    """The bytes in all tensors of one rank's call, where the first tensors of the calls do not show the difference."""

    rank: int
    total_bytes: int


class CompletedWrongly(Fact, frozen=True):
    """The mismatched operation finished with no error."""


def _pair(job: Job, calls: Operations, *numbers: int) -> list[RankCall]:
    return [RankCall(job.ranks[number], calls[number]) for number in numbers]


def _are_counterparts(job: Job, group: SharedGroup, calls: Operations, odd: int, usual: int) -> bool:
    """They come from one place, from two that have met before, or from the two branches of an `if` on the rank."""
    (name, site), (other_name, other_site) = (
        (signatures.family(calls[n].name), job.ranks[n].site(calls[n])) for n in (odd, usual)
    )
    one, other = _pair(job, calls, odd, usual)
    return name == other_name and (
        site == other_site
        or have_met(group, one.rank, other.rank, calls[odd].seq or 0)
        or conditions.in_opposite_branches(job, one.frames, other.frames)
    )


def _total_sizes(calls: Operations, *numbers: int) -> list[TotalSize]:
    payloads = {number: signatures.payload(calls[number]) or () for number in numbers}
    look_alike = len({describe.tensors(tensors) for tensors in payloads.values()}) == 1
    return [TotalSize(number, signatures.total_bytes(tensors)) for number, tensors in payloads.items() if look_alike]


def _differing_calls(job: Job, group: SharedGroup, seq: int, calls: Operations, found: Disagreement) -> Candidate:
    attribution, sides = attribute(job, calls, found), found.vote.sides
    usual = next(n for n in (*(side[0] for side in sides), *calls) if n not in attribution.culprits)
    odd = attribution.culprits[0] if attribution.culprits else sides[1][0]
    divergence = find_divergence(group, job.ranks[odd], job.ranks[usual], seq)
    has_larger_side = 2 * len(sides[0]) > sum(map(len, sides))
    if divergence and not attribution.culprits and not has_larger_side:
        earlier = attribute_at_divergence(job, group, divergence)
        attribution = earlier if list(earlier.culprits) in sides else attribution
        if usual in attribution.culprits:
            odd, usual = usual, odd
            divergence = find_divergence(group, job.ranks[odd], job.ranks[usual], seq)
    unseen = sum(member not in job.ranks for member in group.members)
    attribution, unseen_caveats = with_unseen_members(attribution, len(calls), unseen)
    if any(differ_only_in_checkpointing(*_pair(job, earlier, odd, usual)) for earlier in calls_at(group, divergence)):
        divergence = None
    first_calls = [*calls_at(group, divergence), calls]
    pair = _pair(job, first_calls[0], odd, usual)
    are_counterparts = _are_counterparts(job, group, first_calls[0], odd, usual) and len(first_calls) == 1
    causes = known_cause(job, pair[0], pair[1], AT_ONE_SITE if are_counterparts else IN_MISMATCH)
    facts: list[Fact] = [divergence_fact(job, group, divergence, odd, usual)] if divergence else []
    facts += causes
    truncated = list(truncation(job, odd, usual))
    may_have_shifted = not divergence and found.aspect == "operation" and seq > 1 and not calls[odd].exception
    facts += no_earlier_divergence(job, group, seq, odd, usual) if may_have_shifted and not truncated else []
    if not facts or all(op.state == "finished" for op in calls.values()):  # then no rank's status shows these calls
        facts[:0] = [RankIssued(number, describe.call(job.ranks[number], calls[number])) for number in (odd, usual)]
    facts += _total_sizes(calls, odd, usual) if found.aspect == "size" else []
    # The job does not choose the arguments of DDP's own calls.
    are_counterparts = are_counterparts and not (causes or divergence or any(one.reduces_gradients for one in pair))
    shown = sorted(sides, key=lambda side: side[0] not in attribution.culprits)[:_MAX_SIDES]
    issued = (Side(Who(tuple(side)), describe.call(job.ranks[side[0]], calls[side[0]])) for side in shown)
    return Candidate(
        "mismatch",
        CallsDiffer(found.aspect, tuple(issued), are_counterparts),
        attribution,
        frozenset(calls),
        min(operation.entered_ns for operation in calls.values()),
        [*facts, *truncated, *unseen_caveats, *caveats(job, calls, found, attribution)],
        group,
        first_calls,
    )


def _differing_splits(job: Job, group: SharedGroup, calls: Operations, pairs: list[BadPair]) -> Candidate:
    """One pair does not show which end is wrong; several that share one rank do."""
    common = frozenset.intersection(*(frozenset((pair.sender, pair.receiver)) for pair in pairs))
    attribution = blame(common, "likely") if len(common) == 1 else nobody("proven", "either_end")
    if not attribution.culprits and len(calls) < len(group.members):  # the other members' splits could tell
        attribution = replace(attribution, confidence="likely")
    first = calls[pairs[0].sender]
    splits = tuple(Split(*pair) for pair in pairs[:_MAX_PAIRS])
    cause = SplitsDiffer(describe.call(job.ranks[pairs[0].sender], first), splits)
    return Candidate("mismatch", cause, attribution, frozenset(calls), first.entered_ns, (), group, [calls])


def _can_be_judged(job: Job, group: SharedGroup, seq: int, calls: Operations) -> bool:
    """A vote among the first to arrive could blame the wrong side."""
    if group.is_uncounted:  # a rank can get past a rooted operation without the others
        return not group.shows_only_waiting and len(calls) == len(group.members)
    is_awaited = any(view.issued < seq and not job.ranks[n].has_ended for n, view in group.comparable.items())
    if job.coverage.is_live and not all(op.state == "finished" for op in calls.values()):
        # A member that has not started, or has not made the group yet, may still come.
        yet_to_join = (job.ranks.get(member) for member in group.members if member not in group.views)
        is_awaited = is_awaited or any(rank is None or not rank.has_ended for rank in yet_to_join)
    return not is_awaited or any(
        job.ranks[n].process.observed_ns - op.entered_ns >= job.threshold_s(job.ranks[n]) * 1e9
        for n, op in calls.items()
    )


def _with_outcome(candidate: Candidate, outcome: Outcome) -> Candidate:
    facts = [*candidate.facts, CompletedWrongly()] if outcome.has_completed else candidate.facts
    return replace(candidate, facts=facts, holds_up_job=outcome.holds_up_job)


def _in_excerpts(graph: WaitGraph, group: SharedGroup) -> tuple[Candidate, Outcome] | None:
    if (replay := replayed(graph.job, group)) is None:
        return None
    then, group_then, seq = replay
    if found := signatures.compare(calls := group_then.at(seq)):
        found = found._replace(vote=replace(found.vote, voters=len(group.views)))
        candidate = _differing_calls(then, group_then, seq, calls, found)
    elif pairs := list(signatures.bad_pairs(calls, group.all_members)):
        candidate = _differing_splits(then, group_then, calls, pairs)
    else:
        return None
    return replace(candidate, group=group), of_logged(graph, group, calls)


def _positions_to_compare(group: SharedGroup) -> list[int]:
    """Ranks with equal histories share one copy of an operation. Only the splits of that can disagree with itself."""
    first, *others = (group.collectives[number] for number in group.comparable)
    unshared = {seq for own in others for seq, op in own.items() if first.get(seq) is not op}
    return sorted(unshared.union(seq for seq, op in first.items() if op.name.startswith("all_to_all")))


def _in_histories(graph: WaitGraph, group: SharedGroup, passed_one: bool) -> Iterator[tuple[Candidate, Outcome]]:
    """The first mismatch, and if the job got past that one, the first at which it stopped."""
    job = graph.job
    for seq in _positions_to_compare(group):
        found = signatures.compare(calls := group.at(seq))
        pairs = [] if found else list(signatures.bad_pairs(calls, group.all_members))
        if not found and not pairs:
            continue
        outcome = of_recorded(graph, group, seq, calls, found.aspect if found else None)
        if passed_one and (outcome.has_completed or not outcome.holds_up_job):
            continue
        if not _can_be_judged(job, group, seq, calls):
            return
        if found:
            found = found._replace(vote=replace(found.vote, voters=len(calls) + group.truncated_at(seq)))
        candidate = (
            _differing_calls(job, group, seq, calls, found) if found else _differing_splits(job, group, calls, pairs)
        )
        yield candidate, outcome
        if outcome.holds_up_job:  # later pairings cannot be trusted
            return
        passed_one = True


def _in_group(graph: WaitGraph, group: SharedGroup) -> list[Candidate]:
    logged = _in_excerpts(graph, group)
    has_passed = logged is not None and logged[1].has_completed
    found = list(_in_histories(graph, group, has_passed))
    # A history shows one call of each batch. If that differs and is still open too, it is the same fault.
    if logged and (has_passed or all(outcome.has_completed for _, outcome in found)):
        found.insert(0, logged)
    return [_with_outcome(candidate, outcome) for candidate, outcome in found]


def detect(graph: WaitGraph) -> list[Candidate]:
    found = (
        candidate for group in graph.job.groups if len(group.comparable) > 1 for candidate in _in_group(graph, group)
    )
    return sorted(found, key=lambda candidate: candidate.onset_ns)
