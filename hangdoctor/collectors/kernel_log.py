"""The NVIDIA driver's Xid and SXid lines in the kernel log."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hangdoctor.collectors.deadline import Unavailable
from hangdoctor.model.hardware import Xid
from hangdoctor.readers.xid_lines import GPU_IDENTITY, XID, is_register_dump

_RECORD = re.compile(r"(?P<priority>\d+),\d+,(?P<microseconds>\d+)[^;]*;(?P<message>.*)")
_FIRST_USER_PRIORITY = 8  # from here on, a line was written by a process
_MAX_TEXT = 200


class KernelLog(NamedTuple):
    xids: dict[str, dict[int, Xid]]
    """By bus, then by code."""
    uuids: dict[str, str]
    switch_xids: dict[tuple[str, int], Xid]


def _lines(path: Path) -> Iterator[str]:
    descriptor, rest = os.open(path, os.O_RDONLY | os.O_NONBLOCK), b""
    try:
        while True:
            try:
                chunk = os.read(descriptor, 1 << 16)
            except BrokenPipeError:  # records were overwritten meanwhile
                continue
            except BlockingIOError:
                chunk = b""
            *lines, rest = (rest + (chunk or b"\n")).split(b"\n")
            yield from (line.decode(errors="replace").rstrip() for line in lines)
            if not chunk:
                return
    finally:
        os.close(descriptor)


def read_kernel_log(path: Path) -> KernelLog:
    log, booted_ns = KernelLog({}, {}, {}), time.time_ns() - time.monotonic_ns()
    try:
        records = [record for line in _lines(path) if "nv" in line.lower() and (record := _RECORD.match(line))]
    except OSError as error:
        raise Unavailable(
            f"cannot read {path} ({error.strerror}); run `sudo dmesg -T | grep Xid` on the host"
        ) from None
    for record in (record for record in records if int(record["priority"]) < _FIRST_USER_PRIORITY):
        if identity := GPU_IDENTITY.match(record["message"]):
            log.uuids[identity["bus"]] = identity["uuid"]
        elif line := XID.match(record["message"]):
            xid = Xid(int(line["code"]), booted_ns + int(record["microseconds"]) * 1000, line["text"][:_MAX_TEXT])
            if not line["switch"]:
                log.xids.setdefault(line["bus"], {})[xid.code] = xid
            elif not is_register_dump(line):
                xid.text += f" (NVSwitch at {line['bus']})"
                log.switch_xids[line["bus"], xid.code] = xid
    return log
