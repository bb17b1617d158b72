"""A late rank that is working makes the job slow. One that polls, retries or spins makes it hung."""

import os
import re
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import late_work
from support.facts import assert_fact, codes
from support.in_job import ready, steps
from support.jobs import sole_finding
from support.late_work import until_file_exists

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.reader import read_bundle


def late_by_turns(rank, names):
    for name in names:
        steps(4)
        if rank == 1:
            getattr(late_work, name)(until_file_exists(name))
        dist.barrier()
        for _ in range(10):  # for the recovery to be seen
            steps(1)
            time.sleep(0.1)


def diagnosis_of_turn(job, index):
    job.wait_for(lambda: len(job.bundles) > index)
    return diagnose(read_bundle(job.bundles[index]))


WORK = {
    "saves_to_a_slow_disk": {"doing": "writing", "target": re.compile(".*/checkpoint-310/optimizer.pt")},
    "reads_a_slow_file": {"doing": "reading", "target": re.compile(".*/dataset.bin")},
    "uploads": {"doing": "sending", "target": re.compile(r"127\.0\.0\.1:\d+")},
    "uploads_with_a_connection_for_each_part": {"doing": "sending"},
    "evaluates": {"doing": "computing"},
    "multiplies_at_one_line": {"doing": "computing"},
    "scores_on_a_thread": {"doing": "computing"},
    "scores_on_many_threads": {"doing": "computing"},
    "consumes_a_queue_at_one_line": {"doing": "computing"},
    "compresses_in_a_child": {"child": "sha256sum"},
}
NO_WORK = [
    "polls_for_a_file",
    "logs_at_full_speed",
    "rereads_a_status_file",
    "retries_a_request",
    "spins",
    "spins_on_many_threads",
    "starts_a_program_for_each_try",
    "waits_for_a_spinning_child",
]


def test_each_kind_of_work_is_slow_once_and_starts_no_action(start, tmp_path):
    flags = ["--stall-after=4", "--on-hang=kill", "--on-hang-exec=touch hook-ran"]
    job = start(late_by_turns, 2, run=flags, names=list(WORK))
    for index, (name, expected) in enumerate(WORK.items()):
        diagnosis = diagnosis_of_turn(job, index)
        assert diagnosis.state == "slow", (name, job.stderr)
        finding = sole_finding(diagnosis, "absent", [1])
        assert_fact(finding, "working", **expected)
        assert (finding.confidence, finding.waiting) == ("likely", [0])
        (tmp_path / name).touch()
    assert job.wait() == 0, job.stderr
    # On a busy machine, rank 1 can also be a straggler between its turns.
    messages = job.stderr.count("hangdoctor:") - job.stderr.count("hangdoctor: straggler")
    assert len(job.bundles) == messages == len(WORK), job.stderr
    assert not (tmp_path / "hook-ran").exists()
    assert all(read_bundle(bundle).recovered_after_s for bundle in job.bundles)


def test_work_that_begins_just_before_the_threshold_is_no_hang(start):
    def job(rank):
        steps(4)
        if rank == 1:
            time.sleep(5)
            late_work.evaluates([])
        dist.barrier()

    assert_fact(start(job, 2, run=["--stall-after=6"]).finding("absent", [1]), "working", doing="computing")


def test_polling_retrying_and_spinning_are_no_work(start, tmp_path):
    job = start(late_by_turns, 2, run=["--stall-after=4"], names=NO_WORK)
    for index, name in enumerate(NO_WORK):
        job.wait_for(lambda count=index + 1: job.stderr.count("HUNG for") == count or "SLOW" in job.stderr)
        assert "SLOW" not in job.stderr, (name, job.stderr)
        (tmp_path / name).touch()
    assert job.wait() == 0, job.stderr


def test_work_that_stops_becomes_a_hang(start, tmp_path):
    def job(rank):
        steps(4)
        if rank == 1:
            late_work.saves_to_a_slow_disk(until_file_exists("disk-fails"))
            time.sleep(140)
        dist.barrier()

    running = start(job, 2, run=["--stall-after=3"])
    assert diagnosis_of_turn(running, 0).state == "slow"
    (tmp_path / "disk-fails").touch()
    diagnosis = diagnosis_of_turn(running, 1)
    assert diagnosis.state == "hung" and "working" not in codes(sole_finding(diagnosis, "absent", [1]))


@pytest.mark.parametrize(("source", "flags"), [("busy_after", ["--busy-after=8"]), ("torch", [])])
def test_endless_work_becomes_a_hang_at_its_limit(start, source, flags):
    def job(rank, timeout_s):
        import datetime

        group = dist.new_group(timeout=datetime.timedelta(seconds=timeout_s))
        for step in range(5):
            if (rank, step) == (1, 4):
                late_work.saves_to_a_slow_disk([])
            dist.all_reduce(torch.ones(4), group=group)

    running = start(job, 2, run=["--stall-after=3", *flags], timeout_s=21 if source == "torch" else 600)
    running.wait_for(lambda: "HUNG" in running.stderr)
    finding = sole_finding(diagnose(read_bundle(running.bundles[-1])), "absent", [1])
    assert_fact(finding, "work_limit", source=source, is_reached=True)
    assert_fact(finding, "working", doing="writing")


def test_rank_that_polls_for_the_result_of_a_working_rank_is_not_blamed(start, tmp_path):
    def job(rank):
        steps(4)
        if rank == 0:
            late_work.saves_to_a_slow_disk(until_file_exists("enough"))
            Path("saved").touch()
        while rank == 1 and not os.path.exists("saved"):
            time.sleep(1.5)
        dist.barrier()

    running = start(job, 3, run=["--stall-after=4", "--on-hang=kill"])
    assert sole_finding(diagnosis := running.diagnosis(), "absent", [0]) and diagnosis.state == "slow"
    (tmp_path / "enough").touch()
    assert running.wait() == 0 and "HUNG" not in running.stderr, running.stderr


def test_attach_finds_the_work_of_a_job_that_has_no_agent(start):
    def job(rank):
        steps(4)
        ready(rank)
        if rank == 1:
            late_work.saves_to_a_slow_disk([])
        dist.barrier()

    diagnosis, _ = start(job, 2, run=None).attach()
    assert diagnosis.state == "slow"
    assert_fact(sole_finding(diagnosis, "absent", [1]), "working", doing="writing")


def test_wait_on_a_background_thread_is_a_remark_until_the_main_work_stops(start, tmp_path):
    def job(rank):
        saves, stop = dist.new_group(), until_file_exists("training-ends")
        if rank == 0:
            threading.Thread(target=dist.barrier, args=(saves,), daemon=True).start()
        while not (stopping := torch.tensor([len(stop)]), dist.all_reduce(stopping))[0]:
            time.sleep(0.05)
        time.sleep(140)

    running = start(job, 2, run=["--stall-after=3"])
    running.wait_for(lambda: "hangdoctor:" in running.stderr)
    assert "background thread" in running.stderr and not running.bundles
    (tmp_path / "training-ends").touch()
    assert running.finding("absent", [1]).operations[0].name == "barrier"
