"""Gives each process group its slot in the journal."""

import os
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from hangdoctor.agent import _core, guard
from hangdoctor.agent.process import registration, session
from hangdoctor.agent.process.session import encode
from hangdoctor.agent.torch import counter_functions, plain_values, worlds
from hangdoctor.journal import launch
from hangdoctor.journal.layout import GROUP_ON_DEVICE, GROUP_SELF_COUNTED, LOST_OPERATIONS

_UNRECORDED = (-1, -1)
_HOST_BACKENDS = {"gloo", "mpi", "fake"}

GENERATION_VARIABLE = "HANGDOCTOR_GENERATION"
"""Set by a process that has been a rank before, so that the peers that it starts count as it does."""
generation = launch.integer(os.environ, GENERATION_VARIABLE) or 0  # of the present world: how often it was made before

# By id, with a weak reference: hashing or holding a group would change what the job sees.
_known: dict[int, tuple["weakref.ref[Any]", tuple[int, int]]] = {}
_device_slots: set[int] = set()
_times_made: dict[tuple[object, ...], int] = {}


def reset_after_fork() -> None:
    _known.clear()
    _device_slots.clear()
    _times_made.clear()


def torch_world() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._world


def intern_members(members: Iterable[int]) -> int:
    """Stores them as [first, count, step] runs, so that a group of any size takes a few bytes."""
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
    if not registration.register_as_rank():
        return _UNRECORDED
    slots = _add(group, created_ns)
    _known[key] = weakref.ref(group, lambda _: _close(key)), slots
    if slots[0] == slots[1] >= 0:
        counter_functions.learn(group, slots[0])
    return slots


def _members(group: Any, world: Any) -> int:
    positions = world.pg_group_ranks.get(group)
    ranks = plain_values.integers(sorted(positions, key=positions.get)) if positions else []
    if ranks is None:
        guard.warn("the ranks of a process group cannot be read; give new_group() a list of integers", LOST_OPERATIONS)
    return intern_members(ranks) if ranks else 0


def _rank_and_size(group: Any) -> tuple[int, int]:
    if alone := worlds.stand_alone(group):
        return alone.membership[1:]
    is_torchs_own = type(group) is sys.modules["torch._C._distributed_c10d"].ProcessGroup  # a subclass is job code
    return (group.rank(), group.size()) if is_torchs_own else (0, 0)


def _count_making(name: str, members: int) -> int:
    """How often it was made before. A name that torch derives from the members comes back with a new group."""
    if not name or name.isdecimal():
        return 0
    key = worlds.own_numbering, generation, name, members
    count = _times_made[key] = _times_made.get(key, -1) + 1
    return count


def _add(group: Any, created_ns: int) -> tuple[int, int]:
    world = torch_world()
    name = str(world.pg_names.get(group, ""))
    label = str(getattr(group, "group_desc", "")) if name else ""
    if alone := worlds.stand_alone(group):
        key, _, size = alone.membership
        # The Flight Recorder cannot tell groups with no name apart, so none of its entries may match this one.
        name, label = name or key, name or key.rpartition("#")[0]
    membership, made_before = alone or (worlds.own_numbering, generation)
    members = intern_members(range(size)) if alone else _members(group, world)
    remade = 0 if alone else _count_making(name, members)  # a stand-alone group is told apart by its store
    slots: list[int] = []
    for backend in _backends(group, world):
        flags = 0 if backend in _HOST_BACKENDS else GROUP_ON_DEVICE
        if slots:  # the group's counter follows its first backend only
            flags |= GROUP_SELF_COUNTED
        fields = [name[:48], label[:48], backend[:16], made_before]
        fields += [None, membership, remade] if membership or remade else []
        if len(encode(fields)) > 190:
            fields[1] = ""
        slots.append(_core.add_group(flags, created_ns, name, members, encode(fields), _rank_and_size(group)))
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
        if hasattr(group, "size"):  # not the placeholder that non-members get
            resolve(group, created_ns)


def registered() -> set[int]:
    return {id(group) for group in list(torch_world().pg_group_ranks)}


def close_destroyed(before: set[int]) -> None:
    for key in before - registered():
        _close(key)


def on_device() -> dict[int, "weakref.ref[Any]"]:
    """The groups that run on a device, by slot."""
    return {slots[0]: known for known, slots in list(_known.values()) if slots[0] >= 0 and slots[0] in _device_slots}


def counter(reference: "weakref.ref[Any]") -> int:
    """The backend's operation counter. 0 if the group is destroyed or its backend has no counter."""
    group = reference()
    try:
        return 0 if group is None else int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return 0


def refresh_counters() -> None:
    for reference, slots in list(_known.values()):
        if slots[0] >= 0:
            _core.set_backend_counter(slots[0], counter(reference))
