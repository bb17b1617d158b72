"""The coordinator's side of the journal's control block."""

import os
import struct
from collections.abc import Sequence

from hangdoctor.journal import layout
from hangdoctor.journal.file import JournalFile


def _set(file: JournalFile, offset: int, value: int) -> None:
    file.write_control(offset, struct.pack("<I", value))


def introduce(file: JournalFile) -> None:
    """The agent then names this process as one that may trace it."""
    _set(file, layout.CONTROL_COORDINATOR_PID, os.getpid())


def ask(file: JournalFile, wanted: int) -> int:
    """Returns the number that the header's `answered` will reach."""
    question = int.from_bytes(file.read(layout.CONTROL_QUESTION, 4), "little") + 1
    _set(file, layout.CONTROL_WANTED, wanted)
    _set(file, layout.CONTROL_QUESTION, question)
    return question


def raise_alarm(file: JournalFile, tid: int) -> int:
    alarm = file.header().alarmed + 1
    _set(file, layout.CONTROL_ALARM_TID, tid)
    _set(file, layout.CONTROL_ALARM, alarm)
    return alarm


def arm_mirror(file: JournalFile, sources: Sequence[tuple[int, int]], offsets: Sequence[int]) -> None:
    padded = [*sources, *[(layout.SOURCE_NONE, 0)] * layout.RECORDER_SOURCES][: layout.RECORDER_SOURCES]
    plan = b"".join(struct.pack("<QQ", *source) for source in padded)
    file.write_control(layout.CONTROL_SOURCES, plan + struct.pack(f"<{len(offsets)}I", *offsets))
    _set(file, layout.CONTROL_ARMED, 1)
