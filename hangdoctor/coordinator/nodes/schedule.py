"""When to call for evidence. A look costs every node, so one that found nothing is not soon repeated."""

import time
from collections.abc import Mapping

from hangdoctor.coordinator.nodes.messages import Alarm, Standing

_SHORTEST_GAP_S = 1.0
_RAREST_S = {Alarm.DOUBT: 600.0, Alarm.FAULT: 60.0}
_SETTLED_S = 2.0


class Schedule:
    def __init__(self) -> None:
        self._at_last_look: dict[str, Standing] = {}
        self._looked_s = -_RAREST_S[Alarm.DOUBT]
        self._calm_looks = 0
        self._was_idle = False
        self._alarmed_s = 0.0

    def _is_still_idle(self, standings: Mapping[str, Standing], worst: Alarm) -> bool:
        return worst is Alarm.DOUBT and self._was_idle and any(standing.is_idle for standing in standings.values())

    def _has_news(self, standings: Mapping[str, Standing], worst: Alarm) -> bool:
        if self._is_still_idle(standings, worst):
            return any(standing.failed for standing in standings.values())
        for sender, now in standings.items():
            before = self._at_last_look.get(sender, Standing())
            if now.alarm > before.alarm or now.failed != before.failed or now.quiet not in (0, before.quiet):
                return True
        return False

    def is_due(self, standings: Mapping[str, Standing], stall_after_s: float) -> bool:
        since_s = time.monotonic() - self._looked_s
        worst = max(standing.alarm for standing in standings.values())
        if worst is Alarm.NONE:
            self._at_last_look = {}
            return False
        if since_s >= _SHORTEST_GAP_S and self._has_news(standings, worst):
            self._calm_looks = 0
            return True
        if self._is_still_idle(standings, worst):
            return since_s >= _RAREST_S[worst]
        has_failure = any(standing.failed for standing in standings.values())
        first_gap_s = _SHORTEST_GAP_S if has_failure else max(_SHORTEST_GAP_S, stall_after_s / 2)
        return since_s >= min(first_gap_s * 2.0 ** min(self._calm_looks - 1, 16), _RAREST_S[worst])

    def begin(self, standings: Mapping[str, Standing]) -> None:
        self._at_last_look = dict(standings)

    def end(self, was_idle: bool) -> None:
        self._looked_s = self._alarmed_s = time.monotonic()
        self._calm_looks, self._was_idle = self._calm_looks + 1, was_idle

    def has_recovered(self, standings: Mapping[str, Standing]) -> bool:
        """Silence is no recovery: the nodes that were held up must have moved, and none may have lost a rank."""
        held_up = {sender: before for sender, before in self._at_last_look.items() if before.alarm}
        has_moved = all(sender in standings and standings[sender].moved != held_up[sender].moved for sender in held_up)
        if not (held_up and has_moved) or any(standing.alarm or standing.failed for standing in standings.values()):
            self._alarmed_s = time.monotonic()
        return time.monotonic() - self._alarmed_s >= _SETTLED_S
