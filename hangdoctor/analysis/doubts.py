"""What one node's evidence cannot settle, and the whole job's might."""

from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job
from hangdoctor.model.snapshot import Snapshot


def needs_other_nodes(snapshot: Snapshot) -> bool:
    """A rank has failed, has overrun a phase's budget, or has waited too long for ranks that are out of sight."""
    graph = WaitGraph(job := Job(snapshot))
    if any(end.standing in ("cause", "consequence") for end in graph.ends.values()):
        return True
    for rank in (rank for rank in job.ranks.values() if not rank.has_ended):
        budgets = ((phase, snapshot.patience.budget([phase])) for phase in rank.process.phases)
        if rank.uncaught or any(budget and job.age_s(rank, phase.since_ns) >= budget for phase, budget in budgets):
            return True
    waits = (wait for wait in graph.all_waits() if wait.needs.unknown and not wait.background)
    return any(graph.is_overdue(wait) for wait in waits if not wait.rank.has_ended)
