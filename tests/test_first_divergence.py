"""Jobs that went wrong before they stopped, and the classic ways in which they do."""

import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.jobs import lines, words
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.journal import layout
from hangdoctor.model.operations import Group, Operation
from hangdoctor.model.snapshot import Note, Process, Snapshot


def sync():
    dist.all_reduce(torch.ones(4))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("slip", ["skips", "adds"])
def test_equal_shapes_that_paired_up_wrongly(start, ranks, slip):
    def job(rank, slip):
        for step in range(20):
            odd = (rank, step) == (1, 7)
            if odd and slip == "adds":
                sync()  # adds
            if not (odd and slip == "skips"):
                sync()
            sync()  # skips
        dist.barrier()

    job = start(job, ranks, slip=slip)
    if (ranks, slip) == (2, "adds"):  # a call that was never made before is no proof against its caller
        (finding,) = job.diagnosis().findings
        assert finding.culprits in ([], [1])
    else:
        finding = job.finding("mismatch", [1])
    assert finding.operations[0].seq == 15
    assert "first parted at #15" in words(finding) and f"job.py:{job.line(slip)} " in words(finding)
    assert "mixed different steps" in words(finding)


def test_driver_and_workers_that_always_call_from_different_places(start):
    def job(rank):
        for _ in range(9 if rank == 0 else 0):
            dist.broadcast(torch.ones(1), 0)
            dist.all_reduce(torch.ones(4))
        for step in range(9 if rank else 0):
            dist.broadcast(torch.ones(1), 0)
            dist.all_reduce(torch.ones(5 if (rank, step) == (2, 8) else 4))

    finding = start(job).finding("mismatch", [2])
    assert finding.operations[0].seq == 18 and "first parted" not in words(finding)


def test_digest_bounds_a_divergence_that_the_ring_has_lost(start):
    def job(rank, steps):
        for step in range(steps):
            if (rank, step) != (1, 200):
                sync()
            sync()
            sync()
        dist.barrier()

    finding = start(job, steps=layout.TAP_RING.slots // 3 + 400).finding("mismatch", [1])
    first, last = map(int, re.search(r"between #(\d+) and #(\d+)", words(finding)).groups())
    assert first <= 601 <= last < first + 256


@pytest.mark.parametrize("ending", ["barrier", "exit"])
def test_uneven_batches(start, ending):
    def job(rank, ending):
        model = DistributedDataParallel(nn.Linear(4, 4))
        for _ in range(5 if rank == 1 else 6):
            model(torch.ones(2, 4)).sum().backward()  # backward
        if ending == "barrier":
            dist.barrier()

    job = start(job, run=["--stall-after=30"], ending=ending)
    finding = job.finding("mismatch" if ending == "barrier" else "exited", [1])
    assert "DDP gradient all_reduce in backward" in finding.headline and "uneven batch counts" in words(finding)
    assert f"job.py:{job.line('backward')} in job" in {standing.where for standing in finding.standings}
    assert ending == "exit" or "cannot place it" in words(finding)


@pytest.mark.parametrize("logs_loss", [False, True])
def test_unused_parameter(start, logs_loss):
    def job(rank, logs_loss):
        class Model(nn.ModuleList):
            def forward(self, tensor, short):
                return self[0](tensor) if short else self[1](self[0](tensor))

        model = DistributedDataParallel(Model([nn.Linear(4, 4), nn.Linear(4, 4)]))
        for step in range(9):
            model(torch.ones(2, 4), (rank, step) == (2, 6)).sum().backward()
            if logs_loss:
                dist.barrier()

    (finding,) = start(job, logs_loss=logs_loss).diagnosis().findings
    assert finding.culprits == [2] and "find_unused_parameters=True" in words(finding)


@pytest.mark.parametrize("ranks", [2, 3])
def test_collective_under_a_rank_condition(start, ranks):
    def job(rank):
        for step in range(9):
            sync()
            if rank == 0 and step == 5:
                dist.all_gather_object([None] * dist.get_world_size(), step)  # culprit

    job = start(job, ranks)
    finding = job.finding("mismatch", [0])
    assert "under a rank condition, `if rank == 0 and step == 5`" in words(finding) and lines(finding) == {job.line()}


def test_barrier_in_clean_up_code_that_hides_an_exception(start):
    def job(rank):
        try:
            for step in range(9):
                {}["label"] if (rank, step) == (1, 4) else sync()  # raises
        finally:
            dist.barrier()

    job = start(job, 2)
    assert f"KeyError: 'label' (at job.py:{job.line('raises')} in job)" in words(job.finding("mismatch", [1]))


def test_expert_with_no_tokens(start):
    def job(rank):
        for step in range(9):
            splits = [1, 0, 2] if step == 5 else [1, 1, 1]
            tokens = torch.ones(3 * splits[rank], 4)
            dist.all_to_all_single(tokens, torch.ones(3, 4), [splits[rank]] * 3, splits)
            if len(tokens):
                sync()

    assert "expert with no tokens" in words(start(job).finding("mismatch", [1]))


def test_all_to_all_splits_name_the_pair(start):
    def job(rank):
        sync()
        sent = [1, 1, 3] if rank == 0 else [1, 1, 1]
        dist.all_to_all_single(torch.ones(3), torch.ones(sum(sent)), [1, 1, 1], sent)

    assert "rank 0 sends 12 bytes to rank 2, which expects 4" in start(job).finding("mismatch", []).headline


def test_groups_take_the_names_of_their_mesh_dimensions(start):
    def job(rank):
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=["dp", "tp"])
        for step in range(9):
            for name in ["dp"] if (rank, step) == (3, 5) else ["tp", "dp"]:
                dist.all_reduce(torch.ones(4), group=mesh.get_group(name))
            dist.barrier()

    assert [op.group for op in start(job, 4).finding("deadlock", [3]).operations][:2] == ["tp", "dp"]


def test_call_under_a_rank_condition_while_the_peer_is_stuck_blames_nobody(start):
    def job(rank):
        sync()
        if rank == 0:
            return sync()
        time.sleep(100)
        return sync()

    assert "`if rank == 0`" in words(start(job, 2).finding("undecided", []))


def test_rank_that_timed_out_and_cleans_up_is_a_victim(start):
    def job(rank):
        impatient = dist.new_group(timeout=timedelta(seconds=1))
        try:
            time.sleep(100 * rank)
            dist.all_reduce(torch.ones(1), group=impatient)
        finally:
            dist.barrier()

    start(job, 2, run=["--stall-after=4"]).finding("absent", [1])


def test_call_under_a_condition_inside_the_loop_is_no_uneven_batch_count(start):
    def job(rank):
        last_saved = 3 * rank
        for step in range(20):
            sync()
            if step - last_saved == 9:
                dist.barrier()

    said = words(start(job, 2).finding("mismatch", []))
    assert "under `if step - last_saved == 9`" in said and "left the loop" not in said


@pytest.mark.parametrize(("short_at", "is_told"), [(10, False), (30, True)])
def test_short_batch_gets_nobody_blamed_for_a_dead_link(short_at, is_told):
    def rank(number):
        at = [10**18 + step * 10**9 for step in range(201)]
        process = Process(number + 1, at[200], role="rank", rank=number, world_size=4, heartbeat_ns=at[200])
        process.groups = [Group(1, "0", (0, 1, 2, 3), issued=30)]
        for step in range(1, 31):
            batch = 17 if (number, step) == (3, short_at) else 32
            process.notes.append(Note(at[step] - 1, {"batch": batch}, serial=step))
            process.operations.append(
                Operation("all_reduce", 1, step, "finished" if step < 30 else "blocked", at[step])
            )
        return process

    (finding,) = diagnose(Snapshot([rank(number) for number in range(4)])).findings
    assert (finding.kind, finding.culprits, "on batch" in finding.headline) == ("transport", [], is_told)


def test_rank_of_an_adapter_is_no_condition_on_the_process(start):
    def job(rank):
        lora_rank = 8 * rank
        if lora_rank > 0:
            dist.barrier()
        else:
            dist.all_reduce(torch.ones(1))

    start(job, 2).finding("mismatch", [])
