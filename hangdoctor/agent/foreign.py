"""Records the operations that plugins describe, on groups and queues that torch does not know."""

import sys
import threading
import weakref
import zlib
from types import CodeType
from typing import Any

from hangdoctor.agent import _core, groups, guard, membership, session
from hangdoctor.agent.session import encode
from hangdoctor.journal.layout import GROUP_FOREIGN, GROUP_SELF_COUNTED, OP_MESSAGE

Entered = tuple[tuple[int, int, int] | None, int]

_HOOK_DEPTH = 5
_MAX_LABELS = 48
_MAX_NAME = 48

hook_runners: set[CodeType] = set()
"""An operation that a hook opens was issued by whoever called one of these."""


class Recorder:
    def __init__(self) -> None:
        self._slots: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._inside: set[int] = set()
        self._labels: dict[str, str] = {}

    def slot_of(self, channel: Any) -> int:
        if (slot := self._slots.get(channel)) is None:
            slot = self._slots[channel] = -1
            with guard.guarded():
                slot = self._slots[channel] = self._add(*channel.description)
                weakref.finalize(channel, self._close, slot).atexit = False
        return slot

    def _close(self, slot: int) -> None:
        from hangdoctor.agent import api

        if slot >= 0 and api.marks and api.marks.foreign is self:  # else this is a forked child
            _core.close_group(slot)

    @staticmethod
    def _add(name: str, label: str, backend: str, members: tuple[int, ...], index: int, flags: int) -> int:
        if not membership.take_part():
            return -1
        if len(name) > _MAX_NAME or not name.isascii():
            name = f"{zlib.crc32(name.encode(errors='replace')):08x}"
        label = label.encode("ascii", "replace").decode()[:_MAX_NAME]
        description = encode([name, label, backend[:16], 0, int(members[index]) if members else None])
        interned = groups.intern_members(map(int, members)) if members else 0
        slot = _core.add_group(flags | GROUP_FOREIGN | GROUP_SELF_COUNTED, 0, f"foreign {name}", interned, description)
        if slot < 0:
            guard.warn("too many live groups and queues; the newest are not recorded")
        return slot

    def enter(self, channel: Any, name: str, flags: int, peer: int, tag: int, tensor: object) -> Entered | None:
        """What an operation does on its way, such as the sends of a broadcast, is part of it."""
        thread = 0 if flags & OP_MESSAGE else threading.get_ident()
        if thread in self._inside:
            return None
        caller = frame = sys._getframe(2)
        for _ in range(_HOOK_DEPTH):
            if frame.f_back is None:
                break
            if frame.f_code in hook_runners:
                caller = frame.f_back
                break
            frame = frame.f_back
        entered = _core.enter(self.slot_of(channel), name, flags, peer, tag, tensor, caller)
        if thread:
            self._inside.add(thread)
        return entered, thread

    def leave(self, entered: Entered, failed: bool, work: object) -> None:
        self._inside.discard(entered[1])
        if entered[0]:
            _core.leave(entered[0], failed, work)

    wait = staticmethod(_core.wait)

    def label_torch_group(self, group: Any, label: str) -> None:
        name = groups.torch_world().pg_names.get(group)
        if name and session.current and len(self._labels) < _MAX_LABELS:
            self._labels[str(name)[:_MAX_NAME]] = str(label)[:16]
            session.current.describe(group_labels=dict(self._labels))
