"""Ranks that ended of themselves, as tracebacks and torchrun show them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.ends import is_communication_error
from hangdoctor.analysis.from_logs import alarms
from hangdoctor.analysis.from_logs.names import at_most, location, name_writers, pids_of, ranks_of
from hangdoctor.analysis.from_logs.stacks import collective_in
from hangdoctor.model.code import Frame, RaisedError
from hangdoctor.model.diagnosis import Confidence, Finding, OperationSummary
from hangdoctor.model.layers import user_frame
from hangdoctor.model.logs import Exit, Logs, Position, Traceback, Writer
from hangdoctor.model.ranges import name_ranks

_ECHOES = ("ChildFailedError", "EngineDeadError", "AsyncEngineDeadError", "SignalException", "CancelledError")
_FROM_SPAWN = ("ProcessRaisedException", "ProcessExitedException")
_MAY_FOLLOW = re.compile(
    r"(?i)^(KeyboardInterrupt|SystemExit|EOFError|BrokenPipe|Connection\w*Error|Rendezvous|Empty:|\w*ActorDied|RayActor)"
    r"|^CheckpointException"  # every rank raises it for the one that failed
    r"|timed? ?out|killed by signal: (Terminated|Interrupt)|nvlink|peer|nccl|gloo|Broken pipe"
)
_OWN_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGKILL")
_MAX_ERRORS = 4


class _Crash(NamedTuple):
    writer: Writer
    position: Position
    what: str
    fault: object
    """Equal for ranks that failed alike."""
    frame: Frame | None = None


def _is_own(error: RaisedError) -> bool:
    in_backend = error.type == "RuntimeError" and any("/distributed_c10d.py" in f.file for f in error.frames[:1])
    follows = error.type in _ECHOES or _MAY_FOLLOW.search(f"{error.type}: {error.message}")
    return not (follows or in_backend or is_communication_error(error))


def _own_crashes(logs: Logs) -> list[_Crash]:
    """Each rank's last word, unless it also complained of a peer."""
    victims = set(alarms.victims(logs))
    victims |= set(ranks_of(traceback.writer for traceback in logs.tracebacks if not _is_own(traceback.error)))
    crashes = {
        alarm.writer.rank: _Crash(alarm.writer, alarm.position, f"had a {alarm.text}", alarm.text)
        for alarm in logs.alarms
        if alarm.kind == "device error" and not _MAY_FOLLOW.search(alarm.text)
    }
    for traceback in (traceback for traceback in logs.tracebacks if traceback.error.fate == "uncaught"):
        error, frame = traceback.error, user_frame(traceback.error.frames)
        what = f"raised {words.error_words(error)}"
        crashes[traceback.writer.rank] = _Crash(traceback.writer, traceback.position, what, (error.type, frame), frame)
    own = [crash for rank, crash in crashes.items() if rank is not None and rank not in victims]
    return sorted(own, key=lambda crash: (crash.position.file, crash.position.order))


def operations(logs: Logs) -> list[OperationSummary]:
    """Those in which a traceback shows a communication error."""
    ranks: dict[str, list[Writer]] = {}
    for traceback in logs.tracebacks:
        if is_communication_error(traceback.error) and (name := collective_in(traceback.error.frames)):
            ranks.setdefault(name, []).append(traceback.writer)
    return [OperationSummary(name, None, None, ranks_of(writers)) for name, writers in ranks.items()]


def _exited(logs: Logs, writers: list[Writer], confidence: Confidence, what: str, why: str, advice: str) -> Finding:
    culprits = ranks_of(writers)
    return Finding(
        kind="exited",
        confidence=confidence,
        culprits=culprits,
        culprit_pids=pids_of([*writers, *(end.writer for end in logs.exits if end.writer.rank in culprits)]),
        waiting=[rank for rank in alarms.victims(logs) if rank not in culprits],
        headline=f"{name_writers(writers)} {what}",
        evidence=[why],
        advice=[advice],
    )


def _killed(logs: Logs) -> Finding | None:
    """People kill a job that hangs, and a rank can crash while it is torn down after a timeout."""
    victims = alarms.victims(logs)
    ends = [end for end in logs.exits if end.signal in _OWN_SIGNALS and not end.was_told_to]
    ends = [end for end in ends if end.writer.rank not in victims and (end.is_first or end.signal != "SIGKILL")]
    if not ends or alarms.shows_a_hang(logs) or alarms.stops(logs) or len({end.signal for end in ends}) > 1:
        return None
    if ends[0].signal == "SIGKILL" and sum(end.signal == "SIGKILL" and not end.was_told_to for end in logs.exits) > 1:
        return None  # a whole node or job was killed, or torchrun's own kills are not in the excerpt
    advice = "Rerun with PYTHONFAULTHANDLER=1 to see where it crashed."
    if ends[0].signal == "SIGKILL":
        advice = "Look for an out-of-memory kill in that host's `dmesg`, and at the job's memory limit."
    why = "torchrun did not send that signal, and no timeout or error of a peer's making came from that process."
    is_sure = any(end.is_first for end in ends) and ends[0].signal != "SIGKILL"
    confidence: Confidence = "likely" if is_sure or victims or any(e.was_told_to for e in logs.exits) else "possible"
    return _exited(logs, [end.writer for end in ends], confidence, f"ended by {ends[0].signal}", why, advice)


def _raised(logs: Logs) -> Finding | None:
    first_complaint: dict[int, int] = {}
    for position in [*(position for _, position in alarms.complaints(logs)), *alarms.stops(logs)]:
        first_complaint[position.file] = min(position.order, first_complaint.get(position.file, position.order))
    own = _own_crashes(logs)
    early = [crash for crash in own if crash.position.order < first_complaint.get(crash.position.file, 1 << 62)]
    firsts = {crash.position.file: crash for crash in reversed(early)}
    if len({crash.fault for crash in firsts.values()}) != 1:
        return None
    first, alike = early[0], [crash for crash in own if crash.fault == early[0].fault]
    is_followed = any(position.file in firsts for _, position in alarms.complaints(logs))
    is_first_exit = any(end.is_first and end.writer.rank == first.writer.rank for end in logs.exits)
    why = "That error is its own, and no error of another rank is seen before it."
    if is_followed:
        why = "That error is its own, and comes before the other ranks' communication errors."
    elif first_complaint:
        why = "That error is its own. The other ranks' errors are in other files, so their order is not known."
    confidence: Confidence = "likely" if is_followed or (is_first_exit and not first_complaint) else "possible"
    advice = "Mend that error first: a rank that ends leaves its peers waiting, or breaks their connections."
    finding = _exited(logs, [crash.writer for crash in alike], confidence, first.what, why, advice)
    finding.locations = [location(crash.writer, crash.frame) for crash in alike if crash.frame]
    return finding


def find(logs: Logs) -> Finding | None:
    if logs.is_truncated:
        return None
    killed, raised = _killed(logs), _raised(logs)
    if not (killed and raised):
        return killed or raised
    # A rank may crash on its way out. Of two different ranks, a log cannot tell which went first.
    return raised if set(killed.culprits) <= set(raised.culprits) else None


def _how(end: Exit) -> str:
    return f"by {end.signal}" if end.signal else f"with status {end.status}"


def _shows_failure(error: RaisedError) -> bool:
    is_fatal = error.fate == "uncaught" and error.type not in (*_ECHOES, "KeyboardInterrupt")
    return is_fatal or error.type in _FROM_SPAWN or is_communication_error(error)


def find_failure(logs: Logs) -> Finding | None:
    """The job failed, and nothing says more."""
    ends = sorted((end for end in logs.exits if end.status or end.signal), key=lambda end: not end.is_first)
    uncaught = [t for t in logs.tracebacks if _shows_failure(t.error)]
    if alarms.stops(logs) or not (ends or uncaught):
        return None
    if uncaught:
        what = f"{name_writers(traceback.writer for traceback in uncaught)} raised an error"
    else:
        what = f"{name_writers([ends[0].writer])} ended {_how(ends[0])}"
    advice = ["Give the whole output of every rank and node."]
    headline = f"{what}; the logs do not show what began it"
    return Finding(kind="undecided", confidence="possible", culprits=[], headline=headline, advice=advice)


def _describe(same: list[Traceback]) -> str:
    error, who = same[0].error, name_writers(traceback.writer for traceback in same)
    if not is_communication_error(error):
        return words.sentence(f"{who} {'raised' if error.fate == 'uncaught' else 'logged'} {words.error_words(error)}")
    name, place = collective_in(error.frames), words.place(user_frame(error.frames))
    where = (f" in {name}" if name else "") + (f" at {place}" if place else "")
    return words.sentence(f"{who} got a communication error{where or f': {error.message}'}")


def _observe_exits(logs: Logs, culprits: list[int]) -> Iterator[str]:
    victims = alarms.victims(logs)
    for end in [end for end in logs.exits if end.is_first][:2]:
        role = "That is only the first end that it saw"
        if end.writer.rank in victims and end.writer.rank not in culprits:
            role = "That rank had waited for another, or lost it"
        doubt = "" if end.writer.rank in culprits else f" {role}."
        yield f"torchrun gives {name_writers([end.writer])}, which ended {_how(end)}, as the root cause.{doubt}"
    if told := [end.writer for end in logs.exits if end.was_told_to]:
        yield f"torchrun told {name_writers(told)} to stop."
    silent = set(ranks_of(told)) - {*victims, *ranks_of(traceback.writer for traceback in logs.tracebacks)}
    if silent and not culprits and (logs.timeouts or any(alarm.kind == "timeout" for alarm in logs.alarms)):
        yield (
            f"No error is shown of {name_ranks(silent)}, still running then. Look there first, "
            "but a rank whose own time limit had not yet run out looks the same."
        )


def observe(logs: Logs, culprits: list[int]) -> Iterator[str]:
    alike: dict[object, list[Traceback]] = {}
    for traceback in sorted(logs.tracebacks, key=lambda traceback: traceback.error.fate != "uncaught"):
        if (error := traceback.error).type not in _ECHOES:
            key = error.fate, error.type, user_frame(error.frames), is_communication_error(error)
            alike.setdefault(key, []).append(traceback)
    yield from at_most(_MAX_ERRORS, map(_describe, alike.values()), "traceback")
    yield from _observe_exits(logs, culprits)
