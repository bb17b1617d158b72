"""A real job for each kind of finding. test_healthy_jobs.py has their look-alikes."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from queue import Queue

import pytest
import torch
import torch.distributed as dist
from support.facts import assert_fact
from support.in_job import steps
from support.jobs import lines, needs


def test_absent_rank_is_told_from_its_victims_on_another_group(start):
    def job(rank):
        tp = [dist.new_group(pair, group_desc="tp") for pair in ([0, 1], [2, 3])][rank // 2]
        for step in range(9):
            if (rank, step) == (3, 5):
                time.sleep(600)  # culprit
            dist.all_reduce(torch.ones(16, 8, dtype=torch.bfloat16), group=tp)
            dist.all_reduce(torch.ones(4))

    job = start(job, 4)
    finding = job.finding("absent", [3])
    assert job.diagnosis().state == "hung"
    assert (finding.confidence, finding.waiting, lines(finding)) == ("likely", [0, 1, 2], {job.line()})
    assert [(op.name, op.group, op.seq, op.ranks) for op in finding.operations] == [
        ("all_reduce", "tp", 6, [2]),
        ("all_reduce", "default", 6, [0, 1]),
    ]
    job.wait_for(lambda: str(job.bundles[0]) in job.stderr)
    assert 'rank 3 never called all_reduce #6 on group "tp" (ranks 2-3)' in job.stderr
    assert "rank 3" not in job.stdout and "hangdoctor" not in job.stdout  # gloo itself prints there in torch 2.8
    assert job.process.poll() is None


def test_rank_that_holds_the_gil_is_absent_and_not_frozen(start):
    def job(rank):
        steps(4)
        if rank == 1:
            re.match(r"(a+)+$", "a" * 60 + "b")  # culprit
        steps(1)

    job = start(job, 2)
    finding = job.finding("absent", [1])
    assert_fact(finding, "holds_gil", who={"ranks": [1]})
    assert lines(finding) == {job.line()}


def test_threads_that_compete_for_the_gil_are_not_said_to_hold_it_in_native_code(start):
    def job(rank):
        def spin():
            released.wait()
            while True:
                pass

        steps(4)
        if rank == 1:
            released = threading.Event()
            for _ in range(40):
                threading.Thread(target=spin, daemon=True).start()
            sys.setswitchinterval(0.02)  # the agent's thread then waits for seconds
            released.set()
            time.sleep(600)
        steps(1)

    finding = start(job, 2, run=["--stall-after=2", "--busy-after=2"]).finding("absent", [1])
    assert not any(fact["code"] == "holds_gil" and fact["is_confirmed"] for fact in finding.facts)


def test_workers_parked_behind_a_source_that_is_stuck_on_a_lock(start):
    def job(rank):
        lock = threading.Lock()
        for step in range(9):
            if rank == 0 and step >= 4:
                lock.acquire()  # culprit
            dist.broadcast(torch.ones(1), src=0)
            steps(1)

    job = start(job)
    assert lines(job.finding("absent", [0])) == {job.line()}


def test_worker_back_at_its_queue_is_not_idle_while_peers_reduce(start):
    def job(rank):
        steps(4)
        if rank == 2:
            Queue().get()  # culprit
        steps(1)

    job = start(job)
    finding = job.finding("absent", [2])
    assert lines(finding) == {job.line()}
    assert_fact(finding, "left_step", who={"ranks": [2]})


def test_thread_that_died_is_named(start):
    def job(rank):
        steps(4)
        if rank == 1:
            threading.Thread(target=lambda: {}["batch"], name="feeder").start()
            threading.Event().wait()
        steps(1)

    finding = start(job, 2).finding("absent", [1])
    assert_fact(finding, "thread_died", thread="feeder", error={"type": "KeyError", "message": "'batch'"})


@pytest.mark.parametrize(
    ("odd", "aspect", "call"),
    [
        ("operation", "operation", {"name": "barrier"}),
        ("dtype", "dtype", {"tensors": {"dtype": "int32", "shape": [4]}}),
        ("size", "size", {"tensors": {"dtype": "float32", "shape": [5]}}),
        ("root", "root", {"peer": 2}),
        ("op", "reduce op", {"reduce_op": "MAX"}),
    ],
    ids=["operation", "dtype", "size", "root", "op"],
)
def test_mismatch_is_reported_long_before_the_threshold(start, odd, aspect, call):
    def job(rank, odd):
        steps(3)
        odd = odd if rank == 1 else odd.upper()
        tensor = torch.ones(5 if odd == "size" else 4, dtype=torch.int32 if odd == "dtype" else torch.float32)
        if odd.lower() == "root":
            dist.broadcast(tensor, src=2 if odd == "root" else 0)
        elif odd == "operation":
            dist.barrier()
        else:
            dist.all_reduce(tensor, dist.ReduceOp.MAX if odd == "op" else dist.ReduceOp.SUM)
        steps(1)

    finding = start(job, run=["--stall-after=1000"], odd=odd).finding("mismatch", [1])
    sides = [{"who": {"ranks": [1]}, "call": call}, {"who": {"ranks": [0, 2]}}]
    assert_fact(finding, "calls_differ", aspect=aspect, sides=sides)
    assert finding.operations[0].seq == 4


def test_tie_blames_nobody(start):
    def job(rank):
        [dist.barrier, lambda: dist.all_reduce(torch.ones(4))][rank]()

    finding = start(job, 2).finding("mismatch", [])
    assert_fact(finding, "tie", reason="no_majority")
    assert {location.rank for location in finding.locations} == {0, 1}


def test_send_that_is_larger_than_its_receive(start):
    def job(rank):
        for step in range(6):
            if rank == 0:
                dist.send(torch.ones(9 if step == 5 else 4), 1)
            else:
                dist.recv(torch.ones(4), 0)
        dist.barrier()

    finding, sent = start(job, 2).finding("mismatch", [0]), {"tensors": {"dtype": "float32", "shape": [9]}}
    assert_fact(finding, "send_does_not_fit", sender=0, send=sent, receiver=1)


def test_frozen_rank(start):
    def job(rank):
        steps(4)
        if rank == 0:
            signal.raise_signal(signal.SIGSTOP)  # culprit
        steps(1)

    job = start(job)
    finding = job.finding("frozen", [0])
    assert_fact(finding, "stopped", who={"ranks": [0]}, by="a signal")
    assert finding.waiting == [1, 2]


def test_deadlock_of_sends_blames_nobody(start):
    def job(rank):
        dist.send(torch.ones(4), (rank + 1) % 3)
        dist.recv(torch.ones(4), (rank - 1) % 3)

    assert_fact(start(job).finding("deadlock", []), "wait_cycle", operations=["send"], tags_differ=False)


def test_deadlock_across_groups_blames_the_rank_that_changed_its_order(start):
    def job(rank):
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        for step in range(9):
            for group in groups[::-1] if (rank, step) == (1, 6) else groups:
                dist.all_reduce(torch.ones(4), group=group)

    assert start(job, 2).finding("deadlock", [1]).operations[0].seq == 7


def test_rank_that_is_blocked_before_init(start):
    def job(rank):
        if rank == 2:
            time.sleep(600)  # culprit
        dist.init_process_group("gloo")

    job = start(job, init=False)
    finding = job.finding("init", [2])
    assert lines(finding) == {job.line()} and finding.operations[0].name == "init_process_group"
    assert finding.confidence == "likely"  # it may only be late


def test_ranks_that_disagree_on_the_world_size(start):
    def job(rank):
        dist.init_process_group("gloo", rank=rank, world_size=4 if rank == 0 else 3)

    assert_fact(start(job, init=False).finding("init", [0]), "rendezvous_differs", argument="world size")


def test_store_whose_port_is_in_use(start):
    def job(rank, port):
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)

    with socket.create_server(("127.0.0.1", 0)) as earlier_job:
        finding = start(job, 2, init=False, port=earlier_job.getsockname()[1]).finding("init", [])
    assert_fact(finding, "never_finished", port_in_use=True)


def test_new_group_that_one_rank_leaves_out(start):
    def job(rank):
        if rank != 2:
            dist.new_group([0, 1])
        dist.barrier(dist.new_group([0, 1, 2]))  # culprit

    job = start(job)
    assert lines(job.finding("init", [2])) == {job.line()}


def test_transport_when_the_network_goes_down(start):
    def job(rank):
        steps(4)
        time.sleep(0.5)
        if rank == 0:
            subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
            open("down", "w").close()
        while not os.path.exists("down"):
            time.sleep(0.05)
        steps(1)

    own_network = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    needs(*own_network, "true")
    assert start(job, prefix=own_network).finding("transport", []).waiting == [0, 1, 2]


def test_undecided_when_the_missing_rank_has_no_journal(start):
    def job():
        program = (
            "import time, torch, torch.distributed as dist, sys;"
            "dist.init_process_group('gloo', 'file://' + sys.argv[1], rank=int(sys.argv[2]), world_size=2);"
            "time.sleep(100 * dist.get_rank()); dist.all_reduce(torch.ones(1))"
        )
        command = [sys.executable, "-c", program, os.path.abspath("store")]
        subprocess.Popen([*command, "1"], env={**os.environ, "HANGDOCTOR": "0"})
        subprocess.run([*command, "0"])

    job = start(job, launcher=None)
    assert_fact(job.finding("undecided", []), "waits_for_unknown", unseen=[1])


def test_timeout_of_the_job_itself_blames_the_late_rank_and_not_the_first_to_die(start):
    def job(rank):
        group = dist.new_group(timeout=timedelta(seconds=3))
        if rank == 1:
            time.sleep(600)
        dist.all_reduce(torch.ones(4), group=group)

    start(job, launcher="torchrun", run=["--stall-after=1000"]).finding("absent", [1])


def test_driver_that_went_back_to_its_queue_between_header_and_payload(start):
    def job(rank):
        requests = Queue()
        for request in range(5):
            requests.put(request)
        while True:
            request = None if rank else requests.get()  # culprit
            dist.broadcast(torch.ones(1), src=0)
            if request != 4:
                dist.broadcast(torch.ones(9), src=0)
                steps(1)

    job = start(job, 2)
    assert lines(job.finding("absent", [0])) == {job.line()}


def test_majority_in_a_handler_is_not_blamed_for_the_rank_that_left_it(start):
    def job(rank):
        try:
            raise MemoryError
        except MemoryError:
            if rank != 1:
                dist.barrier()
        steps(1)

    start(job).finding("mismatch", [])


def test_tags_that_differ(start):
    def job(rank):
        dist.recv(torch.ones(1), 0, tag=6) if rank else dist.send(torch.ones(1), 1, tag=5)

    assert_fact(start(job, 2).finding("deadlock", []), "tags_differ", sender=0, send_tag=5, receiver=1, receive_tag=6)


def test_groups_of_one_name_that_may_connect_to_each_other(start):
    def job(rank):
        if rank < 2:
            dist.all_reduce(torch.ones(4), group=dist.new_group([0, 1]))
        second = dist.new_group([1, 2])
        if rank:
            dist.all_reduce(torch.ones(4), group=second)
        dist.barrier()

    start(job).finding("init", [2])
