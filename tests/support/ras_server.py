"""A stand-in for NCCL's RAS service: its protocol, and its reports as each version lays them out."""

import contextlib
import json
import re
import socket
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

OLDEST, TEXT_ONLY, BROKEN_JSON, JSON = "2.24.3", "2.27.5", "2.28.9", "2.29.7"
_OPERATIONS = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")
_ERRORS = {2: "System error", 6: "Remote process error"}


@dataclass
class Peer:
    """One rank of one communicator."""

    pid: int
    launched: dict = field(default_factory=dict)
    node: str = "127.0.0.1"
    error: int = 0
    state: str = "RUNNING"
    """Or INIT, ABORT or NOCOMM; or `silent` or `dead`."""

    @property
    def is_lost(self):
        return self.state in ("silent", "dead")

    @property
    def is_missing(self):
        return self.is_lost or self.state == "NOCOMM"


def all_reduces(pids, counts):
    return [Peer(pid, {"AllReduce": count}) for pid, count in zip(pids, counts, strict=True)]


def _json_rank(rank, peer):
    entry = {"rank": rank, "host": peer.node, "pid": peer.pid, "cuda_dev": rank, "nvml_dev": rank}
    if peer.is_missing:
        return {**entry, "status": {"unresponsive": peer.is_lost, "considered_dead": peer.state == "dead"}}
    status = {"init_state": 7 if peer.state == "INIT" else 0, "async_error": peer.error, "finalize_called": False}
    status |= dict.fromkeys(("destroy_flag", "abort_flag"), peer.state == "ABORT")
    return {**entry, "status": status, "collective_counts": {name: peer.launched.get(name, 0) for name in _OPERATIONS}}


def json_report(version, communicators):
    listed = [
        {
            "hash": hex(0xABC0 + index),
            "secondary_hash": "0x1:0x2",
            "size": len(peers),
            "ranks": [_json_rank(rank, peer) for rank, peer in enumerate(peers) if not peer.is_missing],
            "missing_ranks": [_json_rank(rank, peer) for rank, peer in enumerate(peers) if peer.is_missing],
        }
        for index, peers in enumerate(communicators)
    ]
    text = json.dumps({"nccl_version": version, "communicators": listed, "ras": {"timeouts_count": 0}}, indent=2)
    return re.sub(r',(?=\s+"status": \{\s+"unresponsive")', "", text) if version == BROKEN_JSON else text


def _where(rank, peer):
    return f"-- GPU {rank} (NVML {rank + 4}) managed by process {peer.pid} on node {peer.node}"


def _cohorts(peers, said):
    """`said` has, by rank, what is said of it. Only a cohort of less than half the ranks is listed."""
    cohorts = defaultdict(list)
    for rank, words in said.items():
        cohorts[words].append(rank)
    for words, ranks in sorted(cohorts.items(), key=lambda cohort: -len(cohort[1])):
        if len(ranks) == 1:
            yield f"  Rank {ranks[0]} {words} {_where(ranks[0], peers[ranks[0]])}"
            continue
        yield f"  {len(ranks)} ranks {words.replace('has ', 'have ')}"
        yield from (f"  Rank {rank} {_where(rank, peers[rank])}" for rank in ranks if 2 * len(ranks) < len(peers))


def _errors(version, title, peers):
    if lost := [rank for rank, peer in enumerate(peers) if peer.is_lost]:
        plural = "s" * (len(lost) > 1)
        yield f"{title} INCOMPLETE\n  Missing communicator data from {len(lost)} rank{plural}"
        if version == OLDEST:
            yield f"  The missing rank{plural}: {','.join(map(str, lost))}"
        else:
            yield from (f"  Rank {rank} {_where(rank, peers[rank])}" for rank in lost)
    if failed := {rank: f"reported {_ERRORS[peer.error]}" for rank, peer in enumerate(peers) if peer.error}:
        yield f"\n{title} ERROR\n  Asynchronous errors on {len(failed)} ranks"
        yield from _cohorts(peers, failed)


def _mismatches(version, peers):
    states = {rank: f"has status {peer.state}" for rank, peer in enumerate(peers) if not peer.is_lost}
    if len(set(states.values())) > 1:
        yield "  Communicator ranks have different status"
        yield from _cohorts(peers, states)
    for name in ("collective",) if version == OLDEST else _OPERATIONS:
        counts = {
            rank: sum(peer.launched.values()) if version == OLDEST else peer.launched.get(name, 0)
            for rank, peer in enumerate(peers)
            if not peer.is_missing
        }
        if len(set(counts.values())) > 1:
            yield f"  Communicator ranks have different {name} operation counts"
            said = {rank: f"has launched up to operation {count}" for rank, count in counts.items()}
            said |= {rank: "has not launched any operations" for rank, count in counts.items() if not count}
            yield from _cohorts(peers, said)
            yield ""


def text_report(version, communicators):
    everyone = {(peer.node, peer.pid): peer for peers in communicators for peer in peers}
    nodes = len({node for node, _ in everyone})
    lines = [f"NCCL version {version} compiled with CUDA 12.8", "", "Job summary", "===========", ""]
    lines += ["  Nodes  Processes         GPUs", "(total)    (total)      (total)"]
    lines += [f"{nodes:7}  {len(everyone):9}  {len(everyone):11}", "", "Communicators... (0.01s)", "=============", ""]
    errors, warnings = [], []
    for state, title in (("silent", "INCOMPLETE"), ("dead", "DEAD")):
        if lost := [peer for peer in everyone.values() if peer.state == state]:
            errors += [title, *(f"  Process {peer.pid} on node {peer.node} managing GPU 0" for peer in lost), ""]
    for index, peers in enumerate(communicators):
        title, size = f"#{index}-0 ({0xABC0 + index:016x})", len(peers)
        mismatches = list(_mismatches(version, peers))
        verdict = "MISMATCH" if mismatches else "OK"
        lines.append(f"{index:5}{1:10}{nodes:10}{size:10}{size:10}{size:10}   RUNNING  {verdict}")
        errors += _errors(version, title, peers)
        warnings += [f"{title} MISMATCH", *mismatches] if mismatches else []
    return "\n".join([*lines, "", "Errors", "======", "", *errors, "", "Warnings", "========", "", *warnings, ""])


def report(version, communicators):
    """In the best format that the version has."""
    return (json_report if version in (BROKEN_JSON, JSON) else text_report)(version, communicators).encode()


class RasServer:
    """`answer` is called for each status, and returns communicators or bytes. `log` gets each command as it comes."""

    def __init__(self, answer, version=JSON, port=0, log=None, greeting=b"SERVER PROTOCOL 2\n"):
        self._answer, self._version, self._log, self._greeting = answer, version, log, greeting
        self._listener = socket.create_server(("127.0.0.1", port), reuse_port=True)
        self.port, self.heard = self._listener.getsockname()[1], []
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _note(self, event):
        self.heard.append(event)
        if self._log:
            with Path(self._log).open("a") as log:
                log.write(f"{event}\n")

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._talk, args=self._listener.accept()[:1], daemon=True).start()

    def _talk(self, link):
        self._note("connected")
        render = text_report
        with link, link.makefile() as commands, contextlib.suppress(OSError):
            for command in (line.strip().lower() for line in commands):
                self._note(command)
                if command in ("status", "verbose status"):
                    answer = self._answer()
                    link.sendall(answer if isinstance(answer, bytes) else render(self._version, answer).encode())
                    return
                if command == "set format json" and self._version in (BROKEN_JSON, JSON):
                    render = json_report
                    link.sendall(b"OK\n")
                elif command.startswith("client protocol "):
                    link.sendall(self._greeting)
                else:
                    is_known = re.fullmatch(r"timeout \d+", command)
                    link.sendall(b"OK\n" if is_known else f"ERROR: Unknown command {command}\n".encode())
