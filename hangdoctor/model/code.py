"""Places in a program."""

from msgspec import Struct


class Frame(Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str


Frames = tuple[Frame, ...]
"""Innermost first."""


class Stack(Struct, omit_defaults=True):
    thread: int
    frames: Frames
    name: str = ""
    tid: int | None = None
    is_main: bool = False
    holds_gil: bool = False
    source: str = ""


class SourceLine(Struct, omit_defaults=True):
    text: str
    conditions: tuple[str, ...] = ()
    """The tests of the `if` statements around the line, within its function."""


class RaisedError(Struct, omit_defaults=True):
    serial: int
    fate: str
    """`uncaught`, `ended a thread`, or `in flight` when a handler entered a collective."""
    type: str
    message: str
    at_ns: int
    thread_name: str = ""
    frames: Frames = ()
