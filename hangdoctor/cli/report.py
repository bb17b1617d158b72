"""`hangdoctor report`."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from hangdoctor.cli.common import Failure, say
from hangdoctor.cli.inputs import load
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.errors import InputError
from hangdoctor.model.snapshot import Snapshot
from hangdoctor.reports.text import printable
from hangdoctor.reports.wording import SIGNATURE

_SUFFIXES = (".html", ".md", ".json", ".zip")
_SIGNED_WITHIN = 200


def _is_earlier_report(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(_SIGNED_WITHIN)


def _check_target(target: Path, paths: Sequence[Path]) -> None:
    if not target.parent.is_dir():
        raise Failure(f"there is no folder {target.parent}; make it, or choose another -o")
    if not target.exists():
        return
    if not target.is_file():
        raise Failure(f"{target} is not a plain file; choose another -o")
    inputs = [path for path in paths if path.exists()]
    is_among_inputs = any(
        place.resolve().is_relative_to(path.resolve()) for path in inputs for place in (target, target.parent)
    )
    if any(target.samefile(path) for path in inputs) or (is_among_inputs and not _is_earlier_report(target)):
        raise Failure(f"{target} is part of the input, and would be lost; choose another -o")
    if target.suffix.lower() == ".zip":
        raise Failure(f"{target} exists, and may be the only evidence of a hang; remove it, or choose another -o")


def _job_output(paths: Sequence[Path], snapshot: Snapshot) -> str:
    """Of the bundles that the snapshot was made from. A folder may hold others too."""
    from hangdoctor.bundle.reader import read_bundle, read_job_output

    loaded, outputs = {(process.pid, process.observed_ns) for process in snapshot.processes}, []
    used = {noted.name for noted in snapshot.inputs if not noted.skipped}

    def belongs(bundle: Path) -> bool:
        """A sole bundle is not listed among the inputs. One that was skipped may be a part of one that was used."""
        if not snapshot.inputs or str(bundle) in used:
            return True
        return any((process.pid, process.observed_ns) in loaded for process in read_bundle(bundle).processes)

    for path in paths:
        for bundle in sorted(path.glob("*.zip")) if path.is_dir() else filter(Path.is_file, [path]):
            with contextlib.suppress(InputError, OSError):  # it is some other kind of input
                if belongs(bundle):
                    outputs.append(read_job_output(bundle))
    return "\n".join(filter(None, outputs))


def _gist(diagnosis: Diagnosis) -> Iterator[object]:
    yield diagnosis.state
    for finding in diagnosis.findings:
        yield finding.kind, finding.confidence, finding.culprits, finding.culprit_pids, finding.waiting
        yield [(operation.name, operation.seq, operation.ranks) for operation in finding.operations]
        yield [(place.rank, place.line) for place in finding.locations]


def _anonymized(diagnosis: Diagnosis, snapshot: Snapshot, output: str) -> tuple[Diagnosis, Snapshot, str]:
    from hangdoctor.analysis.diagnose import diagnose
    from hangdoctor.bundle.anonymize import anonymize

    snapshot, output = anonymize(snapshot, output)
    afresh = diagnose(snapshot)
    if list(_gist(afresh)) != list(_gist(diagnosis)):
        raise Failure(
            "a host or a user is named like something that the verdict rests on, so anonymizing would change it; "
            "write a .md report without --anonymize, and edit that"
        )
    return afresh, snapshot, output


def _render(suffix: str, diagnosis: Diagnosis, snapshot: Snapshot) -> str:
    from hangdoctor.analysis.overview import overview_of
    from hangdoctor.reports.markdown import render_markdown
    from hangdoctor.reports.page.render import render_html
    from hangdoctor.reports.trace import render_trace

    if suffix == ".json":
        return render_trace(diagnosis, snapshot)
    render = render_html if suffix == ".html" else render_markdown
    return render(diagnosis, snapshot, overview_of(snapshot, diagnosis))


def _write(target: Path, paths: Sequence[Path], anonymous: bool) -> None:
    from hangdoctor.bundle.partial import partial_file
    from hangdoctor.bundle.writer import replace_bundle
    from hangdoctor.reports.terminal import render_summary

    suffix = target.suffix.lower()
    diagnosis, snapshot = load(paths)
    output = _job_output(paths, snapshot) if anonymous or suffix == ".zip" else ""
    if anonymous:
        diagnosis, snapshot, output = _anonymized(diagnosis, snapshot, output)
    if suffix == ".zip":
        replace_bundle(target, snapshot, diagnosis, render_summary(diagnosis, snapshot), output)
        return
    content = _render(suffix, diagnosis, snapshot).encode()
    with partial_file(target.parent, lambda file: file.write(content)) as partial:
        partial.replace(target)


@click.command()
@click.argument("paths", metavar="PATH...", type=click.Path(path_type=Path, readable=False), nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    "target",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    required=True,
    help="Its suffix chooses the form: .html, .md, .json or .zip.",
)
@click.option("--anonymize", "anonymous", is_flag=True, help="Replace hosts, users, addresses and home paths.")
def report(paths: tuple[Path, ...], target: Path, anonymous: bool) -> None:
    """Write a report to share, from whatever `analyze` reads.

    \b
    .html  one page that works offline
    .md    text to paste into an issue
    .json  a timeline for ui.perfetto.dev
    .zip   a bundle

    Needs no torch. Exits 0 once it is written, whatever the verdict.
    """
    if target.suffix.lower() not in _SUFFIXES:
        raise click.UsageError(printable(f"cannot tell what to write to {target}; end it in {', '.join(_SUFFIXES)}"))
    try:
        _check_target(target, paths)
        _write(target, paths, anonymous)
    except OSError as error:
        raise Failure(f"cannot write {target}: {error.strerror}; choose another -o") from None
    say(f"wrote {target}" + ("; names that it could not recognise remain, so read it first" if anonymous else ""))
