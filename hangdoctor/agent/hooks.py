"""Puts a plugin's hooks on an engine. One that does not fit is skipped, and one that raises is switched off."""

import functools
import inspect
import sys
from collections.abc import Callable, Generator
from types import GeneratorType, ModuleType
from typing import Any

from hangdoctor.agent import _core, api, foreign, guard
from hangdoctor.agent.imports import replace_everywhere
from hangdoctor.plugin.description import Hook, Plugin

Running = Generator[None, object, None] | None
_Parameter = inspect.Parameter
_IMMUTABLE_TYPE = 1 << 8


class Hooks:
    """Those of one plugin."""

    def __init__(self, plugin: Plugin) -> None:
        self.plugin, self.counts_work = plugin, True

    def lose(self, hook: Hook, why: str) -> None:
        """Half of the counts would make a working engine look stalled."""
        lost = f"; {self.plugin.name}'s work is not counted" if hook.counts_work else ""
        guard.warn(f"the hook on {hook.target} is off: {why}{lost}; upgrade hangdoctor or the plugin")
        if hook.counts_work and api.marks:
            self.counts_work = False
            api.marks.stop_counting()

    def install(self, hook: Hook, module: ModuleType) -> None:
        if ":" not in hook.target:
            _Runner(self, hook, hook.function).before(module)
            return
        *path, name = hook.target.partition(":")[2].split(".")
        try:
            owner = functools.reduce(getattr, path, module)
            found = inspect.getattr_static(owner, name)
        except AttributeError:
            self.lose(hook, "this release does not have it")
            return
        original = found.__func__ if isinstance(found, staticmethod | classmethod) else found
        try:
            runner = _Runner(self, hook, original)
        except (TypeError, ValueError) as error:
            self.lose(hook, str(error))
            return
        wrapper = functools.update_wrapper(runner.wrap(original), original)
        replacement = type(found)(wrapper) if found is not original else wrapper
        if isinstance(owner, ModuleType):
            replace_everywhere(name, original, replacement)
        elif isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
            _core.set_method(owner, name, replacement)
        else:
            setattr(owner, name, replacement)


def _places(hook: Hook, original: Any) -> list[tuple[int, str, object]] | None:
    """For each parameter that the hook names: its position in a call, its keyword and its default."""
    if not callable(original) or inspect.isasyncgenfunction(original) or inspect.isgeneratorfunction(original):
        raise TypeError("it is no plain or async function")
    if not hook.parameters:
        return None if hook.parameters is None else []
    parameters = inspect.signature(original).parameters
    if missing := [name for name in hook.parameters if name not in parameters]:
        raise TypeError(f"it has no parameter `{missing[0]}`")
    order = [name for name, p in parameters.items() if p.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
    return [(order.index(n) if n in order else sys.maxsize, n, parameters[n].default) for n in hook.parameters]


class _Runner:
    def __init__(self, hooks: Hooks, hook: Hook, original: Any) -> None:
        self._hooks, self._hook, self._places, self._is_on = hooks, hook, _places(hook, original), True

    def _fail(self, error: Exception) -> None:
        guard.pass_on_if_the_jobs(error)
        if self._is_on:
            self._is_on = False
            _core.distrust_foreign()  # this rank may now miss operations that its peers record
            self._hooks.lose(self._hook, f"it raised {type(error).__name__}: {str(error)[:80]}")

    def before(self, /, *args: object, **kwargs: object) -> Running:
        hook = self._hook
        if not self._is_on or (hook.counts_work and not self._hooks.counts_work):
            return None
        try:
            if self._places is None:
                running = hook.function(*args, **kwargs)
            else:
                values = [args[at] if at < len(args) else kwargs.get(name, usual) for at, name, usual in self._places]
                if any(value is _Parameter.empty for value in values):
                    return None  # the call is about to be refused
                running = hook.function(*values)
            if type(running) is GeneratorType and next(running, self) is not self:
                return running
        except Exception as error:
            self._fail(error)
        return None

    def after(self, running: Running, error: BaseException | None, result: object) -> None:
        """The engine's exception is never thrown into the hook, which would add to its traceback."""
        if running is None:
            return
        try:
            if error is None:
                running.send(result)
            running.close()
        except StopIteration:
            pass
        except Exception as own:
            self._fail(own)

    def wrap(self, original: Any) -> Callable[..., Any]:
        if inspect.iscoroutinefunction(original):
            return self._wrap_coroutine(original)
        hooked: Callable[..., Any] = _core.hook(original, self.before, self.after, True)
        if not self._hook.traced or "torch" not in sys.modules:
            return hooked
        is_compiling = sys.modules["torch"].compiler.is_compiling

        def traceable(*args: object, **kwargs: object) -> Any:
            return original(*args, **kwargs) if is_compiling() else hooked(*args, **kwargs)

        return traceable

    def _wrap_coroutine(self, original: Any) -> Callable[..., Any]:
        async def awaiting(*args: object, **kwargs: object) -> Any:
            running = self.before(*args, **kwargs)
            try:
                result = await original(*args, **kwargs)
            except BaseException as error:
                self.after(running, error, None)
                raise
            self.after(running, None, result)
            return result

        return awaiting


foreign.hook_runners.add(_Runner.before.__code__)
