"""`frozen`: a rank's process is stopped, and the rest of the job is not."""

from collections.abc import Iterator

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.model.snapshot import SHORTEST_DEFAULT_STALL_S

_MAX_HOSTS = 3
_ADVICE = {
    "a signal": "Resume it with {commands}, then find what stopped it: a profiler, a sampler or job control.",
    "a debugger": "Continue or detach the debugger; /proc/{pid}/status{on_host} names it as TracerPid.",
    "the cgroup freezer": (
        "Thaw its cgroup (`docker unpause`, `scontrol resume`); /proc/{pid}/cgroup{on_host} names it."
    ),
}


def _patience_s(job: Job, rank: Rank) -> float:
    """Long waits in the job's past excuse a slow rank, not a stopped one."""
    patience_s = job.patience_s(rank)
    is_chosen = job.snapshot.patience.chosen_by_user or job.budget_s(rank)
    return patience_s if is_chosen else min(patience_s, SHORTEST_DEFAULT_STALL_S)


def _holds_up_other_nodes(graph: WaitGraph, rank: Rank) -> bool:
    """A node whose ranks are all stopped takes that for a pause of the whole job, and counts no time."""
    job, process = graph.job, rank.process
    if not job.snapshot.nodes or process.observed_ns - process.heartbeat_ns < _patience_s(job, rank) * 1e9:
        return False
    waits = (wait for wait in graph.waits_on([rank.number]) if wait.rank.number not in graph.stopped)
    return any(wait.rank.process.host != process.host and graph.is_overdue(wait, rank) for wait in waits)


def _with_pid(rank: Rank) -> str:
    return f"{rank.name} (pid {rank.process.pid}{rank.on_host})" if rank.number >= 0 else rank.name


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    job = graph.job
    if all(number in graph.stopped or member.has_ended for number, member in job.members.items()):
        return  # a pause of the whole job
    stopped = [job.members[number] for number in sorted(graph.stopped)]
    # With no heartbeat, nothing tells how long it has been stopped but the watch and the waits on it.
    overdue = [
        rank
        for rank in stopped
        if (rank.process.heartbeat_ns and job.age_s(rank, rank.process.heartbeat_ns) >= _patience_s(job, rank))
        or (not rank.process.heartbeat_ns and job.snapshot.watched_s >= job.patience_s(rank))
        or (not rank.process.heartbeat_ns and any(map(graph.is_overdue, graph.waits_on([rank.number]))))
        or _holds_up_other_nodes(graph, rank)
    ]
    if not overdue:
        return
    culprits, first = [rank.number for rank in overdue], overdue[0].process
    waits = [wait for wait in graph.waits_on(culprits) if not wait.background]
    headline = (
        f"{words.name_members(job, culprits)} {'is' if len(culprits) == 1 else 'are'} stopped by {first.stopped_by}"
    )
    if waits:
        headline += f" and holding up {words.waited_in(waits[0])}"
    draft = Draft("frozen", "proven", culprits, set(culprits), first.heartbeat_ns, headline)
    draft.group = waits[0].group if waits else None
    draft.evidence = [f"No thread of {_with_pid(rank)} can run." for rank in overdue]
    draft.lasted_s = job.age_s(overdue[0], first.heartbeat_ns) if first.heartbeat_ns and not waits else 0.0
    pids: dict[str, list[str]] = {}
    for rank in overdue:
        pids.setdefault(rank.on_host, []).append(str(rank.process.pid))
    commands = [f"`kill -CONT {' '.join(local)}`{on_host}" for on_host, local in pids.items()]
    commands[_MAX_HOSTS:] = ["likewise on the other hosts"] if commands[_MAX_HOSTS:] else []
    places = {"commands": " and ".join(commands), "pid": first.pid, "on_host": overdue[0].on_host}
    draft.advice = [_ADVICE.get(first.stopped_by or "", "Resume it.").format(**places)]
    yield draft
