"""Keeps up with the journals in a job's folder as processes come and go."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from hangdoctor.collectors.journal_folder import journal_paths
from hangdoctor.collectors.roles import sort_into_jobs
from hangdoctor.coordinator.job_watch import JobWatch
from hangdoctor.coordinator.tracked import TrackedProcess
from hangdoctor.journal import places
from hangdoctor.model.errors import InputError

_ENDED_HELPERS_KEPT = 16
_LEFT_BEHIND_NS = 10_000_000_000


class Registry:
    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self.folder, self._say = folder, say
        self.processes: dict[int, TrackedProcess] = {}
        self.watches: list[JobWatch] = []
        self.has_seen_agent = False
        self.changed_s = time.monotonic()
        """When a process last came, went or said something new of itself."""
        self._names: set[str] = set()
        self._started_ns = time.time_ns()

    def _list(self) -> set[str]:
        try:
            return {name for name in os.listdir(self.folder) if name.endswith(places.JOURNAL)}
        except OSError:
            return set()

    def has_newcomers(self) -> bool:
        return bool(self._list() - self._names)

    def _admit(self, path: Path) -> None:
        try:
            tracked = TrackedProcess(path)
        except FileNotFoundError:
            return
        except (InputError, OSError) as error:
            self._say(f"not watching one process: {error}")
            return
        last_ns = max(tracked.header.heartbeat_ns, tracked.identity.started_ns)
        if not tracked.exit.was_seen_alive and last_ns < self._started_ns - _LEFT_BEHIND_NS:
            self._set_aside(tracked)
            return
        if earlier := self.processes.get(tracked.pid):  # it called exec
            earlier.discard()
        self.processes[tracked.pid], self.has_seen_agent = tracked, True

    def _set_aside(self, tracked: TrackedProcess) -> None:
        """An earlier job had this folder's name and was killed. Its journals are still evidence."""
        tracked.discard(keep_files=True)
        with contextlib.suppress(OSError):
            aside = Path(places.make_private_folder(f"{self.folder}-before-{self._started_ns // 10**9}"))
            for path in self.folder.glob(f"{tracked.file.path.stem}.*"):
                path.rename(aside / path.name)

    def _poll(self, tracked: TrackedProcess) -> bool:
        try:
            return tracked.poll()
        except (InputError, OSError) as error:
            self._say(f"no longer watching pid {tracked.pid}: {error}")
            self.processes.pop(tracked.pid).discard(keep_files=True)
            return True

    def refresh(self) -> None:
        names = self._list()
        changed = names != self._names
        if names - self._names:
            for path in journal_paths(self.folder):
                if path.name in names - self._names:
                    self._admit(path)
        self._names = names
        for tracked in list(self.processes.values()):
            name = tracked.file.path.name
            # One that is gone from this folder has joined another job's; with the folder gone, all stay.
            if name not in names and not tracked.identity.initialised and self._has_moved(name):
                self.processes.pop(tracked.pid).discard(keep_files=True)
            else:
                changed |= self._poll(tracked)
        for oom in {tracked.oom for tracked in self.processes.values() if tracked.oom and not tracked.has_ended}:
            oom.poll()
        if changed:
            self.changed_s = time.monotonic()
            self._regroup()

    def _has_moved(self, name: str) -> bool:
        return any(self.folder.parent.glob(f"*/{name}"))

    def _is_watched(self, pid: int) -> bool:
        identity = self.processes[pid].identity
        return identity.rank is not None or identity.reports

    def _regroup(self) -> None:
        ended = {pid: t.observed.ending.at_ns for pid, t in self.processes.items() if t.observed.ending}
        spent = sorted((pid for pid in ended if not self._is_watched(pid)), key=lambda pid: ended[pid])
        for pid in spent[:-_ENDED_HELPERS_KEPT]:
            self.processes.pop(pid).discard()
        earlier, self.watches = self.watches, []
        for roles in sort_into_jobs({pid: tracked.identity for pid, tracked in self.processes.items()}, ended):
            members = {self.processes[pid]: role for pid, role in roles.items()}
            if any(tracked.outlived_its_job for tracked in members) and not any(
                t.identity.initialised for t in members
            ):
                continue
            watch = next(
                (w for w in earlier if any(members.get(t) == w.members[t] for t in w.ranks or w.watched)), None
            )
            if watch is None or watch in self.watches:
                watch = JobWatch(members)
            watch.members = members
            self.watches.append(watch)

    def retire(self, watch: JobWatch, keep_files: bool) -> None:
        for tracked in watch.watched:
            # What is left of an engine that has been reported on has nothing new to tell.
            tracked.outlived_its_job = watch.has_open_incident
            if tracked.has_ended and tracked.pid in self.processes:
                self.processes.pop(tracked.pid).discard(keep_files)
        self.watches.remove(watch)
        self._regroup()

    def discard_all(self, keep_files: bool) -> None:
        while self.processes:
            self.processes.popitem()[1].discard(keep_files)
        self.watches = []
