"""The longest that the agent keeps a healthy job's own thread from running."""

from benchmarks.cost.figures import Effort, Row, median
from benchmarks.cost.jobs import running

_THREADS, _FRAMES = 16, 40
_STALL_AFTER_S = 2


def _in_calls_ms() -> tuple[float, float, float]:
    """The longest call of the first step and of the later ones, and what enable() took."""
    with running("Steps", 2, ["watched"], workload="decode", timed=True) as jobs:
        first, later = (max(rank["longest_ns"] for rank in jobs["watched"].call("run", n)) for n in (1, 100))
        return first / 1e6, later / 1e6, max(jobs["watched"].call("time_to_enable_ns")) / 1e6


def _for_stacks_ms() -> float:
    with running("Silence", 1, ["watched"], threads=_THREADS, frames=_FRAMES, stall_after=_STALL_AFTER_S) as jobs:
        (stretches,) = jobs["watched"].call("held_up_ns", 1.5 * _STALL_AFTER_S)
    if not stretches:
        raise SystemExit("the coordinator never asked the silent job for its stacks, so there was no pause to measure")
    return float(max(stretches)) / 1e6


def measure(effort: Effort) -> list[Row]:
    first, later, enable = zip(*(_in_calls_ms() for _ in range(effort.times(3))), strict=True)
    stacks = [_for_stacks_ms() for _ in first]
    parts = {
        "Pause: longest tap or mark of the first step": median(first, " ms"),
        "Pause: longest tap or mark of 100 later steps": median(later, " ms"),
        f"Pause: stacks of {_THREADS} threads of {_FRAMES} frames": median(stacks, " ms"),
        "Once, before the job's work: enable()": median(enable, " ms"),
    }
    longest = median(map(max, first, later, stacks), " ms")
    return [Row("Longest pause in a healthy job", longest, limit=2, aim=0.2, parts=parts)]
