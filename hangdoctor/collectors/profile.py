"""Samples a process's stacks for a moment, without pausing it."""

import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from hangdoctor.collectors import pyspy
from hangdoctor.collectors.deadline import Unavailable
from hangdoctor.model.code import Frame, Frames, Hotspot, Stack

_RATE = 25
_START_UP_S = 5
_ASK_EVERY_S = 0.1
_KEPT_A_THREAD = 48


class _Frame(msgspec.Struct):
    name: str
    file: str | None = None
    line: int | None = None


class _Thread(msgspec.Struct):
    name: str
    samples: list[list[int]]


class _Shared(msgspec.Struct):
    frames: list[_Frame]


class _Speedscope(msgspec.Struct):
    profiles: list[_Thread]
    shared: _Shared


def _hotspots(samples: dict[str, list[Frames]]) -> list[Hotspot]:
    return [
        Hotspot(name, frames, round(count / len(own), 3))
        for name, own in samples.items()
        for frames, count in Counter(own).most_common(_KEPT_A_THREAD)
        if frames and "/hangdoctor/agent/responder.py" not in frames[-1].file
    ]


def by_pyspy(pid: int, seconds: int) -> list[Hotspot]:
    with tempfile.TemporaryDirectory(prefix="hangdoctor-") as folder:
        output = Path(folder, "profile")
        command = [pyspy.program(), "record", "--nonblocking", "--idle", "--threads", "--full-filenames"]
        command += ["--format=speedscope", f"--rate={_RATE}", f"--duration={seconds}", f"--output={output}"]
        try:
            done = subprocess.run(
                [*command, f"--pid={pid}"], capture_output=True, stdin=subprocess.DEVNULL, timeout=seconds + _START_UP_S
            )
        except subprocess.TimeoutExpired:
            raise Unavailable("py-spy did not finish sampling") from None
        if not output.exists():
            raise pyspy.failure("py-spy", done.stderr + done.stdout)
        profile = msgspec.json.decode(output.read_bytes(), type=_Speedscope)
    frames = [Frame(f.file or "", f.line or 0, f.name.rpartition(".")[2]) for f in profile.shared.frames]
    samples: dict[str, list[Frames]] = {}
    for thread in profile.profiles:
        name = thread.name.partition('"')[2].removesuffix('"') or thread.name
        stacks = (tuple(frames[at] for at in reversed(sample) if frames[at].file) for sample in thread.samples)
        samples.setdefault(name, []).extend(stacks)
    return _hotspots(samples)


def by_asking(read: Callable[[], Iterable[Stack]], seconds: int) -> list[Hotspot]:
    """Where ptrace is forbidden. An answer needs the GIL, so time in native code that holds it is missed."""
    samples: dict[str, list[Frames]] = {}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for stack in read():
            samples.setdefault(stack.name or str(stack.thread), []).append(stack.frames)
        time.sleep(_ASK_EVERY_S)
    return _hotspots(samples)
