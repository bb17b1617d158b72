"""`hangdoctor attach`."""

import json
import os
import signal
import sys
import time
from typing import TYPE_CHECKING

import click

from hangdoctor.cli.common import (
    FAULT_FOUND,
    Failure,
    json_option,
    nccl_ras_option,
    no_pause_option,
    open_endpoint,
    out_option,
    require_linux,
    save_and_show,
    say,
    wants_ras,
)
from hangdoctor.journal.options import seconds
from hangdoctor.model.errors import InputError
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S, Gap
from hangdoctor.reports.text import printable

if TYPE_CHECKING:
    from hangdoctor.coordinator.attachment import Attachment

_WATCH_S = 2.0
_SHORTEST_WATCH_S = 1.0


def _show_progress(message: str) -> None:
    """One line that rewrites itself on a terminal; an empty message clears it."""
    if sys.stderr.isatty():
        click.echo(f"\r\x1b[K{message and 'hangdoctor: '}{message}", err=True, nl=False)


def _list_jobs(as_json: bool) -> None:
    import psutil

    from hangdoctor.collectors.discovery import Host
    from hangdoctor.collectors.secrets import mask_command

    host = Host()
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
    say("run `hangdoctor attach PID` on one" if jobs else "no torch or MPI job is to be seen on this host")
    if hidden:
        say("some Python processes may not be read by this user; `hangdoctor check` says what to grant")


def _take_with_metrics(attachment: "Attachment", url: str, watch_s: float, keep_locals: bool) -> None:
    from hangdoctor.coordinator import settings
    from hangdoctor.coordinator.server_watch import follow

    endpoint = open_endpoint(url, may_be_silent=True)
    if endpoint.is_silent:
        attachment.take_snapshot(watch_s, keep_locals).gaps.append(Gap("the metrics", "the endpoint did not answer"))
        return
    stall_after_s = settings.merge([settings.from_environment()[0]]).stall_after or SHORTEST_DEFAULT_STALL_S
    follow(endpoint, watch_s - _WATCH_S or _SHORTEST_WATCH_S, stall_after_s, _show_progress)
    snapshot = attachment.take_snapshot(min(watch_s, _WATCH_S), keep_locals)
    endpoint.read()
    snapshot.served, snapshot.patience.progress_s = endpoint.served(), stall_after_s


@click.command()
@click.argument("pids", metavar="[PID]...", type=int, nargs=-1)
@click.option("--auto", is_flag=True, help="Take the one job on this node. For srun, pdsh and kubectl exec.")
@click.option("--match", metavar="TEXT", help="As --auto, among the jobs that have this in their command line.")
@out_option
@json_option
@click.option(
    "--watch",
    type=float,
    metavar="SECONDS",
    default=_WATCH_S,
    show_default=True,
    help="How long to watch. A shorter wait is no hang.",
)
@click.option("--locals", "keep_locals", is_flag=True, help="Put local variables into the bundle. They may hold data.")
@click.option("--metrics", metavar="URL", help="The engine's Prometheus endpoint, which tells a stall from idleness.")
@no_pause_option
@nccl_ras_option
def attach(
    pids: tuple[int, ...],
    auto: bool,
    match: str | None,
    out: str,
    as_json: bool,
    watch: float,
    keep_locals: bool,
    metrics: str | None,
    no_pause: bool,
    nccl_ras: bool,
) -> None:
    """Diagnose a running job from outside, with no restart and nothing injected.

    Give the pid of the launcher or of any rank, or --auto. With neither, lists the jobs on this host.
    Exits 0 for no fault, 3 for a fault and 1 for an error.
    """
    require_linux("attach")
    nccl_ras = wants_ras(nccl_ras)
    try:
        watch = max(seconds("--watch", watch), _SHORTEST_WATCH_S)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    auto = auto or match is not None
    if auto and pids:
        raise click.UsageError("--auto and --match take the place of a pid; give one or the other")
    if metrics and not (pids or auto):
        raise click.UsageError("--metrics needs the pid of the server too")
    if not (pids or auto):
        _list_jobs(as_json)
        return
    from hangdoctor.collectors.discovery import Host
    from hangdoctor.coordinator.attachment import Attachment, find_job, find_only_job

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        host, slurm_job = Host(), os.environ.get("SLURM_JOB_ID")
        job = find_only_job(host, match or "", slurm_job) if auto else find_job(host, pids, is_server=bool(metrics))
        attachment = Attachment(host, job, _show_progress)
    except InputError as error:
        raise Failure(error) from None
    if metrics:
        _take_with_metrics(attachment, metrics, watch, keep_locals)
    else:
        attachment.take_snapshot(watch, keep_locals)
    incident = attachment.conclude(may_pause=not no_pause)
    _show_progress("")
    bundle = save_and_show(incident, out, as_json, nccl_ras)
    sys.exit(FAULT_FOUND if incident.diagnosis.is_fault else 0 if bundle else 1)
