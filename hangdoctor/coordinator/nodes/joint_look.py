"""One call for every node's evidence, and the snapshot of the whole job that comes of it."""

import time

import msgspec
from msgspec import structs

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.merge import merge
from hangdoctor.bundle.parts import decode_part, encode_part
from hangdoctor.coordinator.incident import Incident
from hangdoctor.coordinator.nodes.door import KnownDoors
from hangdoctor.coordinator.nodes.mailroom import Mailroom
from hangdoctor.coordinator.nodes.messages import LAST_LOOK, PARTS, Part
from hangdoctor.coordinator.nodes.roster import Peer, Roster
from hangdoctor.model.errors import InputError
from hangdoctor.model.nodes import Knock, Silence
from hangdoctor.model.snapshot import Gap, Snapshot

_PARTS_S = 20.0
_FETCH_S = 60.0


def aged(snapshot: Snapshot, seconds: float) -> Snapshot:
    """Of processes that have ended, as a look that much later would have found them."""
    later_ns = int(seconds * 1e9)
    processes = [structs.replace(p, observed_ns=p.observed_ns + later_ns) for p in snapshot.processes]
    return structs.replace(snapshot, processes=processes)


class JointLook:
    def __init__(self, number: int, roster: Roster, mailroom: Mailroom, hosts_the_exchange: bool) -> None:
        """`hosts_the_exchange`: the first node does, so nobody can be heard without it."""
        self.number, self._roster, self._mailroom = number, roster, mailroom
        self._first_is_direct = hosts_the_exchange
        self._began_s = time.monotonic()
        self._fetching_s: float | None = None
        self._letters: dict[str, bytes] = {}
        self.senders: list[str] = []
        """Of the parts that were joined."""
        self.outage_s: float | None = None
        """For how long a node that may well be healthy has not been heard. Its ranks may have an excuse."""

    def _has_answered(self, peer: Peer) -> bool:
        return peer.summary is not None and peer.summary.part_for in (self.number, LAST_LOOK)

    def is_complete(self) -> bool:
        peers, now_s = self._roster.peers.values(), time.monotonic()
        if self._fetching_s is None:
            answers_are_in = all(self._has_answered(p) or p.has_left or self._roster.is_silent(p) for p in peers)
            if not answers_are_in and now_s - self._began_s < _PARTS_S + 2 * self._roster.silent_after_s:
                return False
            if not any(self._has_answered(p) or p.has_left for p in peers):
                return True
            self._fetching_s = now_s
            self._mailroom.fetch(PARTS + self._roster.attempt)
        letters = self._mailroom.take(PARTS + self._roster.attempt)
        self._letters = letters or {}
        return letters is not None or bool(self._mailroom.problem) or now_s - self._fetching_s > _FETCH_S

    def _parts(self, gaps: list[Gap]) -> dict[str, Snapshot]:
        parts = {}
        for sender, peer in self._roster.peers.items():
            try:
                part = msgspec.msgpack.decode(self._letters.pop(sender), type=Part)
                if part.look == LAST_LOOK:
                    parts[sender] = aged(decode_part(part.content), peer.silent_s)
                elif part.look == self.number:
                    parts[sender] = decode_part(part.content)
            except KeyError:
                continue
            except (msgspec.DecodeError, InputError) as error:
                gaps.append(Gap(f"the part of node {peer.card.host}", f"{error}; run the same hangdoctor on each node"))
        return parts

    def _silence(self, peer: Peer, own: Snapshot, knock: Knock, waited_s: float) -> Silence:
        peers = self._roster.peers.values()
        hears_nobody = self._mailroom.problem or all(map(self._roster.is_silent, peers))
        hosts_it = self._first_is_direct and any(other.is_first for other in peers)
        was_relayed = bool(hears_nobody and hosts_it and not peer.is_first) or (
            bool(self._mailroom.problem) and not self._first_is_direct
        )
        failed = peer.summary.standing.failed if peer.summary else ()
        lasted_s = round(max(0.0, peer.silent_s - waited_s), 1)
        return Silence(peer.card.host, peer.card.ranks, own.processes[0].host, lasted_s, knock, was_relayed, failed)

    def join(self, own: Snapshot, collected_s: float, doors: KnownDoors) -> Incident:
        """Adds what this node could not hear to its own part too."""
        peers, waited_s = self._roster.peers, time.monotonic() - collected_s
        parts = self._parts(own.gaps)
        self.senders = list(parts)
        unheard = [sender for sender, peer in peers.items() if sender not in parts and not peer.has_left]
        knocks = doors.knock(unheard)
        own.silences = [self._silence(peers[s], own, knocks.get(s, "not tried"), waited_s) for s in unheard]
        unclear = ("answered", "not tried") if self._mailroom.problem else ("answered",)
        self.outage_s = min((s.lasted_s for s in own.silences if s.knock in unclear), default=None)
        whole = merge([decode_part(encode_part(own)), *parts.values()]) if parts else own
        diagnosis = diagnose(whole)
        if parts and diagnosis.state != "idle" and not any(finding.culprits for finding in diagnosis.findings):
            knocks = doors.knock([sender for sender in parts if not peers[sender].has_left])
            cut = [
                self._silence(peers[s], own, knock, waited_s) for s, knock in knocks.items() if knock == "unanswered"
            ]
            own.silences, whole.silences = own.silences + cut, whole.silences + cut
            diagnosis = diagnose(whole) if cut else diagnosis
        return Incident(whole, diagnosis)
