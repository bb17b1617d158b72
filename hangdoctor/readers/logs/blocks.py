"""Turns a stream of bytes into blocks of whole lines, as a terminal would have shown them."""

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO

BLOCK_BYTES = 1 << 18
LONGEST_LINE = 1 << 20
_OVERLAP = 2048  # of the pieces of a longer line, so that no message is cut in two
_ESCAPE = re.compile(r"(?:\x1b|#033)\[[0-9;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)")
_PASTED_COLOUR = re.compile(r"\[\d{1,2}(?:;\d{1,3}){0,5}m")  # its escape character was lost


def _read_block(stream: BinaryIO) -> bytes:
    block = bytearray()
    while len(block) < BLOCK_BYTES and (more := stream.read(BLOCK_BYTES - len(block))):
        block += more
    return bytes(block)


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = [start[offset:256:2].count(0) > len(start[:256]) / 4 for offset in (0, 1)]
    return "utf-8-sig" if zeros[0] == zeros[1] else "utf-16-be" if zeros[0] else "utf-16-le"


def _plain(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b" in text or ("#" in text and "#033[" in text):
        text = _ESCAPE.sub("", text)
    if "[0m" in text:
        text = _PASTED_COLOUR.sub("", text.replace("\ufffd[", "["))
    return text.replace("\xa0", " ").replace("\ufeff", "").replace("\0", "")


def _cut(text: str) -> int:
    """After the last line that is shorter than the one before it, since a wrapped line does not go on from there."""
    lines = text[-_OVERLAP * 4 :].split("\n")
    if len(lines) == 1:
        return max(text.rfind("\n"), text.rfind("\r")) + 1
    index = next((i for i in range(len(lines) - 2, 1, -1) if len(lines[i]) + 1 < len(lines[i - 1])), len(lines) - 2)
    return len(text) - len("\n".join(lines[index + 1 :]))


def read_blocks(stream: BinaryIO) -> Iterator[str]:
    block, rest = _read_block(stream), ""
    decoder = codecs.getincrementaldecoder(_encoding(block))(errors="replace")
    while block:
        text, block = rest + decoder.decode(block), _read_block(stream)
        cut = _cut(text) if block else len(text)
        if cut:
            yield _plain(text[:cut])
        rest = text[cut:]
        if len(rest) > LONGEST_LINE:
            yield _plain(rest)
            rest = rest[-_OVERLAP:]
