"""Records what the job says of itself: progress, phases, idleness and notes."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, cast

from hangdoctor.agent import _core, foreign, guard, identity, membership, session
from hangdoctor.agent.loop_lag import LoopLag
from hangdoctor.agent.session import encode
from hangdoctor.journal.layout import BOARD_NOTES
from hangdoctor.journal.options import seconds

Span = AbstractContextManager[None]

_REMEMBERED_PHASES = 256
_MAX_TEXT = 64
_MAX_COUNT = 1 << 62
_LONGEST_SHUTDOWN_NS = 120_000_000_000
_IDLE = b'"name":"idle","idle":true'

_is_traced: Callable[[], bool] = bool
_compiler: Any = None


def follow_compiler(compiler: ModuleType) -> None:
    """Graphs must be what they are without the agent: a count or a note vanishes from one, and a span breaks it."""
    global _compiler, _is_traced
    _compiler, _is_traced = compiler, getattr(compiler, "is_dynamo_compiling", bool)


def _number(value: Any) -> int | float | None:
    """A tensor is no number here: reading one would synchronise its device."""
    if isinstance(value, int | float):
        return value
    return value.item() if type(value).__module__ == "numpy" and not value.shape else None


def _fact(value: object) -> object:
    if value is None or isinstance(value, str):
        return value and value[:_MAX_TEXT]
    number = _number(value)
    if not isinstance(number, int | float):
        return f"<{type(value).__name__}>"
    return number if abs(number) < _MAX_COUNT else "nan" if number != number else "huge"


def _budget(timeout: object) -> float | None:
    try:
        return None if timeout is None else seconds("a phase's timeout", _fact(timeout))
    except ValueError as error:
        guard.warn(str(error))
        return None


class Marks:
    def __init__(self) -> None:
        self._phases: dict[tuple[object, object], bytes] = {}
        self.foreign, self._loop_lag = foreign.Recorder(), LoopLag()
        self._has_reported, self._is_counting = False, True
        self._stopping_ns = 0

    def _reports(self) -> bool:
        """From its first report on, a process is watched even if it has no rank."""
        if not self._has_reported and membership.take_part() and session.current:
            self._has_reported = True
            session.current.describe(reports=True)
        return self._has_reported

    complain = staticmethod(guard.warn)

    def stop_counting(self) -> None:
        self._is_counting = False
        _core.forget_pending()

    def stopping(self) -> None:
        """One shutdown says this several times, and its start is what counts."""
        if session.current and time.time_ns() - self._stopping_ns > _LONGEST_SHUTDOWN_NS:
            self._stopping_ns = time.time_ns()
            session.current.describe(stopping_ns=self._stopping_ns)

    def identify(self, title: str, rank: int | None, world_size: int | None, front_end: bool) -> None:
        with guard.guarded():
            if rank is not None:
                # Ranks that a launcher started side by side, with no variable to say so, share their parent.
                membership.meet_at(f"children of {os.getppid()}" if (world_size or 0) > 1 else "")
            if not membership.take_part() or not (current := session.current):
                return
            if rank is not None and not current.facts.get("torch"):  # torch's own word is surer
                world = current.facts.get("world") or identity.launcher_world()
                current.describe(
                    rank=int(rank), world_size=world_size and int(world_size), world=world, initialised=True
                )
            if (title or front_end) and self._reports():
                current.describe(title=str(title)[:_MAX_TEXT], front_end=bool(front_end))

    def requests(self, *counts: int) -> None:
        """As _core.requests takes them."""
        if self._is_counting and self._reports():
            _core.requests(*counts)
            self._loop_lag.follow(has_requests=bool(counts[-1]))

    def progress(self, done: object, pending: object) -> None:
        if _is_traced() or (self._has_reported and _core.progress(done, pending if self._is_counting else None)):
            return
        counts = _number(done), -1 if pending is None else _number(pending)
        if not all(isinstance(count, int | float) and abs(count) < _MAX_COUNT for count in counts):
            guard.warn("progress() takes plain numbers, as in progress(8, pending=3); this call is ignored")
        elif self._reports():
            _core.progress(int(counts[0] or 0), int(counts[1] or 0) if self._is_counting else -1)

    def phase(self, name: object, timeout: object) -> Span:
        if _is_traced():
            return cast(Span, _compiler.disable(self.phase)(name, timeout))
        is_plain = type(name) is str and (timeout is None or type(timeout) in (int, float))
        if is_plain and (facts := self._phases.get((name, timeout))):
            return _core.span(facts)
        with guard.guarded():
            self._reports()
            facts = encode({"name": str(name)[:_MAX_TEXT], "timeout_s": _budget(timeout)})[1:-1].encode()
            if is_plain and len(str(name)) <= _MAX_TEXT and len(self._phases) < _REMEMBERED_PHASES:
                self._phases[name, timeout] = facts
            return _core.span(facts)
        return nullcontext()

    def idle(self) -> Span:
        if _is_traced():
            return cast(Span, _compiler.disable(self.idle)())
        if not self._has_reported:
            membership.take_part()
        return _core.span(_IDLE)

    def note(self, facts: dict[str, object]) -> None:
        if _is_traced() or _core.note(facts):
            return
        with guard.guarded():
            kept = {name: _fact(value) for name, value in facts.items()}
            if not membership.take_part():
                return
            if not _core.post(BOARD_NOTES, encode({"at_ns": time.time_ns(), "site": _core.site(), "facts": kept})):
                guard.warn("note() keeps about 430 bytes a call; a larger one was dropped")
