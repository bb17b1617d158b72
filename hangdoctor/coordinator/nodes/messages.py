"""What the nodes tell each other. Times in them are durations, or marks that no other host's clock meets."""

from enum import IntEnum

from msgspec import Struct

from hangdoctor.model.diagnosis import Diagnosis

ORDERS = "orders"
"""The one topic that all attempts at a job share. The others end in the attempt's name."""
SUMMARIES, PARTS, VERDICTS = "summary-", "part-", "verdict-"
LAST_LOOK = -1
"""Of the part that a node leaves behind, which serves for every later look."""

Door = tuple[str, int]


class Alarm(IntEnum):
    NONE = 0
    DOUBT = 1
    """Something is overdue or has failed, and only other nodes' evidence can tell whether that is a fault."""
    FAULT = 2


class Card(Struct, array_like=True):
    host: str
    ranks: tuple[int, ...]
    door: Door | None = None
    started: int = 0
    """When its first rank started. It is compared only with others of the same host."""


class Standing(Struct, array_like=True):
    """How one node's ranks are doing."""

    alarm: Alarm = Alarm.NONE
    failed: tuple[int, ...] = ()
    has_ended: bool = False
    is_idle: bool = False
    moved: int = 0
    """Changes whenever a rank moves."""
    quiet: int = 0
    """Nonzero once the node has been still and without excuse for the threshold, and new each time."""


class Summary(Struct, array_like=True):
    card: Card
    standing: Standing
    part_for: int = 0


class Orders(Struct, array_like=True):
    """From the node that has the first rank, and from its deputy, which has the last."""

    card: Card
    job: str
    attempt: str
    is_deputy: bool
    rendezvous: str
    world_size: int
    age_s: float
    is_running: bool
    look: int = 0
    """The look for which parts are wanted, or 0."""
    judged: int = 0
    """The last look that has been judged."""
    fault: int = 0
    """The look whose verdict still stands, or 0."""
    has_left: bool = False
    is_cleared: bool = False
    """Every node has ended, and the last look found no fault."""


class Part(Struct, array_like=True):
    look: int
    content: bytes


class Verdict(Struct):
    look: int
    host: str
    diagnosis: Diagnosis
    report: str
    bundle: str | None
    senders: list[str]
    """Each node picks a new name for each launch, so a verdict that was recorded earlier cannot name it."""
    is_guess: bool = False
    """A node that may be healthy was not heard, and nothing else explains the wait."""
