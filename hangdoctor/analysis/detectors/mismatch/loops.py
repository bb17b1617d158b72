"""Ranks went round a loop a different number of times."""

from typing import Literal

from hangdoctor.analysis import describe
from hangdoctor.analysis.align import rank_tests
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.periods import short_period
from hangdoctor.analysis.detectors.mismatch.rank_call import RankCall
from hangdoctor.analysis.facts import Call, Fact
from hangdoctor.model.layers import is_app_code

LoopEnd = Literal["count", "early_exit", "unknown"]


class UnevenLoops(Fact, frozen=True):
    """One rank has left the loop around a call, and another is still in it."""

    left: int
    looping: int
    call: Call
    ends_by: LoopEnd = "count"
    """`count` if it can only run out of items. `unknown` for a library's loop."""
    condition: str = ""
    """Of the `break`, `return` or `while` by which it can end early."""


class SkippedStep(Fact, frozen=True):
    """The rank reached a periodic call after fewer of the step's calls than in its earlier periods."""

    rank: int
    call: Call
    step_call: Call
    calls: int
    usual_calls: int


def _how_loop_ends(job: Job, looping: RankCall, loops: set[tuple[str, int]]) -> tuple[LoopEnd, str]:
    lines = [(frame.file, line) for frame in looping.frames if is_app_code(frame) and (line := job.source(frame))]
    heads = [test for file, line in lines for start, test in line.loops if (file, start) in loops]
    exits = [test for file, line in lines for start, test in line.loop_exits if (file, start) in loops]
    if early := [test for test in (*exits, *heads) if test and not rank_tests.is_alike_on_all_ranks(test)]:
        return "early_exit", early[0]
    return "count" if "" in heads and "" not in exits else "unknown", ""


def uneven_loops(job: Job, odd: RankCall, usual: RankCall) -> Fact | None:
    looping, left = sorted((odd, usual), key=lambda one: one.times_called(one), reverse=True)
    rounds = looping.times_called(looping)
    if looping.operation is None or rounds < 2 or rounds < 2 * left.times_called(left):
        return None
    if looping.frames == left.frames:  # both are at one place, or no place is known
        return None
    loops = looping.loops(job)
    if not left.times_called(looping) or (loops and loops <= left.loops(job)):
        return None
    call = describe.call(looping.rank, looping.operation)
    return UnevenLoops(
        left.rank.number, looping.rank.number, call, *_how_loop_ends(job, looping, loops - left.loops(job))
    )


def skipped_step(job: Job, odd: RankCall, usual: RankCall) -> Fact | None:
    if not (odd.operation and usual.operation):
        return None
    if (short := short_period(odd.rank, odd.operation, usual.rank, usual.operation)) is None:
        return None
    calls = describe.call(odd.rank, odd.operation), describe.call(usual.rank, usual.operation)
    return SkippedStep(odd.rank.number, *calls, short.calls, short.usual_calls)
