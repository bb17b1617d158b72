"""`frozen`: a rank's process is stopped, and the rest of the job is not."""

from collections.abc import Iterator

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.graph import WaitGraph

_ADVICE = {
    "a signal": "Resume it with `kill -CONT {pids}`, then find what stopped it: a profiler, a sampler or job control.",
    "a debugger": "Continue or detach the debugger; /proc/{pid}/status names it as TracerPid.",
    "the cgroup freezer": "Thaw its cgroup (`docker unpause`, `scontrol resume`); /proc/{pid}/cgroup names it.",
}


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    job = graph.job
    if len(graph.stopped) + len(graph.ends) == len(job.ranks):
        return  # a pause of the whole job
    stopped = [job.ranks[number] for number in sorted(graph.stopped)]
    # With no heartbeat, nothing tells how long it has been stopped but the watch and the waits on it.
    overdue = [
        rank
        for rank in stopped
        if (rank.process.heartbeat_ns and job.age_s(rank, rank.process.heartbeat_ns) >= job.patience_s(rank))
        or (not rank.process.heartbeat_ns and job.snapshot.watched_s >= job.patience_s(rank))
        or (not rank.process.heartbeat_ns and any(map(graph.is_overdue, graph.waits_on([rank.number]))))
    ]
    if not overdue:
        return
    culprits, first = [rank.number for rank in overdue], overdue[0].process
    waits = [wait for wait in graph.waits_on(culprits) if not wait.background]
    headline = f"{words.do(culprits, 'is', 'are')} stopped by {first.stopped_by}"
    if waits:
        headline += f" and holding up {words.numbered(waits[0].rank, waits[0].call)}{words.on_group(waits[0].group)}"
    draft = Draft("frozen", "proven", culprits, set(culprits), first.heartbeat_ns, headline)
    draft.group = waits[0].group if waits else None
    draft.evidence = [f"No thread of rank {rank.number} (pid {rank.process.pid}) can run." for rank in overdue]
    pids = " ".join(str(rank.process.pid) for rank in overdue)
    draft.advice = [_ADVICE.get(first.stopped_by or "", "Resume it.").format(pids=pids, pid=first.pid)]
    yield draft
