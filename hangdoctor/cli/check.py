"""`hangdoctor check`."""

import click

from hangdoctor.cli.common import require_linux
from hangdoctor.reports.text import printable


@click.command()
def check() -> None:
    """Say what this machine allows, and how to mend each gap. A gap only means less evidence, so it exits 0."""
    require_linux("check")
    from hangdoctor.collectors.readiness import run_checks

    for name, ok, detail in run_checks():
        mark = click.style("ok ", fg="green") if ok else click.style("GAP", fg="yellow", bold=True)
        click.echo(f"{mark}  {name:<15}  {printable(detail)}")
