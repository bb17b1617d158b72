"""Records the job's annotations: progress, phases, idle periods and notes."""

import os
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, cast

from hangdoctor.agent import _core, guard
from hangdoctor.agent.annotations import foreign_ops
from hangdoctor.agent.annotations.loop_lag import LoopLag
from hangdoctor.agent.annotations.transfers import TransferRecorder
from hangdoctor.agent.process import launcher, registration, session
from hangdoctor.agent.process.session import encode
from hangdoctor.agent.torch import plain_values
from hangdoctor.journal.layout import LOST_COUNTS, LOST_NOTES, LOST_PHASES, RING_NOTES
from hangdoctor.journal.options import seconds

Span = AbstractContextManager[None]

_REMEMBERED_PHASES = 256
_MAX_TEXT = 64
_MAX_COUNT = 1 << 62
_LONGEST_SHUTDOWN_NS = 120_000_000_000
_TAKES_NUMBERS = "progress() takes plain numbers, as in progress(8, pending=3)"
_IDLE = b'"name":"idle","idle":true'

_is_traced: Callable[[], bool] = bool
_compiler: Any = None


def use_compiler(compiler: ModuleType) -> Callable[[], bool]:
    """Keeps the agent out of compiled graphs: progress() and note() are dropped, and phase() breaks the graph.

    Returns the function that tells whether its caller is being compiled.
    """
    global _compiler, _is_traced
    _compiler, _is_traced = compiler, getattr(compiler, "is_dynamo_compiling", bool)
    return _is_traced


def _fact(value: object) -> object:
    if value is None or issubclass(type(value), str):
        return None if value is None else str.__str__(value)[:_MAX_TEXT]
    number = plain_values.number(value)
    if number is None:
        return f"<{type(value).__name__}>"
    return number if abs(number) < _MAX_COUNT else "nan" if number != number else "huge"


def _count(value: object) -> int | None:
    """None for a tensor on a device too, because reading one would synchronise that device."""
    number = plain_values.number(value)
    return int(number) if number is not None and abs(number) < _MAX_COUNT else None


def _checked_timeout(timeout: object) -> float | None:
    if timeout is None:
        return None
    number = plain_values.seconds(timeout)
    try:
        return seconds("a phase's timeout", _fact(timeout if number is None else number))
    except ValueError as error:
        allows_no_wait = number is not None and number <= 0
        guard.warn(str(error), guard.NOTHING if allows_no_wait else LOST_PHASES)
        return None


class Annotator:
    def __init__(self) -> None:
        self._phases: dict[tuple[object, object, float], bytes] = {}
        self.untimed_phases: dict[str, bytes] = {}
        self.foreign, self._loop_lag = foreign_ops.Recorder(), LoopLag()
        self._has_reported, self._is_counting = False, True
        self._stopping_ns, self._transfers = 0, TransferRecorder()

    def _reports(self) -> bool:
        """From its first report on, a process is watched even if it has no rank."""
        if not self._has_reported and registration.register() and session.current:
            self._has_reported = True
            session.current.describe(reports=True)
            if not self._is_counting:  # the core starts afresh when a forked child opens its journal
                _core.forget_pending()
        return self._has_reported

    count = staticmethod(_count)

    @staticmethod
    def lose_counts(problem: str) -> None:
        guard.warn(problem, LOST_COUNTS)

    @staticmethod
    def listed(ranks: Iterable[object]) -> tuple[object, ...]:
        """Iterating over a tensor would call its __torch_function__."""
        plain = plain_values.integers(ranks)
        return tuple(ranks if plain is None else plain)

    def stop_counting(self) -> None:
        self._is_counting = False
        _core.forget_pending()

    def stopping(self) -> None:
        """One shutdown calls this several times. Only the first call is recorded."""
        if session.current and time.time_ns() - self._stopping_ns > _LONGEST_SHUTDOWN_NS:
            self._stopping_ns = time.time_ns()
            session.current.describe(stopping_ns=self._stopping_ns)

    def identify(self, title: str, rank: int | None, world_size: int | None, front_end: bool) -> None:
        with guard.guarded():
            rank, world_size = plain_values.integer(rank), plain_values.integer(world_size)
            if rank is not None:
                # If the launcher sets no variable, a common parent process is all that identifies the job.
                registration.join_by_rendezvous(f"children of {os.getppid()}" if (world_size or 0) > 1 else "")
            if not registration.register() or not (current := session.current):
                return
            if rank is not None and not current.facts.get("torch"):  # the rank that torch gave is more reliable
                world = current.facts.get("world") or launcher.launcher_world()
                current.describe(rank=rank, world_size=world_size, world=world, initialised=True)
            if (title or front_end) and self._reports():
                current.describe(title=str(title)[:_MAX_TEXT], front_end=bool(front_end))

    def requests(self, *counts: int) -> None:
        """Takes the arguments of _core.requests."""
        if self._is_counting and self._reports():
            _core.requests(*counts)
            self._loop_lag.update(has_requests=bool(counts[-1]))

    def kv_transfers(self, by_direction: Mapping[str, Mapping[Hashable, str]], address: str, aborted: bool) -> None:
        with guard.guarded(loses=LOST_COUNTS):
            if not all(isinstance(peers, Mapping) for peers in by_direction.values()):
                self.lose_counts("kv_transfers() takes mappings from keys to peers; this call is ignored")
            elif self._is_counting and self._reports():
                self._transfers.update(by_direction, address, aborted)

    def progress(self, done: object, pending: object) -> None:
        with guard.guarded():
            units, left = _count(done), -1 if pending is None else _count(pending)
            if left is None:
                self.lose_counts(f"{_TAKES_NUMBERS}; stalls of this job are not reported")
            elif units is None:  # ignoring it would make a working job look stalled
                guard.warn(f"{_TAKES_NUMBERS}; this call counts as one unit of work")
            if self._reports():
                _core.progress(1 if units is None else units, left)

    def phase(self, name: object, timeout: object, allowance: float = 0.0) -> Span:
        if _is_traced():
            return cast(Span, _compiler.disable(self.phase)(name, timeout, allowance))
        is_plain = type(name) is str and (timeout is None or type(timeout) in (int, float))
        if is_plain and (facts := self._phases.get((name, timeout, allowance))):
            return _core.span(facts)
        with guard.guarded(loses=LOST_PHASES):
            self._reports()
            text = plain_values.text(name)
            limits = {"allowance_s": _checked_timeout(allowance) or 0} if allowance else {}
            facts = encode({"name": text[:_MAX_TEXT], "timeout_s": _checked_timeout(timeout), **limits})[1:-1].encode()
            if is_plain and len(text) <= _MAX_TEXT and len(self._phases) < _REMEMBERED_PHASES:
                self._phases[name, timeout, allowance] = facts
                if timeout is None and not allowance:
                    self.untimed_phases[text] = facts
            return _core.span(facts)
        return nullcontext()

    def idle(self) -> Span:
        if _is_traced():
            return cast(Span, _compiler.disable(self.idle)())
        if not self._has_reported:
            registration.register()
        return _core.span(_IDLE)

    def note(self, facts: dict[str, object]) -> None:
        with guard.guarded(loses=LOST_NOTES):
            kept = {name: _fact(value) for name, value in facts.items()}
            if not registration.register():
                return
            if not _core.post(RING_NOTES, encode({"at_ns": time.time_ns(), "site": _core.site(), "facts": kept})):
                guard.warn("note() can record about 430 bytes in one call; a larger note was dropped", LOST_NOTES)
