"""The coordinator process: watches one journal folder until the job has gone."""

import contextlib
import os
import socket
import subprocess
import time
import traceback
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.format import PARTS_FOLDER
from hangdoctor.collectors.deadline import gather, wait_until
from hangdoctor.collectors.output_tail import RELAYED, read_output
from hangdoctor.coordinator import actions, missing_agent, run_link, settings
from hangdoctor.coordinator.incident import Aftermath, Event, Incident, Joined, Recovery, Told
from hangdoctor.coordinator.job_watch import JobWatch
from hangdoctor.coordinator.nodes.teams import Teams
from hangdoctor.coordinator.ras_query import add_ras
from hangdoctor.coordinator.registry import Registry
from hangdoctor.journal import coordinator_process, leftovers, places
from hangdoctor.model.diagnosis import Diagnosis
from hangdoctor.model.snapshot import Snapshot

if TYPE_CHECKING:
    from hangdoctor.coordinator.endpoint import Status
    from hangdoctor.coordinator.nodes.team import Team

_TICK_S = 0.2
_EASY_TICK_S = 0.8  # while every rank moves; no wait matters in its first second
_SETTLING_S = 5.0
_CALLBACK_S = 10.0
_SUSPENDED_S = 2.0
_ALL_NODES_SPEAK_UP_TO = 64  # ranks


class Coordinator:
    def __init__(self, folder: Path, lock: int, link: socket.socket | None, renderer: actions.Renderer) -> None:
        self._folder, self._lock, self._link, self._renderer = folder, lock, link, renderer
        self._voice = actions.Voice(renderer)
        self._registry = Registry(folder, self._voice.say)
        self._teams = Teams(self._voice.say)
        self._plan: run_link.Plan | None = None
        self._agent_check: missing_agent.MissingAgentCheck | None = None
        self._environment, complaints = settings.from_environment()
        for complaint in complaints:
            self._voice.say(f"ignoring {complaint}")
        self._keywords: dict[str, object] = {}
        self._directory = os.getcwd()
        self._interrupted_ns = 0
        self._command_ended = self._has_killed = self._keep_journals = self._has_failed = False
        self._hooks: list[subprocess.Popen[bytes]] = []
        self._last_words: str | None = None
        self._status: Status | None = None
        self._saved: dict[JobWatch, tuple[Path, Snapshot]] = {}

    def _settings(self) -> settings.Settings:
        for tracked in self._registry.processes.values():
            self._keywords.update(tracked.identity.options)
        return settings.merge([self._environment, self._keywords, self._plan.options if self._plan else {}])

    def _listen(self, seconds: float) -> None:
        if self._link is None:
            time.sleep(seconds)
            return
        while self._link and (message := run_link.receive(self._link, seconds)) is not None:
            seconds = 0
            if message == run_link.GONE:
                self._link = None
            elif message == run_link.ENDED:
                self._command_ended = True
            elif message.startswith(run_link.INTERRUPTED):
                self._interrupted_ns = int(message.removeprefix(run_link.INTERRUPTED))
            else:
                self._plan = msgspec.json.decode(message, type=run_link.Plan)
                self._agent_check = missing_agent.MissingAgentCheck(self._plan.pid)

    def _pause(self, ticked_ns: int) -> None:
        """If this process was suspended, or the clock was set, the job's silence meanwhile proves nothing."""
        before, watches = time.time(), self._registry.watches
        is_settled = bool(watches) and time.monotonic() - self._registry.changed_s > _SETTLING_S
        is_easy = is_settled and not self._teams.active and all(watch.has_all_moved(ticked_ns) for watch in watches)
        self._listen(seconds := _EASY_TICK_S if is_easy else _TICK_S)
        if not -_SUSPENDED_S < time.time() - before - seconds < _SUSPENDED_S:
            for watch in self._registry.watches:
                watch.restart_clock()

    def _publish(self, listen: str | None) -> None:
        if listen and self._status is None:
            from hangdoctor.coordinator import endpoint

            self._status = endpoint.Status()
            try:
                endpoint.serve(listen, self._status)
            except (OSError, UnicodeError) as error:
                self._voice.say(
                    f"cannot listen on {listen} ({error}); choose another --listen. The job is still watched"
                )
        if self._status:
            self._status.update(self._registry.watches)

    def _tell_listeners(self, watch: JobWatch, diagnosis: Diagnosis, bundle: Path | str | None, waits: bool) -> None:
        listeners = [tracked for tracked in watch.members if tracked.identity.listens and not tracked.has_ended]
        told = msgspec.json.encode({**msgspec.to_builtins(diagnosis), "bundle": bundle and str(bundle)})
        gather({tracked: partial(tracked.tell, told) for tracked in listeners}, _CALLBACK_S)
        wait_until(lambda: not waits or not any(tracked.is_being_told for tracked in listeners), _CALLBACK_S)

    def _output_tail(self) -> str:
        files = self._plan.output_files if self._plan else {}
        output = gather({0: lambda: read_output(self._folder, files)}, 1)[0]
        return output if isinstance(output, str) else ""

    def _add_endings(self, watch: JobWatch, aftermath: Aftermath) -> None:
        """With the job's last output, which holds what its watchdog said."""
        bundle, seen = self._saved.get(watch, (None, None))
        if bundle and seen and gather({0: bundle.exists}, 1)[0] is True:
            snapshot = msgspec.structs.replace(seen, later_endings=aftermath.endings)
            incident = Incident(snapshot, diagnose(snapshot))
            actions.save_again(incident, bundle, self._renderer.summary(incident), self._output_tail(), self._voice.say)

    def _save_part(self, part: Snapshot, options: settings.Settings) -> Path | None:
        named = msgspec.structs.replace(part, name=f"{part.processes[0].host[:30]}-{part.name}")
        incident, out = Incident(named, diagnose(named)), os.path.join(self._directory, options.out, PARTS_FOLDER)
        return actions.save(incident, out, self._renderer.summary(incident), self._output_tail(), self._voice.say)

    def _may_kill(self, diagnosis: Diagnosis, watch: JobWatch, options: settings.Settings, team: "Team | None") -> bool:
        is_asked = options.on_hang == "kill" and diagnosis.state == "hung" and not watch.is_over
        if is_asked and team and (objection := team.objection_to_killing):
            self._voice.say(objection)
            return False
        return is_asked

    def _pass_on(self, team: "Team", told: Told, options: settings.Settings) -> None:
        watch, site, finding = team.share.watch, team.share.site, told.diagnosis.findings[0]
        part = told.part and self._save_part(told.part, options)
        self._keep_journals |= part is None
        where = f"the whole job's bundle is {told.bundle} on {told.host}" if told.bundle else f"see {told.host}"
        message = f"{finding.headline}; {where}" + (f", and this node's part is {part}" if part else "")
        for line in () if site.ranks else told.report.splitlines():  # a driver's terminal is the user's
            self._voice.say(line)
        if site.world_size <= _ALL_NODES_SPEAK_UP_TO or not set(site.ranks).isdisjoint(finding.culprits):
            self._voice.say(f"{told.diagnosis.state.upper()}: {message}")
            self._last_words = message
        if self._status:
            self._status.count(finding.kind, told.diagnosis.state)
        ends_job = part is not None and self._may_kill(told.diagnosis, watch, options, team)
        self._tell_listeners(watch, told.diagnosis, told.bundle, waits=ends_job)
        if ends_job:
            self._kill(watch)

    def _respond(self, watch: JobWatch, joined: Joined, options: settings.Settings, team: "Team | None" = None) -> None:
        incident, part = joined
        out, summary = os.path.join(self._directory, options.out), self._renderer.summary(incident)
        tail = self._output_tail()
        bundle = actions.save(incident, out, summary, tail, self._voice.say)
        is_hung = incident.diagnosis.state == "hung" and not watch.is_over
        if options.nccl_ras and is_hung:
            incident = add_ras(incident, bundle, self._renderer.summary, tail, self._voice.say, part)
        self._voice.report(incident, bundle)
        if team:
            team.announce(incident, summary, bundle)
        if part is not joined.incident.snapshot:
            self._save_part(part, options)
        if self._status:
            self._status.count(incident.diagnosis.findings[0].kind, incident.diagnosis.state)
        ends_job = self._may_kill(incident.diagnosis, watch, options, team)
        self._tell_listeners(watch, incident.diagnosis, bundle, waits=ends_job)
        if bundle is None:
            self._keep_journals = True
            self._voice.say(f"the job is left as it is, and its journals stay in {self._folder}")
            return
        self._last_words = f"{incident.diagnosis.findings[0].headline}; see the report above, or {bundle}"
        if is_hung and not ends_job:
            self._saved[watch] = bundle, incident.snapshot
        if options.on_hang_exec:
            self._hooks.append(actions.start_hook(options.on_hang_exec, bundle))
        if ends_job:
            actions.wait_for_hooks(self._hooks, self._voice.say)
            self._kill(watch)

    def _kill(self, watch: JobWatch) -> None:
        self._voice.say("ending the job, as --on-hang kill asks")
        self._voice.finish()
        pids = [rank.pid for rank in watch.watched if rank.exit.stat() and not rank.has_ended]
        if self._link and self._plan:
            self._has_killed = True
            run_link.send(self._link, run_link.KILLING)
            pids.insert(0, self._plan.pid)
        actions.end_processes(pids)

    def _handle(
        self,
        watch: JobWatch,
        event: Event | Aftermath | Joined | Told,
        options: settings.Settings,
        team: "Team | None" = None,
    ) -> None:
        if isinstance(event, Incident):
            self._respond(watch, Joined(event, event.snapshot), options)
        elif isinstance(event, Joined):
            self._respond(watch, event, options, team)
        elif isinstance(event, Told):
            assert team is not None
            self._pass_on(team, event, options)
        elif isinstance(event, Aftermath):
            self._add_endings(watch, event)
        elif isinstance(event, Recovery):
            if self._last_words or not team:  # of a large job's nodes, most have said nothing
                self._voice.say(event.text)
            self._last_words = None
        else:
            self._voice.say(event.text)

    def _tick(self) -> None:
        self._registry.refresh()
        options = self._settings()
        for watch in list(self._registry.watches):
            if watch not in self._registry.watches:
                continue
            if not self._has_killed:
                self._teams.form(watch, options)
                for event in watch.tick(options, self._interrupted_ns):
                    self._handle(watch, event, options)
            self._teams.update(watch, watch.is_over or self._has_killed)
            if watch.is_over or not watch.has_open_incident:
                self._saved.pop(watch, None)
            if watch.is_over:
                self._registry.retire(watch, self._keep_journals)
        self._teams.drop_all_but(self._registry.watches)
        for team in self._teams.active:
            for news in team.tick():
                self._handle(team.share.watch, news, options, team)
        self._publish(options.listen)
        if self._agent_check and (complaint := self._agent_check.complaint(self._registry.processes)):
            self._voice.say(complaint)

    def _guarded_tick(self) -> None:
        try:
            self._tick()
        except Exception as error:
            places.log_internal_error(error)
            self._teams.abandon_ended()
            if not self._has_failed:
                self._has_failed = self._keep_journals = True
                where = traceback.extract_tb(error.__traceback__)[-1]
                self._voice.say(
                    f"internal error, please report it: {error!r} at {where.filename}:{where.lineno}; "
                    f"the job goes on, and its journals stay in {self._folder}"
                )

    def _settle(self, link: socket.socket) -> None:
        if not self._registry.has_seen_agent and not (self._agent_check and self._agent_check.has_spoken):
            self._voice.say(f"no Python of this job had hangdoctor, so nothing was watched; {missing_agent.advice()}")
        actions.wait_for_hooks(self._hooks, self._voice.say)
        if self._last_words:  # a launcher's traceback has buried the report by now
            self._voice.say(self._last_words)
        self._voice.finish()
        run_link.send(link, run_link.SETTLED)

    def _leave(self) -> bool:
        """A rank that starts just now finds either this lock held and its journal seen, or the lock free."""
        self._registry.discard_all(self._keep_journals)
        for name in (places.COORDINATOR_LOCK, *RELAYED):
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()
        os.close(self._lock)
        if self._registry.has_newcomers() and (lock := coordinator_process.take_lock(str(self._folder))):
            self._lock = lock
            return False
        places.remove_job_folder(str(self._folder))
        return True

    def run(self) -> None:
        gather({0: leftovers.prune}, 2)
        while self._link and not self._plan:  # a fault may be there at the first look
            self._listen(_TICK_S)
        while True:
            command_ended = self._command_ended  # as of before the tick, which must see the ranks' ends
            ticked_ns = time.time_ns()
            self._guarded_tick()
            everyone_ended = all(tracked.has_ended for tracked in self._registry.processes.values())
            is_alone = not self._teams.active
            has_left = everyone_ended and is_alone and (command_ended or self._link is None) and self._leave()
            if command_ended and self._link and any(team.holds_exit for team in self._teams.active):
                run_link.send(self._link, run_link.JOINING)
            elif command_ended and self._link:
                self._settle(self._link)
                self._link = None
            if has_left:
                break
            self._pause(ticked_ns)
        actions.wait_for_hooks(self._hooks, self._voice.say)
        self._voice.finish()
