"""Jobs under `run --nccl-trace`. Their NCCL and GPU are the stand-in of tests/support/nccl_caller.c."""

import contextlib
import json
import os
import shutil
import time

import pytest
from support.facts import assert_fact
from support.jobs import cli, end_descendants
from support.nccl_caller import native_ranks
from support.processes import descendants

STEPS = ["AllReduce 1024", "sync", "sleep 0.1"] * 20
FOR_EVER = "sleep 280"
CALLS, KERNELS = "--nccl-trace", "--nccl-trace-kernels"


@pytest.fixture
def start_ranks(start, nccl_caller):
    def start_ranks(after_steps, level=CALLS, version=5, has_launcher=True, flags=("--stall-after=2",)):
        size = len(after_steps)
        statements = [[f"init abc {size} {rank}", *STEPS, *rest] for rank, rest in enumerate(after_steps)]
        return start(
            native_ranks,
            launcher=None,
            run=(*flags, level),
            env={"PROFILER_VERSION": str(version)},
            program=str(nccl_caller),
            statements=statements,
            has_launcher=has_launcher,
        )

    return start_ranks


@pytest.mark.parametrize(
    ("level", "version", "has_launcher"), [(CALLS, 5, True), (CALLS, 5, False), (KERNELS, 5, False), (KERNELS, 4, True)]
)
def test_rank_with_no_python_that_skips_a_collective(start_ranks, level, version, has_launcher):
    waits = ["AllGather 64", "sync"]
    job = start_ranks([waits, [FOR_EVER], waits], level, version, has_launcher)
    finding = job.finding("absent", [1])
    assert not any("py-spy" in gap.what for gap in job.snapshot().gaps)
    first = finding.operations[0]
    assert (first.name, first.seq, first.ranks, finding.waiting) == ("all_gather", 21, [0, 2], [0, 2])


@pytest.mark.parametrize("version", [4, 5])
def test_counts_that_differ(start_ranks, version):
    job = start_ranks([[f"AllReduce {count}", FOR_EVER] for count in (1024, 1024, 512)], version=version)
    assert job.finding("mismatch", [2]).operations[0].seq == 21
    job.wait_for(lambda: "HUNG" in job.stderr)


@pytest.mark.parametrize(
    "rest", [["use 1", *STEPS * 3], ["AllReduce 8", "sync", "sleep 4"] * 2], ids=["other communicator", "long steps"]
)
def test_job_that_goes_on_after_a_mismatch_is_never_called_hung(start_ranks, rest):
    ranks = [[f"init def 3 {r}", "use 0", f"Broadcast 8 {int(r == 1)}", "sync", *rest] for r in range(3)]
    job = start_ranks(ranks, flags=())
    assert job.wait() == 0 and job.finding("mismatch", [1]) and "HUNG" not in job.stderr


@pytest.mark.parametrize(
    ("level", "version", "pause_s", "odd", "aspect"),
    [
        (CALLS, 5, 0, "Broadcast 8 1", "root"),
        (CALLS, 5, 0.5, "Broadcast 9 0", "size"),
        (CALLS, 4, 0.02, "AllGather 8", "operation"),
        (KERNELS, 5, 0.02, "Broadcast 8 1", "root"),
    ],
)
def test_mismatch_that_the_job_runs_past_is_no_hang(start_ranks, level, version, pause_s, odd, aspect):
    loop = f"repeat 10000000 {pause_s} AllReduce 8"
    job = start_ranks([[call, loop] for call in ("Broadcast 8 0", odd, "Broadcast 8 0")], level, version, flags=())
    finding = job.finding("mismatch", [1])
    assert (finding.operations[0].seq, finding.waiting, finding.facts[0]["aspect"]) == (21, [], aspect)
    assert job.diagnosis().state != "hung"


def test_mismatch_that_has_left_the_ring_when_the_job_ends(start_ranks):
    rest = ["repeat 6000 0 AllReduce 8", "sync"]
    job = start_ranks([[f"AllReduce 8 0 {dtype}", *rest] for dtype in ("ncclInt32", *["ncclFloat32"] * 2)], flags=())
    assert job.wait() == 0
    finding = job.finding("mismatch", [0])
    assert (finding.operations[0].seq, finding.facts[0]["aspect"]) == (21, "dtype")


def test_receives_that_wait_for_each_other(start_ranks):
    job = start_ranks([["Recv 8 1", "sync"], ["AllReduce 8", "sync"]])
    assert job.diagnosis().findings[0].kind == "deadlock"


def test_receive_with_a_reduction_behind_it_is_no_idle_wait(start_ranks):
    waits = ["Recv 8 1", "AllReduce 8", "sync"]
    start_ranks([waits, [FOR_EVER], waits]).finding("absent", [1])


def test_late_rank_that_waits_in_another_communicator_is_not_blamed(start_ranks):
    step = ["AllReduce 8", "sync"]
    job = start_ranks([step, ["init def 2 0", *step], ["init def 2 1", FOR_EVER]])
    job.finding("absent", [2])


def test_two_late_ranks_may_wait_for_each_other_unseen(start_ranks):
    start_ranks([["AllReduce 8", "sync"], [FOR_EVER], [FOR_EVER]]).finding("undecided", [])


def test_kernel_events_show_where_in_a_replay_a_device_stopped(start_ranks):
    def graph(seconds):
        return ["capture", "AllReduce 8", f"compute {seconds}", "AllGather 8", "AllReduce 8", "end", "replay", "sync"]

    finding = start_ranks([graph(0), graph(0), graph(280)], KERNELS).finding("device", [2])
    assert (finding.operations[0].name, finding.operations[0].seq) == ("all_gather", 22)
    assert_fact(finding, "replayed_call", ranks=[0, 1], capture=2)


def test_rank_that_is_killed(start_ranks):
    waits = ["AllReduce 8", "sync"]
    job = start_ranks([waits, waits, ["say ready", FOR_EVER]], flags=["--stall-after=100"])
    job.wait_for(lambda: "ready" in job.stdout and len(list(job.journals.glob("*.observed"))) >= 3)
    (victim,) = descendants(lambda process: process.cmdline()[-1:] == [FOR_EVER])
    victim.kill()
    job.finding("exited", [2])


HEALTHY = {
    "idle": [["sleep 6"]] * 3,
    "ends one by one": [["destroy"], ["sleep 4", "destroy"], ["sleep 5"]],
    "workers wait for a request": [["sleep 6", "Broadcast 8 0", "sync"], *[["Broadcast 8 0", "sync"]] * 2],
    "receive posted early": [["sleep 6", "Send 8 1", "sync"], ["Recv 8 0", "sync"], []],
    "send taken late": [["Send 8 1", "sleep 7"], ["sleep 6", "Recv 8 0", "sync"], []],
    "gathers a byte view": [
        [f"repeat 5000 0.02 AllGather {part}"] for part in ("8 0 ncclFloat32", "32 0 Unknown", "16 0 ncclBfloat16")
    ],
    "send to oneself": [
        [f"Send 8 {r}", f"Recv 8 {r}", f"sleep {6 * (r == 0)}", "Broadcast 8 0", "sync"] for r in range(3)
    ],
    "one rank does not use its graph": [
        ["capture", "AllReduce 8", "end", *[step, "AllGather 8", "sync"] * 3, "sleep 6"]
        for step in ("replay", "replay", "AllReduce 8")
    ],
    "captured at different times": [
        [f"sleep {s}", "capture", "AllReduce 8", "end", f"sleep {6 - s}", "replay", "sync"] for s in (0, 0, 6)
    ],
}


@pytest.mark.parametrize("level", [CALLS, KERNELS])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_job_is_left_alone(start_ranks, name, level):
    start_ranks(HEALTHY[name], level).assert_healthy()
    assert not os.listdir(os.environ["HANGDOCTOR_TMPDIR"])


def test_capture_that_nccl_2_27_does_not_flag_is_no_wait(start_ranks):
    start_ranks(HEALTHY["captured at different times"], version=4).assert_healthy()


def test_ranks_that_are_restarted_at_once_are_a_new_job(start, nccl_caller):
    def job(program, attempts):
        for statements in attempts:
            with contextlib.suppress(SystemExit):
                native_ranks(program, statements, has_launcher=True)

    last_steps = {"abc": [[], []], "def": [["AllReduce 8", "sync"], [FOR_EVER]]}
    attempts = [[[f"init {name} 2 {r}", *STEPS, *last[r]] for r in (0, 1)] for name, last in last_steps.items()]
    job = start(job, launcher=None, run=("--stall-after=2", CALLS), program=str(nccl_caller), attempts=attempts)
    assert job.finding("absent", [1]).operations[0].group == "NCCL def"


def test_journals_of_a_job_that_was_killed_with_its_coordinator(start_ranks, tmp_path):
    job = start_ranks([["AllReduce 8", "sync"], [FOR_EVER]])
    job.diagnosis()
    time.sleep(1.5)  # the coordinator notes once a second that the ranks live
    copy = shutil.copytree(job.journals, tmp_path / "copy")
    end_descendants()
    done = cli("analyze", copy, "--json")
    assert [finding["culprits"] for finding in json.loads(done.stdout)["findings"]] == [[1]]
    assert "skipped" not in done.stderr


def test_rank_that_computes_is_not_hung(start_ranks):
    step = ["AllReduce 8", "sync"]
    job = start_ranks([step, ["spin 6", *step], step])
    assert job.wait() == 0 and "HUNG" not in job.stderr, job.stderr


def through_ctypes(rank, library):
    import ctypes
    import time

    import hangdoctor

    hangdoctor.enable(stall_after=2, nccl_trace=True)
    execute = ctypes.CDLL(library).execute
    execute(f"init abc 3 {rank}".encode())
    for step in range(30):
        if (rank, step) == (1, 20):
            time.sleep(280)  # culprit
        execute(b"AllReduce 1024")
        execute(b"sync")


def test_keyword_sees_calls_through_ctypes(start, nccl_caller):
    job = start(through_ctypes, run=None, init=False, library=f"{nccl_caller}.so")
    assert [place.line for place in job.finding("absent", [1]).locations] == [job.line()]


def through_a_hook(rank, library):
    import ctypes
    import time

    from hangdoctor.plugin import Group

    execute = ctypes.CDLL(library).execute
    execute(f"init abc 3 {rank}".encode())
    channel = Group("tp", [0, 1, 2], rank, "nccl", on_device=True)
    for _ in range(5 if rank == 1 else 6):
        with channel.call("all_reduce"):
            execute(b"AllReduce 1024")
    time.sleep(280)


def test_call_that_a_hook_also_saw_appears_once(start, nccl_caller):
    job = start(through_a_hook, run=("--stall-after=2", CALLS), init=False, library=f"{nccl_caller}.so")
    job.finding("absent", [1])
    assert len(list(job.journals.glob("*.nccl"))) == 3
    sources = [[op.source for op in rank.operations] for rank in job.snapshot().ranks]
    assert sources == [["python"] * n for n in (6, 5, 6)]


def print_plugin():
    import os

    print(os.environ.get("NCCL_PROFILER_PLUGIN"))


def test_run_stands_aside_for_the_sites_plugin(start):
    job = start(print_plugin, launcher=None, run=(CALLS,), env={"NCCL_PROFILER_PLUGIN": "inspector"})
    assert (job.wait(), job.stdout, job.stderr.count("NCCL's calls are not recorded")) == (0, "inspector\n", 1)
