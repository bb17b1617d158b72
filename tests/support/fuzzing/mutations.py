"""Changes that keep an input's outer form, so that it gets past the first check and into the code behind."""

import contextlib
import copy
import json
import re

import msgspec

_NUMBERS = (0, 1, -1, 2, 3, 255, 10**6, 2**31, 2**32 - 1, 2**63 - 1, -(2**63), 2**64, 10**400)
_ODD = (None, True, "", "x" * 300, "\0", "\ud800", "[0, 1]", "²", 0.0, -1.5, 1e308, float("nan"), [], {}, [[]])


def _places(value, found):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        found.append((value, key))
        if isinstance(value[key], dict | list):
            _places(value[key], found)
    return found


def _change_one(tree, chance):
    places = _places(tree, [])
    named = {}  # or the many fields of operations would get all the attention
    for parent, key in places:
        named.setdefault(key if isinstance(key, str) else 0, []).append((parent, key))
    kin = chance.choice(list(named.values()))
    (parent, key), how = chance.choice(kin), chance.random()
    old = parent[key]
    if how < 0.2:
        del parent[key]
    elif how < 0.3:
        parent[key] = chance.choice(_ODD)
    elif how < 0.4 and isinstance(parent, list):
        parent.insert(key, copy.deepcopy(old))
    elif how < 0.8 and isinstance(old, int | float):
        parent[key] = chance.choice([*_NUMBERS, old + 1, old - 1, -old])
    elif how < 0.7 and isinstance(old, str | list | dict):
        parent[key] = type(old)()
    else:
        other, its_key = chance.choice(kin if how < 0.95 else places)
        parent[key] = copy.deepcopy(other[its_key])


def of_json(content, chance, mutate_bytes):
    tree = json.loads(content or "[]")
    for _ in range(chance.choice((1, 1, 2, 6))):
        if tree:
            _change_one(tree, chance)
    return json.dumps(tree, separators=(",", ":")).encode()


def in_place(content, chance, mutate_bytes):
    """Moves nothing, since lengths and offsets lie ahead of what they describe."""
    changed = bytearray(content)
    for _ in range(chance.choice((1, 2, 8, 30)) if content else 0):
        at, size = chance.randrange(len(content)), chance.choice((1, 1, 4, 8))
        old = bytes(changed[at : at + size])
        edge = (chance.choice(_NUMBERS) % 256**size).to_bytes(size, "little")
        new = b"%d" % chance.randrange(10) if old[:1].isdigit() else chance.choice((edge, mutate_bytes(old, size)))
        changed[at : at + len(new)] = new
    return bytes(changed)


def of_lines(content, chance, mutate_bytes):
    lines = content.split(b"\n")
    at, how = chance.randrange(len(lines)), chance.random()
    if how < 0.4 and (numbers := list(re.finditer(rb"\d+", content))):
        number, new = chance.choice(numbers), chance.choice([*map(str, _NUMBERS), "9" * 5000, "", "²", "1.2.3"])
        return content[: number.start()] + new.encode() + content[number.end() :]
    if how < 0.6:
        lines[at : at + chance.randrange(3)] = chance.choices(lines, k=chance.randrange(3))
    elif how < 0.7:  # a pattern that backtracks shows on a long run
        start = chance.randrange(len(lines[at]) + 1)
        lines[at] = lines[at][:start] + lines[at][start : start + chance.randint(1, 8)] * 4000 + lines[at][start:]
    else:
        lines[at] = mutate_bytes(lines[at], len(lines[at]) + 32)
    return b"\n".join(lines)


def of_bytes(content, chance, mutate_bytes):
    return (
        in_place(content, chance, mutate_bytes) if chance.random() < 0.7 else mutate_bytes(content, len(content) + 64)
    )


def of_msgpack(content, chance, mutate_bytes):
    with contextlib.suppress(msgspec.DecodeError, ValueError, OverflowError, RecursionError, TypeError):
        if chance.random() < 0.7 and isinstance(tree := msgspec.msgpack.decode(content), list) and tree:
            _change_one(tree, chance)
            return msgspec.msgpack.encode(tree)
    return of_bytes(content, chance, mutate_bytes)


MUTATIONS = {"part": of_msgpack, "journal": in_place, "bundle": of_json, "dump": of_json, "log": of_lines}
