"""`mismatch`: at one position of one group, ranks issued different operations or arguments."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from hangdoctor.analysis import habits, signatures
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.causes import Side, classic_cause
from hangdoctor.analysis.divergence import Parting, find_parting
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job, SharedGroup
from hangdoctor.analysis.signatures import BadPair, Disagreement
from hangdoctor.model.diagnosis import Confidence
from hangdoctor.model.operations import Operation
from hangdoctor.model.ranges import name_ranks

Calls = Mapping[int, Operation]
Blame = tuple[list[int], Confidence]

_NOBODY: Blame = [], "proven"
_ADVICE = {
    "operation": "Every member of a group must issue the same collectives in the same order.",
    "root": "Every rank must name the same root. If it is computed, compute it on one rank and broadcast it.",
    "dtype": "Cast the tensor to one dtype on every rank before the call.",
    "size": "Pad to a size that all ranks agree on, or exchange the sizes first.",
    "output sizes": "Every rank must list the same output sizes; exchange the sizes first.",
    "reduce op": "Pass the same reduce op on every rank.",
}
TIE = "Neither a vote nor their history settles which side is wrong, so no rank is blamed."


def _by_marks(job: Job, calls: Calls, sides: list[list[int]]) -> list[int]:
    """Ranks that are in an exception handler while the others are not."""
    marked = [n for side in sides for n in side if habits.new_exception(job.ranks[n], calls[n])]
    return marked if any(set(side).isdisjoint(marked) for side in sides) else []


def _by_rank_condition(job: Job, calls: Calls, sides: list[list[int]]) -> list[int]:
    guarded = [side for side in sides if habits.rank_condition(job, job.ranks[side[0]], calls[side[0]])]
    return guarded[0] if len(guarded) == 1 and len(sides) == 2 else []


def _by_habit(job: Job, calls: Calls, found: Disagreement, token: habits.Token) -> list[int]:
    ranks = [job.ranks[number] for side in found.sides for number in side]
    one_site = len({habits.site_token(rank, calls[rank.number]) for rank in ranks}) == 1
    if one_site and found.aspect in signatures.ASPECTS:
        verdicts = {r.number: habits.keeps_own_arguments(r, calls[r.number], found.aspect) for r in ranks}
    else:
        verdicts = {r.number: habits.keeps_own_order(r, calls[r.number], token) for r in ranks}
    return habits.departing(verdicts)


def blame(job: Job, calls: Calls, found: Disagreement, token: habits.Token = habits.own_step_token) -> Blame:
    number, call = next(iter(calls.items()))
    unkept = job.ranks[number].groups[call.group].unkept(call.seq or 0)
    if unkept and len(found.sides[0]) <= len(calls) - len(found.sides[0]) + unkept:
        return _NOBODY  # those that were left out could turn the vote
    if marked := _by_marks(job, calls, found.sides):
        return (sorted(marked), "proven") if 2 * len(marked) <= len(calls) else _NOBODY
    # Those whose argument is not on record could turn the vote.
    outvoted = signatures.minority(found.sides) if 2 * len(found.sides[0]) > len(calls) else []
    if outvoted and found.aspect not in ("operation", "call site"):
        return outvoted, "proven"
    departing = _by_habit(job, calls, found, token)
    if outvoted and not departing and any(job.ranks[number].process.left_out for number in calls):
        return outvoted, "likely"  # their habits, which could speak against the vote, may only have been left out
    if outvoted:
        return (outvoted, "proven") if departing in ([], outvoted) else _NOBODY
    odd = departing or _by_rank_condition(job, calls, found.sides)
    return (odd, "likely") if odd else _NOBODY


def blame_at_parting(job: Job, group: SharedGroup, parting: Parting) -> Blame:
    calls = group.at(parting.first)
    sides = signatures.sides_by({n: habits.site_token(job.ranks[n], op) for n, op in calls.items()})
    if not parting.is_exact or len(sides) != 2:
        return _NOBODY
    return blame(job, calls, Disagreement("call site", sides), habits.site_token)[0], "likely"


def add_parting(draft: Draft, job: Job, group: SharedGroup, parting: Parting, odd: int, usual: int) -> None:
    mixed = "Results since then mixed different steps: do not trust them, nor checkpoints saved since."
    if not parting.is_exact:
        draft.evidence.append(
            f"Ranks {odd} and {usual} first called from different places between #{parting.first} and "
            f"#{parting.last}. Only a digest is left of those operations, so the line is unknown."
        )
    else:
        calls = group.at(parting.first)
        mine, theirs = (_with_callers(job, calls, number, other) for number, other in ((odd, usual), (usual, odd)))
        draft.evidence.append(
            f"The ranks first parted at #{parting.first}: rank {odd} issued {mine}, and rank {usual} {theirs} "
            f"(call {parting.occurrence} on record from there). The shapes were equal, so the job went on."
        )
        draft.divergences.insert(0, calls)
    draft.evidence.append(mixed)


def _with_callers(job: Job, calls: Calls, number: int, other: int) -> str:
    """Names the innermost frame in which the two sites differ, since both may use one helper."""
    rank, peer = job.ranks[number], job.ranks[other]
    mine, theirs = rank.site(calls[number]), peer.site(calls[other])
    file, line, function = next((f for i, f in enumerate(mine) if f not in theirs[i : i + 1]), mine[0])
    return f"{words.purpose(rank, calls[number])} from {file}:{line} in {function}"


def _headline(job: Job, group: SharedGroup, seq: int, calls: Calls, found: Disagreement, culprits: list[int]) -> str:
    def issued(side: list[int]) -> str:
        rank, operation = job.ranks[side[0]], calls[side[0]]
        text = words.with_arguments(rank, operation) if found.aspect != "operation" else words.numbered(rank, operation)
        if found.aspect == "reduce op" and operation.reduce_op == "SUM":
            text += ", op SUM"
        return f"{name_ranks(side)} issued {text.replace(f' (#{seq})', '').replace(f' #{seq}', '')}"

    sides = sorted(found.sides, key=lambda side: side[0] not in culprits)[:3]
    position = "" if group.is_uncounted else f"at #{seq}"
    return f"{position}{words.on_group(group)}, ".lstrip() + " while ".join(map(issued, sides))


def _draft(job: Job, group: SharedGroup, seq: int, calls: Calls, found: Disagreement) -> Draft:
    culprits, confidence = blame(job, calls, found)
    usual = next(n for n in (*(side[0] for side in found.sides), *calls) if n not in culprits)
    odd = culprits[0] if culprits else found.sides[1][0]
    parting = find_parting(group, job.ranks[odd], job.ranks[usual], seq)
    if parting and not culprits and not signatures.minority(found.sides):
        culprits, confidence = blame_at_parting(job, group, parting)
        if not any(culprits == side for side in found.sides):
            culprits, confidence = _NOBODY
        elif usual in culprits:
            odd, usual = usual, odd
            parting = find_parting(group, job.ranks[odd], job.ranks[usual], seq)
    onset_ns = min(operation.entered_ns for operation in calls.values())
    headline = _headline(job, group, seq, calls, found, culprits)
    draft = Draft("mismatch", confidence, culprits, set(calls), onset_ns, headline, [calls], group)
    cause_at = group.at(parting.first) if parting and parting.is_exact else calls
    sides = [Side(job.ranks[number], cause_at[number]) for number in (odd, usual)]
    if parting:
        add_parting(draft, job, group, parting, odd, usual)
    draft.advice.append(_ADVICE[found.aspect])
    if len({habits.site_token(side.rank, cause_at[side.rank.number]) for side in sides}) > 1:
        draft.explain(classic_cause(job, *sides))
    if shortened := only_the_latest(job, odd, usual):
        draft.evidence.append(shortened)
    elif not parting and found.aspect == "operation" and seq > 1 and not calls[odd].exception:
        draft.evidence.append(unplaced(seq))
    all_finished = all(op.state == "finished" for op in calls.values())  # then the standings show no calls
    if draft.evidence in ([], [shortened]) or all_finished:
        draft.evidence[:0] = [
            f"Rank {n}: {words.with_arguments(job.ranks[n], calls[n])}{words.called_from(job.ranks[n], calls[n])}."
            for n in (odd, usual)
        ]
    if not culprits:
        draft.evidence.append(TIE)
    return draft


def only_the_latest(job: Job, *numbers: int) -> str:
    shortened = [job.members[number] for number in numbers if job.members[number].process.left_out]
    if not shortened:
        return ""
    hosts = " and ".join(dict.fromkeys(rank.host for rank in shortened if rank.host)) or "their nodes"
    return (
        "Only the latest operations of so large a job are joined, and the ranks may have parted before those. "
        f"For the rest, give `hangdoctor analyze` this bundle with the parts kept on {hosts}."
    )


def unplaced(seq: int) -> str:
    return (
        f"Call sites show no parting before #{seq}. If a call was skipped or added earlier among equal calls "
        "from one line, the evidence cannot place it, and results since then mixed different steps."
    )


def _split_draft(group: SharedGroup, seq: int, calls: Calls, pairs: list[BadPair]) -> Draft:
    """One pair does not show which end is wrong; several that share one rank do."""
    ends = {frozenset((pair.sender, pair.receiver)) for pair in pairs}
    common = sorted(frozenset.intersection(*ends))
    culprits = common if len(common) == 1 else []
    lines = [
        f"rank {p.sender} sends {p.sent_bytes} bytes to rank {p.receiver}, which expects {p.expected_bytes}"
        for p in pairs
    ]
    first = calls[pairs[0].sender]
    headline = f"the splits of {first.name} #{seq}{words.on_group(group)} disagree: {lines[0]}"
    draft = Draft(
        "mismatch",
        "likely" if culprits else "proven",
        culprits,
        set(calls),
        first.entered_ns,
        headline,
        [calls],
        group,
    )
    draft.evidence = [words.sentence(line) for line in lines[1:]]
    if not culprits:
        draft.evidence.append("Either end of a pair may be the wrong one, so no rank is blamed.")
    draft.advice = ["Exchange the input splits with an all_to_all first, and use what arrives as the output splits."]
    return draft


def _is_ripe(graph: WaitGraph, group: SharedGroup, seq: int, calls: Calls) -> bool:
    """A vote among the first to arrive could blame the wrong side."""
    job = graph.job
    late = [n for n, view in group.comparable.items() if view.issued < seq and not job.ranks[n].has_ended]
    if group.is_uncounted:  # a rank can get past a rooted operation without the others
        return not group.shows_only_waiting and len(calls) == len(group.members)
    return not late or any(
        job.ranks[n].process.observed_ns - op.entered_ns >= job.patience_s(job.ranks[n]) * 1e9
        for n, op in calls.items()
    )


def _in_group(graph: WaitGraph, group: SharedGroup) -> Iterator[Draft]:
    """The first mismatch, and if the job got past that one, the first at which it stopped."""
    passed_one = False
    by_position: dict[int, dict[int, Operation]] = defaultdict(dict)
    for number in group.comparable:
        for seq, operation in group.collectives[number].items():
            by_position[seq][number] = operation
    for seq, calls in sorted(by_position.items()):
        found = signatures.compare(calls)
        pairs = [] if found else list(signatures.bad_pairs(calls, group.members))
        if not found and not pairs:
            continue
        passed = all(op.state == "finished" for op in calls.values()) and not any(
            wait.failed and wait.call is calls[number] for number in calls for wait in graph.waits[number]
        )
        if passed and passed_one:
            continue
        if not _is_ripe(graph, group, seq, calls):
            return
        draft = _draft(graph.job, group, seq, calls, found) if found else _split_draft(group, seq, calls, pairs)
        # Past a mismatch of anything but the reduce op, later pairings cannot be trusted.
        harmless = passed and found is not None and found.aspect == "reduce op"
        stuck = any(wait.group is group and not wait.needs.missing for n in calls for wait in graph.waits[n])
        ended = any(number in graph.ends and graph.ends[number].standing != "clean" for number in calls)
        draft.holds_up_job = not passed or (not harmless and (stuck or ended))
        if passed:
            draft.evidence.append("The operation completed without an error, so its result is wrong.")
        yield draft
        if draft.holds_up_job:
            return
        passed_one = True


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    drafts = [draft for group in graph.job.groups if len(group.comparable) > 1 for draft in _in_group(graph, group)]
    claimed = set(explained)
    for draft in sorted(drafts, key=lambda draft: draft.onset_ns):
        if claimed.isdisjoint(draft.involved):
            claimed |= draft.involved if draft.holds_up_job else set()
            yield draft
