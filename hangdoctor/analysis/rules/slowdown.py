"""`slowdown`: work gets done, but step time, latency or backlog keeps growing, or output is held back."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise

from hangdoctor.analysis import activity, hotspots
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.analysis.ledgers import Ledger, ledgers
from hangdoctor.analysis.trends import Span, growths, per_event, spans
from hangdoctor.analysis.vocabulary import duration, figure
from hangdoctor.model.diagnosis import Cause, Confidence, Finding
from hangdoctor.model.progress import Counters

_SHORTEST_WINDOW_S = 10.0
_SMALLEST_RISE = 8  # requests
_RAMP = 1.3
_GROWTH, _STEEP_GROWTH = 3, 10
_HELD_SHARE = 0.8
_BURST = 8
_LONG_ANSWER = 16
_BLOCKED_LOOP_SHARE = 0.5

_ADVICE: dict[Cause, str] = {
    "overload": "Add capacity, or shed load. If the rate served is lower than it should be, check that requests are "
    "batched and not served one by one.",
    "leak": "Look for requests whose clients have gone and that are never aborted, or that no stop condition ends.",
    "backlog": "Report each request through hangdoctor.plugin.Requests, and this will tell overload from a leak.",
    "held-back output": "Move the blocking work off the event loop, or hand tokens on as soon as they are made.",
    "latency": "Look at what grows with time: a batch, a cache or a list that is never pruned.",
    "step time": "Look at what grows from step to step: the batch, a cache or a list that is never pruned.",
}


def window_s(progress_s: float) -> float:
    """How long a trend must have lasted."""
    return max(_SHORTEST_WINDOW_S, 3 * progress_s)


def _finding(cause: Cause, confidence: Confidence, headline: str, evidence: list[str], **figures: float) -> Finding:
    return Finding(
        kind="slowdown",
        confidence=confidence,
        culprits=[],
        headline=headline,
        evidence=evidence,
        advice=[_ADVICE[cause]],
        cause=cause,
        figures={name: round(value, 4) for name, value in figures.items()},
    )


def _mean_latency_s(span: Span) -> float | None:
    """Of the requests that finished in it, or else of all that ever did."""
    if finished := span.change("finished"):
        return span.change("latency_s") / finished or None
    last = span.at(span.end_ns)
    return last.latency_s / last.finished or None if last.finished else None


def _held_back(ledger: Ledger, shortest_s: float) -> Finding | None:
    """A queue or a long prompt also makes the first token late, so bursts or a blocked loop must bear it out."""
    span = next((span for span in spans(ledger.history, shortest_s) if span.change("streamed") >= 3), None)
    if span is None or not span.change("streamed_s"):
        return None
    answers, outputs = span.change("streamed"), span.change("outputs")
    first_s, last_s = span.change("first_output_s") / answers, span.change("streamed_s") / answers
    burst = outputs / span.change("deliveries") if span.change("deliveries") else 0.0
    blocked = min(1.0, span.rate("loop_lag_s"))
    is_late = first_s >= _HELD_SHARE * last_s and last_s >= 1 and outputs >= _LONG_ANSWER * answers
    if not is_late or (burst < _BURST and blocked < _BLOCKED_LOOP_SHARE):
        return None
    headline = f"output is held back: the first token takes {duration(first_s)} of a request's {duration(last_s)}"
    evidence = [f"Tokens go out in bursts of {burst:.0f}."] if burst >= _BURST else []
    if blocked >= _BLOCKED_LOOP_SHARE:
        evidence.append(
            f"The event loop of {ledger.name} was blocked for {blocked:.0%} of the last {span.seconds:.0f} s."
        )
    figures = {"first_output_s": first_s, "latency_s": last_s, "burst": burst, "loop_blocked_share": blocked}
    return _finding("held-back output", "likely", headline, evidence, **figures)


def _left_behind(span: Span, latency_s: float) -> float:
    """Served in turn, the backlog is just what arrived within one latency."""
    in_turn, now = span.last(max(1.0, 3 * latency_s)).arrivals, span.at(span.end_ns).pending or 0
    return now - in_turn if in_turn * 2 + 3 < now else 0


def _stays_behind(span: Span) -> bool:
    latency_s = _mean_latency_s(span.parts(2)[1])
    return bool(latency_s and _left_behind(span, latency_s))


def _backlog_grows(span: Span) -> bool:
    parts = span.parts()
    levels, rise = [part.usual_pending for part in parts], span.change("pending")
    if rise < _SMALLEST_RISE or not all(later - earlier >= rise / 12 for earlier, later in pairwise(levels)):
        return False
    # A server that is still filling up gets more done with each request that it takes in.
    ramp = min(_RAMP, 1 + (levels[-1] / max(1, levels[1]) - 1) / 2)
    is_filling = parts[-1].change("done") > ramp * parts[1].change("done") + 1
    if not parts[-1].change("done") or (is_filling and not _stays_behind(span)):
        return False
    if span.at(span.end_ns).finished is None:
        return levels[-1] >= 2 * levels[0]
    # A queue that keeps up still wanders, by about the square root of what passes through it.
    return rise >= 3 * math.sqrt(span.arrivals + span.change("finished"))


def _backlog(ledger: Ledger, shortest_s: float) -> Finding | None:
    span = next(filter(_backlog_grows, spans(ledger.history, shortest_s)), None)
    if span is None:
        return None
    before, now = span.at(span.start_ns).pending or 0, span.at(span.end_ns).pending or 0
    grown = f"According to {ledger.name}, the backlog grew from {before} to {now} in {span.seconds:.0f} s."
    figures = {"pending": now, "backlog_per_s": span.rate("pending"), "done_per_s": span.rate("done")}
    earlier_s, latency_s = (_mean_latency_s(half) for half in span.parts(2))
    if latency_s is None:
        headline = (
            f"the backlog grows by {figure(span.rate('pending'))} requests a second, "
            f"while {figure(span.rate('done'))} units of work a second get done"
        )
        doubt = "No request is known to have finished, so overload cannot be told from a leak."
        return _finding("backlog", "likely", headline, [grown, doubt], **figures)
    arriving, leaving = span.arrivals / span.seconds, span.rate("finished")
    figures |= {"arrivals_per_s": arriving, "finished_per_s": leaving, "latency_s": latency_s}
    rates = f"{figure(arriving)} a second arrive, and {figure(leaving)} a second finish"
    if behind := _left_behind(span, latency_s):
        evidence = [grown, f"Those that finish take {duration(latency_s)}, so at least {behind:.0f} are left behind."]
        if ledger.progress.oldest_ns:
            evidence.append(
                f"The oldest has been open for {duration((span.end_ns - ledger.progress.oldest_ns) / 1e9)}."
            )
        return _finding("leak", "likely", f"requests leak and never finish: {rates}", evidence, **figures)
    was = f"went from {duration(earlier_s)} to" if earlier_s else "is"
    evidence = [
        grown,
        f"Latency {was} {duration(latency_s)}, which fits a queue that is served in turn: nothing leaks.",
    ]
    return _finding("overload", "likely", f"requests arrive faster than they are served: {rates}", evidence, **figures)


def _lingering(ledger: Ledger, shortest_s: float) -> Finding | None:
    """One long answer looks the same, so it takes several, and far longer than is usual."""
    now = ledger.history[-1]
    if (now.finished or 0) < 10 or (now.pending or 0) < 3 or not now.latency_s:
        return None
    latency_s = now.latency_s / (now.finished or 1)
    span = next(spans(ledger.history, max(2 * shortest_s, 20 * latency_s)), None)
    if span is None or span.change("finished") or span.change("pending") or not span.parts()[-1].change("done"):
        return None
    headline = f"{words.count(now.pending or 0, 'request')} still run {span.seconds:.0f} s after the load has gone"
    evidence = [
        f"None has arrived or finished since, yet {figure(span.rate('done'))} units of work a second get done. "
        f"Those that finished took {duration(latency_s)}."
    ]
    figures = {"pending": now.pending or 0, "done_per_s": span.rate("done"), "latency_s": latency_s}
    return _finding("leak", "possible", headline, evidence, **figures, arrivals_per_s=0, finished_per_s=0)


def _latency(ledger: Ledger, shortest_s: float) -> Finding | None:
    points = per_event(ledger.history, lambda c: (c.at_ns, c.finished or 0, c.latency_s))
    for first_s, last_s, span in growths(ledger.history, points, shortest_s):
        before, *_, now = (part.usual_pending for part in span.parts())
        # Of requests that began together the short ones finish first, and more load is a reason of its own.
        is_steady = last_s <= span.seconds / 4 and 0 < 0.7 * before <= now <= 1.5 * before
        if last_s >= _GROWTH * first_s and is_steady and ledger.history[-1].at_ns - span.end_ns < shortest_s * 1e9 / 3:
            headline = f"latency keeps growing: from {duration(first_s)} to {duration(last_s)} in {span.seconds:.0f} s"
            evidence = [f"The load is steady, at about {words.count(now, 'request')} pending."]
            return _finding("latency", "likely", headline, evidence, latency_s=last_s, earlier_latency_s=first_s)
    return None


def _operations_a_step(member: Rank) -> float:
    sites = Counter(op.site for op in member.process.operations)
    repeated = [count for count in sites.values() if count >= 8]
    return sum(repeated) / min(repeated) if repeated else 1.0


def _may_be_resting(job: Job, span: Span) -> bool:
    """The gaps between a server's steps also grow when its load ebbs."""
    if span.at(span.end_ns).pending is not None:
        return not all(span.at(part.end_ns).pending for part in span.parts(16))
    return any(activity.waits_for_input(job, m) or hotspots.mostly_waits(job, m) for m in job.members.values())


def _step_time(job: Job, member: Rank, shortest_s: float) -> Finding | None:
    history, has_steps = member.process.history, bool(member.process.history[-1].steps)
    read: Callable[[Counters], tuple[int, int, float]] = (
        (lambda c: (c.advanced_ns, c.steps, c.advanced_ns / 1e9))
        if has_steps
        else (lambda c: (c.operated_ns, c.operations, c.operated_ns / 1e9))
    )
    scale = 1.0 if has_steps else _operations_a_step(member)
    for first, last, span in growths(history, per_event(history, read), shortest_s):
        first_s, last_s, (early, *_, late) = first * scale, last * scale, span.parts()
        does_less = not has_steps or early.change("done") >= _GROWTH * late.change("done")
        # A short step also grows as a server's batch fills, and then more gets done.
        matters = (last_s >= job.progress_s / 10 and last >= _GROWTH * first) or (
            last >= _STEEP_GROWTH * first and does_less
        )
        is_current = (history[-1].at_ns - span.end_ns) / 1e9 < max(3 * last_s, job.progress_s)
        if matters and is_current and not _may_be_resting(job, span):
            headline = (
                f"step time keeps growing: from {duration(first_s)} to {duration(last_s)} in {span.seconds:.0f} s"
            )
            evidence = [f"Steps are counted from the {'progress' if has_steps else 'collectives'} of {member.name}."]
            evidence += _growing_input(member)
            confidence: Confidence = "likely" if has_steps else "possible"
            return _finding("step time", confidence, headline, evidence, step_s=last_s, earlier_step_s=first_s)
    return None


def _growing_input(member: Rank) -> Iterator[str]:
    by_site = {op.site: op for op in reversed(member.process.operations) if op.inputs}
    for last in {op.site: op for op in member.process.operations if op.inputs}.values():
        before, now = by_site[last.site].inputs, last.inputs
        if before and now and now[0].elements >= _GROWTH * max(1, before[0].elements):
            yield (
                f"The input of {last.name}{words.called_from(member, last)}, grew from {words.tensors(before)} "
                f"to {words.tensors(now)}."
            )
            return


def _first(job: Job) -> tuple[Finding, Rank | None] | None:
    shortest_s = window_s(job.progress_s)
    counted = [ledger for ledger in ledgers(job) if ledger.history and ledger.progress.pending is not None]
    counted = sorted(counted, key=lambda ledger: ledger.history[-1].finished is None)
    counted = [ledger for ledger in counted if not (ledger.member and ledger.member.has_ended)]
    for rule in (_held_back, _backlog, _lingering, _latency):
        for ledger in counted:
            if finding := rule(ledger, shortest_s):
                return finding, ledger.member
    live = [member for member in job.members.values() if member.process.history and not member.has_ended]
    # One process speaks for the step: a scheduler if there is one, as only it knows when there is no work.
    lead = min(
        live, key=lambda m: (not (c := m.process.history[-1]).steps, c.pending is None, not c.operations), default=None
    )
    finding = _step_time(job, lead, shortest_s) if lead else None
    return (finding, lead) if finding else None


def find(job: Job) -> Iterator[Finding]:
    if found := _first(job):
        finding, member = found
        hotspots.add_to(finding, job, member)
        yield finding
