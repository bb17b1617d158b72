"""`hangdoctor attach` on jobs that have no agent."""

import os
import pickle
import signal
import threading
import time
import zipfile
from queue import Queue

import psutil
import pytest
import torch
import torch.distributed as dist
from support.in_job import ready, steps
from support.jobs import lines, sole_finding, words
from torch.nn.parallel import DistributedDataParallel

import hangdoctor
from hangdoctor.model import torch_names
from hangdoctor.model.layers import user_frame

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
        dist.broadcast(torch.ones(1), 0) if rank else Queue().get()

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
    assert diagnosis.state == "unknown" and "has waited there before" in diagnosis.remarks[0]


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
