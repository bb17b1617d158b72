"""Reads the state, children and resource use of a process from /proc."""

import contextlib
import os
import re
import signal
from pathlib import Path
from typing import NamedTuple

import psutil

from hangdoctor.collectors.proc import cgroups
from hangdoctor.model.snapshot import Ending
from hangdoctor.readers import masking

_PF_FORKNOEXEC, _PF_KTHREAD = 0x40, 0x200000
_BUSY_CORES = 0.1
_BUSY_BYTES_PER_S = 64 << 10
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Stat(NamedTuple):
    name: str
    state: str
    parent_pid: int
    cpu_s: float
    """Includes the children that it has waited for."""
    threads: int
    start_ticks: int
    wait_status: int
    own_cpu_s: float
    major_faults: int
    flags: int

    @property
    def forked(self) -> bool:
        """It has run no other program since it was forked."""
        return bool(self.flags & _PF_FORKNOEXEC)

    @property
    def is_kernel(self) -> bool:
        return bool(self.flags & _PF_KTHREAD)

    @property
    def started_s(self) -> float:
        """Since boot."""
        return self.start_ticks / _TICKS_PER_S

    @property
    def has_ended(self) -> bool:
        """A main thread that has exited is a zombie too, while the other threads still run."""
        return self.state in "ZX" and self.threads <= 1


def read_stat(pid: int, tid: int | None = None) -> Stat | None:
    """psutil has neither the start time in ticks nor a zombie's status."""
    try:
        content = Path(f"/proc/{pid}/task/{tid}/stat" if tid else f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    start, _, rest = content.decode(errors="replace").rpartition(")")
    fields = rest.split()
    if len(fields) < 20:
        return None
    cpu_s = sum(map(int, fields[11:15])) / _TICKS_PER_S
    status = int(fields[49]) if len(fields) > 49 else 0
    return Stat(
        start.partition("(")[2],
        fields[0],
        int(fields[1]),
        cpu_s,
        int(fields[17]),
        int(fields[19]),
        status,
        sum(map(int, fields[11:13])) / _TICKS_PER_S,
        int(fields[9]),
        int(fields[6]),
    )


def ending_from_status(wait_status: int, at_ns: int) -> Ending:
    if not os.WIFSIGNALED(wait_status):
        return Ending(at_ns, status=os.WEXITSTATUS(wait_status))
    number = os.WTERMSIG(wait_status)
    known = {member.value: member.name for member in signal.Signals}
    return Ending(at_ns, signal=known.get(number, f"signal {number}"))


def stopped_by(pid: int, stat: Stat) -> str | None:
    if stat.state in "Tt":
        return "a signal" if stat.state == "T" else "a debugger"
    return "the cgroup freezer" if cgroups.is_frozen(pid) else None


def thread_ids(pid: int) -> list[int]:
    try:
        return sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def id_inside(pid: int, tid: int) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(rb"^NSpid:.*\b(\d+)$", Path(f"/proc/{pid}/task/{tid}/status").read_bytes(), re.M):
            return int(found[1])
    return tid


def host_thread_ids(pid: int) -> dict[int, int]:
    """Maps each thread's id in its own pid namespace to its id in ours."""
    is_contained = id_inside(pid, pid) != pid
    return {id_inside(pid, tid) if is_contained else tid: tid for tid in thread_ids(pid)}


class ProcessTree:
    """The parent of every process, from one pass over /proc."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = {}
        for pid in psutil.pids():
            if stat := read_stat(pid):
                self._children.setdefault(stat.parent_pid, []).append(pid)

    def children(self, pid: int) -> list[int]:
        return self._children.get(pid, [])

    def descendants(self, pid: int) -> list[int]:
        found = list(self._children.get(pid, ()))
        for descendant in found:
            found += [child for child in self._children.get(descendant, ()) if child != pid]
        return found


def read_launch(pid: int) -> tuple[list[str], dict[str, str]]:
    """The command line and the environment, as they may go into a bundle."""
    try:
        process = psutil.Process(pid)
        return masking.mask_command(process.cmdline()), masking.allowed_environment(process.environ())
    except psutil.Error:
        return [], {}


class Usage(NamedTuple):
    cpu_s: float
    io_bytes: int

    def shows_work_since(self, before: "Usage", seconds: float) -> bool:
        cores, bytes_per_s = (self.cpu_s - before.cpu_s) / seconds, (self.io_bytes - before.io_bytes) / seconds
        return cores > _BUSY_CORES or bytes_per_s > _BUSY_BYTES_PER_S


def read_usage(pid: int, tree: ProcessTree) -> Usage:
    """Of the process and its descendants. Waiting for a core counts as CPU time, for the sake of loaded hosts."""
    cpu_s, io_bytes = 0.0, 0
    for member in (pid, *tree.descendants(pid)):
        if stat := read_stat(member):
            cpu_s += stat.cpu_s
        with contextlib.suppress(OSError, IndexError):
            cpu_s += int(Path(f"/proc/{member}/schedstat").read_text().split()[1]) / 1e9
        with contextlib.suppress(psutil.Error, AttributeError):
            io = psutil.Process(member).io_counters()
            io_bytes += io.read_chars + io.write_chars + io.read_bytes
    return Usage(cpu_s, io_bytes)
