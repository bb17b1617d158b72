"""Reaches modules as the job imports them, without importing any."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import ModuleType

from hangdoctor.agent import _core
from hangdoctor.agent.guard import guarded

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


class _Watcher:
    """Lets the real finders and loader do the work, and only asks to be told afterwards."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is None:
                continue
            # These loaders serve one module each, so no other import is touched.
            if isinstance(spec.loader, SourceFileLoader | SourcelessFileLoader | ExtensionFileLoader):
                hook = _core.hook(spec.loader.exec_module, lambda module: module, _imported)
                vars(spec.loader)["exec_module"] = hook
            return spec
        return None


def _imported(module: ModuleType, error: BaseException | None) -> None:
    vars(module.__loader__).pop("exec_module", None)
    if error is None:
        for callback in _waiting.pop(module.__name__, ()):
            with guarded():
                callback(module)


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    if module := sys.modules.get(name):
        with guarded():
            callback(module)
        return
    _waiting.setdefault(name, []).append(callback)
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


def replace_everywhere(name: str, original: object, replacement: object) -> None:
    """Also where `from module import name` has already run."""
    for module in list(sys.modules.values()):
        # Not getattr or vars: either would load a lazy module.
        if issubclass(type(module), ModuleType):
            namespace = ModuleType.__getattribute__(module, "__dict__")
            if namespace.get(name) is original:
                namespace[name] = replacement
