"""`hangdoctor attach`: watches a running job from outside for a moment, and takes its snapshot."""

import contextlib
import platform
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.collectors import cold_roles, connections, live_journals, procfs, profile, rank_clues
from hangdoctor.collectors.cold_history import credit_unseen_partners, without_destroyed_groups
from hangdoctor.collectors.cold_process import ColdProcess
from hangdoctor.collectors.deadline import Unavailable, gather
from hangdoctor.collectors.discovery import Host, Seen
from hangdoctor.collectors.host import read_host
from hangdoctor.collectors.roles import cast, without_ranks
from hangdoctor.coordinator import close_look, hardware_watch, settings
from hangdoctor.coordinator.incident import Incident
from hangdoctor.coordinator.patience import patience_from_history, patience_from_progress
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.errors import InputError
from hangdoctor.model.snapshot import Gap, Patience, Process, Snapshot

_LOOKS = 5
_STEP_S = 10.0
_MAX_CHILDREN = 64
_NATIVE_S = 3.0
_NATIVE_RANKS = 2
_NATIVE_AT_ONCE = 8


def find_job(host: Host, pids: Sequence[int], is_server: bool = False) -> list[Seen]:
    """The processes that may be its ranks. Several pids are taken to be of one job. A server need not use torch."""
    chosen: dict[int, Seen] = {}
    jobs = host.jobs()
    for pid in pids:
        seen = host.processes.get(pid)
        if seen is None or seen.stat.has_ended:
            raise InputError(f"there is no running process {pid}; `hangdoctor attach` with no pid lists the jobs")
        family = {pid, *(process.pid for process in host.descendants(pid))}
        own = [job for job in jobs if any(process.pid == pid for process in job)]
        below = [job for job in jobs if any(process.pid in family for process in job)]
        found = own if own and len(own[0]) > 1 else below  # a server's front end has its engine under it
        if not seen.is_readable and not own:
            found = [job] if (job := host.unreadable_family(pid)) else found
        if not found:
            agents = [process for process in (seen, *host.descendants(pid)) if process.has_agent]
            found = [agents] if agents else [[seen]] if is_server or "tritonserver" in seen.program else []
        if not found:
            raise InputError(
                f"process {pid} ({seen.program}) is no part of a torch or MPI job; "
                "`hangdoctor attach` with no pid lists the jobs"
            )
        if sum(len(job) > 1 for job in found) > 1:
            examples = ", ".join(str(job[0].pid) for job in found[:5])
            raise InputError(f"process {pid} has several jobs under it; give the pid of one, such as {examples}")
        chosen |= {process.pid: process for job in found for process in job}
    return list(chosen.values())


def find_only_job(host: Host, match: str, slurm_job: str | None) -> list[Seen]:
    """For a command that runs on every node, and so can name no pid."""
    # What started this command may have the variables of a rank too, as under srun.
    ours = {parent.pid for parent in psutil.Process().parents()}

    def is_matched(job: list[Seen]) -> bool:
        launchers = (up for up in host.ancestors(job[0]) if up.is_launcher)
        return any(match in " ".join(seen.command) for seen in (*job, *launchers))

    jobs = [job for job in host.jobs() if any(seen.pid not in ours for seen in job) and is_matched(job)]
    if slurm_job:  # a node may be shared
        jobs = [job for job in jobs if any(seen.environment.get("SLURM_JOB_ID") == slurm_job for seen in job)]
    # Not the notebook beside it, which has only imported torch.
    jobs = [job for job in jobs if job[1:] or rank_clues.from_environment(job[0].environment)] or jobs
    if len(jobs) == 1:
        return [seen for seen in jobs[0] if seen.pid not in ours]
    if jobs:
        pids = ", ".join(str(job[0].pid) for job in jobs[:5])
        raise InputError(f"{len(jobs)} jobs run on {platform.node()}, with pids {pids}; choose one with --match TEXT")
    which = (f" with {match!r} in its command" if match else "") + (f" in Slurm job {slurm_job}" if slurm_job else "")
    raise InputError(
        f"no torch or MPI job{which} is to be seen on {platform.node()}; "
        "`hangdoctor attach` lists the jobs, and `hangdoctor check` says what to grant"
    )


def _title(seen: Seen) -> str:
    """As in `VLLM::EngineCore`."""
    return seen.command[0].strip() if seen.command and re.fullmatch(r"\w+::\w+ *", seen.command[0]) else ""


class Attachment:
    def __init__(self, host: Host, candidates: list[Seen], tell: Callable[[str], None]) -> None:
        self._host, self._tell, self._candidates = host, tell, {seen.pid for seen in candidates}
        children = [child for seen in candidates for child in host.descendants(seen.pid) if not child.stat.has_ended]
        # An engine's scheduler and front end stand above its ranks.
        above = [up for seen in candidates[:1] for up in host.ancestors(seen) if up.has_agent or _title(up)]
        self._colds = {seen.pid: ColdProcess(seen) for seen in (*candidates, *above, *children[:_MAX_CHILDREN])}
        self._snapshot = Snapshot([cold.process for cold in self._colds.values()], host=read_host())
        self._journals: dict[int, live_journals.LiveJournal] = {}

    def _each(self, what: str, step: Callable[[ColdProcess], None]) -> None:
        results = gather({pid: partial(step, cold) for pid, cold in self._colds.items()}, _STEP_S)
        self._snapshot.gaps += [
            Gap(what, str(why), pid) for pid, why in results.items() if isinstance(why, Unavailable)
        ]

    def _open(self, cold: ColdProcess) -> None:
        cold.look()
        cold.open()
        with contextlib.suppress(InputError, OSError):
            if path := cold.journal:
                self._journals[cold.seen.pid] = live_journals.LiveJournal(path)

    def _watch(self, seconds: float) -> None:
        usage = {pid: procfs.read_usage(pid, self._host.tree) for pid in self._candidates}
        conditions, start = close_look.ConditionWatch(self._snapshot.processes), time.monotonic()
        for look in range(_LOOKS):
            time.sleep(max(0, start + seconds * look / (_LOOKS - 1) - time.monotonic()))
            self._tell(f"watching {len(self._colds)} processes: look {look + 1} of {_LOOKS}")
            self._each("Python stacks", ColdProcess.look if look else self._open)
        for pid, before in usage.items():
            if procfs.read_usage(pid, self._host.tree).shows_work_since(before, seconds):
                self._colds[pid].process.busy_ns = time.time_ns()
        conditions.finish(self._snapshot)
        self._each("the Flight Recorder", ColdProcess.finish)

    def _from_journals(self, ranks: list[ColdProcess]) -> None:
        identities = {pid: journal.identity for pid, journal in self._journals.items()}
        has_ranks = any(identities[cold.seen.pid].rank is not None for cold in ranks)
        roles = {} if has_ranks else without_ranks(identities)
        for pid, journal in self._journals.items():
            cold, known = self._colds[pid], identities[pid]
            if cold in ranks or known.reports:
                cold.process = journal.read(cold.process)
                cold.gaps = {what: gap for what, gap in cold.gaps.items() if not cold.process.stacks}
                cold.gaps |= {problem: Gap("part of the history", problem, pid) for problem in known.problems}
            if pid in roles or (known.reports and known.rank is None):
                cast(cold.process, roles.get(pid, "engine"))
        ended = live_journals.ended_ranks([self._journals[cold.seen.pid] for cold in ranks]) if has_ranks else []
        self._snapshot.processes = [*(cold.process for cold in self._colds.values()), *ended]

    def _from_memory(self, ranks: list[ColdProcess], since_ns: int) -> None:
        snapshot = close_look.add_sources(self._snapshot)
        for cold in self._colds.values():
            if cold not in ranks and (title := _title(cold.seen)):
                cold.process.role, cold.process.title = "engine", title
        has_recorder = all(cold.entries is not None for cold in ranks if cold.state.groups and not cold.process.ending)
        for cold, entries in zip(ranks, without_destroyed_groups([cold.entries or [] for cold in ranks]), strict=True):
            cold.entries = sorted(entries, key=lambda entry: entry.created_ns)
            cold.build_history(since_ns, has_recorder, snapshot.source_text)
        credit_unseen_partners([cold.process for cold in ranks])
        snapshot.processes += cold_roles.departed_ranks(self._host, ranks, snapshot.gaps) if ranks else []

    def take_snapshot(self, seconds: float, keep_locals: bool) -> Snapshot:
        since_ns, snapshot = time.time_ns(), self._snapshot
        self._watch(seconds)
        ranks = cold_roles.assign_roles(self._host, self._colds, self._candidates)
        if ranks and all(cold.seen.pid in self._journals for cold in ranks):
            self._from_journals(ranks)
        else:
            self._from_memory(ranks, since_ns)
        for cold in ranks:
            snapshot.gaps += cold.gaps.values()
            if keep_locals:
                cold.keep_locals()
        connections.add_to(snapshot.ranks)
        snapshot.processes.sort(key=lambda process: (process.role != "rank", process.rank or 0, process.pid))
        chosen = settings.merge(
            [settings.from_environment(cold.environment)[0] for cold in ranks[:1]]
            + [journal.identity.options for journal in self._journals.values()]
        )
        stall_after_s = max(patience_from_history(snapshot.ranks, seconds), chosen.stall_after or 0)
        snapshot.patience = Patience(stall_after_s, True, chosen.phase_budgets)
        snapshot.patience.progress_s = chosen.stall_after or patience_from_progress(snapshot.watched)
        hardware_watch.note_missing_driver(snapshot)
        snapshot.watched_s, snapshot.name = seconds, close_look.job_name(snapshot)
        return close_look.add_sources(snapshot)

    def conclude(self, may_pause: bool) -> Incident:
        """Diagnoses the snapshot, and again if the verdict calls for more evidence."""
        snapshot = self._snapshot
        diagnosis = diagnose(snapshot)
        if diagnosis.state == "slow":
            self._tell("sampling stacks")
            close_look.add_hotspots(snapshot, lambda process, seconds: profile.by_pyspy(process.pid, seconds))
        elif not (may_pause and self._add_native_stacks(diagnosis)):
            return Incident(snapshot, diagnosis)
        return Incident(snapshot, diagnose(snapshot))

    def _add_native_stacks(self, diagnosis: Diagnosis) -> bool:
        """This pauses a process, so one with Python is spared until there is a fault. Returns whether any was read."""
        live = [process for process in self._snapshot.watched if not process.ending and not process.stopped_by]
        wanted: list[Process] = []
        for finding in diagnosis.findings if diagnosis.is_fault else ():
            suspects = [p for p in live if p.pid in finding.culprit_pids] or [
                p for p in live if p.rank in finding.waiting[:1]
            ]
            is_open = finding.kind == "stall" and not finding.culprit_pids  # only the stacks can tell more
            wanted += live[:_NATIVE_AT_ONCE] if is_open else suspects[:_NATIVE_RANKS]
        wanted += [process for process in live if not self._colds[process.pid].seen.has_python]
        colds = [self._colds[pid] for pid in dict.fromkeys(process.pid for process in wanted)]
        colds = [cold for cold in colds if "memory" not in cold.gaps]
        if colds:
            self._tell("reading native stacks")
        # No daemon threads here: even after Ctrl-C, each tool must be seen off and its process checked.
        with ThreadPoolExecutor(_NATIVE_AT_ONCE) as pool:
            read = partial(close_look.try_native_stacks, self._snapshot, seconds=_NATIVE_S)
            list(pool.map(read, [cold.process for cold in colds], [cold.seen.has_python for cold in colds]))
        return bool(colds)
