"""Remembers where each thread was at earlier looks, which tells stuck from slow."""

import time
from collections import deque

from hangdoctor.model.code import Frame, Stack

_LOOKS = 8
_APART_S = 0.2


class StackTrail:
    def __init__(self) -> None:
        self._looks: deque[tuple[float, dict[int, Frame]]] = deque(maxlen=_LOOKS)

    def extend(self, stacks: list[Stack]) -> list[Stack]:
        now = time.monotonic()
        earlier = [places for at, places in self._looks if now - at >= _APART_S]
        for stack in stacks:
            stack.earlier = tuple(places[stack.thread] for places in earlier if stack.thread in places)
        if len(earlier) == len(self._looks):
            self._looks.append((now, {stack.thread: stack.frames[0] for stack in stacks if stack.frames}))
        return stacks
