"""Recognises the classic causes of a mismatch, from one call on each side of it."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hangdoctor.analysis import habits
from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.explanations import Explanation
from hangdoctor.analysis.job import Job, Rank
from hangdoctor.analysis.signatures import family
from hangdoctor.model.code import Frame, SourceLine
from hangdoctor.model.layers import is_own_code
from hangdoctor.model.operations import Operation

_EXPERTS = re.compile(r"(?i)expert|(?<![a-z])moe")
_RECENT = 4


class Side(NamedTuple):
    rank: Rank
    operation: Operation | None
    """None for a rank that finished its program instead."""

    @property
    def name(self) -> str:
        return f"rank {self.rank.number}"

    @property
    def history(self) -> list[Operation]:
        return habits.before(self.rank, self.operation) if self.operation else self.rank.process.operations

    def lines(self, job: Job) -> list[tuple[Frame, SourceLine]]:
        frames = filter(is_own_code, self.rank.frames(self.operation) if self.operation else ())
        return [(frame, line) for frame in frames if (line := job.source(frame))]

    def loops(self, job: Job) -> set[tuple[str, int]]:
        return {(frame.file, start) for frame, line in self.lines(job) for start, _ in line.loops}

    def times_called(self, side: "Side") -> int:
        """How often this rank has been at the other side's call site."""
        if side.operation is None:
            return 0
        token = habits.site_token(side.rank, side.operation)
        return sum(habits.site_token(self.rank, op) == token for op in self.history)


def _hidden_exception(job: Job, odd: Side, usual: Side) -> Explanation | None:
    error = habits.new_exception(odd.rank, odd.operation) if odd.operation else None
    if error is None or odd.operation is None:
        return None
    return Explanation(
        f"Rank {odd.rank.number} raised {words.error_words(error)}, then entered {odd.operation.name} in an "
        "`except` or `finally` block, so its traceback was never printed.",
        f"Fix the {error.type}. Keep collectives out of clean-up code, or log the exception before them.",
    )


def _rank_condition(job: Job, odd: Side, usual: Side) -> Explanation | None:
    guard = habits.rank_condition(job, odd.rank, odd.operation) if odd.operation else None
    if guard is None or odd.operation is None:
        return None
    purpose = words.purpose(odd.rank, odd.operation)
    fix = "Call it on every rank, and keep only the logging or saving under the condition."
    if purpose.startswith("DDP"):
        fix = "To evaluate on one rank, call `model.module`, not the DDP wrapper; or evaluate on every rank."
    return Explanation(
        f"Rank {odd.rank.number} reached its {purpose} under a rank condition, `if {guard[1]}`, "
        f"at {words.place(guard[0])}.",
        fix,
    )


def _starved_expert(job: Job, odd: Side, usual: Side) -> Explanation | None:
    if usual.operation is None or usual.times_called(usual) == 0:
        return None
    exchanges = [op for op in odd.history[-_RECENT:] if family(op.name) == "all_to_all"]
    got_nothing = any(op.outputs and not any(tensor.elements for tensor in op.outputs) for op in exchanges)
    frames = [frame for frame in usual.rank.frames(usual.operation) if is_own_code(frame)]
    in_experts = any(_EXPERTS.search(f"{f.file.rpartition('/')[2]} {f.function}") for f in frames)
    if not got_nothing and not in_experts:
        return None
    seen = "received no tokens in its last all_to_all, and " if got_nothing else ""
    return Explanation(
        f"Rank {odd.rank.number} {seen}left out the {usual.operation.name}"
        f"{words.called_from(usual.rank, usual.operation)}, as happens when an expert with no tokens is skipped.",
        "Run every expert and its collectives even with no tokens: pass an empty tensor, or a dummy token.",
    )


def _unused_parameter(job: Job, odd: Side, usual: Side) -> Explanation | None:
    if usual.operation is None or words.purpose(usual.rank, usual.operation) != words.DDP_GRADIENTS:
        return None
    tokens = [habits.site_token(odd.rank, op) for op in odd.history]
    loop = habits.loop_of(tokens) or (tokens if odd.times_called(odd) > 1 else [])
    if odd.operation is None or habits.site_token(odd.rank, odd.operation) not in loop:
        return None
    if words.purpose(odd.rank, odd.operation) == words.DDP_GRADIENTS:
        return None
    return Explanation(
        f"Rank {odd.rank.number} went on with its step without reducing all of its gradients: "
        "it has an unused parameter, or it skipped backward.",
        "Pass find_unused_parameters=True to DistributedDataParallel, or use every parameter in every step. "
        "Never skip backward on some ranks only.",
    )


def _uneven_batches(job: Job, odd: Side, usual: Side) -> Explanation | None:
    looping, left = sorted((odd, usual), key=lambda side: side.times_called(side), reverse=True)
    rounds = looping.times_called(looping)
    if looping.operation is None or rounds < 2 or rounds < 2 * left.times_called(left):
        return None
    loops = looping.loops(job)
    if not left.times_called(looping) or (loops and loops <= left.loops(job)):
        return None
    where = words.call_place(looping.rank, looping.operation) or "this call"
    return Explanation(
        f"{words.capital(left.name)} has left the loop around {where}, and {looping.name} is still in it: "
        "they made different numbers of calls, as with uneven batch counts.",
        "Give every rank the same number of batches and of calls per batch: pad or drop_last, agree on the "
        "count with an all_reduce first, or wrap a DDP loop in `model.join()`.",
    )


def _branch(job: Job, odd: Side, usual: Side) -> Explanation | None:
    for side, other in ((odd, usual), (usual, odd)):
        shared = {test for _, line in other.lines(job) for test in line.conditions}
        own = ((frame, test) for frame, line in side.lines(job) for test in line.conditions[::-1] if test not in shared)
        if side.operation and (found := next(own, None)):
            return Explanation(
                f"Rank {side.rank.number} reached its {side.operation.name} under `if {found[1]}`, at "
                f"{words.place(found[0])}; {other.name} did not call it there.",
                "A condition around a collective must come out the same on every rank, and nothing inside it may "
                "leave early on some of them.",
            )
    return None


def _skipped_call(job: Job, odd: Side, usual: Side) -> Explanation | None:
    if usual.operation is None or odd.operation is None or odd.times_called(odd) < 2 or usual.times_called(usual) < 2:
        return None
    if habits.site_token(odd.rank, odd.operation) == habits.site_token(usual.rank, usual.operation):
        return None
    return Explanation(
        f"Both calls are part of the usual step, so {odd.name} skipped a call or changed their order.",
        f"Look for a branch or an early return before {words.call_place(usual.rank, usual.operation) or 'it'} "
        "that depends on data or state that differs between ranks.",
    )


_CAUSES: tuple[Callable[[Job, Side, Side], Explanation | None], ...] = (
    _hidden_exception,
    _rank_condition,
    _starved_expert,
    _unused_parameter,
    _uneven_batches,
    _branch,
    _skipped_call,
)


def classic_cause(job: Job, odd: Side, usual: Side) -> Iterator[Explanation]:
    """The first that fits, since the more specific ones come first."""
    for cause in _CAUSES:
        if explanation := cause(job, odd, usual):
            yield explanation
            return
