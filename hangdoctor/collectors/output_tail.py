"""The last lines that the job printed under `hangdoctor run`."""

import contextlib
import os
from pathlib import Path

from hangdoctor.readers.masking import mask_text

TAIL_BYTES = 64 << 10
RELAYED = ("output.previous", "output.latest")
"""Files in the job's folder, for output that went to a terminal or a pipe."""


def _end_of(path: Path, start: int = 0) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(start, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        return file.read(TAIL_BYTES)
    return b""


def _whole_lines(content: bytes) -> str:
    """A line cut in two could begin in the middle of a secret, where no pattern would see it."""
    if len(content) >= TAIL_BYTES:
        content = content[-TAIL_BYTES:].replace(b"\r", b"\n", 1).partition(b"\n")[2]
    return mask_text(content.decode(errors="replace"))


def read_output(folder: Path, files: dict[str, int]) -> str:
    """`files` has those that the job writes to directly, with their sizes when it started."""
    parts = [b"".join(_end_of(folder / name) for name in RELAYED)]
    parts += [_end_of(Path(path), start) for path, start in files.items()]
    return "\n".join(_whole_lines(part) for part in parts if part)
