"""Notices a Python process that runs torch without the agent, as when the job has its own environment."""

import contextlib
from collections.abc import Collection

import psutil

from hangdoctor.collectors.flight_recorder.recorder_symbols import loaded_torch_libraries
from hangdoctor.collectors.proc import procfs
from hangdoctor.model.clock import Clock

_FIRST_CHECK_S = 2.0
_LAST_CHECK_S = 600.0
_START_UP_S = 1.5
_UNWATCHED = "it is not watched, and no hang will be reported or ended"


def advice(python: str = "python") -> str:
    return (
        f"install hangdoctor into the job's own environment (`{python} -m pip install <hangdoctor's folder or URL>`), "
        "and do not start Python with -S or an emptied environment; "
        f"if it is installed, `{python} -m hangdoctor check` says what is missing"
    )


def nothing_watched(may_use_other_nodes: bool) -> str:
    if may_use_other_nodes:
        return (
            "no Python process of this job ran the agent on this node. That is expected if all ranks ran on other "
            f"nodes, which report by themselves. Otherwise, {advice()}"
        )
    return f"no Python process of this job ran the agent, so nothing was watched; {advice()}"


class MissingAgentCheck:
    def __init__(self, root_pid: int, clock: Clock) -> None:
        self._root_pid, self._started, self._next_s = root_pid, clock.monotonic(), _FIRST_CHECK_S
        self._clock = clock
        self.has_warned = False

    def check(self, known: Collection[int]) -> str | None:
        """Returns a warning once. The checks become less frequent."""
        if self.has_warned or not self._next_s <= self._clock.monotonic() - self._started < _LAST_CHECK_S:
            return None
        self._next_s *= 1.5
        family = [self._root_pid, *procfs.ProcessTree().descendants(self._root_pid)]
        for pid in (pid for pid in family if pid not in known):
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                # A child that was forked from C, or that has just ended, has no journal and needs none.
                is_fork = process.ppid() in known and psutil.Process(process.ppid()).cmdline() == process.cmdline()
                has_started_up = self._clock.time_ns() / 1e9 - process.create_time() > _START_UP_S
                if has_started_up and not is_fork and "python" in process.exe() and loaded_torch_libraries(pid):
                    self.has_warned = True
                    python = (process.cmdline() or ["python"])[0]
                    return f"the job's Python (pid {pid}) has no agent, so {_UNWATCHED}; {advice(python)}"
        return None
