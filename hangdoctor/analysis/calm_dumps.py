"""What can be said of Flight Recorder dumps in which no rule finds a fault."""

from collections.abc import Iterator

from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.model.ranges import name_ranks


def remarks(graph: WaitGraph) -> Iterator[str]:
    job = graph.job
    if all(rank.process.history_unread for rank in job.ranks.values()):
        yield (
            "The dumps are empty, or each of another moment. Before torch 2.11, set "
            "TORCH_NCCL_TRACE_BUFFER_SIZE=2000 to switch the recorder on."
        )
    elif graph.all_waits():
        yield "The dumps were written while the job still moved, or show too little to tell what is unfinished."
    else:
        yield "The dumps show no operation that is unfinished, or that a rank never issued."
    if any(not group.first_view.on_device for group in job.groups):
        yield "gloo marks an operation that timed out as finished, and does not say how many ranks there are."
    if missing := set(range(job.world_size)) - job.ranks.keys():
        yield f"There is no dump of {name_ranks(missing)}. A rank that has died or frozen writes none."
