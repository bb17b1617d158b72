"""What streams, graphs and NCCL's ways add to a finding of any rule."""

from collections.abc import Iterator

from hangdoctor.analysis import device_words
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.device_state import standstills
from hangdoctor.analysis.drafts import Calls, Draft
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.analysis.rules.transport import NOBODY_IS_BLAMED
from hangdoctor.model.operations import Operation
from hangdoctor.model.ranges import name_ranks

_MAX_SIDES = 3


def _by_ranks(said: dict[int, str]) -> Iterator[tuple[list[int], str]]:
    sides: dict[str, list[int]] = {}
    for number, text in said.items():
        sides.setdefault(text, []).append(number)
    return ((numbers, text) for text, numbers in list(sides.items())[:_MAX_SIDES])


def _streams(job: Job, members: list[Rank]) -> Iterator[str]:
    places = {m.number: device_words.halt_words(m, halt) for m in members for halt in standstills(m.process)[:1]}
    for numbers, place in _by_ranks(places):
        yield f"The stream of {words.name_members(job, numbers)} stands {place}."


def _graphs(job: Job, calls: Calls) -> Iterator[str]:
    """Which graph each rank replays at the position where they diverged."""
    said = {}
    for number, call in calls.items():
        rank = job.ranks[number]
        replay = device_words.replay_at(rank, call.replay_ns) if isinstance(call, Operation) else None
        said[number] = replay and (
            f"{device_words.replay_words(replay)}, from {device_words.replay_place(rank, replay)}. "
            f"That graph holds {device_words.contents(rank, replay)}"
        )
    if any(said.values()):
        for numbers, text in _by_ranks({number: text or "no graph" for number, text in said.items()}):
            yield f"On {name_ranks(numbers)} it is part of {text}."


def add_to(draft: Draft, graph: WaitGraph) -> None:
    job, affected = graph.job, sorted(draft.involved | graph.behind(draft.involved))
    waits = [wait for number in affected for wait in graph.waits[number]]
    first = [wait for wait in waits if any(wait.call is calls.get(wait.rank.number) for calls in draft.divergences)]
    if draft.kind == "transport" and any(wait.is_in_replay for wait in first):
        draft.kind, draft.confidence = "undecided", "possible"
        unclear = "A replay shows only as a whole, so one rank's stuck kernel looks the same as a stuck link."
        draft.evidence = [unclear if line == NOBODY_IS_BLAMED else line for line in draft.evidence]
        draft.advice.insert(0, "Rerun without CUDA graphs, and the markers will tell which.")
    if creating := {wait.rank.number for wait in waits if wait.may_create_communicator}:
        draft.evidence.append(
            f"For {name_ranks(creating)} it is the first operation there, in which NCCL creates its communicator "
            "unless init_process_group was given device_id."
        )
    if draft.kind in ("device", "transport", "stall", "undecided"):
        said = set(draft.culprits if draft.kind == "device" else ())  # the headline has those
        draft.evidence += _streams(job, [job.members[number] for number in affected if number not in said])
    meetings = {wait.meeting for wait in first}
    calls = {wait.rank.number: wait.call for wait in waits if wait.meeting in meetings}
    draft.evidence += _graphs(job, {**calls, **draft.divergences[-1]}) if draft.divergences else ()
    if timeouts := [wait.operation.timeout_s for wait in waits if wait.operation and graph.nears_timeout(wait)]:
        draft.evidence.append(f"torch's watchdog ends the job once an operation has waited {min(timeouts):g} s.")
