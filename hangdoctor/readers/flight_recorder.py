"""Reads a dump of torch's Flight Recorder, a pickle or JSON, of schema 2.1 or later."""

import io
import json
import pickle
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Annotated, Any, NamedTuple, NoReturn

import msgspec

from hangdoctor.model import torch_names
from hangdoctor.model.code import Frame, Frames
from hangdoctor.model.errors import InputError
from hangdoctor.model.operations import POINT_TO_POINT, Group, Operation, Tensor

Tensors = tuple[Tensor, ...] | None
_Count = Annotated[int, msgspec.Meta(ge=-1, le=(1 << 63) - 1)]
_MAX_FRAMES = 48
_FOLLOWERS = 7
MAX_RANKS = 1 << 20


class _Described(msgspec.Struct):
    """The fields of an entry that repeat from step to step."""

    process_group: tuple[str, str]
    profiling_name: str
    pg_id: _Count = 0
    thread_id: str | int = 0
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
    entries: Any = None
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


Entry = tuple[Call, int, int, int, int, int]
"""With its record id, collective number, p2p number and time; then 0 if it is open, 1 if retired and 2 if completed."""
_RETIRED, _COMPLETED = 1, 2


class Columns(NamedTuple):
    """A dump's entries, oldest first, in a form that is small and quick to pass between processes."""

    calls: list[Call]
    kinds: Sequence[int]
    """Each entry's place in `calls`."""
    records: Sequence[int]
    seqs: Sequence[int]
    p2p_seqs: Sequence[int]
    times: Sequence[int]
    are_over: bytes

    def entries(self, places: Iterable[int]) -> list[Entry]:
        calls, kinds, records, seqs, p2p_seqs, times, are_over = self
        return [(calls[kinds[at]], records[at], seqs[at], p2p_seqs[at], times[at], are_over[at]) for at in places]


class Dump(NamedTuple):
    columns: Columns
    entries: list[Entry]
    """Those that are worth reading; `parse` leaves that choice to its caller."""
    sites: dict[int, Frames]
    groups: dict[str, tuple[str, Sequence[int]]]
    """The label and the members, by name."""
    status: dict[int, Status]
    nccl_version: str
    is_whole: bool
    """It has every entry that the process ever made."""


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(f"refused: this pickle names {module[:60]}.{name[:60]}, and a dump holds only plain data")


def _load(content: bytes) -> object:
    try:
        if content.startswith(b"\x80"):  # with a buffer to peek into, unpickling is four times as fast
            return _PlainData(io.BufferedReader(io.BytesIO(content), 1 << 20)).load()
        text = content.decode(json.detect_encoding(content))
        return json.loads(text[text.find("{") : text.rfind("}") + 1])  # a paste may have a fence around it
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


class _Calls:
    def __init__(self) -> None:
        self.known: dict[Call, int] = {}
        self.sites: dict[Frames, int] = {(): 0}
        self._by_identity: dict[tuple[int, ...], int] = {}

    def _site(self, frames: object) -> int:
        # torch pickles each distinct frame once, so its identity will do as a key.
        key = tuple(map(id, frames)) if isinstance(frames, list) else ()
        if key not in self._by_identity:
            self._by_identity[key] = self.sites.setdefault(_frames(frames) if key else (), len(self.sites))
        return self._by_identity[key]

    def _place(self, entry: object) -> int:
        e = msgspec.convert(entry, _Described)
        backend, (name, peer) = e.profiling_name.partition(":")[0], torch_names.parse_profiling_name(e.profiling_name)
        thread = int(e.thread_id) if re.fullmatch(r"[0-9]{1,18}", str(e.thread_id)) else 0
        inputs, outputs = _tensors(e.input_dtypes, e.input_sizes), _tensors(e.output_dtypes, e.output_sizes)
        call = Call(*e.process_group, e.pg_id, backend, name, peer, inputs, outputs, thread, self._site(e.frames))
        return self.known.setdefault(call, len(self.known))

    def places(self, entries: list[dict[str, Any]]) -> Iterator[int]:
        """A job repeats itself, so an entry is first compared with those that followed the same call before."""
        shapes = {len(entry): entry for entry in entries}.values()  # an entry may lack its frames
        fields = [field for field in _Described.__struct_fields__ if all(field in entry for entry in shapes)]
        followers: defaultdict[int, list[tuple[object, int]]] = defaultdict(list)
        place = -1
        for entry, described in zip(entries, map(itemgetter("profiling_name", *fields), entries), strict=True):
            earlier = followers[place]
            for seen, place in earlier:  # noqa: B007
                if seen == described:
                    break
            else:
                earlier[:] = [(described, place := self._place(entry)), *earlier[:_FOLLOWERS]]
            yield place


def _column(entries: list[dict[str, Any]], field: str) -> Sequence[int]:
    return array("q", map(itemgetter(field), entries) if entries and field in entries[0] else repeat(0, len(entries)))


def _condense(given: _Dump) -> Dump:
    calls, entries = _Calls(), given.entries or []
    kinds = array("q", calls.places(entries))
    numbers = (_column(entries, field) for field in ("record_id", "collective_seq_id", "p2p_seq_id", "time_created_ns"))
    records, seqs, p2p_seqs, times = numbers
    are_over = bytes([_COMPLETED if e.get("state") == "completed" else e.get("retired") is True for e in entries])
    return Dump(
        Columns(list(calls.known), kinds, records, seqs, p2p_seqs, times, are_over),
        [],
        {site: frames for frames, site in calls.sites.items() if site},
        {name: (config.desc, _members(config.ranks)) for name, config in given.pg_config.items()},
        given.pg_status,
        given.nccl_version or given.comm_lib_version,
        is_whole=any(are_over) and records[-1] + 1 == len(records),
    )


def parse(content: bytes) -> Dump:
    loaded = _load(content)
    if not isinstance(loaded, dict) or loaded.keys().isdisjoint(("entries", "pg_config", "pg_status")):
        raise InputError("it is no Flight Recorder dump")
    if (version := str(loaded.get("version", "2.1"))).partition(".")[0] != "2":
        raise InputError(f"it has schema {version[:20]}, and hangdoctor reads 2.1 and later, from torch 2.4 on")
    try:
        return _condense(msgspec.convert(loaded, _Dump, strict=False, str_keys=False))
    except (msgspec.ValidationError, ValueError, TypeError, KeyError, OverflowError, AttributeError) as error:
        raise InputError(f"it is no whole Flight Recorder dump ({str(error)[:120]})") from None


def operation(call: Call, group: Group, seq: int, p2p_seq: int, created_ns: int, is_over: int) -> Operation:
    members = group.members or ()
    # NCCL also retires what was aborted. gloo calls nothing completed.
    is_unsure = is_over == _RETIRED and call.backend == "nccl" and call.name not in POINT_TO_POINT
    return Operation(
        call.name,
        group.id,
        seq or None,
        "unknown" if is_unsure else "finished" if is_over else "issued",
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
    columns = parse(content if content.startswith(b"{") else b"").columns
    operations = [
        operation(call, group, seq, p2p_seq, created_ns, is_over)
        for call, _, seq, p2p_seq, created_ns, is_over in columns.entries(range(len(columns.kinds)))
        if (group := _group_of(call, created_ns, groups))
    ]
    return sorted(operations, key=lambda operation: operation.entered_ns)
