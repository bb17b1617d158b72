"""Joins the operations that a journal's sources recorded, so that each appears once.

One call passes through the sources in turn: Python first, then torch's C++. Its record from the outermost source is
kept, since that describes it best. Inner records add what only they know, such as when the device finished.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter

from hangdoctor.model.operations import Group, Operation, OperationSource

_NUMBERING_SOURCE: OperationSource = "flight_recorder"
"""Ranks are compared by its positions, since they count what Python and C++ issue alike."""
_SOURCES_WITH_RETURN_TIME: tuple[OperationSource, ...] = ("python",)
_NOT_OVER = ("issued", "unknown")
_IRREGULAR = ("reduce_scatter", "reduce_scatter_tensor_coalesced", "monitored_barrier")
_UNKNOWN_THREAD = 0  # old releases of torch do not record the thread

_Matches = dict[int, list[Operation]]
"""The inner records of each outer one, by its id()."""
_entered_ns = attrgetter("entered_ns")


def _is_irregular(operation: Operation) -> bool:
    """The backend and the recorder may count these differently."""
    return operation.name in _IRREGULAR or bool(operation.batch)


def _is_same_call(outer: Operation, inner: Operation, matches: _Matches) -> bool:
    """`outer` is the last that the thread entered before `inner`."""
    is_first_of_group = outer.group == inner.group and id(outer) not in matches
    if outer.source not in _SOURCES_WITH_RETURN_TIME:
        return is_first_of_group and outer.name == inner.name
    if outer.returned_ns:
        return inner.entered_ns <= outer.returned_ns
    if outer.state == "blocked":
        return outer.thread == inner.thread or outer.group == inner.group
    return is_first_of_group  # an exception has come between the call and its wait


def _match(outer: list[Operation], inner: list[Operation]) -> tuple[_Matches, list[Operation]]:
    """Also returns the inner records that belong to no outer one."""
    outer = sorted(outer, key=_entered_ns)
    by_thread = defaultdict(list)
    for operation in outer:
        by_thread[operation.thread].append(operation)
    by_thread[_UNKNOWN_THREAD] = outer
    matches: _Matches = {}
    unmatched = []
    for operation in inner:
        candidates = by_thread[operation.thread]
        index = bisect_right(candidates, operation.entered_ns, key=_entered_ns) - 1
        if index >= 0 and _is_same_call(candidates[index], operation, matches):
            matches.setdefault(id(candidates[index]), []).append(operation)
        else:
            unmatched.append(operation)
    return matches, unmatched


def _absorb(call: Operation, inner: list[Operation], on_device: bool) -> None:
    first = inner[0]
    if first.source == "flight_recorder" and first.name != call.name:
        call.recorded_as = first.name
    call.timeout_s = call.timeout_s or first.timeout_s
    call.host_timeout_s = max(operation.host_timeout_s for operation in inner)
    # A host backend's recorder retires a send or receive as soon as it is issued.
    if call.state in _NOT_OVER and (on_device or not call.counted_apart):
        states = {operation.state for operation in inner}
        if states == {"finished"}:
            call.state, call.finished_ns, call.timeout_s = "finished", inner[-1].finished_ns, 0.0
        elif "issued" in states:
            call.state = "issued"


def _carry_offset(calls: Iterable[Operation], offsets: dict[int, int], offset: int | None, backwards: bool) -> None:
    """Gives calls that have no recorder entry the offset of a neighbour, where nothing can have changed it."""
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


def _renumber(group: Group, calls: list[Operation], matches: _Matches, taken: set[int], can_carry: bool) -> None:
    """Moves calls to the recorder's numbering, also those whose entries are lost or not copied yet."""
    offsets = {
        id(call): (matches[id(call)][0].seq or 0) - call.seq
        for call in calls
        if call.seq and id(call) in matches and not call.counted_apart
    }
    group.numbering = "recorder" if any(offsets.values()) else "either"
    if can_carry:
        _carry_offset(calls, offsets, None if offsets else 0, backwards=False)
        _carry_offset(reversed(calls), offsets, None, backwards=True)
    for call in calls:
        if call.counted_apart:
            continue
        if id(call) in matches:
            call.seq = matches[id(call)][0].seq
        elif call.seq and id(call) in offsets and call.seq + offsets[id(call)] not in taken:
            call.seq += offsets[id(call)]
        else:
            call.seq = None


def _adopt_numbering(
    groups: Mapping[int, Group],
    calls: list[Operation],
    entries: list[Operation],
    matches: _Matches,
    recorded: Mapping[int, int],
    unreliable: set[int],
) -> None:
    calls_of, taken, newest_entry_ns = defaultdict(list), defaultdict(set), {}
    for entry in entries:
        newest_entry_ns[entry.group] = entry.entered_ns
        if entry.seq:
            taken[entry.group].add(entry.seq)
    for call in calls:
        calls_of[call.group].append(call)
    for group in groups.values():
        last = max([recorded.get(group.id, 0), *taken[group.id]])
        if not last:
            group.numbering = "backend"
            continue
        _renumber(group, calls_of[group.id], matches, taken[group.id], group.id not in unreliable)
        later = (call for call in calls_of[group.id] if call.entered_ns > newest_entry_ns.get(group.id, 0))
        group.issued = max([last, *(call.seq or 0 for call in later if not call.counted_apart)])


def join(
    groups: Mapping[int, Group],
    by_source: Mapping[OperationSource, list[Operation]],
    recorded: Mapping[int, int],
    unreliable: set[int],
) -> list[Operation]:
    """Returns one history, oldest first, and updates the groups' positions.

    `by_source` has the outermost source first. `recorded` has the recorder's last position in each group, and
    `unreliable` the groups in which the backend's counter cannot replace it.
    """
    joined: list[Operation] = []
    for source, operations in by_source.items():
        matches, unmatched = _match(joined, operations) if joined else ({}, operations)
        for call in joined:
            if id(call) in matches:
                _absorb(call, matches[id(call)], groups[call.group].on_device)
        if source == _NUMBERING_SOURCE:
            _adopt_numbering(groups, joined, operations, matches, recorded, unreliable)
        joined += unmatched
    return sorted(joined, key=_entered_ns)
