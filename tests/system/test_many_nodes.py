"""Real multi-node torchrun across network namespaces."""

import contextlib
import glob
import os
import signal
import subprocess
import time

import msgspec
import pytest
import torch
import torch.distributed as dist
from support import late_work
from support.cluster import Cluster
from support.facts import assert_fact
from support.in_job import ready, steps
from support.jobs import LIMIT_S, cli, lines, sole_finding
from support.node_faults import crashes_and_then_hangs, last_rank_stays_away, steady, steps_until_go
from support.paths import SUPPORT

import hangdoctor
from hangdoctor.bundle.reader import read_bundle
from hangdoctor.model.diagnosis import Diagnosis

each_way = pytest.mark.parametrize("join", ["store", "directory"])


def analyze(*paths):
    return msgspec.json.decode(cli("analyze", *paths, "--json").stdout, type=Diagnosis)


@each_way
def test_culprit_on_the_second_node(tmp_path, join):
    cluster = Cluster(tmp_path).start(last_rank_stays_away, join).settle().go()
    first, second = cluster.nodes
    finding = sole_finding(cluster.diagnosis(), "absent", [2])
    assert finding.waiting == [0, 1] and cluster.line() in lines(finding)
    cluster.wait_for(lambda: first.parts and second.parts and finding.headline in second.stderr)
    assert len(first.bundles) == 1 and not second.bundles
    assert [rank.rank for rank in read_bundle(second.parts[0]).ranks] == [1, 2]
    assert sole_finding(analyze(*second.parts, *first.parts), "absent", [2]).facts[0] == finding.facts[0]
    sole_finding(analyze(*first.parts), "undecided", [])


@each_way
def test_killed_node(tmp_path, join):
    cluster = Cluster(tmp_path).start(steady, join).settle()
    cluster.nodes[1].kill()
    finding = sole_finding(cluster.diagnosis(), "exited", [1, 2])
    assert_fact(finding, "waits_for_lost_node", nodes=[{"host": "node1", "ranks": [1, 2]}])


@each_way
def test_joining_node_killed(tmp_path, join):
    cluster = Cluster(tmp_path, (1, 1, 1)).start(steady, join).settle()
    cluster.nodes[0].kill()
    # The directory outlives the first node, so the last takes over. The store does not, so each speaks for itself.
    finding = sole_finding(cluster.diagnosis(node=2), *(("exited", [0]) if join == "directory" else ("undecided", [])))
    for node in cluster.nodes[1:]:
        node.process.wait(LIMIT_S)
    assert_fact(finding, "waits_for_lost_node", nodes=[{"host": "node0", "ranks": [0]}], processes_gone=True)
    assert len(cluster.nodes[1].bundles) == (join == "store")
    kept = [path for node in cluster.nodes[1:] for path in node.parts or node.bundles]
    assert sole_finding(analyze(*kept), "exited", [0]).confidence == "likely"


@each_way
def test_partition(tmp_path, join):
    cluster = Cluster(tmp_path).start(steady, join).settle()
    cluster.nodes[1].cut_off()
    diagnosis = cluster.diagnosis()
    if join == "store":  # from either side alone, the other might as well be dead
        for node in (0, 1):
            finding = sole_finding(cluster.diagnosis(node), "undecided", [])
            other = {"host": f"node{1 - node}"}
            assert_fact(finding, "waits_for_lost_node", nodes=[other])
            assert_fact(finding, "node_silent", node=other, probe="unanswered", failed_ranks=[], ranks_went_on=False)
        diagnosis = analyze(*cluster.nodes[0].bundles, *cluster.nodes[1].bundles)
    assert_fact(sole_finding(diagnosis, "transport", []), "link_cut", pairs=[["node0", "node1"]])


@each_way
def test_elastic_restart(tmp_path, join):
    cluster = Cluster(tmp_path).start(crashes_and_then_hangs, join, restarts=1, init=False).settle().go()
    sole_finding(cluster.diagnosis(), "exited", [2])
    cluster.wait_for(lambda: sum(node.stdout.count("ready") for node in cluster.nodes) == 6)
    (tmp_path / "go-again").touch()
    assert cluster.line() in lines(sole_finding(cluster.diagnosis(bundle=1), "absent", [1]))
    first, second = (read_bundle(path) for path in cluster.nodes[0].bundles)
    assert first.launch.attempt != second.launch.attempt and len(first.ranks) == len(second.ranks) == 3
    assert {rank.pid for rank in first.ranks}.isdisjoint(rank.pid for rank in second.ranks)
    assert not cluster.nodes[1].bundles


def hangs_before_init(rank):
    if rank == 1:
        time.sleep(1000)  # culprit
    dist.init_process_group("gloo")


def test_node_whose_only_rank_hangs_before_init(tmp_path):
    cluster = Cluster(tmp_path, (1, 1)).start(hangs_before_init, "directory", run=None, init=False)
    assert cluster.line() in lines(sole_finding(cluster.diagnosis(), "init", [1]))


def test_dead_coordinator_is_no_dead_node(tmp_path):
    cluster = Cluster(tmp_path).start(last_rank_stays_away, "directory", run=["--on-hang=kill"]).settle()
    cluster.nodes[1].signal_all(signal.SIGKILL, naming="cli.coordinate")
    time.sleep(6)
    assert not cluster.nodes[0].bundles
    finding = sole_finding(cluster.go().diagnosis(), "undecided", [])
    assert_fact(finding, "node_silent", node={"host": "node1"}, failed_ranks=[], ranks_went_on=True)
    cluster.wait_for(lambda: "not ending the job" in cluster.nodes[0].stderr)
    time.sleep(8)  # for the next checks
    assert cluster.nodes[0].process.poll() is None


def test_node_whose_ranks_are_all_stopped(tmp_path):
    cluster = Cluster(tmp_path, (1, 1)).start(steady, "directory").settle()
    (rank,) = (
        p for p in cluster.nodes[1].processes() if "LOCAL_RANK" in p.environ() and p.cmdline()[-1].endswith(".py")
    )
    rank.suspend()
    sole_finding(cluster.diagnosis(), "frozen", [1])


def checkpoints_on_rank_1(rank):
    steps_until_go(rank)
    with hangdoctor.phase("checkpoint", timeout=600) if rank else contextlib.nullcontext():
        while rank and not os.path.exists("../go-again"):
            time.sleep(0.1)
    steps(3)


def test_node_that_goes_unheard_during_its_checkpoint_gets_no_job_killed(tmp_path):
    cluster = Cluster(tmp_path, (1, 1)).start(checkpoints_on_rank_1, "directory", run=["--on-hang=kill"]).settle()
    cluster.nodes[1].signal_all(signal.SIGSTOP, naming="cli.coordinate")
    cluster.go()
    time.sleep(15)
    cluster.nodes[1].signal_all(signal.SIGCONT, naming="cli.coordinate")
    (tmp_path / "go-again").touch()
    assert cluster.wait() == [0, 0] and not cluster.said()


def works_on_rank_1_and_then_blocks(rank, work, pause_s):
    steps_until_go(rank)
    if rank == 1:
        time.sleep(pause_s)
        getattr(late_work, work)(late_work.until_file_exists("../work-stops"))
        time.sleep(1000)
    dist.all_reduce(torch.ones(4))


@pytest.mark.parametrize(("work", "pause_s"), [("saves_to_a_slow_disk", 0), ("evaluates", 0), ("evaluates", 3.3)])
def test_rank_that_works_on_another_node_is_slow_until_its_work_stops(tmp_path, work, pause_s):
    cluster = Cluster(tmp_path, (1, 1))
    arguments = {"work": work, "pause_s": pause_s}
    cluster.start(works_on_rank_1_and_then_blocks, "directory", run=["--on-hang=kill"], stall_after=4, **arguments)
    diagnosis = cluster.settle().go().diagnosis()
    assert diagnosis.state == "slow" and sole_finding(diagnosis, "absent", [1]).waits_for_work
    time.sleep(8)
    assert cluster.nodes[0].stderr.count("hangdoctor:") == 1, cluster.said()
    (tmp_path / "work-stops").touch()
    assert cluster.nodes[0].process.wait(LIMIT_S) == 3


def pauses_and_finishes(rank):
    steps_until_go(rank)
    with hangdoctor.phase("checkpoint", timeout=60):
        time.sleep(6 if rank == 0 else 0)
    steps(3)
    if rank == 0:
        with hangdoctor.idle():
            time.sleep(6)
    dist.broadcast(torch.ones(4), 0)
    steps(3)


@each_way
def test_excuses_hold_across_nodes_and_nothing_is_left(tmp_path, join):
    cluster = Cluster(tmp_path).start(pauses_and_finishes, join).settle().go()
    assert cluster.wait() == [0, 0]
    cluster.wait_for(lambda: not any(node.processes() for node in cluster.nodes))
    assert not cluster.said() and not glob.glob(f"{tmp_path}/*/hangdoctor-*")


def receives_from_a_rank_that_is_stuck(rank):
    steps_until_go(rank)
    if rank == 1:
        time.sleep(1000)  # culprit
    dist.recv(torch.ones(4), 1)


def test_clock_skew_and_a_wait_that_one_node_takes_for_idle(tmp_path):
    source, library = SUPPORT / "five_hours_ahead.c", tmp_path / "skew.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    skewed = {"LD_PRELOAD": str(library)}
    cluster = Cluster(tmp_path, (1, 1))
    cluster.start(receives_from_a_rank_that_is_stuck, "directory", run=None, env=lambda node: skewed if node else {})
    finding = sole_finding(cluster.settle().go().diagnosis(), "absent", [1])
    assert cluster.line() in lines(finding) and finding.waited_s < 100
    (part,) = cluster.wait_for(lambda: cluster.nodes[1].parts)
    assert read_bundle(part).ranks[0].observed_ns / 1e9 - time.time() > 4 * 3600


def late_once(rank):
    steps_until_go(rank)
    while rank == 1 and not os.path.exists("../go-again"):
        time.sleep(0.1)
    while True:
        steps(1)
        time.sleep(0.1)


def test_recovery(tmp_path):
    cluster = Cluster(tmp_path, (1, 1)).start(late_once, "directory").settle().go()
    sole_finding(cluster.diagnosis(), "absent", [1])
    time.sleep(3)
    assert "recovered" not in cluster.nodes[0].stderr
    (tmp_path / "go-again").touch()
    cluster.wait_for(lambda: "the job has recovered" in cluster.nodes[0].stderr)
    cluster.wait_for(lambda: "the job has recovered" in cluster.nodes[1].stderr)
    assert len(cluster.nodes[0].bundles) == 1
    saved = [*cluster.nodes[0].bundles, *cluster.nodes[0].parts, *cluster.nodes[1].parts]
    assert len(saved) == 3 and all(read_bundle(path).recovered_after_s > 3 for path in saved)


def writes_once(rank):
    steps_until_go(rank)
    with open("checkpoint", "wb", buffering=0) as file:
        while rank == 1 and not os.path.exists("../go-again"):
            file.write(bytes(100_000))
            time.sleep(0.02)
    while True:
        steps(1)
        time.sleep(0.1)


def test_bundle_of_a_wait_for_a_working_rank_records_the_recovery(tmp_path):
    cluster = Cluster(tmp_path, (1, 1)).start(writes_once, "directory", stall_after=4).settle().go()
    assert cluster.diagnosis().state == "slow"
    time.sleep(4)
    assert cluster.diagnosis().recovered_after_s is None
    (tmp_path / "go-again").touch()
    assert cluster.wait_for(lambda: cluster.diagnosis().recovered_after_s) >= 8


def late_and_then_done(rank):
    steps_until_go(rank)
    while rank == 1 and not os.path.exists("../go-again"):
        time.sleep(0.1)
    steps(1)


def test_job_that_recovers_and_finishes_at_once_is_not_killed(tmp_path):
    cluster = Cluster(tmp_path, (1, 1))
    cluster.start(late_and_then_done, "directory", run=["--on-hang=kill", "--kill-after=500"]).settle().go()
    cluster.wait_for(lambda: "will end the job in" in cluster.nodes[0].stderr and cluster.nodes[1].parts)
    (tmp_path / "go-again").touch()
    assert cluster.wait() == [0, 0]
    assert cluster.diagnosis().recovered_after_s > 3


def mismatch_and_later_an_absent_rank(rank):
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    steps_until_go(rank)
    if rank == 3:
        dist.broadcast(torch.ones(4), 3, group=group)
    done = torch.zeros(1)
    while not done:
        time.sleep(0.05)
        dist.all_reduce(done := torch.tensor([float(os.path.exists("../go-again"))]), group=group)
    time.sleep(1000 * rank)
    dist.all_reduce(torch.ones(4), group=group)


def test_second_fault_on_nodes_that_have_already_raised_an_alarm(tmp_path):
    cluster = Cluster(tmp_path, (2, 2)).start(mismatch_and_later_an_absent_rank, "directory").settle().go()
    first, second = cluster.nodes
    assert [finding.kind for finding in cluster.diagnosis().findings] == ["mismatch"]
    (tmp_path / "go-again").touch()
    mismatch, absent = cluster.diagnosis(bundle=1).findings
    assert (mismatch.kind, absent.kind, absent.culprits) == ("mismatch", "absent", [2])
    cluster.wait_for(lambda: second.stderr.count("HUNG") == 2)
    time.sleep(8)
    assert len(first.bundles) == first.stderr.count("HUNG") == second.stderr.count("HUNG") == 2


@pytest.mark.parametrize("secret", ["", "0123456789abcdef0123"])
def test_a_node_kills_on_anothers_word_only_with_the_users_secret(tmp_path, secret):
    cluster = Cluster(tmp_path, (1, 1))
    cluster.start(last_rank_stays_away, "store", run=["--on-hang=kill"], env=lambda _: {"HANGDOCTOR_SECRET": secret})
    first, second = cluster.settle().go().nodes
    assert first.process.wait(LIMIT_S) == 3
    if secret:
        assert second.process.wait(LIMIT_S) == 3
        assert secret not in msgspec.json.encode(read_bundle(first.bundles[0])).decode()
    else:
        cluster.wait_for(lambda: "not ending this node's ranks" in second.stderr)
        assert second.process.poll() is None


def test_every_node_waits_for_kill_after_and_then_ends_its_ranks(tmp_path):
    cluster, secret = Cluster(tmp_path, (1, 1, 1)), {"HANGDOCTOR_SECRET": "0123456789abcdef0123"}
    cluster.start(last_rank_stays_away, "store", run=["--on-hang=kill", "--kill-after=15"], env=lambda _: secret)
    cluster.settle().go().wait_for(lambda: any("ending the job, because" in node.stderr for node in cluster.nodes))
    waiter = read_bundle(cluster.nodes[0].bundles[0]).ranks[0]
    assert time.time_ns() - waiter.operations[-1].entered_ns >= 14.9e9
    assert cluster.wait()[::2] == [3, 3]  # the rank between them may fail first, when its peers are gone


def mismatch_on_rank_1(rank):
    steps_until_go(rank)
    dist.broadcast(torch.ones(4), 0) if rank else dist.all_reduce(torch.ones(4))


def test_mismatch_between_nodes_does_not_wait_for_kill_after(tmp_path):
    cluster = Cluster(tmp_path, (1, 1))
    cluster.start(mismatch_on_rank_1, "directory", run=["--on-hang=kill", "--kill-after=1000"]).settle().go()
    assert 3 in cluster.wait() and cluster.diagnosis().findings[0].kind == "mismatch"


def test_two_jobs_on_the_same_nodes(tmp_path):
    cluster = Cluster(tmp_path, (1, 1))
    cluster.start(steady, "directory", port=29600, run=["--out=other"])
    cluster.start(last_rank_stays_away, "directory")
    cluster.wait_for(lambda: sum(node.stdout.count("ready") for node in cluster.nodes) == 4)
    sole_finding(cluster.go().diagnosis(), "absent", [1])
    ranks = read_bundle(cluster.nodes[0].bundles[0]).ranks
    assert [rank.environment["MASTER_PORT"] for rank in ranks] == ["29500"] * 2
    assert not glob.glob(f"{tmp_path}/*/other")


def test_job_that_a_scheduler_stops(tmp_path):
    cluster = Cluster(tmp_path, (1, 1)).start(steady, "directory").settle()
    for node in cluster.nodes:
        node.process.terminate()
    cluster.wait_for(lambda: not any(node.processes() for node in cluster.nodes))
    assert not cluster.said()


def says_ready(rank):
    ready(rank)
    time.sleep(1000)


def test_job_on_one_node_opens_no_port(tmp_path):
    cluster = Cluster(tmp_path, (2,)).start(says_ready, "store")
    (node,) = cluster.nodes
    cluster.wait_for(lambda: node.stdout.count("ready") == 2)
    time.sleep(4)
    (coordinator,) = node.processes("cli.coordinate")
    assert not node.coordinator_listens() and not coordinator.children()
