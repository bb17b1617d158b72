"""Finds the first position at which the members of a group called differently: from their digests, then their calls.

Only `signatures` decides whether calls differ. Digests may also differ for a good reason, as when one rank issues from
Python what another issues from C++.
"""

import math
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from hangdoctor.analysis.align import signatures
from hangdoctor.model.call_log import CallRange, Digest, LogKind, log_kind, sum_slice

Member = TypeVar("Member", bound=Hashable)

_MODULUS = 1 << 32
_FREE_REFUTATIONS = 3
_LONGEST_PAUSE_S = 60.0


@dataclass
class Classes(Generic[Member]):
    position: int
    by_sum: dict[int, list[Member]]


def classes(digests: Mapping[Member, Digest]) -> Classes[Member] | None:
    """The members by their sum at the latest position for which all have one. None if they are too far apart."""
    low = min([digest.position for digest in digests.values()])
    high = max([digest.position + digest.ahead for digest in digests.values()])
    level = 0
    while (high >> level) - (low >> level) > 1:
        level += 1
    where = sum_slice(level, low >> level)
    by_bytes: dict[bytes, list[Member]] = {}
    for member, digest in digests.items():
        by_bytes.setdefault(digest.sums[where], []).append(member)
    if b"" in by_bytes:  # the digests have no such level
        return None
    return Classes(low >> level << level, {int.from_bytes(total, "little"): each for total, each in by_bytes.items()})


@dataclass
class Suspicion(Generic[Member]):
    """These members, one of each class, may have called differently between the two positions."""

    first: int
    last: int
    members: list[Member]


class DigestComparison(Generic[Member]):
    """Follows one group. Sums that differ for a good reason do so for ever, so it compares how they have grown."""

    def __init__(self) -> None:
        self._compared = self._refutations = 0
        self._sums: dict[Member, int] = {}
        self._refuted_s = self._paused_until_s = -math.inf
        self._has_differed = False

    def is_paused(self, now_s: float) -> bool:
        return now_s < self._paused_until_s

    def compare(self, digests: Mapping[Member, Digest]) -> Suspicion[Member] | None:
        if self._has_differed or len(digests) < 2:
            return None
        found = classes(digests)
        has_newcomer = not digests.keys() <= self._sums.keys()
        if found is None or (found.position <= self._compared and not has_newcomer):
            return None
        compared, before = self._compared, self._sums
        self._compared = found.position
        self._sums = {member: total for total, members in found.by_sum.items() for member in members}
        if len(found.by_sum) == 1:
            return None
        growths = {
            next(((total - before[member]) % _MODULUS for member in members if member in before), None)
            for total, members in found.by_sum.items()
        }
        if len(growths) == 1 and None not in growths:
            return None
        first = 1 if has_newcomer else compared + 1
        return Suspicion(first, found.position, [members[0] for members in found.by_sum.values()])

    def conclude(self, calls_differ: bool, now_s: float) -> None:
        """Only the first difference is reported. Digests that keep differing for a good reason get longer pauses."""
        if calls_differ:
            self._has_differed = True
            return
        is_repeat = now_s - self._refuted_s < 2 * _LONGEST_PAUSE_S
        self._refutations, self._refuted_s = min(self._refutations + 1, 16) if is_repeat else 1, now_s
        if self._refutations > _FREE_REFUTATIONS:
            self._paused_until_s = now_s + min(2.0 ** (self._refutations - _FREE_REFUTATIONS), _LONGEST_PAUSE_S)


class SplitsComparison(DigestComparison[Member]):
    """Follows the all_to_all calls of one group. Each member stands for a node, and all their sums add up to 0."""

    _total = 0

    def compare(self, digests: Mapping[Member, Digest]) -> Suspicion[Member] | None:
        has_every_rank = {each.group_size for each in digests.values()} == {sum(d.ranks for d in digests.values())}
        found = classes(digests) if has_every_rank and not self._has_differed else None
        if found is None or found.position <= self._compared:
            return None
        compared, before, self._compared = self._compared, self._total, found.position
        self._total = sum(total * len(members) for total, members in found.by_sum.items()) % _MODULUS
        return Suspicion(compared + 1, found.position, list(digests)) if self._total != before else None


def comparison_of(key: int) -> DigestComparison[Member]:
    return SplitsComparison() if log_kind(key) == LogKind.SPLITS else DigestComparison()


def sum_of_digests(digests: Sequence[Digest], group_size: int) -> Digest:
    words = struct.Struct(f"<{len(digests[0].sums) // 4}I")
    sums = (sum(column) % _MODULUS for column in zip(*(words.unpack(each.sums) for each in digests), strict=True))
    low, high = (pick(digest.position for digest in digests) for pick in (min, max))
    return Digest(digests[0].group, digests[0].pid, low, words.pack(*sums), high - low, len(digests), group_size)


def sum_of_balances(ranges: Sequence[CallRange]) -> CallRange:
    """At the positions that all of them have."""
    common = set.intersection(*(set(each.balances) for each in ranges)) if ranges else set()
    return CallRange([], {}, {at: sum(each.balances[at] for each in ranges) % _MODULUS for at in common})


def first_difference(ranges: Sequence[CallRange]) -> int | None:
    """There must be a range for each suspected member, even if it is empty."""
    if unbalanced := [position for position, balance in sum_of_balances(ranges).balances.items() if balance]:
        return min(unbalanced)
    positions = sorted(set[int]().union(*(each.calls for each in ranges)))
    agreeing: set[tuple[int | None, ...]] = set()
    rows = zip(*(map(each.calls.get, positions) for each in ranges), strict=True)
    for position, indexes in zip(positions, rows, strict=True):
        if indexes not in agreeing:
            calls = {n: ranges[n].distinct[index] for n, index in enumerate(indexes) if index is not None}
            if signatures.compare(calls):
                return position
            agreeing.add(indexes)
    return None
