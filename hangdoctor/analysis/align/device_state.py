"""Corrects what the Flight Recorder says of a device, and finds a stream that has stopped in its own work."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from hangdoctor.analysis.align.coverage import Coverage
from hangdoctor.model.operations import UNNAMED, Group, Operation, needs_everyone
from hangdoctor.model.snapshot import Process
from hangdoctor.model.streams import CudaEvent, Stream

_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_NOTICEABLE_S = 0.5


class GroupKeys:
    """Gives the views of one group one number. The views must outlive it."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}
        self._by_identity: dict[int, int] = {}

    def of(self, view: Group) -> int:
        """A name alone is not enough: ranks that count groups differently give one name to two."""
        # Views share their tuple of members, and to hash it for each would take quadratic time.
        if (members := self._by_identity.get(id(view.members))) is None:
            members = self._by_identity[id(view.members)] = self._numbers.setdefault(view.members, len(self._numbers))
        world = view.membership and view.membership.world
        key = world, view.generation, view.remade, view.name, view.backend, members
        return self._numbers.setdefault(key, len(self._numbers))


def _on_device(process: Process) -> dict[int, Group]:
    return {view.id: view for view in process.groups if view.on_device}


def with_corrected_states(processes: list[Process]) -> list[Process]:
    """Only torch's watchdog retires an entry, and it may be stuck or switched off. A dump asks the device."""
    keys, entered_by_all = GroupKeys(), dict[int, int]()
    for process in processes if not all(Coverage(process).has_device_states for process in processes) else ():
        groups = {view.id: keys.of(view) for view in process.groups if view.on_device and view.exact}
        for view_id, seq in process.left_out.entered_by_all.items() if process.left_out else ():
            if view_id in groups:
                entered_by_all[groups[view_id]] = max(seq, entered_by_all.get(groups[view_id], 0))
        for op in reversed(process.operations) if groups else ():
            key = groups.get(op.group)
            if key is None or op.state != "finished" or not op.seq or op.seq <= entered_by_all.get(key, 0):
                continue
            if needs_everyone(op):
                entered_by_all[key] = op.seq
    return [_correct(process, keys, entered_by_all) for process in processes]


def _correct(process: Process, keys: GroupKeys, entered_by_all: dict[int, int]) -> Process:
    if Coverage(process).has_device_states or not (views := _on_device(process)):
        return process
    passed = {view.id: entered_by_all.get(keys.of(view), 0) for view in views.values()}
    has_watchdog = not any(process.environment.get(name) == "1" for name in _BLOCKING_WAIT)
    is_fatal = has_watchdog and process.environment.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"

    def correct(op: Operation) -> Operation:
        view = views.get(op.group)
        op = op if is_fatal or not op.timeout_s else replace(op, timeout_s=0.0)
        if view is None or op.state != "issued" or op.queued or op.started_ns or view.foreign:
            return op
        if view.exact and not op.counted_apart and 0 < (op.seq or 0) < passed[view.id]:
            return replace(op, state="finished")
        return op if has_watchdog else replace(op, state="unknown")

    operations = [correct(op) if op.state == "issued" or op.timeout_s else op for op in process.operations]
    cut_ns = process.left_out.queue_ns if process.left_out else 0
    if cut_ns and not any(op.state == "issued" and op.entered_ns < cut_ns for op in operations):
        return replace(process, operations=[], history_unread=True)  # where its device stands was left out
    return replace(process, operations=operations)


class StalledStream(NamedTuple):
    stream: Stream
    event: CudaEvent
    since_ns: int

    @property
    def lasted_s(self) -> float:
        return (self.stream.checked_ns - self.since_ns) / 1e9


def stalled_streams(process: Process) -> list[StalledStream]:
    """Streams that have not reached their next CUDA event for a while, the oldest first."""
    found = (
        StalledStream(s, s.stands_before, max(s.moved_ns, s.stands_before.at_ns))
        for s in process.streams
        if s.stands_before
    )
    return sorted((stall for stall in found if stall.lasted_s >= _NOTICEABLE_S), key=lambda stall: stall.event.at_ns)


def _may_wait_for(stall: StalledStream, operations: Iterable[Operation]) -> bool:
    passed = stall.stream.last_passed
    passed_ns = (passed.call_ns if passed.kind == "before" else passed.at_ns) if passed else 0
    for op in (op for op in operations if not op.queued and op.state not in ("finished", "failed")):
        is_in_between = op.state != "unknown" or op.entered_ns >= passed_ns
        if op.source == "nccl" and op.started_ns:  # a replay's calls are entered after the event that follows it
            return True
        if (op.name == UNNAMED and not op.replay_ns) or (is_in_between and op.entered_ns <= stall.event.at_ns):
            return True
    return False


def stalled_in_compute(process: Process) -> StalledStream | None:
    """A stalled stream that no recorded operation can explain."""
    views, replays = _on_device(process), {replay.entered_ns for replay in process.replays}
    for stall in stalled_streams(process)[:1]:
        is_inside = stall.event.kind == "after" and stall.event.call_ns not in replays
        if not is_inside and not _may_wait_for(stall, (op for op in process.operations if op.group in views)):
            return stall
    return None
