"""What a process was measured doing, from outside. Whether that is useful work is for the analysis to decide."""

from typing import Literal

from msgspec import Struct

from hangdoctor.model.code import Stack

ActivityKind = Literal["writing", "reading", "sending", "receiving", "computing"]
MIN_CORES = 0.25
"""What a thread must use to count as computing."""


class Activity(Struct, omit_defaults=True):
    """One thread or child has kept moving data, or has kept a core busy. One may stand for many that each do little."""

    kind: ActivityKind
    rate: float
    """Bytes a second, or cores."""
    at_ns: int
    """When it was last seen."""
    tid: int = 0
    """One of the process's own threads. 0 for a child, for sockets, and for threads and children that have ended."""
    child_pid: int = 0
    child_name: str = ""
    target: str = ""
    """The file or the peer's address, if one stood out."""
    child_stacks: list[Stack] = []
    """Of a child that is computing in Python."""
    pool_tids: tuple[int, ...] = ()
    """Where one thread stands for many: the busiest of the others."""
    since_ns: int = 0
    """When it was first seen, after a pause of some seconds or more. 0 if its start was not seen."""
