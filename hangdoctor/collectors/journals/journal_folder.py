"""Snapshots from the journal folder that a killed job left behind."""

import contextlib
import platform
import time
from pathlib import Path

from hangdoctor.collectors.discovery.journal_roles import sort_into_jobs, with_role
from hangdoctor.collectors.discovery.launches import number_launches
from hangdoctor.collectors.engines import plugins
from hangdoctor.collectors.journals.process_journal import add_last_stacks, load_observed, read_journal
from hangdoctor.collectors.proc import procfs
from hangdoctor.collectors.stacks.app_frames import app_frame_updates
from hangdoctor.collectors.stacks.source_lines import read_sources
from hangdoctor.journal import storage
from hangdoctor.journal.file import JournalFile
from hangdoctor.journal.reader import Identity, read_identity
from hangdoctor.model.errors import InputError, NoEvidence, UnreadableFile
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S, Ending, Gap, Process, Snapshot, Thresholds

_SHORTEST_STALL_S = 2.0
_MARGIN = 3


def _read(path: Path) -> tuple[Identity, Process]:
    with contextlib.closing(JournalFile(path)) as file:
        identity = read_identity(file)
        observed = load_observed(file)
        process = read_journal(file, identity, observed, time.time_ns())
        stat = procfs.read_stat(process.pid) if identity.host == platform.node() else None
        if stat and stat.start_ticks == identity.start_ticks and not stat.has_ended:
            process.stopped_by = procfs.stopped_by(process.pid, stat)
        elif process.ending is None:
            times = [
                process.started_ns,
                process.heartbeat_ns,
                observed.alive_ns,
                *(op.last_event_ns for op in process.operations),
            ]
            process.ending = Ending(max(times))
            add_last_stacks(file, identity, process)
        return identity, process


def _thresholds(ranks: list[Process]) -> Thresholds:
    """No more evidence will come, so a wait counts as a stall once it is much longer than any that finished."""
    if not all(rank.ending for rank in ranks):
        return Thresholds()
    finished = (op for rank in ranks for op in rank.operations if op.state == "finished")
    # Time inside any other call is not a wait for peers: it may be the creation of a communicator.
    waits = (op.blocked_during_ns for op in finished if op.waited_ns or op.returned_ns == op.finished_ns)
    usual_s = _MARGIN * max((ended_ns - began_ns for began_ns, ended_ns in waits), default=0) / 1e9
    return Thresholds(min(max(_SHORTEST_STALL_S, usual_s), SHORTEST_DEFAULT_STALL_S), chosen_by_user=True)


def journal_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{storage.JOURNAL}"), key=lambda path: path.stem.partition("-")[2])


def read_folder(folder: Path) -> list[Snapshot]:
    """One snapshot for each launch that the folder holds, the oldest first."""
    paths = journal_paths(folder)
    if not paths:
        inside = sorted({path.parent for path in folder.glob(f"*/*{storage.JOURNAL}")})
        hint = f"name one job's folder, such as {inside[-1]}" if inside else "give a bundle or a job's journal folder"
        raise NoEvidence("it contains no journals", hint, folder)
    identities, processes, errors = {}, {}, list[InputError]()
    for path in paths:
        try:
            identity, process = _read(path)
        except InputError as error:
            errors.append(error)
        except OSError as error:
            errors.append(UnreadableFile.because_of(error, path))
        else:
            identities[process.pid], processes[process.pid] = identity, process
    if not processes:
        raise errors[0]
    gaps = [Gap("a journal", str(error)) for error in errors]
    ended = {pid: process.ending.at_ns for pid, process in processes.items() if process.ending}
    snapshots = []
    for roles in sort_into_jobs(identities, ended) or [dict.fromkeys(processes, "helper")]:
        members = [with_role(processes[pid], role) for pid, role in roles.items()]
        number_launches(members, identities)
        plugins.mark_idle_stacks(members)
        for update in app_frame_updates(members):
            update.apply()
        snapshot = Snapshot(members, name=folder.name, post_mortem=True, sources=read_sources(members), gaps=gaps)
        snapshot.thresholds = _thresholds(snapshot.ranks)
        chosen = (identities[pid].options.get("stall_after") for pid in roles)
        snapshot.thresholds.progress_s = next((s for s in chosen if isinstance(s, float)), SHORTEST_DEFAULT_STALL_S)
        snapshots.append(snapshot)
    return snapshots
