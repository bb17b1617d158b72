"""Posts and fetches on a thread of its own, so that the node is heard also while its coordinator is busy."""

import itertools
import os
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from hangdoctor.coordinator.nodes.courier import Courier, Unreachable
from hangdoctor.coordinator.nodes.meeting import Venue
from hangdoctor.coordinator.nodes.sealing import Seal
from hangdoctor.journal import places

_LOAD_S, _OPEN_S, _CALL_S, _BULK_S = 180.0, 15.0, 10.0, 60.0
_FIRST_RETRY_S, _RAREST_RETRY_S = 0.25, 300.0
_STALE_S = 90.0  # a coordinator that has said nothing new for so long must not seem well
_TRIES = 3


class Letter(NamedTuple):
    content: bytes
    serial: int
    heard_s: float
    """When it was first seen, on this node's monotonic clock."""
    is_live: bool
    """It differs from an earlier one that was seen, so it is no leftover."""


class Mailroom:
    """The coordinator's thread and this one each replace what they own whole, so they need no lock."""

    def __init__(self, venue: Venue) -> None:
        self.sender = os.urandom(6).hex()
        self.period_s = venue.period_s
        self.problem = ""
        """Why the exchange cannot be reached, while that lasts."""
        self.tried_s: float | None = None
        """When the first attempt to reach it came to an end."""
        self._venue, self._own_secret = venue, os.urandom(32)
        self._serials = itertools.count(1)
        self._beats: dict[str, tuple[bytes, float]] = {}
        self._outbox: list[tuple[str, bytes]] = []
        self._followed: tuple[str, ...] = ()
        self._wanted: list[str] = []
        self._letters: dict[str, dict[str, Letter]] = {}
        self._fetched: dict[str, dict[str, bytes]] = {}
        self._courier: Courier | None = None
        self._seal: Seal | None = None
        self._withdrawals: list[tuple[str, str]] | None = None
        self._cycles = self._failed_posts = 0
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def keep_posting(self, topic: str, content: bytes) -> None:
        self._beats[topic] = content, time.monotonic()

    def post(self, topic: str, content: bytes) -> None:
        """Goes out before anything that is given to `keep_posting` later."""
        self._outbox.append((topic, content))

    def hurry(self) -> None:
        if not self.problem:
            self._wake.set()

    def follow(self, *topics: str) -> None:
        self._followed = topics

    def letters(self, topic: str) -> dict[str, Letter]:
        return self._letters.get(topic, {})

    def fetch(self, topic: str) -> None:
        """Reads a topic once. `take` then has it."""
        self._fetched.pop(topic, None)
        self._wanted.append(topic)
        self.hurry()

    def take(self, topic: str) -> dict[str, bytes] | None:
        return self._fetched.pop(topic, None)

    def meet_again(self) -> None:
        """What was found may have been the exchange or the secret of an earlier attempt."""
        self._seal = None

    def flush(self, seconds: float) -> None:
        deadline, cycles = time.monotonic() + seconds, self._cycles
        while self._cycles < cycles + 2 and not self.problem and time.monotonic() < deadline:
            self._wake.set()
            time.sleep(0.01)

    def close(self, withdrawals: Iterable[tuple[str, str]], seconds: float) -> None:
        self._withdrawals = list(withdrawals)
        self._wake.set()
        self._thread.join(0 if self.problem or self.tried_s is None else seconds)

    def _meet(self) -> tuple[Courier, Seal]:
        if self._courier is None or not self._courier.is_alive:
            self._courier, self._seal = Courier(), None
            try:
                self._courier.call(_LOAD_S, "load", self._venue.scheme)
            except Unreachable:
                self._courier.end()
                raise
        if (seal := self._seal) is None:
            self._courier.call(_OPEN_S, "open", *self._venue.meeting)
            secret = self._venue.secret or self._courier.call(_OPEN_S, "hand_over", self._own_secret)
            seal = self._seal = Seal(secret, self._venue.meeting.job)
        return self._courier, seal

    def _read(self, courier: Courier, seal: Seal, topic: str, seconds: float) -> dict[str, tuple[int, bytes]]:
        sealed: dict[str, bytes] = courier.call(seconds, "read", topic)
        return {sender: opened for sender in list(sealed) if (opened := seal.open(topic, sender, sealed.pop(sender)))}

    def _send(self, courier: Courier, seal: Seal) -> None:
        def post(topic: str, content: bytes, seconds: float) -> None:
            sealed = seal.close(topic, self.sender, next(self._serials), content)
            courier.call(seconds, "post", topic, self.sender, sealed)

        beats = dict(self._beats)
        while self._outbox:
            self._failed_posts += 1
            if self._failed_posts <= _TRIES:  # one that the exchange never takes must not silence the node
                post(*self._outbox[0], _BULK_S)
            self._outbox.pop(0)
            self._failed_posts = 0
        for topic, (content, given_s) in beats.items():
            if time.monotonic() - given_s < _STALE_S:
                post(topic, content, _CALL_S)

    def _cycle(self) -> None:
        courier, seal = self._meet()
        self._send(courier, seal)
        for topic in self._followed:
            letters = dict(self.letters(topic))
            for sender, (serial, content) in self._read(courier, seal, topic, _CALL_S).items():
                if (known := letters.get(sender)) is None or serial > known.serial:
                    is_live = known is not None and (known.is_live or content != known.content)
                    letters[sender] = Letter(content, serial, time.monotonic(), is_live)
            self._letters[topic] = letters
        while self._wanted:
            found = self._read(courier, seal, self._wanted[0], _BULK_S)
            self._fetched[self._wanted.pop(0)] = {sender: content for sender, (_, content) in found.items()}

    def _run(self) -> None:
        retry_s = _FIRST_RETRY_S
        while self._withdrawals is None:
            self._wake.clear()
            try:
                self._cycle()
                self.problem, retry_s = "", _FIRST_RETRY_S
            except Exception as error:
                if not isinstance(error, Unreachable | OSError):
                    places.log_internal_error(error)
                self.problem, self._seal = str(error), None
                retry_s = min(retry_s * 1.3, _RAREST_RETRY_S)
            self._cycles += 1
            self.tried_s = self.tried_s or time.monotonic()
            if self._withdrawals is None:
                self._wake.wait(retry_s if self.problem else self.period_s)
        self._leave(self._withdrawals)

    def _leave(self, withdrawals: list[tuple[str, str]]) -> None:
        if self._courier is None:
            return
        try:
            for topic, sender in () if self.problem else withdrawals:
                self._courier.call(_CALL_S, "withdraw", topic, sender)
        except Unreachable:
            pass
        self._courier.end()
