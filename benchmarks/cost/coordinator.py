"""The coordinator's share of a core while it watches eight healthy ranks."""

from benchmarks.cost.figures import Effort, Row, mean, median
from benchmarks.cost.jobs import running
from benchmarks.cost.steps import WINDOW_S, steps_in, window

_RANKS = 8
_WINDOWS_TO_FILL_HISTORY = 64


def measure(effort: Effort) -> list[Row]:
    with running("Steps", _RANKS, ["watched"], workload="waiting") as jobs:
        job = jobs["watched"]
        steps, starting_ns = steps_in(job, WINDOW_S), job.coordinator_cpu_ns()
        job.call("run", steps * effort.times(_WINDOWS_TO_FILL_HISTORY))  # it has more to read as the job ages
        windows = [window(job, steps) for _ in range(effort.times(12))]
    parts = {
        "Coordinator: collectives a second of each rank": median(
            w.steps * w.collectives / w.wall_ns * 1e9 for w in windows
        ),
        "Coordinator: CPU time of its start, once": median([starting_ns / 1e9], " s"),
    }
    share = mean((100 * w.coordinator_ns / w.wall_ns for w in windows), "%")
    return [Row(f"Coordinator watching {_RANKS} ranks, share of one core", share, limit=1, aim=0.2, parts=parts)]
