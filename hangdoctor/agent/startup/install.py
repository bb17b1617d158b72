"""Installs the agent in a process, and again in each forked child."""

import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangdoctor.agent import _core, api, guard, responder
from hangdoctor.agent.annotations.annotator import Annotator, use_compiler
from hangdoctor.agent.process import (
    code_kinds,
    diagnosis_callback,
    exceptions,
    exit_hold,
    launcher,
    registration,
    session,
)
from hangdoctor.agent.startup import exit_hooks
from hangdoctor.agent.torch import groups
from hangdoctor.journal import launch, storage

_is_configured = False


def install() -> None:
    """A process that only has a launcher's rank records, but starts no coordinator until it acts as that rank."""
    if not _configure():
        return
    registration.on_grown = responder.start
    os.register_at_fork(after_in_child=_restart_in_child)
    exit_hooks.install()
    exit_hold.claim()
    _start_annotating()
    if claimed := launcher.claim_launcher_rank():
        registration.open_journal().describe(**claimed)
        # Only a coordinator can tell other nodes that this one's ranks hang before they join.
        if launch.spans_nodes(os.environ) and not claimed["tentative"]:
            registration.register()
        else:
            registration.grow()
    elif storage.FOLDER_VARIABLE in os.environ:
        registration.open_helper_journal()
    _start_nccl_trace()


def _start_annotating() -> None:
    api.annotator = annotator = Annotator()
    api.repeat_progress, api.plain_note = _core.repeat_progress, _core.note
    api.span, api.untimed_phases = _core.span, annotator.untimed_phases


def _start_nccl_trace() -> None:
    if os.environ.get("HANGDOCTOR_NCCL_TRACE"):
        from hangdoctor.agent.process import nccl_trace

        nccl_trace.start()


def open_journal_at_exit() -> None:
    """For a process that may be a rank, and crashed before anything loaded the agent."""
    _configure()
    registration.open_journal().describe(**launcher.claim_launcher_rank())


def _configure() -> bool:
    """Returns True the first time."""
    global _is_configured
    if _is_configured:
        return False
    _is_configured = True
    _core.configure(groups.resolve, code_kinds.kind_of, _name_thread, exceptions.note_in_flight, guard.report_error)
    guard.record_loss = _core.record_loss
    return True


def apply_options(options: dict[str, object], on_diagnosis: Callable[[dict[str, Any]], object] | None) -> None:
    """The rest of `enable()`."""
    current = registration.open_journal()
    earlier = current.facts.get("options")
    current.describe(options={**earlier, **options} if isinstance(earlier, dict) else options)
    if "nccl_trace" in options:
        _start_nccl_trace()
    if on_diagnosis is not None and registration.grow():
        diagnosis_callback.function = on_diagnosis
        current.describe(listens=True)
    is_reachable = any(name in options or f"HANGDOCTOR_{name.upper()}" in os.environ for name in ("listen", "join"))
    if "rank" not in current.facts or current.has_registered or is_reachable or launch.spans_nodes(os.environ):
        current.ensure_coordinator()


def describe_target(target: str | None) -> None:
    if target and session.current is not None and session.current.facts.get("target") != target:
        session.current.describe(target=target)


def instrument_torch(module: ModuleType) -> None:
    from hangdoctor.agent.torch import instrument

    match module.__name__:
        case "torch":
            instrument.tensors(module)
        case "torch.distributed":
            instrument.distributed(module, code_kinds.is_runtime)
        case "torch.compiler":
            api.is_traced = use_compiler(module)
        case "torch.cuda":
            instrument.cuda(module)


def _restart_in_child() -> None:
    with guard.guarded():
        had_journal = session.current is not None
        session.current = None
        _start_annotating()
        diagnosis_callback.function = None
        groups.reset_after_fork()
        responder.reset_after_fork()
        if had_journal:
            registration.open_helper_journal()


def _name_thread() -> str:
    """Empty for a thread that Python did not start, such as autograd's."""
    # current_thread() would register such a thread with `threading` for good.
    thread = vars(threading)["_active"].get(threading.get_ident())
    return "" if thread is None or type(thread).__name__ == "_DummyThread" else str(thread.name)
