"""Finds the jobs on this host, and the processes of each, from /proc alone."""

import contextlib
import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial

import psutil
from networkx.utils import UnionFind

from hangdoctor.collectors import procfs, rank_clues
from hangdoctor.collectors.deadline import gather
from hangdoctor.collectors.symbols import mapped_files
from hangdoctor.journal import places

_SCAN_S = 2.0
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_NOT_A_JOB = ("sh", "bash", "dash", "zsh", "fish", "timeout", "sudo", "tee", "time", "env")


@dataclass
class Seen:
    pid: int
    stat: procfs.Stat
    command: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    """Whole and unmasked, so it never enters a snapshot as it is."""
    has_python: bool = False
    has_torch: bool = False
    has_agent: bool = False
    is_readable: bool = False

    @property
    def program(self) -> str:
        return os.path.basename(self.command[0]) if self.command else self.stat.name

    @property
    def is_launcher(self) -> bool:
        return any(os.path.basename(argument) in _LAUNCHERS for argument in self.command[:4])

    @property
    def may_be_rank(self) -> bool:
        if self.is_launcher or self.program in _NOT_A_JOB:
            return False
        has_clue = rank_clues.from_environment(self.environment) or rank_clues.title_axes(self.command) is not None
        return self.has_torch or bool(has_clue)

    @property
    def script(self) -> str | None:
        return next((argument for argument in self.command[1:] if argument.endswith(".py")), None)


def _look_at(seen: Seen) -> None:
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(seen.pid)
        seen.command = [argument for argument in process.cmdline() if argument]
        seen.has_python = "python" in seen.program
        seen.environment = process.environ()
        files = mapped_files(seen.pid, "/")
        seen.has_python = any(name.startswith(("libpython3", "python")) for name in files)
        seen.has_agent = any(name.endswith(places.JOURNAL) for name in files)
        seen.has_torch, seen.is_readable = any(name.startswith("libtorch_cpu") for name in files), True


def _network_of(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return ""


def _connections(pid: int) -> list[Hashable]:
    """Each is equal at both of its ends."""
    try:
        links = psutil.Process(pid).net_connections("tcp")
    except psutil.Error:
        return []
    return [(_network_of(pid), frozenset((link.laddr, link.raddr))) for link in links if link.raddr]


class Host:
    def __init__(self) -> None:
        stats = {pid: stat for pid in psutil.pids() if pid != os.getpid() and (stat := procfs.read_stat(pid))}
        self.processes = {pid: Seen(pid, stat) for pid, stat in stats.items() if not stat.is_kernel}
        self.tree = procfs.ProcessTree()
        # Reading a command line takes a lock of its process, which a hung driver may hold.
        gather({pid: partial(_look_at, seen) for pid, seen in self.processes.items()}, _SCAN_S)

    def ancestors(self, seen: Seen) -> Iterator[Seen]:
        while parent := self.processes.get(seen.stat.parent_pid):
            yield (seen := parent)

    def descendants(self, pid: int) -> list[Seen]:
        return [self.processes[child] for child in self.tree.descendants(pid) if child in self.processes]

    def _ties(self, seen: Seen) -> Iterator[Hashable]:
        """What the process shares with the rest of its job, and with no other."""
        above = list(self.ancestors(seen))
        parent = next((process for process in above if process.program not in _NOT_A_JOB), None)
        if key := rank_clues.launch_key(seen.environment):
            yield key, _network_of(seen.pid)  # every container may use the same port
        elif "PMI_RANK" in seen.environment or rank_clues.title_axes(seen.command) is not None:
            yield "siblings", parent and parent.pid
        elif seen.stat.forked or any("multiprocessing" in argument for argument in seen.command):
            yield "siblings", seen.stat.parent_pid
        else:  # ranks started by hand, or separate runs that each have workers
            yield from ((seen.script, link) for link in _connections(seen.pid))
            if seen.script and not any(child.may_be_rank for child in self.descendants(seen.pid)):
                yield "siblings", seen.stat.parent_pid, seen.script
            return
        if parent and parent.may_be_rank:
            # A rank that set its variables after it started hands them to its children, and /proc shows only theirs.
            is_heir = not seen.has_torch or parent.stat.forked
            if not key or is_heir or key == rank_clues.launch_key(parent.environment):
                yield parent.pid

    def jobs(self) -> list[list[Seen]]:
        """Each with the processes that may be its ranks."""
        candidates = {pid: seen for pid, seen in self.processes.items() if seen.may_be_rank}
        sets: UnionFind[Hashable] = UnionFind()
        for pid, seen in candidates.items():
            sets.union(pid, *self._ties(seen))
        jobs = ([candidates[pid] for pid in sorted(candidates.keys() & tied)] for tied in sets.to_sets())
        return sorted(jobs, key=lambda job: job[0].pid)

    def unreadable_family(self, pid: int) -> list[Seen]:
        """Without leave to read, only the process tree and command lines are left to go by."""
        seen = self.processes[pid]
        parent = self.processes.get(seen.stat.parent_pid)
        root = parent if parent and parent.is_launcher else seen
        family = (root, *self.descendants(root.pid))
        return [p for p in family if not p.is_readable and not p.is_launcher and (p.has_python or p.may_be_rank)]
