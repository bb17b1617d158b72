"""Finds a mismatch between nodes that the job runs past.

Heartbeats carry digests of the groups that span nodes. When those differ, the leader asks one rank of each class for
its calls, and finds the first that differs. Then every node adds that call to its part of a round.
"""

import contextlib
import math
import time
import zlib

import msgspec

from hangdoctor.analysis.align.digests import DigestComparison, comparison_of, first_difference
from hangdoctor.cluster.messages import Difference, LeaderState, Part, RangeRequest, Source, range_topic
from hangdoctor.cluster.session import ClusterSession
from hangdoctor.model.call_log import CallRange, Digest

_CPU_SHARE = 0.01
_ANSWER_TIMEOUT_S = 10.0  # plus four heartbeat periods
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_MAX_ANSWER_BYTES = 32 << 20


def _own_ranges(session: ClusterSession, request: RangeRequest) -> list[CallRange]:
    logs = session.node.call_logs
    logs.hold(request.group)
    pids = (pid for sender, pid in request.sources if sender == session.bus.sender)
    return [logs.read_range(request.group, pid, request.first, request.last) for pid in pids]


def _decode_ranges(message: bytes, number: int) -> list[CallRange] | None:
    with contextlib.suppress(msgspec.DecodeError, zlib.error):
        if (answer := msgspec.msgpack.decode(message, type=Part)).round == number:
            content = zlib.decompressobj().decompress(answer.content, _MAX_ANSWER_BYTES)
            ranges = msgspec.msgpack.decode(content, type=list[CallRange])
            return [each for each in ranges if set(each.calls.values()) <= set(range(len(each.distinct)))]
    return None


class ComparisonFollower:
    def __init__(self, session: ClusterSession) -> None:
        self._session = session
        self._request: RangeRequest | None = None
        self._difference: Difference | None = None

    def answer(self, leader: LeaderState) -> None:
        """Call this before answering a round."""
        session = self._session
        if leader.difference and leader.difference != self._difference:
            session.node.call_logs.keep(leader.difference.group, leader.difference.position)
        request, self._difference = leader.range_request, leader.difference
        if request == self._request:
            return
        self._request = request
        if request is None:
            session.node.call_logs.hold(None)
        elif ranges := _own_ranges(session, request):
            answer = Part(request.number, zlib.compress(msgspec.msgpack.encode(ranges), 1))
            session.bus.send(range_topic(session.membership.attempt), msgspec.msgpack.encode(answer))
            session.bus.wake()


class ComparisonLeader:
    def __init__(self, session: ClusterSession) -> None:
        self._session = session
        self._comparisons: dict[int, DigestComparison[Source]] = {}
        self._answers: dict[str, list[CallRange]] = {}
        self._due_s = self._deadline_s = -math.inf
        self._pause_s = _FIRST_PAUSE_S

    def poll(self) -> None:
        """Call this while no round is open. It sets `is_round_wanted` when it has found calls that differ."""
        session, now_s = self._session, self._session.clock.monotonic()
        if session.is_round_wanted:
            return
        session.difference = None
        if session.range_request:
            self._poll_answers(session.range_request)
            return
        is_last = session.node.ended_s is not None and not session.membership.others_run
        if now_s >= self._due_s or (is_last and not session.has_compared_last):
            began_s = time.thread_time()
            self._compare(is_last)
            self._due_s = now_s + (time.thread_time() - began_s) / _CPU_SHARE
            session.has_compared_last = is_last and not session.range_request
            if session.range_request:
                self._ask(session.range_request)

    def _digests(self) -> dict[int, dict[Source, Digest]]:
        session, membership = self._session, self._session.membership
        beats = ((sender, peer.heartbeat) for sender, peer in membership.peers.items() if membership.is_present(peer))
        by_sender = {session.bus.sender: session.node.digests} | {s: beat.digests for s, beat in beats if beat}
        by_group: dict[int, dict[Source, Digest]] = {}
        for sender, digests in by_sender.items():
            for digest in digests:
                by_group.setdefault(digest.group, {})[sender, digest.pid] = digest
        return by_group

    def _compare(self, is_last: bool) -> None:
        session, by_group = self._session, self._digests()
        self._comparisons = {key: self._comparisons.get(key) or comparison_of(key) for key in by_group}
        for key, comparison in self._comparisons.items():
            may_compare = is_last or not comparison.is_paused(session.clock.monotonic())
            if may_compare and (found := comparison.compare(by_group[key])):
                number = session.clock.time_ns()
                session.range_request = RangeRequest(number, key, found.first, found.last, found.members)
                return

    def _ask(self, request: RangeRequest) -> None:
        session = self._session
        session.publish()
        self._answers = {session.bus.sender: _own_ranges(session, request)}
        self._deadline_s = session.clock.monotonic() + _ANSWER_TIMEOUT_S + 4 * session.rendezvous.period_s
        session.bus.fetch(range_topic(session.membership.attempt))

    def _poll_answers(self, request: RangeRequest) -> None:
        session, topic = self._session, range_topic(self._session.membership.attempt)
        messages, now_s = session.bus.take(topic), session.clock.monotonic()
        missing = {sender for sender, _ in request.sources} - self._answers.keys()
        for sender in missing & (messages or {}).keys():
            if messages and (answer := _decode_ranges(messages[sender], request.number)) is not None:
                self._answers[sender] = answer
        if not missing <= self._answers.keys() and now_s < self._deadline_s:
            if messages is not None:
                session.bus.fetch(topic)
            return
        ranges = [each for answer in self._answers.values() for each in answer]
        position = first_difference(ranges + [CallRange([], {})] * (len(request.sources) - len(ranges)))
        self._comparisons[request.group].conclude(position is not None, now_s)
        if position is not None:
            session.node.call_logs.keep(request.group, position)
            session.difference, session.is_round_wanted = Difference(request.group, position), True
            # One mistake can show in a thousand groups, and each would cost a round.
            self._due_s, self._pause_s = now_s + self._pause_s, min(2 * self._pause_s, _LONGEST_PAUSE_S)
        session.range_request, self._answers = None, {}
        session.node.call_logs.hold(None)
