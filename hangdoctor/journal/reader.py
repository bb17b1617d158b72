"""Turns a journal into a Process."""

import itertools
from collections.abc import Callable
from typing import Any

from msgspec import Struct, structs

from hangdoctor.journal import counters, layout, records, streams
from hangdoctor.journal.file import JournalFile
from hangdoctor.journal.join import join
from hangdoctor.journal.replays import Replays
from hangdoctor.model.code import Frames, RaisedError
from hangdoctor.model.errors import InputError
from hangdoctor.model.operations import UNNAMED, Group, Operation, OperationState, SetupCall
from hangdoctor.model.snapshot import Ending, Note, Phase, Process


class Identity(Struct):
    """What the agent says of its process."""

    parent_pid: int
    start_ticks: int
    started_ns: int
    host: str
    python: str
    torch: str = ""
    nccl: str = ""
    rank: int | None = None
    world_size: int | None = None
    world: str = ""
    initialised: bool = False
    """It called init_process_group, or a plugin spoke for it, so its rank is more than a launcher's word."""
    target: str = ""
    reports: bool = False
    """It has reported progress or a phase."""
    title: str = ""
    front_end: bool = False
    group_labels: dict[str, str] = {}
    listens: bool = False
    """It has an on_diagnosis function."""
    answers: bool = False
    main_thread: int = 0
    leaving_ns: int = 0
    stopping_ns: int = 0
    options: dict[str, Any] = {}
    problems: list[str] = []


class _ErrorPost(Struct):
    fate: str
    type: str
    message: str
    thread_name: str
    at_ns: int
    frames: Frames
    count: int


class _SetupPost(Struct):
    id: int
    name: str
    state: OperationState
    generation: int
    site: int
    thread: int
    entered_ns: int
    finished_ns: int = 0
    exception: int = 0
    members: int = 0
    counter: int | None = None
    world_size: int | None = None
    rendezvous: str = ""
    whole_job: bool = False


class Hindsight(Struct):
    """What the coordinator can add where the recorder's memory could not be read."""

    read_dump: Callable[[list[Group]], list[Operation]] | None = None
    counters_fresh: bool = False
    counters_moved_ns: int = 0


def read_identity(file: JournalFile) -> Identity:
    posts = file.posts(layout.BOARD_IDENTITY, Identity)
    if not posts:
        raise InputError(f"{file.path} is damaged: it does not say which process wrote it; move it away")
    return posts[max(posts)]


def read_phases(file: JournalFile) -> list[Phase]:
    posts = file.posts(layout.BOARD_PHASES, list[Phase], newest=2)
    return posts[max(posts)] if posts else []


def _read_errors(file: JournalFile, board: int) -> list[RaisedError]:
    return [RaisedError(serial, **structs.asdict(post)) for serial, post in file.posts(board, _ErrorPost).items()]


def _read_setup_calls(file: JournalFile) -> list[SetupCall]:
    calls = {}
    for post in file.posts(layout.BOARD_SETUP, _SetupPost).values():
        fields = {name: getattr(post, name) for name in SetupCall.__struct_fields__}
        calls[post.id] = SetupCall(**{**fields, "members": file.members(post.members)})
    return list(calls.values())


def read_process(
    file: JournalFile, observed_ns: int, newest: int | None = None, hindsight: Hindsight | None = None
) -> Process:
    """`newest` limits the finished operations that are read, for a quick look."""
    identity, header = read_identity(file), file.header()
    process = Process(header.pid, observed_ns, identity.host, identity.parent_pid)
    process.rank, process.world_size = identity.rank, identity.world_size
    process.started_ns, process.leaving_ns = identity.started_ns, identity.leaving_ns
    process.heartbeat_ns, process.target = header.heartbeat_ns, identity.target
    process.versions = {name: version for name in ("python", "torch", "nccl") if (version := getattr(identity, name))}
    process.exceptions = _read_errors(file, layout.BOARD_EXCEPTIONS)
    if header.exit_ns:
        process.ending = Ending(header.exit_ns, header.exit_status)
    process.title, process.front_end = identity.title, identity.front_end
    process.stopping_ns = identity.stopping_ns
    process.progress = counters.read_progress(file)
    if header.grown:
        process.phases, process.handled = read_phases(file), _read_errors(file, layout.BOARD_HANDLED)
        notes = file.posts(layout.BOARD_NOTES, Note, newest)
        process.notes = [structs.replace(note, serial=serial) for serial, note in notes.items()]
        process.history = [] if newest else counters.read_history(file, observed_ns)
        process.setup_calls = _read_setup_calls(file)
        _read_history(file, process, newest, hindsight or Hindsight())
        for group in process.groups:
            group.label = group.label if group.foreign else identity.group_labels.get(group.name, group.label)
        sites = {call.site for call in process.calls} | {note.site for note in process.notes}
        sites |= {replay.site for replay in process.replays}
        process.sites = {site: file.site(site) for site in sites if site}
    return process


def _read_history(file: JournalFile, process: Process, newest: int | None, hindsight: Hindsight) -> None:
    # Counters, then the mirror: a tapped call is always on record before either shows it.
    header, decoder = file.header(), records.Decoder(file)
    slots = records.read_groups(file, header, process.rank)
    if newest:  # the host may be far ahead of its device
        newest += sum(max(0, stream.enqueued - stream.passed) for stream, _ in streams.read_counts(file))
    mirrored, tapped = (records.read_records(file, tapped, newest) for tapped in (False, True))
    groups, markers = {serial: slot.group for serial, slot in slots.items()}, streams.read_markers(file)
    entries = [decoder.operation(record, groups[record.group], False) for record in mirrored if record.group in groups]
    flagged = [(decoder.operation(r, groups[r.group], True), r.flags) for r in tapped if r.group in groups]
    replays = Replays(file, decoder, groups)
    replays.read([record for record in tapped if record.flags & layout.OP_REPLAY], markers, newest)
    flagged = sorted([*flagged, *replays.operations], key=lambda pair: pair[0].entered_ns)
    calls, in_graphs = [call for call, _ in flagged], {s for s in slots if slots[s].flags & layout.GROUP_IN_GRAPHS}
    process.groups, process.streams, process.gpus = list(groups.values()), markers.streams, markers.gpus
    process.graphs, process.replays = list(replays.graphs.values()), replays.replays
    if not entries and hindsight.read_dump:  # its positions leave replays out
        entries = hindsight.read_dump([g for g in process.groups if not g.foreign and g.id not in in_graphs])
    counted = {group.id: group.issued for group in process.groups}
    doubtful = layout.GROUP_RACED | layout.GROUP_SELF_COUNTED
    joined = join(
        {serial: group for serial, group in groups.items() if not group.foreign},
        [call for call in calls if not groups[call.group].foreign],
        entries,
        recorded={serial: slot.recorded for serial, slot in slots.items()},
        unreliable={serial for serial, slot in slots.items() if slot.flags & doubtful},
    )
    foreign = (call for call in calls if groups[call.group].foreign)
    streams.apply_markers(flagged, markers)
    kept = (op for op in (*joined, *foreign) if op.group not in in_graphs or replays.covers(op))
    process.operations = sorted(kept, key=lambda operation: operation.entered_ns)
    process.links, process.links_complete = records.read_links(file, slots), not header.links_full
    for slot in slots.values():
        if slot.group.id in in_graphs and slot.group.numbering == "either":
            slot.group.issued = max(slot.group.issued, counted[slot.group.id])
        elif slot.group.numbering == "backend":
            _rely_on_counter(process, slot, counted[slot.group.id], hindsight)


def _rely_on_counter(process: Process, slot: records.GroupSlot, counted: int, hindsight: Hindsight) -> None:
    """With no recorder, the backend's counter still shows that C++ issued something, but not what."""
    group = slot.group
    known = [op for op in process.operations if op.group == group.id and op.seq and not op.counted_apart]
    positions = [op.seq or 0 for op in known]
    group.issued = max([counted, *positions])
    skips = any(
        (later.seq or 0) > (earlier.seq or 0) + 1 and not earlier.name.startswith("reduce_scatter")
        for earlier, later in itertools.pairwise(known)
    )
    group.exact = not slot.flags & layout.GROUP_RACED and (hindsight.counters_fresh or not skips)
    if counted > max(positions, default=0) and not (known and known[-1].name.startswith("reduce_scatter")):
        at_ns = hindsight.counters_moved_ns or process.observed_ns
        process.operations.append(
            Operation(UNNAMED, group.id, counted, "unknown", at_ns, from_python=False, awaited=True)
        )
