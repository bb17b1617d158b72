"""Python stacks from outside the process, through py-spy. The process is never paused."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import sysconfig
from typing import NamedTuple

import msgspec

from hangdoctor.collectors.deadline import Unavailable
from hangdoctor.collectors.proc import permissions, procfs
from hangdoctor.model.code import Stack
from hangdoctor.readers.pyspy_json import DumpedThread
from hangdoctor.readers.pyspy_json import Local as Local

_ATTEMPTS = 3  # without a pause, a running thread can change its stack during the read
_LOOKS_AT_THE_GIL, _LOOK_S = 3, 1.0
_THREAD_STARTS = ("<module>", "_run_module_as_main", "_bootstrap")


class StackWithLocals(NamedTuple):
    stack: Stack
    locals: list[dict[str, Local]]
    """One for each frame. They are the job's data, and stay out of the snapshot."""


def program() -> str:
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    if found := shutil.which("py-spy", path=os.pathsep.join(folders)):
        return found
    raise Unavailable("py-spy is not installed; run `pip install py-spy`")


def failure(tool: str, output: bytes) -> Unavailable:
    message = output.decode(errors="replace").strip()
    if "permission denied" in message.lower() or "not permitted" in message.lower():
        return permissions.denied()
    return Unavailable(f"{tool} failed: {message.partition(chr(10))[0][:200]}")


def _may_be_cut_short(stack: Stack) -> bool:
    """A generator that yields during the read loses the link to its callers."""
    return stack.holds_gil and bool(stack.frames) and stack.frames[-1].function not in _THREAD_STARTS


def _dump(pid: int, seconds: float, *flags: str) -> list[StackWithLocals]:
    command = [program(), "dump", "--nonblocking", "--json", *flags, "--pid", str(pid)]
    dump: list[StackWithLocals] | None = None
    for _ in range(_ATTEMPTS):
        try:
            done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise Unavailable(f"py-spy took more than {seconds:g} s") from None
        if done.returncode == 0:
            tids = procfs.host_thread_ids(pid)
            dump = [_stack(thread, pid, tids) for thread in msgspec.json.decode(done.stdout, type=list[DumpedThread])]
            if not any(_may_be_cut_short(stack) for stack, _ in dump):
                break
    if dump is None:
        raise failure("py-spy", done.stderr + done.stdout)
    return dump


def read_stacks(pid: int, seconds: float) -> list[Stack]:
    return [stack for stack, _ in _dump(pid, seconds)]


def read_stacks_with_locals(pid: int, seconds: float) -> list[StackWithLocals]:
    return _dump(pid, seconds, "--locals")


def shares_gil(pid: int, stacks: list[Stack]) -> bool:
    """An agent is also silent while many threads compete for the GIL. Then it changes hands, or other threads move."""
    holders, places = {s.thread for s in stacks if s.holds_gil}, {s.thread: s.frames for s in stacks if not s.holds_gil}
    with contextlib.suppress(Unavailable):
        for _ in range(_LOOKS_AT_THE_GIL if holders else 0):
            later = read_stacks(pid, _LOOK_S)
            holders |= {stack.thread for stack in later if stack.holds_gil}
            if len(holders) > 1 or any(places.get(stack.thread, stack.frames) != stack.frames for stack in later):
                return True
    return False


def _stack(thread: DumpedThread, pid: int, tids: dict[int, int]) -> StackWithLocals:
    name, tid = thread.thread_name or "", tids.get(thread.os_thread_id or 0, thread.os_thread_id)
    is_main = tid == pid or (name == "MainThread" and tid not in tids.values())
    stack = Stack(
        thread.thread_id,
        thread.plain_frames,
        name,
        pid if is_main else tid,
        is_main=is_main,
        holds_gil=thread.owns_gil,
        source="py-spy",
    )
    return StackWithLocals(stack, [{local.name: local for local in frame.locals or ()} for frame in thread.frames])


def native_frames(output: bytes) -> dict[int, list[str]]:
    """From `py-spy dump --native`: by thread, the frames above the innermost one in Python."""
    try:
        threads = msgspec.json.decode(output, type=list[DumpedThread])
    except msgspec.DecodeError:
        raise failure("py-spy", output) from None
    return {
        thread.os_thread_id or 0: [
            f"{frame.name} from /{frame.module}" for frame in itertools.takewhile(lambda f: f.module, thread.frames)
        ]
        for thread in threads
    }
