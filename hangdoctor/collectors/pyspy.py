"""Python stacks from outside the process, through py-spy. The process is never paused."""

import os
import shutil
import subprocess
import sys
import sysconfig

import msgspec

from hangdoctor.collectors.deadline import Unavailable
from hangdoctor.model.code import Frame, Stack

_ATTEMPTS = 2  # without a pause, a running thread can tear the read


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Thread(msgspec.Struct):
    thread_id: int
    frames: list[_Frame]
    thread_name: str | None = None
    os_thread_id: int | None = None
    owns_gil: bool = False


def _program() -> str:
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    if found := shutil.which("py-spy", path=os.pathsep.join(folders)):
        return found
    raise Unavailable("py-spy is not installed")


def read_stacks(pid: int, seconds: float) -> list[Stack]:
    command = [_program(), "dump", "--nonblocking", "--json", "--pid", str(pid)]
    for _ in range(_ATTEMPTS):
        try:
            done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise Unavailable(f"py-spy took more than {seconds:g} s") from None
        if done.returncode == 0:
            return [_stack(thread, pid) for thread in msgspec.json.decode(done.stdout, type=list[_Thread])]
    complaint = (done.stderr + done.stdout).decode(errors="replace").strip()
    if "permission denied" in complaint.lower() or "not permitted" in complaint.lower():
        raise Unavailable("ptrace is not allowed; in a container, add the SYS_PTRACE capability")
    raise Unavailable(f"py-spy failed: {complaint.partition(chr(10))[0][:200]}")


def _stack(thread: _Thread, pid: int) -> Stack:
    name = thread.thread_name or ""
    return Stack(
        thread.thread_id,
        # Every other source has plain function names, where py-spy has `Class.method`.
        tuple(Frame(frame.filename, frame.line, frame.name.rpartition(".")[2]) for frame in thread.frames),
        name,
        thread.os_thread_id,
        is_main=thread.os_thread_id == pid or name == "MainThread",
        holds_gil=thread.owns_gil,
        source="py-spy",
    )
