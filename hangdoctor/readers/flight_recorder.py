"""Reads a dump of torch's Flight Recorder, a pickle or JSON, of schema 2.1 or later."""

import io
import json
import pickle
import re
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, NamedTuple, NoReturn

import msgspec

from hangdoctor.model import torch_names
from hangdoctor.model.code import Frame, Frames
from hangdoctor.model.errors import InputError
from hangdoctor.model.operations import Group, Operation, Tensor

Tensors = tuple[Tensor, ...] | None
_Count = Annotated[int, msgspec.Meta(ge=-1, le=(1 << 63) - 1)]
_MAX_FRAMES = 48
MAX_RANKS = 1 << 20


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]
    profiling_name: str
    time_created_ns: _Count
    record_id: _Count = 0
    pg_id: _Count = 0
    collective_seq_id: _Count = 0
    p2p_seq_id: _Count = 0
    thread_id: str | int = 0
    state: str = ""
    retired: bool = False
    input_sizes: tuple[tuple[int, ...], ...] = ()
    input_dtypes: tuple[str, ...] = ()
    output_sizes: tuple[tuple[int, ...], ...] = ()
    output_dtypes: tuple[str, ...] = ()
    frames: Any = None


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Config(msgspec.Struct):
    desc: str = ""
    ranks: str | list[int] = ""


class Status(msgspec.Struct):
    """Sends and receives overwrite these with their own numbers."""

    last_enqueued_collective: _Count = -1
    last_completed_collective: _Count = -1


class _Dump(msgspec.Struct):
    version: str = "2.1"
    entries: list[_Entry] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[int, Status] = {}
    nccl_version: str = ""
    comm_lib_version: str = ""


class Call(NamedTuple):
    """What many entries share."""

    group: str
    label: str
    group_id: int
    backend: str
    name: str
    peer: int | None
    inputs: Tensors
    outputs: Tensors
    thread: int
    site: int


class Dump(NamedTuple):
    entries: list[tuple[Call, int, int, int, int, bool]]
    """Each with its record id, collective number, p2p number and time, and whether it is over. Oldest first."""
    sites: dict[int, Frames]
    groups: dict[str, tuple[str, Sequence[int]]]
    """The label and the members, by name."""
    status: dict[int, Status]
    nccl_version: str


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(f"refused: this pickle names {module[:60]}.{name[:60]}, and a dump holds only plain data")


def _load(content: bytes) -> object:
    try:
        return _PlainData(io.BytesIO(content)).load() if content.startswith(b"\x80") else json.loads(content)
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"it is cut short or damaged ({str(error)[:80] or type(error).__name__}); copy it again"
        ) from None


def _tensors(dtypes: tuple[str, ...], sizes: tuple[tuple[int, ...], ...]) -> Tensors:
    if len(dtypes) != len(sizes):
        return None
    return tuple(map(Tensor, map(torch_names.dtype_by_name, dtypes), sizes))


def _frames(listed: object) -> Frames:
    frames = (Frame(f.filename, f.line, f.name) for f in msgspec.convert(listed, list[_Frame]))
    return tuple(frame for frame in frames if frame.file.endswith((".py", ">")))[:_MAX_FRAMES]  # not those of C++


def _members(ranks: str | list[int]) -> Sequence[int]:
    members = [int(rank) for rank in re.findall(r"\d{1,9}", ranks)] if isinstance(ranks, str) else ranks
    if not all(0 <= rank < MAX_RANKS for rank in members):
        raise InputError(f"it lists a rank beyond {MAX_RANKS:,}, so it is damaged; copy it again")
    return range(len(members)) if members == [*range(len(members))] else tuple(members)


def _condense(given: _Dump) -> Dump:
    numbers: dict[Frames, int] = {(): 0}
    sites: dict[Hashable, int] = {}
    calls: dict[Hashable, Call] = {}
    entries = []
    for e in given.entries:
        # torch pickles each distinct frame once, so its identity will do as a key.
        frames = tuple(map(id, e.frames)) if isinstance(e.frames, list) else ()
        if (site := sites.get(frames)) is None:
            site = sites[frames] = numbers.setdefault(_frames(e.frames) if frames else (), len(numbers))
        shapes = e.input_dtypes, e.input_sizes, e.output_dtypes, e.output_sizes
        if (call := calls.get(key := (e.process_group, e.pg_id, e.profiling_name, shapes, e.thread_id, site))) is None:
            backend, (name, peer) = (
                e.profiling_name.partition(":")[0],
                torch_names.parse_profiling_name(e.profiling_name),
            )
            thread = int(e.thread_id) if re.fullmatch(r"[0-9]{1,18}", str(e.thread_id)) else 0
            inputs, outputs = _tensors(*shapes[:2]), _tensors(*shapes[2:])
            call = calls[key] = Call(*e.process_group, e.pg_id, backend, name, peer, inputs, outputs, thread, site)
        is_over = e.retired or e.state == "completed"
        entries.append((call, e.record_id, e.collective_seq_id, e.p2p_seq_id, e.time_created_ns, is_over))
    groups = {name: (config.desc, _members(config.ranks)) for name, config in given.pg_config.items()}
    frames_by_site = {site: frames for frames, site in numbers.items() if site}
    return Dump(entries, frames_by_site, groups, given.pg_status, given.nccl_version or given.comm_lib_version)


def parse(content: bytes) -> Dump:
    loaded = _load(content)
    if not isinstance(loaded, dict) or loaded.keys().isdisjoint(("entries", "pg_config", "pg_status")):
        raise InputError("it is no Flight Recorder dump")
    if (version := str(loaded.get("version", "2.1"))).partition(".")[0] != "2":
        raise InputError(f"it has schema {version[:20]}, and hangdoctor reads 2.1 and later, from torch 2.4 on")
    try:
        return _condense(msgspec.convert(loaded, _Dump, strict=False, str_keys=False))
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(f"it is no whole Flight Recorder dump ({str(error)[:120]})") from None


def operation(call: Call, group: Group, seq: int, p2p_seq: int, created_ns: int, is_over: bool) -> Operation:
    members = group.members or ()
    return Operation(
        call.name,
        group.id,
        seq or None,
        "finished" if is_over else "issued",
        created_ns,
        from_python=False,
        awaited=True,
        inputs=call.inputs,
        outputs=call.outputs,
        peer=members[call.peer] if call.peer is not None and call.peer < len(members) else None,
        batch=p2p_seq,
        site=call.site,
        thread=call.thread,
    )


def _group_of(call: Call, created_ns: int, groups: list[Group]) -> Group | None:
    """Names come back after destroy_process_group, and a group with two backends is listed twice."""
    candidates = [
        g for g in groups if g.name == call.group and g.created_ns <= created_ns <= (g.closed_ns or created_ns)
    ]
    return min(candidates, key=lambda group: group.on_device == (call.backend == "gloo"), default=None)


def read_operations(content: bytes, groups: list[Group]) -> list[Operation]:
    """Of the JSON that an agent wrote, whose groups are known. Raises InputError for anything else."""
    operations = [
        operation(call, group, seq, p2p_seq, created_ns, is_over)
        for call, _, seq, p2p_seq, created_ns, is_over in (parse(content).entries if content.startswith(b"{") else ())
        if (group := _group_of(call, created_ns, groups))
    ]
    return sorted(operations, key=lambda operation: operation.entered_ns)
