"""One mismatched collective that the job runs past, and that the ring of operations has overwritten."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from support.jobs import lines
from support.out_of_sight import out_of_sight, wait_for_coordinator, wait_for_file
from support.ring import fake_group, overwrite_ring

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.reader import read_bundle


@pytest.mark.parametrize(("ranks", "goes_on"), [(3, True), (2, False)])
def test_first_differing_call_is_named(start, ranks, goes_on):
    """Two ranks have no majority, so there the calls before it must show which one departs."""

    def job(rank, goes_on):
        os.write(1, b"running\n")
        wait_for_file("go")
        for step in range(40):
            if step == 20 and rank == 0:
                os.write(1, f"position {dist.group.WORLD._get_sequence_number_for_group() + 1}\n".encode())
            is_wrong = rank == 1 and step in (20, 30)
            dist.all_reduce(torch.ones(2, 3), dist.ReduceOp.MAX if is_wrong else dist.ReduceOp.SUM)  # culprit
        overwrite_ring()
        wait_for_coordinator()
        if goes_on:
            wait_for_file("stop")

    job = out_of_sight(start(job, ranks, run=[], goes_on=goes_on))
    finding = job.finding("mismatch", [1])
    position = finding.operations[0].seq
    assert f"position {position}\n" in job.stdout and job.line() in lines(finding) and not finding.waiting
    assert finding.facts[0]["aspect"] == "reduce op"
    assert not any(op.reduce_op == "MAX" for rank in job.snapshot().ranks for op in rank.operations)
    (job.folder / "stop").touch()
    assert job.wait() == 0 and len(job.bundles) == 1


def test_calls_that_may_differ_are_no_fault(start):
    def job(rank):
        pair = dist.new_group([0, 1])
        os.write(1, b"running\n")
        wait_for_file("go")
        for step in range(5):
            dist.all_to_all_single(torch.ones(6), torch.ones(3 * (rank + 1)), [1, 2, 3], [rank + 1] * 3)
            dist.broadcast(torch.ones(8, dtype=torch.float16) if rank else torch.ones(2, 2), 0)
            dist.all_gather_object([None] * 3, "x" * rank * step)
            dist.gather(torch.ones(2), [torch.ones(2) for _ in range(3)] if rank == 1 else None, 1)
            dist.reduce_scatter(torch.ones(2), [torch.ones(2) for _ in range(3)])
            if rank < 2:
                (dist.recv if rank else dist.send)(torch.ones(4), 1 - rank)
                dist.barrier(pair)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        with model.join():  # rank 0 issues from Python what the others issue from C++
            for _ in range(6 if rank else 2):
                model(torch.ones(2, 4)).sum().backward()
        overwrite_ring()
        wait_for_coordinator()

    out_of_sight(start(job, 3, run=[])).assert_healthy()


@pytest.mark.parametrize("is_overwritten", [True, False])
def test_later_member_of_a_coalesced_batch(start, is_overwritten):
    """gloo has no batches, so this uses torch's fake backend."""

    def job(rank, is_overwritten):
        group, cpu = fake_group(), torch.device("cpu")
        os.write(1, b"running\n")
        wait_for_file("go")
        for step in range(40):
            dist.all_reduce(torch.ones(1), group=group)
            group._start_coalescing(cpu)
            dist.broadcast(torch.ones(2), 0, group)
            dist.broadcast(torch.ones(4 if (rank, step) == (1, 20) else 3), 0, group)  # culprit
            group._end_coalescing(cpu).wait()
        if is_overwritten:
            overwrite_ring()
        wait_for_coordinator()
        wait_for_file("stop")

    job = out_of_sight(start(job, 3, run=[], is_overwritten=is_overwritten))
    finding = job.finding("mismatch", [1])
    assert job.line() in lines(finding) and not finding.waiting and finding.facts[0]["aspect"] == "size"


def test_batch_that_is_still_under_way_when_its_mismatch_is_found(start):
    def job(rank):
        group, cpu = fake_group(), torch.device("cpu")
        os.write(1, b"running\n")
        wait_for_file("go")
        group._start_coalescing(cpu)
        for size in (2, 3 + (rank == 1)):
            dist.all_reduce(torch.ones(size), group=group, async_op=True)
        work = group._end_coalescing(cpu)
        wait_for_coordinator()
        for _ in range(3000):
            dist.barrier()
            time.sleep(0.01)
        work.wait()

    job = out_of_sight(start(job, 3, run=[]))
    assert not job.finding("mismatch", [1]).waiting and job.diagnosis().state == "failed"
    assert job.process.poll() is None


def test_job_that_later_stops_at_its_open_batch_hangs_in_that_mismatch(start):
    def job(rank):
        group, cpu = fake_group(), torch.device("cpu")
        group._start_coalescing(cpu)
        for size in (2, 3 + (rank == 1)):
            dist.all_reduce(torch.ones(size), group=group, async_op=True)
        work = group._end_coalescing(cpu)
        has_report = torch.zeros(1)
        while not has_report:
            dist.all_reduce(has_report.fill_(os.path.exists("reported")))
            time.sleep(0.01)
        time.sleep(100)  # as a host does that waits for its device
        work.wait()

    job = start(job, 3, run=["--stall-after=3", "--on-hang=kill", "--on-hang-exec=touch reported"])
    assert job.wait() == 3
    diagnoses = [diagnose(read_bundle(path)) for path in sorted(job.bundles, key=os.path.getmtime)]
    found = [(each.state, each.findings[0].kind, each.findings[0].culprits) for each in diagnoses]
    assert found == [("failed", "mismatch", [1]), ("hung", "mismatch", [1])]


def test_job_that_computes_beside_an_open_mismatch_is_not_killed(start):
    def job(rank):
        work = dist.broadcast(torch.ones(4), rank // 2, async_op=True)
        until, weights = time.monotonic() + 8, torch.eye(200)
        while time.monotonic() < until:
            weights = weights @ weights
        os.write(1, b"computed\n")
        work.wait()
        dist.barrier()

    job = start(job, 3, run=["--stall-after=3", "--on-hang=kill"])
    assert job.wait() == 3 and job.stdout.count("computed") == 3
    assert job.finding("mismatch", [2]).facts[0]["aspect"] == "root"


def test_batch_on_only_some_ranks_is_no_fault(start):
    def job(rank):
        group, cpu = fake_group(), torch.device("cpu")
        os.write(1, b"running\n")
        wait_for_file("go")
        for step in range(40):
            if rank:
                group._start_coalescing(cpu)
            for size in (2, 3 + step):
                dist.broadcast(torch.ones(size), 0, group)
            if rank:
                group._end_coalescing(cpu).wait()
        overwrite_ring()
        wait_for_coordinator()

    out_of_sight(start(job, 3, run=[])).assert_healthy()


def test_mismatch_that_nobody_waits_for_does_not_end_the_job(start):
    """The agent does not see the wait of the fake backend, so to it each Work is dropped."""

    def job(rank):
        group = fake_group()
        for step in range(3):
            dist.all_reduce(torch.ones(2 + ((rank, step) == (1, 0))), group=group)
        for _ in range(10):
            dist.barrier()
            time.sleep(0.5)

    job = start(job, 3, run=["--on-hang=kill"])
    assert job.wait() == 0 and job.finding("mismatch", [1]) and job.diagnosis().state == "failed"


def test_link_that_one_rank_makes_again_with_other_peers_is_one_group(start):
    def job(rank):
        c10d = dist.distributed_c10d
        for file, members in (("first", [0, 3]), ("second", [0, 1, 2])):
            if rank in members:
                size, store = len(members), dist.PrefixStore("weights", dist.FileStore(file, len(members)))
                place = (size, members.index(rank), [], "gloo", store, "weights")
                group, _ = c10d._new_process_group_helper(*place, timeout=c10d.default_pg_timeout)
                c10d._world.pg_group_ranks[group] = {n: n for n in range(size)}
                dist.barrier(group)
                time.sleep(100 * (rank == 2))
                dist.barrier(group)
                dist.destroy_process_group(group)
        time.sleep(100)

    start(job, 4).finding("absent", [2])


@pytest.mark.parametrize("wrong_round", [0, 2, None])
def test_group_that_is_made_again_with_the_same_name(start, wrong_round):
    """The fake backend lets rank 0 of the healthy job stay a round behind."""

    def job(rank, wrong_round):
        os.write(1, b"running\n")
        wait_for_file("go")
        names = set()
        for made in range(3 if rank or wrong_round is not None else 2):
            group = fake_group(use_local_synchronization=True)
            names.add(group.group_name)
            for step in range(30 - 10 * made):
                is_wrong = (rank, made, step) == (1, wrong_round, 5)
                dist.all_reduce(torch.ones(made + 1), dist.ReduceOp.MAX if is_wrong else dist.ReduceOp.SUM, group)
            dist.destroy_process_group(group)
        assert len(names) == 1
        overwrite_ring()
        wait_for_coordinator()

    job = out_of_sight(start(job, 3, run=[], wrong_round=wrong_round))
    if wrong_round is None:
        job.assert_healthy()
    else:
        assert job.finding("mismatch", [1]).operations[0].seq == 6
