"""The bytes that each TCP socket has carried. /proc/PID/io leaves out send() and recv(), so this asks sock_diag(7)."""

import contextlib
import socket
import struct
from typing import NamedTuple

from hangdoctor.collectors.proc import sock_diag

_INET_DIAG_INFO = 2
_CONNECTED = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8  # ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT
_REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2
_SOCKET = struct.Struct("=6x2s16x16s16xI8xI")  # inet_diag_msg: peer port, peer address, unread bytes, inode
_TOTALS = struct.Struct("=120xQQ16xII")  # tcp_info: bytes_acked, bytes_received, data_segs_in, data_segs_out


class Traffic(NamedTuple):
    peer: str
    sent: int = 0
    """Only what the peer has acknowledged."""
    received: int = 0
    """Only what the process has read."""
    segments_sent: int = 0
    segments_received: int = 0


def read_tcp_traffic() -> dict[int, Traffic]:
    """By inode, for this network namespace. Empty where the kernel or a sandbox refuses."""
    found = {}
    for family, address_size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        with contextlib.suppress(OSError, struct.error):
            request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _INET_DIAG_INFO - 1, _CONNECTED)
            for message in sock_diag.messages(request):
                port, address, unread, inode = _SOCKET.unpack_from(message)
                if info := sock_diag.attribute(message[_SOCKET.size :], _INET_DIAG_INFO):
                    sent, received, segments_in, segments_out = _TOTALS.unpack_from(info)
                    host = socket.inet_ntop(family, address[:address_size]).removeprefix("::ffff:")
                    peer = f"{host}:{int.from_bytes(port, 'big')}"
                    found[inode] = Traffic(peer, sent, received - unread, segments_out, segments_in)
    return found
