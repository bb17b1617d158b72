"""Sound inputs for the fuzzer to start from."""

import gzip
import io
import json
import pickle
import re
import tarfile
import zipfile
import zlib
from pathlib import Path

import msgspec

from hangdoctor.bundle.parts import encode_part
from hangdoctor.bundle.reader import read_bundle
from support import dumps, logs, report_cases
from support.fuzzing.targets import NEXT_FILE, PATCH
from support.simulator import Plan

_FIXTURES = Path(__file__).parents[2] / "fixtures"
_CASES = ("two ranks", "deadlock", "stall", "slowdown", "no processes")
_FAULTS = ("absent", "size", None)


def _snapshots():
    yield read_bundle(_FIXTURES / "bundle-v1.zip")
    yield from (report_cases.CASES[case]() for case in _CASES)
    yield from (report_cases.hung(2, 2, 1, fault, steps=1, on_device=True) for fault in _FAULTS)
    yield logs.snapshot_of(*log())


def _dumps():
    return (list(dumps.simulated(Plan(2, 2, 1, 1, fault, 1, on_device=True))[0].values()) for fault in _FAULTS)


def _patches(content):
    used = re.finditer(rb"[^\0](?:\0{0,64}[^\0]){0,1000}", content)
    return b"".join(PATCH.pack(run.start(), len(run[0])) + run[0] for run in used)


def journal():
    pieces = []
    with zipfile.ZipFile(_FIXTURES / "journals-v1.zip") as packed:
        for name in sorted(packed.namelist(), key=lambda name: (Path(name).stem, not name.endswith(".journal"))):
            suffix, content = Path(name).suffix, packed.read(name)
            if suffix == ".journal":
                pieces.append(_patches(content))
            elif suffix == ".observed":
                pieces.append(suffix.encode() + content)
    yield NEXT_FILE.join(pieces)


def archive():
    yield (_FIXTURES / "bundle-v1.zip").read_bytes()
    text = next(log())
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as zipped:
        for method in (zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            zipped.writestr(f"{method}.log", text, method)
    yield packed.getvalue()
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tarred:
        (member := tarfile.TarInfo("job/é.log")).size, member.mtime = len(text), 1.5
        tarred.addfile(member, io.BytesIO(text))
    yield from (packed.getvalue()[:3072], gzip.compress(packed.getvalue()))


def bundle():
    for snapshot in _snapshots():
        yield msgspec.json.encode([msgspec.structs.replace(snapshot, processes=[]), *snapshot.processes])


def part():
    for snapshot in _snapshots():
        yield from (sent := encode_part(snapshot), zlib.decompress(sent))


def dump():
    return (json.dumps(ranks).encode() for ranks in _dumps())


def pickles():
    return (NEXT_FILE.join(pickle.dumps(rank, 2) for rank in ranks[:2]) for ranks in _dumps())


def log():
    crash = logs.traceback(1, "ValueError: bad") + logs.traceback(0, logs.LOST_PEER) + logs.summary({0: 1, 1: -9}, 1)
    timeouts = logs.world(3) + logs.timeout(0) + logs.timeout(1, "BROADCAST") + logs.dump_signal(2, 0, 49, 49)
    stacks = logs.pyspy(100, "all_reduce (torch/distributed/distributed_c10d.py:9)") + logs.pyspy(101, "get (q.py:1)")
    spoiled = (logs.SPOILERS[name](timeouts + crash) for name in ("stacked", "ray", "wrapped at 80", "colour"))
    yield from (text.encode() for text in (timeouts, crash, stacks, *spoiled))
    yield from (path.read_bytes()[:12_000] for path in sorted(logs.SAMPLES.glob("*.log")))
