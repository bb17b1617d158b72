"""Questions that the monitor asks of a quick sample, to decide whether to collect more."""

from typing import NamedTuple

from hangdoctor.analysis.align import activity, baseline
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.analysis.align.work import is_within_allowance, work_of
from hangdoctor.analysis.detectors.ras import only_one_behind
from hangdoctor.analysis.graph.lateness import is_starting_up
from hangdoctor.analysis.graph.wait_graph import WaitGraph
from hangdoctor.analysis.resolve.ras import OPEN_KINDS
from hangdoctor.model.activity import MIN_CORES
from hangdoctor.model.diagnosis import Diagnosis, Finding
from hangdoctor.model.snapshot import Process, Snapshot

_JUST_NOW_S = 1.0
SAMPLES_OF_A_SPIN = 9
_MAX_SAMPLING_DELAY_S = 5.0
_LATE_KINDS = ("absent", "init", "stall")


def _has_overrun_a_phase(job: Job, rank: Rank) -> bool:
    timeouts = ((phase, job.snapshot.thresholds.phase_timeout([phase])) for phase in rank.process.phases)
    return any(timeout_s and job.age_s(rank, phase.since_ns) >= timeout_s for phase, timeout_s in timeouts)


def needs_other_nodes(snapshot: Snapshot) -> bool:
    """A rank has failed, has overrun a phase's timeout, or has waited too long for ranks that are out of sight."""
    graph = WaitGraph(job := Job(snapshot))
    if any(end.role in ("cause", "consequence") for end in graph.exits.values()):
        return True
    if any(rank.uncaught or _has_overrun_a_phase(job, rank) for rank in job.ranks.values() if not rank.has_ended):
        return True
    waits = (wait for wait in graph.all_waits() if wait.needs.unknown and not wait.background)
    return any(graph.is_overdue(wait) for wait in waits if not wait.rank.has_ended)


def is_compiling(snapshot: Snapshot) -> bool:
    job = Job(snapshot)
    return any(activity.is_busy_compiling(job, member) for member in job.members.values())


def excused_pids(snapshot: Snapshot) -> set[int]:
    """The ranks that have a good reason to be silent right now."""
    job = Job(snapshot)
    reasons = (activity.waits_for_input, activity.is_busy_compiling, is_within_allowance)
    return {rank.process.pid for rank in job.ranks.values() if any(reason(job, rank) for reason in reasons)}


def working_pids(snapshot: Snapshot) -> set[int]:
    """The ranks that wait for nobody, and were working at the latest measurement."""
    if not any(process.activities for process in snapshot.ranks):
        return set()
    graph = WaitGraph(job := Job(snapshot))
    works = ((rank, work_of(job, rank)) for number, rank in job.ranks.items() if not graph.is_blocked(number))
    return {rank.process.pid for rank, work in works if work and work.age_s < _JUST_NOW_S}


def _is_open(finding: Finding) -> bool:
    """An idle GPU does not rule out a wait on the host, as for NCCL's connections."""
    rests_on_gpus = any(fact.get("shown_by") == "gpus" for fact in finding.facts)
    return finding.kind in OPEN_KINDS and (rests_on_gpus or not finding.culprit_pids)


def suspects_by_nccl_counters(snapshot: Snapshot, findings: list[Finding]) -> list[Process]:
    """The processes of this node whose native stacks could give a finding its culprit, or clear one."""
    if not any(map(_is_open, findings)) or not any(process.nccl for process in snapshot.watched):
        return []
    by_pid = {process.pid: process for process in snapshot.watched}
    return [by_pid[member.process.pid] for member in only_one_behind(Job(snapshot))[:2] if member.process.pid in by_pid]


def _has_barely_sampled_thread(process: Process) -> bool:
    """`still_running` tells only of the thread that makes the calls, which may be waiting for a busy one."""
    stacks = (stack for stack in process.stacks if not stack.is_main and process.is_computing(stack.tid))
    return any(not stack.visits and len(stack.earlier) + 1 < SAMPLES_OF_A_SPIN for stack in stacks)


def _has_unsampled_pool(process: Process) -> bool:
    """Threads that compete for the GIL can keep the agent from answering, and make py-spy's read fail."""
    sampled = {stack.tid for stack in process.stacks if stack.frames}
    pools = (each for each in process.activities if each.pool_tids and process.is_computing(each.tid))
    return process.gil_held and any(sampled.isdisjoint((pool.tid, *pool.pool_tids)) for pool in pools)


def is_unproven_spin(finding: Finding, snapshot: Snapshot) -> bool:
    """Its culprit is busy and was seen at one line only, in so few samples that it may compute at several."""
    running = (fact for fact in finding.facts if fact["code"] == "still_running")
    if any(fact["lines"] == 1 and fact["samples"] < SAMPLES_OF_A_SPIN for fact in running):
        return True
    is_called_stuck = finding.kind == "absent" and all(fact["code"] != "working" for fact in finding.facts)
    culprits = (process for process in snapshot.ranks if process.rank in finding.culprits)
    return is_called_stuck and any(_has_barely_sampled_thread(each) or _has_unsampled_pool(each) for each in culprits)


def _is_busy_but_unmeasured(process: Process) -> bool:
    in_python = filter(None, map(process.thread_of, process.stacks))
    is_busy = any(thread.state == "R" or thread.cpu_share >= MIN_CORES for thread in in_python)
    return is_busy and all(each.at_ns < process.measured_ns for each in process.activities)


def may_have_begun_work(finding: Finding, snapshot: Snapshot) -> bool:
    """Its culprit runs now, but has not run long enough for that to be measured as work or as a spin."""
    may_still_come = finding.kind in _LATE_KINDS and finding.confidence != "proven"
    culprits = (process for process in snapshot.watched if process.pid in finding.culprit_pids)
    return may_still_come and any(map(_is_busy_but_unmeasured, culprits))


def needs_another_look(findings: list[Finding], snapshot: Snapshot) -> bool:
    """Each culprit may yet turn out to be working, and the verdict is not long overdue."""
    until_s = snapshot.thresholds.stall_after_s + _MAX_SAMPLING_DELAY_S

    def is_unsure(finding: Finding) -> bool:
        return is_unproven_spin(finding, snapshot) or may_have_begun_work(finding, snapshot)

    return bool(findings) and all(finding.waited_s < until_s and is_unsure(finding) for finding in findings)


def stuck_transfers(diagnosis: Diagnosis) -> set[tuple[str, str]]:
    """The direction and the peer of each."""
    causes = (fact for finding in diagnosis.findings for fact in finding.facts[:1])
    return {(fact["direction"], fact["peer"]) for fact in causes if fact["code"] == "kv_transfer_stuck"}


class OpenWait(NamedTuple):
    site_digest: int
    is_starting_up: bool
    earlier_calls: int
    """From the same call site, as far as the snapshot goes back."""


def open_waits(snapshot: Snapshot) -> dict[int, OpenWait]:
    """By the times at which each was entered and waited for."""
    found: dict[int, OpenWait] = {}
    for wait in WaitGraph(Job(snapshot)).all_waits():
        if operation := wait.operation:
            earlier = sum(op.site == operation.site for op in baseline.before(wait.rank, operation))
            described = OpenWait(wait.site_digest, is_starting_up(wait), earlier)
            found |= dict.fromkeys(filter(None, (operation.entered_ns, operation.waited_ns)), described)
    return found
