"""`straggler`: one rank keeps arriving last, and the job still moves."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.job import Job, SharedGroup
from hangdoctor.model.diagnosis import Finding, OperationSummary
from hangdoctor.model.layers import user_frame
from hangdoctor.model.operations import Operation, needs_everyone
from hangdoctor.model.ranges import name_ranks

_FEWEST_DELAYS = 12
_NOTICEABLE_NS = 5_000_000
_PERSISTENT_SHARE = 0.8
_COSTLY_SHARE = 0.1


class _Meeting(NamedTuple):
    group: SharedGroup
    calls: dict[int, Operation]
    waited_ns: dict[int, int]
    """For the last to arrive."""


def _meetings(job: Job, group: SharedGroup) -> Iterator[_Meeting]:
    """A device's host runs ahead, so when it issues a call says nothing of when the device arrives."""
    if group.first_view.on_device or group.is_uncounted or not 1 < len(group.comparable) == len(group.members):
        return
    one_clock = len({job.ranks[number].process.host for number in group.comparable}) == 1
    for seq in sorted(group.collectives[next(iter(group.comparable))]):
        calls = group.at(seq)
        if len(calls) < len(group.members) or not all(
            op.state == "finished" and needs_everyone(op) for op in calls.values()
        ):
            continue
        if one_clock or all(op.finished_ns for op in calls.values()):
            arrived = {n: op.entered_ns - (0 if one_clock else op.finished_ns) for n, op in calls.items()}
            last_ns = max(arrived.values())
            yield _Meeting(group, calls, {number: last_ns - at for number, at in arrived.items()})


class _WaitLog:
    """How long a rank had waited in other groups, which makes it late through no fault of its own."""

    def __init__(self, meetings: list[_Meeting]) -> None:
        waits = defaultdict(list)
        for meeting in meetings:
            for number, waited_ns in meeting.waited_ns.items():
                waits[number].append((meeting.calls[number].entered_ns, waited_ns))
        self._times = {number: sorted(at for at, _ in own) for number, own in waits.items()}
        self._totals = {number: [0, *accumulate(ns for _, ns in sorted(own))] for number, own in waits.items()}

    def between(self, number: int, after_ns: int, before_ns: int) -> int:
        times, totals = self._times[number], self._totals[number]
        return totals[bisect_right(times, before_ns - 1)] - totals[bisect_right(times, after_ns)]


def _in_group(job: Job, meetings: list[_Meeting], log: _WaitLog) -> Finding | None:
    delays: list[tuple[int, int, _Meeting]] = []
    for previous, meeting in pairwise(meetings):
        last, runner_up = sorted(meeting.waited_ns, key=meeting.waited_ns.__getitem__)[:2]
        since_ns, until_ns = previous.calls[last].entered_ns, meeting.calls[last].entered_ns
        own_ns = meeting.waited_ns[runner_up] - log.between(last, since_ns, until_ns)
        if own_ns >= _NOTICEABLE_NS:
            delays.append((last, own_ns, meeting))
    if len(delays) < _FEWEST_DELAYS:
        return None
    ((number, times),) = Counter(last for last, _, _ in delays).most_common(1)
    rank, group, own = job.ranks[number], meetings[0].group, [delay for delay in delays if delay[0] == number]
    elapsed_s = (meetings[-1].calls[number].entered_ns - meetings[0].calls[number].entered_ns) / 1e9
    cost_s = sum(ns for _, ns, _ in own) / 1e9
    if times < _PERSISTENT_SHARE * len(delays) or not 0 < _COSTLY_SHARE * elapsed_s <= cost_s:
        return None
    ((site, _),) = Counter(meeting.calls[number].site for _, _, meeting in own).most_common(1)
    call = next(meeting.calls[number] for _, _, meeting in reversed(own) if meeting.calls[number].site == site)
    others, frame = sorted(set(group.members) - {number}), user_frame(rank.frames(call))
    return Finding(
        kind="straggler",
        confidence="likely",
        culprits=[number],
        culprit_pids=[rank.process.pid],
        culprit_hosts=job.hosts_of([number]),
        waiting=others,
        operations=[OperationSummary(call.name, group.title, call.seq, others)],
        locations=[rank.location(frame)] if frame else [],
        headline=f"rank {number} arrived last {times} times of {len(delays)}{words.on_group(group)}, "
        f"which costs {name_ranks(others)} {min(1, cost_s / elapsed_s):.0%} of the time",
        evidence=[
            f"It is {words.duration(cost_s / times)} behind on average, most often at "
            f"{words.purpose(rank, call)}{words.called_from(rank, call)}.",
            f"That is {words.duration(cost_s)} of the last {words.duration(elapsed_s)}.",
        ],
        advice=["Look for work that only this rank does, a larger share of the data, or a slower core or device."],
        figures={"last_share": round(times / len(delays), 3), "cost_share": round(cost_s / elapsed_s, 3)},
    )


def find(job: Job) -> Iterator[Finding]:
    if any(op.counted_apart for rank in job.ranks.values() for op in rank.process.operations[-64:]):
        return  # a pipeline's stages are late by design, and what each waited for is not on record here
    by_group = [meetings for group in job.groups if (meetings := list(_meetings(job, group)))]
    log = _WaitLog([meeting for meetings in by_group for meeting in meetings])
    found = filter(None, (_in_group(job, meetings, log) for meetings in by_group))
    yield from sorted(found, key=lambda finding: -finding.figures["cost_share"])[:1]
