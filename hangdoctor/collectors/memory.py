"""Reads another process's memory without pausing it."""

import os
import struct

from hangdoctor.collectors.deadline import Unavailable

_MAX_READ = 64 << 20


class BadRead(Unavailable):
    """The memory has changed meanwhile, or does not hold what was expected."""


class Memory:
    def __init__(self, pid: int) -> None:
        """Raises PermissionError where ptrace is not allowed."""
        self.pid = pid
        self._fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)

    def close(self) -> None:
        os.close(self._fd)

    def read(self, address: int, size: int) -> bytes:
        try:
            content = os.pread(self._fd, size, address) if 0 < size <= _MAX_READ else b""
        except (OSError, OverflowError):
            content = b""
        if len(content) != size:
            raise BadRead("its memory is not laid out as expected")
        return content

    def word(self, address: int) -> int:
        return word(self.read(address, 8), 0)

    def words(self, address: int, count: int) -> tuple[int, ...]:
        return words(self.read(address, 8 * count))

    def c_string(self, address: int, limit: int = 256) -> str:
        try:
            return os.pread(self._fd, limit, address).partition(b"\0")[0].decode(errors="replace")
        except (OSError, OverflowError):
            return ""


def word(content: bytes, offset: int) -> int:
    return int.from_bytes(content[offset : offset + 8], "little")


def words(content: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(content) // 8}Q", content)
