"""The comparison of real ranks' call logs, with the test's own clock."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from support.in_job import ready
from support.ring import fake_group

from hangdoctor.model.clock import SYSTEM_CLOCK
from hangdoctor.monitor.targets.job.call_logs import CallLogs
from hangdoctor.monitor.tracked_process import TrackedProcess


def rank_2_is_late(rank):
    """The fake backend, like a device, lets the hosts of the others run ahead."""
    if rank == 2:
        ready(rank)
        while not os.path.exists("go"):
            time.sleep(0.01)
    dist.all_reduce(torch.ones(2), dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM, fake_group())
    os.write(1, b"called\n")
    if rank != 2:
        ready(rank)
    time.sleep(999)


@pytest.mark.parametrize(("arrives", "now_s", "members"), [(True, 0.2, 3), (False, 10, 2)])
def test_difference_waits_a_while_for_the_member_that_breaks_the_tie(start, tmp_path, arrives, now_s, members):
    job = start(rank_2_is_late, 3, run=["--stall-after=1000"]).settle()
    ranks = [TrackedProcess(next(job.journals.glob(f"{job.pids[n]}-*.journal")), SYSTEM_CLOCK) for n in range(3)]
    logs = CallLogs()
    assert not logs.compare(ranks, spans_nodes=False, now_s=0.0)
    if arrives:
        (tmp_path / "go").touch()
        job.wait_for(lambda: job.stdout.count("called") == 3)
        ranks[2].poll(may_be_traced=False)
    assert logs.compare(ranks, spans_nodes=False, now_s=now_s)
    assert sorted(calls.pid for calls in logs.found) == sorted(rank.pid for rank in ranks[:members])
    for rank in ranks:
        rank.discard(keep_files=True)
