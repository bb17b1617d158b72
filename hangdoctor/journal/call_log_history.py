"""Keeps copies of the call logs that their processes would overwrite before a cluster's leader can ask for them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hangdoctor.journal.call_log import CallLog, RawLog, read_turns
from hangdoctor.journal.file import JournalFile
from hangdoctor.model.call_log import CallRange
from hangdoctor.model.operations import Excerpt, Group, Operation

COPIES_PER_RANK, COPIES_PER_NODE = 16, 96  # of 2.6 MB each
_TURNS_BETWEEN_COPIES = 0.2  # the rest of the log is the reserve for a tick that comes late
_TURNS_IN_A_COPY = 0.95  # so that two copies overlap by more than an excerpt


class ExtendedCallLog:
    """One group's calls in several copies of a log, the newest first."""

    def __init__(self, logs: Sequence[CallLog]) -> None:
        self._logs = logs

    def range(self, first: int, last: int) -> CallRange:
        distinct: list[Operation] = []
        calls: dict[int, int] = {}
        for log in self._logs:
            found = log.range(first, last)
            calls.update((position, len(distinct) + index) for position, index in found.calls.items())
            distinct += found.distinct
            if (last := min(found.calls, default=last + 1) - 1) < first:
                break
        return CallRange(distinct, calls)

    def excerpt(self, position: int, length: int) -> Excerpt | None:
        longest = None
        for excerpt in filter(None, (log.excerpt(position, length) for log in self._logs)):
            if len(excerpt.calls) == length:
                return excerpt
            longest = excerpt
        return longest


class _Moment(NamedTuple):
    at_s: float
    turns: float


class _History:
    def __init__(self, now: _Moment) -> None:
        self.copies: list[tuple[_Moment, RawLog]] = []
        self._checked = now

    def refresh(self, file: JournalFile, now: _Moment, needed_for_s: float, limit: int) -> None:
        self.copies = [(made, raw) for made, raw in self.copies if now.at_s - made.at_s <= needed_for_s]
        if (turns := now.turns - self._checked.turns) < _TURNS_BETWEEN_COPIES:
            return
        turn_s, self._checked = (now.at_s - self._checked.at_s) / turns, now
        if turn_s > needed_for_s:
            return
        is_newest_redundant = len(self.copies) > 1 and now.turns - self.copies[-2][0].turns < _TURNS_IN_A_COPY
        if is_newest_redundant:
            self.copies.pop()
        self.copies = [*self.copies, (now, RawLog(file))][-limit:]


class CallLogHistories:
    """Of one node's ranks, by pid. A log that lasts long enough by itself is never copied."""

    def __init__(self) -> None:
        self._ranks: dict[int, _History] = {}

    def refresh(self, files: Mapping[int, JournalFile], needed_for_s: float, now_s: float) -> None:
        known, self._ranks = self._ranks, {}
        for pid, file in files.items():
            now = _Moment(now_s, read_turns(file))
            self._ranks[pid] = history = known.get(pid) or _History(now)
            history.refresh(file, now, needed_for_s, max(1, min(COPIES_PER_RANK, COPIES_PER_NODE // len(files))))

    def log(self, pid: int, file: JournalFile, group: Group) -> ExtendedCallLog:
        """The log as it is now, and what is kept of its past."""
        copies = reversed(self._ranks[pid].copies) if pid in self._ranks else ()
        return ExtendedCallLog([CallLog(file, group), *(CallLog(file, group, raw) for _, raw in copies)])
