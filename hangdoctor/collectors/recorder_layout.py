"""Where the fields of torch's Flight Recorder lie in memory. scripts/recorder_layout.py derives them."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple


class RecorderLayout(NamedTuple):
    """Byte offsets on 64-bit Linux with libstdc++, in the order of `struct recorder_layout`."""

    mutex: int
    entries: int
    max_entries: int
    next: int
    id: int
    epoch: int
    entry_size: int
    entry_id: int
    entry_epoch: int
    group_name: int
    collective_seq: int
    name: int
    traceback: int
    created: int
    is_p2p: int
    input_dims: int
    input_dtypes: int
    output_dims: int
    output_dtypes: int
    sizes: int
    thread: int
    retired: int
    p2p_seq: int
    frames: int
    timeout: int


_LAYOUT = RecorderLayout(
    mutex=8,
    entries=48,
    max_entries=72,
    next=80,
    id=88,
    epoch=96,
    entry_size=512,
    entry_id=0,
    entry_epoch=8,
    group_name=56,
    collective_seq=88,
    name=112,
    traceback=144,
    created=176,
    is_p2p=192,
    input_dims=240,
    input_dtypes=288,
    output_dims=312,
    output_dtypes=360,
    sizes=384,
    thread=464,
    retired=504,
    p2p_seq=96,
    frames=8,
    timeout=184,
)
_FINGERPRINTS = {"0fe04cf2d13d0189"}
_CHECKED_RELEASES = {"2.11", "2.12", "2.13", "2.14", "2.15", "2.16"}


def torch_version(torch: Path) -> str:
    try:
        found = re.search(r"__version__\s*=\s*['\"]([^'\"]+)", (torch / "version.py").read_text())
    except OSError:
        return "unknown"
    return found[1] if found else "unknown"


def header_fingerprint(torch: Path) -> str | None:
    """A hash of the declarations that decide the layout, or None where the headers were removed."""
    try:
        header = (torch / "include/torch/csrc/distributed/c10d/FlightRecorder.hpp").read_text()
    except OSError:
        return None
    declarations = re.search(r"struct Entry \{.*?size_t reset_epoch_ = 0;", header, re.DOTALL)
    code = re.sub(r"//[^\n]*|\s+", "", declarations[0] if declarations else "")
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def layout_of(torch: Path) -> RecorderLayout | None:
    """The installation's own header decides, so nightly and vendor builds are never guessed at."""
    if (fingerprint := header_fingerprint(torch)) is not None:
        return _LAYOUT if fingerprint in _FINGERPRINTS else None
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+(cpu|cu\d+))?", torch_version(torch))
    return _LAYOUT if release and release[1] in _CHECKED_RELEASES else None
