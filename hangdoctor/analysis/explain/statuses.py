"""The table of a finding: what each rank that it affects is doing, with equal ranks in one row."""

from typing import Literal, NamedTuple

from msgspec import structs

from hangdoctor.analysis import describe
from hangdoctor.analysis.align import activity
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.candidate import Candidate
from hangdoctor.analysis.detectors.streams import StreamPosition, stream_position
from hangdoctor.analysis.facts import Call, Place, Who
from hangdoctor.analysis.graph.positions import current_frame
from hangdoctor.analysis.graph.wait_graph import WaitGraph
from hangdoctor.analysis.graph.waits import Wait
from hangdoctor.model.code import Frame
from hangdoctor.model.layers import user_frame

_MANY = 64
State = Literal[
    "waiting",
    "failed",
    "last_seen",
    "ended",
    "stopped",
    "device",
    "queue",
    "elsewhere",
    "phase",
    "input",
    "running",
    "blocked",
]


class Activity(NamedTuple):
    state: State
    call: Call | None = None
    """The one that it waits in, or else its last. Its group is empty if it is the finding's own."""
    is_inside: bool = False
    position: StreamPosition | None = None
    phase: str = ""
    is_brief: bool = False


class Status(NamedTuple):
    who: Who
    activity: Activity
    place: Place | None
    is_culprit: bool


def wait_state(wait: Wait) -> State:
    return "failed" if wait.failed else "last_seen" if wait.rank.has_ended else "waiting"


def _waiting(wait: Wait, candidate: Candidate, in_brief: bool) -> Activity:
    group = wait.group.title if wait.group and wait.group is not candidate.group else ""
    if in_brief:
        named = describe.call_name(wait.rank, wait.call)
        return Activity(
            wait_state(wait), Call(named.name, group=group, origin=named.origin, via=named.via), is_brief=True
        )
    return Activity(wait_state(wait), structs.replace(describe.awaited(wait), group=group, group_ranks=(), place=None))


def _last_call(rank: Rank, candidate: Candidate) -> tuple[Call | None, bool]:
    for last in rank.process.operations[-1:]:
        call, used = describe.call_name(rank, last), rank.groups.get(last.group)
        if used and candidate.group and used is not candidate.group:
            call = structs.replace(call, group=used.title)
        return call, last.state == "blocked"
    return None, False


def _activity(graph: WaitGraph, rank: Rank, candidate: Candidate, is_culprit: bool, in_brief: bool) -> Activity:
    wait = min(graph.waits[rank.number], key=lambda wait: wait.background, default=None)
    if wait and not (wait.background and is_culprit):
        return _waiting(wait, candidate, in_brief)
    if rank.has_ended or rank.process.stopped_by:
        return Activity("ended" if rank.has_ended else "stopped", *_last_call(rank, candidate))
    if rank.stalled_stream:
        return Activity("device", position=stream_position(rank, rank.stalled_stream))
    if message := rank.awaited_message:
        return Activity("queue", Call(message.name, message.seq, rank.queues[message.group].label))
    if candidate.kind != "stall" and rank.number >= 0:
        return Activity("elsewhere", *_last_call(rank, candidate))
    if rank.process.phases:
        return Activity("phase", phase=rank.process.phases[-1].name)
    if activity.waits_for_input(graph.job, rank):
        return Activity("input")
    return Activity("running" if activity.is_running(rank.process) else "blocked", *_last_call(rank, candidate))


def _awaited_on_device(graph: WaitGraph, rank: Rank) -> Frame | None:
    """The line of that call. The hosts have run ahead of it by different amounts, and would need a row each."""
    waits = [wait for wait in graph.waits[rank.number] if not wait.background]
    is_on_device = waits and waits[0].group and waits[0].group.first_view.on_device
    return user_frame(rank.frames(waits[0].call)) if is_on_device else None


def statuses(graph: WaitGraph, candidate: Candidate, numbers: set[int]) -> list[Status]:
    """In a large job, ranks that wait only behind others come last, and without their positions and peers."""
    rows: dict[tuple[bool, bool, int, Activity, Place | None], list[int]] = {}
    culprits, is_large = set(candidate.culprits), len(numbers) > _MANY or bool(graph.job.represented)
    near = candidate.scope | {w.rank.number for w in graph.waits_on(candidate.scope) if w.group is candidate.group}
    for number in sorted(numbers):
        rank, is_far = graph.job.members[number], is_large and number not in near
        frame = (_awaited_on_device(graph, rank) if is_large else None) or current_frame(graph, rank, candidate.group)
        # Hosts may have the same code in different folders.
        place = Place(frame.file.rpartition("/")[2], frame.line, frame.function) if frame else None
        doing = _activity(graph, rank, candidate, number in culprits, is_far)
        rows.setdefault((number not in culprits, is_far, -min(number, 0), doing, place), []).append(number)
    return [
        Status(describe.members(graph.job, same), doing, place, not is_innocent)
        for (is_innocent, _, _, doing, place), same in sorted(rows.items(), key=lambda row: (row[0][:3], row[1]))
    ]
