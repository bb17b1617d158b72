"""Runs one input under limits of processor time and memory, which a loaded machine does not change."""

import contextlib
import resource
import signal
import tempfile
from pathlib import Path

import psutil

_CPU_S = 10
_SPARE_BYTES = 1 << 30


class TookTooLong(BaseException):
    """No `except Exception` on the way may take it."""


def _give_up(*_):
    raise TookTooLong


def attempt(target, content):
    with contextlib.ExitStack() as undo:
        folder, limits = undo.enter_context(tempfile.TemporaryDirectory()), resource.getrlimit(resource.RLIMIT_AS)
        undo.callback(resource.setrlimit, resource.RLIMIT_AS, limits)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _SPARE_BYTES, limits[1]))
        undo.callback(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, _give_up))
        undo.callback(signal.setitimer, signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_PROF, _CPU_S)
        return target(content, Path(folder))
