"""Waits that are not collectives, steps that stop with no rank in a collective, and ranks that hang at exit."""

import http.server
import multiprocessing
import os
import queue
import signal
import threading
import time
import urllib.request

import pytest
import torch
import torch.distributed as dist
from support.facts import assert_fact, job_place
from support.in_job import steps
from support.jobs import sole_finding


def shared_store():
    return dist.FileStore("store", -1)


def test_ranks_that_wait_in_the_store_for_a_stuck_rank_are_victims(start):
    def job(rank):
        store = shared_store()
        for step in range(8):
            if (rank, step) == (2, 4):
                time.sleep(140)
            store.set(f"done/{step}/{rank}", "1")
            store.wait([f"done/{step}/{peer}" for peer in range(3)])

    finding = start(job, 3).finding("absent", [2])
    assert (finding.waiting, finding.confidence) == ([0, 1], "likely")
    assert_fact(finding, "waits_in_store", who={"ranks": [0]}, keys=["done/4/0", "done/4/1", "done/4/2"])


def test_rank_that_polls_the_store_is_a_victim_too(start):
    def job(rank):
        store = shared_store()
        steps(4)
        if rank == 2:
            time.sleep(140)
        while rank == 1 and not store.check(["ready"]):
            time.sleep(0.1)
        dist.barrier()

    assert start(job, 3).finding("absent", [2]).waiting == [0, 1]


def test_key_under_another_prefix_is_shown(start):
    def job(rank):
        store = dist.PrefixStore(f"run{rank}", shared_store())
        steps(4)
        store.set(f"address/{rank}", "1")
        store.get(f"address/{1 - rank}")

    finding = start(job, 2).finding("stall", [])
    assert_fact(finding, "key_written_elsewhere", key="address/1", waiter=0, writer=1)


@pytest.mark.parametrize(("fault", "culprit"), [("write is skipped", 0), ("key is wrong", 2)])
def test_rank_that_leaves_the_usual_exchange_is_blamed(start, fault, culprit):
    def job(rank, fault):
        store = shared_store()
        for step in range(8):
            if rank == 0 and (fault, step) != ("write is skipped", 5):
                store.set(f"length/{step}", "1")
            if rank:
                store.get(f"length/{float(step) if (fault, step, rank) == ('key is wrong', 5, 2) else step}")
            steps(1)

    assert start(job, 4, fault=fault).finding("absent", [culprit]).waiting == sorted({0, 1, 2, 3} - {culprit})


def test_workers_that_wait_in_the_store_for_an_idle_driver_stay_idle(start):
    def job(rank):
        store, requests = shared_store(), queue.Queue()
        for delay_s in (0, 0.1, 0.2, 0.3, 8):
            threading.Timer(delay_s, requests.put, ["prompt"]).start()
        for step in range(5):
            store.get(f"command/{step}") if rank else store.set(f"command/{step}", requests.get())
            steps(1)

    start(job, 3).assert_healthy()


def serve(answer):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer()
            self.send_response(200)
            self.end_headers()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    shared_store().set("port", str(server.server_port))
    threading.Thread(target=server.serve_forever, daemon=True).start()


def calls_an_engine(rank, engine_works):
    def answer():
        until = time.monotonic() + 8
        while engine_works and time.monotonic() < until:
            torch.ones(200, 200) @ torch.ones(200, 200)
        time.sleep(0 if engine_works else 140)

    trainers, done = dist.new_group([0, 1]), queue.Queue()
    if rank == 2:
        serve(lambda: (answer(), threading.Timer(0.5, done.put, [1]).start()))
        done.get()
        return
    port = int(shared_store().get("port"))
    for step in range(5):
        if (rank, step) == (0, 4):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}")
        dist.all_reduce(torch.ones(4), group=trainers)


def test_rank_that_waits_for_the_answer_of_a_stuck_rank_is_a_victim(start):
    finding = start(calls_an_engine, 3, engine_works=False).finding("absent", [2])
    assert finding.waiting == [0, 1]
    assert_fact(finding, "waits_on_connection", rank=0, peer=2, connection="HTTP request")
    assert_fact(finding, "handles_request", place=job_place("answer"))


def test_request_to_a_working_rank_is_no_hang(start):
    job = start(calls_an_engine, 3, run=["--stall-after=3", "--on-hang=kill"], engine_works=True)
    assert job.wait() == 0 and "HUNG" not in job.stderr, job.stderr


def feed(batches, dies):
    for step in range(8):
        if dies and step == 4:
            time.sleep(0.5)  # for the queue's thread to send what it has
            os.kill(os.getpid(), signal.SIGKILL)
        batches.put(step)


@pytest.mark.parametrize(("dying", "kind"), [([1], "absent"), ([0, 1], "stall")])
def test_dead_helper_is_named(start, dying, kind):
    def job(rank, dying):
        context = multiprocessing.get_context("fork")
        context.Process(target=feed, args=(batches := context.Queue(), rank in dying)).start()
        for _ in range(8):
            batches.get()
            steps(1)

    assert_fact(start(job, 2, dying=dying).finding(kind, dying), "helper_ended", target="feed", signal="SIGKILL")


def score(sample):
    if sample == 3:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)


def test_killed_worker_of_a_pool_is_named(start):
    def job(rank):
        steps(4)
        multiprocessing.get_context("fork").Pool(2).map(score, range(8))

    assert_fact(start(job, 1).finding("stall", [0]), "helper_ended", target="worker")


class Samples:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(140 if index == 20 else 0)
        return torch.ones(4)


def test_stuck_loaders_are_shown_with_their_workers(start):
    def job(rank):
        for batch in torch.utils.data.DataLoader(Samples(), num_workers=1):
            dist.all_reduce(batch)

    finding = start(job, 2).finding("stall", [0, 1])
    assert_fact(finding, "steps_stopped", holdup="loader")
    assert_fact(finding, "child_at", place=job_place("__getitem__"))


class RemoteSamples(Samples):
    def __getitem__(self, index):
        time.sleep(0.07)
        return torch.ones(4)


def test_slow_loops_with_no_collective_are_no_hang(start):
    def job(rank):
        store, context = shared_store(), multiprocessing.get_context("fork")
        store.set("version", "1")
        steps(4)
        list(torch.utils.data.DataLoader(RemoteSamples(), num_workers=1))
        steps(1)
        until = time.monotonic() + 7
        while time.monotonic() < until:
            store.get("version")
            time.sleep(0.2)
        steps(1)
        (sandbox := context.Process(target=os._exit, args=(1,))).start()
        sandbox.join()
        with context.Pool(1) as judges:
            list(judges.imap(time.sleep, [0.5] * 14))

    start(job, 2).assert_healthy()


def test_server_whose_front_end_thread_writes_to_the_store_stays_idle(start):
    def job(rank):
        store, requests = shared_store(), queue.Queue()
        for delay_s in (0, 0.1, 0.2, 0.3, 8):
            threading.Timer(delay_s, requests.put, ["prompt"]).start()
        if rank == 0:
            own = shared_store()
            threading.Thread(target=lambda: [own.set(f"request/{n}", requests.get()) for n in range(5)]).start()
        for step in range(5):
            store.get(f"request/{step}")
            steps(1)

    start(job, 2).assert_healthy()


def test_long_poll_stays_idle(start):
    def job(rank):
        steps(4)
        if rank == 0:
            work, done = queue.Queue(), queue.Queue()
            serve(work.get)
            threading.Timer(8, work.put, [1]).start()
            threading.Timer(9, done.put, [1]).start()
            done.get()
        else:
            port = int(shared_store().get("port"))
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}")
        steps(1)

    start(job, 2).assert_healthy()


def test_pause_of_all_ranks_is_no_hang(start):
    def job(rank):
        for step in range(8):
            steps(1)
            time.sleep(6 if step == 5 else 0)

    start(job, 2).assert_healthy()


def test_rank_that_cannot_exit_is_named(start):
    def job(rank):
        global unread
        steps(4)
        unread = multiprocessing.Queue()
        unread.put(bytes(1 << 20 if rank == 1 else 1))

    diagnosis = start(job, 3, launcher="torchrun").diagnosis()
    assert_fact(sole_finding(diagnosis, "stall", [1]), "stuck_at_exit", finished=[0, 2], waits_for="queue")
