"""Reads the entries of a Flight Recorder dump."""

import msgspec

from hangdoctor.model import torch_names
from hangdoctor.model.operations import Group, Operation, Tensor


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]
    profiling_name: str
    time_created_ns: int
    collective_seq_id: int = 0
    p2p_seq_id: int = 0
    thread_id: str | int = 0
    retired: bool = False
    input_sizes: list[tuple[int, ...]] = []
    input_dtypes: list[str] = []
    output_sizes: list[tuple[int, ...]] = []
    output_dtypes: list[str] = []


class _Dump(msgspec.Struct):
    entries: list[_Entry] = []


def _tensors(dtypes: list[str], sizes: list[tuple[int, ...]]) -> tuple[Tensor, ...] | None:
    if len(dtypes) != len(sizes):
        return None
    return tuple(map(Tensor, map(torch_names.dtype_by_name, dtypes), sizes))


def _group_of(entry: _Entry, groups: list[Group]) -> Group | None:
    """Names come back after destroy_process_group, and a group with two backends is listed twice."""
    candidates = [
        group
        for group in groups
        if group.name == entry.process_group[0]
        and group.created_ns <= entry.time_created_ns <= (group.closed_ns or entry.time_created_ns)
    ]
    on_host = entry.profiling_name.startswith("gloo:")
    return min(candidates, key=lambda group: group.on_device == on_host, default=None)


def read_operations(content: bytes, groups: list[Group]) -> list[Operation]:
    """Raises msgspec.DecodeError for anything but the JSON of a dump."""
    operations = []
    for entry in msgspec.json.decode(content, type=_Dump).entries:
        if (group := _group_of(entry, groups)) is None:
            continue
        name, peer = torch_names.parse_profiling_name(entry.profiling_name)
        members = group.members or ()
        operations.append(
            Operation(
                name,
                group.id,
                entry.collective_seq_id or None,
                "finished" if entry.retired else "issued",
                entry.time_created_ns,
                from_python=False,
                awaited=True,
                inputs=_tensors(entry.input_dtypes, entry.input_sizes),
                outputs=_tensors(entry.output_dtypes, entry.output_sizes),
                peer=members[peer] if peer is not None and peer < len(members) else None,
                batch=entry.p2p_seq_id,
                thread=int(entry.thread_id) if str(entry.thread_id).isdecimal() else 0,
            )
        )
    return sorted(operations, key=lambda operation: operation.entered_ns)
