"""Finds the files in paths, folders and archives. Nothing is extracted under its own name."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import stat
import sys
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, BinaryIO, NamedTuple, cast

from hangdoctor.model.errors import InputError

MAX_NESTING = 6
MAX_FILES = 200_000
MAX_EXPANDED_BYTES = 64 << 30
MAX_RATIO, RATIO_FROM_BYTES = 500, 128 << 20
_HEAD_BYTES = 4096
_UNPACKERS: dict[bytes, Callable[[BinaryIO], object]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_NO_OUTPUT_IN = (".git", "site-packages", "dist-packages", "node_modules", "__pycache__")
_SOURCE = re.compile(r"\.(pyi?|c|cc|cpp|cu|h|hpp|sh)$")
DAMAGE = (OSError, EOFError, MemoryError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
"""A damaged LZMA header can ask for gigabytes."""


class Refusal(InputError):
    """It ends the reading of everything, and not only of one file."""


class File(NamedTuple):
    name: str
    head: bytes
    stream: BinaryIO
    """From its start, and only until the next file is asked for."""
    modified_ns: int = 0
    path: Path | None = None
    """Where it lies on disk just as it is."""


Visit = Callable[[File], bool]
"""Returns False for a zip that should be opened as an archive."""


class _Counted(io.RawIOBase):
    """Gives back the head that was taken off a stream, and counts what is read."""

    def __init__(self, head: bytes, rest: IO[bytes], count: Callable[[int], None]) -> None:
        self._head, self._rest, self._count = head, rest, count

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: object) -> int:
        view = memoryview(cast(bytearray, buffer))
        content, self._head = self._head[: len(view)] or self._rest.read(len(view)), self._head[len(view) :]
        view[: len(content)] = content
        self._count(len(content))
        return len(content)


def clean_name(name: str) -> str:
    return name.encode(errors="replace").decode()


def _open_without_waiting(path: Path) -> BinaryIO:
    """A pipe that nobody writes to is then empty."""
    if not path.is_fifo():
        return path.open("rb")
    os.set_blocking(descriptor := os.open(path, os.O_RDONLY | os.O_NONBLOCK), True)
    return open(descriptor, "rb")


def files_under(path: Path, skip: Callable[[str, str], None]) -> Iterator[Path]:
    """In a folder only regular files count: reading a pipe there, as NCCL leaves one, would block."""
    if not path.is_dir():
        yield path
        return
    for folder, inner, names in os.walk(path, onerror=lambda error: skip(str(error.filename), str(error.strerror))):
        inner[:] = sorted(name for name in inner if name not in _NO_OUTPUT_IN)
        for file in (Path(folder, name) for name in sorted(names)):
            if os.path.isfile(file):
                yield file
            else:
                skip(str(file), "it is no regular file")


class Unpacker:
    def __init__(
        self, spool: Path, visit: Visit, skip: Callable[[str, str], None], advance: Callable[[int], None]
    ) -> None:
        self._spool, self._visit, self._skip, self._advance = spool, visit, skip, advance
        self._files = self._packed = self._expanded = 0
        self._top = ""

    def read(self, path: Path) -> None:
        """`-` is the standard input."""
        self._top, self._packed, self._expanded = "the standard input" if str(path) == "-" else str(path), 0, 0
        if str(path) == "-":
            self._open(self._top, sys.stdin.buffer if sys.stdin else io.BytesIO(), 0, None, 0)
            return
        try:
            with _open_without_waiting(path) as file:
                facts = os.fstat(file.fileno())
                self._open(self._top, file, facts.st_mtime_ns, path if stat.S_ISREG(facts.st_mode) else None, 0)
        except OSError as error:
            self._skip(self._top, f"it cannot be read ({error.strerror}); only its owner may read it")

    def _count_packed(self, size: int) -> None:
        self._packed += size
        self._advance(size)

    def _count_expanded(self, size: int) -> None:
        self._expanded += size
        if self._expanded > min(MAX_EXPANDED_BYTES, max(RATIO_FROM_BYTES, MAX_RATIO * self._packed)):
            raise Refusal(
                f"{self._top} expands to more than {MAX_RATIO} times its size, or {MAX_EXPANDED_BYTES >> 30} GB; "
                "if you trust it, unpack it and give the folder"
            )

    def _open(self, name: str, source: IO[bytes], modified_ns: int, path: Path | None, depth: int) -> None:
        self._files, name = self._files + 1, clean_name(name)
        if depth > MAX_NESTING:
            raise Refusal(f"{self._top} is packed more than {MAX_NESTING} times over; unpack it and give the folder")
        if self._files > MAX_FILES:
            raise Refusal(f"there are more than {MAX_FILES:,} files; give only the job's dumps and logs")
        try:
            head = source.read(_HEAD_BYTES)
            stream = io.BufferedReader(_Counted(head, source, self._count_expanded if depth else self._count_packed))
            self._sort(File(name, head, cast(BinaryIO, stream), modified_ns, path), depth)
        except Refusal:
            raise
        except InputError as error:
            self._skip(name, str(error))
        except DAMAGE as error:
            self._skip(name, f"it is truncated or damaged ({str(error)[:80]}); copy it again")

    def _sort(self, file: File, depth: int) -> None:
        head = file.head.replace(file.head[:4], b"BZh9", 1) if file.head.startswith(b"BZh") else file.head
        if unpack := next((unpack for magic, unpack in _UNPACKERS.items() if head.startswith(magic)), None):
            self._open(file.name, cast(BinaryIO, unpack(file.stream)), file.modified_ns, None, depth + 1)
        elif head[257:262] == b"ustar":
            self._tar(file, depth)
        elif head.startswith(b"PK\3\4"):
            path = file.path or self._spooled(file.stream)
            if not self._visit(file._replace(path=path)):
                self._zip(file.name, path, depth)
        elif _SOURCE.search(file.name):  # it quotes the very messages that logs are searched for
            self._skip(file.name, "it is source code")
        else:
            self._visit(file)

    def _spooled(self, stream: BinaryIO) -> Path:
        with tempfile.NamedTemporaryFile(dir=self._spool, delete=False) as copy:
            shutil.copyfileobj(stream, copy)
        return Path(copy.name)

    def _check_inside(self, archive: str, member: str) -> None:
        path = PureWindowsPath(member)  # takes either slash
        if path.anchor or ".." in path.parts:
            raise Refusal(f"{archive} holds a path outside itself, {member[:80]}; pack it again from inside its folder")

    def _tar(self, file: File, depth: int) -> None:
        with tarfile.open(fileobj=file.stream, mode="r|") as archive:
            for member in archive:
                self._check_inside(file.name, member.name)
                name = f"{file.name}/{member.name}"
                if member.isfile() and (content := archive.extractfile(member)):
                    self._open(name, content, int(member.mtime * 1e9), None, depth + 1)
                elif not member.isdir():
                    self._skip(name, "it is no regular file")

    def _zip(self, name: str, path: Path, depth: int) -> None:
        self._packed = max(self._packed, 0 if depth else path.stat().st_size)
        try:
            with zipfile.ZipFile(path) as archive:
                members = [member for member in archive.infolist() if member.filename and not member.is_dir()]
                for member in members:
                    self._check_inside(name, member.filename)
                if {"data.pkl", "version"} <= {member.filename.partition("/")[2] for member in members}:
                    raise InputError("it is a torch checkpoint")
                for member in members:
                    modified_ns = int(time.mktime((*member.date_time, 0, 0, -1)) * 1e9)
                    with archive.open(member) as content:
                        self._open(f"{name}/{member.filename}", content, modified_ns, None, depth + 1)
        except (RuntimeError, ValueError) as error:  # a password, or a method that Python lacks
            if isinstance(error, InputError):
                raise
            raise InputError(f"it cannot be unpacked ({str(error)[:80]}); unpack it and give the folder") from None
