"""`hangdoctor attach`."""

import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from hangdoctor.cli.common import (
    FAULT_FOUND,
    Failure,
    app_code_option,
    checked_app_code,
    cuda_gdb_option,
    json_option,
    metric_name_options,
    nccl_ras_option,
    no_pause_option,
    open_endpoint,
    out_option,
    require_linux,
    save_and_show,
    say,
    wants_cuda_gdb,
    wants_ras,
)
from hangdoctor.journal.options import seconds, with_app_code
from hangdoctor.model.errors import InputError
from hangdoctor.reports.text import printable

if TYPE_CHECKING:
    from hangdoctor.monitor.incident import Incident

_WATCH_S = 2.0
_SHORTEST_WATCH_S = 1.0


def _show_progress(message: str) -> None:
    """Overwrites one status line on a terminal. An empty message clears it."""
    if sys.stderr.isatty():
        click.echo(f"\r\x1b[K{message and 'hangdoctor: '}{message}", err=True, nl=False)


def _list_jobs(as_json: bool) -> None:
    import psutil

    from hangdoctor.collectors.discovery.host_jobs import HostProcesses
    from hangdoctor.readers.masking import mask_command

    host = HostProcesses()
    jobs = host.jobs()
    if as_json:
        listed = [{"pids": [seen.pid for seen in job], "command": mask_command(job[0].command)} for job in jobs]
        click.echo(json.dumps({"schema": 1, "jobs": listed}, indent=2))
        return
    if jobs:
        click.echo(f"{'PID':>8}  {'PROCESSES':>9}  {'MINUTES':>7}  COMMAND")
    for job in jobs:
        minutes = (time.time() - psutil.boot_time() - job[0].stat.started_s) / 60
        command = printable(" ".join(mask_command(job[0].command)))[:160]
        click.echo(f"{job[0].pid:>8}  {len(job):>9}  {minutes:>7.0f}  {command}")
    hidden = any(seen.has_python and not seen.is_readable for seen in host.processes.values())
    say("to diagnose a job, run `hangdoctor attach PID`" if jobs else "found no torch or MPI job on this host")
    if hidden:
        say("no permission to read some Python processes; `hangdoctor check` shows how to get it")


def diagnose_job(
    pids: Sequence[int],
    match: str = "",
    watch_s: float = _WATCH_S,
    metrics: str | None = None,
    keep_locals: bool = False,
    may_pause: bool = True,
    pending_metric: Sequence[str] = (),
    progress_metric: Sequence[str] = (),
    engine_label: str = "",
) -> "Incident":
    """With no pid, it takes the only job that has `match` in its command."""
    from hangdoctor.collectors.discovery.host_jobs import HostProcesses
    from hangdoctor.collectors.discovery.job_lookup import find_job, find_only_job
    from hangdoctor.monitor.targets.attached import Attachment, AttachOptions, diagnose_once

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        host, slurm_job = HostProcesses(), os.environ.get("SLURM_JOB_ID")
        job = find_job(host, pids, is_server=bool(metrics)) if pids else find_only_job(host, match, slurm_job)
        attachment = Attachment(host, job, _show_progress, pids)
    except InputError as error:
        raise Failure(error) from None
    names = pending_metric, progress_metric, engine_label
    endpoint = open_endpoint(metrics, *names, may_be_silent=True) if metrics else None
    options = AttachOptions(max(watch_s, _SHORTEST_WATCH_S), keep_locals, may_pause, _show_progress)
    incident = diagnose_once(attachment, endpoint, options)
    _show_progress("")
    return incident


@click.command()
@click.argument("pids", metavar="[PID]...", type=int, nargs=-1)
@click.option("--auto", is_flag=True, help="Select the only job on this node. Useful with srun, pdsh and kubectl.")
@click.option("--match", metavar="TEXT", help="Select the only job that has TEXT in its command line.")
@out_option
@json_option
@click.option(
    "--watch",
    type=float,
    metavar="SECONDS",
    default=_WATCH_S,
    show_default=True,
    help="How long to observe the job. A shorter wait is not reported as a hang.",
)
@click.option(
    "--locals", "keep_locals", is_flag=True, help="Save local variables in the bundle. They can contain private data."
)
@click.option(
    "--metrics", metavar="URL", help="The engine's Prometheus endpoint, to tell a stalled server from an idle one."
)
@metric_name_options
@no_pause_option
@nccl_ras_option
@app_code_option
@cuda_gdb_option
def attach(
    pids: tuple[int, ...],
    auto: bool,
    match: str | None,
    out: str,
    as_json: bool,
    watch: float,
    keep_locals: bool,
    metrics: str | None,
    pending_metric: tuple[str, ...],
    progress_metric: tuple[str, ...],
    engine_label: str,
    no_pause: bool,
    nccl_ras: bool,
    app_code: tuple[str, ...],
    cuda_gdb: bool,
) -> None:
    """Diagnose a running job, with no restart.

    Give the pid of the launcher or of any rank, or use --auto. With neither, this lists the jobs on this host.
    No code is injected into the job, except by --cuda-gdb.

    Exit status: 0 if there is no fault, 3 if there is a fault, 1 for an error.
    """
    require_linux("attach")
    nccl_ras, cuda_gdb = wants_ras(nccl_ras), wants_cuda_gdb(cuda_gdb, no_pause)
    os.environ.update(with_app_code(os.environ, checked_app_code(app_code).get("app_code")))
    try:
        watch = seconds("--watch", watch)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    auto = auto or match is not None
    if auto and pids:
        raise click.UsageError("--auto and --match cannot be used with a pid; give one or the other")
    names = pending_metric, progress_metric, engine_label
    if any(names) and not metrics:
        raise click.UsageError("the names of metrics also need their address; add --metrics URL")
    if metrics and not (pids or auto):
        raise click.UsageError("--metrics also needs the pid of the server, or --auto")
    if not (pids or auto):
        _list_jobs(as_json)
        return
    incident = diagnose_job(pids, match or "", watch, metrics, keep_locals, not no_pause, *names)
    bundle = save_and_show(incident, out, as_json, nccl_ras, cuda_gdb)
    sys.exit(FAULT_FOUND if incident.diagnosis.is_fault else 0 if bundle else 1)
