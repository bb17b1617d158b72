"""Asks the kernel about the sockets of this network namespace, through sock_diag(7)."""

import contextlib
import socket
import struct
from collections.abc import Iterator

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _DUMP = 4, 20, 0x1, 0x300
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_ATTRIBUTE = struct.Struct("=HH")  # rtattr
_UNIX_REQUEST = struct.Struct("=B3xiIIii")  # unix_diag_req: family, states, inode, what to show, cookie
_UNIX_SOCKET = struct.Struct("=xB14x")  # unix_diag_msg: type
_SHOW_PEER, _UNIX_DIAG_PEER = 4, 2
_TIMEOUT_S = 1.0


def _records(content: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Netlink messages and their attributes both start with a length and a type."""
    at = 0
    while at + header.size <= len(content):
        length, kind, *_ = header.unpack_from(content, at)
        yield kind, content[at + header.size : at + length]
        at += max(header.size, length + 3 & ~3)


def attribute(attributes: bytes, kind: int) -> bytes:
    return dict(_records(attributes, _ATTRIBUTE)).get(kind, b"")


def messages(request: bytes, is_dump: bool = True) -> Iterator[bytes]:
    """One for each socket. Unless `is_dump`, read only the first."""
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST | _DUMP * is_dump, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(_TIMEOUT_S)
        kernel.send(header + request)
        while True:
            for kind, message in _records(kernel.recv(1 << 16), _HEADER):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                yield message


def unix_peer(inode: int) -> int:
    """The inode of the other end of a connected Unix stream socket. 0 for any other socket, or if that is not known."""
    with contextlib.suppress(OSError, struct.error):
        message = next(messages(_UNIX_REQUEST.pack(socket.AF_UNIX, -1, inode, _SHOW_PEER, -1, -1), is_dump=False), b"")
        if _UNIX_SOCKET.unpack_from(message) == (socket.SOCK_STREAM,):
            return int.from_bytes(attribute(message[_UNIX_SOCKET.size :], _UNIX_DIAG_PEER), "little")
    return 0
