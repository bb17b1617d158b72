"""What the NVIDIA driver's Xid codes mean. Codes that only follow another, or that stop nothing, are left out."""

from typing import Literal, NamedTuple

from hangdoctor.model.hardware import Xid


class Meaning(NamedTuple):
    kind: Literal["hardware", "contained", "application", "link"]
    """`contained` and `application` errors stop one process, and leave others on the GPU running."""
    words: str


_MEANINGS = {
    13: Meaning("application", "a kernel raised an exception"),
    31: Meaning("application", "a kernel used an illegal address"),
    43: Meaning("application", "the driver stopped a process's work after a fault"),
    48: Meaning("hardware", "a double-bit memory error"),
    62: Meaning("hardware", "its microcontroller halted"),
    64: Meaning("hardware", "a faulty memory row could not be remapped"),
    74: Meaning("link", "an NVLink error"),
    79: Meaning("hardware", "it fell off the bus"),
    94: Meaning("contained", "an uncorrectable memory error, confined to one process"),
    95: Meaning("hardware", "an uncorrectable memory error that could not be confined"),
    109: Meaning("hardware", "a context switch timed out"),
    119: Meaning("hardware", "its firmware did not answer"),
    120: Meaning("hardware", "its firmware failed"),
    140: Meaning("hardware", "a memory error from which the driver could not recover"),
    **dict.fromkeys(range(144, 151), Meaning("link", "an NVLink error")),
}


def meaning(xid: Xid) -> Meaning | None:
    return None if "nonfatal" in xid.text.lower().replace("-", "") else _MEANINGS.get(xid.code)
