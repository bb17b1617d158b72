"""Finds the step for which ranks noted different facts, having always agreed on them before."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from hangdoctor.analysis import signatures
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.job import Job, Rank, SharedGroup
from hangdoctor.model.layers import user_frame
from hangdoctor.model.ranges import name_ranks
from hangdoctor.model.snapshot import Note

_AGREED_STEPS = 2
_AGREED_TO_BLAME = 4
_KINDS = ("mismatch", "absent", "deadlock", "transport", "stall", "undecided")


class Decision(NamedTuple):
    step: Hashable
    fact: str
    notes: dict[int, Note]
    sides: list[list[int]]
    agreed_steps: int


def _by_step(rank: Rank) -> dict[Hashable, Note]:
    """Without a `step` fact, the nth note is taken to be of the same step on every rank."""
    return {(note.facts.get("step", note.serial), frozenset(note.facts)): note for note in rank.process.notes}


def _next_call(rank: Rank, group: SharedGroup, note: Note) -> int:
    calls = group.collectives.get(rank.number, {})
    return 1 + max((seq for seq, op in calls.items() if op.entered_ns < note.at_ns), default=0)


def _came_together(ranks: list[Rank], group: SharedGroup | None, fact: str, later: list[dict[int, Note]]) -> bool:
    """At their last common step they agreed on it again, and stood at one position. So the difference did no harm."""
    notes = next((notes for notes in reversed(later) if fact in notes[ranks[0].number].facts), None)
    if notes is None or len({repr(note.facts[fact]) for note in notes.values()}) > 1:
        return False
    return not group or len({_next_call(rank, group, notes[rank.number]) for rank in ranks}) == 1


def _first_difference(ranks: list[Rank], group: SharedGroup | None) -> Iterator[Decision]:
    steps = {rank.number: _by_step(rank) for rank in ranks}
    common = (key for key in steps[ranks[0].number] if all(key in own for own in steps.values()))
    in_order = [{number: own[key] for number, own in steps.items()} for key in common]
    agreed: dict[str, int] = {}
    for index, notes in enumerate(in_order):
        first = notes[ranks[0].number]
        for fact in first.facts:
            sides = signatures.sides_by({number: repr(note.facts[fact]) for number, note in notes.items()})
            is_new = len(sides) > 1 and agreed.get(fact, 0) >= _AGREED_STEPS
            if is_new and not _came_together(ranks, group, fact, in_order[index + 1 :]):
                yield Decision(first.facts.get("step", first.serial), fact, notes, sides, agreed[fact])
            # A fact that has differed is each rank's own, as a loss is.
            agreed[fact] = agreed.get(fact, 0) + 1 if len(sides) == 1 else -(1 << 30)


def add_to(draft: Draft, job: Job) -> None:
    group = draft.group
    numbers = group.members if group else draft.involved
    ranks = [job.ranks[number] for number in sorted(numbers) if number in job.ranks and job.ranks[number].process.notes]
    decision = next(_first_difference(ranks, group), None) if draft.kind in _KINDS and len(ranks) > 1 else None
    if decision is None:
        return
    positions = {_next_call(rank, group, decision.notes[rank.number]) for rank in ranks} if group else {0}
    if len(positions) > 1 and "step" not in decision.notes[ranks[0].number].facts:
        return  # the notes are not of one step after all
    said = " and ".join(
        f"{name_ranks(side)} noted {decision.fact}={decision.notes[side[0]].facts[decision.fact]}"
        for side in decision.sides[:3]
    )
    draft.headline += f"; the ranks first diverged at step {decision.step}, on {decision.fact}"
    draft.evidence = [line for line in draft.evidence if not line.startswith("Call sites show no parting")]
    draft.evidence.insert(0, f"At step {decision.step}, {said}. They had agreed on it at every step on record before.")
    draft.advice.insert(0, f"Find why {decision.fact} came out differently. Decide it on one rank, and broadcast it.")
    if isinstance(decision.step, int):
        draft.figures["first_divergent_step"] = decision.step
    if group and len(positions) == 1 and (calls := group.at(min(positions))):
        draft.divergences.insert(0, calls)
    for number in draft.culprits or signatures.minority(decision.sides) or decision.notes:
        note = decision.notes.get(number)
        if note and (frame := user_frame(job.ranks[number].process.sites.get(note.site, ()))):
            draft.places.append((number, frame))
    # Replicas have batches of their own, which may have been equal by chance.
    must_agree = decision.agreed_steps >= _AGREED_TO_BLAME and (
        group or "step" in decision.notes[ranks[0].number].facts
    )
    must_agree = must_agree and not any(rank.process.left_out for rank in ranks)  # it may have differed before
    if (
        not draft.culprits
        and draft.kind != "transport"
        and must_agree
        and len(ranks) == len(numbers)
        and (odd := signatures.minority(decision.sides))
    ):
        draft.blame(odd, "likely")
        draft.evidence.append(words.sentence(f"{words.do(odd, 'is', 'are')} outvoted on that"))
