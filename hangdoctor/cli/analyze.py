"""`hangdoctor analyze`."""

import sys
from pathlib import Path

import click

from hangdoctor.cli.common import FAULT_FOUND, json_option, show
from hangdoctor.cli.inputs import load


@click.command()
@click.argument("path", type=click.Path(path_type=Path, readable=False))
@json_option
def analyze(path: Path, as_json: bool) -> None:
    """Diagnose afresh from a bundle, or from the journal folder that a killed job left behind.

    Needs no torch. Exits 0 for no fault, 3 for a fault and 1 for an error.
    """
    diagnosis, snapshot = load([path])
    show(diagnosis, snapshot, as_json)
    sys.exit(FAULT_FOUND if diagnosis.is_fault else 0)
