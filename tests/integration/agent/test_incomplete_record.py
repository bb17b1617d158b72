"""The journal says what the agent may have failed to record, and a healthy job then gets no report."""

import contextlib
import os
import time

import pytest
import torch
import torch.distributed as dist
from support.in_job import fork

import hangdoctor
from hangdoctor.agent import _core, guard
from hangdoctor.agent.torch import groups
from hangdoctor.collectors.journals.journal_folder import read_folder
from hangdoctor.journal import layout
from hangdoctor.plugin import Group, Requests


@pytest.fixture
def planted(tmp_path):
    """The environment of a job in which the agent is meant to fail."""
    return {"HANGDOCTOR_ERROR_LOG": str(tmp_path / "planted")}


def work_on_a_lost_group(rank, steps):
    if rank:
        groups._add = None
    group = dist.new_group([1, 2])
    for _ in range(steps if rank else 0):
        dist.all_reduce(torch.ones(4), group=group)
        time.sleep(0.05)


def test_healthy_job_that_works_on_a_lost_group_is_not_reported(start, planted):
    def job(rank):
        work_on_a_lost_group(rank, 120)
        dist.barrier()

    job = start(job, run=["--stall-after=2", "--on-hang=kill"], env=planted)
    assert job.wait() == 0 and not job.bundles, job.stderr
    assert job.stderr.count("hangdoctor:") == job.stderr.count("internal error") == 2


def test_death_of_a_rank_with_an_incomplete_record_is_reported(start, planted):
    def job(rank):
        work_on_a_lost_group(rank, 1)
        dist.barrier()
        if rank == 2:
            os._exit(9)
        time.sleep(0.5)
        dist.barrier()

    job = start(job, env=planted)
    job.finding("exited", [2])
    assert [bool(process.incomplete) for process in job.snapshot().ranks] == [False, True, True]


def cause(problem):
    class Peer:
        def __index__(self):
            return 0

    def issue_at_the_limit_of_the_stack():
        try:
            issue_at_the_limit_of_the_stack()
        except RecursionError:
            dist.group.WORLD.allreduce([torch.ones(1)])

    if problem == "error":
        with guard.guarded():
            raise KeyError("planted")
    elif problem == "error in a hook":
        _core.hook(int, lambda: 1 / 0, None)()
    elif problem == "harmless error":
        with guard.guarded(loses=guard.NOTHING):
            raise KeyError("planted")
    elif problem == "no stack":
        issue_at_the_limit_of_the_stack()
    elif problem == "too many groups":
        globals()["kept"] = [Group(str(index), [0], 0, "toy") for index in range(layout.GROUPS.slots + 1)]
    elif problem == "no room for text":
        for index in range(layout.TEXT.slots // 1000):
            _core.intern(f"{index:1000}")
    elif problem == "unreadable peer":
        with Group("g", [0], 0, "toy").call("send", peer=Peer()):
            pass
    elif problem == "unreadable pending count":
        hangdoctor.progress(1, pending="some")
    elif problem == "unreadable request":
        Requests().arrived([])
    elif problem == "unreadable timeout":
        hangdoctor.phase("save", timeout="long")
    elif problem == "large note":
        hangdoctor.note(**{f"fact{index}": "x" * 60 for index in range(20)})


def test_each_problem_marks_what_it_may_have_cost(start, planted):
    def job(problems):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        hangdoctor.enable(stall_after=1000)
        for problem in problems:
            reader, writer = os.pipe()
            if not fork():
                with contextlib.suppress(BaseException):
                    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
                    cause(problem)
                    os.write(writer, b"%d" % os.getpid())
                    time.sleep(1000)
                os._exit(1)
            os.close(writer)
            print(int(os.read(reader, 20)), flush=True)
        time.sleep(1000)

    everything = ["operations", "counts", "phases", "notes"]
    expected = {
        "none": [],
        "harmless error": [],
        **dict.fromkeys(["error", "error in a hook"], everything),
        **{
            problem: ["operations"]
            for problem in ("no stack", "too many groups", "no room for text", "unreadable peer")
        },
        **{problem: ["counts"] for problem in ("unreadable pending count", "unreadable request")},
        "unreadable timeout": ["phases"],
        "large note": ["notes"],
    }
    job = start(job, launcher=None, run=None, env=planted, problems=list(expected))
    job.wait_for(lambda: job.stdout.count("\n") == len(expected))
    found = {
        process.pid: process.incomplete for snapshot in read_folder(job.journals) for process in snapshot.processes
    }
    assert {problem: found[int(pid)] for problem, pid in zip(expected, job.stdout.split(), strict=True)} == expected


def test_phase_with_a_timeout_outlasts_many_newer_phases(start):
    def job(rank):
        globals()["kept"] = [hangdoctor.phase("save", timeout=900), *(hangdoctor.phase("part") for _ in range(30))]
        for span in globals()["kept"]:
            span.__enter__()

    (process,) = start(job, 1, park=True).histories()
    assert [(phase.name, phase.timeout_s) for phase in process.phases] == [("save", 900), *[("part", None)] * 10]
