"""The parts of a job's nodes give the verdict that one look at the whole job would, whatever their clocks read."""

import msgspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.expected_facts import Like, assert_facts, like, who
from support.facts import fact, facts
from support.plans import plans, seeded
from support.simulator import DEVICE_FAULTS, HALTS, SLIPS, START_NS, Plan, simulate, skewed, split
from support.verdicts import HOUR, SECOND, gist, report

from hangdoctor.analysis.align.clocks import shifted
from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.anonymize import anonymize
from hangdoctor.bundle.merge import merge
from hangdoctor.model.blame import Blame
from hangdoctor.model.code import Frame, RaisedError, Stack
from hangdoctor.model.nodes import SilentNode
from hangdoctor.model.operations import Group, Operation
from hangdoctor.model.progress import Progress
from hangdoctor.model.snapshot import Ending, Gap, Process, Snapshot, Thresholds

briefly = settings(seeded, max_examples=seeded.max_examples // 3)


def two_nodes(fault="absent", hostname="node-{}", seed=3):
    """Returns the parts in the order of their ranks, on one clock, and the culprit."""
    snapshot, culprit = simulate(Plan(tp=2, pp=1, dp=2, steps=6, fault=fault, seed=seed))
    return sorted(split(snapshot, 2, 0, 0, hostname), key=lambda part: part.processes[0].rank), culprit


@briefly
@given(plans([None, *HALTS, *SLIPS, *DEVICE_FAULTS], whole=True), st.integers(1, 4), st.sampled_from(["n{}", "same"]))
def test_job_split_into_nodes_has_the_verdict_of_the_whole(plan, ranks_a_node, hostname):
    snapshot, _ = simulate(plan)
    assert gist(merge(split(snapshot, ranks_a_node, plan.seed, hostname=hostname))) == gist(snapshot)


@briefly
@given(plans(HALTS + SLIPS), st.integers(1, 4))
def test_neither_skew_nor_order_changes_a_word(plan, ranks_a_node):
    snapshot, _ = simulate(plan)
    assume(snapshot.processes)
    one, other = (
        diagnose(merge(split(snapshot, ranks_a_node, seed, skew_s))) for seed, skew_s in ((1, 0), (2, 40_000))
    )
    assert one == other


def test_every_time_of_an_operation_is_shifted():
    times = {name: 7 for name in Operation.__struct_fields__ if name.endswith("_ns")}
    process = Process(1, 7, operations=[replace(Operation("barrier", 1, 1, "finished", 7), **times)])
    assert [shifted(process, 5)] == skewed(Snapshot([process]), 5).processes


@pytest.mark.parametrize("hostname", ["node-{}", "same", ""])
def test_parts_may_repeat_and_may_have_been_merged_before(hostname):
    (first, second), _ = two_nodes(hostname=hostname)
    first.gaps, first.silent_nodes = (
        [Gap("stacks", "no", 100)],
        [SilentNode(second.processes[0].host, (2, 3), first.processes[0].host, 9)],
    )
    before, merged = msgspec.json.encode([first, second]), merge([first, second])
    assert [process.rank for process in merged.processes] == [0, 1, 2, 3]
    hosts = [node.host for node in merged.nodes]
    assert len(set(hosts)) == 2 and [(s.heard_by, s.host) for s in merged.silent_nodes] == [tuple(hosts)]
    for parts in ([second, first], [first, second, first], [merged, second], [first, merged], [merge([first]), second]):
        assert merge(parts) == merged
    assert msgspec.json.encode([first, second]) == before


def test_of_two_copies_of_a_node_the_fuller_one_is_taken_with_the_endings_of_both():
    (first, second), _ = two_nodes()
    short = replace(second, processes=[replace(p, operations=p.operations[-1:]) for p in second.processes])
    short.later_endings = {101: Ending(second.processes[0].observed_ns + 9 * SECOND, signal="SIGABRT")}
    short.gaps = [Gap("NCCL's RAS", "no answer")]
    merged = merge([merge([first, short]), second])
    assert [gap.why for gap in merged.gaps] == ["no answer"]
    assert merged.processes[2:] == second.processes
    assert fact(diagnose(merged), "ended_later") == Like(seconds=9, who=who(3), signal="SIGABRT", all_nodes_known=False)


def test_the_most_patient_node_sets_the_threshold_and_a_pause_counts_on_its_own_node():
    (first, second), culprit = two_nodes()
    assert gist(merge([first, replace(second, thresholds=Thresholds(900))])) == ("healthy", [])
    for part in (first, second):
        part.thresholds = Thresholds(120, counting_from_ns=START_NS)
    assert gist(merge([first, skewed(second, HOUR)]))[1][0][1] == [culprit]
    for part in (first, second):
        part.thresholds = Thresholds(120, counting_from_ns=part.processes[0].observed_ns - SECOND)
    assert gist(merge([first, skewed(second, HOUR)])) == ("healthy", [])


def test_report_names_the_host_and_keeps_equal_pids_apart():
    parts, culprit = two_nodes("frozen", hostname="gpu{}x")
    host, pid = f"gpu{culprit // 2}x", 100 + culprit % 2
    parts[0].gaps = [Gap("native stacks", "denied", 100)]
    merged = merge(parts)
    (finding,) = diagnose(merged).findings
    assert finding.culprit_hosts == {host: [pid]} and {place.host for place in finding.locations} == {host}
    text = report(merged)
    assert f"{host} (pid {pid})" in text and f"`kill -CONT {pid}` on {host}" in text
    assert "native stacks of rank 0: denied" in text
    merged.silent_nodes = [SilentNode("gpu7x", (8,), "gpu9x", 20)]
    assert b"gpu" not in msgspec.json.encode(anonymize(merged)[0])


def test_process_with_no_rank_is_told_from_its_namesake_on_another_node():
    def part(host, **state):
        engine = Process(7, START_NS + 90 * SECOND, host, role="engine", title="scheduler", started_ns=START_NS)
        engine.progress = Progress(5, START_NS, START_NS, 0)
        return Snapshot([replace(engine, **{"heartbeat_ns": engine.observed_ns, **state})])

    merged = merge([part("a"), part("b", stopped_by="a signal", heartbeat_ns=START_NS), part("c")])
    (finding,) = diagnose(merged).findings
    scheduler = Like(ranks=[], processes=[Like(pid=7, host="b", title="scheduler")])
    assert finding.facts[0] == like("stopped", who=scheduler, by="a signal")
    assert [process.host for process in merged.processes if process in Blame([finding])] == ["b"]


def test_child_of_a_namesake_on_another_node_is_not_the_culprits():
    parts, culprit = two_nodes()
    rank, other = parts[culprit // 2].processes[culprit % 2], parts[1 - culprit // 2]
    rank.stacks = [
        Stack(1, (Frame("/usr/lib/python3.11/subprocess.py", 1, "wait"), *rank.stacks[0].frames), is_main=True)
    ]
    other.processes.append(Process(555, rank.observed_ns, other.processes[0].host, rank.pid, command=["sleep"]))
    assert not facts(diagnose(merge(parts)).findings[0], "child_at") and "555" not in report(merge(parts))
    parts[culprit // 2].processes.append(Process(556, rank.observed_ns, rank.host, rank.pid, command=["sleep"]))
    (finding,) = diagnose(merge(parts)).findings
    assert_facts(finding, like("child_at", who=who(pids=[556])))


def dead_job(ends, skew_ns, has_history=True):
    """Each of `ends` is a rank's way to die, and how many milliseconds after the others began to wait."""
    parts, _ = two_nodes()
    for process in (process for part in parts for process in part.processes):
        how, after_ms = ends.get(process.rank, ("SIGTERM", 100_000))
        at_ns = process.heartbeat_ns = process.observed_ns - 595 * SECOND + after_ms * 10**6
        process.ending = Ending(at_ns, signal=how) if how.startswith("SIG") else Ending(at_ns, 1)
        process.exceptions = [] if how.startswith("SIG") else [RaisedError(1, "uncaught", how, "", at_ns)]
        process.operations = process.operations if has_history else []
    return merge([parts[0], skewed(parts[1], skew_ns)])


@pytest.mark.parametrize("skew_ns", [-7 * HOUR, 0, 7 * HOUR])
@pytest.mark.parametrize(
    ("ends", "has_history", "culprits"),
    [
        ({3: ("SIGKILL", 0), 0: ("ValueError", 900)}, True, [3]),
        ({3: ("SIGKILL", 900), 0: ("ValueError", 0)}, True, [0]),
        ({3: ("SIGKILL", 0), 0: ("DistNetworkError", 1)}, True, [3]),
        ({3: ("SIGKILL", 0), 0: ("ValueError", 1)}, True, []),
        ({3: ("SIGSEGV", 0), 0: ("SIGSEGV", 1)}, True, []),
        ({3: ("ValueError", 0), 0: ("ValueError", 1)}, True, [0, 3]),
        ({3: ("SIGSEGV", 1), 0: ("SIGTERM", 0)}, True, [3]),
        ({3: ("SIGKILL", 0), 0: ("ValueError", 900)}, False, []),
        ({3: ("ValueError", 0), 0: ("SIGTERM", 900)}, False, [3]),
    ],
)
def test_order_of_deaths_decides_only_where_the_clocks_can_tell_it(ends, has_history, culprits, skew_ns):
    (finding,) = diagnose(dead_job(ends, skew_ns, has_history)).findings
    assert (finding.kind, finding.culprits) == ("exited", culprits)
    assert [tie["reason"] for tie in facts(finding, "tie")] == ([] if culprits else ["clocks_too_coarse"])


@pytest.mark.parametrize("state", ["finished", "blocked"])
def test_rank_that_arrives_between_two_nodes_parts_is_no_hang(state):
    def node(rank, observed_s, state, entered_s):
        process = Process(rank + 1, START_NS + int(observed_s * SECOND), f"n{rank}", role="rank", rank=rank)
        process.world_size, process.heartbeat_ns = 2, process.observed_ns
        process.groups = [Group(1, "default", (0, 1), "0", issued=21)]
        past = [START_NS + (step - 21) * SECOND for step in range(1, 21)]
        process.operations = [Operation("all_reduce", 1, seq, "finished", at) for seq, at in enumerate(past, 1)]
        process.operations.append(Operation("all_reduce", 1, 21, state, START_NS + int(entered_s * SECOND)))
        for op in process.operations:
            op.finished_ns = op.entered_ns + 10**6 if op.state == "finished" else 0
        return Snapshot([process], Thresholds(15, True, counting_from_ns=START_NS - 500 * SECOND))

    waiter = node(0, 100, "blocked", 0)
    assert gist(merge([waiter, node(1, 100.8, state, 100.3)])) == ("healthy", [])
    assert gist(merge([waiter, node(1, 100.8, "blocked", 0.1)]))[1] == [("transport", [], [0, 1])]


@pytest.mark.parametrize("status", [1, None])
@pytest.mark.parametrize(("stopping_s", "state"), [(-0.01, "healthy"), (5, "failed")])
def test_actor_that_is_killed_sooner_than_its_next_heartbeat(stopping_s, state, status):
    snapshot, _ = simulate(Plan(tp=1, pp=1, dp=2, steps=6, fault=None, seed=3))
    parts = sorted(split(snapshot, 1, 0, 0), key=lambda part: part.ranks[0].rank)
    (killed,), (other,) = (part.ranks for part in parts)
    killed.ending = Ending(killed.heartbeat_ns + SECOND // 25, status=status)
    stopping_ns = killed.ending.at_ns + int(stopping_s * SECOND)
    other.ending = Ending(killed.ending.at_ns + SECOND, status=1)
    killed.observed_ns = other.observed_ns = killed.ending.at_ns + 6 * SECOND
    parts[1].processes.append(Process(7, other.observed_ns, other.host, role="engine", stopping_ns=stopping_ns))
    for view in killed.groups:
        view.numbering = "backend"  # its recorder had not been found yet
    assert gist(merge(parts))[0] == state
