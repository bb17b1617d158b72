"""How long a thread will wait for a child, a pipe or a local socket, by the processes that could end the wait."""

import contextlib
import functools
import os
import select
import signal
import struct
import time
from collections.abc import Collection
from pathlib import Path

from hangdoctor.collectors.deadline import Unavailable
from hangdoctor.collectors.memory.process_memory import Memory
from hangdoctor.collectors.proc import cgroups, procfs
from hangdoctor.collectors.proc.open_files import OpenFiles
from hangdoctor.collectors.proc.sleeps import NO_TIMEOUT_S, Sleep, read_sleep, takes_signals
from hangdoctor.collectors.proc.sock_diag import unix_peer
from hangdoctor.collectors.proc.syscalls import read_call
from hangdoctor.model.code import SleepKind

_BRIEF_STOP_S = 1.9  # from the first look, which is a second or more into the wait
_POLL_ENTRY = struct.Struct("=ih2x")  # pollfd
_UNTIMED_POLL = (0, 2**32 - 1, 2**64 - 1)  # ppoll's null pointer, or poll's -1
_MAX_POLLED = 4


@functools.lru_cache(maxsize=256)
def _first_seen_s(pid: int, start_ticks: int, switches: int) -> float:
    """A process that has run in between has other arguments."""
    return time.monotonic()


def _has_stayed_stopped(pid: int, stat: procfs.Stat) -> bool:
    status = cgroups.read_counters(Path(f"/proc/{pid}/status"))
    return (
        time.monotonic() - _first_seen_s(pid, stat.start_ticks, status.get("voluntary_ctxt_switches", 0))
        >= _BRIEF_STOP_S
    )


def _has_one_thread_and_no_handlers(pid: int) -> bool:
    """Every shell handles SIGCHLD, which only its own children can cause."""
    stat = procfs.read_stat(pid)
    return stat is not None and stat.threads == 1 and not takes_signals(pid, other_than=[signal.SIGCHLD])


def _other_end(pid: int, descriptor: int) -> str | None:
    """As /proc names it. None for what any process could open or reach, such as a file, a FIFO or a TCP socket."""
    target = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    if target.startswith("socket:") and (peer := unix_peer(int(target[8:-1]))):
        return f"socket:[{peer}]"
    return target if target.startswith("pipe:") else None


def _polled_for_reading(pid: int, address: int, count: int) -> list[int]:
    """Empty if it polls for anything else too."""
    with contextlib.closing(Memory(pid)) as memory:
        entries = list(_POLL_ENTRY.iter_unpack(memory.read(address, count * _POLL_ENTRY.size)))
    return [descriptor for descriptor, _ in entries] if all(events == select.POLLIN for _, events in entries) else []


class ProcessWaits:
    """For one look at a job. It reads the host's processes and descriptors at most once, and only if it must."""

    def __init__(self, ranks: Collection[int]) -> None:
        self._ranks, self._host_files = ranks, OpenFiles()

    @functools.cached_property
    def _tree(self) -> procfs.ProcessTree:
        return procfs.ProcessTree()

    def read(self, pid: int, tid: int) -> Sleep:
        """As `read_sleep`, and also for these waits."""
        with contextlib.suppress(OSError, ValueError, Unavailable):
            purpose, arguments = read_call(pid, tid)
            if purpose == "child":
                return self._on_children(pid, arguments[:2])
            if purpose == "read":
                return self._on_descriptors(pid, arguments[:1], "read")
            if purpose == "poll" and arguments[2] in _UNTIMED_POLL and arguments[1] <= _MAX_POLLED:
                return self._on_descriptors(pid, _polled_for_reading(pid, arguments[0], arguments[1]), "poll")
            return read_sleep(pid, tid) if purpose else Sleep()
        return Sleep()

    def _inactive_s(self, child: int) -> float:
        """For how long it will do nothing. Only a process with one thread is judged by what it waits for."""
        if (stat := procfs.read_stat(child)) is None:
            return 0.0
        if stopped_by := procfs.stopped_by(child, stat):
            return NO_TIMEOUT_S if stopped_by != "a debugger" and _has_stayed_stopped(child, stat) else 0.0
        if not _has_one_thread_and_no_handlers(child):
            return 0.0
        sleep = self.read(child, child)
        own_s = 0.0 if sleep.other_ends else sleep.sleeps_s
        return min([own_s, *map(self._inactive_s, self._tree.children(child) if own_s else ())])

    def _on_children(self, pid: int, named: list[int]) -> Sleep:
        children = self._tree.children(pid)
        awaited = [child for child in children if child in named] or children
        times = (NO_TIMEOUT_S if self._has_filled_a_pipe(child, pid) else self._inactive_s(child) for child in awaited)
        return Sleep(min(times, default=0.0), True, "child")

    def _has_filled_a_pipe(self, child: int, parent: int) -> bool:
        """It is blocked in a write, and only the parent could read. That is `wait()` before `stdout.read()`."""
        if not _has_one_thread_and_no_handlers(child) or self._tree.children(child):
            return False
        purpose, arguments = read_call(child, child)
        target = os.readlink(f"/proc/{child}/fd/{arguments[0]}") if purpose == "write" else ""
        return target.startswith("pipe:") and set(self._host_files.pipe_ends(target, reading=True)) == {parent}

    def _on_descriptors(self, pid: int, descriptors: list[int], kind: SleepKind) -> Sleep:
        ends = [_other_end(pid, descriptor) for descriptor in descriptors]
        if not ends or None in ends:
            return Sleep()

        def holders(files: OpenFiles) -> set[int]:
            return {holder for end in filter(None, ends) for holder in files.pipe_ends(end, reading=False)}

        related = holders(OpenFiles([pid, *self._ranks, *self._tree.descendants(pid)]))
        children = related.difference([pid], self._ranks)
        sleeps_s = min(map(self._inactive_s, children), default=NO_TIMEOUT_S)
        if not related or not sleeps_s or holders(self._host_files) != related:
            return Sleep()
        return Sleep(sleeps_s, True, kind, other_ends=tuple(sorted(related - children - {pid})))
