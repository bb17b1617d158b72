"""Installs the agent in a process, and again in each forked child."""

import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangdoctor.agent import (
    _core,
    api,
    callback,
    endings,
    graphs,
    groups,
    guard,
    identity,
    membership,
    offsets,
    plugins,
    responder,
    session,
    setup_calls,
    swallowed,
    taps,
)
from hangdoctor.agent.imports import when_imported
from hangdoctor.agent.marks import Marks, follow_compiler
from hangdoctor.journal import places

_STANDARD_LIBRARY = os.path.dirname(threading.__file__) + os.sep
_OURS = os.path.dirname(__file__) + os.sep
_installed = False


def boot() -> None:
    """With HANGDOCTOR=1 every Python comes here, so one that is no part of a job stays light."""
    _install()
    if claimed := identity.claim_launcher_rank():
        _become_launched_rank(claimed)
    elif places.FOLDER_VARIABLE in os.environ:
        membership.open_helper_journal()


def enable(options: dict[str, object], on_diagnosis: Callable[[dict[str, Any]], object] | None) -> None:
    first = not _installed
    _install()
    os.environ["HANGDOCTOR"] = "1"
    current = membership.open_journal()
    earlier = current.facts.get("options")
    current.describe(options={**earlier, **options} if isinstance(earlier, dict) else options)
    if first and (claimed := identity.claim_launcher_rank()) and "rank" not in current.facts:
        _become_launched_rank(claimed)
    if on_diagnosis is not None and membership.take_part():
        callback.function = on_diagnosis
        current.describe(listens=True)
    current.ensure_coordinator()


def _become_launched_rank(claimed: dict[str, object]) -> None:
    membership.open_journal().describe(**claimed)
    membership.take_part()


def _install() -> None:
    global _installed
    if _installed:
        return
    _installed = True
    _core.configure(groups.resolve, _is_library, _name_thread, endings.note_in_flight, guard.report_error)
    api.marks = Marks()
    os.register_at_fork(after_in_child=_restart_in_child)
    endings.install()
    when_imported("torch", offsets.learn_tensors)
    when_imported("torch.distributed", _instrument_torch)
    when_imported("torch.compiler", follow_compiler)
    when_imported("torch.cuda", _instrument_cuda)
    plugins.install()


def _instrument_cuda(cuda: ModuleType) -> None:
    graphs.install(cuda)
    if os.environ.get("HANGDOCTOR_MARKERS") != "0":
        _core.follow_cuda(vars(cuda), vars(sys.modules["torch._C"]))


def _instrument_torch(distributed: ModuleType) -> None:
    if not distributed.is_available():
        return
    _switch_recorder_on(sys.modules["torch"].__version__)
    taps.install(sys.modules["torch._C._distributed_c10d"])
    setup_calls.install(distributed.distributed_c10d)
    swallowed.install(_is_library)


def _switch_recorder_on(version: str) -> None:
    names = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    release = tuple(int(part) for part in str(version).split(".")[:2] if part.isdecimal())
    if release < (2, 11) and not any(name in os.environ for name in names):
        os.environ[names[1]] = "2000"  # every release reads this name


def _restart_in_child() -> None:
    with guard.guarded():
        had_journal = session.current is not None
        session.current = None
        api.marks = Marks()
        callback.function = None
        graphs.forget()
        groups.forget()
        setup_calls.forget()
        responder.forget()
        if had_journal:
            membership.open_helper_journal()


def _is_library(file: str) -> bool:
    torch = getattr(sys.modules.get("torch"), "__file__", None)
    if file.startswith(("<frozen", _OURS)) or (torch and file.startswith(os.path.dirname(torch) + os.sep)):
        return True
    return file.startswith(_STANDARD_LIBRARY) and "-packages" + os.sep not in file


def _name_thread() -> str:
    """Empty for a thread that Python did not start, such as autograd's."""
    # current_thread() would register such a thread with `threading` for good.
    thread = vars(threading)["_active"].get(threading.get_ident())
    return "" if thread is None or type(thread).__name__ == "_DummyThread" else str(thread.name)
