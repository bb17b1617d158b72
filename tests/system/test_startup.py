"""However a job is started, the agent gets into its ranks, and only they are taken for ranks."""

import ctypes
import multiprocessing
import os
import re
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from support.jobs import cli, coordinators, lines, wait_for, without_ptrace

import hangdoctor


def worker(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for step in range(9):
        if (rank, step) == (1, 4):
            time.sleep(100)  # culprit
        dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
@pytest.mark.parametrize("way", ["run", "variable", "enable"])
def test_ranks_of_multiprocessing(start, method, way):
    def job(method, way):
        if way == "enable":
            hangdoctor.enable(stall_after=2)
        for rank in range(2):
            multiprocessing.get_context(method).Process(target=worker, args=(rank, os.path.abspath("store"))).start()

    options = {"run": None, "env": {"HANGDOCTOR": "1", "HANGDOCTOR_STALL_AFTER": "2"} if way == "variable" else {}}
    job = start(job, launcher=None, method=method, way=way, **({} if way == "run" else options))
    assert lines(job.finding("absent", [1])) == {job.line()}
    assert [process.rank for process in job.snapshot().ranks] == [0, 1]


@pytest.mark.parametrize("when", ["before", "after"])
def test_enable_alone_starts_one_coordinator_that_goes_with_the_job(start, when):
    def job(rank, when):
        from torch.distributed import all_reduce, init_process_group

        if when == "before":
            hangdoctor.enable(stall_after=2)
        init_process_group("gloo")
        all_reduce(torch.ones(1))
        hangdoctor.enable(stall_after=2)
        for step in range(9):
            while (rank, step) == (2, 4) and not os.path.exists("go"):
                time.sleep(0.1)
            all_reduce(torch.ones(1))
        dist.destroy_process_group()

    job = start(job, launcher="torchrun", run=None, init=False, when=when)
    assert job.finding("absent", [2]).operations[0].seq == 6
    assert len(coordinators()) == 1
    (job.folder / "go").touch()
    assert job.wait() == 0
    wait_for(lambda: not coordinators())
    assert len(job.bundles) == 1
    assert not list(Path(os.environ["HANGDOCTOR_TMPDIR"]).glob("*/*"))


def test_ranks_started_by_hand_find_each_other(start):
    def job():
        if len(sys.argv) == 1:
            for rank in "01":
                subprocess.Popen([sys.executable, sys.argv[0], rank])
            time.sleep(100)
        hangdoctor.enable(stall_after=2)
        worker(int(sys.argv[1]), os.path.abspath("store"))

    start(job, launcher=None, run=None).finding("absent", [1])


def test_children_of_a_rank_are_labelled(start):
    def job(rank):
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        for step in range(9):
            if (rank, step) == (1, 4):
                helper.wait()
            dist.all_reduce(next(batches))

    job = start(job, 2, launcher="torchrun")
    job.finding("absent", [1])
    roles = sorted(process.role for process in job.snapshot().processes)
    assert roles == ["helper", "helper", "launcher", "loader worker", "loader worker", "rank", "rank"]


@pytest.mark.parametrize("holds_gil", [False, True])
def test_stacks_where_ptrace_is_forbidden(start, holds_gil):
    def job(rank, holds_gil):
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
        for step in range(9):
            if (rank, step) == (1, 4):
                re.match(r"(a+)+$", "a" * 60 + "b") if holds_gil else time.sleep(100)  # culprit
            dist.all_reduce(torch.ones(1))

    job = start(job, 2, prefix=without_ptrace(), holds_gil=holds_gil)
    assert lines(job.finding("absent", [1])) == {job.line()}
    snapshot = job.snapshot()
    assert {stack.source for process in snapshot.ranks for stack in process.stacks} == {"faulthandler"}
    assert any("SYS_PTRACE" in gap.why for gap in snapshot.gaps)
    assert all(psutil.Process(process.pid).status() != "zombie" for process in snapshot.ranks)


def test_run_says_so_when_the_python_of_the_job_lacks_hangdoctor(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    done = cli("run", "--", tmp_path / "bare/bin/python", "-c", "print('done')")
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert "no Python process of this job ran the agent" in done.stderr and "pip install" in done.stderr


def test_run_says_so_while_a_job_without_the_agent_is_still_running(start):
    def job():
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HANGDOCTOR")}
        subprocess.run([sys.executable, "-c", "import time, torch; time.sleep(100)"], env=environment)

    job = start(job, launcher=None)
    assert job.wait_for(lambda: "has no agent, so it is not watched" in job.stderr)
