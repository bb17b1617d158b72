"""Reads a dump of torch's Flight Recorder, a pickle or JSON, of schema 2.1 or later."""

import contextlib
import io
import json
import pickle
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Annotated, Any, NamedTuple, NoReturn

import msgspec

from hangdoctor.model import torch_names
from hangdoctor.model.code import Frame, Frames
from hangdoctor.model.errors import (
    DamagedFile,
    InputError,
    NewerFormat,
    OlderFormat,
    UnrelatedFile,
    UnsafePickle,
    UnsupportedFormat,
)
from hangdoctor.model.operations import Group, Operation, Tensor
from hangdoctor.model.recorder_entry import (
    AT_ONCE_NS,
    GLOO,
    RecorderCall,
    RecorderEntry,
    fold_batches,
    group_of,
    to_operation,
)
from hangdoctor.readers.flight_recorder._repeats import without_repeats

Tensors = tuple[Tensor, ...] | None
_Count = Annotated[int, msgspec.Meta(ge=-1, le=(1 << 63) - 1)]
_MAX_FRAMES = 48
_FOLLOWERS = 7
_CHUNK = 64
_BUFFER_BYTES = 1 << 16  # with more, malloc gives the memory back after each file, and takes page faults for the next
_NUMBERS = ("record_id", "collective_seq_id", "p2p_seq_id", "time_created_ns")
_COMPLETION = "time_discovered_completed_ns"
_UNUSED_NUMBERS = ("op_id", "time_discovered_started_ns", "duration_ms")
_CHANGING_KEYS = tuple(map(str.encode, (*_NUMBERS, _COMPLETION, *_UNUSED_NUMBERS)))
_ROW_LENGTH = len(_NUMBERS) + 2  # with the entry's place and its completion
MAX_RANKS = 1 << 20


class _Described(msgspec.Struct):
    """The fields of an entry that repeat from step to step."""

    process_group: tuple[str, str]
    profiling_name: str
    pg_id: _Count = 0
    thread_id: str | int = 0
    timeout_ms: Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)] = 0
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
    ranks: str | tuple[int, ...] = ""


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


_RETIRED, COMPLETED, _AT_ONCE = 1, 2, 4


class Columns(NamedTuple):
    """A dump's entries, oldest first, in a form that is small and quick to pass between processes."""

    calls: list[RecorderCall]
    kinds: "array[int]"
    """Each entry's place in `calls`."""
    records: "array[int]"
    seqs: "array[int]"
    p2p_seqs: "array[int]"
    times: Sequence[int]
    flags: bytes
    """0 for an entry that is neither retired nor completed."""

    def counted(self) -> "tuple[array[int], ...]":
        """The columns that ranks with one role have in common."""
        return self.kinds, self.records, self.seqs, self.p2p_seqs

    def group_names(self) -> list[str]:
        """In the order of their first use."""
        return list(dict.fromkeys(call.group_name for call in self.calls))

    def entries(self, places: Iterable[int]) -> list[RecorderEntry]:
        calls, kinds, records, seqs, p2p_seqs, times, flags = self
        return [
            RecorderEntry(
                calls[kinds[at]],
                records[at],
                seqs[at],
                p2p_seqs[at],
                times[at],
                retired=flags[at] & _RETIRED != 0,
                completed=flags[at] & COMPLETED != 0,
                completed_at_once=flags[at] & _AT_ONCE != 0,
            )
            for at in places
        ]


class Dump(NamedTuple):
    columns: Columns
    entries: list[RecorderEntry]
    """Those that are worth reading; `parse` leaves that choice to its caller."""
    sites: dict[int, Frames]
    groups: dict[str, tuple[str, Sequence[int]]]
    """The label and the members, by name."""
    status: dict[int, Status]
    nccl_version: str
    is_whole: bool
    """It has every entry that the process ever made."""
    pg_ids: dict[str, int]
    """By group name. If a name was used again after destroy_process_group, the latest group's."""

    @property
    def backend(self) -> str:
        """Of its first entry."""
        return self.columns.calls[0].backend if self.columns.calls else ""

    @property
    def is_gloo(self) -> bool:
        """gloo and NCCL have a recorder each, so a rank may have two dumps."""
        return self.backend == GLOO if self.columns.calls else "" in self.groups

    def with_entries(self, places: Iterable[int]) -> "Dump":
        return self._replace(entries=self.columns.entries(places))


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise UnsafePickle(f"refused: the pickle refers to {module[:60]}.{name[:60]}, but a dump has only plain data")


def _load(content: bytes, encoding: str) -> object:
    try:
        if content.startswith(b"\x80"):  # with a buffer to peek into, unpickling is four times as fast
            return _PlainData(io.BufferedReader(io.BytesIO(content), _BUFFER_BYTES)).load()
        text = content.decode(encoding, errors="replace")
        return json.loads(text[text.find("{") : text.rfind("}") + 1])  # pasted JSON may be in a Markdown code block
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DamagedFile(f"it is truncated or damaged ({str(error)[:80] or type(error).__name__})") from None


def _load_distinct(content: bytes) -> "tuple[object, array[int]] | None":
    """Most entries repeat an earlier one, and building them would take most of the time."""
    if found := content.startswith(b"\x80") and without_repeats(content, _CHANGING_KEYS, _ROW_LENGTH - 1):
        rest, count, rows = found
        with contextlib.suppress(DamagedFile):  # an entry that was left out may hold an object that others share
            entries = loaded.get("entries") if isinstance(loaded := _load(rest, ""), dict) else None
            return (loaded, array("q", rows)) if isinstance(entries, list) and len(entries) == count else None
    return None


@lru_cache(maxsize=1024)
def _tensors(dtypes: tuple[str, ...], sizes: tuple[tuple[int, ...], ...]) -> Tensors:
    if len(dtypes) != len(sizes):
        return None
    return tuple(map(Tensor, map(torch_names.dtype_by_name, dtypes), sizes))


def _frames(listed: object) -> Frames:
    frames = (Frame(f.filename, f.line, f.name) for f in msgspec.convert(listed, list[_Frame]))
    return tuple(frame for frame in frames if frame.file.endswith((".py", ">")))[:_MAX_FRAMES]  # not those of C++


@lru_cache(maxsize=64)  # every dump of a job lists all of its ranks
def _members(ranks: str | tuple[int, ...]) -> Sequence[int]:
    members = [int(rank) for rank in re.findall(r"\d{1,9}", ranks)] if isinstance(ranks, str) else list(ranks)
    if not all(0 <= rank < MAX_RANKS for rank in members):
        raise DamagedFile(f"it is damaged: it lists a rank above {MAX_RANKS:,}")
    return range(len(members)) if members == [*range(len(members))] else tuple(members)


class _Calls:
    def __init__(self) -> None:
        self._followers: defaultdict[int, list[tuple[object, int]]] = defaultdict(list)
        self.has_untracked = False
        self.known: dict[RecorderCall, int] = {}
        self.sites: dict[Frames, int] = {(): 0}
        self._by_identity: dict[tuple[int, ...], int] = {}

    def _site(self, frames: object) -> int:
        # torch pickles each distinct frame once, so its identity can be the key.
        key = tuple(map(id, frames)) if isinstance(frames, list) else ()
        if key not in self._by_identity:
            self._by_identity[key] = self.sites.setdefault(_frames(frames) if key else (), len(self.sites))
        return self._by_identity[key]

    def _place(self, entry: object) -> int:
        e = msgspec.convert(entry, _Described)
        call = RecorderCall(
            e.process_group[0],
            *torch_names.parse_profiling_name(e.profiling_name),
            inputs=_tensors(e.input_dtypes, e.input_sizes),
            outputs=_tensors(e.output_dtypes, e.output_sizes),
            thread=int(e.thread_id) if re.fullmatch(r"[0-9]{1,18}", str(e.thread_id)) else 0,
            timeout_ms=e.timeout_ms,
            site=self._site(e.frames),
            group_label=e.process_group[1],
            pg_id=e.pg_id,
        )
        self.has_untracked |= call.may_be_untracked
        return self.known.setdefault(call, len(self.known))

    def places(self, entries: list[dict[str, Any]], place: int) -> Iterator[int]:
        """A job repeats itself, so an entry is first compared with those that followed the same call before.

        `place` is that of the call before these.
        """
        followers = self._followers
        for entry in entries:
            described, earlier = [*map(entry.get, _Described.__struct_fields__)], followers[place]
            for seen, place in earlier:  # noqa: B007
                if seen == described:
                    break
            else:
                earlier[:] = [(described, place := self._place(entry)), *earlier[:_FOLLOWERS]]
            yield place


def _take_chunks(entries: list[Any]) -> Iterator[list[dict[str, Any]]]:
    """A chunk is read several times and then freed, all while it is in the processor's cache."""
    for start in range(0, len(entries), _CHUNK):
        chunk = entries[start : start + _CHUNK]
        entries[start : start + _CHUNK] = [None] * len(chunk)
        yield chunk


def _flags(entries: list[dict[str, Any]]) -> list[int]:
    return [(e.get("retired") is True) + COMPLETED * (e.get("state") == "completed") for e in entries]


def _condense(given: _Dump, rows: "array[int] | None") -> Dump:
    """`rows` describe all entries, if `given` has only the distinct ones."""
    entries = given.entries or []
    calls, kinds, flags = _Calls(), array("q"), bytearray()
    numbers, completions = {field: array("q") for field in _NUMBERS}, array("q")
    present = {field for field in _NUMBERS if entries and field in entries[0]}
    for chunk in _take_chunks(entries):
        kinds.fromlist([*calls.places(chunk, kinds[-1] if kinds else -1)])
        for field, column in numbers.items():
            column.fromlist([*map(itemgetter(field), chunk)] if field in present else [0] * len(chunk))
        flags.extend(_flags(chunk))
        completions.fromlist([e.get(_COMPLETION) or 0 for e in chunk] if calls.has_untracked else [0] * len(chunk))
    records, seqs, p2p_seqs, times = numbers.values()
    if rows is not None:
        places, records, seqs, p2p_seqs, times, completions = (rows[at::_ROW_LENGTH] for at in range(_ROW_LENGTH))
        kinds, flags = array("q", map(kinds.tolist().__getitem__, places)), bytearray(map(flags.__getitem__, places))
    known = list(calls.known)
    for at, completed_ns in enumerate(completions if calls.has_untracked else ()):
        if completed_ns and known[kinds[at]].may_be_untracked:
            flags[at] |= _AT_ONCE * (completed_ns - times[at] < AT_ONCE_NS)
    by_last_use = (known[kind] for kind in reversed(dict.fromkeys(reversed(kinds))))
    return Dump(
        Columns(known, kinds, records, seqs, p2p_seqs, times, bytes(flags)),
        [],
        {site: frames for frames, site in calls.sites.items() if site},
        {name: (config.desc, _members(config.ranks)) for name, config in given.pg_config.items()},
        given.pg_status,
        given.nccl_version or given.comm_lib_version,
        is_whole=any(flags) and records[-1] + 1 == len(records),
        pg_ids={call.group_name: call.pg_id for call in by_last_use},
    )


def _check_schema(version: str) -> None:
    major = version.partition(".")[0]
    cause = f"it has schema {version[:20]}, but hangdoctor reads only 2.1 and later versions of schema 2"
    if major in ("0", "1"):
        raise OlderFormat(cause, "use dumps from torch 2.4 or later, or give the job's logs")
    if major != "2":
        raise NewerFormat(cause)


def _check_calls_are_named(dump: Dump) -> None:
    """torch_npu names no call, and numbers a batch of sends as a collective, which most of a group would never call."""
    calls = dump.columns.calls
    if calls and not any(call.backend or call.name for call in calls):
        raise UnsupportedFormat(
            "its calls have no names, as in a dump of Ascend's torch_npu, so sends cannot be told from collectives",
            "give the job's logs, or use `hangdoctor run` next time",
        )


def parse(content: bytes, encoding: str = "utf-8") -> Dump:
    """`encoding` applies to JSON."""
    loaded, rows = _load_distinct(content) or (_load(content, encoding), None)
    if not isinstance(loaded, dict) or loaded.keys().isdisjoint(("entries", "pg_config", "pg_status")):
        raise UnrelatedFile("it is not a Flight Recorder dump")
    _check_schema(str(loaded.get("version", "2.1")))
    try:
        dump = _condense(msgspec.convert(loaded, _Dump, strict=False, str_keys=False), rows)
    except (msgspec.ValidationError, ValueError, TypeError, KeyError, OverflowError, AttributeError) as error:
        raise DamagedFile(f"it is not a complete Flight Recorder dump ({str(error)[:120]})") from None
    _check_calls_are_named(dump)
    return dump


def _existed_at(group: Group, at_ns: int) -> bool:
    return group.created_ns <= at_ns <= (group.closed_ns or at_ns)


def read_operations(content: bytes, groups: list[Group]) -> list[Operation]:
    """Reads the JSON that an agent wrote, whose groups are known. Raises InputError for anything else."""
    columns = parse(content if content.startswith(b"{") else b"").columns
    operations = []
    for entry in sorted(columns.entries(range(len(columns.kinds))), key=lambda entry: entry.created_ns):
        # A group's name is used again after destroy_process_group.
        same_name = (g for g in groups if g.name == entry.call.group_name and _existed_at(g, entry.created_ns))
        if group := group_of(entry.call, same_name):
            operations.append(to_operation(entry, group))
    return fold_batches(operations)
