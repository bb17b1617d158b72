"""Instruments for use inside a rank. They reach the agent from outside, and change none of its code."""

import os
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

_TAPPED = {
    dist.ProcessGroup: ("allreduce", "allgather", "broadcast", "barrier", "send", "recv"),
    dist.Work: ("wait",),
}
_OUTER, _MIDDLE, _INNER, _SPARE = range(4)
Methods = dict[tuple[type, str], Any]


def methods() -> Methods:
    """As they are now, with or without the agent's taps."""
    return {(owner, name): vars(owner)[name] for owner, names in _TAPPED.items() for name in names}


def install(chosen: Methods) -> None:
    for (owner, name), method in chosen.items():
        setattr(owner, name, method)


def agent_clocks() -> dict[str, int]:
    """The CPU clock of each of the agent's threads, as pthread_getcpuclockid() names it."""
    names = {int(tid): Path(f"/proc/self/task/{tid}/comm").read_text().strip() for tid in os.listdir("/proc/self/task")}
    return {name: ~tid << 3 | 6 for tid, name in names.items() if name.startswith("hangdoctor")}


class Stopwatch:
    """Times each tap by itself, where the job calls it.

    A call passes outer timer, tap, middle timer, inner timer, torch. Outer less middle is the tap and
    one timer, and middle less inner is one timer. A spare timer at each end takes the timers' own cache
    misses. Make it before the agent starts, and call surround() after.
    """

    def __init__(self) -> None:
        self.spent_ns: list[int] = []
        self._elapsed_ns = [0] * 4
        for layer in (_SPARE, _INNER, _MIDDLE):
            self._add_timers(layer)

    def surround(self) -> None:
        for layer in (_OUTER, _SPARE):
            self._add_timers(layer)

    def _add_timers(self, layer: int) -> None:
        install({key: self._timed(getattr(*key), layer) for key in methods()})

    def _timed(self, method: Callable[..., Any], layer: int) -> Callable[..., Any]:
        elapsed_ns, clock = self._elapsed_ns, time.thread_time_ns

        def timed(*arguments: object, **keywords: object) -> object:
            began_ns = clock()
            result = method(*arguments, **keywords)
            elapsed_ns[layer] = clock() - began_ns
            if layer == _OUTER:
                outer, middle, inner, _ = elapsed_ns
                self.spent_ns.append((outer - middle) - (middle - inner))
            return result

        return timed

    def take(self) -> list[int]:
        taken, self.spent_ns = self.spent_ns, []
        return taken


class Lottery:
    """Sends one call in four past its tap, and compares what the two kinds take where the job makes them.

    That shows what a tap adds, net of the caches that it warms for torch. Every rank draws the same lots.
    A tapped call right after an untapped one is not timed: it finds that torch's counter has skipped, and asks torch.
    """

    def __init__(self, untapped: Methods, tapped: Methods) -> None:
        self.is_on = True  # whether calls are tapped while no lots are drawn
        self.is_drawing, self._lots, self._calls = False, random.Random(0), Counter[str]()
        self._used_tap = self._uses_tap = True
        self._spent_ns: dict[tuple[str, bool], list[int]] = defaultdict(list)
        pairs = {key: [chosen[key].__get__(None, key[0]) for chosen in (untapped, tapped)] for key in tapped}
        install({key: self._timed(key[1], *pair) for key, pair in pairs.items()})

    def _timed(self, name: str, plain: Callable[..., Any], tapped: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: object, **keywords: object) -> object:
            if not self.is_drawing:
                return (tapped if self.is_on else plain)(*arguments, **keywords)
            if name != "wait":  # a wait goes the way of its operation
                self._used_tap, self._uses_tap = self._uses_tap, self._lots.random() < 0.75
            method, began_ns = tapped if self._uses_tap else plain, time.thread_time_ns()
            result = method(*arguments, **keywords)
            spent_ns = time.thread_time_ns() - began_ns
            self._calls[name] += 1
            if self._used_tap or not self._uses_tap:
                self._spent_ns[name, self._uses_tap].append(spent_ns)
            return result

        # In a job, torch's own function calls the tap. The agent records a call from any other code in another way.
        timed.__code__ = timed.__code__.replace(co_filename=dist.__file__)
        return timed

    def take_added_ns(self) -> float:
        """If every call since the last time had been tapped."""
        spent, self._spent_ns = self._spent_ns, defaultdict(list)
        calls, self._calls = self._calls, Counter()
        kinds = [(spent[name, True], spent[name, False], count) for name, count in calls.items()]
        return sum((_trimmed_mean(on) - _trimmed_mean(off)) * count for on, off, count in kinds if on and off)


def _trimmed_mean(values: list[int]) -> float:
    """Without the tenth at each end, where interrupts land."""
    edge = len(values) // 10
    return statistics.mean(sorted(values)[edge : len(values) - edge])
