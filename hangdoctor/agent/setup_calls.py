"""Records init_process_group, new_group and destroy_process_group."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangdoctor.agent import _core, endings, groups, identity, membership, session
from hangdoctor.agent.imports import replace_everywhere
from hangdoctor.agent.session import encode
from hangdoctor.journal.layout import BOARD_SETUP

Call = dict[str, Any]

_inside: set[int] = set()  # threads in a set-up call; those that it makes in turn are part of it
_calls = 0
_initialised_before = False


def forget() -> None:
    _inside.clear()


def install(c10d: ModuleType) -> None:
    _replace(c10d, "init_process_group", _before_init, _after_init)
    _replace(c10d, "new_group", _before_new_group, _after_new_group)
    _replace(c10d, "_new_group_with_tag", _before_tagged_group, _after_new_group)
    _replace(c10d, "split_group", _before_split_group, _after_new_group)
    _replace(c10d, "destroy_process_group", _before_destroy, _after_destroy)
    if c10d.is_initialized() and membership.take_part():
        _confirm_rank(c10d)
        groups.register_new(0)


def _replace(c10d: ModuleType, name: str, before: Callable[..., Any], after: Callable[[Any, Any], None]) -> None:
    original = getattr(c10d, name, None)
    if original is None:
        return
    replace_everywhere(name, original, functools.update_wrapper(_core.hook(original, before, after), original))


def _begin(name: str, **facts: object) -> Call | None:
    global _calls
    if threading.get_ident() in _inside or not membership.take_part():
        return None
    _calls += 1
    call: Call = {"id": _calls, "name": name, "generation": groups.generation, "state": "blocked", **facts}
    call.update(site=_core.site(), thread=threading.get_ident(), entered_ns=time.time_ns())
    if (error := sys.exc_info()[1]) is not None:
        call["exception"] = endings.note_in_flight(error)
    _core.post(BOARD_SETUP, encode(call))
    _inside.add(threading.get_ident())
    return call


def _end(call: Call, error: BaseException | None) -> None:
    _inside.discard(threading.get_ident())
    call.update(state="finished" if error is None else "failed", finished_ns=time.time_ns())
    _core.post(BOARD_SETUP, encode(call))


def _rendezvous(init_method: object, store: object) -> str:
    """The port or file at which ranks meet. Not the host, which each rank may spell its own way."""
    if store is not None:
        while type(store).__name__ == "PrefixStore":
            store = getattr(store, "underlying_store", None)
        return str(getattr(store, "port", None) or getattr(store, "path", ""))[-120:]
    address = str(init_method or "env://").partition("?")[0]
    if address.startswith("env://"):
        return os.environ.get("MASTER_PORT", "")
    return address.rpartition(":")[2][-120:]


def _before_init(
    backend: object = None,
    init_method: object = None,
    timeout: object = None,
    world_size: object = -1,
    rank: object = -1,
    store: object = None,
    *other: object,
    **options: object,
) -> Call | None:
    if groups.torch_world().default_pg is not None:
        return None  # torch is about to refuse
    groups.generation += _initialised_before
    rendezvous = _rendezvous(init_method, store)
    membership.meet_at(rendezvous)
    if not isinstance(rank, int) or rank < 0:
        rank = identity.integer_variable("RANK")
    if not isinstance(world_size, int) or world_size < 1:
        world_size = identity.integer_variable("WORLD_SIZE")
    call = _begin("init_process_group", world_size=world_size, rendezvous=rendezvous)
    _describe_rank(rank, world_size, rendezvous)
    return call


def _nccl_version() -> str:
    """That of the library which is loaded. Asking starts nothing."""
    if (ask := getattr(sys.modules["torch._C"], "_nccl_version", None)) is None:
        return ""
    return ".".join(str(ask() >> shift & 0xFFFF) for shift in (32, 16, 0))


def _describe_rank(rank: object, world_size: object, rendezvous: str) -> None:
    if current := session.current:
        current.describe(
            rank=rank,
            world_size=world_size,
            world=current.facts.get("world") or rendezvous,
            initialised=True,
            torch=str(sys.modules["torch"].__version__),
            nccl=_nccl_version(),
        )


def _confirm_rank(c10d: ModuleType) -> None:
    global _initialised_before
    _initialised_before = True
    _describe_rank(c10d.get_rank(), c10d.get_world_size(), identity.launcher_world())


def _after_init(call: Call | None, error: BaseException | None) -> None:
    if call is None:
        return
    _end(call, error)
    if error is None:
        _confirm_rank(sys.modules["torch.distributed.distributed_c10d"])
        groups.register_new(call["entered_ns"])
        _core.mark_step()  # tells which GPU is the rank's, also if Python never issues an operation


def _begin_group(ranks: Any, members_only: object, keep_order: bool) -> Call | None:
    world = groups.torch_world()
    if world.default_pg is None or not membership.take_part():
        return None
    if ranks is None:
        ranks = range(world.default_pg.size())
    members = 0
    # Anything else might be an iterator, which torch must find unread.
    if isinstance(ranks, list | tuple | range) or hasattr(ranks, "tolist"):
        listed = ranks.tolist() if hasattr(ranks, "tolist") else list(ranks)
        if isinstance(listed, list) and all(hasattr(rank, "__index__") for rank in listed):
            members = groups.intern_members(map(int, listed if keep_order else sorted(listed)))
    return _begin("new_group", members=members, counter=None if members_only else world.group_count)


def _before_new_group(ranks: object = None, *other: object, **options: object) -> Call | None:
    members_only = other[3] if len(other) > 3 else options.get("use_local_synchronization")
    return _begin_group(ranks, members_only, not options.get("sort_ranks", True))


def _before_tagged_group(ranks: object = None, *other: object, **options: object) -> Call | None:
    return _before_new_group(ranks, *other[1:], **options)


def _before_split_group(*other: object, **options: object) -> Call | None:
    return _begin("split_group")


def _after_new_group(call: Call | None, error: BaseException | None) -> None:
    if call is not None:
        _end(call, error)
        groups.register_new(call["entered_ns"])


def _before_destroy(group: object = None, *other: object, **options: object) -> tuple[Call, set[int]] | None:
    whole = group is None or group is groups.torch_world().default_pg
    groups.refresh_counters()
    call = _begin("destroy_process_group", whole_job=whole)
    return None if call is None else (call, groups.registered())


def _after_destroy(begun: tuple[Call, set[int]] | None, error: BaseException | None) -> None:
    if begun is not None:
        _end(begun[0], error)
        groups.close_destroyed(begun[1])
