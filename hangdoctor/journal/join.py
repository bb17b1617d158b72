"""Joins what the taps saw with what torch's Flight Recorder saw, so that each operation appears once.

An entry belongs to the tapped call that its thread was inside when the entry was made. The tap has
the better description; the recorder has the position, and knows when a device finished.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from hangdoctor.model.batches import fold_batches
from hangdoctor.model.operations import Group, Operation

_NOT_OVER = ("issued", "unknown")


def _is_irregular(operation: Operation) -> bool:
    """The backend and the recorder may count these differently."""
    irregular = ("reduce_scatter", "reduce_scatter_tensor_coalesced", "monitored_barrier")
    return operation.name in irregular or bool(operation.batch)


def _match(tapped: list[Operation], entries: list[Operation]) -> tuple[dict[int, list[Operation]], list[Operation]]:
    """Returns the entries of each tapped call, by its id(), and those that belong to none."""
    by_thread = defaultdict(list)
    for call in sorted(tapped, key=lambda call: call.entered_ns):
        by_thread[call.thread].append(call)
    # Old releases do not record the thread.
    by_thread[0] = sorted(tapped, key=lambda call: call.entered_ns)
    joined, alone = defaultdict(list), []
    for entry in entries:
        calls = by_thread[entry.thread]
        index = bisect_right(calls, entry.entered_ns, key=lambda call: call.entered_ns) - 1
        if index >= 0 and entry.entered_ns <= (calls[index].returned_ns or entry.entered_ns):
            joined[id(calls[index])].append(entry)
        else:
            alone.append(entry)
    return joined, alone


def _adopt(call: Operation, entries: list[Operation], on_device: bool) -> None:
    if entries[0].name != call.name:
        call.recorded_as = entries[0].name
    call.timeout_s = entries[0].timeout_s
    # A host backend's recorder retires a send or receive as soon as it is issued.
    if call.state in _NOT_OVER and (on_device or not call.counted_apart):
        states = {entry.state for entry in entries}
        if states == {"finished"}:
            call.state, call.finished_ns = "finished", entries[-1].finished_ns
        elif "issued" in states:
            call.state = "issued"


def _carry_offset(calls: Iterable[Operation], offsets: dict[int, int], offset: int | None, backwards: bool) -> None:
    drifts, previous = len(set(offsets.values())) > 1, 0
    for call in calls:
        if call.seq and not call.counted_apart:
            if drifts and abs(call.seq - previous) > 1:  # what C++ issued in between may have moved it
                offset = None
            previous = call.seq
        if id(call) in offsets:
            offset = offsets[id(call)]
            if backwards:
                continue
        elif offset is not None and not (backwards and _is_irregular(call)):
            offsets[id(call)] = offset
        if _is_irregular(call):
            offset = None


def _renumber(
    group: Group, calls: list[Operation], joined: dict[int, list[Operation]], taken: set[int], can_carry: bool
) -> None:
    """Moves tapped calls to the recorder's numbering, also those that it has lost or not copied yet."""
    offsets = {
        id(call): (joined[id(call)][0].seq or 0) - call.seq
        for call in calls
        if call.seq and id(call) in joined and not call.counted_apart
    }
    group.numbering = "recorder" if any(offsets.values()) else "either"
    if can_carry:
        _carry_offset(calls, offsets, None if offsets else 0, backwards=False)
        _carry_offset(reversed(calls), offsets, None, backwards=True)
    for call in calls:
        if call.counted_apart:
            continue
        if id(call) in joined:
            call.seq = joined[id(call)][0].seq
        elif call.seq and id(call) in offsets and call.seq + offsets[id(call)] not in taken:
            call.seq += offsets[id(call)]
        else:
            call.seq = None


def join(
    groups: dict[int, Group],
    tapped: list[Operation],
    entries: list[Operation],
    recorded: dict[int, int],
    unreliable: set[int],
) -> list[Operation]:
    """`recorded` has the recorder's last position in each group; `unreliable` the groups in which
    the backend's counter cannot stand in for it. Updates the groups' positions."""
    entries = fold_batches(entries)
    joined, alone = _match(tapped, entries)
    calls_of, taken, newest_entry = defaultdict(list), defaultdict(set), {}
    for entry in entries:
        newest_entry[entry.group] = entry.entered_ns
        if entry.counted_apart:
            entry.seq = None
        elif entry.seq:
            taken[entry.group].add(entry.seq)
    for call in tapped:
        calls_of[call.group].append(call)
        if id(call) in joined:
            _adopt(call, joined[id(call)], groups[call.group].on_device)
    for group in groups.values():
        last = max([recorded.get(group.id, 0), *taken[group.id]])
        if not last:
            group.numbering = "backend"
            continue
        calls = calls_of[group.id]
        _renumber(group, calls, joined, taken[group.id], group.id not in unreliable)
        later = (call for call in calls if call.entered_ns > newest_entry.get(group.id, 0))
        group.issued = max([last, *(call.seq or 0 for call in later if not call.counted_apart)])
    return sorted([*tapped, *alone], key=lambda operation: operation.entered_ns)
