"""A plugin as data: its hooks, its idle stacks and its metrics."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

ENTRY_POINT_GROUP = "hangdoctor.plugins"

Function = TypeVar("Function", bound=Callable[..., Any])
Around = Generator[None, Any, None]
"""What a hook returns if it yields around the call."""


def _release(version: str) -> tuple[int, ...]:
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


class Hook(NamedTuple):
    target: str
    function: Callable[..., Any]
    reads: Sequence[str]
    since: str
    until: str
    counts_work: bool
    traced: bool

    def applies_to(self, version: str) -> bool:
        """A build with no version is taken to be the newest."""
        release = _release(version) or (1 << 30,)
        return _release(self.since) <= release and not (self.until and release >= _release(self.until))

    @property
    def parameters(self) -> tuple[str, ...] | None:
        """The target's parameters that the function asks for by name. None if it takes them all as they come."""
        code, takes_varargs = self.function.__code__, 0x04
        return None if code.co_flags & takes_varargs else code.co_varnames[: code.co_argcount]


class Metrics(NamedTuple):
    """An engine's Prometheus samples. Each field lists selectors, `name` or `name{label="value"}`, to be added up."""

    engine: str
    pending: Sequence[str]
    done: Sequence[str]
    """Counters of useful work, which must stand still when the engine is idle or stuck."""
    steps: Sequence[str] = ()
    finished: Sequence[str] = ()
    latency: Sequence[str] = ()
    """The summed latency of the finished requests."""
    first_output: Sequence[str] = ()
    """The summed time to their first token."""
    outputs: Sequence[str] = ()
    deliveries: Sequence[str] = ()
    """How many pieces those tokens came in."""
    time_unit_s: float = 1.0
    lag_s: float = 0.0
    """How long a healthy engine's figures may stand still."""


class Plugin:
    """`idle` lists stacks that wait for work, each as a chain of direct calls: `loop.py:serve > queue.py:get`."""

    def __init__(self, name: str, *, idle: Sequence[str] = (), metrics: Sequence[Metrics] = ()) -> None:
        self.name, self.idle, self.metrics = name, idle, metrics
        self.hooks: list[Hook] = []

    def hook(
        self,
        target: str,
        *,
        reads: Sequence[str] = (),
        since: str = "",
        until: str = "",
        counts_work: bool = False,
        traced: bool = False,
    ) -> Callable[[Function], Function]:
        """Runs the function before each call of `module:Class.method`. If it yields, the call happens there.

        Args:
            target: A method or function, plain or `async`. For a module alone, the function gets it once, on import.
            reads: Attributes that the hook relies on, as `module:Class.attribute`, for the check against a release.
            since: The engine's first release that has the target.
            until: The first that no longer has it.
            counts_work: It reports pending or finished work. If one such hook is lost, all are switched off.
            traced: torch.compile may trace the target. The hook then runs in eager calls only.
        """

        def register(function: Function) -> Function:
            self.hooks.append(Hook(target, function, reads, since, until, counts_work, traced))
            return function

        return register
