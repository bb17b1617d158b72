"""Turns an NCCL trace into groups and operations. Their ranks are each communicator's own."""

import functools
from typing import NamedTuple

from hangdoctor.journal import layout
from hangdoctor.journal.nccl.file import Call, Communicator, LinkCount, TraceFile
from hangdoctor.model.operations import UNNAMED, Group, Link, Operation, Tensor
from hangdoctor.model.worlds import WorldRank

FIRST_GROUP_ID = 1 << 32  # above the agent's
_NAMES = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "Broadcast": "broadcast",
    "Reduce": "reduce",
    "AlltoAll": "all_to_all",
    "Gather": "gather",
    "Scatter": "scatter",
    "Send": "send",
    "Recv": "recv",
}
_WITH_PEER = ("broadcast", "reduce", "gather", "scatter", "send", "recv")
_DTYPES = {"unknown": "uint8", "float8e4m3": "float8_e4m3fn", "float8e5m2": "float8_e5m2"}  # NCCL has no name for uint8


class History(NamedTuple):
    """Of one communicator."""

    group: Group
    operations: list[Operation]
    links: list[Link]
    captured: list[Operation]
    is_seen_late: bool


def membership(communicator: Communicator) -> WorldRank:
    """It ties processes into one job. A group has another, because not every member's trace keeps that group."""
    return WorldRank(f"NCCL#{communicator.hash:x}", communicator.rank, communicator.size)


@functools.lru_cache(maxsize=64)
def _all_ranks(size: int) -> tuple[int, ...]:
    return tuple(range(size))


def to_group(communicator: Communicator) -> Group:
    name, is_counted = f"{communicator.hash:x}", not communicator.flags & layout.COMMUNICATOR_UNCOUNTED
    # If one member stays out, the others cannot find the members either, and so nothing is compared.
    world = f"NCCL#{name} calls" if is_counted else f"NCCL#{name} uncounted {communicator.rank}"
    return Group(
        FIRST_GROUP_ID + communicator.serial,
        name,
        _all_ranks(communicator.size),
        f"NCCL {name[:8]}",
        "nccl",
        on_device=True,
        foreign=True,
        issued=communicator.issued,
        exact=is_counted,
        created_ns=communicator.created_ns,
        closed_ns=communicator.closed_ns,
        membership=WorldRank(world, communicator.rank, communicator.size),
    )


def _text(padded: bytes) -> str:
    return padded.partition(b"\0")[0].decode("ascii", "replace")


def to_operation(call: Call, group: Group) -> Operation:
    name, dtype = _NAMES.get(_text(call.function), UNNAMED), _text(call.datatype).removeprefix("nccl").lower()
    lacks_peer = bool(call.flags & layout.CALL_P2P) and call.peer < 0
    tensors = (Tensor(_DTYPES.get(dtype, dtype), (call.elements,)),)
    is_captured = bool(call.flags & layout.CALL_CAPTURED)
    return Operation(
        name,
        group.id,
        None if is_captured else call.seq or None,
        "unknown",
        call.entered_ns,
        source="nccl",
        inputs=() if name == "recv" else tensors,
        outputs=tensors if name == "recv" else None,
        peer=call.peer if name in _WITH_PEER and not lacks_peer else None,
        thread=0 if call.flags & layout.CALL_REPLAYED else call.thread,
        capture=call.capture,
    )


def _cannot_end_alone(operation: Operation, own_rank: int) -> bool:
    """One that only sends may end as soon as its data is in a buffer."""
    if operation.name in ("broadcast", "scatter"):
        return operation.peer != own_rank
    if operation.name in ("reduce", "gather"):
        return operation.peer == own_rank
    return operation.name != "send"


def _set_state(operation: Operation, call: Call, communicator: Communicator, last_started: int) -> None:
    """`last_started` is the position of the last collective that the device has started."""
    # Until 2.31, NCCL announces channels for a send to oneself, and then reports no kernel.
    if operation.counted_apart and operation.peer == communicator.rank:
        operation.seq = None
    elif call.has_finished:
        operation.state, operation.finished_ns = "finished", call.finished_ns
    elif call.channels_started:
        operation.state, operation.awaited, operation.started_ns = "issued", True, call.started_ns
    elif call.flags & layout.CALL_HAS_KERNEL:
        if operation.counted_apart or call.seq > last_started:
            operation.state, operation.awaited, operation.queued = "issued", True, True
    elif operation.seq:
        may_be_captured = call.flags & layout.CALL_SEEN_LATE or communicator.flags & layout.COMMUNICATOR_UNCOUNTED
        operation.awaited = not may_be_captured and _cannot_end_alone(operation, communicator.rank)


def _history(communicator: Communicator, calls: list[Call], counts: list[LinkCount]) -> History:
    group, operations, captured = to_group(communicator), [], []
    last_started = max((c.seq for c in calls if c.channels_started and not c.flags & layout.CALL_P2P), default=0)
    for call in calls:
        operation = to_operation(call, group)
        if call.flags & layout.CALL_CAPTURED:
            captured.append(operation)
        else:
            _set_state(operation, call, communicator, last_started)
            operations.append(operation)
    own = (count for count in counts if count.communicator == communicator.serial)
    links = [Link(group.id, count.name, count.peer, 0, count.total) for count in own]
    return History(group, operations, links, captured, any(call.flags & layout.CALL_SEEN_LATE for call in calls))


def read_histories(file: TraceFile, newest: int | None) -> list[History]:
    # The calls first: a position that is on record is then also counted.
    calls: dict[int, list[Call]] = {}
    for call in file.calls(newest):
        calls.setdefault(call.communicator, []).append(call)
    counts = file.links()
    return [_history(known, calls.get(known.serial, []), counts) for known in file.communicators()]
