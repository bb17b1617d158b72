"""Finds plugins by entry point, and switches each on when the module that it is named after is imported."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType

from hangdoctor.agent import guard
from hangdoctor.agent.imports import when_imported

_SECTION = "[hangdoctor.plugins]"


def _entry_points() -> Iterator[tuple[str, str]]:
    """Not importlib.metadata, which would add a tenth of a second to the start of every process."""
    for folder in dict.fromkeys(sys.path):
        names: list[str] = []
        with contextlib.suppress(OSError, TypeError):
            names = [name for name in os.listdir(folder or ".") if name.endswith((".dist-info", ".egg-info"))]
        for name in names:
            with contextlib.suppress(OSError), open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
                section = file.read().decode(errors="replace").partition(_SECTION)[2].partition("\n[")[0]
                for engine, _, reference in (line.partition("=") for line in section.splitlines()):
                    if reference:
                        yield engine.strip(), reference.strip()


def install() -> None:
    for engine, reference in dict.fromkeys(_entry_points()):
        when_imported(engine, functools.partial(_switch_on, reference))


def _is_gone(engine: ModuleType, module: str) -> bool:
    """A module that is not there is never imported, so nothing else would tell."""
    inside = module.removeprefix(f"{engine.__name__}.")
    if inside == module or module in sys.modules:
        return False
    *packages, last = inside.split(".")
    for root in getattr(engine, "__path__", ()):
        with contextlib.suppress(OSError):
            if any(name.partition(".")[0] == last for name in os.listdir(os.path.join(root, *packages))):
                return False
    return True


def _switch_on(reference: str, engine: ModuleType) -> None:
    from hangdoctor.agent.hooks import Hooks

    module, _, attribute = reference.partition(":")
    try:
        hooks = Hooks(getattr(importlib.import_module(module), attribute))
        wanted = [hook for hook in hooks.plugin.hooks if hook.applies_to(str(vars(engine).get("__version__", "")))]
    except Exception as error:
        guard.pass_on_if_the_jobs(error)
        guard.warn(f"the plugin {reference} is off: {error!r}; upgrade or remove it")
        return
    for hook in wanted:
        target = hook.target.partition(":")[0]
        if _is_gone(engine, target):
            hooks.lose(hook, "this release does not have it")
        else:
            when_imported(target, functools.partial(hooks.install, hook))
