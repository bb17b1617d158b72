"""One process's journal, together with the files that lie beside it."""

import contextlib
from pathlib import Path

import msgspec

from hangdoctor.collectors import agent_stacks
from hangdoctor.journal import places
from hangdoctor.journal.file import JournalFile
from hangdoctor.journal.reader import Hindsight, Identity, read_process
from hangdoctor.model.errors import InputError
from hangdoctor.model.operations import Group, Operation
from hangdoctor.model.snapshot import Ending, Process
from hangdoctor.readers import flight_recorder
from hangdoctor.readers.masking import mask_text


class Observed(msgspec.Struct):
    """What the coordinator saw from outside. It is saved in case the coordinator dies with the job."""

    command: list[str] = []
    environment: dict[str, str] = {}
    ending: Ending | None = None


def _modified_ns(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def load_observed(file: JournalFile) -> Observed:
    try:
        return msgspec.json.decode(file.beside(places.OBSERVED).read_bytes(), type=Observed)
    except (OSError, msgspec.DecodeError, UnicodeError):
        return Observed()


def save_observed(file: JournalFile, observed: Observed) -> None:
    with contextlib.suppress(OSError):
        places.replace_private(str(file.beside(places.OBSERVED)), msgspec.json.encode(observed))


def _read_dump(file: JournalFile, groups: list[Group]) -> list[Operation]:
    try:
        return flight_recorder.read_operations(file.beside(places.RECORDER_DUMP).read_bytes(), groups)
    except (OSError, InputError):
        return []


def read_journal(
    file: JournalFile,
    identity: Identity,
    observed: Observed,
    now_ns: int,
    newest: int | None = None,
    counters_moved_ns: int = 0,
    counters_fresh: bool = False,
) -> Process:
    hindsight = Hindsight(counters_fresh=counters_fresh, counters_moved_ns=counters_moved_ns)
    # A dump from before the last operation would hide that operation's position.
    if _modified_ns(file.beside(places.RECORDER_DUMP)) > counters_moved_ns:
        hindsight.read_dump = lambda groups: _read_dump(file, groups)
    process = read_process(file, now_ns, newest, hindsight)
    process.command, process.environment = observed.command, observed.environment
    process.ending = _fuller_ending(process.ending, observed.ending)
    for error in (*process.exceptions, *process.handled):
        error.message = mask_text(error.message)
    for note in process.notes:
        note.facts = {name: mask_text(fact) if isinstance(fact, str) else fact for name, fact in note.facts.items()}
    if process.ending:
        add_last_stacks(file, identity, process)
    return process


def _fuller_ending(own: Ending | None, seen: Ending | None) -> Ending | None:
    """The agent's time is exact; a signal that came while the process was exiting changes nothing."""
    return own if own and not (seen and seen.signal in ("SIGABRT", "SIGSEGV", "SIGBUS")) else seen


def add_last_stacks(file: JournalFile, identity: Identity, process: Process) -> None:
    """For a process that has ended: its last answer, if that came shortly before and it did nothing since."""
    last_ns = max((op.last_event_ns for op in process.operations[-4:]), default=0)
    if _modified_ns(file.beside(places.STACKS)) > max(last_ns, process.heartbeat_ns - 30 * 10**9):
        process.stacks = agent_stacks.read_answer(file, identity.main_thread)
