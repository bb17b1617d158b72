"""Finds the processes at the other end of a pipe, a socket or a file lock."""

import contextlib
import os
import stat
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import psutil

from hangdoctor.model.conditions import Holder
from hangdoctor.readers.masking import mask_command

_MAX_HOLDERS = 8
_MAX_COMMAND = 80


def holders(pids: list[int]) -> tuple[Holder, ...]:
    found = []
    for pid in list(dict.fromkeys(pids))[:_MAX_HOLDERS]:
        with contextlib.suppress(psutil.Error):
            program, *arguments = mask_command(psutil.Process(pid).cmdline()) or ["?"]
            found.append(Holder(pid, " ".join([os.path.basename(program), *arguments])[:_MAX_COMMAND]))
    return tuple(found)


class OpenFiles:
    """Every descriptor on the host that this user may see. Scanned once, and only if somebody asks."""

    def __init__(self, pids: Iterable[int] = ()) -> None:
        """With `pids`, only the descriptors of those processes."""
        self._pids = set(pids)

    @cached_property
    def _descriptors(self) -> dict[str, list[tuple[int, str]]]:
        found: dict[str, list[tuple[int, str]]] = {}
        for pid in self._pids or psutil.pids():
            with contextlib.suppress(OSError):
                for entry in list(os.scandir(f"/proc/{pid}/fd")):
                    with contextlib.suppress(OSError):
                        found.setdefault(os.readlink(entry.path), []).append((pid, entry.path))
        return found

    def pipe_ends(self, target: str, reading: bool) -> list[int]:
        pids = []
        for pid, link in self._descriptors.get(target, ()):
            with contextlib.suppress(OSError):  # the link's mode tells how the file was opened
                if os.lstat(link).st_mode & (stat.S_IRUSR if reading else stat.S_IWUSR):
                    pids.append(pid)
        return pids

    def socket_peer(self, pid: int, descriptor: int) -> tuple[str, list[int]]:
        own = next((c for c in psutil.Process(pid).net_connections("all") if c.fd == descriptor), None)
        if own is None or isinstance(own.laddr, str):
            return f"Unix socket {own.laddr if own else ''}".strip(), []
        if not own.raddr:
            return "listening at {}:{}".format(*own.laddr), []
        peers = [c.pid for c in psutil.net_connections() if c.pid and (c.laddr, c.raddr) == (own.raddr, own.laddr)]
        return "to {}:{}".format(*own.raddr), peers

    def lock_owners(self, target: str) -> list[int]:
        pids = []
        for pid, link in self._descriptors.get(target, ()):
            with contextlib.suppress(OSError):
                if "\nlock:" in Path(link.replace("/fd/", "/fdinfo/")).read_text():
                    pids.append(pid)
        return pids
