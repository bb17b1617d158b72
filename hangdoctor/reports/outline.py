"""Evidence that has no picture of its own, as an indented outline that needs no knowledge of its fields."""

from collections.abc import Iterator

import msgspec

from hangdoctor.model.snapshot import Snapshot
from hangdoctor.reports.wording import at_most

_SHOWN_ELSEWHERE = {
    *("processes", "patience", "name", "interrupted_ns", "post_mortem", "watched_s", "sources", "host"),
    *("gaps", "served", "hardware", "inputs", "later_endings"),
}
_TITLES = {"logs": "From the logs", "ras": "From NCCL's RAS"}
_MAX_ITEMS = 12
_MAX_LINES = 200


def _is_plain(value: object) -> bool:
    return not isinstance(value, dict | list | tuple)


def _lines(label: str, value: object, indent: str) -> Iterator[str]:
    children: list[tuple[str, object]]
    if isinstance(value, dict):
        children = [(str(name).replace("_", " "), child) for name, child in value.items()]
    elif isinstance(value, list | tuple) and not all(map(_is_plain, value)):
        children = [(str(index), child) for index, child in enumerate(value, 1)]
    else:
        items = value if isinstance(value, list | tuple) else [value]
        yield f"{indent}{label}: {', '.join(at_most([str(item) for item in items], _MAX_ITEMS))}"
        return
    yield f"{indent}{label}:"
    for name, child in children[:_MAX_ITEMS]:
        yield from _lines(name, child, indent + "  ")
    if len(children) > _MAX_ITEMS:
        yield f"{indent}  and {len(children) - _MAX_ITEMS:,} more"


def outlines(snapshot: Snapshot) -> dict[str, list[str]]:
    """By title."""
    found = {}
    for name in snapshot.__struct_fields__:
        if name not in _SHOWN_ELSEWHERE and (value := msgspec.to_builtins(getattr(snapshot, name))):
            fields = value if isinstance(value, dict) else {name: value}
            lines = [line for key, child in fields.items() for line in _lines(str(key).replace("_", " "), child, "")]
            found[_TITLES.get(name, name.replace("_", " ").capitalize())] = at_most(lines, _MAX_LINES)
    return found
