"""Mismatched calls and their usual causes."""

from msgspec import structs

from hangdoctor.analysis.detectors.exited import EndedInMismatch
from hangdoctor.analysis.detectors.mismatch.collectives import (
    CallsDiffer,
    CompletedWrongly,
    RankIssued,
    Side,
    SplitsDiffer,
    TotalSize,
)
from hangdoctor.analysis.detectors.mismatch.extra_call import CalledUnderRankCondition, ExtraCall
from hangdoctor.analysis.detectors.mismatch.first_divergence import (
    DivergedEarlier,
    DivergedInRange,
    NoEarlierDivergence,
)
from hangdoctor.analysis.detectors.mismatch.sends import SendDoesNotFit
from hangdoctor.analysis.wording import phrases as say
from hangdoctor.analysis.wording.lines import Lines, evidence, general_advice, headline, words

_ADVICE = {
    "operation": "Every member of a group must issue the same collectives in the same order",
    "root": "Every rank must name the same root. If it is computed, compute it on one rank and broadcast it",
    "dtype": "Cast the tensor to one dtype on every rank before the call",
    "size": "Pad to a size that all ranks agree on, or exchange the sizes first",
    "output sizes": "Every rank must list the same output sizes. Exchange the sizes first",
    "reduce op": "Pass the same reduce op on every rank",
}
_MIXED_RESULTS = "Results since then mix data from different steps. Do not trust them, or checkpoints saved since then"


def _issued(side: Side, aspect: str) -> str:
    call = structs.replace(side.call, seq=None)
    text = say.numbered(call) if aspect == "operation" else say.with_arguments(call)
    default_op = ", op SUM" if aspect == "reduce op" and call.reduce_op == "SUM" else ""
    return f"{say.name(side.who)} issued {text}{default_op}"


@words.register
def _(fact: CallsDiffer) -> Lines:
    first = fact.sides[0].call
    where = ("" if first.seq is None else f"at #{first.seq}") + say.on_group(first.group, first.group_ranks)
    yield headline(f"{where.lstrip()}, " + " while ".join(_issued(side, fact.aspect) for side in fact.sides[:3]))
    yield general_advice(_ADVICE[fact.aspect if fact.are_counterparts else "operation"])


@words.register
def _(fact: TotalSize) -> Lines:
    yield evidence(f"the tensors in the call of rank {fact.rank} have {fact.total_bytes} bytes in total")


@words.register
def _(fact: EndedInMismatch) -> Lines:
    yield evidence(
        f"rank {fact.rank} ended inside {say.in_group(fact.call)}, and the members differ in that call's "
        f"{fact.aspect}. The backend can abort any of them for that"
    )
    yield general_advice(_ADVICE[fact.aspect])


@words.register
def _(fact: SplitsDiffer) -> Lines:
    first, *rest = (
        f"rank {split.sender} sends {split.sent_bytes} bytes to rank {split.receiver}, which expects "
        f"{split.expected_bytes}"
        for split in fact.splits[:8]
    )
    yield headline(f"the splits of {say.in_group(fact.call)} disagree: {first}")
    yield from map(evidence, rest)
    yield general_advice(
        "exchange the input splits with an all_to_all first, and use what arrives as the output splits"
    )


@words.register
def _(fact: SendDoesNotFit) -> Lines:
    sent, group = say.tensors(fact.send.tensors), say.on_group(fact.send.group, fact.send.group_ranks)
    yield headline(
        f"rank {fact.sender} sends {sent} to rank {fact.receiver}{group}, which expects "
        f"{say.tensors(fact.receive.tensors)}"
    )
    yield general_advice("send the shape first, and allocate the receive buffer from it")


@words.register
def _(fact: ExtraCall) -> Lines:
    others = f"{say.name(fact.others)} {'had finished' if fact.others_finished else 'never did'}"
    yield headline(f"{say.name(fact.callers)} issued {say.in_group(fact.call)}, but {others}")
    yield general_advice("every member of a group must issue the same number of collectives")


@words.register
def _(fact: CalledUnderRankCondition) -> Lines:
    issued = f"{say.name(fact.callers)} issued {say.in_group(fact.call)}"
    yield headline(f"{issued} under a rank condition, and {say.name(fact.others)} never did")


@words.register
def _(fact: RankIssued) -> Lines:
    yield evidence(f"rank {fact.rank}: {say.with_arguments(fact.call)}{say.called_from(fact.call)}")


@words.register
def _(fact: CompletedWrongly) -> Lines:
    yield evidence("the operation completed without an error, so its result is wrong")


@words.register
def _(fact: DivergedEarlier) -> Lines:
    mine = f"rank {fact.rank} issued {say.operation(fact.call)} from {say.place(fact.place)}"
    theirs = f"rank {fact.other_rank} issued {say.operation(fact.other_call)} from {say.place(fact.other_place)}"
    yield evidence(
        f"the ranks first diverged at #{fact.seq}: {mine}, and {theirs} (recorded call {fact.occurrence} from that "
        "line). The shapes were equal, so the job went on"
    )
    yield evidence(_MIXED_RESULTS)


@words.register
def _(fact: DivergedInRange) -> Lines:
    yield evidence(
        f"ranks {fact.rank} and {fact.other_rank} first called from different lines between #{fact.first_seq} and "
        f"#{fact.last_seq}. Those operations have been overwritten, so the line is unknown"
    )
    yield evidence(_MIXED_RESULTS)


@words.register
def _(fact: NoEarlierDivergence) -> Lines:
    yield evidence("no earlier divergence was found")
