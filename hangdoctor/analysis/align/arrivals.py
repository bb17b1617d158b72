"""How long each member of a finished collective waited for the last to arrive.

Some times are only polled, so each is a range. Two hosts' clocks are never compared: a collective ends at about the
same moment for all of its members, so between hosts, arrivals are measured back from that end.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from hangdoctor.analysis.align.group import SharedGroup
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.model.operations import Operation, needs_everyone

NOTICEABLE_NS = 5_000_000

_BLOCKED_NS = 1_000_000  # a shorter wait may have found the operation long finished
_RECORDER_POLL_NS = 100_000_000  # twice the agent's period


class _Range(NamedTuple):
    earliest_ns: int
    latest_ns: int


class Collective(NamedTuple):
    group: SharedGroup
    calls: dict[int, Operation]
    waited_ns: dict[int, int]
    """For the last to arrive, at least."""
    may_have_waited_ns: dict[int, int]
    """At most."""


def _by_events(call: Operation, range_ms: tuple[int, int] | None) -> _Range | None:
    return range_ms and _Range(*(call.entered_ns + ms * 10**6 for ms in range_ms))


def _end_on_host(rank: Rank, call: Operation) -> _Range | None:
    if call.source == "flight_recorder" or (call.awaited and not call.waited_ns):  # C++ or a future waits for it
        if not rank.coverage.has_heartbeat:  # only the agent polls the recorder
            return None
        seen_ns = call.finished_ns or call.entered_ns + _RECORDER_POLL_NS  # it had ended by the first poll
        return _Range(max(call.entered_ns, seen_ns - _RECORDER_POLL_NS), seen_ns)
    if not call.finished_ns:
        return None
    began_ns, ended_ns = call.blocked_during_ns
    return _Range(ended_ns if ended_ns - began_ns >= _BLOCKED_NS else call.entered_ns, call.finished_ns)


def _arrival(rank: Rank, call: Operation, on_device: bool, one_clock: bool) -> _Range | None:
    """A host runs ahead, so only CUDA events tell when its device arrives."""
    arrival = _by_events(call, call.reached_ms) if on_device else _Range(call.entered_ns, call.entered_ns)
    if one_clock or arrival is None:
        return arrival
    end = _by_events(call, call.ended_ms) if on_device else _end_on_host(rank, call)
    return end and _Range(arrival.earliest_ns - end.latest_ns, min(0, arrival.latest_ns - end.earliest_ns))


def timed_collectives(job: Job, group: SharedGroup) -> Iterator[Collective]:
    if group.is_uncounted or not 1 < len(group.comparable) == len(group.members):
        return
    one_clock = len({job.ranks[number].process.host for number in group.comparable}) == 1
    for seq in sorted(group.collectives[next(iter(group.comparable))]):
        calls = group.at(seq)
        has_synchronised = all(op.state == "finished" and needs_everyone(op) for op in calls.values())
        if len(calls) < len(group.members) or not has_synchronised:
            continue
        on_device = group.first_view.on_device
        arrivals = {n: at for n, op in calls.items() if (at := _arrival(job.ranks[n], op, on_device, one_clock))}
        if len(arrivals) == len(calls):
            last = _Range(*map(max, zip(*arrivals.values(), strict=True)))
            at_least = {number: max(0, last.earliest_ns - at.latest_ns) for number, at in arrivals.items()}
            at_most = {number: last.latest_ns - at.earliest_ns for number, at in arrivals.items()}
            yield Collective(group, calls, at_least, at_most)


class _Spans:
    def __init__(self, spans: Iterable[tuple[int, float]]) -> None:
        ordered = sorted(spans)
        self._starts, self._ends = [start for start, _ in ordered], list(accumulate((end for _, end in ordered), max))

    def overlap(self, after_ns: int, before_ns: int) -> bool:
        count = bisect_left(self._starts, before_ns)
        return count > 0 and self._ends[count - 1] > after_ns


def _untimed_wait(call: Operation, on_device: bool) -> tuple[int, float] | None:
    """When it may have held up its rank."""
    if on_device:
        return call.entered_ns, call.last_event_ns if call.state == "finished" else math.inf
    if call.source == "flight_recorder":
        return call.entered_ns, call.finished_ns or call.entered_ns + 1
    return (call.entered_ns, call.last_event_ns) if call.last_event_ns - call.entered_ns >= NOTICEABLE_NS else None


class WaitLog:
    """How long a rank had waited in other groups, which makes it late through no fault of its own."""

    def __init__(self, collectives: list[Collective]) -> None:
        self._timed = {id(call) for collective in collectives for call in collective.calls.values()}
        waits = defaultdict(list)
        for collective in collectives:
            for number, waited_ns in collective.may_have_waited_ns.items():
                waits[number].append((collective.calls[number].entered_ns, waited_ns))
        self._times = {number: sorted(at for at, _ in own) for number, own in waits.items()}
        self._totals = {number: [0, *accumulate(ns for _, ns in sorted(own))] for number, own in waits.items()}
        self._uncounted: dict[tuple[int, SharedGroup], tuple[_Spans, _Spans]] = {}

    def between(self, number: int, after_ns: int, before_ns: int) -> int:
        times, totals = self._times[number], self._totals[number]
        return totals[bisect_right(times, before_ns - 1)] - totals[bisect_right(times, after_ns)]

    def _waits_for_outsiders(self, rank: Rank, group: SharedGroup) -> tuple[_Spans, _Spans]:
        """From the call to the wait of those that are timed, and the whole of those that are not."""
        members = set(group.members)
        inside = {key for key, other in rank.groups.items() if other.members and members.issuperset(other.members)}
        on_device = {view.id for view in rank.process.groups if view.on_device}
        calls = [op for op in rank.process.operations if op.group not in inside]
        untimed = (_untimed_wait(op, op.group in on_device) for op in calls if id(op) not in self._timed)
        timed = ((op.entered_ns, op.waited_ns) for op in calls if id(op) in self._timed)
        return _Spans(timed), _Spans(filter(None, untimed))

    def may_miss_a_wait(self, rank: Rank, group: SharedGroup, after_ns: int, before_ns: int) -> bool:
        """It may have waited for a rank from outside the group, in a way that `between` does not count."""
        if (key := (rank.number, group)) not in self._uncounted:
            self._uncounted[key] = self._waits_for_outsiders(rank, group)
        timed, untimed = self._uncounted[key]
        return timed.overlap(after_ns, after_ns + 1) or untimed.overlap(after_ns, before_ns)
