"""Writes a bundle, which appears whole or not at all."""

import itertools
import os
import re
import stat
import zipfile
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import msgspec

from hangdoctor import __version__
from hangdoctor.bundle import format
from hangdoctor.bundle.partial import partial_file
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.snapshot import Snapshot


def _readable(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _members(snapshot: Snapshot, diagnosis: Diagnosis, summary: str, output: str, now: datetime) -> dict[str, bytes]:
    processes = {}
    for index, process in enumerate(snapshot.processes):
        label = f"rank-{process.rank}" if process.role == "rank" else process.role.replace(" ", "-")
        processes[f"{format.PROCESSES}{index}-{label}.json"] = msgspec.json.encode(process)
    created = now.astimezone().isoformat(timespec="seconds")
    manifest = format.Manifest(format.FORMAT, format.VERSION, __version__, created, list(processes))
    return {
        format.MANIFEST: _readable(manifest),
        format.SUMMARY: summary.encode(),
        format.DIAGNOSIS: _readable(diagnosis),
        format.SNAPSHOT: _readable(msgspec.structs.replace(snapshot, processes=[])),
        **processes,
        **({format.OUTPUT: output.encode()} if output else {}),
    }


def _publish(partial: Path, stem: str) -> Path:
    """Nodes may share the folder, and a hard link never replaces another's bundle."""
    for attempt in itertools.count(1):
        path = partial.with_name(f"{stem}.zip" if attempt == 1 else f"{stem}-{attempt}.zip")
        try:
            os.link(partial, path)
        except FileExistsError:
            continue
        except OSError:  # a file system without hard links
            if path.exists():
                continue
            partial.rename(path)
        break
    return path


def _partial(folder: Path, members: dict[str, bytes], now: datetime) -> AbstractContextManager[Path]:
    def write(file: BinaryIO) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for member, content in members.items():
                info = zipfile.ZipInfo(member, now.timetuple()[:6])
                info.external_attr = (stat.S_IFREG | 0o600) << 16
                archive.writestr(info, content, zipfile.ZIP_DEFLATED)

    return partial_file(folder, write)


def write_bundle(folder: Path, snapshot: Snapshot, diagnosis: Diagnosis, summary: str, output: str = "") -> Path:
    now = datetime.now()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    stem = re.sub(r"[^\w.-]", "_", snapshot.name, flags=re.ASCII)[:60].lstrip(".-") or "job"
    with _partial(folder, _members(snapshot, diagnosis, summary, output, now), now) as partial:
        return _publish(partial, f"{stem}-{now:%Y%m%d-%H%M%S}")


def replace_bundle(path: Path, snapshot: Snapshot, diagnosis: Diagnosis, summary: str, output: str = "") -> None:
    """A reader finds the old bundle or the new one, whole."""
    now = datetime.now()
    with _partial(path.parent, _members(snapshot, diagnosis, summary, output, now), now) as partial:
        partial.replace(path)
