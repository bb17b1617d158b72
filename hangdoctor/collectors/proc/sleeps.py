"""How long a thread will stay asleep unless another wakes it, from the arguments of its system call."""

import contextlib
import re
import signal
import struct
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from hangdoctor.collectors.deadline import Unavailable
from hangdoctor.collectors.memory.process_memory import Memory
from hangdoctor.collectors.proc import procfs
from hangdoctor.collectors.proc.syscalls import read_call
from hangdoctor.model.code import SleepKind

NO_TIMEOUT_S = 1e9

_FUTEX_WAIT, _FUTEX_WAIT_BITSET, _FUTEX_COMMAND, _FUTEX_PRIVATE, _FUTEX_CLOCK_REALTIME = 0, 9, 0x7F, 0x80, 0x100
_MUTEX = struct.Struct("=I4xiI")  # glibc's pthread_mutex_t: the futex word, the owner and the number of users
_CONTENDED = 2
_MONOTONIC_DEADLINE = [time.CLOCK_MONOTONIC, 1]  # with TIMER_ABSTIME, as time.sleep calls it from Python 3.11
_DURATION = [time.CLOCK_REALTIME, 0]  # as the C library's sleep calls it
# These ask a process to end, or report a crash. Our agent uses one of the real-time signals.
_NOT_FOR_WAKING = {"SIGINT", "SIGTERM", "SIGQUIT", "SIGABRT", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGSYS"}
_WAKING = [number for number in signal.Signals if number < signal.SIGRTMIN and number.name not in _NOT_FOR_WAKING]


class Sleep(NamedTuple):
    """The fields are those of `Stack`."""

    sleeps_s: float = 0.0
    on_futex: bool = False
    sleeps_on: SleepKind = ""
    mutex_owner: int = 0
    other_ends: tuple[int, ...] = ()


def thread_age_s(pid: int, tid: int) -> float:
    stat = procfs.read_stat(pid, tid)
    return round(time.clock_gettime(time.CLOCK_BOOTTIME) - stat.started_s, 2) if stat else 0.0


def _seconds_left(pid: int, timespec: int, passed_s: float) -> float:
    with contextlib.closing(Memory(pid)) as memory:
        return min(max(0.0, memory.word(timespec) - passed_s), NO_TIMEOUT_S)


def _mutex_owner(pid: int, address: int) -> int:
    """0 if the futex is not that of a mutex."""
    with contextlib.suppress(Unavailable), contextlib.closing(Memory(pid)) as memory:
        state, owner, users = _MUTEX.unpack(memory.read(address, _MUTEX.size))
        return owner if state == _CONTENDED and users and procfs.read_stat(pid, owner or -1) else 0
    return 0


def _on_futex(pid: int, address: int, operation: int, timeout: int) -> Sleep:
    if not operation & _FUTEX_PRIVATE:  # another process can end it, as with a lock of multiprocessing
        return Sleep()
    command = operation & _FUTEX_COMMAND
    if command in (_FUTEX_WAIT, _FUTEX_WAIT_BITSET) and not timeout:
        return Sleep(NO_TIMEOUT_S, True, mutex_owner=_mutex_owner(pid, address) if command == _FUTEX_WAIT else 0)
    if command == _FUTEX_WAIT_BITSET:  # only this one's timeout is absolute
        clock = time.CLOCK_REALTIME if operation & _FUTEX_CLOCK_REALTIME else time.CLOCK_MONOTONIC
        return Sleep(_seconds_left(pid, timeout, time.clock_gettime(clock)), True)
    return Sleep()


def read_sleep(pid: int, tid: int) -> Sleep:
    """No time is left if it runs, if it waits for anything else, or if that cannot be read."""
    with contextlib.suppress(OSError, ValueError, Unavailable):
        purpose, arguments = read_call(pid, tid)
        if purpose == "sleep" and arguments[:2] == _MONOTONIC_DEADLINE:
            return Sleep(_seconds_left(pid, arguments[2], time.monotonic()))
        if purpose == "sleep" and arguments[:2] == _DURATION:  # it began no sooner than the thread did
            return Sleep(_seconds_left(pid, arguments[2], thread_age_s(pid, tid)))
        if purpose == "futex":
            return _on_futex(pid, arguments[0], arguments[1], arguments[3])
    return Sleep()


def takes_signals(pid: int, other_than: Collection[int] = ()) -> bool:
    """It has a handler for a signal that programs use to wake each other. True if that cannot be read."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"^SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE):
            return any(int(found[1], 16) >> (number - 1) & 1 for number in _WAKING if number not in other_than)
    return True
