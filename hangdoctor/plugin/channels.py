"""Communication that torch.distributed does not see."""

import contextlib
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

from hangdoctor.agent import api
from hangdoctor.journal import layout

if TYPE_CHECKING:
    from hangdoctor.agent.foreign import Recorder


class Call:
    """An operation, for as long as its `with` block lasts. An exception in the block marks it as failed."""

    __slots__ = ("_arguments", "_channel", "_entered", "_recorder", "work")

    def __init__(self, channel: "_Channel", *arguments: Any) -> None:
        self._channel, self._arguments = channel, arguments
        self.work: object = None
        """Set it to the handle of an operation that goes on after the block."""

    def __enter__(self) -> "Call":
        self._recorder: Recorder | None = api.marks.foreign if api.marks else None
        self._entered = self._recorder and self._recorder.enter(self._channel, *self._arguments)
        self._arguments = ()  # keeps no tensor alive
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._recorder and self._entered:
            self._recorder.leave(self._entered, kind is not None, self.work)


class _Channel:
    def __init__(self, name: str, label: str, backend: str, members: Sequence[int], index: int, flags: int) -> None:
        self.description = str(name), str(label or name), str(backend), tuple(members), index, flags
        # A member that has no record of a group counts as one that never used it.
        if api.marks:
            api.marks.foreign.slot_of(self)


class Group(_Channel):
    """Ranks that issue operations in the same order.

    Args:
        name: Equal on all members, and not shared with another group that has the same members.
        members: Global ranks.
        index: This process's place among them.
        backend: What carries the operations, such as `pynccl`.
        label: What reports call it; the name by default.
        on_device: A call only enqueues the operation.
    """

    def __init__(
        self, name: str, members: Sequence[int], index: int, backend: str, *, label: str = "", on_device: bool = False
    ) -> None:
        super().__init__(name, label, backend, members, index, layout.GROUP_ON_DEVICE if on_device else 0)

    def call(
        self,
        name: str,
        tensor: object = None,
        *,
        peer: int | None = None,
        tag: int = 0,
        parks: bool = False,
        marked: bool = True,
    ) -> Call:
        """Args:
        name: As in torch.distributed: `all_reduce`, `barrier`, `send`, `recv`.
        tensor: One whose size must be equal on all members. Only its shape and dtype are read.
        peer: The root or the other end, as an index into the members.
        tag: That of a send or receive.
        parks: This rank waits here for its next command, so a long wait is normal.
        marked: On a device, the block launches it on the current stream, so markers can go around it.
        """
        flags = (layout.OP_P2P if name in ("send", "recv") else 0) | (layout.OP_PARKS if parks else 0)
        flags |= 0 if marked else layout.OP_UNMARKED
        return Call(self, name, flags, -1 if peer is None else peer, tag, tensor)


class Queue(_Channel):
    """One process's end of a queue in which every reader takes every message. `name` is equal at all ends."""

    def __init__(self, name: str, *, label: str = "") -> None:
        super().__init__(name, label, "queue", (), 0, layout.GROUP_QUEUE)

    def put(self) -> Call:
        return Call(self, "enqueue", layout.OP_MESSAGE, -1, 0, None)

    def get(self, *, parks: bool = False) -> Call:
        """With `parks`, the reader waits here for its next command rather than for an answer."""
        return Call(self, "dequeue", layout.OP_MESSAGE | (layout.OP_PARKS if parks else 0), -1, 0, None)


@contextlib.contextmanager
def waiting_for(*works: object) -> Iterator[None]:
    """Marks a wait for operations that went on after their call. Each handle is a call's `work`."""
    recorder, failed = api.marks.foreign if api.marks else None, True
    for work in works:
        if recorder:
            recorder.wait(work, None)
    try:
        yield
        failed = False
    finally:
        for work in works:
            if recorder:
                recorder.wait(work, failed)


def name_group(process_group: Any, label: str) -> None:
    """Gives one of torch's process groups the name that the engine has for it, such as `tp`."""
    if api.marks:
        api.marks.foreign.label_torch_group(process_group, label)
