"""Digests of the TCP connections that lead from this node's ranks to elsewhere. Each is equal at both ends."""

import hashlib
from collections import Counter, defaultdict

import psutil

from hangdoctor.collectors.deadline import Unavailable, gather
from hangdoctor.model.snapshot import Process

_READ_S = 3.0
_KEPT = 64


def _by_pid(pids: set[int]) -> dict[int, set[int]]:
    digests = defaultdict(set)
    try:
        links = psutil.net_connections("tcp")
    except (psutil.Error, OSError):
        return {}
    for link in links:
        if link.pid in pids and link.laddr and link.raddr:
            ends = sorted((end.ip.removeprefix("::ffff:"), end.port) for end in (link.laddr, link.raddr))
            digests[link.pid].add(int.from_bytes(hashlib.blake2b(repr(ends).encode(), digest_size=6).digest(), "big"))
    return digests


def add_to(ranks: list[Process]) -> None:
    """Both ends keep their smallest digests, and so mostly the same ones."""
    if all(len(ranks) >= (rank.world_size or 0) for rank in ranks):
        return
    found = gather({0: lambda: _by_pid({rank.pid for rank in ranks})}, _READ_S)[0]
    if not isinstance(found, Unavailable):
        holders = Counter(digest for digests in found.values() for digest in digests)
        for rank in ranks:
            rank.connections = sorted(digest for digest in found.get(rank.pid, ()) if holders[digest] == 1)[:_KEPT]
