"""Recognises each of a dead job's files by its content, and merges them into one snapshot."""

import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hangdoctor.bundle.merge import merge
from hangdoctor.bundle.parts import shrink
from hangdoctor.bundle.reader import read_bundle, read_launch
from hangdoctor.bundle.recognition import is_bundle
from hangdoctor.coordinator import matching
from hangdoctor.coordinator.pieces import Piece
from hangdoctor.journal.layout import MAGIC
from hangdoctor.model.errors import InputError
from hangdoctor.model.nodes import Launch
from hangdoctor.model.snapshot import Gap, Input, Process, Snapshot
from hangdoctor.readers.dump_choice import DumpFile
from hangdoctor.readers.dump_pool import DumpPool
from hangdoctor.readers.dump_ranks import read_ranks
from hangdoctor.readers.flight_recorder import Dump
from hangdoctor.readers.logs import LogReader
from hangdoctor.readers.unpacking import File, Unpacker, clean_name, files_under

MAX_DUMP_BYTES = 512 << 20
BUNDLE, JOURNAL, DUMP = "a bundle", "a journal", "a Flight Recorder dump"
_OF_A_JOURNAL = re.compile(r"\d+-\d{16,}\.[a-z]+")
_JSON_DUMP = re.compile(r'\s*(?:```\w*\s*)?\{.*?"(pg_config|pg_status|collective_seq_id)"\s*:', re.DOTALL)
_SAME_RUN_NS = 120 * 10**9
_OUTDATED_NS = 3600 * 10**9

Progress = Callable[[int, int], None]
"""Takes the bytes read, and the bytes in all."""


class _Source(NamedTuple):
    """A bundle, or a folder of journals."""

    inputs: list[Input]
    path: Path

    def launch(self) -> Launch | None:
        with contextlib.suppress(InputError):  # reading it whole will tell what is wrong
            return None if self.path.is_dir() else read_launch(self.path)
        return None

    def pieces(self, sources: int) -> list[Piece]:
        """The newest first. Of a large job's parts, only as much is kept as its nodes would have sent."""
        try:
            launches = _read_journals(self.path) if self.path.is_dir() else [read_bundle(self.path)]
        except InputError as error:
            _set_skipped(self.inputs, str(error))
            return []
        pieces = []
        for number, snapshot in enumerate(launches):
            piece = Piece(snapshot, self.inputs, start := f"{number} of {len(launches)}" if launches[1:] else "")
            if not (piece.is_whole or snapshot.nodes):
                piece = Piece(shrink(snapshot, min(piece.world_size, sources * len(piece.ranks))), self.inputs, start)
            pieces.append(piece)
        return pieces[::-1]


def _is_text(head: bytes) -> bool:
    """A log on NFS may have a run of zeros in it, so a few do not settle it."""
    text = head.decode(json.detect_encoding(head), errors="replace")
    return sum(character in "\0\ufffd" for character in text) * 4 < len(text)


def _read_journals(folder: Path) -> list[Snapshot]:
    from hangdoctor.collectors.journal_folder import read_folder  # slow to import, and rarely needed

    return read_folder(folder)


def _set_skipped(inputs: list[Input], why: str) -> None:
    for noted in inputs:
        noted.skipped = why


def _needless(source: _Source, read: list[Piece], first: Piece) -> str:
    """Why it need not even be loaded."""
    if not first.job or (launch := source.launch()) is None:
        return ""
    if launch.job != first.job:
        return matching.OTHER_JOB
    joint = (piece for piece in read if piece.snapshot.nodes and piece.snapshot.launch == launch and launch.incident)
    return matching.COVERED if any(len(piece.numbers) == piece.world_size for piece in joint) else ""


class _Intake:
    def __init__(self, spool: Path, given: Sequence[Path]) -> None:
        self._given, self._newest_ns = given, 0
        self._spool, self._pool, self._logs = spool, DumpPool(), LogReader()
        self.inputs: dict[str, Input] = {}
        self._dumps: list[DumpFile] = []
        self._bundles: list[tuple[int, Input, Path]] = []
        self._journals: dict[str, tuple[Path, list[Input]]] = {}
        self._has_logs = False

    def skip(self, name: str, why: str) -> None:
        self.inputs.setdefault(name, Input(clean_name(name))).skipped = clean_name(why)

    def _note(self, file: File, read_as: str) -> Input:
        self.inputs[file.name] = Input(file.name, read_as)
        return self.inputs[file.name]

    def _keep_dump(self, noted: Input, modified_ns: int, result: Dump | InputError) -> None:
        if isinstance(result, InputError):
            noted.skipped = str(result)
        else:
            self._dumps.append(DumpFile(noted, result, modified_ns))
            self._newest_ns = max(self._newest_ns, max(result.columns.times[-1:], default=0))

    def _keep_journal(self, file: File) -> None:
        folder, _, name = file.name.replace("\\", "/").rpartition("/")
        if folder not in self._journals:
            self._journals[folder] = file.path.parent if file.path else Path(tempfile.mkdtemp(dir=self._spool)), []
        place, noted = self._journals[folder]
        if not file.path:
            with (place / name).open("wb") as copy:
                shutil.copyfileobj(file.stream, copy)
        if name.endswith(".journal"):
            noted.append(self._note(file, JOURNAL))

    def visit(self, file: File) -> bool:
        head, name = file.head, file.name.replace("\\", "/").rpartition("/")[2]
        if head.startswith(b"PK\3\4") and file.path:
            if not is_bundle(file.path):
                return False
            self._bundles.append((file.modified_ns, self._note(file, BUNDLE), file.path))
        elif _OF_A_JOURNAL.fullmatch(name) and (not file.path or file.path.with_suffix(".journal").exists()):
            self._keep_journal(file)
        elif head.startswith(MAGIC):
            raise InputError("it is a journal under another name; give the folder as the job left it")
        elif re.match(b"\x80[\2-\5]", head) or _JSON_DUMP.match(
            head.decode(json.detect_encoding(head), errors="replace")
        ):
            content = file.path or file.stream.read(MAX_DUMP_BYTES + 1)
            if (content.stat().st_size if isinstance(content, Path) else len(content)) > MAX_DUMP_BYTES:
                raise InputError(f"it is larger than {MAX_DUMP_BYTES >> 20} MB, the limit for a dump")
            self._pool.submit(content, partial(self._keep_dump, self._note(file, DUMP), file.modified_ns))
        elif not _is_text(head):
            raise InputError("it is neither text, a dump nor a bundle" if head else "it is empty")
        elif kinds := self._logs.read(file.name, file.stream):
            self._has_logs, self._newest_ns = True, max(self._newest_ns, file.modified_ns)
            self._note(file, ", ".join(kinds))
        else:
            raise InputError("nothing in it tells of a distributed job")
        return True

    def _sources(self) -> list[_Source]:
        """The newest first, and bundles before journals."""
        journals = sorted(self._journals.values(), key=lambda folder: max(map(_started, folder[1]), default=""))
        for modified_ns, old, path in self._bundles:
            if path not in self._given and 0 < modified_ns < self._newest_ns - _OUTDATED_NS:
                old.skipped = "it is over an hour older than the logs or dumps; name it to have it read"
        bundles = sorted((bundle for bundle in self._bundles if not bundle[1].skipped), key=lambda bundle: bundle[0])
        sources = [_Source(noted, place) for place, noted in journals if noted]
        return [*sources, *(_Source([noted], path) for _, noted, path in bundles)][::-1]

    def _own_evidence(self) -> list[Snapshot]:
        """One snapshot for each launch in the newest source, with what other nodes have of the same launch."""
        sources, newest, read = self._sources(), list[Piece](), list[Piece]()
        count = len(sources)
        while sources and not newest:
            newest = sources.pop(0).pieces(count)
        places: dict[Piece, int] = {}
        # The largest first: a whole job's bundle makes its parts needless.
        for place, source in sorted(enumerate(sources), key=lambda item: -item[1].path.stat().st_size):
            is_settled = all(piece.is_whole for piece in newest)
            if why := matching.NEWER if is_settled else _needless(source, [*newest, *read], newest[0]):
                _set_skipped(source.inputs, why)
            else:
                read += (pieces := source.pieces(count))
                places |= dict.fromkeys(pieces, place)
        others = sorted(read, key=places.__getitem__)
        choices = [([piece], {}) if piece.is_whole else matching.choose([piece, *others]) for piece in newest[::-1]]
        for _, left_out in choices:
            for piece, why in left_out.items():
                _set_skipped(piece.inputs, why)
        for piece in (piece for chosen, _ in choices for piece in chosen):
            _set_skipped(piece.inputs, "")
        parts = ([piece.snapshot for piece in chosen] for chosen, _ in choices)
        return [merge(snapshots) if snapshots[1:] else snapshots[0] for snapshots in parts]

    def _add_dumps(self, snapshot: Snapshot, ranks: list[Process]) -> None:
        """To a bundle or journals they add only the ranks of other nodes."""
        if snapshot.ranks:
            since_ns = min(rank.started_ns for rank in snapshot.ranks) - _SAME_RUN_NS
            until_ns = max(rank.heartbeat_ns or rank.observed_ns for rank in snapshot.ranks) + _SAME_RUN_NS
            newest_ns = max((op.entered_ns for rank in ranks for op in rank.operations[-1:]), default=0)
            known = {rank.rank for rank in snapshot.ranks}
            ranks = [rank for rank in ranks if rank.rank not in known and since_ns <= newest_ns <= until_ns]
            for file in () if ranks else self._dumps:
                file.input.skipped = (
                    file.input.skipped or "it is of another run, or adds no rank to the agent's records"
                )
        snapshot.processes += ranks

    def snapshots(self) -> list[Snapshot]:
        self._pool.finish()
        found = self._own_evidence()
        if not found and not self._has_logs and not self._dumps:
            return []
        found = found or [Snapshot([], post_mortem=True)]
        if self._dumps:
            self._add_dumps(found[-1], read_ranks(self._dumps))
        if self._has_logs:
            self._logs.add_to(found[-1])
        inputs = list(self.inputs.values())
        lost = [Gap(noted.name, noted.skipped) for noted in inputs if noted.skipped and noted.read_as == DUMP]
        for snapshot in found if len(inputs) > 1 or not self._bundles else ():
            snapshot.inputs, snapshot.gaps = inputs, [*snapshot.gaps, *lost]
        return [snapshot for snapshot in found if snapshot.processes or self._has_logs or self._bundles]

    def close(self) -> None:
        self._pool.finish()


def _started(journal: Input) -> str:
    return journal.name.rpartition("-")[2]


def _nothing_read(paths: Sequence[Path], inputs: list[Input]) -> InputError:
    wanted = "give a bundle, a journal folder, Flight Recorder dumps or the job's logs"
    if not inputs:
        return InputError(f"{paths[0]} holds no file; {wanted}")
    first = max(inputs, key=lambda noted: bool(noted.read_as))
    said = first.skipped if first.name in first.skipped else f"{first.name}: {first.skipped}"
    others = f" (and {len(inputs) - 1} more could not be used)" if inputs[1:] else ""
    return InputError(f"{said}{others}" + ("" if ";" in first.skipped else f"; {wanted}"))


def read_files(paths: Sequence[Path], progress: Progress) -> list[Snapshot]:
    """One snapshot for each launch, the oldest first."""
    for path in paths:
        if str(path) != "-" and not path.exists():
            raise InputError(f"{path} does not exist; give a bundle, such as hangdoctor-out/*.zip, or a job's folder")
    with tempfile.TemporaryDirectory(prefix="hangdoctor-") as spool:
        intake, done = _Intake(Path(spool), paths), 0
        # A journal is read together with the files beside it.
        given = (path.parent if path.suffix == ".journal" else path for path in paths)
        files = {file.resolve(): file for path in given for file in files_under(path, intake.skip)}.values()
        total = sum(file.stat().st_size for file in files if file.is_file())

        def advance(size: int) -> None:
            nonlocal done
            progress(done := done + size, total)

        unpacker = Unpacker(Path(spool), intake.visit, intake.skip, advance)
        try:
            for file in files:
                before = done
                unpacker.read(file)
                advance(max(0, before + (file.stat().st_size if file.is_file() else 0) - done))
            if snapshots := intake.snapshots():
                return snapshots
        finally:
            intake.close()
        raise _nothing_read(paths, list(intake.inputs.values()))
