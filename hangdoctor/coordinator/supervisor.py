"""`hangdoctor run`: starts the job, its coordinator and the output relay, and otherwise stands aside."""

import contextlib
import os
import resource
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import msgspec

from hangdoctor.coordinator import relay, run_link
from hangdoctor.coordinator.actions import HOOK_S
from hangdoctor.journal import coordinator_process, places

ENDED_BY_HANGDOCTOR = 3

_STOP_REQUESTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_FORWARDED = {
    *_STOP_REQUESTS,
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGABRT, signal.SIGXCPU),
    *(signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_LAST_REPORT_S = 10.0
_JOINT_REPORT_S = 50.0


class Supervisor:
    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = options
        self.folder = Path(places.make_job_folder(f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"))
        try:
            lock = coordinator_process.take_lock(str(self.folder))
        except OSError:
            self._remove_folder()
            raise
        assert lock is not None, "the folder is new"
        self._lock = lock
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._channels, self._files = relay.open_channels()

    def _remove_folder(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        places.remove_job_folder(str(self.folder))

    def _start_relay(self) -> socket.socket:
        ours, theirs = run_link.make_pair()
        if os.fork() == 0:
            os.close(self._lock)
            relay.serve(self._channels, self.folder, theirs)
        theirs.close()
        return ours

    def _start_coordinator(self) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        (ours, theirs), lock = run_link.make_pair(), self._lock
        coordinator = subprocess.Popen(
            [*coordinator_process.command(str(self.folder), lock), "--link", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=coordinator_process.environment(),
            pass_fds=[lock, theirs.fileno()],
            start_new_session=True,
        )
        os.close(lock)
        theirs.close()
        return coordinator, ours

    def _start_job(self, command: Sequence[str]) -> int:
        environment = {**os.environ, "HANGDOCTOR": "1", places.FOLDER_VARIABLE: str(self.folder)}
        environment["HANGDOCTOR_FLAGS"] = msgspec.json.encode(self._options).decode()  # for a plugin to hand on
        redirections = [(os.POSIX_SPAWN_DUP2, c.job_end, target) for c in self._channels for target in c.targets]
        return os.posix_spawnp(
            command[0],
            list(command),
            environment,
            file_actions=redirections,
            setsigmask=self._mask,
            setsigdef=_IGNORED_BY_PYTHON,
        )

    def _forward(self, number: int, pid: int, relay_link: socket.socket) -> None:
        """A signal to the process group, such as Ctrl-C, has reached the job already."""
        terminals = [channel for channel in self._channels if channel.is_terminal and number == signal.SIGWINCH]
        for channel in terminals:
            relay.copy_size(channel.targets[0], channel.source)
        _drain(relay_link)
        run_link.send(relay_link, b"%d" % number)
        if run_link.receive(relay_link, 0.5) != b"yes" or terminals:
            os.kill(pid, number)
        if number == signal.SIGTSTP:
            _take_default_action(number)

    def _wait(self, pid: int, relay_link: socket.socket, coordinator_link: socket.socket) -> int:
        while True:
            number = signal.sigwait(_AWAITED)
            if number in _STOP_REQUESTS:
                run_link.send(coordinator_link, run_link.INTERRUPTED + b"%d" % (time.time_ns() - 200_000_000))
            if number != signal.SIGCHLD:
                self._forward(number, pid, relay_link)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return status

    def _hear_last_report(self, coordinator: "subprocess.Popen[bytes]", link: socket.socket) -> set[bytes]:
        run_link.send(link, run_link.ENDED)
        deadline = time.monotonic() + _LAST_REPORT_S + (HOOK_S if "on_hang_exec" in self._options else 0)
        heard: set[bytes] = set()
        while heard.isdisjoint([run_link.SETTLED, run_link.GONE]) and time.monotonic() < deadline:
            if (message := run_link.receive(link, 0.1)) is not None:
                deadline += _JOINT_REPORT_S if message == run_link.JOINING and message not in heard else 0
                heard.add(message)
            elif signal.sigtimedwait(_STOP_REQUESTS, 0) or _is_stopped(coordinator.pid):
                break
        if run_link.SETTLED not in heard and self.folder.exists():
            _say(f"the coordinator did not finish; to see its evidence, run: hangdoctor analyze {self.folder}")
        return heard

    def run(self, command: Sequence[str]) -> int:
        """Returns the job's exit status, or minus the signal that ended it. Raises OSError if it cannot start."""
        relay_link = self._start_relay()
        try:
            pid = self._start_job(command)
        except OSError:
            self._remove_folder()
            raise
        finally:
            _close(channel.job_end for channel in self._channels)
            _close(channel.source for channel in self._channels if not channel.is_terminal)
        coordinator, link = self._start_coordinator()
        run_link.send(link, msgspec.json.encode(run_link.Plan(pid, dict(self._options), self._files)))
        status = self._wait(pid, relay_link, link)
        _drain(relay_link)
        run_link.send(relay_link, relay.FLUSH)
        run_link.receive(relay_link, 3)
        heard = self._hear_last_report(coordinator, link)
        return ENDED_BY_HANGDOCTOR if run_link.KILLING in heard else os.waitstatus_to_exitcode(status)


def _close(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _drain(link: socket.socket) -> None:
    while run_link.receive(link, 0):
        pass


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"hangdoctor: {message}\n".encode(errors="backslashreplace"))


def _take_default_action(number: int) -> None:
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, [number]))


def run_unwatched(command: Sequence[str], why: str) -> NoReturn:
    """Becomes the job. Raises OSError if it cannot start."""
    _say(f"{why}; the job runs unwatched")
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))


def exit_as(status: int) -> int:
    """Dies of the job's signal, so that the caller sees what it would have seen."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _take_default_action(-status)
    return status if status >= 0 else 128 - status
