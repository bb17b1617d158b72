"""Keeps the agent's own errors away from the job."""

import contextlib
import os
from types import FrameType, TracebackType

from hangdoctor.journal import places

_TAKES_VARARGS = 0x04

problems: list[str] = []


def warn(problem: str) -> None:
    """Tells the user of the first problem only. The bundle lists them all."""
    if problem in problems or len(problems) >= 8:
        return
    problems.append(problem[:300])
    if len(problems) == 1:
        say(problem)


def say(problem: str) -> None:
    try:
        # Only if there is room: a full pipe must not block the job on our account, nor a broken one end it.
        import select

        (poll := select.poll()).register(2, select.POLLOUT)
        if poll.poll(0) == [(2, select.POLLOUT)]:
            os.write(2, f"hangdoctor: {problem} (pid {os.getpid()}; the job goes on)\n".encode())
    except (OSError, ValueError, AttributeError):  # gevent and eventlet may take poll away
        pass


def _is_from_signal_handler(error: BaseException) -> bool:
    """Python runs the job's handlers wherever it happens to be, and passes them the frame."""
    traceback = error.__traceback__
    while traceback is not None:
        code, values = traceback.tb_frame.f_code, traceback.tb_frame.f_locals
        for name in code.co_varnames[: code.co_argcount + bool(code.co_flags & _TAKES_VARARGS)]:
            value = values.get(name)
            if any(type(given) is FrameType for given in (value if type(value) is tuple else (value,))):
                return True
        traceback = traceback.tb_next
    return False


def pass_on_if_the_jobs(error: Exception) -> None:
    if _is_from_signal_handler(error):
        raise error


def report_error(error: Exception) -> None:
    pass_on_if_the_jobs(error)
    is_ours = not isinstance(error, OSError | ImportError)
    warn(f"internal error, please report it: {error!r}" if is_ours else f"not recording everything: {error}")
    with contextlib.suppress(OSError, ImportError):
        places.log_internal_error(error, "" if is_ours else places.OF_THE_MACHINE)


class guarded:
    """Reports an Exception and carries on. Ctrl-C, and whatever else a signal handler raises, is the job's."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or _is_from_signal_handler(error):
            return False
        report_error(error)
        return True
