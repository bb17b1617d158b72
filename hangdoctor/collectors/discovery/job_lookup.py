"""Finds the processes of the job that the user means, from pids or from a pattern."""

import platform
from collections.abc import Sequence

import psutil

from hangdoctor.collectors.discovery import rank_inference
from hangdoctor.collectors.discovery.host_jobs import HostProcesses, ProcessInfo
from hangdoctor.model.errors import InputError


def find_job(host: HostProcesses, pids: Sequence[int], is_server: bool = False) -> list[ProcessInfo]:
    """The processes that may be its ranks. Several pids must belong to one job. A server need not use torch."""
    chosen: dict[int, ProcessInfo] = {}
    jobs = host.jobs()
    for pid in pids:
        info = host.processes.get(pid)
        if info is None or info.stat.has_ended:
            raise InputError(f"there is no running process {pid}; `hangdoctor attach` with no pid lists the jobs")
        family = {pid, *(process.pid for process in host.descendants(pid))}
        own = [job for job in jobs if any(process.pid == pid for process in job)]
        below = [job for job in jobs if any(process.pid in family for process in job)]
        found = own if own and len(own[0]) > 1 else below  # a server's front end has its engine under it
        if not info.is_readable and not own:
            found = [job] if (job := host.unreadable_family(pid)) else found
        if not found:
            agents = [process for process in (info, *host.descendants(pid)) if process.has_agent]
            found = [agents] if agents else [[info]] if is_server or "tritonserver" in info.program else []
        if not found:
            raise InputError(
                f"process {pid} ({info.program}) is not part of a torch or MPI job; "
                "`hangdoctor attach` with no pid lists the jobs. For a server of another kind, add `--metrics URL`"
            )
        if sum(len(job) > 1 for job in found) > 1:
            examples = ", ".join(str(job[0].pid) for job in found[:5])
            raise InputError(f"process {pid} has several jobs under it; give the pid of one, such as {examples}")
        chosen |= {process.pid: process for job in found for process in job}
    return list(chosen.values())


def find_only_job(host: HostProcesses, match: str, slurm_job: str | None) -> list[ProcessInfo]:
    """For a command that runs on every node, and so cannot name a pid."""
    # The parents of this command may have the variables of a rank too, as under srun.
    ours = {parent.pid for parent in psutil.Process().parents()}

    def is_matched(job: list[ProcessInfo]) -> bool:
        launchers = (up for up in host.ancestors(job[0]) if up.is_launcher)
        return any(match in " ".join(info.command) for info in (*job, *launchers))

    jobs = [job for job in host.jobs() if any(info.pid not in ours for info in job) and is_matched(job)]
    if slurm_job:  # a node may be shared
        jobs = [job for job in jobs if any(info.environment.get("SLURM_JOB_ID") == slurm_job for info in job)]
    # Leave out a single process that has only imported torch, such as a notebook.
    jobs = [job for job in jobs if job[1:] or rank_inference.from_environment(job[0].environment)] or jobs
    if len(jobs) == 1:
        return [info for info in jobs[0] if info.pid not in ours]
    if jobs:
        pids = ", ".join(str(job[0].pid) for job in jobs[:5])
        raise InputError(f"{len(jobs)} jobs run on {platform.node()}, with pids {pids}; choose one with --match TEXT")
    which = (f" with {match!r} in its command" if match else "") + (f" in Slurm job {slurm_job}" if slurm_job else "")
    raise InputError(
        f"no torch or MPI job{which} was found on {platform.node()}; "
        "`hangdoctor attach` lists the jobs, and `hangdoctor check` shows which permissions are missing"
    )
