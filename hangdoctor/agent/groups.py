"""Gives each process group its slot in the journal."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from hangdoctor.agent import _core, guard, membership, session
from hangdoctor.agent.session import encode
from hangdoctor.journal.layout import GROUP_ON_DEVICE, GROUP_SELF_COUNTED

_UNRECORDED = (-1, -1)
_HOST_BACKENDS = {"gloo", "mpi", "fake"}

generation = 0  # init_process_group calls that came before the present one

# By id, with a weak reference: hashing or holding a group would change what the job sees.
_known: dict[int, tuple["weakref.ref[Any]", tuple[int, int]]] = {}
_device_slots: set[int] = set()


def forget() -> None:
    _known.clear()
    _device_slots.clear()


def torch_world() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._world


def intern_members(members: Iterable[int]) -> int:
    """As [first, count, step] runs, so that a group of any size takes a few bytes."""
    runs: list[list[int]] = []
    for rank in members:
        if runs and runs[-1][1] == 1:
            runs[-1][1:] = 2, rank - runs[-1][0]
        elif runs and rank == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][1] += 1
        else:
            runs.append([rank, 1, 1])
    return _core.intern(encode(runs))


def resolve(group: Any, created_ns: int = 0) -> tuple[int, int]:
    """Returns the group's slot, and the slot for its host tensors."""
    key = id(group)
    if key in _known and _known[key][0]() is group:
        return _known[key][1]
    if not membership.take_part():
        return _UNRECORDED
    slots = _add(group, created_ns)
    _known[key] = weakref.ref(group, lambda _: _close(key)), slots
    return slots


def _add(group: Any, created_ns: int) -> tuple[int, int]:
    world = torch_world()
    positions = world.pg_group_ranks.get(group)
    members = intern_members(sorted(positions, key=positions.get)) if positions else 0
    name = str(world.pg_names.get(group, ""))
    label = str(getattr(group, "group_desc", "")) if name else ""
    slots: list[int] = []
    for backend in _backends(group, world):
        flags = 0 if backend in _HOST_BACKENDS else GROUP_ON_DEVICE
        if slots:  # the group's counter follows its first backend only
            flags |= GROUP_SELF_COUNTED
        fields = [name[:48], label[:48], backend[:16], generation]
        if len(encode(fields)) > 190:
            fields[1] = ""
        slots.append(_core.add_group(flags, created_ns, name, members, encode(fields)))
        if flags & GROUP_ON_DEVICE:
            _device_slots.add(slots[-1])
    if -1 in slots and session.current and session.current.grown:  # else it was forked just now
        guard.warn("too many live process groups; the newest are not recorded")
    return slots[0], slots[-1]


def _backends(group: Any, world: Any) -> list[str]:
    """The device's backend first, if there is one."""
    if config := world.pg_backend_config.get(group):
        by_device = dict(pair.rpartition(":")[::2] for pair in str(config).lower().split(","))
        host = by_device.pop("cpu", None)
        names = [*list(by_device.values())[:1], *([host] if host else [])]
        return list(dict.fromkeys(names))
    try:
        return [str(group.name()).lower()]
    except (RuntimeError, AttributeError):
        return ["unknown"]


def _close(key: int) -> None:
    _, slots = _known.pop(key, (None, ()))
    for slot in slots:
        if slot >= 0:
            _core.close_group(slot)
            _device_slots.discard(slot)


def register_new(created_ns: int) -> None:
    """Groups that only C++ will use never reach a tap, so each is registered when it is made."""
    for group in reversed(list(torch_world().pg_group_ranks)):
        if id(group) in _known:
            break
        if hasattr(group, "size"):  # not the marker that non-members get
            resolve(group, created_ns)


def registered() -> set[int]:
    return {id(group) for group in list(torch_world().pg_group_ranks)}


def close_destroyed(before: set[int]) -> None:
    for key in before - registered():
        _close(key)


def on_device() -> dict[int, "weakref.ref[Any]"]:
    """By slot."""
    return {slots[0]: known for known, slots in list(_known.values()) if slots[0] >= 0 and slots[0] in _device_slots}


def counter(reference: "weakref.ref[Any]") -> int:
    """0 for a group that has gone, and for a backend that does not count."""
    group = reference()
    try:
        return 0 if group is None else int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return 0


def refresh_counters() -> None:
    for reference, slots in list(_known.values()):
        if slots[0] >= 0:
            _core.set_backend_counter(slots[0], counter(reference))
