"""The facts that a maintainer asks for first."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from hangdoctor import __version__
from hangdoctor.model.snapshot import Process, Snapshot
from hangdoctor.reports.wording import at_most, name_processes

Fact = tuple[str, str]
_MAX_VALUES = 3


def _by_process(processes: list[Process], read: Callable[[Process], Mapping[str, str]]) -> list[Fact]:
    """Says who has which value only where they differ, as that may be the bug."""
    facts = [(process, found) for process in processes if (found := read(process))]
    rows = []
    for name in sorted({name for _, found in facts for name in found}):
        holders: dict[str, list[Process]] = {}
        for process, found in facts:
            holders.setdefault(found.get(name, "not recorded"), []).append(process)
        values = [f"{value} ({name_processes(alike)})" for value, alike in holders.items()]
        rows.append((name, next(iter(holders)) if len(holders) == 1 else "; ".join(at_most(values, _MAX_VALUES))))
    return rows


def _job(snapshot: Snapshot) -> Iterator[Fact]:
    processes = snapshot.watched or snapshot.processes
    world_size = max((process.world_size or 0 for process in processes), default=0)
    if snapshot.ranks:
        yield "ranks", f"{len(snapshot.ranks):,}" + (f" seen of {world_size:,}" if world_size else "")
    yield "hosts", ", ".join(at_most(sorted({process.host for process in processes} - {""}), 4))
    yield "backends", ", ".join(sorted({group.backend for process in processes for group in process.groups} - {""}))
    yield "engine", snapshot.served.engine if snapshot.served else ""
    launchers = [process for process in snapshot.processes if process.role == "launcher"]
    yield "command", next((shlex.join(p.command) for p in (*launchers, *processes) if p.command), "")
    yield from _by_process(processes, lambda process: process.versions)


def _machine(snapshot: Snapshot) -> Iterator[Fact]:
    models = Counter(gpu.model or "unknown model" for host in snapshot.hardware for gpu in host.gpus)
    yield "GPUs", ", ".join(f"{count:,} x {model}" for model, count in models.items()) or "none on record"
    yield "GPU driver", ", ".join(sorted({host.driver for host in snapshot.hardware} - {""}))
    yield "NCCL, by its RAS", snapshot.ras.nccl_version if snapshot.ras else ""
    yield from ((name, value) for name, value in snapshot.host.items() if name != "name")


def environment(snapshot: Snapshot) -> list[Fact]:
    facts = (*_job(snapshot), *_machine(snapshot), ("report by", f"hangdoctor {__version__}"))
    return [(name, value) for name, value in facts if value]


def variables(snapshot: Snapshot) -> list[Fact]:
    return _by_process(snapshot.watched or snapshot.processes, lambda process: process.environment)
