"""Stragglers among ranks on different hosts, whose clocks are hours apart."""

import pytest
from support.simulator import split
from support.small_jobs import IN_TORCH, job, rank

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.merge import merge
from hangdoctor.model.code import Frame
from hangdoctor.model.operations import Group, Operation

MS = 10**6


def timed_job(*calls, source="python", on_device=False):
    """A step takes a second. Each rank has when, in ms of the step, it entered, waited for and finished its call."""
    snapshot = job(*(rank(number, ["all_reduce"] * 20) for number in range(len(calls))), on_device=on_device)
    for process, (entered, waited, finished) in zip(snapshot.processes, calls, strict=True):
        for op in process.operations:
            step_ns, op.source, op.from_python = op.entered_ns, source, source == "python"
            op.entered_ns = op.returned_ns = step_ns + entered * MS
            op.waited_ns, op.finished_ns = (waited and step_ns + waited * MS), (finished and step_ns + finished * MS)
    return snapshot


def stragglers(snapshot, ranks_a_node=1):
    findings = diagnose(merge(split(snapshot, ranks_a_node, seed=1))).findings
    assert all(finding.kind == "straggler" for finding in findings)
    return [finding.culprits for finding in findings]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([(100, 100, 502), (500, 500, 502), (100, 100, 502)], [[1]]),
        ([(100, 100, 502), (100, 100, 502)], []),
        ([(100, 300, 502), (500, 500, 502)], [[1]]),
        ([(100, 600, 600), (100, 100, 102)], []),
    ],
    ids=["one is late", "a slow network", "its peer works and then waits", "its peer works past the end"],
)
def test_rank_with_the_shortest_call_is_last_only_if_its_peers_were_blocked(calls, expected):
    assert stragglers(timed_job(*calls)) == expected


@pytest.mark.parametrize(
    ("calls", "expected"),
    [([(100, 0, 540), (500, 0, 0)], [[1]]), ([(100, 0, 190), (100, 0, 105)], [])],
    ids=["one is late", "only the polls differ"],
)
def test_calls_from_cpp_whose_end_is_polled(calls, expected):
    assert stragglers(timed_job(*calls, source="flight_recorder")) == expected


@pytest.mark.parametrize(
    ("reached_ms", "ended_ms", "expected"),
    [((850, 900), (860, 910), [[1]]), ((500, 550), (860, 910), []), ((850, 900), None, [])],
    ids=["one is late", "both are slow", "its end is not known"],
)
def test_on_devices(reached_ms, ended_ms, expected):
    snapshot = timed_job((0, 0, 0), (0, 0, 0), on_device=True)
    for process, times in zip(snapshot.processes, [((500, 550), (870, 920)), (reached_ms, ended_ms)], strict=True):
        for op in process.operations:
            op.reached_ms, op.ended_ms = times
    assert stragglers(snapshot) == expected


@pytest.mark.parametrize(("waited_ms", "expected"), [(400, []), (1, [[1]])])
def test_rank_that_waited_for_a_node_out_of_sight_is_not_blamed(waited_ms, expected):
    snapshot = timed_job((100, 100, 502), (500, 500, 502))
    late = snapshot.processes[1]
    late.groups.append(Group(2, "2", (1, 2), issued=len(late.operations)))
    for op in list(late.operations):
        began_ns, ended_ns = op.entered_ns - (waited_ms + 1) * MS, op.entered_ns - MS
        late.operations.append(Operation("all_reduce", 2, op.seq, "finished", began_ns, finished_ns=ended_ns))
    late.operations.sort(key=lambda op: op.entered_ns)
    assert stragglers(snapshot, ranks_a_node=2) == expected


def test_last_stage_of_a_pipeline_that_only_a_stack_shows_is_no_straggler():
    snapshot = timed_job((100, 100, 502), (500, 500, 502))
    assert [finding.culprits for finding in diagnose(snapshot).findings] == [[1]]
    snapshot.processes[1].stacks[0].earlier = (Frame(IN_TORCH.file, 1, "recv"),)
    assert not diagnose(snapshot).findings


def test_calls_that_a_future_waits_for():
    snapshot = timed_job((100, 0, 540), (500, 0, 0))
    for op in (op for process in snapshot.processes for op in process.operations):
        op.awaited = True
    assert stragglers(snapshot) == [[1]]
