"""Lets a file appear whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def partial_file(folder: Path, write: Callable[[BinaryIO], object]) -> Iterator[Path]:
    """The whole file on disk, for its owner alone, under a name that nobody looks for."""
    descriptor, name = tempfile.mkstemp(dir=folder, prefix=".hangdoctor-", suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            write(file)
            file.flush()
            os.fsync(descriptor)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
