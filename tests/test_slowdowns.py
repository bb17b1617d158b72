"""Jobs that move, but ever more slowly or behind one rank."""

import time

import pytest
import torch
import torch.distributed as dist
from support.in_job import ready, steps
from support.jobs import lines, sole_finding, without_ptrace, words
from support.queueing import serve

import hangdoctor
from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.plugin import Requests


def usual(chance):
    return chance.randint(20, 60)  # two seconds on average


def heavy_tailed(chance):
    return min(20 * chance.paretovariate(1.2), 6000)


def first_fault(snapshots):
    return next((diagnosis for diagnosis in map(diagnose, snapshots) if diagnosis.is_fault), None)


HEALTHY = {
    "light load": {"arrivals_per_s": 1, "tokens": usual, "slots": 8},
    "85% load": {"arrivals_per_s": 3.4, "tokens": usual, "slots": 8},
    "a few very long answers": {"arrivals_per_s": 3, "tokens": heavy_tailed, "slots": 256},
    "filling up with long answers": {"arrivals_per_s": 2, "tokens": lambda chance: 2400, "slots": 512},
    "an offline batch": {"arrivals_per_s": 0, "at_once": 1000, "tokens": usual, "slots": 8},
    "clients that queue": {"arrivals_per_s": 0, "clients": 200, "tokens": usual, "slots": 8},
    "clients that begin together": {"arrivals_per_s": 0, "clients": 64, "tokens": heavy_tailed, "slots": 64},
    "load that ends": {"arrivals_per_s": 3, "tokens": usual, "slots": 8, "load_ends_s": 60},
    "one jump in step time": {
        "arrivals_per_s": 0,
        "clients": 8,
        "tokens": usual,
        "slots": 8,
        "step_s": lambda at_s: 0.05 if at_s < 100 else 2,
    },
}


@pytest.mark.parametrize("load", HEALTHY)
def test_simulated_healthy_load(load):
    for seed in range(4):
        assert first_fault(serve(300, seed=seed, **HEALTHY[load])) is None


@pytest.mark.parametrize("seed", range(4))
def test_simulated_overload_has_its_rates(seed):
    finding = sole_finding(first_fault(serve(300, 8, usual, 8, seed)), "slowdown", [])
    assert finding.cause == "overload"
    assert finding.figures["arrivals_per_s"] == pytest.approx(8, rel=0.2)
    assert finding.figures["finished_per_s"] == pytest.approx(4, rel=0.2)


@pytest.mark.parametrize("load_ends_s", [20, 1e9])
@pytest.mark.parametrize("seed", range(3))
def test_simulated_leak(seed, load_ends_s):
    diagnosis = first_fault(serve(300, 4, usual, 10**6, seed, leaks=0.4, load_ends_s=load_ends_s))
    assert diagnosis.state == "slow" and sole_finding(diagnosis, "slowdown", []).cause == "leak"


def test_simulated_latency_that_grows_under_steady_load():
    diagnosis = first_fault(serve(300, 0, lambda chance: 5, 32, 0, clients=32, step_s=lambda at_s: at_s / 200))
    assert sole_finding(diagnosis, "slowdown", []).cause == "latency"


@pytest.mark.parametrize("prefix", [(), without_ptrace()], ids=["py-spy", "no ptrace"])
def test_step_time_grows_and_the_job_is_not_killed(start, prefix):
    def job():
        for step in range(10**6):
            time.sleep(0.02 + 0.015 * step)  # culprit
            dist.all_reduce(torch.ones(step + 1))

    job = start(job, 2, run=["--stall-after=3", "--on-hang=kill"], prefix=prefix)
    finding = job.finding("slowdown", [])
    assert finding.cause == "step time" and lines(finding) == {job.line()} and "grew from float32[" in words(finding)
    time.sleep(2)
    assert job.process.poll() is None and len(job.bundles) == 1


def test_requests_that_leak(start):
    def job():
        requests = Requests()
        for number in range(10**6):
            requests.arrived(number)
            time.sleep(0.02)
            requests.produced(number, 4)
            if number % 2:
                requests.finished(number)

    finding = start(job, 1, launcher=None).finding("slowdown", [])
    assert finding.cause == "leak"
    assert finding.figures["arrivals_per_s"] == pytest.approx(2 * finding.figures["finished_per_s"], rel=0.05)


def test_backlog_with_only_a_count_is_left_open(start):
    def job():
        for number in range(10**6):
            time.sleep(0.05)
            hangdoctor.progress(1, pending=number)

    assert start(job, 1, launcher=None).finding("slowdown", []).cause == "backlog"


def test_load_that_ebbs_is_no_slowdown(start):
    def job():
        import select

        for step in range(44):
            select.select([], [], [], 0.02 + 0.015 * step)
            steps(1)

    start(job, 2, run=["--stall-after=3"]).assert_healthy()


def test_straggler_is_named_past_the_rank_that_it_delays(start):
    def job(rank):
        pairs = [dist.new_group([0, 1]), dist.new_group([0, 2])]
        for step in range(10**6):
            time.sleep(0.2 if rank == 1 else 0)
            for pair in pairs:
                dist.all_reduce(torch.ones(1), group=pair)
            if step == 30:
                ready(rank)

    job = start(job, run=["--stall-after=3"])
    job.wait_for(lambda: "straggler: rank 1 arrived last" in job.stderr)
    diagnosis, _ = job.attach()
    assert diagnosis.state == "healthy" and not job.bundles
    assert sole_finding(diagnosis, "straggler", [1]).figures["cost_share"] > 0.5
