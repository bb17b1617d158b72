"""`mismatch` between a send and the receive that it meets."""

from collections.abc import Iterator

from hangdoctor.analysis import habits, signatures
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job, SharedGroup
from hangdoctor.analysis.rules.mismatch import TIE
from hangdoctor.model.operations import POINT_TO_POINT, Operation


def _pairs(job: Job) -> Iterator[tuple[SharedGroup, dict[int, Operation]]]:
    halves: dict[tuple[SharedGroup, int | None, int | None, int, int], dict[int, Operation]] = {}
    any_source = {
        (rank.groups.get(link.group), number)
        for number, rank in job.ranks.items()
        for link in rank.process.links
        if link.name == "recv" and link.peer is None
    }
    for number, rank in job.ranks.items():
        for op in rank.process.operations:
            if op.name in POINT_TO_POINT and op.seq and op.inputs and op.group in rank.groups:
                sender, receiver = (number, op.peer) if op.name == "send" else (op.peer, number)
                if (rank.groups[op.group], receiver) not in any_source:
                    halves.setdefault((rank.groups[op.group], sender, receiver, op.tag, op.seq), {})[number] = op
    return ((key[0], calls) for key, calls in halves.items() if len(calls) == 2)


def find(graph: WaitGraph, explained: set[int]) -> Iterator[Draft]:
    job, claimed = graph.job, set(explained)
    for group, calls in _pairs(job):
        (receiver, recv), (sender, send) = sorted(calls.items(), key=lambda item: item[1].name)
        sent, expected = (signatures.total_bytes(op.inputs or ()) for op in (send, recv))
        # gloo lets a receive be larger than what arrives; NCCL does not.
        fits = sent == expected or (sent < expected and not group.first_view.on_device)
        if fits or recv.state == "finished" or not claimed.isdisjoint(calls):
            continue
        claimed |= calls.keys()
        culprits = habits.departing(
            {n: habits.keeps_own_arguments(job.ranks[n], op, "size") for n, op in calls.items()}
        )
        headline = (
            f"rank {sender} sends {words.tensors(send.inputs or ())} to rank {receiver}{words.on_group(group)}, "
            f"which expects {words.tensors(recv.inputs or ())}"
        )
        draft = Draft(
            "mismatch",
            "likely" if culprits else "proven",
            culprits,
            set(calls),
            send.entered_ns,
            headline,
            [calls],
            group,
        )
        draft.evidence = [
            f"Rank {culprits[0]} departs from the size that it used in earlier steps." if culprits else TIE
        ]
        draft.advice = ["Send the shape first, and allocate the receive buffer from it."]
        yield draft
