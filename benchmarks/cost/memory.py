"""The memory that the agent adds to a rank, over ten million operations."""

from benchmarks.cost.figures import Effort, Figure, Row, median
from benchmarks.cost.jobs import SETUPS, running

_READINGS = 10
_MB = 1e6


def measure(effort: Effort) -> list[Row]:
    count = 1000 * effort.times(1000)
    with running("Calls", 1) as jobs:
        # Only the pair that is compared goes the whole way: DETAIL would take hours.
        held = {name: jobs[name].call("operate", 3000) for name in ("bare", "detail")}
        held["recorder"], held["watched"] = [], []
        for _ in range(_READINGS):
            for name in ("recorder", "watched"):
                jobs[name].begin("operate", count)
            for name in ("recorder", "watched"):
                held[name] += jobs[name].finish()
        coordinator = sum(process.memory_full_info().uss for process in jobs["watched"].coordinator)
    added = [(on - off) / _MB for on, off in zip(held["watched"], held["recorder"], strict=True)]
    parts = {
        "Memory: growth from the first tenth to the end": median([added[-1] - added[0]], " MB"),
        "Memory: the coordinator, once for each node": median([coordinator / _MB], " MB"),
    }
    beside = {"Memory of a rank": {name: median((size / _MB for size in held[name]), " MB") for name in SETUPS}}
    most = Figure(max(added), min(added), max(added), " MB")
    title = f"Memory per rank, the most over {_READINGS * count:,} operations"
    return [Row(title, most, limit=16, aim=4, parts=parts, beside=beside)]
