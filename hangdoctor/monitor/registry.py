"""Tracks the journals in a job's folder as processes start and end, and groups the processes into jobs."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

from hangdoctor.collectors.discovery.journal_roles import sort_into_jobs
from hangdoctor.collectors.journals.folder_listing import FolderListing
from hangdoctor.collectors.journals.journal_folder import journal_paths
from hangdoctor.journal import storage
from hangdoctor.journal.nccl.file import SUFFIX as TRACE_SUFFIX
from hangdoctor.journal.nccl.file import writer_of
from hangdoctor.model.clock import Clock
from hangdoctor.model.errors import InputError
from hangdoctor.monitor.job_monitor import JobMonitor
from hangdoctor.monitor.late_ranks import LateRanks
from hangdoctor.monitor.settings import Settings
from hangdoctor.monitor.snapshots import Members
from hangdoctor.monitor.traced_processes import give_journal
from hangdoctor.monitor.tracked_process import TrackedProcess

_ENDED_HELPERS_KEPT = 16
_ABANDONED_AFTER_NS = 10_000_000_000


def _is_same_job(job: JobMonitor, members: Members) -> bool:
    target = job.target
    stand_in_worlds = {rank.identity.world for rank in target.ranks if rank.identity.is_stand_in}
    if all(rank.identity.is_stand_in for rank in target.ranks) and stand_in_worlds:  # they all may have been replaced
        return any(role == "rank" and tracked.identity.world in stand_in_worlds for tracked, role in members.items())
    return any(members.get(tracked) == target.members[tracked] for tracked in target.ranks or target.watched)


class Registry:
    def __init__(self, folder: Path, clock: Clock, say: Callable[[str], None]) -> None:
        self.folder, self._clock, self._say = folder, clock, say
        self.processes: dict[int, TrackedProcess] = {}
        self.jobs: list[JobMonitor] = []
        self.has_seen_agent = False
        self.changed_s = self._clock.monotonic()
        """When a process last started, ended or changed its identity."""
        self._names: set[str] = set()
        self._given_up_traces: set[str] = set()
        self._started_ns = self._clock.time_ns()
        self._holds_earlier_job = any(folder.glob(f"*{storage.OBSERVED}"))
        self._late_ranks = LateRanks(folder, clock)

    @property
    def have_all_agents_ended(self) -> bool:
        return all(p.has_ended for p in self.processes.values() if p.identity.has_agent or p.is_traced)

    @property
    def is_rank_undecided(self) -> bool:
        """For about a second a job lacks a late rank, so a verdict could not name it."""
        return self._late_ranks.is_undecided

    def processes_around(self, job: JobMonitor) -> list[TrackedProcess]:
        """Its members, and those of no job, such as a script that started it through a shell."""
        in_any_job = {process for other in self.jobs for process in other.target.members}
        return [*job.target.members, *(process for process in self.processes.values() if process not in in_any_job)]

    def has_new_journals(self) -> bool:
        return bool(FolderListing(self.folder).refresh().ending_in(storage.JOURNAL) - self._names)

    def _open(self, path: Path) -> TrackedProcess | None:
        try:
            return TrackedProcess(path, self._clock)
        except FileNotFoundError:
            return None
        except (InputError, OSError) as error:
            self._say(f"not watching one process: {error}")
            return None

    def _add(self, paths: Iterable[Path]) -> None:
        found = [tracked for path in paths if (tracked := self._open(path))]
        live = [tracked for tracked in (*self.processes.values(), *found) if tracked.exit.was_seen_alive]
        for tracked in found:
            if self._is_from_earlier_job(tracked, live):
                self._set_aside(tracked)
                continue
            if earlier := self.processes.get(tracked.pid):  # it called exec, or has loaded the agent
                earlier.discard()
            self.processes[tracked.pid] = tracked
            self.has_seen_agent |= tracked.identity.has_agent

    def _is_from_earlier_job(self, tracked: TrackedProcess, live: list[TrackedProcess]) -> bool:
        if tracked.exit.was_seen_alive:
            return False
        last_ns = max(tracked.header.heartbeat_ns, tracked.identity.started_ns)
        is_old = last_ns < self._started_ns - _ABANDONED_AFTER_NS
        if tracked.identity.initialised or self._holds_earlier_job:
            return is_old
        # A rank that crashed early may have ended long before a peer joined and started this coordinator.
        return is_old and all(last_ns < peer.identity.started_ns for peer in live)

    def _set_aside(self, tracked: TrackedProcess) -> None:
        """An earlier job had this folder's name and was killed. Its journals are still evidence."""
        if tracked.identity.is_stand_in and not tracked.identity.reports:  # it may have been only a step
            tracked.discard()
            return
        tracked.discard(keep_files=True)
        with contextlib.suppress(OSError):
            aside = Path(storage.make_private_folder(f"{self.folder}-before-{self._started_ns // 10**9}"))
            for path in tracked.files():
                path.rename(aside / path.name)

    def _poll(self, tracked: TrackedProcess, may_be_traced: bool) -> bool:
        try:
            return tracked.poll(may_be_traced)
        except (InputError, OSError) as error:
            self._say(f"no longer watching pid {tracked.pid}: {error}")
            self.processes.pop(tracked.pid).discard(keep_files=True)
            return True

    def refresh(self, listing: FolderListing, settings: Settings) -> None:
        # Opening a journal can take seconds. A rank that started meanwhile may be part of what the others now show.
        if self._update(listing, settings) and listing.refresh().has_changed:
            self._update(listing, settings)

    def _update(self, listing: FolderListing, settings: Settings) -> bool:
        """Returns whether a process has started, ended or changed its identity."""
        names, traces = listing.ending_in(storage.JOURNAL), listing.ending_in(TRACE_SUFFIX)
        changed = names != self._names
        if new := names - self._names:
            self._add(path for path in journal_paths(self.folder) if path.name in new)
        self._names = set(names)
        for tracked in list(self.processes.values()):
            name = tracked.file.path.name
            # A journal that has left this folder has joined another job. If the folder itself is gone, all stay.
            if name not in names and not tracked.identity.initialised and self._has_moved(name):
                self.processes.pop(tracked.pid).discard(keep_files=True)
            else:
                changed |= self._poll(tracked, may_be_traced=bool(traces))
        self._poll_oom_kills()
        changed |= bool(traces) and self._adopt_traces(traces)
        changed |= self._follow_late_ranks(settings)
        if changed:
            self.changed_s = self._clock.monotonic()
            self._regroup()
        return changed

    def _poll_oom_kills(self) -> None:
        for oom in {tracked.oom for tracked in self.processes.values() if tracked.oom and not tracked.has_ended}:
            oom.poll()

    def poll_lightly(self, listing: FolderListing) -> bool:
        """A cheaper `refresh`, which leaves out the helper processes. If it returns False, call `refresh`."""
        self._poll_oom_kills()
        with contextlib.suppress(InputError, OSError):  # `refresh` reports it
            return not listing.has_changed and all(job.target.poll_lightly() for job in self.jobs)
        return False

    def _adopt_traces(self, names: frozenset[str]) -> bool:
        journals = []
        for name in sorted(names - self._given_up_traces):
            self.has_seen_agent = True
            if (writer := writer_of(name)) is None or writer[0] in self.processes:
                continue
            if path := give_journal(self.folder / name, *writer):
                journals.append(path)
            else:
                self._given_up_traces.add(name)
        self._names.update(path.name for path in journals)
        self._add(journals)
        return bool(journals)

    def _follow_late_ranks(self, settings: Settings) -> bool:
        update = self._late_ranks.update(list(self.processes.values()), settings)
        for tracked in update.obsolete:
            self.processes.pop(tracked.pid).discard()
        self._names.update(path.name for path in update.journals)
        self._add(update.journals)
        return update.changes_jobs

    def _has_moved(self, name: str) -> bool:
        return any(self.folder.parent.glob(f"*/{name}"))

    def _is_watched(self, pid: int) -> bool:
        identity = self.processes[pid].identity
        return identity.rank is not None or identity.reports

    def _regroup(self) -> None:
        ended = {pid: t.observed.ending.at_ns for pid, t in self.processes.items() if t.observed.ending}
        ended_helpers = sorted((pid for pid in ended if not self._is_watched(pid)), key=lambda pid: ended[pid])
        for pid in ended_helpers[:-_ENDED_HELPERS_KEPT]:
            self.processes.pop(pid).discard()
        earlier, self.jobs = self.jobs, []
        identities = {pid: t.identity for pid, t in self.processes.items() if not self._late_ranks.may_be_replaced(t)}
        for roles in sort_into_jobs(identities, ended, self._late_ranks.starting_worlds):
            members = {self.processes[pid]: role for pid, role in roles.items()}
            is_remnant = any(tracked.outlived_its_job for tracked in members)
            if is_remnant and not any(tracked.identity.initialised for tracked in members):
                continue
            job = next((job for job in earlier if _is_same_job(job, members)), None)
            if job is None or job in self.jobs:
                job = JobMonitor(members, self._clock, self._say)
            job.target.members = members
            self.jobs.append(job)

    def retire(self, job: JobMonitor, keep_files: bool) -> None:
        for tracked in job.target.watched:
            # The remaining processes of an engine must not be reported again as a new job.
            tracked.outlived_its_job = bool(job.faults.open)
            if tracked.has_ended and tracked.pid in self.processes:
                self.processes.pop(tracked.pid).discard(keep_files)
        self.jobs.remove(job)
        self._regroup()

    def discard_all(self, keep_files: bool) -> None:
        while self.processes:
            self.processes.popitem()[1].discard(keep_files)
        self.jobs = []
