"""Snapshots from the journal folder that a killed job left behind."""

import contextlib
import platform
import time
from pathlib import Path

from hangdoctor.collectors import plugins, procfs
from hangdoctor.collectors.journals import add_last_stacks, load_observed, read_journal
from hangdoctor.collectors.roles import cast, sort_into_jobs
from hangdoctor.collectors.sources import read_sources
from hangdoctor.journal import places
from hangdoctor.journal.file import JournalFile
from hangdoctor.journal.reader import Identity, read_identity
from hangdoctor.model.errors import InputError
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S, Ending, Gap, Patience, Process, Snapshot

_SHORTEST_STALL_S = 2.0
_MARGIN = 3


def _read(path: Path) -> tuple[Identity, Process]:
    with contextlib.closing(JournalFile(path)) as file:
        identity = read_identity(file)
        process = read_journal(file, identity, load_observed(file), time.time_ns())
        stat = procfs.read_stat(process.pid) if identity.host == platform.node() else None
        if stat and stat.start_ticks == identity.start_ticks and not stat.has_ended:
            process.stopped_by = procfs.stopped_by(process.pid, stat)
        elif process.ending is None:
            times = [
                process.started_ns,
                process.heartbeat_ns,
                *(op.last_event_ns for op in process.operations),
            ]
            process.ending = Ending(max(times))
            add_last_stacks(file, identity, process)
        return identity, process


def _patience(ranks: list[Process]) -> Patience:
    """Nobody is waiting for more evidence, so a wait counts once it is well past any that ended well."""
    if not all(rank.ending for rank in ranks):
        return Patience()
    ended_well = [
        (op.finished_ns - op.waited_ns) / 1e9
        for rank in ranks
        for op in rank.operations
        if op.state == "finished" and op.waited_ns
    ]
    usual_s = _MARGIN * max(ended_well, default=0)
    return Patience(min(max(_SHORTEST_STALL_S, usual_s), SHORTEST_DEFAULT_STALL_S), chosen_by_user=True)


def journal_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{places.JOURNAL}"), key=lambda path: path.stem.partition("-")[2])


def read_folder(folder: Path) -> list[Snapshot]:
    """One snapshot for each launch that the folder holds, the oldest first."""
    paths = journal_paths(folder)
    if not paths:
        inside = sorted({path.parent for path in folder.glob(f"*/*{places.JOURNAL}")})
        hint = f"name one job's folder, such as {inside[-1]}" if inside else "give a bundle or a job's journal folder"
        raise InputError(f"{folder} holds no journals; {hint}")
    identities, processes, gaps = {}, {}, []
    for path in paths:
        try:
            identity, process = _read(path)
        except (InputError, OSError) as error:
            gaps.append(Gap("a journal", str(error)))
        else:
            identities[process.pid], processes[process.pid] = identity, process
    if not processes:
        raise InputError(gaps[0].why)
    ended = {pid: process.ending.at_ns for pid, process in processes.items() if process.ending}
    snapshots = []
    for roles in sort_into_jobs(identities, ended) or [dict.fromkeys(processes, "helper")]:
        members = [cast(processes[pid], role) for pid, role in roles.items()]
        plugins.mark_idle_stacks(members)
        snapshot = Snapshot(members, name=folder.name, post_mortem=True, sources=read_sources(members), gaps=gaps)
        snapshot.patience = _patience(snapshot.ranks)
        chosen = (identities[pid].options.get("stall_after") for pid in roles)
        snapshot.patience.progress_s = next((s for s in chosen if isinstance(s, float)), SHORTEST_DEFAULT_STALL_S)
        snapshots.append(snapshot)
    return snapshots
