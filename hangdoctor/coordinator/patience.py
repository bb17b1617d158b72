"""The default stall threshold, learnt from the waits that the job has come through."""

from collections import deque

from hangdoctor.model.snapshot import LONGEST_DEFAULT_STALL_S, SHORTEST_DEFAULT_STALL_S

_MARGIN = 4
_REMEMBERED = 256
_TOO_SHORT_TO_MATTER_S = SHORTEST_DEFAULT_STALL_S / _MARGIN


class WaitHistory:
    def __init__(self) -> None:
        self._waits_s: deque[float] = deque(maxlen=_REMEMBERED)
        self._open: set[int] = set()

    def observe(self, waiting_since_ns: set[int], now_ns: int, excused_ns: int) -> None:
        """A wait during which the job was idle, paused or in a budgeted phase says nothing of its steps."""
        for since_ns in self._open - waiting_since_ns:
            waited_s = (now_ns - since_ns) / 1e9
            if since_ns > excused_ns and waited_s > _TOO_SHORT_TO_MATTER_S:
                self._waits_s.append(waited_s)
        self._open = waiting_since_ns

    @property
    def stall_after_s(self) -> float:
        longest_s = max(self._waits_s, default=0.0)
        return min(max(SHORTEST_DEFAULT_STALL_S, _MARGIN * longest_s), LONGEST_DEFAULT_STALL_S)
