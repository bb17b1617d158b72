"""Lets a file appear whole or not at all, and only where it was meant to."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

_PREFIX, _SUFFIX = ".hangdoctor-", ".partial"


def is_partial(path: Path) -> bool:
    return path.name.startswith(_PREFIX) and path.name.endswith(_SUFFIX)


def refuse_planted_links(folder: Path) -> None:
    """Raises PermissionError if the way leads through another user's link in a folder where anyone may put one."""
    ways, seen = [folder.absolute()] if hasattr(os, "geteuid") else [], set()
    while ways:
        way = ways.pop()
        for link in filter(Path.is_symlink, (way, *way.parents)):
            found, around = link.lstat(), link.parent.stat()
            if around.st_mode & stat.S_IWOTH and found.st_uid not in (0, os.geteuid(), around.st_uid):
                raise PermissionError(errno.EACCES, f"{link} is a link that another user made")
            if (found.st_dev, found.st_ino) not in seen:
                seen.add((found.st_dev, found.st_ino))
                ways.append(link.parent / os.readlink(link))


@contextlib.contextmanager
def partial_file(folder: Path, write: Callable[[BinaryIO], object]) -> Iterator[Path]:
    """The whole file on disk, for its owner alone, under a name that nobody looks for."""
    refuse_planted_links(folder)
    descriptor, name = tempfile.mkstemp(dir=folder, prefix=_PREFIX, suffix=_SUFFIX)
    try:
        with open(descriptor, "wb") as file:
            write(file)
            file.flush()
            os.fsync(descriptor)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
