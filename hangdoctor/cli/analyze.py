"""`hangdoctor analyze`."""

import sys
from pathlib import Path

import click

from hangdoctor.cli.common import FAULT_FOUND, json_option, show
from hangdoctor.cli.inputs import load


@click.command()
@click.argument("paths", metavar="PATH...", type=click.Path(path_type=Path, readable=False), nargs=-1, required=True)
@json_option
def analyze(paths: tuple[Path, ...], as_json: bool) -> None:
    """Diagnose a dead job from whatever it left: a bundle, journals, Flight Recorder dumps, logs or py-spy dumps.

    Give files, folders or archives, or - for the standard input. Needs no torch.
    Exits 0 for no fault, 3 for a fault and 1 for an error.
    """
    diagnosis, snapshot = load(paths)
    show(diagnosis, snapshot, as_json)
    sys.exit(FAULT_FOUND if diagnosis.is_fault else 0)
