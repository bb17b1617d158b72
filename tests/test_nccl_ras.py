"""NCCL's RAS, against a stand-in server. Every test has a port of its own."""

import contextlib
import glob
import http.server
import itertools
import json
import os
import signal
import subprocess
import threading
import time
import zipfile
from pathlib import Path

import msgspec
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support.in_job import ready, steps
from support.jobs import LIMIT_S, cli, free_port, needs, sole_finding, wait_for, words
from support.ras_server import BROKEN_JSON, JSON, OLDEST, TEXT_ONLY, Peer, RasServer, all_reduces, report

import hangdoctor
from hangdoctor.analysis import ras
from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.analysis.drafts import Draft
from hangdoctor.analysis.graph import WaitGraph
from hangdoctor.analysis.job import Job
from hangdoctor.bundle.reader import read_bundle
from hangdoctor.bundle.writer import write_bundle
from hangdoctor.collectors import nccl_ras
from hangdoctor.collectors.deadline import Unavailable
from hangdoctor.coordinator.incident import Incident
from hangdoctor.coordinator.ras_query import add_ras
from hangdoctor.model.code import Frame, Stack
from hangdoctor.model.conditions import Thread
from hangdoctor.model.errors import InputError
from hangdoctor.model.operations import Group
from hangdoctor.model.progress import Progress, Served
from hangdoctor.model.ras import Cohort, RasProcess
from hangdoctor.model.snapshot import Process, Snapshot
from hangdoctor.readers.nccl_ras import read_report

VERSIONS = (OLDEST, TEXT_ONLY, BROKEN_JSON, JSON)
NOW_NS = 1000 * 10**9
ELSEWHERE = "192.0.2.7"  # only ever written into reports


# Reading


@pytest.mark.parametrize("version", VERSIONS)
def test_reads_counts_errors_and_lost_processes(version):
    peers = all_reduces(range(100, 108), [9, 9, 0, 9, 9, 9, 9, 9])
    peers[4].error, peers[5].state, peers[6].state, peers[7].state = 6, "ABORT", "silent", "dead"
    read = read_report(report(version, [all_reduces([100, 101], [3, 3]), peers]))
    communicator = read.communicators[-1]
    assert (read.nccl_version, read.node_count, read.communicator_count) == (version, 1, 2)
    assert (communicator.hash, communicator.size) == ("000000000000abc1", 8)
    assert list(communicator.launched) == ["collective" if version == OLDEST else "AllReduce"]
    (cohorts,) = communicator.launched.values()
    assert (cohorts[0], cohorts[9].size) == (Cohort(1, [2]), 5)
    assert communicator.processes[2] == RasProcess("127.0.0.1", 102)
    assert communicator.troubles == {
        "remote process error": Cohort(1, [4]),
        "aborted": Cohort(1, [5]),
        "missing": Cohort(2, [6, 7]),
    }
    assert ([p.pid for p in read.silent], [p.pid for p in read.dead]) == ([106], [107])


def test_stand_in_breaks_its_json_as_nccl_did():
    with pytest.raises(json.JSONDecodeError):
        json.loads(report(BROKEN_JSON, [[Peer(1), Peer(2, state="dead")]]))


def test_ranks_under_a_line_that_is_new_join_no_count():
    new = b"  2 ranks have completed up to operation 3\n  Rank 1 -- GPU 1 managed by process 11 on node ::1\n"
    read = read_report(report(TEXT_ONLY, [all_reduces([10, 11, 12], [4, 5, 5])]) + new)
    assert read.communicators[0].launched == {"AllReduce": {4: Cohort(1, [0]), 5: Cohort(2)}}


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "empty"),
        (b"\xff\x00 HTTP/1.1 400", "no RAS report"),
        (report(TEXT_ONLY, [[Peer(1)]]).partition(b" (0.01s)")[0], "breaks off after 'Communicators...'"),
        (report(TEXT_ONLY, [all_reduces([1, 2], [3, 4])] * 2).partition(b"#1-0")[0], "breaks off"),
        (report(JSON, [[Peer(1)]])[:-20], "truncated"),
        (report(JSON, [[Peer("one")]]), "pid"),
        (b'{"ras": ' + b"[" * 100_000, "cannot be read"),
    ],
    ids=["empty", "foreign", "cut text", "lost finding", "cut JSON", "wrong type", "deep"],
)
def test_bad_reports_are_refused_with_a_reason(content, said):
    with pytest.raises(InputError, match=said):
        read_report(content)


# Judging

IN_SYNCHRONIZE = ("sched_yield", "?? in libcuda.so.1", "cudaStreamSynchronize", "Executor::step")
IN_OWN_LOCK = ("__lll_lock_wait", "pthread_mutex_lock", "KvCache::evict", "Executor::step")


def stalled_server(stacks):
    """C++ ranks, with pids from 100, behind metrics that have stood still for a minute."""
    ranks = [
        Process(100 + rank, NOW_NS, role="rank", rank=rank, world_size=len(stacks), history_unread=True)
        for rank in range(len(stacks))
    ]
    for process, frames in zip(ranks, stacks, strict=True):
        process.threads = [
            Thread(process.pid, "tritonserver", "S", native_frames=frames),
            Thread(1, "cuda-EvtHandlr", "S", native_frames=("poll", "?? in libcuda.so.1")),
            Thread(2, "tritonserver", "S", native_frames=("poll", "ncclProxyService in libnccl.so.2")),
        ]
    progress = Progress(9, NOW_NS, NOW_NS - 60 * 10**9, pending=3)
    return Snapshot(ranks, watched_s=2, served=Served("Triton", NOW_NS, NOW_NS, progress, []))


def one_in_its_own_lock(size=4, culprit=2):
    return stalled_server([IN_OWN_LOCK if rank == culprit else IN_SYNCHRONIZE for rank in range(size)])


def judge(snapshot, content, is_steady=True):
    snapshot.ras = read_report(content)
    snapshot.ras.is_steady = is_steady
    nccl_ras._identify(snapshot.ras, snapshot.processes)
    (finding,) = diagnose(msgspec.json.decode(msgspec.json.encode(snapshot), type=Snapshot)).findings
    assert finding.kind == "stall"
    return finding


@pytest.fixture
def invented_pids(monkeypatch):
    """They may be those of real processes in some container."""
    monkeypatch.setattr(nccl_ras.procfs, "id_inside", lambda pid, tid: tid)


@pytest.mark.usefixtures("invented_pids")
class TestJudging:
    @pytest.mark.parametrize("version", [TEXT_ONLY, JSON])
    @pytest.mark.parametrize("culprit", range(4))
    def test_process_that_is_behind_and_waits_for_nobody_is_named_by_its_rank_in_the_job(self, version, culprit):
        pids = [102, 100, 103, 101]
        counts = [811 if pid == 100 + culprit else 812 for pid in pids]
        finding = judge(one_in_its_own_lock(4, culprit), report(version, [all_reduces(pids, counts)]))
        assert (finding.culprits, finding.culprit_pids, finding.confidence) == ([culprit], [100 + culprit], "likely")
        assert finding.headline.startswith(f"rank {culprit} has not launched NCCL AllReduce #812")
        assert f"811 by rank {culprit}; 812 by " in words(finding) and "none is blamed" not in words(finding)

    def test_victim_that_is_behind_in_another_communicator_is_passed_over(self):
        snapshot = stalled_server([IN_OWN_LOCK, IN_OWN_LOCK, IN_OWN_LOCK, IN_OWN_LOCK, IN_OWN_LOCK])
        chain = [all_reduces([100, 101, 102], [5, 6, 6]), all_reduces([101, 103, 104], [2, 3, 3])]
        assert judge(snapshot, report(JSON, chain)).culprits == [0]
        # The text report does not say who is ahead in the first, so rank 1 looks no different from rank 0.
        assert judge(snapshot, report(TEXT_ONLY, chain)).culprits == []

    @pytest.mark.parametrize("version", [TEXT_ONLY, JSON])
    def test_of_two_ranks_one_is_named_only_if_the_other_is_seen_to_wait(self, version):
        content = report(version, [all_reduces([100, 101], [7, 6])])
        finding = judge(one_in_its_own_lock(2, 1), content)
        assert (finding.culprits, finding.confidence) == ([1], "possible")
        assert judge(stalled_server([IN_OWN_LOCK, IN_OWN_LOCK]), content).culprits == []

    @pytest.mark.parametrize("version", [TEXT_ONLY, JSON])
    @pytest.mark.parametrize(
        ("communicators", "said"),
        [
            ([all_reduces(range(100, 104), [5, 5, 6, 5])], "6 by rank 2"),
            ([all_reduces(range(100, 104), [5, 5, 5, 5])], "clears nobody"),
            ([all_reduces(range(100, 104), [6, 5, 5, 6])], "launches differ"),
            ([all_reduces([100, 101, 102], [6, 6, 5]), all_reduces([102, 103], [2, 1])], "2 by rank 2"),
            ([[*all_reduces([100, 101], [6, 6]), Peer(102, {"AllReduce": 5, "AllGather": 1})]], "AllGather launches"),
            ([[*all_reduces([100, 101, 102], [6, 6, 5]), Peer(103, state="silent")]], "no answer from rank 3"),
            ([all_reduces([100, 101, 102], [6, 6, 5]), [Peer(103, error=2)]], "abc1 (1 rank): system error"),
            (
                [[*all_reduces([100, 101], [6, 6]), Peer(102, {"AllReduce": 5}, ELSEWHERE)]],
                f"5 by pid 102 on {ELSEWHERE}",
            ),
            ([[*all_reduces([100, 101], [6, 6]), Peer(102, {}, ELSEWHERE, state="dead")]], "dead pid 102 on"),
        ],
        ids=["ahead", "equal", "halves", "chain", "other type", "silent", "error", "same pid elsewhere", "dead"],
    )
    def test_counts_that_settle_nothing_are_only_evidence(self, version, communicators, said):
        finding = judge(one_in_its_own_lock(), report(version, communicators))
        assert finding.culprit_pids == [] and said in words(finding)

    @pytest.mark.parametrize(
        "doubt", ["synchronize", "MPI", "no stack", "no symbols", "unread thread", "spins", "moving", "old NCCL"]
    )
    def test_process_that_is_behind_may_only_be_waiting(self, doubt):
        snapshot = one_in_its_own_lock()
        threads = snapshot.processes[2].threads
        stacks = {"synchronize": IN_SYNCHRONIZE, "MPI": ("PMPI_Recv",), "no stack": (), "no symbols": ("??", "??")}
        threads[0].native_frames = stacks.get(doubt, IN_OWN_LOCK)
        threads[0].cpu_share = float(doubt == "spins")
        threads += [Thread(3, "executor", "S")] if doubt == "unread thread" else []
        content = report(OLDEST if doubt == "old NCCL" else JSON, [all_reduces(range(100, 104), [6, 6, 5, 6])])
        finding = judge(snapshot, content, is_steady=doubt != "moving")
        assert finding.culprit_pids == [] and "5 by rank 2" in words(finding)

    @pytest.mark.parametrize(("file", "function", "culprits"), [("app.py", "load", [2]), ("queue.py", "get", [])])
    def test_python_rank_that_waits_for_its_command_is_not_named(self, file, function, culprits):
        snapshot = one_in_its_own_lock()
        for process in snapshot.processes:
            process.groups = [Group(id=0, name="0", backend="nccl", members=(0, 1, 2, 3), on_device=True)]
            process.threads.append(Thread(3, "pt_nccl_watchdg", "S"))
            process.stacks = [Stack(1, (Frame("/app/app.py", 9, "step"),), is_main=True)]
        folder = "/app" if file == "app.py" else "/usr/lib/python3.11"
        snapshot.processes[2].stacks[0].frames = (Frame(f"{folder}/{file}", 1, function), Frame("/app/app.py", 3, "f"))
        assert judge(snapshot, report(JSON, [all_reduces(range(100, 104), [6, 6, 5, 6])])).culprits == culprits

    @pytest.mark.parametrize(
        ("kind", "before", "after"), [("undecided", [], [2]), ("stall", [0], [0]), ("transport", [], [])]
    )
    def test_only_a_finding_that_is_open_gains_a_culprit(self, kind, before, after):
        snapshot = one_in_its_own_lock()
        judge(snapshot, report(JSON, [all_reduces(range(100, 104), [6, 6, 5, 6])]))
        ras.add_to(draft := Draft(kind, "possible", before, {0}, 0, "ranks wait"), WaitGraph(Job(snapshot)))
        assert draft.culprits == after and "5 by rank 2" in draft.evidence[0]

    @settings(max_examples=300, deadline=None, database=None)
    @given(version=st.sampled_from(VERSIONS), data=st.data())
    def test_damaged_report_is_refused_or_judged_and_never_crashes(self, version, data):
        peers = all_reduces(range(100, 104), [6, 6, 5, 6])
        lines = report(version, [peers, [Peer(100, error=2), Peer(101, state="dead")]][: data.draw(st.integers(1, 2))])
        lines = lines.splitlines()
        for index in data.draw(st.lists(st.integers(0, len(lines) - 1), max_size=4)):
            lines[index] = data.draw(st.sampled_from([*lines, b"", lines[index].replace(b"0", b"9" * 30)]))
        with contextlib.suppress(InputError, Unavailable):
            assert judge(one_in_its_own_lock(), b"\n".join(lines)).culprits in ([], [2])


# Asking


@pytest.fixture
def serve():
    """This process stands for the job. Returns its server and its snapshot."""
    with contextlib.ExitStack() as servers:

        def serve(answer, **options):
            server = servers.enter_context(contextlib.closing(RasServer(answer, **options)))
            return server, job_with(f"localhost:{server.port}")

        yield serve


def job_with(address):
    return Snapshot([Process(os.getpid(), NOW_NS, role="rank", rank=0, environment={"NCCL_RAS_ADDR": address})])


def own_ranks(*counts):
    return [all_reduces([os.getpid(), *range(1, len(counts))], counts)]


@pytest.mark.parametrize("version", VERSIONS)
def test_unequal_counts_are_asked_for_again(serve, version):
    server, snapshot = serve(lambda: own_ranks(4, 5, 5), version=version)
    read = nccl_ras.query(snapshot, LIMIT_S)
    assert read.is_steady and read.communicators[0].processes[0].pid_here == os.getpid()
    assert server.heard.count("verbose status") == 2

    counter = itertools.count(4)
    _, snapshot = serve(lambda: own_ranks(next(counter), 9, 9), version=version)
    assert not nccl_ras.query(snapshot, LIMIT_S).is_steady

    server, snapshot = serve(lambda: own_ranks(5, 5), version=version)
    assert nccl_ras.query(snapshot, LIMIT_S).communicator_count == 1 and server.heard.count("verbose status") == 1


@pytest.mark.parametrize("version", VERSIONS)
def test_answer_that_names_only_strangers_is_discarded(serve, version):
    _, snapshot = serve(lambda: [all_reduces([1, 2, 3], [4, 5, 5])], version=version)
    with pytest.raises(Unavailable, match="another job's"):
        nccl_ras.query(snapshot, LIMIT_S)


def test_text_report_may_name_only_processes_of_other_nodes(serve):
    peers = [*own_ranks(5, 5)[0], Peer(os.getpid(), {"AllReduce": 4}, ELSEWHERE)]
    _, snapshot = serve(lambda: [peers], version=TEXT_ONLY)
    assert nccl_ras.query(snapshot, LIMIT_S).communicators[0].processes == {2: RasProcess(ELSEWHERE, os.getpid())}


def test_servers_that_give_no_report(serve, monkeypatch):
    monkeypatch.setattr(nccl_ras, "MAX_REPORT_BYTES", 1 << 20)
    for answer, options, seconds, said in (
        (threading.Event().wait, {}, 2, "no whole answer within 2 s"),
        (list, {"greeting": b""}, 2, "no whole answer within 2 s"),
        (list, {"greeting": b"SSH-2.0\n"}, LIMIT_S, "does not speak"),
        (lambda: b" " * (2 << 20), {}, LIMIT_S, "larger than 1 MiB"),
        (lambda: b"", {}, LIMIT_S, "empty"),
    ):
        with pytest.raises(Unavailable, match=said):
            nccl_ras.query(serve(answer, **options)[1], seconds)
    with pytest.raises(Unavailable, match="must be HOST:PORT"):
        nccl_ras.query(job_with("localhost"), LIMIT_S)


def other_job(port):
    RasServer(list, port=port, log="heard")
    ready(0)
    signal.pause()


def test_other_job_on_the_same_port_is_never_asked(start, serve, tmp_path):
    stranger = start(other_job, 1, launcher=None, run=None, port=(port := free_port())).settle()
    with pytest.raises(Unavailable, match=f"no running process of the job listens on port {port}"):
        nccl_ras.query(job_with(f"127.0.0.1:{port}"), LIMIT_S)
    heard = tmp_path / "heard"
    assert not heard.exists()

    _, snapshot = serve(lambda: own_ranks(5, 5), port=port)
    wait_for(lambda: nccl_ras.query(snapshot, LIMIT_S).communicator_count == 1 and heard.exists())
    assert set(heard.read_text().splitlines()) <= {"connected", "client protocol 2"}

    stranger.process.send_signal(signal.SIGSTOP)  # the kernel still hands it connections
    assert all(nccl_ras.query(snapshot, LIMIT_S).communicator_count == 1 for _ in range(3))


def test_not_asked_with_no_bundle_or_while_a_communicator_is_created(serve, tmp_path):
    server, snapshot = serve(lambda: own_ranks(5, 5))
    diagnosis = diagnose(one_in_its_own_lock())
    assert "could not be saved" in add_ras(Incident(snapshot, diagnosis), None, str, "", print).snapshot.gaps[0].why
    diagnosis.findings[0].kind = "init"
    bundle = write_bundle(tmp_path, snapshot, diagnosis, "")
    add_ras(Incident(snapshot, diagnosis), bundle, str, "", print)
    assert "created a communicator" in read_bundle(bundle).gaps[0].why and not server.heard


def test_bad_values_of_the_option():
    with pytest.raises(ValueError, match="nccl_ras must be"):
        hangdoctor.enable(nccl_ras="maybe")
    for command in (["run", "true"], ["attach", os.getpid()]):
        done = cli(*command, env={**os.environ, "HANGDOCTOR_NCCL_RAS": "maybe"})
        assert done.returncode == 2 and "HANGDOCTOR_NCCL_RAS" in done.stderr


# Whole jobs


def ras_job(rank, hangs=True, crashes=False, keywords=None):
    """Rank 1 is absent. Each rank serves RAS, in whose communicator it has another number."""
    if keywords is not None:
        hangdoctor.enable(stall_after=2, **keywords)
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())

    def answer():
        Path("bundles-when-asked").write_text(str(len(glob.glob("**/*.zip", recursive=True))))
        if crashes:
            os.kill(os.getpid(), signal.SIGKILL)
        return [all_reduces([pids[1], pids[0], pids[2]], [3, 4, 4])]

    RasServer(answer, port=int(os.environ["NCCL_RAS_ADDR"].split(":")[1]), log="heard")
    steps(3)
    ready(rank)
    if rank == 1 and hangs:
        time.sleep(100)
    dist.all_reduce(torch.ones(4))


@pytest.fixture
def start_ras(start):
    def start_ras(env=(), **options):
        return start(ras_job, env={"NCCL_RAS_ADDR": f"localhost:{free_port()}", **dict(env)}, **options)

    return start_ras


def reported(job):
    job.wait_for(lambda: "HUNG" in job.stderr)
    return job


def test_run_asks_after_the_bundle_and_before_the_hook_and_the_kill(start_ras, tmp_path):
    job = start_ras(run=["--stall-after=2", "--nccl-ras", "--on-hang=kill", "--on-hang-exec=cp -t ."])
    assert job.wait() == 3 and (tmp_path / "bundles-when-asked").read_text() == "1"
    assert "3 by rank 1; 4 by ranks 0, 2" in words(job.finding("absent", [1])) and "3 by rank 1" in job.stderr
    (bundle,) = (tmp_path / "hangdoctor-out").iterdir()
    assert read_bundle(tmp_path / bundle.name).ras.is_steady
    with zipfile.ZipFile(bundle) as archive:
        assert b"3 by rank 1" in archive.read("summary.txt")


def test_query_that_crashes_the_job_loses_no_evidence(start_ras):
    job = reported(start_ras(env={"HANGDOCTOR_NCCL_RAS": "1"}, crashes=True))
    job.finding("absent", [1])
    assert job.snapshot().gaps[0].what == "NCCL's RAS" and "NCCL's RAS: its answer was empty" in job.stderr


@pytest.mark.parametrize("is_on", [True, False])
def test_keyword_beats_the_environment(start_ras, tmp_path, is_on):
    job = start_ras(run=None, env={"HANGDOCTOR_NCCL_RAS": str(int(not is_on))}, keywords={"nccl_ras": is_on})
    assert (reported(job).snapshot().ras is not None) == (tmp_path / "heard").exists() == is_on


def test_nothing_connects_without_the_option(start_ras, tmp_path):
    job = reported(start_ras())
    assert job.snapshot().ras is None and job.attach()[1].ras is None and not (tmp_path / "heard").exists()
    assert job.attach("--nccl-ras")[1].ras and (tmp_path / "heard").exists()


def test_healthy_job_is_not_asked(start_ras, tmp_path):
    start_ras(run=["--nccl-ras"], hangs=False).assert_healthy()
    assert not (tmp_path / "heard").exists()


def test_slow_job_is_not_asked(start, tmp_path):
    def job(port):
        RasServer(list, port=port, log="heard")
        for number in itertools.count():
            time.sleep(0.05)
            hangdoctor.progress(1, pending=number)

    env = {"NCCL_RAS_ADDR": f"localhost:{(port := free_port())}", "HANGDOCTOR_NCCL_RAS": "1"}
    job = start(job, 1, launcher=None, env=env, port=port)
    job.wait_for(lambda: "SLOW" in job.stderr)
    assert not (tmp_path / "heard").exists()


def test_attach_from_the_host_maps_the_pids_of_a_container(start_ras):
    needs(*(container := ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]), "true")
    diagnosis, snapshot = start_ras(run=None, prefix=container).attach(env={"HANGDOCTOR_NCCL_RAS": "1"})
    assert "3 by rank 1; 4 by ranks 0, 2" in words(sole_finding(diagnosis, "absent", [1]))
    assert all(process.pid != process.pid_here for process in snapshot.ras.communicators[0].processes.values())


def test_job_in_another_network_namespace_is_not_confused_with_the_hosts(start, serve):
    own_network = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    needs(*own_network, "true")
    server, snapshot = serve(list)
    job = start(other_job, 1, launcher=None, run=None, prefix=own_network, port=server.port)
    snapshot.processes[0].pid = job.pids[0]
    with pytest.raises(Unavailable, match="another network namespace"):
        nccl_ras.query(snapshot, LIMIT_S)
    assert not server.heard


CPP_RANK = """
#include <unistd.h>
void cudaStreamSynchronize(void) { pause(); }
void evict_blocks(void) { pause(); }
int main(int count, char **arguments) { alarm(150); arguments[1][0] == '1' ? evict_blocks() : cudaStreamSynchronize(); }
"""


def cpp_server(metrics_port):
    """Three ranks with no Python, of which rank 1 is behind. This process answers for them."""
    pids = [
        subprocess.Popen(["./tritonserver", str(rank)], env={**os.environ, "PMI_RANK": str(rank), "PMI_SIZE": "3"}).pid
        for rank in range(3)
    ]
    RasServer(lambda: [all_reduces(pids, [8, 7, 8])], TEXT_ONLY, int(os.environ["NCCL_RAS_ADDR"].split(":")[1]))

    class Metrics(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"vllm:num_requests_running 3\nvllm:generation_tokens_total 9\n")

    server = http.server.HTTPServer(("127.0.0.1", metrics_port), Metrics)
    ready(0)
    server.serve_forever()


def test_watch_names_the_cpp_rank_that_is_behind(start, tmp_path):
    needs("gcc", "--version")
    subprocess.run(["gcc", "-x", "c", "-o", tmp_path / "tritonserver", "-"], input=CPP_RANK, text=True, check=True)
    env = {"NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}"}
    job = start(cpp_server, 1, launcher=None, run=None, env=env, metrics_port=(port := free_port())).settle()
    options = [f"--metrics=127.0.0.1:{port}", "--stall-after=2", "--once", "--nccl-ras"]
    done = cli("watch", job.process.pid, *options, cwd=tmp_path)
    assert done.returncode == 3 and "7 by rank 1" in done.stdout, done.stdout + done.stderr
    has_stack = any(thread.native_frames for thread in job.snapshot().ranks[1].threads)  # a debugger may be too slow
    job.finding("stall", [1] if has_stack else [])
