"""Which attempt at the job this node belongs to, whom it has heard from, and who joins the evidence."""

import os
import time
from typing import Generic, NamedTuple, TypeVar

import msgspec

from hangdoctor.coordinator.nodes.mailroom import Letter, Mailroom
from hangdoctor.coordinator.nodes.meeting import Site, Venue
from hangdoctor.coordinator.nodes.messages import LAST_LOOK, ORDERS, SUMMARIES, Card, Orders, Summary

Message = TypeVar("Message")

_SILENT_S = 3.0  # and two periods
_SAME_START_S = 5.0
_FIRST_SEARCH_S = 3.0


class Heard(Generic[Message]):
    def __init__(self, letter: Letter, message: Message) -> None:
        self.letter, self.message = letter, message


class Peer(NamedTuple):
    card: Card
    summary: Summary | None
    silent_s: float
    has_left: bool
    is_first: bool
    """It has rank 0."""


def _is_same_launch(orders: Orders, site: Site, is_running: bool) -> bool:
    """A launcher stops every old rank before it starts a new one, so two nodes that both run are in one attempt.

    Restart counts cannot tell: torchrun raises only that of the node which failed.
    """
    if site.ranks and (orders.world_size != site.world_size or not set(site.ranks).isdisjoint(orders.card.ranks)):
        return False
    if site.ranks and orders.rendezvous and site.rendezvous and orders.rendezvous != site.rendezvous:
        return False
    if orders.is_running and is_running:
        return True
    return not site.number("TORCHELASTIC_MAX_RESTARTS") and abs(orders.age_s - site.age_s) < _SAME_START_S


class Roster:
    def __init__(self, venue: Venue, mailroom: Mailroom) -> None:
        self._mailroom, self._is_first = mailroom, venue.meeting.is_host
        self.job, self.attempt = venue.job, os.urandom(6).hex() if self._is_first else ""
        self.silent_after_s = _SILENT_S + 2 * venue.period_s
        self.gives_orders = self._is_first
        self.peers: dict[str, Peer] = {}
        self._orders: dict[str, Heard[Orders]] = {}
        self._summaries: dict[str, Heard[Summary]] = {}
        self._latecomers: set[str] = set()
        self._search_s = _FIRST_SEARCH_S

    def _decode(self, topic: str, kind: type[Message], known: dict[str, Heard[Message]]) -> None:
        for sender, letter in self._mailroom.letters(topic).items():
            if sender == self._mailroom.sender:
                continue
            if sender in known and known[sender].letter.content == letter.content:
                known[sender].letter = letter
                continue
            try:
                known[sender] = Heard(letter, msgspec.msgpack.decode(letter.content, type=kind))
            except msgspec.DecodeError:  # from another release
                continue

    def _is_fresh(self, letter: Letter) -> bool:
        return time.monotonic() - letter.heard_s < self.silent_after_s

    def _find_attempt(self, site: Site, is_running: bool) -> None:
        for heard in self._orders.values():
            orders, is_live = heard.message, heard.letter.is_live and self._is_fresh(heard.letter)
            if is_live and not orders.has_left and not orders.is_deputy and _is_same_launch(orders, site, is_running):
                if self.attempt != orders.attempt:
                    self._summaries, self._latecomers = {}, set()
                self.job, self.attempt = orders.job, orders.attempt
                return
        tried_s = self._mailroom.tried_s
        if not self.attempt and tried_s and time.monotonic() - tried_s > self._search_s:
            self._search_s = 1.5 * (time.monotonic() - tried_s)
            self._mailroom.meet_again()

    def refresh(self, site: Site, is_running: bool) -> None:
        self._decode(ORDERS, Orders, self._orders)
        # A driver outlives the launches that it starts, and a pod may restart before the first node does.
        may_move_on = (not site.ranks or site.is_starting) and not self._is_first and self.leader is None
        if not self.attempt or may_move_on:
            self._find_attempt(site, is_running)
        self.gives_orders = self._is_first or bool(self.attempt and site.world_size - 1 in site.ranks)
        self._mailroom.follow(ORDERS, *([SUMMARIES + self.attempt] if self.gives_orders else []))
        known_senders = set(self._summaries)
        self._decode(SUMMARIES + self.attempt, Summary, self._summaries)
        self._note_latecomers(known_senders)
        now_s, self.peers = time.monotonic(), {}
        for sender, told in self._summaries.items():
            if sender in self._latecomers:
                continue
            summary = told.message
            has_left = summary.part_for == LAST_LOOK
            self.peers[sender] = Peer(summary.card, summary, now_s - told.letter.heard_s, has_left, False)
        for sender, heard in self._orders_of_attempt():
            known, orders = self.peers.get(sender), heard.message
            has_left = orders.has_left or bool(known and known.has_left)
            silent_s = now_s - heard.letter.heard_s
            self.peers[sender] = Peer(orders.card, known and known.summary, silent_s, has_left, not orders.is_deputy)

    def _note_latecomers(self, known_senders: set[str]) -> None:
        """A pod that has restarted by itself brings new processes for ranks that this attempt already had."""
        if newcomers := self._summaries.keys() - known_senders:
            cards = [self._summaries[sender].message.card for sender in known_senders]
            holders = {rank: card for card in cards for rank in card.ranks}
            for sender in newcomers:
                new = self._summaries[sender].message.card
                earlier = (holders[rank] for rank in new.ranks if rank in holders)
                if any(old.host != new.host or old.started < new.started for old in earlier):
                    self._latecomers.add(sender)

    def _orders_of_attempt(self) -> list[tuple[str, Heard[Orders]]]:
        heard = (item for item in self._orders.items() if item[0] not in self._latecomers)
        ours = [item for item in heard if item[1].message.attempt == self.attempt]
        return sorted(ours, key=lambda item: item[1].message.is_deputy)

    @property
    def orders(self) -> dict[str, Orders]:
        """The last that were heard, the first node's before its deputy's."""
        return {sender: heard.message for sender, heard in self._orders_of_attempt()}

    @property
    def leader(self) -> Orders | None:
        """None if this node has to join whatever it can hear by itself. At worst two do, and write two bundles."""
        fresh = (h.message for _, h in self._orders_of_attempt() if self._is_fresh(h.letter) and not h.message.has_left)
        return None if self._is_first else next(fresh, None)

    def is_silent(self, peer: Peer) -> bool:
        return not peer.has_left and peer.silent_s >= self.silent_after_s

    @property
    def present(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if not peer.has_left and not self.is_silent(peer)]

    @property
    def others_run(self) -> bool:
        return any(p.card.ranks and p.summary and not p.summary.standing.has_ended for p in self.present)

    @property
    def others_wait(self) -> bool:
        """They run, or have ended and wait for a verdict."""
        return any(peer.card.ranks for peer in self.present)
