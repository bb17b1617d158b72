"""Tells an error counter that rises from one whose total is old."""

import time
from collections.abc import Mapping

from hangdoctor.model.hardware import Rise


class RiseWatch:
    def __init__(self) -> None:
        self._totals: dict[str, int] = {}
        self._rises: dict[str, Rise] = {}

    def observe(self, totals: Mapping[str, int]) -> None:
        for counter, total in totals.items():
            if (by := total - self._totals.get(counter, total)) > 0:
                self._rises[counter] = Rise(counter, by, time.time_ns())
        self._totals |= totals

    @property
    def rises(self) -> list[Rise]:
        return list(self._rises.values())
