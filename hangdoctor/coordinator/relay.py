"""Copies the job's output on its way to a terminal or a pipe, and keeps the end of it for the bundle.

The relay is a process of its own that does nothing else, so neither a stuck coordinator nor a killed
`run` can hold up the job's output. Output to a file is not relayed: its end is read from the file.
"""

import contextlib
import fcntl
import os
import select
import signal
import socket
import stat
import termios
import threading
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

from hangdoctor.collectors.output_tail import RELAYED, TAIL_BYTES
from hangdoctor.coordinator import run_link
from hangdoctor.journal import places

FLUSH = b"flush"
_FLUSH_S = 2.0
_SAME_MOMENT_S = 0.05


class Channel(NamedTuple):
    targets: list[int]
    """The job's descriptors that lead here: 1, 2, or both if they were one, so that their order holds."""
    source: int
    job_end: int
    is_terminal: bool


def _terminal_like(target: int) -> tuple[int, int]:
    source, job_end = os.openpty()
    modes = termios.tcgetattr(target)
    modes[1] &= ~termios.OPOST  # the real terminal does that
    termios.tcsetattr(job_end, termios.TCSANOW, modes)
    copy_size(target, source)
    return source, job_end


def copy_size(terminal: int, to: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(to, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))


def open_channels() -> tuple[list[Channel], dict[str, int]]:
    """Also returns the files that the job writes to directly, with their present sizes."""
    channels: dict[tuple[int, int], Channel] = {}
    files = {}
    for target in (1, 2):
        with contextlib.suppress(OSError, termios.error):
            found = os.fstat(target)
            key, is_terminal = (found.st_dev, found.st_ino), os.isatty(target)
            if key in channels:
                channels[key].targets.append(target)
            elif stat.S_ISREG(found.st_mode):
                files[os.readlink(f"/proc/self/fd/{target}")] = found.st_size
            elif is_terminal or not stat.S_ISCHR(found.st_mode):
                channels[key] = Channel([target], *(_terminal_like(target) if is_terminal else os.pipe()), is_terminal)
    return list(channels.values()), files


class _Tail:
    def __init__(self, folder: Path) -> None:
        self._previous, self._latest = (folder / name for name in RELAYED)
        self._lock, self._size = threading.Lock(), 0
        self._file: int | None = None

    def keep(self, content: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._file is not None and self._size >= TAIL_BYTES:
                os.close(self._file)
                self._file = None
                self._latest.replace(self._previous)
            if self._file is None:
                self._file, self._size = places.create_private(str(self._latest)), 0
            self._size += os.write(self._file, content)


class _Pump(threading.Thread):
    def __init__(self, channel: Channel, tail: _Tail) -> None:
        super().__init__()
        self._channel, self._tail, self._holds_output = channel, tail, False

    def run(self) -> None:
        source, target = self._channel.source, self._channel.targets[0]
        with contextlib.suppress(OSError):  # the job closed its terminal, or the reader has gone
            while select.select([source], [], []):
                self._holds_output = True
                if not (content := os.read(source, 1 << 16)):
                    break
                self._tail.keep(content)
                while content:
                    select.select([], [target], [])
                    with contextlib.suppress(BlockingIOError):
                        content = content[os.write(target, content) :]
                self._holds_output = False
        # Each side now sees the other's end, as it would without us.
        with contextlib.suppress(OSError):
            null = os.open(os.devnull, os.O_RDWR)
            for descriptor in (source, *self._channel.targets):
                os.dup2(null, descriptor)

    def is_drained(self) -> bool:
        return not self.is_alive() or not (select.select([self._channel.source], [], [], 0)[0] or self._holds_output)


def serve(channels: list[Channel], folder: Path, link: socket.socket) -> NoReturn:
    """Runs in a forked child, with the signals that `run` forwards blocked."""
    try:
        kept = sorted({link.fileno(), *(fd for channel in channels for fd in (channel.source, *channel.targets))})
        for low, high in zip([-1, *kept], [*kept, os.sysconf("SC_OPEN_MAX")], strict=True):
            if low + 1 < high:
                os.closerange(low + 1, high)
        tail = _Tail(folder)
        pumps = [_Pump(channel, tail) for channel in channels]
        for pump in pumps:
            pump.start()
        while question := link.recv(64):
            if question == FLUSH:
                deadline = time.monotonic() + _FLUSH_S
                while time.monotonic() < deadline and not all(pump.is_drained() for pump in pumps):
                    time.sleep(0.005)
                run_link.send(link, FLUSH)
            else:  # whether this signal came here too, and so went to the whole process group
                run_link.send(link, b"yes" if signal.sigtimedwait([int(question)], _SAME_MOMENT_S) else b"no")
        for pump in pumps:
            pump.join()
    finally:
        os._exit(0)
