"""The default stall threshold, learnt from the waits that the job has come through."""

from collections import deque
from itertools import pairwise

from hangdoctor.model.snapshot import LONGEST_DEFAULT_STALL_S, SHORTEST_DEFAULT_STALL_S, Process

_MARGIN = 4
_ATTACH_MARGIN = 2
_REMEMBERED = 256
_TOO_SHORT_TO_MATTER_S = SHORTEST_DEFAULT_STALL_S / _MARGIN


class WaitHistory:
    def __init__(self) -> None:
        self._waits_s: deque[float] = deque(maxlen=_REMEMBERED)
        self._open: set[int] = set()
        self._advanced_ns = self._owed_since_ns = 0

    def observe(self, waiting_since_ns: set[int], now_ns: int, excused_ns: int) -> None:
        """A wait during which the job was idle, paused or in a budgeted phase says nothing of its steps."""
        for since_ns in self._open - waiting_since_ns:
            waited_s = (now_ns - since_ns) / 1e9
            if since_ns > excused_ns and waited_s > _TOO_SHORT_TO_MATTER_S:
                self._waits_s.append(waited_s)
        self._open = waiting_since_ns

    def observe_progress(self, advanced_ns: int, owed_since_ns: int, excused_ns: int) -> None:
        """`owed_since_ns` is since when work has been pending, or 0 if none is."""
        if advanced_ns and not self._advanced_ns:
            self._waits_s.clear()  # loading a model says nothing of a step
        elif advanced_ns > self._advanced_ns and self._owed_since_ns:
            waited_s = (advanced_ns - max(self._advanced_ns, self._owed_since_ns, excused_ns)) / 1e9
            if waited_s > _TOO_SHORT_TO_MATTER_S:
                self._waits_s.append(waited_s)
        self._advanced_ns, self._owed_since_ns = advanced_ns, owed_since_ns

    @property
    def stall_after_s(self) -> float:
        longest_s = max(self._waits_s, default=0.0)
        return min(max(SHORTEST_DEFAULT_STALL_S, _MARGIN * longest_s), LONGEST_DEFAULT_STALL_S)


def patience_from_progress(processes: list[Process]) -> float:
    """For `attach`: the threshold that a coordinator would have learnt from the journals' counters."""
    history = WaitHistory()
    for counters in next((p.history for p in processes if p.progress and p.progress.pending is not None), []):
        history.observe_progress(counters.advanced_ns, counters.at_ns if counters.pending else 0, 0)
    return history.stall_after_s


def patience_from_history(ranks: list[Process], watched_s: float) -> float:
    """For `attach`: twice the longest that a call, which a rank is in now, has taken to get past before."""
    longest_s = 0.0
    for rank in ranks:
        stuck_at = {op.site for op in rank.operations if op.state in ("blocked", "issued") and op.site}
        for site in stuck_at:
            passed = [
                ((op.finished_ns or following.entered_ns) - op.entered_ns) / 1e9
                for op, following in pairwise(rank.operations)
                if op.site == site and op.state == "finished"
            ]
            longest_s = max([longest_s, *passed[1:]])  # the first time round includes start-up
    return max(watched_s, min(_ATTACH_MARGIN * longest_s, LONGEST_DEFAULT_STALL_S))
