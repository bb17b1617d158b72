"""The result of analysis. `--json` prints this as it stands, so fields may be added but never changed."""

from typing import Literal

from msgspec import Struct

State = Literal["healthy", "idle", "slow", "hung", "failed", "unknown"]
Confidence = Literal["proven", "likely", "possible"]
Kind = Literal[
    "mismatch",
    "absent",
    "exited",
    "frozen",
    "deadlock",
    "init",
    "device",
    "transport",
    "stall",
    "slowdown",
    "straggler",
    "undecided",
]
Cause = Literal["overload", "leak", "backlog", "held-back output", "latency", "step time"]
"""Of a slowdown."""


class OperationSummary(Struct):
    name: str
    group: str | None
    seq: int | None
    ranks: list[int]


class Location(Struct, frozen=True):
    rank: int | None
    """None in a process that has no rank."""
    file: str
    line: int
    function: str
    pid: int = 0
    host: str = ""
    """Empty unless the job spans hosts."""


class Standing(Struct):
    """What some ranks are doing, and where."""

    ranks: list[int]
    doing: str
    where: str
    who: str = ""
    is_culprit: bool = False


class Finding(Struct, kw_only=True):
    kind: Kind
    confidence: Confidence
    culprits: list[int]
    culprit_pids: list[int] = []
    """Also of culprits that have no rank."""
    culprit_hosts: dict[str, list[int]] = {}
    """Where the job spans hosts: the culprits' hosts, each with their pids there."""
    waiting: list[int] = []
    operations: list[OperationSummary] = []
    locations: list[Location] = []
    headline: str
    evidence: list[str] = []
    advice: list[str] = []
    standings: list[Standing] = []
    waited_s: float = 0.0
    cause: Cause | None = None
    figures: dict[str, float] = {}


class Diagnosis(Struct, kw_only=True):
    schema: int = 1
    state: State
    findings: list[Finding] = []
    remarks: list[str] = []

    @property
    def is_fault(self) -> bool:
        return self.state in ("slow", "hung", "failed")
