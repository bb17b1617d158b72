"""The main loop of the coordinator process. It watches one journal folder until the job has ended."""

import contextlib
import os
import socket
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from hangdoctor.collectors.deadline import gather
from hangdoctor.collectors.journals.folder_listing import FolderListing
from hangdoctor.collectors.journals.output_tail import RELAYED
from hangdoctor.journal import cleanup, coordinator_process, storage
from hangdoctor.model.clock import SYSTEM_CLOCK, Clock
from hangdoctor.model.diagnosis import State
from hangdoctor.monitor import settings
from hangdoctor.monitor.cluster_registry import ClusterRegistry
from hangdoctor.monitor.console import Console, Renderer
from hangdoctor.monitor.held_exits import HeldExits, lacks_verdict
from hangdoctor.monitor.job_monitor import JobMonitor
from hangdoctor.monitor.launcher import missing_agent, run_link
from hangdoctor.monitor.launcher.connection import LauncherConnection
from hangdoctor.monitor.registry import Registry
from hangdoctor.monitor.responder import Responder
from hangdoctor.monitor.state_machine import was_suspended

if TYPE_CHECKING:
    from hangdoctor.monitor.endpoint import Status

_TICK_S = 0.2
_HURRIED_TICK_S = 0.05
_SLOW_TICK_S = 0.8  # while every rank makes progress; no wait matters in its first second
_LIGHT_TICKS = 2  # between two full slow ones
_STABLE_AFTER_S = 5.0
_SUSPENDED_AFTER_S = 2.0


class Coordinator:
    def __init__(
        self, folder: Path, lock: int, link: socket.socket | None, renderer: Renderer, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self._folder, self._lock, self._clock = folder, lock, clock
        self._console, self._launcher = Console(renderer), LauncherConnection(link, clock)
        self._say = self._console.say
        self._listing = FolderListing(folder)
        self._registry = Registry(folder, clock, self._say)
        self._clusters = ClusterRegistry(clock, self._say)
        self._held_exits = HeldExits(folder)
        self._responder = Responder(self._registry, self._console, self._launcher, self._count_report, clock)
        self._agent_check: missing_agent.MissingAgentCheck | None = None
        self._status: Status | None = None
        self._has_failed = self._has_seen_agent = False
        self._light_ticks_left = 0
        self._enable_options: dict[str, object] = {}
        self._settings_as_of_s: float | None = None
        self._environment_options, errors = settings.from_environment()
        for error in errors:
            self._say(f"ignoring {error}")

    @property
    def _keeps_journals(self) -> bool:
        return self._has_failed or self._responder.must_keep_journals

    def _update_settings(self) -> None:
        """They can change only when a process starts or changes its identity."""
        if self._settings_as_of_s == self._registry.changed_s:
            return
        for process in self._registry.processes.values():
            self._enable_options.update(process.identity.options)
        flags = self._launcher.command.options if self._launcher.command else settings.inherited_flags()
        self._responder.settings = settings.merge([self._environment_options, self._enable_options, flags])
        self._responder.alerts.find_urls(self._registry.processes.values())
        self._settings_as_of_s = self._registry.changed_s

    def _count_report(self, kind: str, state: State) -> None:
        if self._status:
            self._status.count(kind, state)

    def _update_endpoint(self, listen: str | None) -> None:
        if listen and self._status is None:
            from hangdoctor.monitor import endpoint

            self._status = endpoint.Status(self._clock)
            try:
                endpoint.serve(listen, self._status)
            except (OSError, UnicodeError) as error:
                self._say(f"cannot listen on {listen} ({error}); choose another --listen. The job is still watched")
        if self._status:
            self._status.update(self._registry.jobs)

    def _tick_job(self, job: JobMonitor, options: settings.Settings) -> None:
        responder = self._responder
        must_wait = self._registry.is_rank_undecided and not job.target.has_ended
        if not responder.has_killed and not must_wait:
            self._clusters.join(job, options)
            responder.update_pending_kill(job)
            for event in job.tick(options, self._launcher.interrupted_ns):
                responder.handle(job, event)
        self._clusters.refresh(job, has_ended=job.target.has_ended or responder.has_killed)
        if job.target.has_ended or not job.faults.open:
            responder.forget(job)
        if job.target.has_ended:
            self._registry.retire(job, self._keeps_journals)

    def _is_verdict_pending(self) -> bool:
        """Other nodes may still need this one, after its ranks have ended."""
        is_leaving = any(cluster.session.node.ended_s is not None for cluster in self._clusters.active.values())
        is_too_early = self._registry.is_rank_undecided or not self._held_exits.are_all_seen(self._registry.processes)
        return is_leaving or is_too_early or any(map(lacks_verdict, self._registry.jobs))

    def _finish_reporting(self) -> None:
        self._responder.wait_for_hooks()
        self._console.flush()

    def _tick(self) -> None:
        listing = self._listing.refresh()
        self._held_exits.refresh(listing, self._registry.processes)
        may_be_light = self._light_ticks_left and not self._held_exits.waiting
        if may_be_light and self._registry.poll_lightly(listing):
            self._light_ticks_left -= 1
            return
        self._light_ticks_left = _LIGHT_TICKS
        self._registry.refresh(listing, self._responder.settings)
        self._update_settings()
        options = self._responder.settings
        for job in list(self._registry.jobs):
            if job in self._registry.jobs:  # retiring one job can regroup the others
                self._tick_job(job, options)
        self._clusters.close_all_except(self._registry.jobs)
        for job, cluster in self._clusters.active.items():
            for event in cluster.tick():
                self._responder.handle_joint(job, cluster, event)
        self._update_endpoint(options.listen)
        if self._held_exits.waiting and not self._is_verdict_pending():
            self._finish_reporting()
            self._held_exits.release()
        with_agent = self._registry.processes.keys() | self._held_exits.pids
        if self._agent_check and (warning := self._agent_check.check(with_agent)):
            self._say(warning)

    def _guarded_tick(self) -> None:
        try:
            self._tick()
        except Exception as error:
            storage.log_internal_error(error)
            self._clusters.close_ended()
            if not self._has_failed:
                self._has_failed = True
                where = traceback.extract_tb(error.__traceback__)[-1]
                self._say(
                    f"internal error, please report it: {error!r} at {where.filename}:{where.lineno}; "
                    f"the job goes on, and its journals stay in {self._folder}"
                )

    def _sleep(self, tick_started_ns: int) -> None:
        jobs = self._registry.jobs
        is_stable = bool(jobs) and self._clock.monotonic() - self._registry.changed_s > _STABLE_AFTER_S
        is_quiet = is_stable and not self._clusters.active and all(j.has_all_progressed(tick_started_ns) for j in jobs)
        is_hurried = any(cluster.session.expects_message for cluster in self._clusters.active.values())
        tick_s = _SLOW_TICK_S if is_quiet else _HURRIED_TICK_S if is_hurried else _TICK_S
        # If this process was suspended, the job probably was too, so its silence proves nothing.
        if was_suspended(self._clock, self._launcher.wait, tick_s, _SUSPENDED_AFTER_S):
            for job in jobs:
                job.target.restart_clock()
        needs_full_tick = not is_quiet or self._status or self._launcher.command_has_ended
        if needs_full_tick:
            self._light_ticks_left = 0

    def _release_launcher(self) -> None:
        """After the job's command has ended."""
        if any(cluster.delays_exit for cluster in self._clusters.active.values()):
            self._launcher.send(run_link.WAITING_FOR_NODES)
            return
        if not self._has_seen_agent and not (self._agent_check and self._agent_check.has_warned):
            command = self._launcher.command
            self._say(missing_agent.nothing_watched(bool(command and command.may_use_other_nodes)))
        self._responder.wait_for_hooks()
        self._responder.repeat_verdict()
        self._console.flush()
        self._launcher.finish()

    def _try_to_exit(self) -> bool:
        """A rank that starts just now finds either this lock held and its journal seen, or the lock free."""
        self._registry.discard_all(self._keeps_journals)
        self._held_exits.release(everyone=True)
        for name in (storage.COORDINATOR_LOCK, RELAYED):
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()
        os.close(self._lock)
        if self._registry.has_new_journals() and (lock := coordinator_process.take_lock(str(self._folder))):
            self._lock = lock
            return False
        storage.remove_job_folder(str(self._folder))
        return True

    def run(self) -> None:
        launcher = self._launcher
        gather({0: cleanup.prune}, 2)
        while launcher.is_open and not launcher.command:  # the first sample may find a fault, and needs the flags
            launcher.wait(_TICK_S)
        if launcher.command:
            self._agent_check = missing_agent.MissingAgentCheck(launcher.command.pid, self._clock)
        while True:
            command_has_ended = launcher.command_has_ended  # read before the tick, which must see the ranks end
            tick_started_ns = self._clock.time_ns()
            self._guarded_tick()
            self._has_seen_agent |= self._registry.has_seen_agent or os.fstat(self._lock).st_size > 0
            all_ended = self._registry.have_all_agents_ended
            is_finished = all_ended and not self._clusters.active and (command_has_ended or not launcher.is_open)
            is_exiting = is_finished and self._try_to_exit()
            if command_has_ended and launcher.is_open:
                self._release_launcher()
            if is_exiting:
                break
            self._sleep(tick_started_ns)
        self._finish_reporting()
