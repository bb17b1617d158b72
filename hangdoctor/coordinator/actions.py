"""What the coordinator does about an incident: the bundle first, then the report, then the user's actions."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Protocol

import psutil

from hangdoctor.bundle import retention
from hangdoctor.bundle.writer import replace_bundle, write_bundle
from hangdoctor.collectors.deadline import Unavailable, gather, wait_until
from hangdoctor.coordinator.incident import Incident
from hangdoctor.journal import places

HOOK_S = 60.0
_WRITE_S = 20.0
_GRACE_S = 3.0


class Renderer(Protocol):
    def report(self, incident: Incident, bundle: Path | None) -> str: ...
    def summary(self, incident: Incident) -> str: ...
    def line(self, message: str) -> str: ...


class Voice:
    """Speaks on stderr from a thread of its own, since the job may have filled that pipe."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._queue: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        threading.Thread(target=self._speak, daemon=True).start()

    def _speak(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, threading.Event):
                item.set()
                continue
            content = item.encode(sys.stderr.encoding if sys.stderr else "utf-8", "backslashreplace")
            with contextlib.suppress(OSError):
                while content:
                    content = content[os.write(2, content) :]

    def say(self, message: str) -> None:
        self._queue.put(self._renderer.line(message))

    def report(self, incident: Incident, bundle: Path | None) -> None:
        self._queue.put(self._renderer.report(incident, bundle))

    def finish(self, seconds: float = 1.0) -> None:
        spoken = threading.Event()
        self._queue.put(spoken)
        spoken.wait(seconds)


def save(incident: Incident, out: str, summary: str, output: str, say: Callable[[str], None]) -> Path | None:
    """The job may hang because the very file system that holds `out` does."""

    def write_to(folder: Callable[[], str]) -> Path | Unavailable:
        return gather({0: lambda: write_bundle(Path(folder()), *incident, summary, output)}, _WRITE_S)[0]

    spare = os.path.join(tempfile.gettempdir(), f"hangdoctor-out-{os.geteuid()}")
    for name, folder in ((out, lambda: out), (spare, lambda: places.make_private_folder(spare))):
        written = write_to(folder)
        if isinstance(written, Path):
            gather({0: partial(retention.prune_beside, written)}, 2)
            return written
        say(f"cannot write a bundle to {name} ({written}); choose another folder with --out")
    return None


def save_again(incident: Incident, bundle: Path, summary: str, output: str, say: Callable[[str], None]) -> None:
    failure = gather({0: lambda: replace_bundle(bundle, *incident, summary, output)}, _WRITE_S)[0]
    if isinstance(failure, Unavailable):
        say(f"cannot add to {bundle} ({failure}); it keeps the evidence from before")


def start_hook(command: str, bundle: Path) -> "subprocess.Popen[bytes]":
    """The path goes in as an argument, never as part of the shell's text."""
    return subprocess.Popen(
        ["/bin/sh", "-c", f'{command.strip()} "$1"', "sh", str(bundle)],
        stdin=subprocess.DEVNULL,
        stdout=2,
        env={**os.environ, "HANGDOCTOR_BUNDLE": str(bundle)},
    )


def wait_for_hooks(hooks: "list[subprocess.Popen[bytes]]", say: Callable[[str], None]) -> None:
    deadline = time.monotonic() + HOOK_S
    while hooks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if status := hooks.pop().wait(max(0, deadline - time.monotonic())):
                say(f"the --on-hang-exec command exited with status {status}")


def end_processes(pids: Iterable[int]) -> None:
    """These and their descendants: asks first, then kills."""
    doomed: dict[int, psutil.Process] = {}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            doomed |= {member.pid: member for member in (process, *process.children(recursive=True))}
    doomed.pop(os.getpid(), None)

    def send(*signals: signal.Signals) -> None:
        for process in doomed.values():
            for number in signals:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)

    def is_running(process: psutil.Process) -> bool:
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        send(*signals)
        wait_until(lambda: not any(map(is_running, doomed.values())), _GRACE_S)
