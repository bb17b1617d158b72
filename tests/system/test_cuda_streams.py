"""Stream markers and CUDA graphs: the real agent, against a stand-in for libcuda."""

import os
import re
import threading
import time
import zipfile
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from support.cuda_gdb_stand_in import KERNEL, CudaGdb
from support.cuda_library import HEADER, NATIVE
from support.cuda_stand_in import Device, InsideCalls, join_on_device, tapped_all_reduce
from support.facts import assert_fact, codes
from support.in_job import ready
from support.jobs import attach, lines, needs, sole_finding
from support.journal_damage import OwnJournal
from support.out_of_sight import out_of_sight, wait_for_coordinator
from support.ring import overwrite_ring

import hangdoctor
from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.journal import layout
from hangdoctor.model.code import Frame, Stack
from hangdoctor.model.operations import UNNAMED
from hangdoctor.model.streams import FATAL_ERRORS


@pytest.fixture
def launch(start, libcuda):
    def launch(job, ranks=3, env=None, **options):
        return start(job, ranks, env={"STAND_IN_LIBCUDA": str(libcuda), **(env or {})}, **options)

    return launch


def test_constants_are_those_of_nvidias_header():
    pairs = r"\b(CU(?:DA)?_[A-Z_]+) *= *(\w+)"
    theirs = dict(re.findall(pairs, HEADER.read_text()))
    ours = {name: int(value) for name, value in re.findall(pairs, (NATIVE / "cuda_driver.h").read_text())}
    ours |= {name: code for code, name in FATAL_ERRORS.items()}
    assert len(ours) == 5 + len(FATAL_ERRORS) and ours == {name: int(theirs[name], 0) for name in ours}


def spins_on(rank, guilty, ranks=3, **faults):
    device = Device(rank)
    tp = device.group("tp", range(ranks))
    for step in range(30):
        device.compute(spins=rank in guilty and step == 11)
        device.all_reduce(tp)
    for name, value in faults.items() if rank == 1 else ():
        device[name] = value
    device.synchronize()


def all_reduce_at(seq, **origin):
    return {"kind": "operation", "call": {"name": "all_reduce", "seq": seq, **origin}}


def test_kernel_that_never_ends(launch):
    job = launch(spins_on, guilty=[1])
    finding = job.finding("device", [1])
    done, stuck = (all_reduce_at(seq, origin="plugin", via="pynccl") for seq in (11, 12))
    position = {"where": "between", "previous": done, "next": stuck, "in_compute": True}
    assert_fact(finding, "device_stuck", position=position)
    assert_fact(finding, "stream_stalled", who={"ranks": [0, 2]}, position={"where": "inside", "next": stuck})
    assert finding.waiting == [0, 2] and finding.operations[0].seq == 12
    assert job.snapshot().ranks[1].gpus == ["GPU-22222222-2222-2222-2222-222222222222"]
    sole_finding(attach(job.folder, job.process.pid)[0], "device", [1])
    snapshot = job.snapshot()
    snapshot.ranks[0].streams[0].error = 226  # as when a peer's memory has gone
    assert_fact(
        sole_finding(diagnose(snapshot), "device", [1]), "cuda_error", who={"ranks": [0]}, name="CUDA_ERROR_CONTAINED"
    )
    snapshot.ranks[0].world_size = 16  # its kernel may wait for another node
    sole_finding(diagnose(snapshot), "device", [])


def test_cuda_gdb_names_the_kernel_of_the_culprit_only(launch, tmp_path):
    needs("gdb", "--version")
    debugger = CudaGdb(tmp_path)
    flags = ["--stall-after=2", "--cuda-gdb", "--on-hang-exec=touch reported"]
    job = launch(spins_on, guilty=[1], run=flags, env={"PATH": debugger.path})
    job.wait_for((tmp_path / "reported").exists)
    assert_fact(job.finding("device", [1]), "kernels_running", who={"ranks": [1]}, kernels=[{"name": KERNEL}])
    assert len(debugger.attached_debuggers) == 1 and "spin<float," in job.stderr
    culprit = psutil.Process(job.snapshot().ranks[1].pid)
    assert culprit.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)


def test_attach_asks_cuda_gdb_unless_it_may_not_pause(launch, tmp_path):
    needs("gdb", "--version")
    job, env = launch(spins_on, guilty=[1]), {"PATH": CudaGdb(tmp_path).path, "HANGDOCTOR_CUDA_GDB": "1"}
    job.finding("device", [1])
    finding = sole_finding(attach(job.folder, job.process.pid, "--no-pause", env=env)[0], "device", [1])
    assert "kernels_running" not in codes(finding)
    finding = sole_finding(attach(job.folder, job.process.pid, env=env)[0], "device", [1])
    assert_fact(finding, "kernels_running", kernels=[{"name": KERNEL}])


@pytest.mark.parametrize("slow_part", ["device", "host"])
def test_straggler_is_the_rank_whose_device_arrives_last(launch, slow_part):
    def job(rank, slow_part):
        device = Device(rank)
        tp = device.group("tp", range(2))
        for _ in range(20):
            device.compute(spins=rank == 1 or slow_part == "host")
            kernel = threading.Timer(0.5, device.__setitem__, ("kernels_spin", 0))
            kernel.start()
            time.sleep(0.3 * (rank == 1 and slow_part == "host"))  # while every GPU is still busy
            device.all_reduce(tp)
            device.synchronize()
            kernel.join()
        ready(rank)

    diagnosis, snapshot = launch(job, 2, slow_part=slow_part, park=True, run=["--stall-after=100"]).attach()
    assert all(op.reached_ms and op.ended_ms for rank in snapshot.ranks for op in rank.operations)
    assert [(f.kind, f.culprits) for f in diagnosis.findings] == [("straggler", [1])] * (slow_part == "device")


def test_two_stopped_devices_may_wait_for_each_other(launch):
    assert_fact(launch(spins_on, guilty=[0, 2]).finding("device", []), "tie", reason="kernel_may_wait")


def test_error_of_the_driver_names_its_rank(launch):
    finding = launch(spins_on, guilty=[1], sticky_error=214).finding("device", [1])
    assert_fact(finding, "cuda_error", who={"ranks": [1]}, name="CUDA_ERROR_ECC_UNCORRECTABLE")


def test_query_that_never_returns_is_evidence_and_the_heartbeat_goes_on(launch):
    job = launch(spins_on, guilty=[1], queries_block=1)
    assert_fact(job.finding("device", []), "driver_query_blocked", who={"ranks": [1]})
    rank = job.snapshot().ranks[1]
    assert rank.heartbeat_ns > rank.streams[0].query_ns + 10**9 and not rank.gil_held and rank.stacks


def test_host_that_is_absent_is_no_fault_of_a_device(launch):
    def job(rank):
        device = Device(rank)
        tp = device.group("tp", range(3))
        for step in range(900):  # more than there are markers for
            if (rank, step) == (2, 5):
                time.sleep(999)  # culprit
            device.all_reduce(tp)
        device.synchronize()

    job = launch(job)
    finding = job.finding("absent", [2])
    assert finding.operations[0].seq == 6 and lines(finding) == {job.line()}


@pytest.mark.parametrize("way", ["phases", "heartbeats", "listener", "grouped"])
def test_markers_hide_no_absent_rank(launch, way):
    def job(rank, way):
        device = Device(rank)
        tp, side = device.group("tp", range(2)), device.group("side", range(2))

        def beat():
            device.all_reduce(side)
            device.synchronize()
            time.sleep(0.3)

        if way == "heartbeats" or (way, rank) == ("listener", 1):
            device.in_thread(beat if way == "heartbeats" else lambda: device.receive(side))
            time.sleep(0.5)
        for step in range(9):
            while (rank, step) == (1, 5):
                with hangdoctor.phase("fetch"):
                    time.sleep(0.3 if way == "phases" else 999)
            if way == "grouped":
                with tp.call("all_reduce", marked=False):
                    pass
                device.driver.launch_collective(0, 0, 0b11, 4)
            else:
                device.all_reduce(tp)
        device.synchronize()

    launch(job, 2, way=way).finding("absent", [1])


@pytest.mark.parametrize("reason", ["listener", "budget"])
def test_stream_that_has_a_reason_to_stand_still(launch, reason):
    def job(rank, reason):
        device = Device(rank)
        tp, side = device.group("tp", range(2)), device.group("side", range(2))
        if (reason, rank) == ("listener", 1):
            device.in_thread(lambda: device.receive(side))
        if (reason, rank) == ("budget", 1):
            with hangdoctor.phase("compile", timeout=600):
                time.sleep(7)
        for _ in range(70 if reason == "listener" else 1):
            device.driver.launch_collective(0, 3, 0b11, 4)  # no plugin records this one
            device.all_reduce(tp)
            device.synchronize()
            time.sleep(0.1)

    job = launch(job, 2, park=True, run=["--stall-after=3"], reason=reason)
    assert job.results() == [None] * 2 and not job.bundles, job.stderr


def test_broadcast_that_never_arrives_may_be_a_links_fault(launch):
    def job(rank):
        device = Device(rank)
        tp = device.group("tp", range(2))
        with tp.call("broadcast", peer=0):
            if rank:
                device.driver.launch_collective(0, 3, 0b11, 4)
        device.all_reduce(tp)
        device.synchronize()

    assert [finding.culprits for finding in launch(job, 2).diagnosis().findings] == [[]]


def test_device_that_waits_unseen_for_an_absent_host_is_not_blamed(launch):
    def job(rank):
        device = Device(rank)
        tp = device.group("tp", range(2))
        device.all_reduce(tp)
        time.sleep(999 * rank)
        device.driver.launch_collective(0, 3, 0b11, 4)  # no plugin records this one
        device.all_reduce(tp)
        device.synchronize()

    launch(job, 2).finding("device", [])


def test_groups_in_different_orders_on_one_stream(launch):
    def job(rank):
        device = Device(rank)
        groups = [device.group(name, range(2)) for name in ("tp", "ep")]
        for step in range(9):
            for group in groups[:: -1 if (rank, step) == (1, 6) else 1]:
                device.all_reduce(group)
        device.synchronize()

    (finding,) = launch(job, 2).diagnosis().findings
    assert finding.kind == "deadlock" and finding.culprits in ([], [1])


def test_one_process_whose_step_never_ends_on_the_device(launch):
    def job():
        device = Device(0)
        for step in range(5):
            with hangdoctor.phase("decode"):
                device.compute(spins=step == 4)
            device.synchronize()
            hangdoctor.progress(1, pending=2)

    finding = launch(job, 1, launcher=None).finding("device", [0])
    assert_fact(finding, "device_stuck", position={"in_compute": True})
    assert finding.figures["pending"] == 2


@pytest.mark.parametrize("returns_work", [True, False])
def test_through_torch_distributed(launch, returns_work):
    def job(rank, returns_work):
        def launch_kernel():
            device.driver.launch_collective(0, 0, 0b111, 4)

        def with_work(tensors):
            with InsideCalls(launch_kernel):
                dist.Work.wait(dist.all_reduce(tensors[0], async_op=True))  # culprit True

        device = Device(rank)
        join_on_device()
        all_reduce = with_work if returns_work else tapped_all_reduce(launch_kernel)
        for step in range(20):
            device.compute(spins=(rank, step) == (2, 7))
            all_reduce([torch.ones(4)])  # culprit False
        device.synchronize()

    job = launch(job, init=False, returns_work=returns_work)
    finding = job.finding("device", [2])
    position = {"where": "between", "previous": all_reduce_at(7, origin=""), "next": all_reduce_at(8, origin="")}
    assert_fact(finding, "device_stuck", position=position)
    assert lines(finding) == {job.line(f"culprit {returns_work}")}


def test_host_far_ahead_of_a_slow_device_is_healthy(launch):
    def job(rank):
        device = Device(rank)
        tp = device.group("tp", range(2))
        for step in range(3000):
            device.stream = step // 250  # more streams than the journal has room for
            device.all_reduce(tp)
            if step % 250 == 249:
                device.synchronize()
        assert device["events_made"] <= 8 * 512 and device["queries"] and not device["violations"]
        assert device.driver.thread_mode() == 0

    launch(job, 2, run=["--stall-after=5"]).assert_healthy()


def test_thread_that_never_used_cuda_is_left_without_a_context(launch):
    def job():
        device = Device(0)
        (thread := threading.Thread(target=hangdoctor.progress)).start()
        thread.join()
        assert not device["events_made"] and not device["violations"]
        hangdoctor.progress()
        assert device["events_made"] == (0 if "HANGDOCTOR_MARKERS" in os.environ else 1)
        if not os.fork():
            hangdoctor.progress()
            os._exit(device["events_made"] > 1)
        assert os.wait()[1] == 0
        device.compute(spins=True)
        hangdoctor.progress()  # still being queried as the process exits

    patient = {"launcher": None, "run": ["--stall-after=1000"]}  # a slow exit beside that kernel would be a hang
    launch(job, 1, **patient).assert_healthy()
    launch(job, 1, **patient, env={"HANGDOCTOR_MARKERS": "0"}).assert_healthy()


def test_record_that_blocks_leaves_other_threads_running(launch):
    def job():
        device = Device(0)
        device["records_block"] = 1
        threading.Timer(0.5, device.__setitem__, ["records_block", 0]).start()
        hangdoctor.progress()
        assert not device["records_block"]

    launch(job, 1, launcher=None).assert_healthy()


def test_capture_is_not_disturbed_and_is_no_execution(launch):
    def job(rank):
        device = Device(rank)
        tp = device.group("tp", range(2))

        def step(pause_s=0.0):
            with hangdoctor.phase("decode"):
                device.all_reduce(tp)
                time.sleep(pause_s)
                device.all_reduce(tp, 8)

        device.stream = 1
        device.compute(spins=True)
        hangdoctor.progress()  # its marker is queried throughout
        device.stream = 0
        graph = device.capture(lambda: step(0.3))
        device.driver.begin_capture(0, 9)  # one that torch knows nothing of
        hangdoctor.progress()
        queries = device["queries"]
        while device["queries"] == queries:
            time.sleep(0.05)
        device.driver.end_capture()
        device["kernels_spin"] = 0
        for number in range(6):
            graph.replay() if rank or number % 2 else step()
        device.all_reduce(tp)
        device.synchronize()
        return device["violations"], device["capture_spoilt"]

    job = launch(job, 2, park=True, run=["--stall-after=30"])
    assert job.results() == [[0, 0]] * 2
    for rank, process in enumerate(job.histories()):
        assert [(op.seq, op.inputs[0].shape) for op in process.operations] == [
            (seq, (4 if seq % 2 else 8,)) for seq in range(1, 14)
        ]
        assert [(graph.replays, len(graph.operations)) for graph in process.graphs] == [(6 if rank else 3, 2)]
    assert not job.bundles


def replays(rank, fault):
    device = Device(rank)
    tp = device.group("tp", range(3))

    def step(size):
        for _ in range(40):
            device.compute()
            device.all_reduce(tp, size)

    graphs = [device.capture(lambda size=size: step(size)) for size in (8, 16)]
    for number in range(150):
        is_odd = (rank, number) == (1, 4)
        if is_odd and fault == "absent":
            time.sleep(999)
        if is_odd and fault == "before":
            device.compute(spins=True)
        if is_odd and fault == "inside":
            device.synchronize()
            device["kernels_spin"] = 1
        graphs[is_odd and fault == "other graph"].replay()  # culprit
    device.synchronize()


def replay(number, graph):
    return {"kind": "replay", "replay": number, "graph": graph}


AMONG_REPLAYS = {
    "absent": ("part_of_replay", {"ranks": [0, 2], "replay": {"work": replay(5, 1)}}),
    "other graph": ("part_of_replay", {"ranks": [1], "replay": {"work": replay(1, 2)}}),
    "before": ("device_stuck", {"position": {"where": "between", "previous": replay(4, 1), "next": replay(5, 1)}}),
    "inside": ("stream_stalled", {"who": {"ranks": [0, 1, 2]}, "position": {"where": "inside", "next": replay(5, 1)}}),
}


@pytest.mark.parametrize(
    ("fault", "kind", "culprits"),
    [
        ("absent", "absent", [1]),
        ("other graph", "mismatch", [1]),
        ("before", "device", [1]),
        ("inside", "undecided", []),
    ],
)
def test_hang_among_replays(launch, fault, kind, culprits):
    finding = launch(replays, fault=fault).finding(kind, culprits)
    code, fields = AMONG_REPLAYS[fault]
    assert_fact(finding, code, **fields)
    call = {"name": "all_reduce", "group": "tp", "tensors": {"dtype": "float32", "shape": [8], "count": 1}}
    assert_fact(finding, "part_of_replay", replay={"contents": [{"count": 40, "call": call}]})
    assert finding.operations[0].seq == 161


def test_replays_count_in_the_flight_recorders_positions(launch):
    def job(rank):
        device = Device(rank)
        join_on_device(real=True)
        graph = device.capture(lambda: dist.all_reduce(torch.ones(4)))  # gloo numbers and records it, as NCCL may
        for _ in range(3):
            graph.replay()
            graph.replay()
            torch.ops._c10d_functional.wait_tensor(torch.ops._c10d_functional.all_reduce(torch.ones(2), "sum", "0"))
            dist.all_reduce(torch.ones(3))

    for process in launch(job, 2, init=False, park=True, run=["--stall-after=30"]).histories():
        sizes = [op.inputs[0].shape[0] for op in process.operations]
        assert sizes == [4, 4, 2, 3] * 3 and [op.seq for op in process.operations] == [*range(1, 13)]


def test_ranks_stuck_in_creating_their_communicator(launch):
    def job(rank):
        join_on_device()
        with InsideCalls(lambda: time.sleep(999)):
            dist.all_reduce(torch.ones(4))

    job = launch(job, 2, init=False)
    assert_fact(job.finding("init", []), "creates_communicator", ranks=[0, 1])
    snapshot = job.snapshot()
    snapshot.thresholds.chosen_by_user = False
    assert not diagnose(snapshot).findings
    snapshot.thresholds.chosen_by_user = True
    for process in snapshot.ranks:  # as DDP's constructor leaves it
        process.operations[0].name, process.operations[0].state, process.operations[0].awaited = (
            UNNAMED,
            "unknown",
            True,
        )
        process.stacks = [Stack(1, (Frame("/lib/site-packages/torch/distributed/utils.py", 1, "_verify"),))]
    sole_finding(diagnose(snapshot), "init", [])


def test_bundle_comes_before_the_watchdog_and_again_after_it(launch):
    def job(rank):
        join_on_device(real=True, timeout=timedelta(seconds=40))
        dist.all_reduce(torch.ones(4))
        work = rank or dist.all_reduce(torch.ones(4), async_op=True)
        while not list(Path("hangdoctor-out").glob("*.zip")):
            time.sleep(0.1)
        time.sleep(1 + rank)
        os.write(2, b"last words of the watchdog\n")
        os.abort()
        return work

    job = launch(job, 2, init=False, run=["--stall-after=600"])
    job.wait()
    diagnosis = job.diagnosis()
    assert_fact(sole_finding(diagnosis, "absent", [1]), "watchdog_timeout_near", timeout_s=40)
    assert_fact(diagnosis, "ended_later", who={"ranks": [0]}, all_nodes_known=True)
    assert codes(diagnosis)[0] == "ended_later" and all(rank.stacks for rank in job.snapshot().ranks)
    (bundle,) = job.bundles
    assert b"last words of the watchdog" in zipfile.ZipFile(bundle).read("output.txt")


def test_cold_attach_on_a_device_group(launch):
    def job(rank):
        join_on_device(real=True)
        works = [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(3 if rank == 1 else 9)]
        ready(rank)
        time.sleep(999)
        return works

    diagnosis, snapshot = launch(job, init=False, run=None).attach()
    assert sole_finding(diagnosis, "absent", [1]).operations[0].seq == 4
    assert snapshot.ranks[0].operations[-1].timeout_s == 1800


def test_polling_survives_any_value_in_the_journal(launch):
    def job(rank):
        device = Device(rank)
        tp = device.group("tp", [0])
        device.all_reduce(tp)
        journal, polled = OwnJournal(), []
        journal.pause_coordinator()
        for damage in journal.damages():
            journal.wait_for_heartbeats(3)
            device.all_reduce(tp)
            device.synchronize()
            polled.append(damage)
        # Zeros are a fresh start for the streams. A polling thread that was lost in a loop would not see it.
        for field in ("version", "grown"):
            journal.set(layout.HEADER_AT, field, 1)
        hangdoctor.progress(1)
        while not journal.get(layout.STREAMS, "passed"):
            time.sleep(0.05)
        return polled

    assert launch(job, 1, park=True, run=["--stall-after=1000"]).results()[0][-1] == "zeros"


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("is_healthy", [False, True])
def test_one_replay_of_another_graph_that_the_job_runs_past(launch, is_healthy, is_batched):
    """Rank 0 makes the same calls with no graph."""

    def job(rank, is_healthy, is_batched):
        def step(size):
            dist.all_reduce(torch.ones(3))
            if is_batched:
                dist.group.WORLD._start_coalescing(torch.device("cpu"))
            for each in (4, 5, size):
                dist.all_reduce(torch.ones(each))
            if is_batched:
                dist.group.WORLD._end_coalescing(torch.device("cpu"))

        device = Device(rank)
        join_on_device()
        graphs = {size: device.capture(lambda size=size: step(size)) for size in (8, 16)}
        os.write(1, b"running\n")
        while not os.path.exists("go"):
            time.sleep(0.01)
        for number in range(20):
            size = 16 if number == 10 and (is_healthy or rank == 2) else 8
            graphs[size].replay() if rank else step(size)
        overwrite_ring()
        wait_for_coordinator()

    job = out_of_sight(launch(job, init=False, run=[], is_healthy=is_healthy, is_batched=is_batched))
    if is_healthy:
        job.assert_healthy()
    else:
        finding = job.finding("mismatch", [2])
        assert (finding.facts[0]["aspect"], finding.operations[0].seq) == ("size", 44)
