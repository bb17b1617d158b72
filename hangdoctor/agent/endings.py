"""Records exceptions and how the process ended. It installs no signal handler."""

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangdoctor.agent import _core, guard, recorder_dump, responder, session
from hangdoctor.agent.imports import when_imported
from hangdoctor.agent.session import encode
from hangdoctor.journal.layout import BOARD_EXCEPTIONS

_MAX_FRAMES = 16
_MAX_MESSAGE = 500
_PLAIN = (str, int, float, bool, type(None))
_CONTROL_FLOW = (GeneratorExit, StopIteration, StopAsyncIteration)

_uncaught_noted_in: int | None = None


def install() -> None:
    # Each under its other name too: libraries compare the two, and pickle looks one up.
    _hook(vars(sys), "excepthook", vars(sys), "__excepthook__", _before_excepthook)
    _hook(vars(threading), "excepthook", vars(threading), "__excepthook__", _before_thread_excepthook)
    _hook(vars(os), "_exit", vars(sys.modules["posix"]), "_exit", _before_exit)
    atexit.register(_at_exit)
    when_imported("multiprocessing.process", _watch_processes)


def _hook(owner: dict[str, Any], name: str, twin_owner: dict[str, Any], twin: str, before: Callable[..., None]) -> None:
    original = owner[name]
    owner[name] = functools.update_wrapper(_core.hook(original, before, None), original)
    if twin_owner.get(twin) is original:
        twin_owner[twin] = owner[name]


def _message(error: BaseException) -> str:
    """Never calls the job's own __str__ or __repr__, which could block, or print a tensor."""
    if isinstance(error, OSError) and isinstance(error.strerror, str):
        return f"{error.strerror}: {error.filename}" if isinstance(error.filename, str) else error.strerror
    show = repr if isinstance(error, KeyError) else str
    return ", ".join(show(arg) if type(arg) in _PLAIN else f"<{type(arg).__name__}>" for arg in error.args[:4])


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__[:80]}: {_message(error)[:_MAX_MESSAGE]}".removesuffix(": ")


def frames_of(error: BaseException) -> list[list[object]]:
    frames, traceback = [], error.__traceback__
    while traceback is not None:
        code = traceback.tb_frame.f_code
        frames.append([code.co_filename, traceback.tb_lineno or 0, code.co_name])
        traceback = traceback.tb_next
    return frames[::-1][:_MAX_FRAMES]


def post_error(error: BaseException, fate: str, board: int = BOARD_EXCEPTIONS, count: int = 1) -> int:
    frames = frames_of(error)
    thread = vars(threading)["_active"].get(threading.get_ident())
    post = {
        "fate": fate,
        "type": type(error).__name__[:80],
        "message": _message(error)[:_MAX_MESSAGE],
        "thread_name": str(getattr(thread, "name", ""))[:80],
        "at_ns": time.time_ns(),
        "frames": frames,
        "count": count,
    }
    while not (serial := _core.post(board, encode(post))) and frames:
        frames.pop()
    return serial


def note_in_flight(error: BaseException) -> int:
    return 0 if isinstance(error, _CONTROL_FLOW) else post_error(error, "in flight")


def _note_uncaught(error: BaseException | None) -> None:
    global _uncaught_noted_in
    if isinstance(error, SystemExit):  # torch.multiprocessing turns a worker's exception into one
        error = error.__context__ if error.code else None
    if error is not None and _uncaught_noted_in != os.getpid():
        _uncaught_noted_in = os.getpid()
        post_error(error, "uncaught")


def _before_excepthook(kind: object = None, error: object = None, traceback: object = None) -> None:
    if isinstance(error, BaseException) and not hasattr(sys, "ps1"):
        _note_uncaught(error)


def _before_thread_excepthook(report: Any) -> None:
    if report.exc_value is not None and not isinstance(report.exc_value, SystemExit):
        post_error(report.exc_value, "ended a thread")


def _before_exit(status: object = 0) -> None:
    if isinstance(status, int):
        _core.record_exit(status & 0xFF)


def _leave() -> None:
    current = session.current
    if current is None or "leaving_ns" in current.facts:
        return
    current.describe(leaving_ns=time.time_ns())
    if current.grown and not _core.mirror_is_live():
        recorder_dump.write(current.path)


def _at_exit() -> None:
    with guard.guarded():
        responder.retire()
        _leave()
        if session.current is not None and session.current.was_left_unwatched():
            guard.warn(f"the coordinator or its folder {session.current.folder} was gone before the job ended")


def _watch_processes(module: ModuleType) -> None:
    base = module.BaseProcess
    base._bootstrap = _core.hook(base._bootstrap, _before_bootstrap, None)


def _before_bootstrap(process: Any, *other: object, **options: object) -> None:
    """multiprocessing catches its child's exception itself, so no excepthook would see it."""
    own = {name: value for name, value in vars(process).items() if name == "run"}

    def unhook() -> None:  # the job may pickle its process
        del vars(process)["run"]
        vars(process).update(own)

    process.run = _core.hook(process.run, unhook, _after_run)
    if session.current is not None:
        target = getattr(process, "_target", None)
        session.current.describe(target=f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"[:200])


def _after_run(token: None, error: BaseException | None) -> None:
    _note_uncaught(error)
    _leave()
