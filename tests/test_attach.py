"""`hangdoctor attach` on jobs that have no agent."""

import contextlib
import os
import pickle
import signal
import threading
import time
import zipfile
from queue import Queue
from threading import Timer

import psutil
import pytest
import torch
import torch.distributed as dist
from support.in_job import ready, steps
from support.jobs import lines, sole_finding, words
from torch.nn.parallel import DistributedDataParallel

import hangdoctor
from hangdoctor.collectors import cold_history
from hangdoctor.model import torch_names
from hangdoctor.model.code import Frame, Stack
from hangdoctor.model.layers import user_frame
from hangdoctor.model.operations import Operation
from hangdoctor.model.snapshot import Process

NO_RECORDER = {"TORCH_FR_BUFFER_SIZE": "0"}
either_way = pytest.mark.parametrize("env", [{}, NO_RECORDER], ids=["recorder", "stacks"])
needs_recorder = pytest.mark.skipif(torch.__version__ < "2.11", reason="the recorder's layout is known from 2.11 on")


@either_way
def test_absent_rank_behind_two_groups(start, env):
    def job(rank):
        pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        steps(4)
        ready(rank)
        if rank == 3:
            time.sleep(100)  # culprit
        dist.all_reduce(torch.ones(4), group=pair)
        steps(1)

    job = start(job, 4, run=None, env=env)
    diagnosis, snapshot = job.attach()
    finding = sole_finding(diagnosis, "absent", [3])
    assert (finding.waiting, lines(finding), finding.operations[0].ranks) == ([0, 1, 2], {job.line()}, [2])
    assert "(ranks 2-3)" in finding.headline and finding.confidence != "proven"
    if env:
        assert "rests on stacks" in words(finding) and "#" not in finding.headline
        assert finding.operations[0].seq is None and any(" off" in gap.why for gap in snapshot.gaps)
    assert [psutil.Process(pid).status() for pid in job.pids] == ["sleeping"] * 4


@needs_recorder
def test_history_read_from_a_stopped_process_equals_its_own_dump(start):
    def job(rank):
        other = dist.new_group(group_desc="a description that is too long for a short string")
        for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8) * 5:
            dist.all_reduce(torch.ones([2, 3, 1, 2, 1, 2, 1, 2, 3], dtype=dtype))
            dist.broadcast(torch.ones([], dtype=dtype), 0, other)  # issued
        with open(f"dump{rank}", "wb") as dump:
            dump.write(torch._C._distributed_c10d._dump_fr_trace(True, False, False))
        ready(rank)
        signal.raise_signal(signal.SIGSTOP) if rank else steps(1)

    job = start(job, 2, run=None, env={"TORCH_FR_BUFFER_SIZE": "25"})
    diagnosis, snapshot = job.attach()
    assert sole_finding(diagnosis, "frozen", [1]).operations[0].seq == 21
    process, dump = snapshot.ranks[1], pickle.loads((job.folder / "dump1").read_bytes())["entries"]
    groups = {group.id: (group.name, group.label) for group in process.groups}
    read = [(groups[op.group], op.seq, op.entered_ns, *op.inputs[0].shape) for op in process.operations]
    fields = ("process_group", "collective_seq_id", "time_created_ns")
    assert read == [(*(entry[field] for field in fields), *entry["input_sizes"][0]) for entry in dump[1:]]
    assert len(read) == 24  # the oldest is left out, since it may be in the middle of being overwritten
    assert process.operations[-1].inputs[0].dtype == torch_names.dtype_by_name(dump[-1]["input_dtypes"][0])
    assert user_frame(process.sites[process.operations[-1].site]).line == job.line("issued")
    assert psutil.Process(job.pids[1]).status() == "stopped"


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
    assert "DDP gradient all_reduce in backward" in finding.headline and lines(finding) == {job.line()}


@either_way
def test_roots_and_peers_come_from_the_arguments_of_the_blocked_calls(start, env):
    def job(rank):
        pair = dist.new_group([1, 2])
        ready(rank)
        [
            lambda: dist.recv(torch.ones(1), 1, tag=7),
            lambda: dist.broadcast(torch.ones(1), 2, pair),
            lambda: dist.recv(torch.ones(1), 0),
        ][rank]()

    finding = sole_finding(start(job, run=None, env=env).attach("--no-pause")[0], "deadlock", [])
    assert "recv from rank 1 with tag 7" in words(finding)
    assert any("root 2" in standing.doing for standing in finding.standings)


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


@either_way
def test_job_that_runs_is_healthy_and_is_never_paused(start, env):
    def job(rank):
        steps(4)
        ready(rank)
        while True:
            time.sleep(0.1 * rank)
            dist.send(torch.ones(1), 0) if rank else dist.recv(torch.ones(1), 1)
            time.sleep(0.1 * rank)
            steps(1)

    diagnosis, snapshot = start(job, 2, run=None, env=env).attach()
    has_recorder = not any(gap.what == "the Flight Recorder" for gap in snapshot.gaps)
    assert diagnosis.state in (("healthy",) if has_recorder else ("healthy", "unknown"))
    assert not any(thread.native_frames for process in snapshot.ranks for thread in process.threads)


@either_way
def test_server_that_waits_for_a_request_is_idle(start, env):
    def job(rank):
        steps(4)
        ready(rank)
        Timer(999, (requests := Queue()).put, [1]).start()
        dist.broadcast(torch.ones(1), 0) if rank else requests.get()

    assert start(job, 2, run=None, env=env).attach()[0].state == "idle"


@needs_recorder
def test_wait_that_the_job_has_come_through_before_is_no_hang(start):
    def job(rank):
        for seconds in (0, 6, 100):
            if seconds == 100:
                ready(rank)
            time.sleep(seconds * rank)
            steps(1)

    diagnosis, _ = start(job, 2, run=None).attach()
    assert diagnosis.state == "unknown" and "earlier waits at that call" in diagnosis.remarks[0]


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


def test_locals_enter_the_bundle_only_when_asked_for(start):
    def job(rank, prompt, api_key):
        steps(4)
        ready(rank)
        time.sleep(100) if rank else steps(1)

    def bundled(*flags):
        job.attach("--no-pause", "--watch=1", *flags)
        with zipfile.ZipFile(max(job.folder.glob("*/*.zip"), key=os.path.getmtime)) as bundle:
            texts = (bundle.read(name).decode() for name in bundle.namelist() if name.startswith("processes/"))
            return "".join(texts)

    job = start(job, 2, run=None, prompt="my diary", api_key="S3CRET")
    assert "my diary" not in bundled()
    assert "my diary" in (content := bundled("--locals")) and "S3CRET" not in content


def test_journals_are_used_where_there_is_an_agent(start):
    def job(rank):
        steps(4)
        ready(rank)
        with hangdoctor.phase("prefill"):
            time.sleep(100) if rank else dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX)

    job = start(job, 2, run=["--stall-after=1000"])
    finding = sole_finding(job.attach("--no-pause")[0], "absent", [1])
    assert "prefill" in words(finding) and "op MAX" in finding.standings[1].doing
    assert not job.bundles and "hangdoctor:" not in job.stderr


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
    assert not diagnosis.is_fault and "600 s" in diagnosis.remarks[0]


@pytest.mark.parametrize(("line", "is_awaited"), [("loss.item()", True), ("batch = next(data)", False)])
def test_receive_on_a_device_counts_only_where_the_host_may_wait_for_it(line, is_awaited):
    receive = Operation("recv", 1, None, "issued", 1, awaited=True)
    process = Process(1, 9, operations=[receive], stacks=[Stack(1, (Frame("/app/train.py", 1, "step"),))])
    cold_history.release_early_links(process, lambda frame: line)
    assert receive.awaited == is_awaited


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
