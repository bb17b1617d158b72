"""Mismatches that the job runs past, and that the taps' call log cannot show: calls from C++, and splits."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
from support.jobs import lines
from support.journal_damage import OwnJournal
from support.out_of_sight import out_of_sight, wait_for_coordinator, wait_for_file
from support.recorder import overwrite_recorder_ring, wait_until_recorder_is_copied
from support.releases import needs_readable_recorder
from support.ring import overwrite_ring
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

from hangdoctor.journal import layout

pytestmark = needs_readable_recorder


def begin():
    wait_until_recorder_is_copied()
    os.write(1, b"running\n")
    wait_for_file("go")


def end():
    overwrite_recorder_ring()
    overwrite_ring()
    wait_for_coordinator()


def send_and_reduce_at_once(rank):
    """Until the agent has seen that on every rank, and so no longer trusts the backend's counter."""
    journal, calm = OwnJournal(), torch.ones(1)

    def pass_on():
        for _ in range(50):
            sent = dist.isend(torch.ones(1), (rank + 1) % 3)
            dist.recv(torch.ones(1), (rank - 1) % 3)
            sent.wait()

    while calm:
        thread = threading.Thread(target=pass_on)
        thread.start()
        for _ in range(50):
            dist.all_reduce(torch.ones(1))
        thread.join()
        calm[0] = not journal.get(layout.GROUPS, "flags") & layout.GROUP_RACED
        dist.all_reduce(calm)


@pytest.mark.parametrize("case", ["from Python", "after gaps", "two threads"])
def test_one_call_with_another_data_type(start, case):
    def job(rank, case):
        begin()
        world = dist.group.WORLD
        dist.monitored_barrier()  # from here on, the recorder's positions are not the taps'
        if case == "two threads":
            send_and_reduce_at_once(rank)
        for _ in range(200 if case == "after gaps" else 0):  # more than the recorder holds between two copies
            functional.all_reduce(torch.ones(5), "sum", world).wait()
        wait_until_recorder_is_copied()
        for step in range(12):
            is_wrong = rank == 1 and step == 8
            values = torch.ones(6, dtype=torch.int32 if is_wrong else torch.float32)
            in_python = case == "two threads" or (case == "from Python" and is_wrong)
            dist.all_reduce(values) if in_python else functional.all_reduce(values, "sum", world).wait()  # culprit
        end()
        wait_for_file("stop")

    env = {"TORCH_FR_BUFFER_SIZE": "16"} if case == "after gaps" else {}
    job = out_of_sight(start(job, 3, run=[], env=env, case=case))
    finding = job.finding("mismatch", [1])
    assert finding.facts[0]["aspect"] == "dtype" and not finding.waiting
    assert job.line() in lines(finding)
    assert all(rank.groups[0].excerpt.is_recorded for rank in job.snapshot().ranks)
    (job.folder / "stop").touch()
    assert job.wait() == 0 and len(job.bundles) == 1


def test_reduce_op_after_a_call_that_only_one_rank_made_from_python(start):
    """The ranks' logs then have different numbers of calls, as they do after a send from C++."""

    def job(rank):
        begin()
        values = torch.ones(2)
        functional.all_reduce(values, "sum", dist.group.WORLD).wait() if rank else dist.all_reduce(values)
        dist.all_reduce(values, dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)
        wait_until_recorder_is_copied()
        overwrite_ring()
        wait_for_coordinator()

    assert out_of_sight(start(job, 3, run=[])).finding("mismatch", [2]).facts[0]["aspect"] == "reduce op"


def test_gradients_of_another_data_type(start):
    def job(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4).to(dtype := torch.half if rank == 2 else torch.bfloat16))
        begin()
        model(torch.ones(2, 4, dtype=dtype)).sum().backward()  # culprit
        end()

    job = out_of_sight(start(job, 3, run=[]))
    finding = job.finding("mismatch", [2])
    assert finding.facts[0]["aspect"] == "dtype" and job.line() in lines(finding)


@pytest.mark.parametrize(("short_for", "culprits"), [((0, 2), [1]), ((0,), [])])
def test_all_to_all_that_sends_less_than_expected(start, short_for, culprits):
    """gloo leaves the rest of the output as it was. One pair does not show which of its ends is wrong."""

    def job(rank, short_for):
        begin()
        for step in range(30):
            expected = [(step + sender + 2 * rank) % 5 + 1 for sender in range(3)]
            sent = [(step + rank + 2 * to) % 5 + 1 - (step == 20 and rank == 1 and to in short_for) for to in range(3)]
            dist.all_to_all_single(torch.ones(sum(expected), 2), torch.ones(sum(sent), 2), expected, sent)  # culprit
        overwrite_ring()
        wait_for_coordinator()

    job = out_of_sight(start(job, 3, run=[], short_for=short_for))
    finding = job.finding("mismatch", culprits)
    splits = finding.facts[0]["splits"]
    assert [(split["sender"], split["receiver"]) for split in splits] == [(1, to) for to in short_for]
    assert {split["expected_bytes"] - split["sent_bytes"] for split in splits} == {8} and job.line() in lines(finding)


def train_with_ddp(rank):
    def layers():
        return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)), torch.nn.BatchNorm1d(8))

    rebuilt = DistributedDataParallel(layers(), bucket_cap_mb=0.0003)
    for _ in range(3):
        with rebuilt.no_sync():
            rebuilt(torch.ones(2, 8)).sum().backward()
        rebuilt(torch.ones(2 + rank, 8)).sum().backward()
    branches = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3))
    branches.forward = lambda values: branches[rank](values)
    for model in (rebuilt, DistributedDataParallel(branches, find_unused_parameters=True)):
        with model.join():
            for _ in range(2 + 2 * rank):
                model(torch.ones(2, 8)).sum().backward()


def train_with_shards(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (3,))
    model = fully_shard(torch.nn.Linear(5, 7), mesh=mesh)
    for _ in range(3):
        model(torch.ones(2 + rank, 5)).sum().backward()
        uneven = distribute_tensor(torch.ones(7, 4), mesh, [Shard(0)])
        uneven.redistribute(placements=[Shard(1)]).redistribute(placements=[Replicate()]).to_local().sum().item()
        partial = uneven.from_local(torch.ones(7, 4), mesh, [Partial()])
        partial.redistribute(placements=[Shard(0)]).full_tensor().sum().item()


def call_from_both_sides(rank):
    """The ranks take turns to issue from Python what the others issue from C++."""
    world, part, whole = dist.group.WORLD, torch.ones(2), torch.ones(6)
    sent, expected = [1, 2, 3], [rank + 1] * 3
    pairs = [
        (lambda: dist.all_reduce(part, dist.ReduceOp.MAX), lambda: functional.all_reduce(part, "max", world)),
        (lambda: dist.broadcast(part.view(torch.uint8), 1), lambda: functional.broadcast(part, 1, world)),
        (lambda: dist.all_gather(list(whole.chunk(3)), part), lambda: functional.all_gather_tensor(part, 0, world)),
        (
            lambda: dist.reduce_scatter_tensor(part, whole),
            lambda: functional.reduce_scatter_tensor(whole, "sum", 0, world),
        ),
        (
            lambda: dist.all_to_all_single(torch.ones(3 * rank + 3), whole, expected, sent),
            lambda: functional.all_to_all_single(whole, expected, sent, world),
        ),
    ]
    for turn in range(3):
        for in_python, in_cpp in pairs:
            in_python() if rank == turn else in_cpp().sum().item()
        dist.all_gather_object([None] * 3, "x" * rank * turn)
        dist.monitored_barrier()


@pytest.mark.parametrize("recorder_size", ["2000", "8"])
def test_healthy_calls_from_cpp(start, recorder_size):
    """The coordinator compares as often as it ticks, and once more at the end."""

    def job(rank):
        wait_until_recorder_is_copied()
        for work in (train_with_ddp, train_with_shards, call_from_both_sides, send_and_reduce_at_once, train_with_ddp):
            work(rank)
        wait_until_recorder_is_copied()

    start(job, 3, run=["--stall-after=120"], env={"TORCH_FR_BUFFER_SIZE": recorder_size}).assert_healthy()
