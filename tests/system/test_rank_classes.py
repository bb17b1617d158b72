"""A few nodes of each class stand for a large job, and the verdict is that of the whole job."""

import json
import random
import zipfile
from unittest import mock

import msgspec
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.facts import assert_fact
from support.large_jobs import FAULTS, LargeJob
from support.paths import FIXTURES
from support.plans import seeded
from support.simulated_cluster import SimulatedCluster
from support.simulator import DEVICE_FAULTS, HALTS, SLIPS, Plan, simulate_faults, split

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.merge import merge
from hangdoctor.bundle.parts import encode_part, shrink
from hangdoctor.bundle.reader import read_bundle
from hangdoctor.bundle.trimming import DETAILED_UP_TO, keep_latest, trimmed
from hangdoctor.bundle.writer import write_bundle
from hangdoctor.cli.main import main
from hangdoctor.cluster import joining
from hangdoctor.cluster.messages import Alarm, NodeStatus, Part
from hangdoctor.cluster.node_selection import NodeSelection
from hangdoctor.model.code import RaisedError
from hangdoctor.model.hardware import CounterDelta
from hangdoctor.model.operations import Excerpt, SetupCall
from hangdoctor.model.snapshot import Ending, Note
from hangdoctor.monitor.cluster_events import JointVerdict

RANKS = 176  # 11 replicas of 2 nodes: the smallest job in which more than half of the nodes can be left out


def sent(part):
    """As in a job that is large enough for summaries."""
    with mock.patch.object(joining, "SUMMARIES_ABOVE", 1):
        message = joining.part_of(1, part)
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=Part)


def joined(messages):
    own, *others = (joining.received(f"node {node}", message) for node, message in enumerate(messages))
    return joining.join(own, others)


def large_job(fault, on_device=True, ranks=RANKS, **options):
    job = LargeJob(ranks, fault, stages=2, on_device=on_device, journal=460, **options)
    return job, list(job.parts())


def verdict(diagnosis):
    return diagnosis.state, [(f.kind, f.confidence, f.culprits, f.waiting) for f in diagnosis.findings]


def blamed_ranks(diagnosis):
    return {rank for finding in diagnosis.findings for rank in finding.culprits}


def assert_as_whole_job(job, parts):
    """Returns the ranks that were not read."""
    snapshot, diagnosis = joined(map(sent, parts))
    whole = diagnose(merge([trimmed(part, DETAILED_UP_TO) for part in parts]))
    assert {finding.kind for finding in diagnosis.findings} == {FAULTS[job.fault]} and diagnosis.state == whole.state
    assert sorted(rank for finding in diagnosis.findings for rank in finding.culprits) == job.culprits
    for finding, expected in zip(diagnosis.findings, whole.findings, strict=True):
        assert replace(finding, locations=[], waited_s=0) == replace(expected, locations=[], waited_s=0)
        assert set(finding.locations) <= set(expected.locations) and finding.locations[:1] == expected.locations[:1]
        assert finding.waited_s == pytest.approx(expected.waited_s, abs=2)  # the nodes are not seen at one moment
    assert sorted([*snapshot.represented, *(process.rank for process in snapshot.ranks)]) == list(range(job.ranks))
    return snapshot.represented


@pytest.fixture
def any_share_is_worthwhile(monkeypatch):
    """A job in which half of the nodes can be left out would take long to simulate."""
    monkeypatch.setattr(NodeSelection, "is_worthwhile", True)


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "all dead"])
def test_findings_are_those_of_the_whole_job(fault):
    assert bool(assert_as_whole_job(*large_job(fault))) == (fault != "world half absent")


@pytest.mark.usefixtures("any_share_is_worthwhile")
@pytest.mark.parametrize(("fault", "watchdog_s"), [("all dead", 0), ("absent", 30), ("transport", 30), ("mismatch", 1)])
def test_ranks_that_have_ended_stand_for_each_other(fault, watchdog_s):
    assert assert_as_whole_job(*large_job(fault, ranks=320, watchdog_s=watchdog_s))


@pytest.mark.usefixtures("any_share_is_worthwhile")
@pytest.mark.parametrize("fault", ["absent", "exited", "frozen"])
def test_fault_in_every_replica_needs_only_the_nodes_of_its_culprits(fault):
    """The headline may take its example from another replica."""
    job, parts = large_job(fault, in_every_replica=True)
    (snapshot, diagnosis), whole = joined(map(sent, parts)), diagnose(merge(parts))
    (finding,), (expected,) = diagnosis.findings, whole.findings
    assert verdict(diagnosis) == verdict(whole) and finding.culprit_hosts == expected.culprit_hosts
    assert finding.culprits == ([] if fault == "exited" else job.culprits)  # the clocks cannot tell which was first
    assert snapshot.represented and snapshot.represented.isdisjoint(job.culprits)


faults = st.sampled_from([*HALTS, *SLIPS, *DEVICE_FAULTS, "transport"])
wide_plans = st.builds(
    Plan,
    tp=st.integers(1, 2),
    pp=st.integers(1, 2),
    dp=st.integers(12, 16),
    steps=st.integers(1, 5),
    fault=faults,
    seed=st.integers(0, 2**32),
    on_device=st.booleans(),
    markers=st.booleans(),
    second_fault=st.none() | faults,
    missing_share=st.sampled_from([0, 0, 0, 0.03]),
    run_ahead=st.sampled_from([0, 1, 9]),
)


def test_random_jobs_get_the_verdict_of_the_whole_job():
    were_represented = []

    @settings(seeded, max_examples=100)
    @given(wide_plans)
    def check(plan):
        plan.on_device |= plan.fault in DEVICE_FAULTS or plan.second_fault in DEVICE_FAULTS
        parts = split(simulate_faults(plan)[0], 1, plan.seed)
        snapshot, diagnosis = joined(map(sent, parts))
        assert verdict(diagnosis) == verdict(diagnose(merge(parts)))
        were_represented.append(bool(snapshot.represented))

    check()
    assert sum(were_represented) > len(were_represented) / 4


def end_ranks(snapshot, manner, chance):
    """Each at its own time. With `crash`, one of them ends first, in a way that others end in later."""
    at_ns = snapshot.ranks[0].observed_ns - 10 * 10**9
    first, spread_s = chance.choice(snapshot.ranks), chance.choice([0.001, 0.05, 5])
    for process in (process for process in snapshot.ranks if not process.ending):
        how = chance.choice(MANNERS[manner])
        if manner == "crash" and process is first:
            how, own_ns = "SIGKILL", at_ns - int(chance.choice([0.002, 0.1, 60]) * 10**9)
        else:
            own_ns = at_ns + int(chance.uniform(0, spread_s) * 10**9)
        if how == "alive":
            continue
        process.ending = Ending(own_ns, signal=how) if how.startswith("SIG") else Ending(own_ns, 1)
        process.exceptions = [] if process.ending.signal else [RaisedError(1, "uncaught", how, "", own_ns)]
        process.heartbeat_ns, process.stacks = min(process.heartbeat_ns, own_ns - chance.getrandbits(25)), []


MANNERS = {
    "none": ["alive"],
    "watchdog": ["SIGABRT", "SIGTERM"],
    "under way": ["SIGABRT", "alive"],
    "errors": ["DistBackendError", "SIGTERM"],
    "crash": ["DistBackendError", "SIGKILL"],
    "cancelled": ["SIGTERM"],
    "same bug": ["ValueError", "DistBackendError"],
}


@pytest.mark.usefixtures("any_share_is_worthwhile")
def test_random_jobs_that_end_or_fail_in_every_replica_get_the_verdict_of_the_whole_job():
    """Ends that are closer than the clocks can tell may be judged otherwise, but blame no other rank."""
    were_equal = []

    @settings(seeded, max_examples=120)
    @given(wide_plans, st.sampled_from(list(MANNERS)), st.booleans())
    def check(plan, manner, in_every_replica):
        plan.on_device |= plan.fault in DEVICE_FAULTS or plan.second_fault in DEVICE_FAULTS
        plan.in_every_replica = (in_every_replica or manner == "none") and plan.tp * plan.pp > 1
        snapshot, _ = simulate_faults(plan)
        end_ranks(snapshot, manner, random.Random(plan.seed))
        parts = split(snapshot, 1, plan.seed)
        snapshot, diagnosis = joined(map(sent, parts))
        if snapshot.represented:
            whole = diagnose(merge(parts))
            assert blamed_ranks(diagnosis) <= blamed_ranks(whole)
            were_equal.append(verdict(diagnosis) == verdict(whole))

    check()
    assert len(were_equal) > 30 and sum(were_equal) > 0.9 * len(were_equal)


def test_mismatch_that_is_only_queued_on_a_device_is_found():
    _, parts = large_job("absent")
    odd = next(rank for part in parts[8:] for rank in part.ranks if rank.operations[-40].queued)
    at = next(at for at, op in enumerate(odd.operations) if op.queued and op.name == "all_reduce" and op.group == 1)
    odd.operations[at] = replace(odd.operations[at], reduce_op="MAX")
    assert odd.rank in blamed_ranks(joined(map(sent, parts))[1])


@settings(seeded, max_examples=40)
@given(wide_plans, st.sampled_from([1, 4, 20]))
def test_long_and_short_histories_side_by_side_blame_no_innocent_rank(plan, room):
    plan.on_device, plan.second_fault, plan.run_ahead = plan.on_device or plan.fault in DEVICE_FAULTS, None, 0
    snapshot, planted = simulate_faults(plan)
    parts = split(snapshot, 1, plan.seed)
    messages = [replace(sent(part), content=encode_part(keep_latest(part, room))) for part in parts]
    with mock.patch.object(joining, "DETAILED_RANKS", 5):
        _, diagnosis = joined(messages)
    assert blamed_ranks(diagnosis) <= planted.keys()


def test_replicas_whose_tensors_differ_are_still_alike():
    job, parts = large_job("absent")
    for process in (process for part in parts for process in part.ranks):
        shape = (1 + process.rank % (RANKS // 2) // 8, 4096)
        process.operations = [
            replace(op, inputs=(replace(op.inputs[0], shape=shape),)) if op.site < 300 else op
            for op in process.operations
        ]
    snapshot, diagnosis = joined(map(sent, parts))
    assert snapshot.represented and [finding.culprits for finding in diagnosis.findings] == [job.culprits]


@pytest.mark.parametrize("group", [1, 2, 3])
def test_old_mismatch_keeps_its_culprit(group):
    """It lies further back than the history that every rank sends."""
    _, parts = large_job("world transport", on_device=False)
    operations = parts[9].ranks[5].operations
    at = next(at for at in range(-250, 0) if operations[at].group == group and operations[at].reduce_op)
    operations[at] = replace(operations[at], reduce_op="MAX")

    def blamed(diagnosis):
        return [finding.culprits for finding in diagnosis.findings if finding.kind == "mismatch"]

    assert blamed(diagnose(merge([shrink(part, 16_384) for part in parts]))) == []
    snapshot, diagnosis = joined(map(sent, parts))
    assert snapshot.represented and blamed(diagnosis) == [[77]]


def test_mismatch_that_only_the_call_logs_still_have():
    _, parts = large_job("world transport", on_device=False)
    for process in (process for part in parts for process in part.ranks):
        call = replace(process.operations[0], name="all_reduce", group=1, seq=1, peer=None)
        process.groups[0].excerpt = Excerpt([replace(call, reduce_op="MAX" if process.rank == 77 else "SUM")], 1)
    snapshot, diagnosis = joined(map(sent, parts))
    assert snapshot.represented and [f.culprits for f in diagnosis.findings if f.kind == "mismatch"] == [[77]]


@pytest.mark.parametrize("oddity", ["port", "version", "variable"])
def test_node_that_differs_in_any_way_speaks_for_itself(oddity):
    _, parts = large_job("world transport")
    odd = parts[9]
    if oddity == "port":
        odd.hardware[0].ports[0].deltas = [CounterDelta("link_downed", 1, odd.hardware[0].observed_ns)]
    elif oddity == "version":
        odd.ranks[0].versions["nccl"] = "2.27.3"
    else:
        odd.ranks[0].environment["NCCL_PROTO"] = "LL"
    snapshot, diagnosis = joined(map(sent, parts))
    assert snapshot.represented and 72 not in snapshot.represented
    assert diagnosis.findings[0].evidence == diagnose(merge(parts)).findings[0].evidence


def test_threshold_of_a_node_that_is_not_read_still_holds():
    _, parts = large_job("world transport")
    parts[9].thresholds = replace(parts[9].thresholds, stall_after_s=120)
    assert joined(map(sent, parts))[1].state == diagnose(merge(parts)).state == "healthy"


def test_nothing_is_said_of_notes_that_were_not_read():
    job, parts = large_job("absent")
    for process in (process for part in parts for process in part.ranks):
        tokens = {job.culprit: 7, 77: 99}.get(process.rank, 8)
        process.notes = [Note(n, {"step": n, "tokens": tokens if n == 9 else 8}, serial=n) for n in range(1, 10)]
    snapshot, diagnosis = joined(map(sent, parts))
    noted = [fact for finding in diagnosis.findings for fact in finding.facts if fact["code"] == "notes_differ"]
    named = {rank for fact in noted for value in fact["values"] for rank in value["ranks"]}
    assert job.culprit in named and 77 in snapshot.represented - named


def test_wait_in_a_set_up_call_needs_every_rank():
    job, parts = large_job("absent")
    late = parts[job.culprit // 8].ranks[job.culprit % 8]
    late.setup_calls = [SetupCall("new_group", "blocked", late.operations[-1].entered_ns + 1, members=(0, 99))]
    assert len(joined(map(sent, parts))[0].ranks) == RANKS


def test_part_that_cannot_be_read_is_a_gap_and_blames_nobody():
    job, parts = large_job("absent")
    messages = list(map(sent, parts))
    messages[job.culprit // 8].detail = messages[job.culprit // 8].content = b"text"
    snapshot, diagnosis = joined(messages)
    assert [gap.what for gap in snapshot.gaps] == [f"the evidence of node node {job.culprit // 8}"]
    assert diagnosis.state == "hung" and not any(finding.culprits for finding in diagnosis.findings)


def test_bundle_gives_the_same_verdict_and_says_where_the_rest_is(tmp_path):
    job, parts = large_job("mismatch")
    snapshot, diagnosis = joined(map(sent, parts))
    bundle = write_bundle(tmp_path, snapshot, diagnosis, "")
    with zipfile.ZipFile(bundle) as archive:
        assert json.loads(archive.read("manifest.json"))["version"] == 3
    assert read_bundle(bundle) == snapshot
    assert_fact(diagnosis, "ranks_represented", count=len(snapshot.represented), analysed=len(snapshot.ranks))

    def run(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    left_out = min(snapshot.represented)
    its_part = write_bundle(tmp_path / "parts", parts[left_out // 8], diagnosis, "")
    for paths in ([bundle], [bundle, its_part]):
        again = msgspec.json.decode(run("analyze", *paths, "--json").stdout, type=type(diagnosis))
        assert again.findings == diagnosis.findings
    for name in ("page.html", "issue.md", "trace.json"):
        assert run("report", bundle, "-o", tmp_path / name, "--anonymize").exit_code == 0
        assert "No process was found" not in (tmp_path / name).read_text()
    refused = run("show", bundle, "--rank", left_out)
    assert refused.exit_code and "parts/" in refused.output
    assert run("show", bundle, "--rank", job.culprit).exit_code == 0


def test_released_format_3_opens_whole():
    snapshot = read_bundle(FIXTURES / "bundle-v3.zip")
    (finding,) = diagnose(snapshot).findings
    assert (finding.kind, len(finding.culprits), len(finding.waiting), len(snapshot.ranks)) == ("absent", 1, 11, 4)


def test_round_of_real_monitors(tmp_path, monkeypatch):
    monkeypatch.setattr(joining, "SUMMARIES_ABOVE", 1)
    cluster = SimulatedCluster(tmp_path)
    try:
        leader, *_ = nodes = cluster.launch("absent", dp=12)
        for node in nodes:
            node.status = NodeStatus(Alarm.FAULT)
        cluster.until(lambda: JointVerdict in leader.event_types)
    finally:
        cluster.close()
    incident = next(event for event in leader.events if isinstance(event, JointVerdict)).confirmed.incident
    (finding,) = incident.diagnosis.findings
    assert (finding.culprits, len(finding.waiting)) == ([cluster.culprit], 11) and incident.snapshot.represented
