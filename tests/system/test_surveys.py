"""Stragglers and wrong results between the nodes of a real job."""

import time

import pytest
import torch
import torch.distributed as dist
from support.cluster import Cluster
from support.in_job import steps
from support.jobs import sole_finding
from support.node_faults import steps_until_go
from support.recorder import wait_until_recorder_is_copied
from support.releases import needs_readable_recorder
from support.ring import overwrite_ring
from torch.distributed import _functional_collectives as functional


def test_straggler_of_ddp_on_another_node(tmp_path):
    def job(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        while True:
            time.sleep(0.6 * (rank == 1))
            model(torch.ones(2, 4)).sum().backward()

    cluster = Cluster(tmp_path, (1, 1)).start(job, "store", stall_after=5)
    said = cluster.wait_for(lambda: [line for line in cluster.said() if "straggler" in line])
    assert "rank 1 arrived last" in said[0]


def test_wrong_result_in_the_last_step(tmp_path):
    def job(rank):
        steps_until_go(rank)
        dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)

    cluster = Cluster(tmp_path, (2, 1)).start(job, "store", stall_after=15).settle().go()
    assert sole_finding(cluster.diagnosis(), "mismatch", [2]).waiting == []
    assert cluster.wait() == [0, 0]


@pytest.mark.parametrize("goes_on", [True, False])
def test_wrong_result_that_the_ring_has_overwritten(tmp_path, goes_on):
    def job(rank, goes_on):
        steps_until_go(rank)
        dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM)
        overwrite_ring()
        while goes_on:
            steps(1)
            time.sleep(0.05)

    cluster = Cluster(tmp_path, (2, 1)).start(job, "store", stall_after=15, goes_on=goes_on).settle().go()
    finding = sole_finding(cluster.diagnosis(), "mismatch", [1])
    assert not finding.waiting and finding.operations[0].ranks == [0, 1, 2]
    assert goes_on or cluster.wait() == [0, 0]


@needs_readable_recorder
@pytest.mark.parametrize("fault", ["data type from C++", "splits"])
def test_wrong_result_that_the_taps_log_cannot_show(tmp_path, fault):
    def job(rank, fault):
        steps_until_go(rank)
        wait_until_recorder_is_copied()
        for step in range(5):
            is_wrong = rank == 2 and step == 3
            sent = [1, 1, 2] if is_wrong and fault == "splits" else [2, 2, 2]
            dist.all_to_all_single(torch.ones(6), torch.ones(sum(sent)), [2, 2, 2], sent)
            values = torch.ones(4, dtype=torch.int32 if is_wrong and fault != "splits" else torch.float32)
            functional.all_reduce(values, "sum", dist.group.WORLD).wait()
        while True:
            for _ in range(300):  # more than a survey reads
                dist.barrier()
            time.sleep(1)

    cluster = Cluster(tmp_path, (2, 1)).start(job, "store", stall_after=60, fault=fault).settle().go()
    assert not sole_finding(cluster.diagnosis(), "mismatch", [2]).waiting
