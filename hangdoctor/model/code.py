"""Places in a program."""

from typing import Literal

from msgspec import Struct


class Frame(Struct, frozen=True, array_like=True, gc=False):
    file: str
    line: int
    function: str
    in_app: bool | None = None
    """Whether it is the application's code. Set only where the path alone would say otherwise."""


Frames = tuple[Frame, ...]
"""Innermost first."""
SleepKind = Literal["", "read", "poll", "child"]


class Visit(Struct, omit_defaults=True):
    """A place at which a thread was seen."""

    frames: Frames
    """Only the two innermost, and the application's innermost with its caller."""
    at_ns: int
    """The last time."""
    count: int = 0
    """In how many of the latest samples."""


class Stack(Struct, omit_defaults=True):
    thread: int
    frames: Frames
    name: str = ""
    tid: int | None = None
    is_main: bool = False
    holds_gil: bool = False
    source: str = ""
    earlier: Frames = ()
    """Its innermost frame at each earlier look."""
    locals: dict[str, str] = {}
    """By `function.name`, and only where the user asked for them."""
    idle: bool = False
    """A plugin knows it as one that waits for work."""
    visits: list[Visit] = []
    """Since the process last made progress, the latest first. Empty if the thread has not moved."""
    sleeps_s: float = 0.0
    """It is asleep, and its timeout is at least this far away."""
    on_futex: bool = False
    """Another thread can end that sleep."""
    takes_signals: bool = False
    """So can a signal for which its process has a handler."""
    sleeps_on: SleepKind = ""
    """Set if it waits for a child, or reads or polls a pipe or a local socket, and no outside process can end that."""
    mutex_owner: int = 0
    """The tid of the thread that holds the native mutex for which it waits."""
    other_ends: tuple[int, ...] = ()
    """The pids of the other ranks that could write to that pipe or socket."""
    only_ticks: bool = False
    """Its code shows that it wakes no other thread and issues no collective."""
    age_s: float = 0.0
    """Since the thread was started."""

    @property
    def has_moved(self) -> bool:
        return len({*self.earlier, *self.frames[:1]}) > 1

    @property
    def is_moving(self) -> bool:
        """Also at the latest looks, so it has not just come to rest."""
        return len({*self.earlier[-2:], *self.frames[:1]}) > 1


class Task(Struct, omit_defaults=True):
    """The asyncio tasks that wait at one place, or one that died unnoticed."""

    frames: Frames
    count: int = 1
    error: str = ""


class Hotspot(Struct, omit_defaults=True):
    thread_name: str
    frames: Frames
    share: float
    """Of the time that the thread was sampled."""


class SourceLine(Struct, omit_defaults=True):
    text: str
    conditions: tuple[str, ...] = ()
    """The tests of the `if` statements around the line."""
    loops: tuple[tuple[int, str], ...] = ()
    """The first line of each loop around it, outermost first, and the test of a `while`."""
    guards: tuple[str, ...] = ()
    """The tests of the earlier `if` statements that skip the line with `return` or `continue`."""
    decorators: tuple[str, ...] = ()
    """Of the functions around it."""
    loop_exits: tuple[tuple[int, str], ...] = ()
    """The first line of a loop around it, and the test under which a `break` or `return` leaves that loop."""
    indent: int = 0
    """In columns. `text` is without it."""


class RaisedError(Struct, omit_defaults=True):
    serial: int
    fate: str
    """`uncaught`, `ended a thread`, `handled`, or `in flight` when a handler entered a collective."""
    type: str
    message: str
    at_ns: int
    thread_name: str = ""
    frames: Frames = ()
    count: int = 1
    """How often that handler had caught that type by then."""
