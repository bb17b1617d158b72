"""Faults that are reported long before the threshold, and their twins that may still end."""

import pytest
from support.small_jobs import NOW_NS, OWN_LINE, SECOND, STDLIB, at, job, last_rank_absent, rank

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.analysis.escalation import is_unproven_spin
from hangdoctor.model.activity import Activity
from hangdoctor.model.code import Frame, SourceLine, Stack
from hangdoctor.model.conditions import Thread
from hangdoctor.model.operations import Group, Link, Operation
from hangdoctor.model.snapshot import Node, Phase, Thresholds

IN_EVENT = (Frame(f"{STDLIB}/threading.py", 1, "wait"), Frame(f"{STDLIB}/threading.py", 2, "wait"), at(OWN_LINE))
UNTIMED = {"sleeps_s": 1e9, "on_futex": True}


def findings(snapshot, age_s, confirm_after_s=1.4, **thresholds):
    """Every wait, and every stop, has lasted `age_s`."""
    snapshot.thresholds = Thresholds(confirm_after_s=confirm_after_s, **thresholds)
    for process in snapshot.processes:
        for op in process.operations:
            op.entered_ns = NOW_NS - int(age_s * SECOND) - (len(process.operations) - op.seq) * 1000
            op.finished_ns = op.finished_ns and op.entered_ns
        process.heartbeat_ns = NOW_NS - int(age_s * SECOND) * bool(process.stopped_by)
    return [(finding.kind, finding.culprits) for finding in diagnose(snapshot).findings]


def cycle():
    """Rank 1 waits on a second group, where rank 0 has made every call but that one."""
    snapshot = job(rank(0, waits_in="all_reduce"), rank(1, waits_in="barrier"))
    first, second = snapshot.processes
    first.groups.append(Group(2, "1", (0, 1)))
    second.groups.append(Group(2, "1", (0, 1), issued=1))
    second.groups[0].issued -= 1
    second.operations[-1].group, second.operations[-1].seq = 2, 1
    for op in (*first.operations, *second.operations):
        op.thread, op.host_timeout_s = first.stacks[0].thread, 1800
    first.stacks[0].sleeps_s = second.stacks[0].sleeps_s = 1e9
    return snapshot


@pytest.mark.parametrize(("age_s", "confirm_after_s", "kinds"), [(2, 1.4, ["deadlock"]), (1, 1.4, []), (2, 0, [])])
def test_cycle_needs_only_confirmation(age_s, confirm_after_s, kinds):
    assert [kind for kind, _ in findings(cycle(), age_s, confirm_after_s)] == kinds


@pytest.mark.parametrize("is_preliminary", [False, True])
def test_cycle_without_stacks_only_calls_for_them(is_preliminary):
    (snapshot := cycle()).processes[1].stacks = []
    assert bool(findings(snapshot, 2, is_preliminary=is_preliminary)) == is_preliminary


@pytest.mark.parametrize("way_out", ["a timer", "a callback", "a short timeout", "a timed wait", "an inferred wait"])
def test_cycle_with_a_way_out_gets_the_threshold(way_out):
    def snapshot():
        found = cycle()
        process = found.processes[1]
        op = process.operations[-1]
        if way_out == "a timer":
            process.stacks.append(Stack(2, IN_EVENT[:2], "Thread-1", sleeps_s=5, on_futex=True))
        elif way_out == "a callback":
            process.operations[-2].state, process.operations[-2].awaited = "unknown", True
        elif way_out == "a timed wait":
            process.stacks[0].sleeps_s = 5
        elif way_out == "a short timeout":
            op.host_timeout_s = 10
        elif way_out == "an inferred wait":
            op.state, op.awaited = "issued", True
        return found

    assert findings(snapshot(), 3) == []
    assert [kind for kind, _ in findings(snapshot(), 16)] == ["deadlock"]


@pytest.mark.parametrize(
    ("stopped_by", "age_s", "is_chosen", "is_reported"),
    [
        ("a signal", 4, False, True),
        ("the cgroup freezer", 4, False, True),
        ("a signal", 3, False, False),
        ("a debugger", 12, False, False),
        ("a signal", 12, True, False),
    ],
)
def test_stopped_rank_that_others_need(stopped_by, age_s, is_chosen, is_reported):
    snapshot, stopped = last_rank_absent()
    stopped.stopped_by = stopped_by
    assert findings(snapshot, age_s, chosen_by_user=is_chosen) == [("frozen", [2])] * is_reported


def test_stopped_rank_that_nobody_needs_yet_gets_the_threshold():
    snapshot = job(rank(0), rank(1))
    snapshot.processes[1].stopped_by = "a signal"
    assert findings(snapshot, 12) == []


def main_thread(frames=None, **fields):
    return Stack(1, frames or (at(OWN_LINE),), "MainThread", is_main=True, **fields)


@pytest.mark.parametrize(
    ("stacks", "is_reported"),
    [
        ([main_thread(sleeps_s=3600)], True),
        ([main_thread(IN_EVENT, **UNTIMED)], True),
        ([main_thread(IN_EVENT, **UNTIMED), Stack(2, (at(70),), "Thread-1", sleeps_s=3600)], True),
        ([main_thread(sleeps_s=8)], False),
        ([main_thread(IN_EVENT, sleeps_s=8, on_futex=True)], False),
        ([main_thread(IN_EVENT, **UNTIMED, takes_signals=True)], False),
        ([main_thread(**UNTIMED)], False),
        ([main_thread(IN_EVENT, **UNTIMED), Stack(2, (at(70),), "Thread-1")], False),
    ],
    ids=["long sleep", "event", "setter sleeps", "short sleep", "timed event", "signal", "native wait", "setter runs"],
)
def test_late_rank_that_cannot_wake(stacks, is_reported):
    snapshot, late = last_rank_absent()
    late.stacks = stacks
    assert findings(snapshot, 3) == [("absent", [2])] * is_reported


def ticker(**fields):
    return Stack(2, (at(70), Frame(f"{STDLIB}/threading.py", 1, "_bootstrap")), "Thread-1", tid=7, **fields)


def in_threading(*functions):
    return (*(Frame(f"{STDLIB}/threading.py", 1, function) for function in functions), at(OWN_LINE))


@pytest.mark.parametrize(
    ("frames", "loop_test", "is_reported"),
    [
        (IN_EVENT, "not stop.wait(1)", True),
        (in_threading("_wait_for_tstate_lock", "join"), "True", True),
        (in_threading("_wait_for_tstate_lock", "join"), "not stop.wait(1)", False),
        (in_threading("wait", "wait_for", "_wait", "wait"), "True", False),
    ],
    ids=["event", "join of an endless thread", "join", "barrier"],
)
def test_thread_that_only_ticks_wakes_nobody(frames, loop_test, is_reported):
    snapshot, late = last_rank_absent(lines={70: SourceLine("time.sleep(1)", loops=((69, loop_test),))})
    late.stacks = [main_thread(frames, **UNTIMED), ticker(only_ticks=True)]
    assert findings(snapshot, 3) == [("absent", [2])] * is_reported


def test_event_beside_a_native_thread_that_runs_callbacks_gets_the_threshold():
    snapshot, late = last_rank_absent()
    late.stacks, late.threads = [main_thread(IN_EVENT, **UNTIMED)], [Thread(9, "grpc_global_tim", "S")]
    assert findings(snapshot, 3) == []


def in_steady_loop(calls=1000, name="all_reduce"):
    """The late rank has an old thread of which nothing is known."""
    steps = ["all_reduce", name] * (calls // 2)
    snapshot = job(rank(0, steps, name), rank(1, steps))
    for process in snapshot.processes:
        for op in process.operations:
            op.thread = 1
    late = snapshot.processes[1]
    late.stacks = [main_thread(sleeps_s=3600), ticker(age_s=600)]
    return snapshot, late


@pytest.mark.parametrize(
    "doubt", ["", "a short history", "another caller", "an ended caller", "a new thread", "a new site", "an event"]
)
def test_sleep_of_the_only_thread_that_issues(doubt):
    snapshot, late = in_steady_loop(900 if doubt == "a short history" else 1000)
    if doubt == "another caller":
        late.operations[5].thread = 2
    elif doubt == "an ended caller":
        late.operations[5].thread, late.operations[5].thread_name = 3, "saver"
    elif doubt == "a new thread":
        late.stacks[1].age_s = 2
    elif doubt == "a new site":
        snapshot.processes[0].operations[-1].site = 99
    elif doubt == "an event":
        late.stacks[0] = main_thread(IN_EVENT, **UNTIMED)
    assert findings(snapshot, 3) == [("absent", [1])] * (not doubt)


@pytest.mark.parametrize(
    ("stack", "is_reported"), [(main_thread(sleeps_s=3600), True), (main_thread(IN_EVENT, **UNTIMED), False)]
)
def test_sender_of_a_broadcast_is_reported_early_only_in_a_long_sleep(stack, is_reported):
    snapshot, late = in_steady_loop(name="broadcast")
    late.stacks = [stack]
    assert findings(snapshot, 3) == [("absent", [1])] * is_reported


@pytest.mark.parametrize(
    ("owner", "other", "is_reported"),
    [
        (101, {}, True),
        (7, {"sleeps_s": 3600}, True),
        (7, {**UNTIMED, "mutex_owner": 101}, True),
        (7, {"sleeps_s": 8}, False),
        (7, UNTIMED, False),
        (8, {"sleeps_s": 3600}, False),
    ],
    ids=["itself", "a sleeper", "a cycle", "a short sleeper", "one in another wait", "a native thread"],
)
def test_native_mutex_by_its_owner(owner, other, is_reported):
    snapshot, late = in_steady_loop()
    late.stacks = [main_thread(**UNTIMED, mutex_owner=owner), ticker(age_s=600, **other)]
    assert findings(snapshot, 3) == [("absent", [1])] * is_reported


@pytest.mark.parametrize(("has_used_both", "is_reported"), [(True, True), (False, False)])
def test_cycle_beside_an_unknown_thread_must_be_on_groups_of_the_loop(has_used_both, is_reported):
    snapshot = cycle()
    for process in snapshot.processes:
        process.groups.append(Group(3, "2", (process.rank,), issued=1000))
        process.stacks.append(ticker(age_s=600))
        if has_used_both:
            process.groups[1].issued += 1
            process.operations.insert(0, Operation("barrier", 2, 1, "finished", 0, finished_ns=1, thread=1))
    snapshot.processes[1].operations[-1].seq += has_used_both
    assert [kind for kind, _ in findings(snapshot, 2)] == ["deadlock"] * is_reported


@pytest.mark.parametrize("is_routine", [True, False])
def test_cycle_beside_an_unknown_thread_that_could_send(is_routine):
    snapshot, receiver = in_steady_loop()
    sender = snapshot.processes[0]
    sender.stacks = [main_thread(sender.stacks[0].frames, **UNTIMED), ticker(age_s=600)]
    sender.operations[-1].host_timeout_s = 1800
    site = receiver.operations[0].site if is_routine else 99
    receiver.operations.append(Operation("recv", 1, 1001, "blocked", 0, peer=0, site=site, thread=1))
    receiver.links, sender.links = [Link(1, "recv", 0, 0, 1001)], [Link(1, "send", 1, 0, 1000)]
    assert [kind for kind, _ in findings(snapshot, 3)] == ["deadlock"] * is_routine


@pytest.mark.parametrize(
    ("line", "other_ends", "peer_has_thread", "is_reported"),
    [
        ("os.read(pipe, 1)", (), True, True),
        ("library.run()", (), False, False),
        ("os.read(pipe, 1)", (100,), False, True),
        ("os.read(pipe, 1)", (100,), True, False),
        ("os.read(pipe, 1)", (100, 555), False, False),
    ],
    ids=["its own", "native code", "of a rank that waits", "of a rank with a thread", "of a rank that runs"],
)
def test_pipe_by_who_holds_its_other_end(line, other_ends, peer_has_thread, is_reported):
    snapshot, late = last_rank_absent(lines={OWN_LINE: SourceLine(line)})
    late.stacks = [main_thread(**UNTIMED, sleeps_on="read", other_ends=other_ends)]
    peer = snapshot.processes[0]
    peer.operations[-1].thread, peer.operations[-1].host_timeout_s, peer.stacks[0].sleeps_s = 1, 1800, 1e9
    peer.stacks += [ticker()] * peer_has_thread
    assert findings(snapshot, 3) == [("absent", [2])] * is_reported


@pytest.mark.parametrize(("others_resumed_s", "is_reported"), [(60, True), (2, False)])
def test_stopped_rank_that_is_alone_on_its_node(others_resumed_s, is_reported):
    snapshot, stopped = last_rank_absent()
    stopped.stopped_by = "a signal"
    for process in snapshot.processes:
        process.host = "b" if process is stopped else "a"
    resumed_ns = NOW_NS - others_resumed_s * SECOND
    snapshot.nodes = [Node("a", "a", counting_from_ns=resumed_ns), Node("b", "b", counting_from_ns=NOW_NS)]
    assert findings(snapshot, 4) == [("frozen", [2])] * is_reported


@pytest.mark.parametrize("excuse", ["busy", "phase", "chosen threshold"])
def test_sleeping_rank_with_an_excuse_gets_the_threshold(excuse):
    snapshot, late = last_rank_absent()
    late.stacks = [main_thread(sleeps_s=3600)]
    late.busy_ns = NOW_NS * (excuse == "busy")
    late.phases = [Phase("save", NOW_NS - 3 * SECOND, timeout_s=60)] * (excuse == "phase")
    assert findings(snapshot, 3, chosen_by_user=excuse == "chosen threshold") == []


def test_sleeping_rank_is_reported_together_with_another_late_one():
    snapshot = job(rank(0, waits_in="all_reduce"), rank(1), rank(2))
    snapshot.processes[2].stacks = [main_thread(sleeps_s=3600)]
    assert findings(snapshot, 3) == []
    assert findings(snapshot, 16) == [("absent", [1, 2])]


@pytest.mark.parametrize(("lines", "is_unproven"), [([1, 1], True), ([1] * 8, False), ([1, 2], False)])
def test_spin_is_proven_only_by_many_samples(lines, is_unproven):
    snapshot, absent = last_rank_absent()
    absent.stacks[0].earlier = tuple(at(OWN_LINE + line - 1) for line in lines)
    absent.threads = [Thread(absent.pid, "python", "R", cpu_share=1.0)]
    (finding,) = diagnose(snapshot).findings
    assert (finding.culprits, is_unproven_spin(finding, snapshot)) == ([2], is_unproven)


@pytest.mark.parametrize(("earlier", "is_unproven"), [(4, True), (8, False)])
def test_spin_of_a_joined_thread_is_proven_only_by_many_samples(earlier, is_unproven):
    snapshot, absent = last_rank_absent()
    absent.stacks = [main_thread(in_threading("_wait_for_tstate_lock", "join")), ticker(earlier=(at(70),) * earlier)]
    absent.activities, absent.measured_ns = [Activity("computing", 1.0, NOW_NS, tid=7)], NOW_NS
    (finding,) = diagnose(snapshot).findings
    assert (finding.culprits, is_unproven_spin(finding, snapshot)) == ([2], is_unproven)
