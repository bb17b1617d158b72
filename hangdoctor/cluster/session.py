"""This node's connection to the other nodes of one job: the state that it shares, and how it publishes that."""

import platform

import msgspec

from hangdoctor.cluster import messages
from hangdoctor.cluster.collection_round import CollectionRound
from hangdoctor.cluster.joining import part_of
from hangdoctor.cluster.liveness_probe import ProbeListener, Prober
from hangdoctor.cluster.local_node import LocalNode
from hangdoctor.cluster.membership import Membership
from hangdoctor.cluster.message_bus import MessageBus
from hangdoctor.cluster.messages import FINAL_ROUND, PROTOCOL_VERSION, STOPPED, Alarm, Heartbeat, LeaderState, NodeInfo
from hangdoctor.cluster.rendezvous import Rendezvous
from hangdoctor.model.clock import Clock
from hangdoctor.model.nodes import Launch
from hangdoctor.model.snapshot import Snapshot

FLUSH_TIMEOUT_S = 3.0
_HURRY_S = 4.0
LAST_CHECKS_S = 3.0
"""How long the end of a healthy job may wait for the nodes to compare their last operations."""

_encode = msgspec.msgpack.encode


class ClusterSession:
    def __init__(self, rendezvous: Rendezvous, node: LocalNode, clock: Clock) -> None:
        self.rendezvous, self.node, self.clock = rendezvous, node, clock
        self.bus = MessageBus(rendezvous, clock)
        self.membership = Membership(rendezvous, self.bus, clock)
        self.prober = Prober()
        self.open_round: CollectionRound | None = None
        """The round that this node is leading now."""
        self.own_part: tuple[Snapshot, float] | None = None
        """This node's evidence for the latest round, and when it was collected."""
        self.answered_round = self.finished_round = self.fault_round = self.last_verdict_round = 0
        self.read_verdict_round = 0
        """Of the last verdict that this node received from its leader."""
        self.first_round_after_end = 0
        """The first round to which this node contributed after its ranks had ended."""
        self.has_led = self.is_awaiting_verdict = self.is_closed = False
        self.survey: messages.SurveyRequest | None = None
        """The one that this node is asking for now."""
        self.owes_last_survey = False
        """This node leads, and has yet to compare the nodes' last operations."""
        self.range_request: messages.RangeRequest | None = None
        self.difference: messages.Difference | None = None
        self.has_compared_last = False
        """These three are what this node tells the others while it leads."""
        self.is_round_wanted = False
        """A survey or the digests have shown a fault, which only a round can confirm."""
        self.expects_message = False
        """The coordinator should tick faster: a verdict takes several messages, and each waits for a tick."""
        self.left_s: float | None = None
        self.group_created_s = clock.monotonic()
        """When this node's ranks got their first process group, or when the session began."""
        self._is_starting = node.launch.is_starting
        self._listener: ProbeListener | None = None
        self._last_published: object = None
        self._began_s: dict[str, float] = {}

    @property
    def _ended_without_fault(self) -> bool:
        leader = self.membership.leader
        all_ended = leader.ended_without_fault if leader else not self.membership.others_run and not self.open_round
        has_fault = self.fault_round or self.is_awaiting_verdict
        return 0 < self.first_round_after_end <= self.finished_round and all_ended and not has_fault

    @property
    def needs_verdict(self) -> bool:
        """This node has raised an alarm, and no round has settled it."""
        return bool(self.node.status.alarm) and not self.fault_round and not self._ended_without_fault

    @property
    def has_just_ended(self) -> bool:
        return self.node.ended_s is not None and self.clock.monotonic() - self.node.ended_s < LAST_CHECKS_S

    @property
    def is_comparing_calls(self) -> bool:
        """The leader is asking about digests that differ, or has yet to compare the last ones of this node."""
        state = self.membership.leader or self
        is_healthy = not (self.node.status.failed_ranks or self.fault_round)
        awaits_last = self.has_just_ended and not state.has_compared_last and bool(self.membership.present)
        return is_healthy and bool(self.node.digests) and bool(state.range_request or state.difference or awaits_last)

    def refresh(self) -> bool:
        """Returns whether the leader or the attempt has changed. Round numbers and verdicts then no longer hold."""
        if self._is_starting and not self.node.launch.is_starting:
            self.group_created_s, self._is_starting = self.clock.monotonic(), False
        attempt = self.membership.attempt
        self.membership.refresh(self.node.launch, self.node.is_running)
        is_same_attempt = attempt == self.membership.attempt
        was_replaced_as_leader = self.has_led and self.membership.leader is not None
        if self.left_s is not None or (is_same_attempt and not was_replaced_as_leader):
            return False
        self.open_round, self.has_led, self.is_awaiting_verdict = None, False, False
        # The primary continues the backup's numbering.
        self.finished_round = self.finished_round if is_same_attempt and self.membership.is_primary_or_backup else 0
        self.answered_round = self.fault_round = self.last_verdict_round = self.first_round_after_end = 0
        self.read_verdict_round, self.range_request, self.difference = 0, None, None
        return True

    def collect_part(self, round_number: int) -> Snapshot:
        part = self.node.collect()
        attempt = self.membership.attempt if self.membership.peers else ""
        part.launch = Launch(self.membership.job, attempt, round_number)
        self.own_part = part, self.clock.monotonic()
        if self.node.ended_s is not None:
            self.first_round_after_end = self.first_round_after_end or round_number
        return part

    def send_part(self, round_number: int) -> None:
        part = self.collect_part(0 if round_number == FINAL_ROUND else round_number)
        self.bus.send(messages.part_topic(self.membership.attempt), _encode(part_of(round_number, part)))
        self.answered_round = round_number

    def _node_info(self) -> NodeInfo:
        launch, membership = self.node.launch, self.membership
        if self._listener is None and (membership.peers or membership.incompatible):
            store = self.rendezvous.store
            towards = store.host if store else launch.environment.get("MASTER_ADDR")
            self._listener = ProbeListener(towards or platform.node())
        address = self._listener.address if self._listener else None
        return NodeInfo(platform.node(), launch.ranks, address, launch.started_ns, PROTOCOL_VERSION)

    def _leader_state(self, info: NodeInfo) -> LeaderState:
        launch = self.node.launch
        return LeaderState(
            node=info,
            job=self.membership.job,
            attempt=self.membership.attempt,
            is_backup=not self.rendezvous.meeting.is_host,
            rendezvous=launch.rendezvous,
            world_size=launch.world_size,
            age_s=launch.age_s,
            is_running=self.node.is_running and not self.fault_round,
            open_round=self.open_round.number if self.open_round else 0,
            finished_round=self.finished_round,
            fault_round=self.fault_round,
            has_left=self.left_s is not None,
            ended_without_fault=self._ended_without_fault,
            survey=self.survey,
            range_request=self.range_request,
            difference=self.difference,
            has_compared_last=self.has_compared_last,
        )

    def _heartbeat(self, info: NodeInfo) -> Heartbeat:
        """A leader of another version cannot read our part. It learns that at once, instead of waiting for it."""
        other = self.membership.incompatible_leader
        declines_round = other and other.open_round and not self.membership.leader and self.left_s is None
        answered_round = other.open_round if other and declines_round else self.answered_round
        return Heartbeat(info, self.node.status, answered_round, self.read_verdict_round, self.node.digests)

    def _has_just_begun(self, state: str, holds: object) -> bool:
        now_s = self.clock.monotonic()
        if not holds:
            self._began_s.pop(state, None)
        return bool(holds) and now_s - self._began_s.setdefault(state, now_s) < _HURRY_S

    def _set_polling_rate(self) -> None:
        status = self.node.status
        has_new_stop = self._has_just_begun("stop", STOPPED in status.standstill)
        may_start_round = self._has_just_begun("standstill", self.membership.is_primary_or_backup and status.standstill)
        is_in_round = self.open_round or self.answered_round > self.finished_round
        expects_verdict = is_in_round or status.alarm is Alarm.FAULT or has_new_stop or may_start_round
        is_hurried = self.is_comparing_calls or (expects_verdict and not self.fault_round)
        self.bus.period_s = self.rendezvous.period_s / (2 if is_hurried else 1)
        has_new_exchange = self._has_just_begun("exchange", self.open_round or self.is_comparing_calls)
        self.expects_message = has_new_stop or has_new_exchange

    def publish(self) -> None:
        membership, info = self.membership, self._node_info()
        self.prober.add({sender: peer.node.probe_address for sender, peer in membership.peers.items()})
        heartbeat, status = self._heartbeat(info), self.node.status
        if membership.attempt:
            self.bus.publish(messages.heartbeat_topic(membership.attempt), _encode(heartbeat))
        if membership.is_primary_or_backup:
            self.bus.publish(messages.LEADER_TOPIC, _encode(self._leader_state(info)))
        self._set_polling_rate()
        open_round = self.open_round and self.open_round.number
        rounds = heartbeat.answered_round, open_round, self.finished_round, self.read_verdict_round
        comparison = self.range_request, self.has_compared_last, status.has_ended
        faults = status.alarm, status.failed_ranks, STOPPED in status.standstill
        urgent_fields = membership.attempt, info, faults, rounds, comparison, self.left_s
        if urgent_fields != self._last_published:
            self._last_published = urgent_fields
            self.bus.wake()

    def close(self) -> None:
        """The last node to leave deletes the job's messages."""
        membership, self.is_closed = self.membership, True
        others, attempt = membership.peers | membership.incompatible, membership.attempt
        versions = {sender: peer.node.version for sender, peer in others.items()} | {self.bus.sender: PROTOCOL_VERSION}
        is_last = membership.is_primary_or_backup and not any(map(membership.is_present, others.values()))
        parts = [(messages.part_topic(attempt, version), sender) for sender, version in versions.items()]
        of_attempt = messages.verdict_topic, messages.survey_topic, messages.range_topic, messages.heartbeat_topic
        topics = *(topic(attempt) for topic in of_attempt), messages.LEADER_TOPIC
        withdrawals = parts + [(topic, sender) for topic in topics for sender in versions]
        self.bus.close(withdrawals if is_last else [], FLUSH_TIMEOUT_S)
        if self._listener:
            self._listener.close()
