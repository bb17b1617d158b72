"""Keeps the agent's own errors away from the job."""

import os
from types import TracebackType

from hangdoctor.journal.places import log_internal_error

problems: list[str] = []


def warn(problem: str) -> None:
    """Tells the user of the first problem only. The bundle lists them all."""
    if problem in problems or len(problems) >= 8:
        return
    problems.append(problem[:300])
    if len(problems) > 1:
        return
    try:
        # Only if there is room: a full pipe must not block the job on our account.
        import select

        if select.select([], [2], [], 0)[1]:
            os.write(2, f"hangdoctor: {problem} (pid {os.getpid()}; the job goes on)\n".encode())
    except (OSError, ValueError):
        pass


def report_error(error: Exception) -> None:
    if isinstance(error, OSError | ImportError):
        warn(f"not recording everything: {error}")
        return
    warn(f"internal error, please report it: {error!r}")
    log_internal_error(error)


class guarded:
    """Reports an Exception and carries on. Ctrl-C and SystemExit are the job's, and pass."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        report_error(error)
        return True
