"""Decides which side of a mismatch is wrong."""

from collections.abc import Iterator, Mapping

from hangdoctor.analysis import describe
from hangdoctor.analysis.align import baseline, conditions
from hangdoctor.analysis.align.divergence import Divergence
from hangdoctor.analysis.align.group import SharedGroup
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.signatures import ASPECTS, Disagreement
from hangdoctor.analysis.align.vote import vote
from hangdoctor.analysis.candidate import Attribution, blame, blame_outvoted, nobody
from hangdoctor.analysis.detectors.missing_evidence import NoSourceLines, RanksNotSeen, baseline_caveats
from hangdoctor.analysis.facts import Caveat, Fact
from hangdoctor.model.operations import Operation

Operations = Mapping[int, Operation]
_ORDER_ASPECTS = ("operation", "call site")


class InExceptionHandler(Fact, frozen=True):
    """These ranks are blamed because they made the call while handling an exception, and the others did not."""

    ranks: tuple[int, ...]


class DepartsFromBaseline(Fact, frozen=True):
    """These ranks are blamed because they did something else than in their own earlier steps."""

    ranks: tuple[int, ...]
    aspect: str


class OnlyUnderRankCondition(Fact, frozen=True):
    """These ranks are blamed because they alone made the call under a test of the rank."""

    ranks: tuple[int, ...]


def _in_handlers(job: Job, calls: Operations, sides: list[list[int]]) -> list[int]:
    handling = [n for side in sides for n in side if baseline.new_exception(job.ranks[n], calls[n])]
    return handling if any(set(side).isdisjoint(handling) for side in sides) else []


def _under_rank_condition(job: Job, calls: Operations, sides: list[list[int]]) -> list[int]:
    if len(sides) != 2:
        return []
    pairs = ((side, job.ranks[side[0]], job.ranks[other[0]]) for side, other in (sides, sides[::-1]))
    guarded = [side for side, rank, other in pairs if conditions.rank_condition(job, rank, calls[rank.number], other)]
    return guarded[0] if len(guarded) == 1 else []


def _departing(job: Job, calls: Operations, found: Disagreement, token: baseline.Token) -> list[int]:
    ranks = [job.ranks[number] for side in found.vote.sides for number in side]
    one_site = len({baseline.site_token(rank, calls[rank.number]) for rank in ranks}) == 1
    if one_site and found.aspect in ASPECTS:
        verdicts = {r.number: baseline.keeps_own_arguments(r, calls[r.number], found.aspect) for r in ranks}
    else:
        verdicts = {r.number: baseline.keeps_own_order(r, calls[r.number], token) for r in ranks}
    return baseline.departing(verdicts)


def attribute(
    job: Job, calls: Operations, found: Disagreement, token: baseline.Token = baseline.own_step_token
) -> Attribution:
    result = found.vote
    if result.voters > len(calls) and not result.outvoted:
        return nobody("proven", "no_majority")  # the calls that were left out could decide it
    if handling := describe.ranks(_in_handlers(job, calls, result.sides)):
        is_minority = 2 * len(handling) <= len(calls)
        reason = InExceptionHandler(handling)
        return blame(handling, "proven", reason) if is_minority else nobody("proven", "signs_disagree")
    if result.outvoted and found.aspect not in _ORDER_ASPECTS:
        return blame_outvoted(result, "proven")
    departing = _departing(job, calls, found, token)
    if result.outvoted:
        is_contradicted = departing not in ([], result.outvoted)
        return nobody("proven", "signs_disagree") if is_contradicted else blame_outvoted(result, "proven")
    if departing:
        return blame(departing, "likely", DepartsFromBaseline(describe.ranks(departing), found.aspect))
    if guarded := _under_rank_condition(job, calls, result.sides):
        return blame(guarded, "likely", OnlyUnderRankCondition(describe.ranks(guarded)))
    return nobody("proven", "no_majority")


def attribute_at_divergence(job: Job, group: SharedGroup, divergence: Divergence) -> Attribution:
    calls = group.at(divergence.first)
    sites = {number: baseline.site_token(job.ranks[number], op) for number, op in calls.items()}
    result = vote(sites, len(calls) + group.truncated_at(divergence.first))
    if not divergence.is_exact or len(result.sides) != 2:
        return nobody("proven", "no_majority")
    found = attribute(job, calls, Disagreement("call site", result), baseline.site_token)
    return blame(found.culprits, "likely", found.reason)


def caveats(job: Job, calls: Operations, found: Disagreement, attribution: Attribution) -> Iterator[Caveat]:
    """The evidence is missing that could have broken this tie, or spoken against this vote."""
    is_tie = not attribution.culprits
    rests_on_order = found.aspect in _ORDER_ASPECTS and attribution.culprits == tuple(found.vote.outvoted)
    if attribution.confidence != "proven" or not (is_tie or rests_on_order):
        return
    missing = list(baseline_caveats(job, calls))
    if missing and (is_tie or not _departing(job, calls, found, baseline.own_step_token)):
        yield from missing
    if is_tie and (unread := [n for n, call in calls.items() if job.lacks_source(job.ranks[n].frames(call))]):
        yield NoSourceLines(describe.ranks(unread))


def with_unseen_members(attribution: Attribution, seen: int, unseen: int) -> tuple[Attribution, list[Caveat]]:
    """Members that are not in the evidence may side with the culprits, and make them the majority."""
    innocent = seen - len(attribution.culprits)
    if not unseen or (attribution.culprits and 2 * innocent > seen + unseen):
        return attribution, []
    if attribution.culprits and 2 * innocent > seen:
        return attribution, [RanksNotSeen(unseen, max_confidence="possible")]
    return nobody("proven", "no_majority") if attribution.culprits else attribution, [RanksNotSeen(unseen)]
