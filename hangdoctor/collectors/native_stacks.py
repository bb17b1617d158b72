"""Native stacks. These tools pause the process, so each runs under a deadline, and the process is checked after."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator

from hangdoctor.collectors import procfs, pyspy
from hangdoctor.collectors.deadline import Unavailable, wait_until
from hangdoctor.model.snapshot import Process

NativeStacks = dict[int, list[str]]

_MAX_FRAMES = 40
_MAX_NAME = 120
_THREAD = re.compile(r"TID (\d+):|Thread \d+ \(.*?(?:LWP|process) (\d+)")
_FRAME = re.compile(r"#\d+\s+(?:0x[0-9a-f]+\s*(?:in )?)?(.*)")
_ARGUMENTS = re.compile(r"<[^<>]*>|\([^()]*\)")


def _shorten(name: str) -> str:
    """C++ names run to thousands of characters."""
    while (shorter := _ARGUMENTS.sub("", name)) != name:
        name = shorter
    return re.sub(r"\s+(from|-) \S*/", " in ", " ".join(name.split()))[:_MAX_NAME].strip("- ") or "?"


def _from_debugger(output: bytes) -> NativeStacks:
    stacks: NativeStacks = {}
    frames: list[str] = []
    for line in output.decode(errors="replace").splitlines():
        if thread := _THREAD.match(line):
            frames = stacks[int(thread[1] or thread[2])] = []
        elif frame := _FRAME.match(line):
            frames.append(" " + frame[1])
    return stacks


def _tools(pid: int, has_python: bool) -> Iterator[tuple[list[str], Callable[[bytes], NativeStacks]]]:
    if has_python:
        yield [pyspy.program(), "dump", "--native", "--json", "--pid", str(pid)], pyspy.native_frames
    if shutil.which("eu-stack"):
        yield ["eu-stack", "-m", "-n", str(_MAX_FRAMES), "-p", str(pid)], _from_debugger
    if shutil.which("gdb"):
        settings = ("set auto-load off", "set print frame-arguments none", f"set sysroot /proc/{pid}/root")
        start = ["gdb", "-nx", "-batch", "-readnever", *(f"-iex={setting}" for setting in settings)]
        yield [*start, "-p", str(pid), "-ex", f"thread apply all backtrace {_MAX_FRAMES}"], _from_debugger


def _resume(pid: int) -> None:
    """A debugger attaches with SIGSTOP, which stays behind if the debugger dies at the wrong moment."""

    def state() -> str:
        stat = procfs.read_stat(pid)
        return stat.state if stat else ""

    wait_until(lambda: state() != "t", 1)
    if wait_until(lambda: state() == "T", 0.05):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGCONT)


def _run(pid: int, command: list[str], seconds: float) -> bytes:
    # With a deadline of its own, in case hangdoctor is killed; in a session of its own, away from Ctrl-C and Ctrl-Z.
    backstop = ["timeout", "-k", "1", f"{seconds + 1:g}"] if shutil.which("timeout") else []
    with subprocess.Popen(
        [*backstop, *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "DEBUGINFOD_URLS": ""},
        start_new_session=True,
    ) as tool:
        try:
            output, errors = tool.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            raise Unavailable(f"{os.path.basename(command[0])} took more than {seconds:g} s") from None
        finally:
            if tool.poll() is None:
                os.killpg(tool.pid, signal.SIGKILL)
                tool.wait()
            _resume(pid)
    if not output.strip():
        raise pyspy.failure(os.path.basename(command[0]), errors)
    return output


def _read(pid: int, has_python: bool, seconds: float) -> NativeStacks:
    """Tries each tool in turn, while there is time."""
    deadline, failures = time.monotonic() + seconds, []
    for command, parse in _tools(pid, has_python):
        try:
            if (left_s := round(deadline - time.monotonic(), 1)) > 0 and (stacks := parse(_run(pid, command, left_s))):
                return stacks
        except Unavailable as error:
            failures.append(error)
    raise Unavailable(
        "; ".join(dict.fromkeys(map(str, failures))) or "neither eu-stack nor gdb could read them; install elfutils"
    )


def add_native_stacks(process: Process, has_python: bool, seconds: float) -> None:
    stat = procfs.read_stat(process.pid)
    if stat is None or procfs.stopped_by(process.pid, stat):
        raise Unavailable("it is stopped or gone, and is left as it is")
    if any(thread.state == "D" for thread in process.threads):
        raise Unavailable("a thread is in uninterruptible sleep, so the process cannot be paused safely")
    stacks = _read(process.pid, has_python, seconds)
    ours = procfs.host_thread_ids(process.pid)
    by_tid = {tid if tid in ours.values() else ours.get(tid): frames for tid, frames in stacks.items()}
    for thread in process.threads:
        thread.native_frames = tuple(map(_shorten, by_tid.get(thread.tid, [])[:_MAX_FRAMES]))
