"""What one all_reduce costs more, on a backend that does nothing and on gloo."""

import statistics
from collections import defaultdict

from benchmarks.cost.figures import Effort, Figure, Row, median
from benchmarks.cost.jobs import SETUPS, Job, in_turns, running

_CALLS = {"fake": 250, "gloo": 100}
_BATCHES_A_TURN = 12
_SETUPS = {"fake": ["bare", "recorder", "watched"], "gloo": ["detail", "bare", "recorder", "watched"]}


def _batches(jobs: dict[str, Job], backend: str, rounds: int) -> dict[str, list[float]]:
    """Untapped is the watched process, with torch's own methods put back."""
    batches = defaultdict(list)
    for name in in_turns(_SETUPS[backend], rounds):
        (turn,) = jobs[name].call("turn", backend, _CALLS[backend], _BATCHES_A_TURN)
        batches[name].append(turn["tapped"])
        if name == "watched":
            batches["untapped"].append(turn["untapped"])
    return batches


def _background_ns(job: Job, backend: str) -> float:
    """The agent's threads and the coordinator, for each call of an unbroken run."""
    count = 400 * _CALLS[backend]
    job.call("cpu_ns_a_call", backend, count // 5)
    before_ns = job.call("agent_threads_ns")[0] + job.coordinator_cpu_ns()
    job.call("cpu_ns_a_call", backend, count)
    return float(job.call("agent_threads_ns")[0] + job.coordinator_cpu_ns() - before_ns) / count


def _launch(rounds: int) -> dict[str, float]:
    found = {}
    with running("Calls", 1) as jobs:
        for job in jobs.values():
            job.call("pin")
        for backend in _CALLS:
            batches = _batches(jobs, backend, rounds)
            found |= {f"{backend} {name}": statistics.median(times) for name, times in batches.items()}
            for name, on, off in (("taps", "watched", "untapped"), ("recording", "recorder", "bare")):
                pairs = zip(batches[on], batches[off], strict=True)
                found[f"{backend} {name}"] = statistics.median(with_ - without for with_, without in pairs)
            found[f"{backend} background"] = _background_ns(jobs["watched"], backend)
            found[f"{backend} ours"] = found[f"{backend} taps"] + found[f"{backend} background"]
            found[f"{backend} watched"] += found[f"{backend} background"]
    return found


def measure(effort: Effort) -> list[Row]:
    launches = [_launch(rounds=40) for _ in range(effort.times(5))]

    def microseconds(name: str) -> Figure:
        return median((launch[name] / 1e3 for launch in launches), " µs")

    return [
        Row(
            "No-op all_reduce, agent on / off",
            median(1 + launch["fake ours"] / launch["fake untapped"] for launch in launches),
            limit=1.2,
            aim=1.1,
            parts={
                "No-op all_reduce: added by the taps": microseconds("fake taps"),
                "No-op all_reduce: added in the background": microseconds("fake background"),
            },
            beside={"No-op all_reduce, CPU time": {name: microseconds(f"fake {name}") for name in _SETUPS["fake"]}},
        ),
        Row(
            "Time added per collective, ours / the Flight Recorder's",
            median(launch["gloo ours"] / launch["gloo recording"] for launch in launches),
            limit=0.3,
            aim=0.1,
            parts={
                "gloo all_reduce: added by the taps": microseconds("gloo taps"),
                "gloo all_reduce: added in the background": microseconds("gloo background"),
                "gloo all_reduce: added by the Flight Recorder": microseconds("gloo recording"),
            },
            beside={"gloo all_reduce on one rank, CPU time": {name: microseconds(f"gloo {name}") for name in SETUPS}},
        ),
    ]
