"""`hangdoctor analyze`."""

import sys
from pathlib import Path

import click

from hangdoctor.cli.common import FAULT_FOUND, Failure, json_option, show
from hangdoctor.model.errors import InputError
from hangdoctor.model.snapshot import Snapshot


def _load(path: Path) -> list[Snapshot]:
    from hangdoctor.bundle.reader import read_bundle

    if not path.exists():
        raise InputError(f"{path} does not exist; give a bundle, such as hangdoctor-out/*.zip, or a journal folder")
    if path.is_file() and path.suffix != ".journal":
        return [read_bundle(path)]
    if not path.is_dir():
        raise InputError(f"{path} is neither a bundle nor a folder; for a journal, give the folder that holds it")
    if (bundles := sorted(path.glob("*.zip"), key=lambda bundle: bundle.stat().st_mtime)) and not any(
        path.glob("*.journal")
    ):
        click.echo(f"hangdoctor: reading the newest bundle, {click.format_filename(bundles[-1])!r}", err=True)
        return [read_bundle(bundles[-1])]
    from hangdoctor.collectors.journal_folder import read_folder

    return read_folder(path)


@click.command()
@click.argument("path", type=click.Path(path_type=Path, readable=False))
@json_option
def analyze(path: Path, as_json: bool) -> None:
    """Diagnose afresh from a bundle, or from the journal folder that a killed job left behind.

    Needs no torch. Exits 0 for no fault, 3 for a fault and 1 for an error.
    """
    from hangdoctor.analysis.diagnose import diagnose

    try:
        launches = [(diagnose(snapshot), snapshot) for snapshot in _load(path)]
    except InputError as error:
        raise Failure(error) from None
    except OSError as error:
        raise Failure(f"cannot read {error.filename or path}: {error.strerror}; only its owner may read it") from None
    diagnosis, snapshot = next((launch for launch in reversed(launches) if launch[0].is_fault), launches[-1])
    show(diagnosis, snapshot, as_json)
    sys.exit(FAULT_FOUND if diagnosis.is_fault else 0)
