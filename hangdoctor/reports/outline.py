"""Evidence that has no picture of its own, as an outline that needs no knowledge of its fields."""

from collections.abc import Iterator

import msgspec

from hangdoctor.model.snapshot import Snapshot
from hangdoctor.reports.wording import at_most

_SHOWN_ELSEWHERE = {
    *("processes", "patience", "name", "interrupted_ns", "post_mortem", "watched_s", "sources", "host"),
    *("gaps", "served", "hardware", "inputs", "later_endings", "nodes"),
}
_TITLES = {"logs": "From the logs", "ras": "From NCCL's RAS"}
_MAX_ITEMS = 12
_MAX_LINES = 200


def _inline(value: object) -> str:
    if isinstance(value, dict):
        facts = [f"{_label(name)}: {_nested(child)}" for name, child in value.items() if not _is_bookkeeping(name)]
        return "; ".join(at_most(facts, 2 * _MAX_ITEMS))
    if isinstance(value, list | tuple):
        return ", ".join(at_most([_nested(item) for item in value], _MAX_ITEMS))
    return str(value)


def _nested(value: object) -> str:
    return f"({_inline(value)})" if isinstance(value, dict | list | tuple) else str(value)


def _label(name: object) -> str:
    return str(name).replace("_", " ")


def _is_bookkeeping(name: object) -> bool:
    return name == "position" or str(name).endswith("_ns")


def _lines(name: object, value: object) -> Iterator[str]:
    """A list of records gets a line for each."""
    if isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value):
        yield f"{_label(name)}:"
        yield from (f"  - {line}" for line in at_most([_inline(item) for item in value], _MAX_ITEMS))
    else:
        yield f"{_label(name)}: {_inline(value)}"


def outlines(snapshot: Snapshot) -> dict[str, list[str]]:
    """By title."""
    found = {}
    for name in snapshot.__struct_fields__:
        if name not in _SHOWN_ELSEWHERE and (value := msgspec.to_builtins(getattr(snapshot, name))):
            fields = value if isinstance(value, dict) else {name: value}
            lines = [line for key, child in fields.items() for line in _lines(key, child)]
            found[_TITLES.get(name, _label(name).capitalize())] = at_most(lines, _MAX_LINES)
    return found
