"""What the commands share. Each imports its machinery only when it runs, so that `--help` is quick."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hangdoctor.coordinator.settings import DEFAULT_OUT
from hangdoctor.journal.options import checked
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.errors import InputError
from hangdoctor.model.snapshot import Snapshot
from hangdoctor.reports.text import printable

if TYPE_CHECKING:
    from hangdoctor.collectors.metrics import Endpoint
    from hangdoctor.coordinator.incident import Incident

FAULT_FOUND = 3

out_option = click.option(
    "--out",
    metavar="DIR",
    default=DEFAULT_OUT,
    envvar="HANGDOCTOR_OUT",
    show_default=True,
    help="The folder for the bundle.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the diagnosis as one JSON object.")
no_pause_option = click.option(
    "--no-pause", is_flag=True, help="Leave out native stacks, for which a process is paused briefly."
)
on_hang_exec_option = click.option(
    "--on-hang-exec", metavar="CMD", help="A shell command to run, with the bundle's path as its last argument."
)
nccl_ras_option = click.option(
    "--nccl-ras",
    is_flag=True,
    help="Also ask NCCL's RAS service, once the bundle is safe. That has crashed jobs on some NCCL versions.",
)


def wants_ras(flag: bool) -> bool:
    try:
        return flag or bool(checked(nccl_ras=os.environ.get("HANGDOCTOR_NCCL_RAS") or False)["nccl_ras"])
    except ValueError as error:
        raise click.UsageError(f"HANGDOCTOR_NCCL_RAS: {error}") from None


def say(message: str) -> None:
    click.echo(f"hangdoctor: {printable(message)}", err=True)


def open_endpoint(url: str, may_be_silent: bool = False) -> "Endpoint":
    from hangdoctor.collectors.metrics import Endpoint, checked_url

    try:
        endpoint = Endpoint(checked_url(url))
        endpoint.insist()
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    except InputError as error:
        if not (may_be_silent and endpoint.is_silent):
            raise Failure(error) from None
    return endpoint


def save_and_show(incident: "Incident", out: str, as_json: bool, nccl_ras: bool = False) -> Path | None:
    from hangdoctor.coordinator import actions
    from hangdoctor.coordinator.ras_query import add_ras
    from hangdoctor.reports.terminal import render_summary

    def summarise(incident: "Incident") -> str:
        return render_summary(incident.diagnosis, incident.snapshot)

    bundle = actions.save(incident, os.path.abspath(out), summarise(incident), "", say)
    if nccl_ras:
        incident = add_ras(incident, bundle, summarise, "", say)
    show(incident.diagnosis, incident.snapshot, as_json, bundle)
    if as_json and bundle:
        say(f"the bundle is {bundle}")
    return bundle


class Failure(click.ClickException):
    def __init__(self, message: object) -> None:
        super().__init__(printable(str(message)))


def require_linux(command: str) -> None:
    if sys.platform != "linux":
        raise Failure(f"`hangdoctor {command}` needs Linux; `hangdoctor analyze` works anywhere")


def show(diagnosis: Diagnosis, snapshot: Snapshot, as_json: bool, bundle: Path | None = None) -> None:
    from hangdoctor.reports.json_report import render_json
    from hangdoctor.reports.terminal import render_report

    text = render_json(diagnosis) + "\n" if as_json else render_report(diagnosis, snapshot, bundle, sys.stdout)
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), nl=False, color=True)
