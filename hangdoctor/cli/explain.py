"""`hangdoctor explain`."""

import sys
from typing import get_args

import click

from hangdoctor.model.diagnosis import Kind
from hangdoctor.reports.kinds import explanations


@click.command()
@click.argument("kind", metavar="[KIND]", type=click.Choice(get_args(Kind), case_sensitive=False), required=False)
def explain(kind: str | None) -> None:
    """Say what a kind of finding means, with its usual causes and fixes. With no KIND, list them."""
    if kind is None:
        for name, text in explanations().items():
            click.echo(f"{name:10} {text.splitlines()[2]}")
    elif sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(explanations()[kind]))
    else:
        click.echo(explanations()[kind], nl=False)
