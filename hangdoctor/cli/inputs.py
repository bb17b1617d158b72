"""Turns the paths that a user gives into one diagnosed snapshot."""

from collections.abc import Sequence
from pathlib import Path

import click

from hangdoctor.cli.common import Failure
from hangdoctor.model.diagnosis import Diagnosis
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


def load(paths: Sequence[Path]) -> tuple[Diagnosis, Snapshot]:
    from hangdoctor.analysis.diagnose import diagnose

    (path,) = paths
    try:
        launches = [(diagnose(snapshot), snapshot) for snapshot in _load(path)]
    except InputError as error:
        raise Failure(error) from None
    except OSError as error:
        raise Failure(f"cannot read {error.filename or path}: {error.strerror}; only its owner may read it") from None
    return next((launch for launch in reversed(launches) if launch[0].is_fault), launches[-1])
