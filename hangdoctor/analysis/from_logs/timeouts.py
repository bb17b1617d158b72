"""What the timeouts of torch's NCCL watchdog show."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.from_logs.names import at_most, listed, ranks_of
from hangdoctor.analysis.signatures import family
from hangdoctor.model.diagnosis import Confidence, Finding, Kind, OperationSummary
from hangdoctor.model.logs import DEFAULT_GROUP, DumpSignal, Logs, Timeout
from hangdoctor.model.ranges import fold, name_ranks

# Peers differ in these by design, and sends and receives are counted apart.
_INCOMPARABLE = ("", "send", "recv", "coalesced", "unknown")
_EQUAL_SIZES = ("all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
_GROWS_WITH_GROUP = ("all_gather_into_tensor", "reduce_scatter_tensor")
_MAX_COHORTS = 6
_RECORDER = (
    "Set TORCH_FR_BUFFER_SIZE=2000 (before torch 2.8: TORCH_NCCL_TRACE_BUFFER_SIZE) and TORCH_NCCL_DUMP_ON_TIMEOUT=1, "
    "and give the Flight Recorder dumps of all ranks to `hangdoctor analyze`."
)

Cohort = list[Timeout]


def _split(timeouts: Iterable[Timeout], key: Callable[[Timeout], Hashable]) -> list[Cohort]:
    cohorts: dict[Hashable, Cohort] = {}
    for timeout in timeouts:
        cohorts.setdefault(key(timeout), []).append(timeout)
    return list(cohorts.values())


def _call(timeout: Timeout) -> Hashable:
    return timeout.operation, timeout.elements if timeout.operation in _EQUAL_SIZES else None


def _cohorts(timeouts: Iterable[Timeout]) -> list[Cohort]:
    """The lowest position first, and there the largest."""
    cohorts = _split(timeouts, lambda t: (t.group, t.group_title, t.seq, _call(t)))
    return sorted(cohorts, key=lambda cohort: (cohort[0].seq, -len(cohort), ranks_of(t.writer for t in cohort)))


def _who(cohort: Cohort) -> str:
    names = [name_ranks(ranks)] if (ranks := ranks_of(t.writer for t in cohort)) else []
    if local := {t.group_rank for t in cohort if t.writer.rank is None}:
        names.append(f"group rank{'s' if len(local) > 1 else ''} {fold(local)}")
    return listed(names)


def _what(timeout: Timeout) -> str:
    return f"{timeout.operation or 'operation'} #{timeout.seq}"


def _where(timeout: Timeout) -> str:
    return f' on group "{timeout.group_title}"' if timeout.group_title else ""


def _implied_size(timeout: Timeout) -> int:
    small, large = sorted(timeout.elements or (0, 0))
    return large // small if timeout.operation in _GROWS_WITH_GROUP and small and not large % small else 0


def _size(logs: Logs, cohort: Cohort) -> int:
    """0 if unknown."""
    stated = logs.world_size if cohort[0].group == DEFAULT_GROUP else 0
    sizes = {stated} if stated else {_implied_size(timeout) for timeout in cohort} - {0}
    return min(sizes) if len(sizes) == 1 and min(sizes) > max(t.group_rank for t in cohort) else 0


def _describe(cohort: Cohort) -> str:
    first, details = cohort[0], []
    if first.elements and len({timeout.elements for timeout in cohort}) == 1:
        given, taken = first.elements
        details.append(words.count(given, "element") + ("" if given == taken else f" in, {taken:,} out"))
        details += [f"so a group of {size}"] if (size := _implied_size(first)) else []
    if first.completed is not None and first.completed > 0 and len({t.completed for t in cohort}) == 1:
        details.append(f"#{first.completed} had finished")
    clock = f" at {first.clock}" if first.clock and len(cohort) == 1 else ""
    limit = f" after {first.limit_s:g} s" if first.limit_s else ""
    where = _where(first) or ", whose group is not shown"
    shown = f" ({', '.join(details)})" if details else ""
    return words.sentence(f"{_who(cohort)} timed out{clock}{limit} in {_what(first)}{shown}{where}")


def _observe_signals(logs: Logs) -> Iterator[str]:
    signals = logs.dump_signals
    if raisers := {signal.raised_by for signal in signals if signal.raised_by is not None}:
        heard = {signal.rank for signal in signals} - raisers
        yield words.sentence(
            f"{name_ranks(raisers)} reported a timeout{f' to {name_ranks(heard)}' if heard else ''}; "
            "the first to report is one that waited, and no culprit for that"
        )
    by_counters: dict[tuple[int, int], list[int]] = {}
    for signal in signals:
        by_counters.setdefault((signal.enqueued, signal.completed), []).append(signal.rank)
    sentences = (
        f"On the default group, {name_ranks(ranks)} had enqueued #{enqueued} and finished #{completed}."
        for (enqueued, completed), ranks in sorted(by_counters.items())
    )
    yield from at_most(3, sentences, "pair of counters")
    is_idle = signals and all(signal.enqueued == signal.completed for signal in signals)
    if is_idle and not logs.timeouts and raisers & {signal.rank for signal in signals}:
        yield "Nothing was pending there, so what timed out was probably in another group."


def observe(logs: Logs) -> Iterator[str]:
    yield from at_most(_MAX_COHORTS, map(_describe, _cohorts(logs.timeouts)), "timed-out operation")
    if any(timeout.writer.rank is None for timeout in logs.timeouts):
        yield "A group rank is the `[Rank N]` of torch's message, which is the global rank only in the default group."
    yield from _observe_signals(logs)


def _finding(logs: Logs, kind: Kind, headline: str, first: Cohort, *evidence: str) -> Finding:
    leading = set(map(id, first))
    cohorts = [*_cohorts(first), *_cohorts(t for t in logs.timeouts if id(t) not in leading)]
    return Finding(
        kind=kind,
        confidence="possible",
        culprits=[],
        waiting=ranks_of(timeout.writer for timeout in logs.timeouts),
        operations=[
            OperationSummary(c[0].operation, c[0].group_title or None, c[0].seq, ranks_of(t.writer for t in c))
            for c in cohorts[:100]
            if c[0].operation
        ],
        headline=headline,
        evidence=list(evidence),
        advice=[_RECORDER],
        waited_s=max((timeout.limit_s for timeout in first), default=0.0),
    )


def _blame(finding: Finding, ranks: list[int], confidence: Confidence) -> None:
    finding.culprits, finding.confidence = ranks, confidence
    finding.waiting = [rank for rank in finding.waiting if rank not in ranks]


def _could_be_one_group(cohort: Cohort) -> bool:
    """Each place in a group is taken once. Groups that come from one split can even share a name."""
    ranked = [timeout.writer.rank for timeout in cohort if timeout.writer.rank is not None]
    is_distinct = len({t.group_rank for t in cohort}) == len(cohort) and len(set(ranked)) == len(ranked)
    groups = {timeout.group for timeout in cohort} - {""}
    is_renumbered = any(t.writer.rank not in (None, t.group_rank) for t in cohort)
    has_subgroup = any(t.group_title and t.group != DEFAULT_GROUP for t in cohort)
    return is_distinct and len(groups) <= 1 and not (DEFAULT_GROUP in groups and (is_renumbered or has_subgroup))


def _meetings(logs: Logs) -> Iterator[Cohort]:
    """The timeouts at one position of what is, or may be, one group."""
    comparable = (timeout for timeout in logs.timeouts if timeout.operation not in _INCOMPARABLE)
    for cohort in sorted(_split(comparable, lambda t: t.seq), key=lambda cohort: cohort[0].seq):
        yield from (c for c in _split(cohort, lambda t: t.group) if c[0].group and _could_be_one_group(c))
        if not all(timeout.group for timeout in cohort) and _could_be_one_group(cohort):
            yield cohort


def _mismatch(logs: Logs, meeting: Cohort) -> Finding | None:
    sides = sorted(_split(meeting, _call), key=lambda side: (-len(side), min(t.group_rank for t in side)))
    # An uneven all_gather or reduce_scatter runs as broadcasts or reductions, and a barrier as an all_reduce.
    families = {family(side[0].operation).replace("barrier", "all_reduce") for side in sides}
    sized = {side[0].elements for side in sides if side[0].operation in _EQUAL_SIZES and side[0].elements}
    if len(families) == 1 and len(sized) <= 1:
        return None

    def calls(side: Cohort) -> str:
        size = f" of {words.count(side[0].elements[0], 'element')}" if side[0].elements and len(families) == 1 else ""
        return f"{_who(side)} called {side[0].operation}{size}"

    is_one_group, size = all(timeout.group for timeout in meeting), _size(logs, meeting)
    headline = f"at #{meeting[0].seq}{_where(meeting[0]) if is_one_group else ''}, {listed([*map(calls, sides[:3])])}"
    finding = _finding(logs, "mismatch", headline, meeting)
    finding.advice.insert(0, "Look for a branch, or a number of batches, that differs between these ranks.")
    odd = [timeout for side in sides[1:] for timeout in side]
    has_majority = 2 * len(sides[0]) > (size or max(timeout.group_rank for timeout in meeting) + 1)
    if not is_one_group:
        finding.evidence.append("That is a mismatch if they are in one group, which the log does not show.")
    elif has_majority and not logs.is_truncated and (size or not logs.is_deduplicated):
        _blame(finding, ranks_of(timeout.writer for timeout in odd), "likely" if size else "possible")
        whole = f"the group's {size} members" if size else f"the {len(meeting)} that logged it; the group may be larger"
        finding.evidence.append(f"The first of those calls was made by {len(sides[0])} of {whole}.")
        return finding
    else:
        finding.confidence = "likely"
    finding.evidence.append("No majority of one group is seen, so neither side is named as the one that strayed.")
    return finding


def _lags(signal: DumpSignal, seq: int) -> bool:
    return max(signal.enqueued, 0) == max(signal.completed, 0) == seq - 1


def _absence(logs: Logs, meeting: Cohort) -> Finding | None:
    """A rank that lags may wait in another group, so it is blamed only if no other rank could hold it up."""
    if (first := meeting[0]).group != DEFAULT_GROUP or not all(timeout.group for timeout in meeting):
        return None
    timed_out = set(ranks_of(timeout.writer for timeout in logs.timeouts))
    late = {signal.rank for signal in logs.dump_signals if _lags(signal, first.seq)} - {t.group_rank for t in meeting}
    if not late:
        return None
    headline = f"{name_ranks(late)} never enqueued {_what(first)}{_where(first)}, in which {_who(meeting)} timed out"
    finding = _finding(logs, "absent", headline, meeting)
    present = {t.group_rank for t in meeting} | {s.rank for s in logs.dump_signals if s.enqueued >= first.seq}
    size = _size(logs, meeting)
    seen = present | late | timed_out | {signal.rank for signal in logs.dump_signals}
    is_whole = len(present) + 1 == (size or max(seen) + 1) and (size or not logs.is_deduplicated)
    has_waited = late & (timed_out | {signal.raised_by for signal in logs.dump_signals})
    if len(late) == 1 and is_whole and not has_waited and not logs.is_truncated:
        _blame(finding, sorted(late), "likely" if size else "possible")
        doubt = "" if size else " that the logs show; they do not state the job's size"
        finding.evidence.append(f"It was enqueued by every other rank{doubt}.")
        finding.evidence.append("A call counts once it has returned, so that rank may also be stuck inside it.")
        finding.advice.insert(0, f"Read what {name_ranks(late)} logged last, and take its stack with `py-spy dump`.")
    else:
        finding.kind = "undecided"
        finding.evidence.append("A rank that lags may itself wait for another, in a group or a rank that is not shown.")
    return finding


def find_divergence(logs: Logs) -> Finding | None:
    meetings = list(_meetings(logs))
    found = (rule(logs, meeting) for rule in (_mismatch, _absence) for meeting in meetings)
    return next(filter(None, found), None)


def _who_else(logs: Logs, cohorts: list[Cohort]) -> Iterator[str]:
    first = cohorts[0]
    together = [timeout for cohort in cohorts for timeout in cohort]
    if len({timeout.seq for timeout in together}) > 1 and _could_be_one_group(together):
        last, is_known = cohorts[-1], all(timeout.group for timeout in together)
        lead = f"{_who(last)} got {last[0].seq - first[0].seq} further than {_who(first)}"
        yield words.sentence(lead if is_known else f"if the group is the same, {lead}")
    meeting = together if _could_be_one_group(together) else first
    if not _could_be_one_group(meeting) or not (size := _size(logs, meeting)):
        return
    if size == len(first) and first[0].group:
        yield f"All {size} members enqueued it, so none was absent: a device or the network did not finish it."
    elif size <= 1 << 20 and (unseen := set(range(size)) - {timeout.group_rank for timeout in meeting}):
        who = name_ranks(unseen) if meeting[0].group == DEFAULT_GROUP else f"that group's {name_ranks(unseen)}"
        yield f"No such timeout is shown of {who}, which proves nothing: lines get lost, and launchers end ranks."


def find(logs: Logs) -> Finding | None:
    if cohorts := _cohorts(logs.timeouts):
        first = cohorts[0]
        headline = (
            f"{_who(first)} timed out in {_what(first[0])}{_where(first[0])}; the logs do not show who held it up"
        )
        return _finding(logs, "undecided", headline, first, *_who_else(logs, cohorts))
    if logs.dump_signals:
        raisers = {signal.raised_by for signal in logs.dump_signals if signal.raised_by is not None}
        who = name_ranks(raisers) if raisers else "some rank"
        finding = _finding(logs, "undecided", f"a collective timed out on {who}; the logs do not show which", [])
        finding.waiting = sorted(raisers)
        return finding
    return None
