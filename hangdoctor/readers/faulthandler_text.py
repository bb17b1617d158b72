"""Reads what Python's faulthandler prints."""

import re

from hangdoctor.model.code import Frame, Stack

_THREAD = re.compile(r"(?:Current thread|Thread) (0x[0-9a-f]+)")
_FRAME = re.compile(r'\s*File "(.*)", line (\d{1,10}|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(00[01][0-9a-f]{5}))")


def _unescape(text: str) -> str:
    plain = _ESCAPE.sub(lambda found: chr(int(found[found.lastindex or 0], 16)), text)
    return plain.encode(errors="replace").decode()


def read_frame(line: str) -> Frame | None:
    if not (frame := _FRAME.fullmatch(line)):
        return None
    return Frame(_unescape(frame[1]), int(frame[2]) if frame[2].isdecimal() else 0, _unescape(frame[3]))


def read_stacks(text: str) -> list[Stack]:
    stacks: list[Stack] = []
    for line in text.splitlines():
        if thread := _THREAD.match(line):
            stacks.append(Stack(int(thread[1], 16), (), source="faulthandler"))
        elif stacks and (frame := read_frame(line)):
            stacks[-1].frames += (frame,)
    return stacks
