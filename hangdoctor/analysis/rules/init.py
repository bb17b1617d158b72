"""`init`: ranks disagree on the rendezvous or on which groups to create."""

from collections.abc import Hashable, Iterator

from hangdoctor.analysis import signatures
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job
from hangdoctor.analysis.waits import Wait, matching_call
from hangdoctor.model.operations import SetupCall
from hangdoctor.model.ranges import name_ranks


def _calls_like(job: Job, call: SetupCall) -> dict[int, SetupCall]:
    return {number: theirs for number, rank in job.ranks.items() if (theirs := matching_call(rank, call))}


def _rendezvous(graph: WaitGraph, call: SetupCall) -> Draft | None:
    job = graph.job
    calls = _calls_like(job, call)
    if job.duplicates:
        twice = {rank.number for rank in job.duplicates}
        headline = f"more than one process claims {name_ranks(twice)} in init_process_group"
        advice = ["Give each process its own rank; check how RANK or the rank argument is computed."]
        return Draft("init", "proven", [], set(calls), call.entered_ns, headline, [calls], advice=advice)
    aspects: dict[str, dict[int, Hashable]] = {
        "world size": {number: theirs.world_size for number, theirs in calls.items()},
        "port or file": {number: theirs.rendezvous or None for number, theirs in calls.items()},
    }
    for aspect, values in aspects.items():
        sides = signatures.sides_by(values)
        if len(sides) > 1:
            given = " while ".join(f"{name_ranks(side)} gave {values[side[0]]}" for side in sides[::-1][:3])
            headline = f"ranks disagree on the {aspect} in init_process_group: {given}"
            advice = [f"Pass the same {aspect} on every rank."]
            return Draft(
                "init",
                "proven",
                signatures.minority(sides),
                set(calls),
                call.entered_ns,
                headline,
                [calls],
                advice=advice,
            )
    return None


def _creations_of(graph: WaitGraph, wait: Wait, asked: set[Hashable]) -> list[SetupCall]:
    """The new_group calls that gave the name of the group that the rank is making, or waits on.
    `asked` has the names for which every rank's calls were given already."""
    if isinstance(wait.call, SetupCall):
        name = (str(wait.call.counter), wait.call.generation) if wait.call.counter is not None else None
    elif wait.group and not (wait.needs.missing and wait.needs.missing <= wait.group.views.keys()):
        name = wait.group.first_view.name, wait.group.first_view.generation
    else:
        return []
    # With nobody missing, another rank's group of the same name may have connected to this one.
    is_unexplained = not wait.needs.missing and graph.is_overdue(wait)
    if is_unexplained:
        if name in asked:
            return []
        asked.add(name)
        return graph.job.creations.get(name, []) if name else []
    ranks = [wait.rank] if wait.needs.missing or not wait.group else []
    return [call for rank in ranks for call in rank.process.setup_calls if (str(call.counter), call.generation) == name]


def _skipped_a_call(job: Job, calls: dict[int, SetupCall], sides: list[list[int]]) -> list[int]:
    """The side whose call the other side made later."""
    skippers = [
        side
        for side, other in (sides[:2], sides[1::-1])
        if any(
            later.members == calls[side[0]].members and later.entered_ns > calls[other[0]].entered_ns
            for later in job.ranks[other[0]].process.setup_calls
        )
    ]
    return skippers[0] if len(skippers) == 1 and len(sides) == 2 else []


def _group_creation(graph: WaitGraph, wait: Wait, call: SetupCall) -> Draft | None:
    job = graph.job
    calls = _calls_like(job, call)
    if all(calls[member].members in (call.members, None) for member in call.members or () if member in calls):
        return None
    still_to_come = any(
        n not in calls and not rank.has_ended and not graph.is_blocked(n) for n, rank in job.ranks.items()
    )
    if still_to_come and not graph.is_overdue(wait):
        return None
    sides = signatures.sides_by({number: theirs.members for number, theirs in calls.items()})
    if len(sides) < 2:
        return None
    skippers = _skipped_a_call(job, calls, sides)
    culprits = signatures.minority(sides) or skippers
    made = [f"{name_ranks(side)} called {words.numbered(job.ranks[side[0]], calls[side[0]])}" for side in sides]
    headline = f"ranks disagree on new_group call {call.counter}: {' while '.join(made[::-1][:3])}"
    draft = Draft("init", "proven", culprits, set(calls), call.entered_ns, headline, [calls])
    draft.evidence = [
        words.sentence(text + words.called_from(job.ranks[side[0]], calls[side[0]]))
        for text, side in zip(made, sides, strict=True)
    ]
    if skippers:
        draft.evidence.append(words.sentence(f"{name_ranks(skippers)} left out a call that the others made"))
    draft.evidence.append(
        "torch names a group by counting new_group calls, so the ranks now wait under different names."
    )
    draft.advice = [
        "Call new_group on every rank, in the same order, also on ranks that are not members; "
        "or pass use_local_synchronization=True."
    ]
    return draft


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    waits = graph.all_waits()
    for wait in waits:
        if isinstance(wait.call, SetupCall) and wait.call.name == "init_process_group" and graph.is_overdue(wait):
            if draft := _rendezvous(graph, wait.call):
                yield draft
                return
            break
    asked: set[Hashable] = set()
    creations = {
        (call.counter or 0, call.members): (wait, call) for wait in waits for call in _creations_of(graph, wait, asked)
    }
    for _, (wait, call) in sorted(creations.items(), key=lambda item: item[0][0]):
        if draft := _group_creation(graph, wait, call):
            yield draft
            return
