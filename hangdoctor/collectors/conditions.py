"""Watches a process through /proc for a moment: which threads run, what blocks the rest, and what it lacks."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from hangdoctor.collectors import cgroups, procfs
from hangdoctor.collectors.blockers import read_blocker
from hangdoctor.collectors.holders import OpenFiles
from hangdoctor.model.conditions import Pressure, Thread
from hangdoctor.model.snapshot import Process

_WATCHED_FOLDERS = ("/dev/shm", "/tmp")
_FULL_BYTES = 1 << 20
_MAX_THREADS = 512


class _ThreadReading(NamedTuple):
    stat: procfs.Stat
    switches: int


class Reading(NamedTuple):
    at_s: float
    threads: dict[int, _ThreadReading]
    throttling: dict[Path, dict[str, int]]


def take_reading(pid: int) -> Reading:
    threads = {}
    for tid in procfs.thread_ids(pid)[:_MAX_THREADS]:
        if stat := procfs.read_stat(pid, tid):
            status = cgroups.read_counters(Path(f"/proc/{pid}/task/{tid}/status"))
            threads[tid] = _ThreadReading(stat, sum(n for name, n in status.items() if name.endswith("switches")))
    throttling = {folder: cgroups.read_counters(folder / "cpu.stat") for folder in cgroups.folders(pid, "cpu")}
    return Reading(time.monotonic(), threads, throttling)


def _full_folders(pid: int) -> tuple[str, ...]:
    places = {folder: f"/proc/{pid}/root{folder}" for folder in _WATCHED_FOLDERS}
    with contextlib.suppress(OSError):
        places[os.readlink(f"/proc/{pid}/cwd")] = f"/proc/{pid}/cwd"
    full = []
    for name, path in places.items():
        with contextlib.suppress(OSError):
            space = os.statvfs(path)
            if space.f_blocks and space.f_bavail * space.f_frsize < _FULL_BYTES and not space.f_flag & os.ST_RDONLY:
                full.append(name.encode(errors="replace").decode())
    return tuple(full)


def _throttled_share(before: Reading, after: Reading) -> float:
    shares = [0.0]
    for folder in before.throttling.keys() & after.throttling.keys():
        periods, throttled = (
            after.throttling[folder].get(name, 0) - before.throttling[folder].get(name, 0)
            for name in ("nr_periods", "nr_throttled")
        )
        shares.append(throttled / periods if periods else 0.0)
    return round(max(shares), 2)


def add_conditions(process: Process, before: Reading, files: OpenFiles) -> None:
    pid, after = process.pid, take_reading(process.pid)
    seconds, faults = after.at_s - before.at_s, 0
    in_python = {pid, *(stack.tid for stack in process.stacks)}
    threads = []
    for tid, now in after.threads.items():
        then = before.threads.get(tid)
        thread = Thread(tid, now.stat.name, now.stat.state)
        if then:
            thread.cpu_share = round((now.stat.own_cpu_s - then.stat.own_cpu_s) / seconds, 2)
            faults += now.stat.major_faults - then.stat.major_faults
        thread.has_run = not then or thread.state == "R" or now.switches != then.switches
        if thread.state in "SD":
            with contextlib.suppress(OSError):
                thread.kernel_function = Path(f"/proc/{pid}/task/{tid}/wchan").read_text().removeprefix("0")
            if tid in in_python or thread.state == "D":
                thread.blocker = read_blocker(pid, tid, thread.kernel_function, files)
        threads.append(thread)
    main = after.threads.get(pid)
    process.threads, process.forked = threads, bool(main and main.stat.forked)
    swapped_kb = cgroups.read_counters(Path(f"/proc/{pid}/status")).get("VmSwap", 0)
    process.pressure = Pressure(_throttled_share(before, after), round(faults / seconds), swapped_kb << 10)
    process.pressure.full_folders = _full_folders(pid)  # last, since a dead file server never answers
