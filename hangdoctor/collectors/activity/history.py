"""Keeps the activity that is more than a trickle or a blip."""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from msgspec import structs

from hangdoctor.collectors.activity.amounts import Actor, Amount
from hangdoctor.model.activity import MIN_CORES, Activity, ActivityKind
from hangdoctor.readers.masking import mask_text

_MIN_BYTES_PER_S = 100_000
_AVERAGED_OVER_S = 10.0
_SUSTAINED_S = 1.5
_PAUSE_NS = 3_000_000_000
_MAX_ACTIVITIES = 12
_MAX_POOL_TIDS = 4

_Key = tuple[ActivityKind, Actor | None]
"""None stands for the sum of the actors that each do too little, as the members of a large pool do."""


class _Interval(NamedTuple):
    ended_s: float
    seconds: float
    quantities: dict[_Key, float]


def _floor(kind: ActivityKind) -> float:
    return MIN_CORES if kind == "computing" else _MIN_BYTES_PER_S


def _by_actor(amounts: Iterable[Amount]) -> dict[_Key, Amount]:
    """One for each actor and kind, with the target of its largest amount."""
    sums: dict[_Key, Amount] = {}
    for amount in sorted((a for a in amounts if a.quantity > 0), key=lambda a: a.quantity):
        earlier = sums.get(key := (amount.kind, amount.actor))
        sums[key] = amount._replace(quantity=amount.quantity + (earlier.quantity if earlier else 0))
    return sums


def _actor(activity: Activity) -> Actor:
    return Actor(activity.tid, activity.child_pid)


def _doing_their_share(members: list[Amount]) -> list[Amount]:
    """The largest first."""
    members = sorted(members, key=lambda member: -member.quantity)
    return [member for member in members if 4 * member.quantity >= members[0].quantity]


class ActivityHistory:
    def __init__(self) -> None:
        self._intervals: deque[_Interval] = deque()
        self.latest: dict[_Key, Activity] = {}

    def add(self, amounts: Iterable[Amount], seconds: float, now_s: float, now_ns: int) -> None:
        by_key = _by_actor(amounts)
        self._intervals.append(_Interval(now_s, seconds, {key: amount.quantity for key, amount in by_key.items()}))
        while now_s - self._intervals[0].ended_s > _AVERAGED_OVER_S:
            self._intervals.popleft()
        enough_alone = {key for key, amount in by_key.items() if self._record(key, amount, [key], now_ns)}
        others = {key for interval in self._intervals for key in interval.quantities} - enough_alone
        for kind in {key[0] for key in others & by_key.keys()}:
            keys = [key for key in others if key[0] == kind]
            members = [amount for key, amount in by_key.items() if key in keys]
            self._record_pool(kind, members, keys, now_ns)
        self._forget([key for key, activity in self.latest.items() if self._is_superseded(key, activity)])
        self._forget_the_oldest()

    def _mean_rate(self, keys: list[_Key], from_first_use: bool) -> float:
        intervals = list(self._intervals)
        sums = [sum(interval.quantities.get(key, 0) for key in keys) for interval in intervals]
        first = next(at for at, quantity in enumerate(sums) if quantity) if from_first_use else 0
        return sum(sums) / sum(interval.seconds for interval in intervals[first:])

    def _latest_active_intervals_s(self, keys: list[_Key], floor: float) -> list[float]:
        """The lengths of the latest intervals that each have enough."""

        def is_enough(interval: _Interval) -> bool:
            return sum(interval.quantities.get(key, 0) for key in keys) >= floor * interval.seconds

        return [interval.seconds for interval in takewhile(is_enough, reversed(self._intervals))]

    def _record(self, key: _Key, amount: Amount, parts: list[_Key], now_ns: int) -> bool:
        """Returns whether it is enough in this interval, and either on average or without a break."""
        kind, actor, floor = amount.kind, amount.actor, _floor(amount.kind)
        if amount.quantity / self._intervals[-1].seconds < floor:
            return False
        # Work that has just begun has a low average, because the quiet time before it counts too.
        active_s = self._latest_active_intervals_s(parts, floor)
        is_sustained = len(active_s) > 1 and sum(active_s) >= _SUSTAINED_S
        if not is_sustained and self._mean_rate(parts, from_first_use=False) < floor:
            return False
        earlier = self.latest.get(key)
        if earlier is None or _actor(earlier) != actor:
            earlier = Activity(kind, 0, 0, actor.tid, actor.child_pid)
        began_ns = now_ns - int(sum(active_s[:-1]) * 1e9)  # the first interval may be quiet in part
        if len(active_s) < len(self._intervals) and began_ns - earlier.at_ns > _PAUSE_NS:
            earlier = structs.replace(earlier, since_ns=began_ns)
        rate, target = round(self._mean_rate(parts, from_first_use=True), 2), mask_text(amount.target)
        self.latest[key] = structs.replace(earlier, rate=rate, at_ns=now_ns, target=target or earlier.target)
        return True

    def _record_pool(self, kind: ActivityKind, members: list[Amount], parts: list[_Key], now_ns: int) -> None:
        """A few members are judged for all. That takes several samples, so the first stays while it does its share."""
        earlier, busiest = self.latest.get(key := (kind, None)), _doing_their_share(members)
        first = next((member for member in busiest if earlier and member.actor == _actor(earlier)), busiest[0])
        if self._record(key, first._replace(quantity=sum(member.quantity for member in members)), parts, now_ns):
            tids = [member.actor.tid for member in busiest if member.actor.tid and member is not first]
            self.latest[key].pool_tids = tuple(tids[:_MAX_POOL_TIDS]) if first.actor.tid else ()
            self._forget((kind, member.actor) for member in members)

    def _is_superseded(self, key: _Key, activity: Activity) -> bool:
        """A sum whose representative now counts alone. It would look like work that has just ended."""
        alone = self.latest.get((activity.kind, _actor(activity)))
        return key[1] is None and alone is not None and alone.at_ns > activity.at_ns

    def _forget(self, keys: Iterable[_Key]) -> None:
        for key in keys:
            self.latest.pop(key, None)

    def _forget_the_oldest(self) -> None:
        of_kind = defaultdict[ActivityKind, list[tuple[_Key, Activity]]](list)
        for item in sorted(self.latest.items(), key=lambda item: (item[1].at_ns, item[1].rate)):
            of_kind[item[1].kind].append(item)
        self.latest = dict(item for items in of_kind.values() for item in items[-_MAX_ACTIVITIES:])
