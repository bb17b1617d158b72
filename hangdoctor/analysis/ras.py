"""What NCCL's RAS adds to a finding. It is the one view of NCCL calls that are made from C++.

Its counts are launches by the host. A process that has launched fewer than its peers may only be waiting: for its
device, in another communicator, or in a send or receive, which is not counted. So counts alone blame nobody.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hangdoctor.analysis import suspects
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.explanations import explain_ranks
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.model.conditions import Thread
from hangdoctor.model.diagnosis import Confidence
from hangdoctor.model.ras import ANY_COLLECTIVE, MISSING, Cohort, Communicator, RasProcess, RasReport

_MAX_SENTENCES = 4
_MAX_NAMED = 3
_SPINNING_SHARE = 0.2
_DEVICE_CALL = re.compile(r"\b(cu|cuda|hip|cublas|cublasLt|cudnn)[A-Z]|\blib(cuda|cudart|amdhip64)\b")
_PEER_CALL = re.compile(r"\b(P?MPI_|ompi_|opal_|ucp_|nvshmem|p?nccl[A-Z]|gloo::|c10d::)|\blib(mpi|nccl|ucp)\w*\.so")
# These stand in the driver or in a library at all times.
_SERVICE_THREAD = re.compile(r"cuda(-EvtHandlr|[0-9a-f]{8,})$")
_SERVICE_LOOP = re.compile(r"ncclProxy(Service|Progress)|rasThreadMain|ncclIbAsyncThreadMain|progress_engine")


class _Difference(NamedTuple):
    """In how many collectives of one type the ranks of one communicator have launched."""

    communicator: Communicator
    operation: str
    cohorts: list[tuple[int, Cohort]]
    """With their counts, the lowest first."""

    @property
    def behind(self) -> Cohort:
        return self.cohorts[0][1]

    @property
    def ahead(self) -> Cohort:
        rest = [cohort for _, cohort in self.cohorts[1:]]
        return Cohort(sum(cohort.size for cohort in rest), [rank for cohort in rest for rank in cohort.ranks])

    def processes(self, cohort: Cohort) -> list[RasProcess]:
        return _processes(self.communicator, cohort)

    def is_listed(self, cohort: Cohort) -> bool:
        return len(self.processes(cohort)) == cohort.size

    def may_be_ahead(self, process: RasProcess) -> bool:
        is_unlisted = not self.is_listed(self.ahead) and process not in self.processes(self.behind)
        return is_unlisted or process in self.processes(self.ahead)


def _processes(communicator: Communicator, cohort: Cohort) -> list[RasProcess]:
    return [communicator.processes[rank] for rank in cohort.ranks if rank in communicator.processes]


def _differences(report: RasReport) -> list[_Difference]:
    return [
        _Difference(communicator, operation, sorted(cohorts.items(), key=lambda item: item[0]))
        for communicator in report.communicators
        for operation, cohorts in communicator.launched.items()
        if len(cohorts) > 1
    ]


def _members(job: Job, processes: Iterable[RasProcess]) -> list[Rank]:
    pids = {process.pid_here for process in processes} - {0}
    host = job.snapshot.ras.host if job.snapshot.ras else ""
    return [m for m in job.members.values() if m.process.pid in pids and host in ("", m.process.host)]


def _name(job: Job, processes: list[RasProcess], size: int) -> str:
    """A communicator's ranks are not the job's, so a process that is not in the snapshot goes by its pid."""
    members = _members(job, processes)
    pids = {member.process.pid for member in members}
    others = [process for process in dict.fromkeys(processes) if process.pid_here not in pids][:_MAX_NAMED]
    names = [words.name_members(job, [member.number for member in members])] if members else []
    names += [f"pid {process.pid_here or process.pid} on {process.node}" for process in others]
    if rest := size - sum(process.pid_here in pids or process in others for process in processes):
        names.append(f"{rest} more" if names else words.count(rest, "unlisted rank"))
    return " and ".join(names)


def _title(communicator: Communicator) -> str:
    size = f" ({words.count(communicator.size, 'rank')})" if communicator.size else ""
    return f"NCCL communicator {communicator.hash}{size}"


def _on_counts(job: Job, difference: _Difference) -> str:
    shown = difference.cohorts[:_MAX_NAMED]
    sides = [f"{count} by {_name(job, difference.processes(cohort), cohort.size)}" for count, cohort in shown]
    more = "; more by the rest" if len(difference.cohorts) > len(shown) else ""
    return f"{difference.operation} launches differ in {_title(difference.communicator)}: {'; '.join(sides)}{more}"


def _observations(job: Job, report: RasReport, differences: list[_Difference]) -> Iterator[str]:
    for processes, verb in ((report.dead, "has given up for dead"), (report.silent, "got no answer from")):
        if processes:
            yield f"NCCL's RAS {verb} {_name(job, processes, len(processes))}"
    for communicator in report.communicators:
        for trouble, cohort in communicator.troubles.items():
            if trouble != MISSING or not (report.dead or report.silent):
                who = _name(job, _processes(communicator, cohort), cohort.size)
                yield f"RAS says of {who} in {_title(communicator)}: {trouble}"
    yield from (_on_counts(job, difference) for difference in differences)


def _evidence(job: Job, report: RasReport, differences: list[_Difference]) -> Iterator[str]:
    observations = list(_observations(job, report, differences))
    yield from (f"{observation}." for observation in observations[:_MAX_SENTENCES])
    if hidden := len(observations[_MAX_SENTENCES:]):
        yield f"The bundle has {hidden} more from NCCL's RAS."
    if differences and not report.is_steady:
        yield "Those counts were not seen to stand still, and in a job that moves they differ all the time."
    if not observations and not report.communicator_count:
        yield "NCCL's RAS knows of no communicator."
    elif not observations:
        yield (
            f"NCCL's RAS finds nothing amiss in {words.count(report.communicator_count, 'communicator')}. "
            "That clears nobody: it counts launches, not completions, and no sends, receives or graph replays."
        )


def _working_threads(member: Rank) -> Iterator[Thread]:
    for thread in member.process.threads:
        if not _SERVICE_THREAD.match(thread.name) and not _stands_in(thread, _SERVICE_LOOP):
            yield thread


def _stands_in(thread: Thread, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(frame) for frame in thread.native_frames)


def _waits_for_device(member: Rank) -> bool:
    return any(_stands_in(thread, _DEVICE_CALL) for thread in _working_threads(member))


def _is_elsewhere(graph: WaitGraph, member: Rank) -> bool:
    """Only native stacks can show that a host does not wait for its device: in Python, any line may."""
    threads = list(_working_threads(member))
    read = [thread for thread in threads if any(re.match(r"[A-Za-z_]", frame) for frame in thread.native_frames)]
    # py-spy reads only Python's threads, which is enough where torch makes the NCCL calls.
    uses_torch = any(group.on_device for group in member.process.groups)
    if not read or (len(read) < len(threads) and not uses_torch) or member.has_ended:
        return False
    # CUDA and MPI wait by spinning, often in code that has no symbols.
    if _waits_for_device(member) or any(t.cpu_share >= _SPINNING_SHARE or _stands_in(t, _PEER_CALL) for t in threads):
        return False
    return not member.process.stacks or not (
        suspects.is_waiting(graph, member) or suspects.is_looping(graph.job, member)
    )


def _is_comparable(report: RasReport, differences: list[_Difference]) -> bool:
    if not report.is_steady or report.dead or report.silent or any(known.troubles for known in report.communicators):
        return False
    return all(
        difference.operation != ANY_COLLECTIVE
        and difference.is_listed(difference.behind)
        and difference.behind.size + difference.ahead.size == difference.communicator.size
        for difference in differences
    )


def _support(job: Job, difference: _Difference) -> Confidence | None:
    """A few that are ahead may have launched one too many. In a tie, the others must be seen to wait."""
    if difference.ahead.size > difference.behind.size:
        return "likely"
    peers = _members(job, difference.processes(difference.ahead))
    is_awaited = len(peers) == difference.behind.size and all(map(_waits_for_device, peers))
    return "possible" if is_awaited else None


def _blame(draft: Draft, graph: WaitGraph, differences: list[_Difference]) -> None:
    """One that is ahead anywhere may be waiting there, so a culprit is the only one that is behind and never ahead."""
    job = graph.job
    behind = {process for difference in differences for process in difference.processes(difference.behind)}
    for difference in differences:
        behind.difference_update(difference.processes(difference.ahead))
    members = _members(job, behind)
    if len(behind) != 1 or len(members) != 1:
        return
    (process,), (member,) = behind, members
    if any(difference.may_be_ahead(process) for difference in differences) or not _is_elsewhere(graph, member):
        return
    lagging = (difference for difference in differences if difference.processes(difference.behind).count(process) == 1)
    support = {_support(job, difference): difference for difference in lagging}
    confidence: Confidence = "likely" if "likely" in support else "possible"
    if (clearest := support.get(confidence)) is None:
        return
    draft.blame([member.number], confidence)
    draft.involved.add(member.number)
    missed = f"{clearest.operation} #{clearest.cohorts[0][0] + 1}"
    draft.headline = f"{member.name} has not launched NCCL {missed}, which its peers have; {draft.headline}"
    draft.evidence.append(
        f"{words.capital(member.name)} is ahead in no communicator, and its native stacks show no wait in CUDA, "
        "NCCL or MPI."
    )
    draft.advice = [line for line in draft.advice if not line.startswith("Compare the stacks")]
    draft.advice.insert(0, f"Read the native stacks of {member.name} for what keeps it from that call.")
    draft.explain(explain_ranks(job, draft.culprits, None, in_step=False))


def add_to(draft: Draft, graph: WaitGraph) -> None:
    report = graph.job.snapshot.ras
    if report is None or not draft.holds_up_job:
        return
    differences = _differences(report)
    draft.evidence += _evidence(graph.job, report, differences)
    if draft.kind in ("stall", "undecided") and not draft.culprits and _is_comparable(report, differences):
        _blame(draft, graph, differences)
