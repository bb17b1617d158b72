"""Compares the stacks that py-spy or faulthandler printed. One look shows who waits, and not for how long."""

import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.from_logs.names import at_most, location, name_writers, pids_of, ranks_of
from hangdoctor.model.code import Frame, Frames, Stack
from hangdoctor.model.diagnosis import Finding, OperationSummary
from hangdoctor.model.layers import is_own_code, layer_of, user_frame
from hangdoctor.model.logs import Logs, StackDump, Writer

_CALL = re.compile(
    r"(all_(gather|reduce|to_all)|reduce_scatter|broadcast|gather|scatter)\w*|reduce|i?send|i?recv|(monitored_)?barrier"
    r"|init_process_group|new_group"
)
_AWAITS_COMMAND = ("broadcast", "recv", "irecv", "scatter")
_NO_RANK = re.compile(
    r"torch/distributed/(run|launch|launcher/api)\.py|/utils/data/_utils/worker\.py|_inductor/compile_worker/"
    r"|multiprocessing/resource_tracker\.py|torch/multiprocessing/spawn\.py:join"
)
_SHARED_LOCKS = ("multiprocessing/synchronize.py", "file_baton.py")
_LOADER = "its DataLoader"
_MAX_COHORTS = 6


class _Look(NamedTuple):
    writer: Writer
    stack: Stack
    call: str
    """Empty outside communication."""
    has_worker: bool
    """Another thread is in the job's own code or in torch, where it may wait for a peer."""

    @property
    def frame(self) -> Frame | None:
        return user_frame(tuple(frame for frame in self.stack.frames if not _is_standard(frame)))


def _is_standard(frame: Frame) -> bool:
    """py-spy shortens a path to the name under which it is imported."""
    package = frame.file.partition("/")[0].removesuffix(".py")
    return layer_of(frame.file) == "python" or package in sys.stdlib_module_names


def collective_in(frames: Frames) -> str:
    """The function of torch.distributed that the application's innermost call led to."""
    names = []
    for frame in frames:
        if is_own_code(frame) and not _is_standard(frame):
            break
        if frame.file.endswith("distributed_c10d.py") and _CALL.fullmatch(frame.function):
            names.append(frame.function)
    return names[0] if names else ""


def _look(dump: StackDump) -> _Look:
    """Autograd calls collectives on a thread of its own, while the main thread only waits in backward."""
    stacks = sorted((stack for stack in dump.stacks if stack.frames), key=lambda stack: not stack.is_main)
    has_worker = any(not _is_standard(stack.frames[0]) for stack in stacks[1:])
    looks = [_Look(dump.writer, stack, collective_in(stack.frames), has_worker) for stack in stacks]
    return next((look for look in looks if look.call), looks[0])


def _looks(logs: Logs) -> list[_Look]:
    looks = (_look(dump) for dump in logs.stack_dumps if any(stack.frames for stack in dump.stacks))
    return [look for look in looks if not any(_NO_RANK.search(f"{f.file}:{f.function}") for f in look.stack.frames)]


def _wait(look: _Look) -> str:
    """What blocks it on the host. At any other line, it may wait for its device or for a peer."""
    frames = look.stack.frames
    if any(frame.file.endswith("utils/data/dataloader.py") for frame in frames[:8]) and _is_standard(frames[0]):
        return _LOADER
    if not _is_standard(frames[0]) or any(frame.file.endswith(_SHARED_LOCKS) for frame in frames[:4]):
        return ""
    outermost = next((i for i, frame in enumerate(frames) if not _is_standard(frame)), len(frames)) - 1
    caller = frames[outermost + 1 :][:1]
    if any(layer_of(frame.file) == "torch" for frame in caller) or look.frame is None:
        return ""
    is_blocked = re.search(r"wait|select|^get$|recv|poll|join|readinto|^read$|accept", frames[0].function)
    return f"{frames[outermost].function} in {frames[outermost].file.rpartition('/')[2]}" if is_blocked else ""


def _cohorts(looks: list[_Look]) -> list[list[_Look]]:
    cohorts: dict[object, list[_Look]] = {}
    for look in looks:
        cohorts.setdefault((look.call, look.frame, _wait(look), look.stack.is_main), []).append(look)
    return sorted(cohorts.values(), key=lambda cohort: bool(cohort[0].call))


def _describe(cohort: list[_Look]) -> str:
    first, is_one = cohort[0], len(cohort) == 1
    who = name_writers(look.writer for look in cohort)
    if not is_one and not all(look.writer.pid or look.writer.rank is not None for look in cohort):
        who = f"{len(cohort)} processes"
    doing = f"in {first.call}" if first.call else f"waiting for {_wait(first)}" if _wait(first) else "in no collective"
    thread = first.stack.name or first.stack.tid or first.stack.thread
    side = "" if first.stack.is_main else f", on thread {thread}" if is_one else ", on a thread other than the main one"
    return words.sentence(f"{who}: {doing}{side}, at {words.place(first.frame or first.stack.frames[0])}")


def observe(logs: Logs) -> Iterator[str]:
    yield from at_most(_MAX_COHORTS, map(_describe, _cohorts(_looks(logs))), "different stack")


def _functions(look: _Look) -> set[tuple[str, str]]:
    return {(f.file, f.function) for f in look.stack.frames if is_own_code(f) and not _is_standard(f)}


def find(logs: Logs) -> Finding | None:
    looks = _looks(logs)
    inside, outside = [look for look in looks if look.call], [look for look in looks if not look.call]
    if len(outside) != 1 or not inside or logs.is_truncated or logs.is_deduplicated:
        return None
    (odd,), wait = outside, _wait(outside[0])
    is_same_program = any(_functions(odd) & _functions(look) for look in inside)
    is_seen_twice = odd.writer.pid and any(look.writer.pid == odd.writer.pid for look in inside)
    # A server's ranks wait in a broadcast for one that waits for a request.
    may_be_idle = all(look.call.startswith(_AWAITS_COMMAND) for look in inside)
    is_excused = wait != _LOADER and (may_be_idle or odd.has_worker)
    if not wait or not odd.stack.is_main or not is_same_program or is_seen_twice or is_excused:
        return None
    calls = dict.fromkeys(look.call for look in inside)
    return Finding(
        kind="absent",
        confidence="possible",
        culprits=ranks_of([odd.writer]),
        culprit_pids=pids_of([odd.writer]),
        waiting=ranks_of(look.writer for look in inside),
        operations=[
            OperationSummary(call, None, None, ranks_of(look.writer for look in inside if look.call == call))
            for call in calls
        ],
        locations=[location(odd.writer, odd.frame)] if odd.frame else [],
        headline=f"of {len(looks)} processes, {name_writers([odd.writer])} alone is outside communication, "
        f"and waits for {wait}",
        evidence=["One look does not tell a hang from a slow step, and a process that was not dumped may matter too."],
        advice=[
            "Dump its DataLoader workers as well, or try num_workers=0."
            if wait == _LOADER
            else "Find out what should have ended that wait."
        ],
    )
