"""`device`: a rank enqueued the work, and its device never finished it.

A GPU that spins, or a driver that does not answer, is as often a victim's. So neither names a culprit.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from hangdoctor.analysis import describe
from hangdoctor.analysis.align import activity
from hangdoctor.analysis.align.device_state import stalled_streams
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.progress import progress_counters
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.candidate import Attribution, Candidate, TieReason, blame, nobody
from hangdoctor.analysis.detectors.gpu_faults import gpu_faults, gpu_loads
from hangdoctor.analysis.detectors.streams import StreamPosition, Work, replay_work, stream_position
from hangdoctor.analysis.facts import Caveat, Fact, Who
from hangdoctor.analysis.graph.positions import replay_at
from hangdoctor.analysis.graph.wait_graph import WaitGraph
from hangdoctor.analysis.graph.waits import Wait
from hangdoctor.model.kernels import kernels_of
from hangdoctor.model.streams import FATAL_ERRORS

_MAX_EXPLAINED = 4
_ALSO_A_VICTIMS = (220, 226, 719)  # a link has two ends, and a kernel may trap when it gives up on a peer
DeviceState = Literal["failed", "behind", "stopped", "no_answer"]


class DeviceStuck(Fact, frozen=True):
    """The devices of these processes do not finish their work. `unfinished` is work that their peers did finish."""

    who: Who
    state: DeviceState
    unfinished: Work | None
    position: StreamPosition | None
    is_live: bool
    kernels_are_listed: bool = False


class DeviceBehind(Fact, frozen=True):
    """This process's device has not finished work that its peers have."""

    who: Who
    unfinished: Work


class CudaError(Fact, frozen=True):
    """The CUDA driver returned an error from which this process's context cannot recover."""

    who: Who
    error: int
    name: str


class DriverQueryBlocked(Fact, frozen=True):
    """A query to this process's CUDA driver has not returned."""

    who: Who
    seconds: float


class UnrecordedCommunication(Caveat, frozen=True):
    """The stalled stretch of the stream may hold communication that is not on record."""


@dataclass(frozen=True)
class _Symptoms:
    unfinished: list[Wait]
    """Overdue waits on a device that lack no rank."""
    behind: dict[Rank, Wait]
    stalled: dict[Rank, float]
    """Devices that stand in no wait, with for how long."""
    unanswered: dict[Rank, float]
    failed: list[Rank]


def _errors(member: Rank, of_its_own: bool) -> list[Fact]:
    codes = [s.error for s in member.process.streams if s.error and (s.error not in _ALSO_A_VICTIMS) == of_its_own]
    return [CudaError(describe.who(member), code, FATAL_ERRORS.get(code, "")) for code in codes[:1]]


def _faults(job: Job, member: Rank) -> list[Fact]:
    return [*gpu_faults(job, member), *_errors(member, of_its_own=True)]


def _is_unfinished(graph: WaitGraph, wait: Wait) -> bool:
    if wait.group is None or not wait.group.first_view.on_device or wait.group.shows_only_waiting:
        return False
    lacks_a_rank = wait.needs.missing or wait.needs.unknown
    return not (lacks_a_rank or wait.failed or wait.background) and graph.is_overdue(wait)


def _is_moving(job: Job, member: Rank) -> bool:
    recently_s = job.snapshot.thresholds.stall_after_s / 2
    return any(job.age_s(member, stream.moved_ns) < recently_s for stream in member.process.streams)


def _threshold_with_no_waiter_s(job: Job) -> float:
    """With nobody held up, it may be in one long kernel, or wait unseen for a peer that has a reason to be late."""
    members = job.members.values()
    if any(activity.is_busy_compiling(job, other) for other in members):
        return math.inf
    return max(filter(None, map(job.phase_timeout_s, members)), default=job.threshold_with_no_waiter_s)


def _stalled(graph: WaitGraph, work_is_stalled: bool) -> dict[Rank, float]:
    job, found, no_waiter_s = graph.job, {}, cache(_threshold_with_no_waiter_s)
    for member in (m for m in job.members.values() if m.process.streams and not graph.is_blocked(m.number)):
        end = graph.exits.get(member.number)
        for stall in graph.stalled_streams(member)[:1] if end is None or end.role != "clean" else ():
            lasted_s = min(stall.lasted_s, job.age_s(member, stall.since_ns))
            waits = [wait for wait in graph.earliest_on(member.number) if graph.is_overdue(wait, member)]
            if work_is_stalled:
                threshold_s = job.progress_s / 2
            elif waits:
                threshold_s = job.threshold_s(member)
            elif stall.stream.from_kernel_events:  # NCCL may only have failed to report a kernel
                threshold_s = math.inf
            else:
                threshold_s = math.inf if _is_moving(job, member) else no_waiter_s(job)
            if lasted_s >= threshold_s or any(map(graph.nears_timeout, waits)):
                found[member] = lasted_s
    return found


def _unanswered(job: Job) -> dict[Rank, float]:
    queries = ((m, job.age_s(m, s.query_ns)) for m in job.members.values() for s in m.process.streams if s.query_ns)
    longest_last = sorted(queries, key=lambda query: (query[0].number, query[1]))
    return {member: seconds for member, seconds in longest_last if seconds >= job.threshold_s(member) / 2}


def _symptoms(graph: WaitGraph) -> _Symptoms:
    job = graph.job
    has_devices = bool(job.snapshot.hardware) or any(member.process.streams for member in job.members.values())
    work_is_stalled = has_devices and any(counter.is_stalled for counter in progress_counters(job))
    unfinished = [wait for wait in graph.all_waits() if _is_unfinished(graph, wait)]
    stalled = _stalled(graph, work_is_stalled)
    if not (unfinished or stalled or work_is_stalled):
        return _Symptoms([], {}, {}, {}, [])
    behind = {wait.rank: wait for wait in unfinished if wait.is_left_behind}
    return _Symptoms(
        unfinished, behind, stalled, _unanswered(job), [m for m in job.members.values() if _faults(job, m)]
    )


def _unfinished_work(wait: Wait) -> Work:
    replay = replay_at(wait.rank, wait.operation.replay_ns) if wait.operation else None
    return replay_work(replay) if replay else Work("operation", describe.awaited(wait))


def _position(member: Rank) -> StreamPosition | None:
    return next((stream_position(member, stall) for stall in stalled_streams(member.process)), None)


def _cause(job: Job, state: DeviceState, suspects: list[Rank], symptoms: _Symptoms) -> DeviceStuck:
    wait = symptoms.behind.get(suspects[0]) if state == "failed" or len(suspects) == 1 else None
    positions = {_position(member) for member in (suspects if state == "stopped" else suspects[:1])}
    position = positions.pop() if len(positions) == 1 and state in ("failed", "stopped") and not wait else None
    unfinished = _unfinished_work(wait) if wait else None
    are_listed = all(kernels_of(job.snapshot, member.process) is not None for member in suspects)
    return DeviceStuck(describe.who(*suspects), state, unfinished, position, job.coverage.is_live, are_listed)


def _candidate(
    graph: WaitGraph, state: DeviceState, suspects: list[Rank], attribution: Attribution, waits: list[Wait]
) -> Candidate:
    job, symptoms, numbers = graph.job, graph.computed_once(_symptoms), {member.number for member in suspects}
    held_up = [*graph.waits_on(sorted(numbers)), *waits]
    onsets = [stall.since_ns for member in suspects for stall in stalled_streams(member.process)]
    own = [wait for wait in waits if wait.rank.number in numbers and wait.is_left_behind]
    first = next(iter(own or held_up), None)
    explained = suspects[:_MAX_EXPLAINED]
    facts = [fact for member in explained for fact in (*_faults(job, member), *gpu_loads(job, member))]
    facts += [DriverQueryBlocked(describe.who(m), s) for m, s in list(symptoms.unanswered.items())[:_MAX_EXPLAINED]]
    facts += [fact for member in job.members.values() for fact in _errors(member, of_its_own=False)]
    return Candidate(
        "device",
        _cause(job, state, suspects, symptoms),
        attribution,
        frozenset((*numbers, *(wait.rank.number for wait in waits))),
        min([*onsets, *(wait.since_ns for wait in held_up)], default=0),
        facts,
        first.group if first else None,
        [{first.rank.number: first.call}] if first else [],
        lasted_s=max(symptoms.stalled.values(), default=0.0),
    )


def _widened(candidate: Candidate, members: Iterable[Rank]) -> Candidate:
    return replace(candidate, scope=candidate.scope.union(member.number for member in members))


def _blamed_if(is_sure: bool, graph: WaitGraph, candidate: Candidate, otherwise: TieReason) -> Candidate:
    if is_sure:
        return candidate
    not_waiting = (rank for number, rank in graph.job.ranks.items() if not graph.waits[number])
    return _widened(replace(candidate, attribution=nobody("possible", otherwise)), not_waiting)


def detect_failure(graph: WaitGraph) -> Iterator[Candidate]:
    """The driver reports a fault of a process's own device."""
    symptoms = graph.computed_once(_symptoms)
    if failed := symptoms.failed:
        stuck = {*symptoms.stalled, *symptoms.behind}
        attribution = blame((member.number for member in failed), "proven" if stuck.issuperset(failed) else "likely")
        yield _widened(_candidate(graph, "failed", failed, attribution, symptoms.unfinished), stuck)


def _is_surely_behind(graph: WaitGraph, behind: dict[Rank, Wait]) -> bool:
    """Unless the device itself was asked, any rank that is not waiting may be the real cause."""
    asked = (r.coverage.has_device_states or (w.operation and w.operation.started_ns) for r, w in behind.items())
    return all(asked) or all(map(graph.is_blocked, graph.job.expected_ranks))


def _is_only_suspect(graph: WaitGraph, suspect: Rank) -> bool:
    """Any other rank that is stuck out of sight may be what its kernel waits for."""
    job = graph.job
    others = [rank for rank in job.ranks.values() if rank is not suspect]
    if not others or job.unseen_count:
        return not job.unseen_count
    accounted = (
        graph.is_blocked(rank.number) or (not stalled_streams(rank.process) and activity.waits_for_input(job, rank))
        for rank in others
    )
    return bool(graph.waits_on([suspect.number])) and all(accounted)


def detect_stall(graph: WaitGraph) -> Iterator[Candidate]:
    """A device has stopped, and the driver reports no fault."""
    symptoms = graph.computed_once(_symptoms)
    if behind := symptoms.behind:
        attribution = blame((rank.number for rank in behind), "likely")
        found = _widened(_candidate(graph, "behind", list(behind), attribution, [*behind.values()]), symptoms.stalled)
        listed = list(behind.items())[:_MAX_EXPLAINED] if len(behind) > 1 else []
        each = [DeviceBehind(describe.who(rank), _unfinished_work(wait)) for rank, wait in listed]
        found = replace(found, facts=[*each, *found.facts])
        yield _blamed_if(_is_surely_behind(graph, behind), graph, found, "watchdog_may_lag")
    elif stalled := list(symptoms.stalled):
        first = stalled[0]
        is_sure = len(stalled) == 1 and first.stalled_stream is not None and _is_only_suspect(graph, first)
        found = _candidate(graph, "stopped", stalled, blame([first.number], "likely"), [])
        if is_sure and len(graph.job.ranks) > 1:
            found = replace(found, facts=[*found.facts, UnrecordedCommunication()])
        yield _blamed_if(is_sure, graph, found, "kernel_may_wait")
    elif unanswered := list(symptoms.unanswered):
        yield _candidate(graph, "no_answer", unanswered, nobody("possible", "driver_may_wait"), symptoms.unfinished)
