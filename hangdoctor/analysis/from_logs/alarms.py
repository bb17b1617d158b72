"""Errors of one line. Nearly all come from a process that waited for another, so none names a culprit."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.from_logs.names import at_most, name_writers, ranks_of
from hangdoctor.model.diagnosis import Finding, Kind
from hangdoctor.model.logs import Alarm, AlarmKind, Logs, Position, Writer


class _Meaning(NamedTuple):
    verb: str
    kind: Kind | None = None
    """None where it shows no fault."""
    reading: str = ""
    advice: str = ""


# The most telling first.
_MEANINGS: dict[AlarmKind, _Meaning] = {
    "mismatch": _Meaning(
        "got other data than was expected",
        "mismatch",
        "The rank that notices a mismatch need not be the one that strayed.",
        "Look for a shape, a dtype or a branch that differs between ranks.",
    ),
    "network": _Meaning(
        "had a network error",
        "undecided",
        "Either the path or the peer is at fault: a peer that has died looks the same.",
        "Read the peer's log and kernel log, and check the ports on both sides with `ibstat`.",
    ),
    "worker died": _Meaning(
        "saw a vLLM worker die",
        "exited",
        "A worker's number is not always its global rank, and the first one seen dead may have followed another.",
        "Read that worker's last lines, and look for an out-of-memory kill in `dmesg`.",
    ),
    "rendezvous": _Meaning(
        "could not form a process group",
        "init",
        "The ranks that report this did arrive.",
        "Check that every rank started, with one world size and one address, and that they can reach each other.",
    ),
    "timeout": _Meaning(
        "timed out waiting for a peer",
        "undecided",
        "A rank that times out has waited for another. Ranks in a quoted message count within their group.",
    ),
    "engine timeout": _Meaning(
        "gave up on vLLM's engine or its workers",
        "stall",
        "The process that reports this only waited. The log does not tell which worker stopped, or where.",
    ),
    "stuck watchdog": _Meaning(
        "had its NCCL watchdog stuck",
        "undecided",
        "A watchdog gets stuck behind a CUDA call or the GIL, also on a rank that only waits for a peer.",
    ),
    "device error": _Meaning("had a CUDA error", "undecided", "", "Look for Xid lines in that host's kernel log."),
    "lost peer": _Meaning(
        "lost a peer's connection",
        "undecided",
        "Whoever loses a connection is a victim: the peer went first, and the message does not tell the peer's rank.",
        "Read the logs of the ranks at that address, and look for an out-of-memory kill in its `dmesg`.",
    ),
    "backend error": _Meaning("had an NCCL error", "undecided", "", "Rerun with NCCL_DEBUG=WARN to see its cause."),
    "fatal signal": _Meaning("ended in a fatal error", "undecided"),
    "engine waits": _Meaning(
        "waited for vLLM's message queue", reading="vLLM also says that while a worker compiles or loads a model."
    ),
    "job stopped": _Meaning("logged that the job was told to stop"),
    "warning": _Meaning("got a warning from NCCL"),
}
_FOLLOWING: tuple[AlarmKind, ...] = ("mismatch", "network", "rendezvous", "timeout", "lost peer", "backend error")
_HANGS: tuple[AlarmKind, ...] = ("timeout", "engine timeout", "stuck watchdog", "rendezvous")
_STATUS = re.compile(r"status=(?:\w+\()?(\d+)|with error (\d+)")
_STATUSES = {"5": "a flush after an earlier error", "12": "retries exhausted", "13": "the receiver was never ready"}
_RESULTS = {1: "CUDA error", 2: "system error", 3: "internal error", 5: "invalid usage", 6: "remote error"}
_MAX_KINDS = 5


def complaints(logs: Logs) -> list[tuple[Writer, Position]]:
    """All that a process logs because of another."""
    alarms = [(alarm.writer, alarm.position) for alarm in logs.alarms if alarm.kind in _FOLLOWING]
    return alarms + [(timeout.writer, timeout.position) for timeout in logs.timeouts]


def victims(logs: Logs) -> list[int]:
    return ranks_of(writer for writer, _ in complaints(logs))


def stops(logs: Logs) -> list[Position]:
    return [alarm.position for alarm in logs.alarms if alarm.kind == "job stopped"]


def shows_a_hang(logs: Logs) -> bool:
    return bool(logs.timeouts or logs.dump_signals) or any(alarm.kind in _HANGS for alarm in logs.alarms)


def _by_kind(logs: Logs) -> Iterator[tuple[_Meaning, list[Alarm]]]:
    for kind, meaning in _MEANINGS.items():
        if alarms := [alarm for alarm in logs.alarms if alarm.kind == kind]:
            yield meaning, alarms


def _subject(alarms: list[Alarm]) -> str:
    devices = {(alarm.writer, alarm.device) for alarm in alarms}
    device = f" (device {alarms[0].device})" if len(devices) == 1 and alarms[0].device is not None else ""
    return name_writers(alarm.writer for alarm in alarms) + device


def _describe(meaning: _Meaning, alarms: list[Alarm]) -> str:
    first, total = alarms[0], sum(alarm.count for alarm in alarms)
    when = f" at {first.clock}" if first.clock and total == 1 else ""
    if first.kind == "stuck watchdog":
        return words.sentence(f"{_subject(alarms)} {meaning.verb} for {first.text}, reported{when or ' with no time'}")
    notes = []
    if first.kind == "network" and (status := _STATUS.search(first.text)) and (status[1] or status[2]) in _STATUSES:
        notes.append(f"That status means {_STATUSES[status[1] or status[2]]}.")
    if first.nccl_result in _RESULTS:
        notes.append(f"NCCL's result was {first.nccl_result}, {_RESULTS[first.nccl_result]}.")
    often = f" ({total:,} lines; the first)" if total > 1 else ""
    return " ".join([words.sentence(f'{_subject(alarms)} {meaning.verb}{when}{often}: "{first.text}"'), *notes])


def observe(logs: Logs) -> Iterator[str]:
    kinds = list(_by_kind(logs))
    yield from at_most(_MAX_KINDS, (_describe(meaning, alarms) for meaning, alarms in kinds), "kind of error")
    yield from (meaning.reading for meaning, _ in kinds if meaning.reading and not meaning.kind)


def _find(logs: Logs, kinds: tuple[AlarmKind, ...] | None) -> Finding | None:
    for meaning, alarms in _by_kind(logs):
        first = alarms[0]
        earlier = {alarm.kind for alarm in logs.alarms if alarm.position.precedes(first.position)}
        if not meaning.kind or (kinds and first.kind not in kinds) or "job stopped" in earlier:
            continue
        # Whoever is still joining when a peer gives up fails there too.
        if first.kind == "rendezvous" and "timeout" in earlier:
            continue
        doubt = "; the logs name no culprit" if meaning.kind == "undecided" else ""
        return Finding(
            kind=meaning.kind,
            confidence="possible" if meaning.kind == "undecided" else "likely",
            culprits=[],
            waiting=victims(logs),
            headline=f"{_subject(alarms)} {meaning.verb}{doubt}",
            evidence=[meaning.reading] if meaning.reading else [],
            advice=[meaning.advice] if meaning.advice else [],
        )
    return None


def find_mismatch(logs: Logs) -> Finding | None:
    return _find(logs, ("mismatch",))


def find(logs: Logs) -> Finding | None:
    return _find(logs, None)
