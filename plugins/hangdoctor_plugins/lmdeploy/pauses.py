"""Times at which work waits on purpose."""

import contextlib
from collections.abc import Callable

import hangdoctor
from hangdoctor.plugin import Around
from hangdoctor_plugins.lmdeploy.description import ENGINE, hook

_UPKEEP_S = 600.0

_rest = contextlib.ExitStack()


def resume() -> None:
    _rest.close()


def lend_loop(owes_work: Callable[[], bool]) -> Around:
    """Behind the blocking API the engine runs only while its caller waits, and the caller may stop for any time."""
    resume()
    try:
        yield
    finally:
        if owes_work():
            _rest.enter_context(hangdoctor.idle())


def _upkeep(name: str) -> Callable[[], Around]:
    """It holds up requests, and data-parallel peers too. A budget and not idle(), since it can hang as well."""

    def in_phase() -> Around:
        with hangdoctor.phase(name, timeout=_UPKEEP_S):
            yield

    return in_phase


for _owner in (f"{ENGINE}.engine:Engine", f"{ENGINE}.model_agent.agent:BaseModelAgent"):
    hook(f"{_owner}.sleep")(_upkeep("sleep"))
    hook(f"{_owner}.wakeup")(_upkeep("wakeup"))
    for _method in (
        "update_params",
        "update_weights_from_ipc",
        "init_weights_update_group",
        "update_weights_from_distributed",
    ):
        hook(f"{_owner}.{_method}")(_upkeep("weight update"))
