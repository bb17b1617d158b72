"""What the commands share. Each imports its machinery only when it runs, so that `--help` is quick."""

import sys
from pathlib import Path

import click

from hangdoctor.coordinator.settings import DEFAULT_OUT
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.snapshot import Snapshot
from hangdoctor.reports.text import printable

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
