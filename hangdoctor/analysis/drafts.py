"""A rule's conclusion, and how it becomes a finding: who waits, in what, and where everyone stands."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from hangdoctor.analysis import activity, device_words
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.explanations import Explanation
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Rank, SharedGroup
from hangdoctor.analysis.ledgers import pending_work
from hangdoctor.analysis.waits import Wait
from hangdoctor.model.code import Frame
from hangdoctor.model.diagnosis import Confidence, Finding, Kind, Location, OperationSummary, Standing
from hangdoctor.model.layers import user_frame
from hangdoctor.model.operations import Operation, SetupCall
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S, last_facts

Calls = Mapping[int, Operation | SetupCall]
_MAX_SENTENCES = 10
_MANY = 64


@dataclass
class Draft:
    kind: Kind
    confidence: Confidence
    culprits: list[int]
    involved: set[int]
    """The ranks at the heart of it. Whoever waits for one of them is a victim."""
    onset_ns: int
    headline: str
    divergences: list[Calls] = field(default_factory=list)
    """What ranks issued where they parted, the earliest place first."""
    group: SharedGroup | None = None
    evidence: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    holds_up_job: bool = True
    places: list[tuple[int, Frame]] = field(default_factory=list)
    """Further locations, by rank."""
    lasted_s: float = 0.0
    """Where no wait tells."""
    figures: dict[str, float] = field(default_factory=dict)
    unseen_culprits: list[int] = field(default_factory=list)
    """Ranks that left no evidence of their own."""

    def blame(self, culprits: list[int], confidence: Confidence) -> None:
        """On evidence that its rule did not have, so the rule's word that nobody is blamed goes."""
        self.culprits, self.confidence = culprits, confidence
        self.evidence = [line for line in self.evidence if "is blamed" not in line]

    def explain(self, explanations: Iterable[Explanation]) -> None:
        """Specific advice goes before the rule's general advice."""
        found = list(explanations)
        self.evidence += [explanation.evidence for explanation in found]
        self.advice[:0] = [explanation.advice for explanation in found if explanation.advice]


def _ahead_of_halt(rank: Rank) -> Frame | None:
    """The call that its device is on the way to. Its host has gone on to somewhere else."""
    call = device_words.marked_call(rank, rank.halt.marker) if rank.halt else None
    return user_frame(rank.process.sites.get(call.site, ())) if call else None


def standing_frame(graph: WaitGraph, rank: Rank, group: SharedGroup | None) -> Frame | None:
    """Where the rank is now; for one that has ended, where it was last seen."""
    waits = [wait for wait in graph.waits[rank.number] if not wait.background]
    if waits and waits[0].call.state == "blocked" and (frame := user_frame(rank.frames(waits[0].call))):
        return frame
    if rank.uncaught and (frame := user_frame(rank.uncaught.frames)):
        return frame
    if frame := _ahead_of_halt(rank):
        return frame
    stack = rank.stack(rank.lane(waits[0].call.thread)) if waits else rank.working_stack(group)
    if stack and (frame := user_frame(stack.frames)):
        return frame
    if waits:
        return user_frame(rank.frames(waits[0].call))
    last = rank.process.operations[-1:]
    halted = rank.has_ended or any(op.state == "blocked" for op in last)
    return user_frame(rank.frames(last[0])) if last and halted else None


def _summarise(graph: WaitGraph, call_sets: Iterable[Calls]) -> list[OperationSummary]:
    summaries: dict[object, OperationSummary] = {}
    for calls in call_sets:
        for number, call in sorted(calls.items()):
            rank = graph.job.ranks[number]
            name, group, seq = words.true_name(rank, call), None, None
            if isinstance(call, Operation):
                group, seq = rank.groups[call.group], rank.position(call)
            summary = OperationSummary(name, group.title if group else None, seq, [])
            listed = summaries.setdefault((name, group, seq), summary).ranks
            if number not in listed[-1:]:
                listed.append(number)
    for summary in summaries.values():
        summary.ranks = sorted(set(summary.ranks))
    return list(summaries.values())


def _locations(graph: WaitGraph, draft: Draft) -> list[Location]:
    """With no culprit, those of every rank involved."""
    found, places = [], defaultdict(list)
    for number, frame in draft.places:
        places[number].append(frame)
    for number in draft.culprits or sorted(draft.involved):
        rank = graph.job.members[number]
        frames = [standing_frame(graph, rank, draft.group), *places[number]]
        frames += [user_frame(rank.frames(calls[number])) for calls in draft.divergences if number in calls]
        found += [rank.location(frame) for frame in frames if frame]
    return list(dict.fromkeys(found))


def _doing(graph: WaitGraph, rank: Rank, draft: Draft, is_culprit: bool, in_brief: bool) -> str:
    process = rank.process
    waits = sorted(graph.waits[rank.number], key=lambda wait: wait.background)
    if waits and (not waits[0].background or not is_culprit):
        wait = waits[0]
        verb = words.wait_verb(wait)
        elsewhere = wait.group is not None and wait.group is not draft.group
        group = f' on group "{wait.group.title}"' if wait.group and elsewhere else ""
        return f"{verb} {(words.purpose if in_brief else words.with_arguments)(rank, wait.call)}{group}"
    last = process.operations[-1] if process.operations else None
    inside = last is not None and last.state == "blocked"
    after = f" {'inside' if inside else 'after'} {words.numbered(rank, last)}" if last else ""
    if last and draft.group and (group_used := rank.groups.get(last.group)) and group_used is not draft.group:
        after += f' on group "{group_used.title}"'
    end = graph.ends.get(rank.number)
    if end and end.standing in ("cause", "clean"):
        return f"ended{after}"
    if process.stopped_by or rank.has_ended:
        return f"{'ended' if rank.has_ended else 'stopped'}{after}"
    if rank.halt:
        return f"its device stands {device_words.halt_words(rank, rank.halt)}"
    if message := rank.awaited_message:
        return f"waiting in {words.message(rank, message)}"
    if draft.kind != "stall" and rank.number >= 0:
        return f"elsewhere{after}"
    if phases := [phase.name for phase in process.phases]:
        return f'in phase "{phases[-1]}"'
    if activity.waits_for_input(graph.job, rank):
        return "waiting for input"
    return f"{'running' if activity.is_running(process) else 'blocked'}{after}"


def _standings(graph: WaitGraph, draft: Draft, numbers: set[int]) -> list[Standing]:
    """In a large job, ranks that wait only behind others come last, and without their positions and peers."""
    rows: dict[tuple[bool, bool, int, str, str], list[int]] = {}
    culprits, is_large = set(draft.culprits), len(numbers) > _MANY
    near = draft.involved | {wait.rank.number for wait in graph.waits_on(draft.involved) if wait.group is draft.group}
    for number in sorted(numbers):
        rank = graph.job.members[number]
        where = words.place(standing_frame(graph, rank, draft.group))
        is_far = is_large and number not in near
        key = (
            number not in culprits,
            is_far,
            -min(number, 0),
            _doing(graph, rank, draft, number in culprits, is_far),
            where,
        )
        rows.setdefault(key, []).append(number)
    return [
        Standing([n for n in numbers if n >= 0], doing, where, words.name_members(graph.job, numbers), not innocent)
        for (innocent, _, _, doing, where), numbers in sorted(rows.items(), key=lambda row: (row[0][:3], row[1]))
    ]


def _step_facts(graph: WaitGraph, draft: Draft) -> Iterator[str]:
    job = graph.job
    members = [job.members[number] for number in draft.culprits or sorted(draft.involved)]
    if phases := {member.number: phase.name for member in members for phase in member.process.phases[-1:]}:
        yield f"Phase of {words.name_members(job, phases)}: {', '.join(sorted(set(phases.values())))}."
    if noting := next((member for member in members if member.process.notes), None):
        yield f"Last noted by {noting.name}: {words.facts(last_facts(noting.process.notes))}."
    if "pending" not in draft.figures and (pending := pending_work(job)):
        draft.figures["pending"] = pending
        yield f"{words.count(pending, 'request')} pending."


def _merge_repeats(sentences: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(sentences))
    if len(distinct) <= _MAX_SENTENCES:
        return distinct
    return [*distinct[:_MAX_SENTENCES], f"And {len(distinct) - _MAX_SENTENCES} more like these."]


def _admit_thin_evidence(graph: WaitGraph, draft: Draft, waits: list[Wait], waited_s: float) -> None:
    is_brief = graph.job.snapshot.watched_s and waited_s < SHORTEST_DEFAULT_STALL_S
    doubts = []
    if is_brief and waits and draft.kind not in ("mismatch", "exited", "frozen"):
        doubts.append(f"The wait is known to have lasted only {waited_s:.0f} s; `--watch 30` rules out a short delay.")
    if any(wait.group and wait.group.is_uncounted for wait in waits) and draft.kind != "frozen":
        doubts.append("No Flight Recorder could be read, so this rests on stacks and process states.")
    draft.evidence += doubts
    if doubts:
        draft.confidence = "possible" if len(doubts) > 1 or draft.confidence == "possible" else "likely"


def finish(graph: WaitGraph, draft: Draft) -> Finding:
    affected = draft.involved | graph.behind(draft.involved) if draft.holds_up_job else set(draft.culprits)
    waits: list[Wait] = [wait for number in sorted(affected) for wait in graph.waits[number]]
    waits = [wait for wait in waits if draft.holds_up_job]
    direct = {id(wait) for wait in graph.waits_on(draft.involved)}
    waits.sort(key=lambda wait: (wait.background, id(wait) not in direct))
    held_up = affected if draft.kind == "stall" and draft.culprits else {wait.rank.number for wait in waits}
    waiting = sorted(held_up.intersection(graph.job.ranks) - set(draft.culprits))
    draft.evidence += _step_facts(graph, draft) if draft.holds_up_job else ()
    waited_s = draft.lasted_s or max((graph.age_s(wait) for wait in waits if not wait.background), default=0.0)
    _admit_thin_evidence(graph, draft, waits, waited_s)
    if any(wait.rank.process.from_dump for wait in waits):
        waited_s = 0.0
        if draft.kind != "mismatch":
            draft.confidence = "likely" if draft.confidence == "proven" else draft.confidence
            draft.evidence.append("A dump has no time of its own, so this takes it that the job had stopped.")
    unseen = set(draft.unseen_culprits)
    lost = (silence for silence in graph.job.snapshot.silences if not unseen.isdisjoint(silence.ranks))
    return Finding(
        kind=draft.kind,
        confidence=draft.confidence,
        culprits=sorted(number for number in (*draft.culprits, *draft.unseen_culprits) if number >= 0),
        culprit_pids=[pid for number in sorted(draft.culprits) if (pid := graph.job.members[number].process.pid)],
        culprit_hosts=graph.job.hosts_of(draft.culprits) | {silence.host: [] for silence in lost},
        waiting=waiting,
        operations=_summarise(graph, [*draft.divergences, *({w.rank.number: w.call} for w in waits)]),
        locations=[] if draft.unseen_culprits else _locations(graph, draft),
        headline=draft.headline,
        evidence=_merge_repeats(draft.evidence),
        advice=_merge_repeats(draft.advice),
        standings=_standings(graph, draft, affected) if draft.holds_up_job else [],
        waited_s=round(waited_s, 1),
        figures=draft.figures,
    )
