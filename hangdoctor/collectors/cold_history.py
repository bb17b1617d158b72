"""Builds the history of a rank that has no agent, from its Flight Recorder and the calls that it is blocked in."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from hangdoctor.collectors.blocked_calls import BlockedCall
from hangdoctor.collectors.recorder_memory import Entry
from hangdoctor.collectors.torch_state import TorchState
from hangdoctor.model import torch_names
from hangdoctor.model.batches import fold_batches
from hangdoctor.model.code import Frame, Frames, Stack
from hangdoctor.model.layers import layer_of
from hangdoctor.model.operations import POINT_TO_POINT, UNNAMED, Group, Operation, OperationState, SetupCall
from hangdoctor.model.snapshot import Process

_SYNCHRONISES = re.compile(r"\.(item|cpu|tolist|numpy|synchronize|wait|nonzero)\(|\.to\(.?cpu")
_RECEIVES = re.compile(r"broadcast|recv")


def _site(process: Process, frames: Frames, known: dict[Frames, int]) -> int:
    if frames and frames not in known:
        known[frames] = len(process.sites) + 1
        process.sites[known[frames]] = frames
    return known.get(frames, 0)


def without_destroyed_groups(histories: list[list[Entry]]) -> list[list[Entry]]:
    """A name comes back after destroy_process_group. Only a rank that has used the new group shows that, so
    its peers' entries are of the old one if they begin before that rank's first use of the new."""
    runs: list[dict[tuple[str, str], list[Entry]]] = [{} for _ in histories]
    renewed: list[set[tuple[str, str]]] = [set() for _ in histories]
    renewed_ns: dict[tuple[str, str], int] = {}
    for latest, own, entries in zip(runs, renewed, histories, strict=True):
        for entry in entries:
            key = entry.group, entry.name.partition(":")[0]
            if (run := latest.get(key)) and run[-1].group_serial != entry.group_serial:
                del latest[key]
                own.add(key)
                renewed_ns[key] = entry.created_ns
            latest.setdefault(key, []).append(entry)

    return [
        [
            entry
            for key, run in latest.items()
            if key in own or run[0].created_ns > renewed_ns.get(key, 0)
            for entry in run
        ]
        for latest, own in zip(runs, renewed, strict=True)
    ]


def add_recorded(process: Process, entries: list[Entry]) -> None:
    """The entries come oldest first."""
    by_name: dict[str, list[Group]] = {}
    for group in process.groups:
        by_name.setdefault(group.name, []).append(group)
    operations = []
    sites: dict[Frames, int] = {}
    for entry in (entry for entry in entries if entry.group in by_name):
        on_host = entry.name.startswith("gloo:")
        group = min(by_name[entry.group], key=lambda group: group.on_device == on_host)
        (name, peer), members = torch_names.parse_profiling_name(entry.name), group.members or ()
        state: OperationState = "finished" if entry.retired else "issued"
        operation = Operation(name, group.id, entry.seq or None, state, entry.created_ns)
        operation.from_python, operation.awaited = False, True
        operation.inputs, operation.outputs, operation.batch = entry.inputs, entry.outputs, entry.p2p_seq
        operation.peer = members[peer] if peer is not None and peer < len(members) else None
        operation.site, operation.thread = _site(process, entry.frames, sites), entry.thread
        operation.timeout_s = entry.timeout_ms / 1000 if group.on_device and not entry.retired else 0.0
        if not operation.counted_apart:
            group.issued = entry.seq
        group.label, group.numbering = entry.label, "recorder"
        operations.append(operation)
    process.operations = fold_batches(operations)
    names = {stack.thread: stack.name for stack in process.stacks}
    for operation in process.operations:
        operation.seq = None if operation.counted_apart else operation.seq
        operation.thread_name = names.get(operation.thread, "")


def _append(process: Process, operation: Operation, stack: Stack) -> None:
    operation.site, operation.thread, operation.thread_name = _site(process, stack.frames, {}), stack.thread, stack.name
    process.operations.append(operation)


def add_blocked(process: Process, stack: Stack, call: BlockedCall, since_ns: int, has_recorder: bool) -> None:
    """The recorder has no root or splits, and on gloo no send or receive."""
    ids = [group.id for group in call.groups]
    own = [op for op in process.operations if op.thread == stack.thread][-1:]
    recorded = next((op for op in own if op.state == "issued" and (op.group in ids or not ids)), None)
    if recorded:
        recorded.recorded_as = recorded.name if recorded.name != call.name else ""
        recorded.name, recorded.state, recorded.peer, recorded.tag = call.name, "blocked", call.peer, call.tag
        recorded.input_splits, recorded.output_splits = call.input_splits, call.output_splits
    elif call.groups:
        group = call.groups[0]
        operation = Operation(call.name, group.id, None, "blocked", since_ns, peer=call.peer, tag=call.tag)
        # NCCL's first operation has no entry until its communicator has been created.
        is_first = group.on_device and not group.issued
        if (is_first or not has_recorder) and not operation.counted_apart:
            operation.seq = group.issued = 1
        operation.from_python = False
        _append(process, operation, stack)
    else:
        process.history_unread = True


def may_synchronise(frames: Frames, source_text: Callable[[Frame], str]) -> bool:
    """The thread stands where torch waits for work that was issued earlier."""
    if not frames:
        return False
    if layer_of(frames[0].file) == "torch":
        return "/utils/" not in frames[0].file
    return layer_of(frames[0].file) != "python" and bool(_SYNCHRONISES.search(source_text(frames[0])))


def add_unrecorded_wait(process: Process, stack: Stack, state: TorchState, since_ns: int) -> None:
    """With no recorder, the stack shows only that the rank waits for something that it issued earlier."""
    world = state.world[0]
    in_backward = stack.frames[0].function in ("_engine_run_backward", "backward")
    if world.on_device:
        # Its host runs ahead, so not even a call's name says where its device is. All that counts is who waits.
        is_parked = any(_RECEIVES.search(frame.function) for frame in stack.frames[:6])
        name = "broadcast" if is_parked else UNNAMED
    elif in_backward and len(state.groups) == 1:
        name = "all_reduce"
    else:
        process.history_unread = True
        return
    world.issued = 1
    _append(process, Operation(name, world.id, 1, "blocked", since_ns, from_python=False, awaited=True), stack)


def release_early_links(process: Process, source_text: Callable[[Frame], str]) -> None:
    """The recorder cannot tell a send or receive that is waited for from one that was only posted."""
    last_finished_ns = max((op.entered_ns for op in process.operations if op.state == "finished"), default=0)
    may_wait = any(may_synchronise(stack.frames, source_text) and not stack.has_moved for stack in process.stacks)
    for op in process.operations:
        if op.counted_apart and op.state == "issued" and (op.entered_ns < last_finished_ns or not may_wait):
            op.awaited = False


def add_setup_calls(process: Process, state: TorchState, blocked: SetupCall | None, frames: Frames) -> None:
    """torch's count of groups shows which calls the rank has come through."""
    members = {group.name: group.members for group in process.groups}
    done = SetupCall("init_process_group", "finished", process.started_ns, world_size=process.world_size)
    if state.groups and not (blocked and blocked.name == done.name):
        process.setup_calls.append(done)
    for counter in range(1, state.group_count):
        if not (blocked and blocked.counter == counter):
            made = replace(done, name="new_group", entered_ns=done.entered_ns + counter, world_size=None)
            process.setup_calls.append(replace(made, counter=counter, members=members.get(str(counter))))
    if blocked:
        blocked.site, blocked.world_size = _site(process, frames, {}), blocked.world_size or process.world_size
        process.setup_calls.append(blocked)


def credit_unseen_partners(ranks: list[Process]) -> None:
    """Where one rank is seen sending or receiving off the record, any other that runs may be its partner."""

    def uses_links(process: Process) -> bool:
        frames = (frame for stack in process.stacks for frame in (*stack.frames[:1], *stack.earlier))
        return bool(process.communicated_ns) and any(frame.function in POINT_TO_POINT for frame in frames)

    for process in ranks if any(map(uses_links, ranks)) else ():
        main = process.thread_of(None)
        if main and main.has_run:
            process.communicated_ns = process.observed_ns
