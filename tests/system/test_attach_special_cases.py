"""`hangdoctor attach` on less common faults, and on healthy jobs that look like them."""

import contextlib
import os
import threading
import time
from queue import Queue

import psutil
import pytest
import torch
import torch.distributed as dist
from support.attach import NO_RECORDER, either_way, needs_recorder
from support.facts import assert_fact, codes
from support.in_job import ready, steps
from support.jobs import lines, sole_finding
from torch.nn.parallel import DistributedDataParallel

import hangdoctor
from hangdoctor.collectors.attach.attached_process import AttachedProcess
from hangdoctor.collectors.discovery.host_jobs import HostProcesses
from hangdoctor.collectors.discovery.job_lookup import find_job
from hangdoctor.monitor.targets.attached import Attachment


@either_way
def test_ddp_gradients_against_a_barrier(start, env):
    def job(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        for step in range(5 if rank == 1 else 6):
            model(torch.ones(2, 4)).sum().backward()
            if step == 4:
                ready(rank)
        dist.barrier()  # culprit

    job = start(job, run=None, env=env)
    finding = sole_finding(job.attach("--no-pause")[0], "mismatch", [1])
    sides = [{"who": {"ranks": [1]}}, {"call": {"name": "all_reduce", "origin": "ddp_gradients"}}]
    assert_fact(finding, "calls_differ", sides=sides)
    assert lines(finding) == {job.line()}


@either_way
def test_collective_that_blocks_on_another_thread(start, env):
    def job(rank):
        def serve():
            steps(4)
            ready(rank)
            time.sleep(100 * rank)  # culprit
            steps(1)

        (thread := threading.Thread(target=serve)).start()
        thread.join()

    job = start(job, 2, run=None, env=env)
    assert job.line() in lines(sole_finding(job.attach("--no-pause")[0], "absent", [1]))


def test_rank_that_waits_for_a_receive_it_posted_is_not_blamed(start):
    def job(rank):
        steps(4)
        ready(rank)
        if rank == 1:
            dist.irecv(torch.ones(1), 2).wait()
        time.sleep(100) if rank == 2 else steps(1)

    sole_finding(start(job, run=None).attach("--no-pause")[0], "absent", [2])


@pytest.mark.parametrize("where", ["init_process_group", "new_group"])
def test_hang_during_set_up(start, where):
    def job(rank, where):
        if where == "new_group":
            dist.init_process_group("gloo")
        ready(rank)
        if rank == 1:
            time.sleep(100)
        dist.new_group([0, 1]) if where == "new_group" else dist.init_process_group("gloo")

    diagnosis, _ = start(job, run=None, init=False, where=where).attach("--no-pause")
    assert sole_finding(diagnosis, "init", [1]).operations[0].name == where


def test_rank_that_has_gone_and_whose_fork_is_not_taken_for_it(start):
    def job(rank):
        steps(4)
        ready(rank)
        if rank == 1:
            time.sleep(100 * (os.fork() == 0))  # the child keeps the connections open
            os._exit(0)
        steps(1)

    diagnosis, snapshot = start(job, launcher="torchrun", run=None).attach()
    assert sole_finding(diagnosis, "exited", [1]).waiting == [0, 2]
    assert [process.rank for process in snapshot.ranks] == [0, 1, 2]


@needs_recorder
def test_wait_that_the_job_has_come_through_before_is_no_hang(start):
    def job(rank):
        for seconds in (0, 6, 100):
            if seconds == 100:
                ready(rank)
            time.sleep(seconds * rank)
            steps(1)

    diagnosis, _ = start(job, 2, run=None).attach()
    assert diagnosis.state == "unknown" and codes(diagnosis)[0] == "within_threshold"


@needs_recorder
def test_call_that_ends_between_the_last_stack_and_the_read_of_the_recorder(start, monkeypatch):
    def job(rank):
        steps(3)
        ready(rank)
        while rank and not os.path.exists("go"):
            time.sleep(0.01)
        steps(1)
        os.write(1, b"finished\n")
        time.sleep(100)

    def finish_late(process):
        (job.folder / "go").touch()
        job.wait_for(lambda: job.stdout.count("finished") == 2)
        finish(process)

    job, finish = start(job, 2, run=None).settle(), AttachedProcess.finish
    monkeypatch.setattr(AttachedProcess, "finish", finish_late)
    host = HostProcesses()
    attachment = Attachment(host, find_job(host, [job.process.pid]), show_progress=print)
    snapshot = attachment.take_snapshot(2, keep_locals=False)
    assert {op.state for rank in snapshot.ranks for op in rank.operations} == {"finished"}
    assert not attachment.diagnose(may_pause=False).diagnosis.is_fault


@pytest.mark.parametrize("culprit", [None, 1])
def test_hosts_that_run_ahead_of_their_devices_with_no_recorder(start, culprit):
    """gloo under NCCL's name stands in for a GPU: the hosts block at unrelated lines."""

    def job(rank, culprit):
        dist.distributed_c10d._world.pg_backend_config[dist.group.WORLD] = "cuda:nccl"
        ready(rank)
        if rank == culprit:
            time.sleep(100)
        dist.barrier() if rank == 0 else dist.irecv(torch.ones(1), 0).wait()

    diagnosis, _ = start(job, run=None, env=NO_RECORDER, culprit=culprit).attach("--no-pause")
    assert [(f.culprits, f.confidence) for f in diagnosis.findings] == ([([1], "possible")] if culprit else [])
    assert diagnosis.state == ("hung" if culprit else "unknown")


@pytest.mark.parametrize("peers", ["destroy their group", "exit"])
def test_rank_that_saves_last_while_its_peers_are_done(start, peers):
    def job(rank, peers):
        steps(4)
        ready(rank)
        if rank:
            dist.destroy_process_group()
        os._exit(0) if rank and peers == "exit" else time.sleep(100)

    job = start(job, launcher="torchrun", run=None, peers=peers)
    job.wait_for(lambda: peers != "exit" or not any(map(psutil.pid_exists, job.pids[1:])))
    assert job.attach()[0].findings == []


def test_rank_that_dies_while_it_is_watched(start):
    def job(rank):
        steps(4)
        ready(rank)
        if rank == 1 and os.fork():  # the child keeps the connections open
            wait_until_watched()
            os._exit(1)
        time.sleep(100) if rank else steps(1)

    assert sole_finding(start(job, 2, run=None).attach("--watch=5")[0], "exited", [1]).waiting == [0]


def wait_until_watched():
    def has_opened_us(process):
        return "attach" in process.cmdline() and any(f.path == f"/proc/{os.getpid()}/mem" for f in process.open_files())

    while True:
        with contextlib.suppress(psutil.Error, OSError):
            if any(map(has_opened_us, psutil.Process().parent().parent().children())):
                return time.sleep(1)
        time.sleep(0.1)


def test_job_with_an_agent_that_ends_while_it_is_watched(start):
    def job(rank):
        steps(4)
        ready(rank)
        wait_until_watched()
        steps(1)

    assert start(job, 2, run=None, env={"HANGDOCTOR": "1"}).attach("--watch=6")[0].findings == []


def test_entries_of_a_destroyed_group_are_not_compared_with_its_successor(start):
    def job(rank):
        for attempt in range(2):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store{attempt}", rank=rank, world_size=3)
            if not attempt:
                dist.broadcast(torch.ones(1), 0)
                dist.destroy_process_group()
        ready(rank)
        time.sleep(100 * rank)
        steps(1)

    sole_finding(start(job, run=None, init=False).attach("--no-pause")[0], "absent", [1, 2])


@pytest.mark.parametrize("shape", ["chain", "ring"])
def test_receives_that_leave_no_trace_blame_nobody(start, shape):
    def job(rank, shape):
        steps(4)
        ready(rank)
        if shape == "chain" and rank != 1:
            time.sleep(100) if rank else dist.recv(torch.ones(1), 1)
        dist.irecv(torch.ones(1), (rank + 1) % 3).wait()

    finding = sole_finding(start(job, run=None, shape=shape).attach("--no-pause")[0], "undecided", [])
    assert {rank for standing in finding.standings for rank in standing.ranks} == {0, 1, 2}


def test_fork_with_threads_of_its_own_is_no_rank(start):
    def job(rank):
        steps(4)
        if rank == 0 and os.fork() == 0:
            for _ in range(6):
                threading.Thread(target=time.sleep, args=(100,)).start()
            time.sleep(100)
        ready(rank)
        time.sleep(100 * rank)
        steps(1)

    sole_finding(start(job, 2, run=None).attach("--no-pause")[0], "absent", [1])


def test_budget_that_the_job_gave_itself_holds(start):
    def job(rank):
        hangdoctor.enable(phase_budgets={"checkpoint": 600})
        steps(4)
        ready(rank)
        if rank:
            with hangdoctor.phase("checkpoint"):
                time.sleep(100)
        steps(1)

    diagnosis, _ = start(job, 2, run=None).attach()
    assert not diagnosis.is_fault and codes(diagnosis)[0] == "within_threshold"
    assert_fact(diagnosis, "within_threshold", ranks=[1], threshold_s=600)


def test_pipeline_server_whose_driver_listens_on_a_thread_is_idle(start):
    def job(rank):
        ready(rank)
        if rank == 0:
            threading.Thread(target=dist.recv, args=(torch.ones(1), 2)).start()
            Queue().get()
        dist.recv(torch.ones(1), rank - 1)

    assert start(job, run=None).attach()[0].state == "idle"


@pytest.mark.parametrize(("how", "env"), [("links", {}), ("subgroup", NO_RECORDER)])
def test_ranks_that_are_busy_with_each_other_off_the_record(start, how, env):
    def job(rank, how):
        pair = dist.new_group([0, 2])
        steps(4)
        ready(rank)
        while rank != 1:
            time.sleep(0.2 * (rank == 2 or how == "subgroup"))
            if how == "subgroup":
                dist.all_reduce(torch.ones(1), group=pair)
            else:
                dist.send(torch.ones(1), 0) if rank else dist.recv(torch.ones(1), 2)
        dist.barrier()

    assert start(job, run=None, env=env, how=how).attach()[0].state == "healthy"
