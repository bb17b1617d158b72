"""A process's part in an engine, and the requests that it owes answers to."""

import operator
import time
from collections import OrderedDict
from collections.abc import Hashable

from hangdoctor.agent import api

_MAX_OPEN = 1 << 18  # a leak in the engine must not become one of ours


def identify(
    title: str = "", *, rank: int | None = None, world_size: int | None = None, front_end: bool = False
) -> None:
    """Says what this process is.

    Args:
        title: What reports call a process that is no rank, such as `engine core`.
        rank: Its global rank, where torch.distributed does not give one.
        world_size: How many ranks there are.
        front_end: It only hands requests on, so it is held up, not stuck, while the rest of the job gets on.
    """
    if api.marks:
        api.marks.identify(title, rank, world_size, front_end)


def stopping() -> None:
    """The engine is shutting down, so processes that end from now on are meant to."""
    if api.marks:
        api.marks.stopping()


class _Request:
    __slots__ = ("arrived_ns", "first_output_ns", "streams")

    def __init__(self, streams: bool) -> None:
        self.arrived_ns, self.first_output_ns, self.streams = time.time_ns(), 0, streams


class Requests:
    """Turns the events of each request into counts and times. Keys stay in the process. Keep one in a process."""

    def __init__(self) -> None:
        self._open: OrderedDict[Hashable, _Request] = OrderedDict()
        self._marks = api.marks

    def _is_on(self, key: object, count: object = 1) -> bool:
        if self._marks is not api.marks:  # a forked child owes none of its parent's answers
            self._open, self._marks = OrderedDict(), api.marks
        if self._marks is None:
            return False
        try:
            hash(key), operator.index(count)  # type: ignore[arg-type]
        except TypeError:
            self._marks.complain("Requests takes a hashable key and a whole count; this call is ignored")
            return False
        return True

    def _report(self, arrived: int, finished: int, latency_ns: int, outputs: int, first_output_ns: int) -> None:
        try:
            oldest_ns = next(iter(self._open.values())).arrived_ns
        except (StopIteration, RuntimeError):  # none is open, or another thread has just changed them
            oldest_ns = 0
        if self._marks:
            self._marks.requests(arrived, finished, latency_ns, outputs, first_output_ns, oldest_ns)

    def arrived(self, key: Hashable, *, streams: bool = True) -> None:
        """With `streams`, its output is meant to go out as it is made."""
        if self._is_on(key) and key not in self._open and len(self._open) < _MAX_OPEN:
            self._open[key] = _Request(streams)
            self._report(1, 0, 0, 0, 0)

    def produced(self, key: Hashable, count: int = 1) -> None:
        """That many tokens were handed on, in one piece."""
        if self._is_on(key, count) and count > 0 and (request := self._open.get(key)):
            request.first_output_ns = request.first_output_ns or time.time_ns()
            self._report(0, 0, 0, int(count) if request.streams else 0, 0)

    def finished(self, key: Hashable) -> None:
        """It was answered, refused or aborted. An unknown key is ignored."""
        if self._is_on(key) and (request := self._open.pop(key, None)):
            first_ns = request.first_output_ns - request.arrived_ns if request.streams else 0
            self._report(0, 1, max(0, time.time_ns() - request.arrived_ns), 0, max(0, first_ns))
