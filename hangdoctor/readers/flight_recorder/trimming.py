"""Finds the stretch of a large job's dumps that every rank has finished, and the ranks that disagree on a collective.

The work is done once for each distinct history, however many ranks have it.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple

from msgspec import structs

from hangdoctor.model.operations import POINT_TO_POINT
from hangdoctor.model.recorder_entry import BATCH_END, GLOO, RecorderCall
from hangdoctor.readers.flight_recorder.dump_parser import COMPLETED, Columns, Dump

WHOLE_UP_TO = 16_384
KEPT_IN_ALL = 4096
KEPT_OF_EACH = 32
_NEVER = 1 << 63


class _Collectives:
    """Those of one group in a history. Of a batch, the analysis compares only the first."""

    def __init__(self) -> None:
        self.seqs: list[int] = []
        self.places: list[int] = []
        self.arguments: list[Hashable] = []
        self.origins: list[Hashable] = []
        """The name and the site of each."""
        self.first_unfinished = _NEVER

    def arguments_from(self, seq: int) -> tuple[Hashable, ...]:
        return tuple(self.arguments[bisect_left(self.seqs, seq) :])

    def place_of(self, seq: int) -> int:
        """Of the first one at that position or later."""
        index = bisect_left(self.seqs, seq)
        return self.places[index] if index < len(self.places) else _NEVER


def _compared(call: RecorderCall) -> Hashable:
    """This must tell apart any two calls that the analysis could report as a mismatch."""
    return call.name if call.name.startswith("all_to_all") else (call.name, call.inputs, call.outputs)


def _batch_ends(columns: Columns) -> dict[int, int]:
    """torch tracks only a batch's closing entry. Gives the place of that for each other entry of the batch."""
    calls, kinds = columns.calls, columns.kinds
    if not any(call.name == BATCH_END for call in calls):
        return {}
    numbers = list(zip((calls[kind].group_name for kind in kinds), columns.seqs, columns.p2p_seqs, strict=True))
    ends = {numbers[at]: at for at, kind in enumerate(kinds) if calls[kind].name == BATCH_END}
    return {at: ends[number] for at, number in enumerate(numbers) if ends.get(number, 0) > at}


class History:
    """What dumps have in common that differ only in their times, their threads' ids and their groups' names."""

    def __init__(self, dump: Dump) -> None:
        self._columns = columns = dump.columns
        self._ends, pg_ids = _batch_ends(columns), dump.pg_ids
        groups = {name: _Collectives() for name in columns.group_names()}
        self.groups = list(groups.values())
        """In the order of `Columns.group_names`."""
        self.first_open = len(columns.kinds)
        """The place of the first entry that is not over."""
        compared, origins = list(map(_compared, columns.calls)), [(call.name, call.site) for call in columns.calls]
        for at, (kind, seq) in enumerate(zip(columns.kinds, columns.seqs, strict=True)):
            call, flags = columns.calls[kind], columns.flags[at] or columns.flags[self._ends.get(at, at)]
            if not flags and at < self.first_open:
                self.first_open = at
            if call.name in POINT_TO_POINT or call.name == BATCH_END or call.pg_id != pg_ids[call.group_name]:
                continue
            own = groups[call.group_name]
            if not (flags if call.backend == GLOO else flags & COMPLETED):
                own.first_unfinished = min(own.first_unfinished, seq)
            if not own.seqs or own.seqs[-1] != seq:
                own.seqs.append(seq)
                own.places.append(at)
                own.arguments.append(compared[kind])
                own.origins.append(origins[kind])
        self._last_before: dict[int, list[int]] = {}

    def last_before(self, cut: int) -> list[int]:
        """The place of the last entry of each name in each group. These show how far the group had got.

        The last one from the site of each open entry is kept too. It shows that the site is not new.
        """
        if cut not in self._last_before:
            calls, kinds = self._columns.calls, self._columns.kinds
            of_kinds = sorted(dict(zip(kinds[:cut], range(cut), strict=True)).values())
            last = [*{(calls[kinds[at]].group_name, calls[kinds[at]].name): at for at in of_kinds}.values()]
            open_sites = {calls[kind].site for kind in set(kinds[self.first_open :])}
            open_sites -= {calls[kind].site for kind in set(kinds[cut : self.first_open])}
            last += {site: at for at in of_kinds if (site := calls[kinds[at]].site) in open_sites}.values()
            ends = (end for at in last if (end := self._ends.get(at, cut)) < cut)
            self._last_before[cut] = sorted({*last, *ends})
        return self._last_before[cut]


def _histories(dumps: Sequence[Dump]) -> Iterator[History]:
    known: dict[Hashable, History] = {}
    for dump in dumps:
        columns = dump.columns
        names = {name: str(number) for number, name in enumerate(columns.group_names())}
        threads: dict[int, int] = {}
        calls = (
            structs.replace(c, group_name=names[c.group_name], thread=threads.setdefault(c.thread, len(threads)))
            for c in columns.calls
        )
        key = (*calls, columns.flags, *(column.tobytes() for column in columns.counted()))
        yield known.get(key) or known.setdefault(key, History(dump))


class Trimmed(NamedTuple):
    dump: Dump
    """Its entries are all those from `cut` on, after a few earlier ones."""
    cut: int = 0
    history: History | None = None
    is_suspect: bool = False
    """The analysis needs the entries before `cut` too."""


def _first_difference(histories: frozenset[_Collectives], column: Literal["arguments", "origins"]) -> int:
    seen: dict[int, Hashable] = {}
    calls = (call for own in histories for call in zip(own.seqs, getattr(own, column), strict=True))
    differing = (seq for seq, value in calls if seen.setdefault(seq, value) != value)
    return min(differing, default=_NEVER) if len(histories) > 1 else _NEVER


def _outvoted_and_a_peer(members: dict[int, _Collectives], unsettled: int) -> Iterable[int]:
    """All of them, unless a majority has made the same calls from that position on, and none has made more."""
    latest = {own: own.arguments_from(unsettled) for own in set(members.values())}
    ((usual, count),) = Counter(map(latest.__getitem__, members.values())).most_common(1)
    if 2 * count <= len(members) or len(usual) < max(map(len, latest.values())):
        return members
    peer = next(at for at, own in members.items() if latest[own] == usual)
    return [peer, *(at for at, own in members.items() if latest[own] != usual)]


def _suspects(groups: dict[Hashable, dict[int, _Collectives]], unsettled: dict[Hashable, int]) -> Iterator[int]:
    """The members of the groups that disagree. A vote on the tensors of an open call needs nobody's past."""
    first_difference = cache(_first_difference)
    for group, members in groups.items():
        distinct = frozenset(members.values())
        if (seq := first_difference(distinct, "arguments")) != _NEVER:
            needs_only_a_vote = seq >= unsettled[group] and first_difference(distinct, "origins") == _NEVER
            yield from _outvoted_and_a_peer(members, unsettled[group]) if needs_only_a_vote else members


def _first_unsettled(histories: set[_Collectives]) -> int:
    """The first position that one of them has not finished, or not reached."""
    return min((min(own.first_unfinished, own.seqs[-1] + 1) for own in histories if own.seqs), default=_NEVER)


def trim(dumps: Sequence[Dump]) -> Iterator[Trimmed]:
    if sum(len(dump.columns.kinds) for dump in dumps) <= WHOLE_UP_TO:
        yield from (Trimmed(dump.with_entries(range(len(dump.columns.kinds)))) for dump in dumps)
        return
    histories = list(_histories(dumps))
    groups = [
        {(name, dump.is_gloo): own for name, own in zip(dump.columns.group_names(), history.groups, strict=True)}
        for dump, history in zip(dumps, histories, strict=True)
    ]
    members: defaultdict[Hashable, dict[int, _Collectives]] = defaultdict(dict)
    for at, of_dump in enumerate(groups):
        for group, own in of_dump.items():
            members[group][at] = own
    unsettled = {group: _first_unsettled(set(found.values())) for group, found in members.items()}
    suspects = set(_suspects(members, unsettled))
    # Untracked sends are paired by counting them from a collective, which may be any number of entries back.
    needs_pairing = any(call.may_be_untracked for dump in dumps for call in dump.columns.calls)
    context = max(KEPT_OF_EACH, KEPT_IN_ALL // len(dumps))
    for at, (dump, history, of_dump) in enumerate(zip(dumps, histories, groups, strict=True)):
        needed = min([history.first_open, *(own.place_of(unsettled[group]) for group, own in of_dump.items())])
        cut = max(0, needed - context)
        trimmed = dump.with_entries([*history.last_before(cut), *range(cut, len(dump.columns.kinds))])
        yield Trimmed(trimmed, cut, history, needs_pairing or at in suspects)
