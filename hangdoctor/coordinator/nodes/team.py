"""One node's share in a job that spans several: it reports, answers calls for evidence, and may join that."""

import platform
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import structs

from hangdoctor.bundle.parts import encode_part
from hangdoctor.coordinator.incident import Incident, Joined, Recovery, Remark, Told, holds_up_job
from hangdoctor.coordinator.job_watch import JobWatch
from hangdoctor.coordinator.nodes.courier import DIRECTORY, STORE
from hangdoctor.coordinator.nodes.door import KnownDoors, OwnDoor
from hangdoctor.coordinator.nodes.joint_look import JointLook
from hangdoctor.coordinator.nodes.local_share import LocalShare
from hangdoctor.coordinator.nodes.mailroom import Mailroom
from hangdoctor.coordinator.nodes.meeting import SECRET_VARIABLE, Venue
from hangdoctor.coordinator.nodes.messages import (
    LAST_LOOK,
    ORDERS,
    PARTS,
    SUMMARIES,
    VERDICTS,
    Alarm,
    Card,
    Orders,
    Part,
    Standing,
    Summary,
    Verdict,
)
from hangdoctor.coordinator.nodes.roster import Roster
from hangdoctor.coordinator.nodes.schedule import Schedule
from hangdoctor.model.heap import collector_paused
from hangdoctor.model.nodes import Launch
from hangdoctor.model.snapshot import Snapshot

_encode = msgspec.msgpack.encode

_GATHERING_S = 15.0
_GATHERING_AFTER_END_S = 4.0
_DRIVER_S = 5.0
_STARTING_S = 45.0
_LINGER_S = 30.0
_FLUSH_S = 3.0
_OUTAGE_S = 60.0


class Team:
    def __init__(self, venue: Venue, watch: JobWatch) -> None:
        self.venue, self.share = venue, LocalShare(watch)
        self._mailroom = Mailroom(venue)
        self._roster = Roster(venue, self._mailroom)
        self._schedule, self._doors = Schedule(), KnownDoors()
        self._door: OwnDoor | None = None
        self._began_s = time.monotonic()
        self._look: JointLook | None = None
        self._part: tuple[Snapshot, float] | None = None
        self._part_for = self._judged = self._fault = self._told = self._last_look = self._final_look = 0
        self._fault_began_s = 0.0
        self._leaves_s: float | None = None
        self._said: object = None
        self._has_complained = self._is_awaiting_verdict = self._has_led = self._is_guess = self.is_done = False

    @property
    def _is_cleared(self) -> bool:
        leader = self._roster.leader
        has_all_ended = leader.is_cleared if leader else not self._roster.others_run and not self._look
        is_calm = not self._fault and not self._is_awaiting_verdict
        return 0 < self._final_look <= self._judged and has_all_ended and is_calm

    @property
    def owes_verdict(self) -> bool:
        """Its ranks have ended badly, and the job has not been judged."""
        return bool(self.share.standing.alarm) and not self._fault and not self._is_cleared

    @property
    def holds_exit(self) -> bool:
        """Once the command returns, a scheduler may end this process."""
        return not self.is_done and self.share.ended_s is not None and bool(self.owes_verdict or self._fault)

    @property
    def objection_to_killing(self) -> str:
        if self._is_guess:
            return "not ending the job: a node that could not be heard may have a budget for this wait"
        # Whoever can reach the job's store can read a secret that was handed over there.
        if not self.venue.secret and self.share.standing.alarm is not Alarm.FAULT:
            return f"not ending this node's ranks on another node's word; set {SECRET_VARIABLE} to allow that"
        return ""

    def _collect(self, incident: int) -> Snapshot:
        part = self.share.collect()
        attempt = self._roster.attempt if self._roster.peers else ""
        part.launch = Launch(self._roster.job, attempt, incident)
        self._part = part, time.monotonic()
        if self.share.ended_s is not None:
            self._final_look = self._final_look or incident
        return part

    def _send_part(self, look: int, part: Snapshot) -> None:
        self._mailroom.post(PARTS + self._roster.attempt, _encode(Part(look, encode_part(part))))
        self._part_for = look

    def _speak(self) -> None:
        roster, site, standing = self._roster, self.share.site, self.share.standing
        if self._door is None and roster.peers:
            self._door = OwnDoor(site.environment.get("MASTER_ADDR") or platform.node())
        self._doors.learn({sender: peer.card.door for sender, peer in roster.peers.items()})
        card = Card(platform.node(), site.ranks, self._door.address if self._door else None, site.started_ns)
        look, has_left = self._look.number if self._look else 0, self._leaves_s is not None
        if roster.attempt:
            self._mailroom.keep_posting(SUMMARIES + roster.attempt, _encode(Summary(card, standing, self._part_for)))
        if roster.gives_orders:
            is_running = self.share.is_running and not self._fault
            about = roster.job, roster.attempt, not self.venue.meeting.is_host, site.rendezvous, site.world_size
            progress = look, self._judged, self._fault, has_left, self._is_cleared
            orders = Orders(card, *about, site.age_s, is_running, *progress)
            self._mailroom.keep_posting(ORDERS, _encode(orders))
        said = roster.attempt, card, standing.alarm, standing.failed, self._part_for, look, self._judged, has_left
        if said != self._said:
            self._said = said
            self._mailroom.hurry()

    def _hear_verdicts(self) -> Iterator[Told]:
        """Also of a leader that has left since."""
        topic = VERDICTS + self._roster.attempt
        self._judged = max([self._judged, *(orders.judged for orders in self._roster.orders.values())])
        if (fault := max((orders.fault for orders in self._roster.orders.values()), default=0)) > self._told:
            self._told, self._is_awaiting_verdict = fault, not self._fault
            self._mailroom.fetch(topic)
        if not self._is_awaiting_verdict or (letters := self._mailroom.take(topic)) is None:
            self._is_awaiting_verdict &= not self._mailroom.problem
            return
        self._is_awaiting_verdict = False
        for content in letters.values():
            verdict = msgspec.msgpack.decode(content, type=Verdict)
            if verdict.look == self._told and self._mailroom.sender in verdict.senders:
                self._look, self._is_guess = None, verdict.is_guess
                self._fault = verdict.look if any(map(holds_up_job, verdict.diagnosis.findings)) else 0
                self._schedule.begin(self._standings())
                self._fault_began_s = time.monotonic()
                self.share.note(verdict.diagnosis)
                part = self._part[0] if self._part else None
                yield Told(verdict.diagnosis, verdict.host, verdict.report, verdict.bundle, part)
                self._part = None
                return

    def _forget_looks(self, is_same_attempt: bool) -> None:
        """Their numbers, and the verdict, hold only for one leader and attempt. A deputy's count is carried on."""
        self._look, self._has_led, self._is_awaiting_verdict = None, False, False
        self._judged = self._judged if is_same_attempt and self._roster.gives_orders else 0
        self._part_for = self._fault = self._told = self._final_look = 0
        self.share.note(None)

    def _follow(self, leader: Orders) -> Iterator[Recovery]:
        if leader.look and leader.look != self._part_for and self._part_for != LAST_LOOK:
            self._send_part(leader.look, self._collect(leader.look))
        if self._fault and not leader.fault and leader.judged >= self._fault:
            self._fault = 0
            self.share.note(None)
            yield Recovery(time.monotonic() - self._fault_began_s)

    def _standings(self) -> dict[str, Standing]:
        heard = {s: p.summary for s, p in self._roster.peers.items() if p.summary and not self._roster.is_silent(p)}
        return {self._mailroom.sender: self.share.standing} | {s: summary.standing for s, summary in heard.items()}

    def _is_gathering(self) -> bool:
        """At the start, the other nodes may still be on their way."""
        now_s, tried_s = time.monotonic(), self._mailroom.tried_s
        if tried_s is None:
            return now_s - self._began_s < _STARTING_S
        heard = len(self.share.site.ranks) + sum(len(peer.card.ranks) for peer in self._roster.peers.values())
        allowed_s = _GATHERING_S if self.share.ended_s is None else _GATHERING_AFTER_END_S
        may_have_driver = self.venue.scheme not in (STORE, DIRECTORY) and now_s - tried_s < _DRIVER_S
        return may_have_driver or (heard < self.share.site.world_size and now_s - tried_s < allowed_s)

    def _complaint(self) -> Iterator[Remark]:
        if (
            not self._roster.peers
            and not self._has_complained
            and len(self.share.site.ranks) < self.share.site.world_size
        ):
            self._has_complained = True
            why = f" ({self._mailroom.problem})" if self._mailroom.problem else ""
            yield Remark(
                f"no other node of this job was reached{why}, so this report is of this node alone; "
                f"each needs hangdoctor, and the same --join and {SECRET_VARIABLE}"
            )

    def _lead(self) -> Iterator[Joined | Recovery | Remark]:
        standings = self._standings()
        if self._fault:
            if self.share.is_running and self._schedule.has_recovered(standings):
                self._fault = 0
                self.share.note(None)
                yield Recovery(time.monotonic() - self._fault_began_s)
            return
        if self._look is None:
            if self._final_look and not self.owes_verdict and not self._roster.others_wait:
                return
            if self._is_gathering() or not self._schedule.is_due(standings, self.share.stall_after_s):
                return
            earlier = (max(orders.look, orders.judged) for orders in self._roster.orders.values())
            self._last_look, self._has_led = max([self._last_look, *earlier]) + 1, True
            self._look = JointLook(self._last_look, self._roster, self._mailroom, self.venue.scheme == STORE)
            self._schedule.begin(standings)
            self._speak()
            self._collect(self._last_look)
        if self._part and self._look.is_complete():
            with collector_paused():  # also while the bundle is written; it halves the time for a large job
                yield from self._judge(self._look, *self._part)

    def _judge(self, look: JointLook, part: Snapshot, collected_s: float) -> Iterator[Joined | Remark]:
        incident = look.join(part, collected_s, self._doors)
        diagnosis = incident.diagnosis
        if not look.senders and part.launch:
            part.launch = structs.replace(part.launch, incident=0)
        self._schedule.end(was_idle=diagnosis.state == "idle")
        is_unplaced = diagnosis.state == "hung" and not any(finding.culprits for finding in diagnosis.findings)
        self._is_guess = is_unplaced and look.outage_s is not None
        if self.share.is_news(diagnosis) and not (self._is_guess and (look.outage_s or 0) < _OUTAGE_S):
            self._fault = self._told = look.number
            self._fault_began_s = time.monotonic() - max(finding.waited_s for finding in diagnosis.findings)
            self.share.note(diagnosis)
            yield from self._complaint()
            yield Joined(incident, part)
        self._look, self._part, self._judged = None, None, look.number

    def announce(self, incident: Incident, report: str, bundle: Path | None) -> None:
        """Returns once the verdict is out, since ending the job may end this process too."""
        if self._look and self._look.senders:
            where = str(bundle) if bundle else None
            about = self._look.number, platform.node(), incident.diagnosis, report, where
            verdict = Verdict(*about, self._look.senders, self._is_guess)
            self._mailroom.post(VERDICTS + self._roster.attempt, _encode(verdict))
            self._look, self._judged = None, verdict.look
            self._speak()
            self._mailroom.flush(_FLUSH_S)
        if not any(map(holds_up_job, incident.diagnosis.findings)):
            self._fault = 0

    def _is_needed(self, ended_s: float) -> bool:
        """After its own ranks have ended. The others' fate may still turn on theirs."""
        if self._look or self._is_awaiting_verdict:
            return True
        if time.monotonic() - ended_s > _LINGER_S + (0 if self.owes_verdict else 2 * self.share.stall_after_s):
            return self.owes_verdict and self._is_gathering()
        if self._roster.leader:
            return self.owes_verdict
        return self.owes_verdict or (not self._fault and self._roster.others_wait)

    def _wind_down(self, ended_s: float) -> None:
        if self._leaves_s is None and not self._is_needed(ended_s):
            if self._roster.attempt and self._roster.peers and self._roster.present:
                self._send_part(LAST_LOOK, self._collect(0))
            self._leaves_s, self._part_for = time.monotonic(), LAST_LOOK
            self._speak()
            self._mailroom.flush(_FLUSH_S if self._roster.peers else 0)
        if self._leaves_s is None:
            return
        # The others may be reading from this node's store, and must learn that it was not lost.
        is_heard = not self._roster.present or time.monotonic() - self._leaves_s > self._roster.silent_after_s
        if is_heard or not self.venue.meeting.is_host:
            self.close()

    def close(self) -> None:
        """The last to leave clears up."""
        roster, self.is_done = self._roster, True
        is_last = roster.gives_orders and not self._roster.present
        senders = [*roster.peers, self._mailroom.sender] if is_last else []
        topics = [*(topic + roster.attempt for topic in (PARTS, VERDICTS, SUMMARIES)), ORDERS]
        self._mailroom.close(((topic, sender) for topic in topics for sender in senders), _FLUSH_S)
        if self._door:
            self._door.close()

    def tick(self) -> Iterator[Joined | Told | Recovery | Remark]:
        attempt = self._roster.attempt
        self._roster.refresh(self.share.site, self.share.is_running)
        if self._leaves_s is None:
            if attempt != self._roster.attempt or (self._has_led and self._roster.leader):
                self._forget_looks(attempt == self._roster.attempt)
            yield from self._hear_verdicts()
            if leader := self._roster.leader:
                yield from self._follow(leader)
            elif not self._is_awaiting_verdict:
                yield from self._lead()
        is_alert = self._look or self._part_for > self._judged or self.share.standing.alarm is Alarm.FAULT
        self._mailroom.period_s = self.venue.period_s / (2 if is_alert and not self._fault else 1)
        self._speak()
        if self.share.ended_s is not None:
            self._wind_down(self.share.ended_s)
