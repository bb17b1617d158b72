"""Records the operations that each CUDA graph captures, so that a replay can be expanded into them.

A sequence is a set of operations that share a counter: a group's collectives, or its sends or receives with one peer.
"""

import itertools
from collections import Counter
from types import ModuleType
from typing import Any

from hangdoctor.agent import _core, guard
from hangdoctor.agent.process import session
from hangdoctor.agent.process.session import encode
from hangdoctor.agent.torch import groups
from hangdoctor.journal.layout import CAPTURED_CALL, LOST_OPERATIONS, OP, OP_IRREGULAR, OP_P2P

_MAX_SEQUENCES = 64
_numbers = itertools.count(1)


class _Capture:
    def __init__(self) -> None:
        self._groups = groups.on_device()
        self._began = {slot: groups.counter(reference) for slot, reference in self._groups.items()}
        self._expected = dict(self._began)
        self._contents: list[int] = []
        self._sequences: Counter[tuple[int, int, int, int, int]] = Counter()
        self._templates: dict[bytes, int] = {}
        self._calls = bytearray()

    def _log(self, slot: int, serial: int, name: int, site: int, is_batched: bool, *arguments: Any) -> None:
        """Each replay adds this collective to the call log."""
        peer, tag, reduce_op, details = arguments
        earlier = self._sequences.setdefault(sequence := (slot, serial, 0, 0, 0), 0)
        record = OP.pack(*[0] * 9, name, serial, site, 0, 0, peer, tag, reduce_op, len(details), is_batched, details)
        template = self._templates.setdefault(record, len(self._templates))
        index = list(self._sequences).index(sequence)
        self._calls += CAPTURED_CALL.pack(index, template, len(self._contents), earlier, slot)

    def _keep(self, slot: int, serial: int, name: int, site: int, flags: int, *arguments: Any) -> None:
        peer, tag, reduce_op, details = arguments
        sequence = (slot, serial, name, peer, tag) if flags & OP_P2P else (slot, serial, 0, 0, 0)
        if name and not flags & OP_P2P:
            self._log(slot, serial, name, site, False, *arguments)
        self._sequences[sequence] += 1
        self._contents.append(_core.intern(encode([serial, name, site, flags, peer, tag, reduce_op, details.hex()])))

    def _catch_up(self, slot: int) -> int:
        """What C++ issued shows only in the backend's counter."""
        counter = groups.counter(self._groups[slot])
        for _ in range(counter - self._expected[slot]):
            self._keep(slot, _core.group_serial(slot), 0, 0, 0, -1, 0, -1, b"")
        self._expected[slot] = counter
        return counter

    def add(self, batch: int, slot: int, serial: int, name: int, site: int, flags: int, *arguments: Any) -> None:
        if slot in self._groups:
            self._catch_up(slot)
            if flags & OP_IRREGULAR and not flags & OP_P2P:
                if batch and name:
                    self._log(slot, serial, name, site, True, *arguments)
                return  # only the counter knows how many positions it takes
            self._expected[slot] += 1
        self._keep(slot, serial, name, site, flags, *arguments)

    def finish(self) -> list[object]:
        """Returns what begin_replay() reads."""
        for slot, began in self._began.items():
            if (steps := self._catch_up(slot) - began) > 0:
                _core.count_captured(slot, steps)
        if len(self._sequences) > _MAX_SEQUENCES:
            guard.warn("a CUDA graph uses too many groups and peers; its operations are not recorded", LOST_OPERATIONS)
            return [next(_numbers), 0, (), 0, b"", b""]
        sequences = tuple(
            (*sequence, count, self._groups.get(sequence[0])) for sequence, count in self._sequences.items()
        )
        contents = _core.intern(encode(self._contents))
        return [next(_numbers), contents, sequences, 0, bytes(self._calls), b"".join(self._templates)]


_open: dict[int, _Capture] = {}


def reset_after_fork() -> None:
    _open.clear()


def _same_graph(self: object, *arguments: object, **options: object) -> object:
    return self


def _has_begun(graph: object, error: BaseException | None) -> None:
    if error is None and session.current and session.current.grown:
        _open[id(graph)] = capture = _Capture()
        _core.set_capture(capture.add)


def _has_ended(graph: Any, error: BaseException | None) -> None:
    if capture := _open.pop(id(graph), None):
        _core.set_capture(next((other.add for other in reversed(_open.values())), None))
        graph._hangdoctor = capture.finish()


def install(cuda: ModuleType) -> None:
    hooks: dict[str, tuple[Any, Any]] = {
        "capture_begin": (_same_graph, _has_begun),
        "capture_end": (_same_graph, _has_ended),
        "replay": (_core.begin_replay, _core.end_replay),
    }
    for name, (before, after) in hooks.items():
        setattr(cuda.CUDAGraph, name, _core.hook(getattr(cuda.CUDAGraph, name), before, after))
