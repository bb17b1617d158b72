"""What ranks exchange to find a mismatch that the job has run past, without reading their histories."""

from enum import IntEnum

from msgspec import Struct

from hangdoctor.model.operations import Operation


class LogKind(IntEnum):
    TAPS = 0
    RECORDER = 1
    SPLITS = 2


_KINDS = len(LogKind)


def log_kind(key: int) -> int:
    """A group has one key for each kind of log."""
    return key % _KINDS


class Digest(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Sums over what must be equal in the collectives of one group, as one process called them."""

    group: int
    """A key that is equal on all members."""
    pid: int
    position: int
    sums: bytes
    """Two for each level, of four bytes each: up to the two latest multiples of 2**level."""
    ahead: int = 0
    """A digest of splits is the sum of a node's ranks. They are between `position` and this far beyond it."""
    ranks: int = 0
    group_size: int = 0


def sum_slice(level: int, multiple: int) -> slice:
    """Of `Digest.sums`."""
    at = 8 * level + 4 * (multiple & 1)
    return slice(at, at + 4)


class CallRange(Struct, array_like=True):
    """One process's collectives in one group, over a range of positions."""

    distinct: list[Operation]
    calls: dict[int, int]
    """For each position, an index into `distinct`."""
    balances: dict[int, int] = {}
    """Of splits, in place of the calls: for each position, a number that adds up to 0 over all members."""
