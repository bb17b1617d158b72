"""`straggler`: one rank keeps arriving last, and the job still moves."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from hangdoctor.analysis import describe
from hangdoctor.analysis.align.activity import was_seen_sending_or_receiving
from hangdoctor.analysis.align.arrivals import NOTICEABLE_NS, Collective, WaitLog, timed_collectives
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.candidate import Candidate, Summary, blame
from hangdoctor.analysis.facts import Call, Fact
from hangdoctor.model.diagnosis import OperationSummary
from hangdoctor.model.layers import user_frame

_FEWEST_DELAYS = 12
_PERSISTENT_SHARE = 0.8
_COSTLY_SHARE = 0.1


class ArrivesLast(Fact, frozen=True):
    """The rank was last in `times` of `delays` noticeable delays, most often at this call."""

    rank: int
    call: Call
    times: int
    delays: int
    cost_s: float
    elapsed_s: float


def _in_group(job: Job, collectives: list[Collective], log: WaitLog) -> Candidate | None:
    delays: list[tuple[int, int, Collective]] = []
    group = collectives[0].group
    for previous, collective in pairwise(collectives):
        last, runner_up = sorted(collective.waited_ns, key=collective.waited_ns.__getitem__)[:2]
        since_ns, until_ns = previous.calls[last].entered_ns, collective.calls[last].entered_ns
        own_ns = collective.waited_ns[runner_up] - log.between(last, since_ns, until_ns)
        if own_ns >= NOTICEABLE_NS and not log.may_miss_a_wait(job.ranks[last], group, since_ns, until_ns):
            delays.append((last, own_ns, collective))
    if len(delays) < _FEWEST_DELAYS:
        return None
    ((number, times),) = Counter(last for last, _, _ in delays).most_common(1)
    rank, own = job.ranks[number], [delay for delay in delays if delay[0] == number]
    elapsed_s = (collectives[-1].calls[number].entered_ns - collectives[0].calls[number].entered_ns) / 1e9
    cost_s = sum(ns for _, ns, _ in own) / 1e9
    if times < _PERSISTENT_SHARE * len(delays) or not 0 < _COSTLY_SHARE * elapsed_s <= cost_s:
        return None
    ((site, _),) = Counter(collective.calls[number].site for _, _, collective in own).most_common(1)
    call = next(collective.calls[number] for _, _, collective in reversed(own) if collective.calls[number].site == site)
    others, frame = sorted(set(group.members) - {number}), user_frame(rank.frames(call))
    operations = [OperationSummary(call.name, group.title, call.seq, others)]
    return Candidate(
        "straggler",
        ArrivesLast(number, describe.call(rank, call), times, len(delays), cost_s, elapsed_s),
        blame([number], "likely"),
        holds_up_job=False,
        summary=Summary(others, operations, [rank.location(frame)] if frame else [], [rank.process.pid]),
        figures={"last_share": round(times / len(delays), 3), "cost_share": round(cost_s / elapsed_s, 3)},
    )


def _sends_or_receives(rank: Rank) -> bool:
    return was_seen_sending_or_receiving(rank) or any(op.counted_apart for op in rank.process.operations[-64:])


def detect(job: Job) -> Iterator[Candidate]:
    if any(map(_sends_or_receives, job.ranks.values())):
        return  # a pipeline's stages are late by design, and what each waited for is not on record here
    by_group = [collectives for group in job.groups if (collectives := list(timed_collectives(job, group)))]
    log = WaitLog([collective for collectives in by_group for collective in collectives])
    found = filter(None, (_in_group(job, collectives, log) for collectives in by_group))
    yield from sorted(found, key=lambda candidate: -candidate.figures["cost_share"])[:1]
