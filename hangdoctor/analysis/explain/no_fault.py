"""The state of a job in which no detector finds a fault: healthy, idle or unknown."""

from collections.abc import Iterator

from hangdoctor.analysis import describe
from hangdoctor.analysis.align import activity
from hangdoctor.analysis.align.progress import ProgressCounter, gauge_is_stale, pending_work, progress_counters
from hangdoctor.analysis.explain.conclusion import Verdict
from hangdoctor.analysis.facts import Call, Fact, Reporter, Who
from hangdoctor.analysis.graph.lateness import Lateness, late_ranks
from hangdoctor.analysis.graph.wait_graph import WaitGraph

_JUST_NOW_S = 1.0


class WaitsForWork(Fact, frozen=True):
    """These ranks wait for work, and the ranks behind them for a command."""

    ranks: tuple[int, ...]


class WarmingUp(Fact, frozen=True):
    """Others wait for these ranks, which are busy with start-up or compilation."""

    ranks: tuple[int, ...]


class BackgroundWait(Fact, frozen=True):
    """Background threads of the `waiting` ranks wait for these ranks, while the job's main work goes on."""

    ranks: tuple[int, ...]
    waiting: tuple[int, ...]
    call: Call
    seconds: float


class IdleOrStuck(Fact, frozen=True):
    """Others wait for these ranks in a broadcast or receive, and no stack tells whether they are idle."""

    ranks: tuple[int, ...]


class ProcessesStopped(Fact, frozen=True):
    """These processes are stopped, which is not yet known to be a fault."""

    who: Who


class WithinThreshold(Fact, frozen=True):
    """Others wait for these ranks, but not yet for the threshold."""

    ranks: tuple[int, ...]
    threshold_s: float


class NothingFinished(Fact, frozen=True):
    """No operation of these ranks was seen to finish while the job was observed."""

    ranks: tuple[int, ...]
    observed_s: float


class RequestsOnHold(Fact, frozen=True):
    """So many requests wait for something outside their engine, or for it to wake up. They are not pending work."""

    count: int


class GaugeStale(Fact, frozen=True):
    """The metrics show pending work, and every process waits for work."""

    reporter: Reporter


class MetricsNotAnswering(Fact, frozen=True):
    """The metrics endpoint has not answered for this long."""

    seconds: float


class NoProgressYet(Fact, frozen=True):
    """Work is pending and none got done, but not yet for the threshold."""

    seconds: float
    threshold_s: float


class DumpsEmpty(Fact, frozen=True):
    """The Flight Recorder dumps have no operations, or are each of another moment."""


class DumpsShowNoFault(Fact, frozen=True):
    """No detector finds a fault in the Flight Recorder dumps."""

    has_unfinished: bool
    has_gloo: bool
    ranks_without_dump: tuple[int, ...]


_REMARKS = {Lateness.IDLE: WaitsForWork, Lateness.WARMING_UP: WarmingUp, Lateness.UNCLEAR: IdleOrStuck}


def _may_have_just_stopped(graph: WaitGraph) -> set[int]:
    """Ranks that have kept others waiting for most of the observation. That they moved at its start proves nothing."""
    job, late = graph.job, late_ranks(graph).get(Lateness.IN_TIME, {})
    communicating = (rank for rank in job.ranks.values() if rank.process.communicated_ns)
    has_no_recorder = any(group.is_uncounted for group in job.groups)
    if has_no_recorder or any(map(activity.was_seen_sending_or_receiving, communicating)):
        return set()  # nothing shows when those calls finish
    still_s = {number: job.age_s(job.ranks[number], activity.last_finished_ns(job.ranks[number])) for number in late}
    return {n for n, wait in late.items() if min(graph.age_s(wait), still_s[n]) > job.coverage.window_s / 2}


def _not_moving(graph: WaitGraph) -> set[int]:
    """Live ranks that were not seen to move, and that do not just wait for one that was."""
    live = {number: rank for number, rank in graph.job.ranks.items() if not rank.has_ended}
    moving = {number for number, rank in live.items() if activity.was_seen_moving(graph.job, rank)}
    moving -= _may_have_just_stopped(graph)
    return live.keys() - moving - {number for number in graph.behind(moving) if graph.waits[number]}


def unsettled(graph: WaitGraph) -> Iterator[Fact]:
    """What a short observation could not settle."""
    job, judged, still = graph.job, late_ranks(graph), _not_moving(graph)
    if graph.stopped:
        yield ProcessesStopped(describe.members(job, graph.stopped))
    elif late := describe.ranks(still.intersection(judged.get(Lateness.IN_TIME, ()))):
        yield WithinThreshold(late, job.threshold_s(job.ranks[late[0]]))
    elif still and not judged:
        yield NothingFinished(describe.ranks(still), job.coverage.window_s)


def _by_pending_count(graph: WaitGraph, counters: list[ProgressCounter]) -> Verdict:
    """A count of pending work settles what stacks and CPU use only hint at."""
    job, first, metrics, window_s = graph.job, counters[0], graph.job.snapshot.served, graph.job.coverage.window_s
    if first.is_stalled and gauge_is_stale(job, first):
        others_work = any(counter.replica and counter.is_advancing for counter in counters)
        return Verdict("healthy" if others_work else "idle", remarks=[GaugeStale(describe.reporter(job, first))])
    if window_s and graph.stopped:
        return Verdict("unknown", remarks=list(unsettled(graph)))
    if metrics and metrics.silent_s > 0:
        return Verdict("unknown", remarks=[MetricsNotAnswering(metrics.silent_s)])
    if window_s and first.stalled_s >= window_s:
        return Verdict("unknown", remarks=[NoProgressYet(first.stalled_s, first.threshold_s)])
    just_worked = any(c.member and job.age_s(c.member, c.progress.advanced_ns) < _JUST_NOW_S for c in counters)
    on_hold = [RequestsOnHold(metrics.on_hold)] if metrics and metrics.on_hold else []
    return Verdict("healthy" if pending_work(job) or just_worked else "idle", remarks=on_hold)


def _may_hide_a_fault(graph: WaitGraph) -> bool:
    """It would have a finding if every record were known to be complete."""
    job = graph.job
    is_stalled = bool(job.incomplete) and any(counter.is_stalled for counter in progress_counters(job))
    return is_stalled or (bool(job.incomplete) and Lateness.ABSENT in late_ranks(graph))


def _state(graph: WaitGraph) -> Verdict:
    job, judged = graph.job, late_ranks(graph)
    if Lateness.UNCLEAR in judged or _may_hide_a_fault(graph):
        return Verdict("unknown")
    if counters := [counter for counter in progress_counters(job) if counter.progress.pending is not None]:
        return _by_pending_count(graph, counters)
    live = [rank for rank in job.ranks.values() if not rank.has_ended]
    all_wait_for_input = bool(live) and all(activity.waits_for_input(job, rank) for rank in live)
    if all_wait_for_input or (Lateness.IDLE in judged and Lateness.IN_TIME not in judged):
        return Verdict("idle")
    if job.coverage.window_s and _not_moving(graph):
        return Verdict("unknown", remarks=list(unsettled(graph)))
    return Verdict("healthy")


def _background_waits(graph: WaitGraph) -> Iterator[BackgroundWait]:
    if late := late_ranks(graph).get(Lateness.IN_BACKGROUND):
        wait = max(late.values(), key=graph.age_s)
        waiting = describe.ranks(other.rank.number for other in graph.waits_on(late) if other.background)
        yield BackgroundWait(describe.ranks(late), waiting, describe.awaited(wait), round(graph.age_s(wait), 1))


def with_clock(graph: WaitGraph) -> Verdict:
    judged, verdict = late_ranks(graph), _state(graph)
    late = [remark(describe.ranks(judged[lateness])) for lateness, remark in _REMARKS.items() if lateness in judged]
    return verdict._replace(remarks=[*late, *_background_waits(graph), *verdict.remarks])


def without_clock(graph: WaitGraph) -> Verdict:
    """Dumps cannot show that a job moves."""
    job = graph.job
    if all(rank.coverage.history == "none" for rank in job.ranks.values()):
        return Verdict("unknown", remarks=[DumpsEmpty()])
    has_gloo = any(not group.first_view.on_device for group in job.groups)
    missing = describe.ranks(set(job.expected_ranks) - job.ranks.keys())
    return Verdict("unknown", remarks=[DumpsShowNoFault(bool(graph.all_waits()), has_gloo, missing)])
