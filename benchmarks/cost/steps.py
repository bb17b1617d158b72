"""The CPU time that watching adds to a model's steps on two gloo ranks."""

import time
from collections import defaultdict
from typing import NamedTuple

from benchmarks.cost.figures import Effort, Figure, Row, mean, median, median_with_error
from benchmarks.cost.jobs import SETUPS, Job, in_turns, running

WINDOW_S = 5.0  # six of them hold each of the coordinator's routine looks
_TURN_S = 0.1


class Window(NamedTuple):
    steps: int
    collectives: int
    wall_ns: int
    all_ns: int
    in_marks_ns: int
    threads_ns: int
    coordinator_ns: int
    in_taps_ns: float = 0

    def percent(self, ns: float) -> float:
        """Of what the job would have used unwatched."""
        return 100 * ns / (self.all_ns - self.ours_ns)

    @property
    def ours_ns(self) -> float:
        return self.in_taps_ns + self.in_marks_ns + self.threads_ns + self.coordinator_ns


def steps_in(job: Job, seconds: float) -> int:
    """Also warms the job up."""
    job.call("run", 5)
    began = time.monotonic()
    job.call("run", 20)
    return max(1, round(20 * seconds / (time.monotonic() - began)))


def window(job: Job, steps: int) -> Window:
    def clocks() -> tuple[int, ...]:
        return sum(job.call("agent_threads_ns")), time.monotonic_ns(), job.cpu_ns(), job.coordinator_cpu_ns()

    before, ran = clocks(), job.call("run", steps)
    threads_ns, wall_ns, all_ns, coordinator_ns = (now - then for now, then in zip(clocks(), before, strict=True))
    in_marks_ns = sum(rank["in_marks_ns"] for rank in ran)
    return Window(steps, ran[0]["collectives"], wall_ns, all_ns, in_marks_ns, threads_ns, coordinator_ns)


def _step_by_step(job: Job, pairs: int) -> Figure:
    """Unlike the parts, this includes what the model loses when the taps and marks evict it from the caches."""
    by_pair = zip(*job.call("off_and_on_ns", pairs), strict=True)
    totals = (map(sum, zip(*ranks, strict=True)) for ranks in by_pair)
    return median_with_error((100 * (on / off - 1) for off, on in totals), "%")


def _within_one_job(workload: str, effort: Effort) -> tuple[list[Window], Figure]:
    with running("Steps", 2, ["recorder"], workload=workload) as jobs:
        steps = steps_in(jobs["recorder"], WINDOW_S)
        idle_marks_ns = sum(rank["in_marks_ns"] for rank in jobs["recorder"].call("run", steps))
    with running("Steps", 2, ["watched"], workload=workload, lottery=True) as jobs:
        job = jobs["watched"]
        job.call("run", 2 * steps_in(job, WINDOW_S))  # the coordinator polls faster while a job is starting
        windows = [window(job, steps) for _ in range(effort.times(6))]
        windows = [w._replace(in_marks_ns=w.in_marks_ns - idle_marks_ns) for w in windows]
        # Apart, because the agent's thread has more to copy for a call that passed no tap.
        windows = [w._replace(in_taps_ns=steps * sum(job.call("taps_ns_a_step", steps))) for w in windows]
        return windows, _step_by_step(job, effort.times(4 * steps))


def _directly(workload: str, effort: Effort) -> dict[str, Figure]:
    """All of each job's CPU time over that of the job with no recorder, the jobs taking short turns."""
    # Under DETAIL, torch 2.13's DDP crashes by itself.
    ratios, setups = defaultdict(list), [name for name in SETUPS if (workload, name) != ("ddp", "detail")]
    for _ in range(effort.times(3)):
        with running("Steps", 2, setups, workload=workload) as jobs:
            steps = min(steps_in(job, _TURN_S) for job in jobs.values())
            used_ns = dict.fromkeys(jobs, 0)
            for name in in_turns(list(jobs), 16):
                before_ns = jobs[name].cpu_ns()
                jobs[name].call("run", steps)
                used_ns[name] += jobs[name].cpu_ns() - before_ns
        for name in setups:
            ratios[name].append(used_ns[name] / used_ns["bare"])
    return {name: median(ratios[name]) for name in setups}


def _measure(workload: str, title: str, limit: float, effort: Effort) -> list[Row]:
    windows, on_and_off = _within_one_job(workload, effort)
    parts = {
        f"{title}: time of a step of {windows[0].collectives} collectives": median(
            (w.wall_ns / w.steps / 1e6 for w in windows), " ms"
        ),
        f"{title}: CPU time of a step, both ranks": median((w.all_ns / w.steps / 1e6 for w in windows), " ms"),
        f"{title}: added by the taps": mean((w.percent(w.in_taps_ns) for w in windows), "%"),
        f"{title}: added by the marks": mean((w.percent(w.in_marks_ns) for w in windows), "%"),
        f"{title}: taps and marks, switched on and off (95% interval)": on_and_off,
        f"{title}: added by the agent's threads": mean((w.percent(w.threads_ns) for w in windows), "%"),
        f"{title}: added by the coordinator": mean((w.percent(w.coordinator_ns) for w in windows), "%"),
    }
    added = mean((w.percent(w.ours_ns) for w in windows), "%")
    beside = {f"{title}, CPU time / that with no recorder": _directly(workload, effort)}
    return [Row(f"{title}, CPU time added", added, limit=limit, aim=0.2, parts=parts, beside=beside)]


def measure_decode(effort: Effort) -> list[Row]:
    return _measure("decode", "Decode loop", 0.5, effort)


def measure_ddp(effort: Effort) -> list[Row]:
    return _measure("ddp", "DDP", 1, effort)
