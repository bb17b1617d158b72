"""Adds what a job's logs prove to its diagnosis, and says so where that is little."""

from collections.abc import Iterator

from msgspec.structs import replace

from hangdoctor.analysis import ras
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.from_logs import alarms, crashes, gpus, launches, stacks, timeouts
from hangdoctor.analysis.from_logs.names import COLLECT
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.model.diagnosis import Diagnosis, Finding, State
from hangdoctor.model.logs import Logs
from hangdoctor.model.ranges import name_ranks

# A cause comes before what it leads to, and a rule that can name a culprit before one that cannot.
_CAUSES = (crashes.find, timeouts.find_divergence, alarms.find_mismatch, launches.find, stacks.find)
_FAULTS = (timeouts.find, alarms.find, crashes.find_failure)
_MAX_ADDED = 4


def _observe_ras(graph: WaitGraph) -> Iterator[str]:
    if report := graph.job.snapshot.ras:
        draft = Draft("undecided", "possible", [], set(), 0, "")
        ras.add_to(draft, graph)
        yield from draft.evidence
        for known in report.communicators[:2]:
            for operation, cohorts in known.launched.items():
                ahead = cohorts[max(cohorts)] if len(cohorts) > 1 else None
                if ahead and ahead.ranks and 2 * ahead.size < sum(cohort.size for cohort in cohorts.values()):
                    yield (
                        f"In {operation} on {known.hash}, the minority is ahead and does not lag: "
                        f"{name_ranks(ahead.ranks)} of that communicator."
                    )


def _observations(logs: Logs, culprits: list[int]) -> Iterator[str]:
    yield from timeouts.observe(logs)
    yield from alarms.observe(logs)
    yield from crashes.observe(logs, culprits)
    yield from launches.observe(logs)
    yield from stacks.observe(logs)
    yield from gpus.observe(logs)


def _caveats(logs: Logs) -> Iterator[str]:
    if logs.is_deduplicated:
        yield "Ray merged lines that differ only in their numbers, which erases ranks. Set RAY_DEDUP_LOGS=0."
    if logs.is_truncated:
        yield "The logs hold more distinct messages than are kept, so some were dropped. Give those of one run only."


def _state(logs: Logs, finding: Finding, fault: Finding | None) -> State:
    """Stacks, counts and the kernel log can look the same in a job that still moves."""
    if finding.kind == "exited":
        return "failed"
    if fault is None:
        return "unknown"
    return "hung" if alarms.shows_a_hang(logs) else "failed"


def _from_logs(graph: WaitGraph, logs: Logs) -> Diagnosis:
    fault = next(filter(None, (rule(logs) for rule in _FAULTS)), None)
    device = gpus.find(logs)
    finding = next(filter(None, (rule(logs) for rule in _CAUSES)), None) or fault or device
    seen = [*_observations(logs, finding.culprits if finding else []), *_observe_ras(graph)]
    if finding is None:
        closing = "That does not show whether the job hung." if seen else "The logs show no sign of a fault."
        return Diagnosis(state="unknown", remarks=[*seen, *_caveats(logs), f"{closing} {COLLECT}"])
    told = finding.headline.lower()
    finding.evidence += [line for line in seen if line.lower().removesuffix(".") != told]
    finding.operations = finding.operations or (fault.operations if fault else []) or crashes.operations(logs)
    if not finding.waiting and fault:
        finding.waiting = [rank for rank in fault.waiting if rank not in finding.culprits]
    if finding.kind != "device" and device:
        finding.advice.append(f"Check whether the job used that device then: {device.headline}.")
    if finding.kind != "device" and not (finding.kind == "exited" and finding.culprits):
        finding.advice.append(COLLECT)
    return Diagnosis(state=_state(logs, finding, fault), findings=[finding], remarks=list(_caveats(logs)))


def _merge(graph: WaitGraph, logs: Logs, known: Diagnosis, logged: Diagnosis) -> Diagnosis:
    """Other sources see more than logs do, so their findings stand."""
    faults = [finding for finding in known.findings if finding.kind != "straggler"]
    if not faults:
        if logged.is_fault:
            return replace(logged, findings=logged.findings + known.findings, remarks=known.remarks + logged.remarks)
        return replace(known, remarks=[*known.remarks, *_observations(logs, []), *_observe_ras(graph), *_caveats(logs)])
    first, culprits = known.findings[0], [rank for finding in faults for rank in finding.culprits]
    waiting = {rank for finding in faults for rank in finding.waiting}
    is_open = all(finding.kind == "undecided" and not (finding.culprits or finding.culprit_pids) for finding in faults)
    if is_open and any(finding.culprits and waiting.isdisjoint(finding.culprits) for finding in logged.findings):
        return replace(known, findings=logged.findings + known.findings, remarks=known.remarks + logged.remarks)
    crash = next((finding for finding in logged.findings if finding.kind == "exited"), None)
    if (
        crash
        and first.kind == "absent"
        and crash.culprits == first.culprits
        and all(p.from_dump for p in graph.job.snapshot.ranks)
    ):
        return replace(logged, findings=[replace(crash, waiting=first.waiting, operations=first.operations)])
    # The timeouts only repeat what the operations on record show.
    seen = [*crashes.observe(logs, culprits), *gpus.observe(logs), *stacks.observe(logs), *alarms.observe(logs)]
    added = [f"From the logs: {line}" for line in (seen or list(timeouts.observe(logs)))[:_MAX_ADDED]]
    return replace(known, findings=[replace(first, evidence=first.evidence + added), *known.findings[1:]])


def conclude(graph: WaitGraph, diagnosis: Diagnosis) -> Diagnosis:
    if (logs := graph.job.snapshot.logs) is None:
        return diagnosis
    logged = _from_logs(graph, logs)
    return logged if logs.stand_alone else _merge(graph, logs, diagnosis, logged)
