"""What a verdict needs beyond the histories: children, the kernel's view, the hardware, native stacks and source."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from hangdoctor.collectors import conditions, plugins, procfs
from hangdoctor.collectors.deadline import Unavailable, gather
from hangdoctor.collectors.holders import OpenFiles
from hangdoctor.collectors.native_stacks import add_native_stacks
from hangdoctor.collectors.sources import read_sources
from hangdoctor.coordinator import hardware_watch
from hangdoctor.model.code import Hotspot
from hangdoctor.model.snapshot import Gap, Process, Snapshot

_MAX_CHILDREN_A_RANK = 32
_PROC_S = 2.0
_SOURCES_S = 1.0
_SAMPLING_S = 2
_MAX_SAMPLED = 4


def add_children(snapshot: Snapshot) -> list[Process]:
    """Adds and returns the ranks' descendants that the snapshot lacks."""
    tree, known, children = procfs.ProcessTree(), {process.pid for process in snapshot.processes}, []
    for rank in (rank for rank in snapshot.watched if not rank.ending):
        for pid in tree.descendants(rank.pid)[:_MAX_CHILDREN_A_RANK]:
            if pid not in known and (stat := procfs.read_stat(pid)) and not stat.has_ended:
                known.add(pid)
                children.append(Process(pid, rank.observed_ns, rank.host, stat.parent_pid))
    launches = gather({child.pid: partial(procfs.read_launch, child.pid) for child in children}, _PROC_S)
    for child in children:
        if not isinstance(launch := launches[child.pid], Unavailable):
            child.command = launch[0]
    snapshot.processes += children
    return children


class ConditionWatch:
    """Spans the time from its making to finish()."""

    def __init__(self, processes: Iterable[Process]) -> None:
        hardware_watch.this_host().prepare()
        pids = [process.pid for process in processes if not process.ending and process.role != "launcher"]
        self._before = gather({pid: partial(conditions.take_reading, pid) for pid in pids}, _PROC_S)

    def finish(self, snapshot: Snapshot) -> None:
        files = OpenFiles()
        tasks = {
            process.pid: partial(conditions.add_conditions, process, before, files)
            for process in snapshot.processes
            if not process.ending and isinstance(before := self._before.get(process.pid), conditions.Reading)
        }
        for pid, result in gather(tasks, _PROC_S).items():
            if isinstance(result, Unavailable):
                snapshot.gaps.append(Gap("the kernel's view", str(result), pid))
        hardware_watch.this_host().add_to(snapshot)


def try_native_stacks(snapshot: Snapshot, process: Process, has_python: bool, seconds: float) -> None:
    try:
        add_native_stacks(process, has_python, seconds)
    except (Unavailable, OSError) as error:
        snapshot.gaps.append(Gap("native stacks", str(error), process.pid))


def add_hotspots(snapshot: Snapshot, sample: Callable[[Process, int], list[Hotspot]]) -> None:
    live = [process for process in snapshot.watched if not process.ending and not process.stopped_by]
    chosen = sorted(live, key=lambda process: process.role == "rank")[:_MAX_SAMPLED]
    found = gather({process.pid: partial(sample, process, _SAMPLING_S) for process in chosen}, 5 * _SAMPLING_S)
    for process in chosen:
        if isinstance(hotspots := found[process.pid], Unavailable):
            snapshot.gaps.append(Gap("sampled stacks", str(hotspots), process.pid))
        else:
            process.hotspots = hotspots
    add_sources(snapshot)


def add_sources(snapshot: Snapshot) -> Snapshot:
    """And what else is known of the code at which the stacks stand."""
    plugins.mark_idle_stacks(snapshot.processes)
    sources = gather({0: partial(read_sources, snapshot.processes)}, _SOURCES_S)[0]
    if isinstance(sources, Unavailable):
        snapshot.gaps.append(Gap("source lines", str(sources)))
    else:
        snapshot.sources = sources
    return snapshot


def job_name(snapshot: Snapshot) -> str:
    for process in snapshot.processes:
        for before, argument in zip(process.command, process.command[1:], strict=False):
            if argument.endswith(".py") or before == "-m":
                return Path(argument).name.removesuffix(".py")
    return "job"
