"""Comparing the digests and the excerpts of call logs."""

import pytest
from msgspec.structs import replace
from support.facts import codes
from support.small_jobs import job, rank

from hangdoctor.analysis.align.digests import (
    DigestComparison,
    SplitsComparison,
    Suspicion,
    first_difference,
    sum_of_digests,
)
from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.bundle.parts import decode_part, encode_part
from hangdoctor.model.call_log import CallRange, Digest
from hangdoctor.model.operations import Excerpt, Operation, Tensor
from hangdoctor.model.snapshot import Phase

SUM = Operation("all_reduce", 1, None, "finished", 0, reduce_op="SUM")
MAX = replace(SUM, reduce_op="MAX")


def digest(position, odd=(), step=1):
    """Each call adds `step` to the sum, and those at the `odd` positions 1 more."""
    sums = b""
    for level in range(8):
        latest = position >> level
        ends = (max(0, multiple) << level for multiple in sorted((latest - 1, latest), key=lambda n: n & 1))
        sums += b"".join(((step * end + sum(at <= end for at in odd)) % 2**32).to_bytes(4, "little") for end in ends)
    return Digest(1, 0, position, sums)


def test_members_at_any_distance_agree():
    assert not any(
        DigestComparison().compare({"a": digest(one), "b": digest(other)})
        for one in range(1, 70)
        for other in range(1, 300, 7)
    )


def test_each_difference_is_suspected_once_in_a_range_that_has_it():
    comparison, odd = DigestComparison(), (30, 170)
    found = [
        comparison.compare({"a": digest(at), "b": digest(at + 9), "c": digest(at + 3, odd)}) for at in range(5, 300, 20)
    ]
    suspicions = list(filter(None, found))
    assert [each.members for each in suspicions] == [["a", "c"]] * 2
    assert all(each.first <= at <= each.last < each.first + 64 for each, at in zip(suspicions, odd, strict=True))


def test_member_that_comes_late_is_compared_from_the_start():
    comparison = DigestComparison()
    assert not comparison.compare({"a": digest(50), "b": digest(50)})
    assert comparison.compare({"a": digest(50), "b": digest(50), "c": digest(50, [7])}) == Suspicion(1, 50, ["a", "c"])


def test_repeated_refutations_pause_the_comparison_and_a_difference_ends_it():
    comparison, looked_s = DigestComparison(), []
    for now_s in range(3600):
        if not comparison.is_paused(now_s):
            looked_s.append(now_s)
            comparison.conclude(False, now_s)
    assert looked_s[:4] == [0, 1, 2, 3] and len(looked_s) < 70
    comparison.conclude(True, 3600)
    assert not comparison.compare({"a": digest(9), "b": digest(9, [3])})


def test_only_calls_that_both_have_logged_can_differ():
    usual = CallRange([SUM], dict.fromkeys([1, 2, 4, 5, 6], 0))
    assert first_difference([usual, CallRange([SUM, MAX], {2: 0, 3: 1, 4: 0})]) is None
    assert first_difference([usual, CallRange([SUM, MAX], {6: 1, 5: 1, 4: 0, 3: 1})]) == 5


@pytest.mark.parametrize("odd", [(), (170,)])
def test_splits_are_suspected_only_if_the_sums_of_all_nodes_do_not_cancel(odd):
    comparison, suspicions = SplitsComparison(), []
    for at in range(5, 300, 20):
        one = sum_of_digests([digest(at, step=5), digest(at + 11, odd, step=-2)], 4)
        other = sum_of_digests([digest(at + 3, step=-7), digest(at + 1, step=4)], 4)
        assert not comparison.compare({"one": one})
        suspicions += filter(None, [comparison.compare({"one": one, "other": other})])
    assert len(suspicions) == len(odd)
    assert all(each.first <= 170 <= each.last and each.members == ["one", "other"] for each in suspicions)


def test_only_balances_that_every_node_has_sent_can_differ():
    one, other = CallRange([], {}, {1: 5, 2: 9, 3: 4, 4: 1}), CallRange([], {}, {1: 2**32 - 5, 3: 7, 4: 1})
    assert first_difference([one, other]) == 3
    assert first_difference([one, other, CallRange([], {})]) is None


@pytest.mark.parametrize(
    ("lasts", "culprits"),
    [
        ([{"count": count, "recorded_seq": 5} for count in (2, 2, 3)], [[2]]),
        ([{"count": 2, "recorded_seq": 5}] * 2 + [{"count": 3, "recorded_seq": 6}], []),
        ([{"count": 2, "recorded_seq": 5}] * 2 + [{"count": 3}], []),
        ([{"count": 0, "is_recorded": True}] * 3, [[2]]),
        ([{"count": 0, "is_recorded": True}] * 2 + [{"count": 0}], []),
    ],
)
def test_recorders_positions_align_excerpts(lasts, culprits):
    snapshot = job(*(rank(number, ["all_reduce"] * 20) for number in range(3)))
    for process, last in zip(snapshot.processes, lasts, strict=True):
        (view,), call = process.groups, MAX if process.rank == 2 else SUM
        view.numbering, view.excerpt = "recorder", Excerpt([replace(call, group=view.id, seq=3)], **last)
    assert [finding.culprits for finding in diagnose(snapshot).findings] == culprits


@pytest.mark.parametrize(
    ("numbering", "counts", "state", "expected"),
    [
        ("either", (3, 3, 3), "finished", [("mismatch", [2])]),
        ("either", (0, 0, 0), "finished", [("mismatch", [2])]),
        ("either", (2, 2, 3), "finished", []),  # a send from C++ between ranks 0 and 1 moved their positions
        ("recorder", (3, 3, 3), "finished", [("mismatch", [2])]),
        ("recorder", (3, 3, 2), "finished", []),
        ("recorder", (0, 0, 0), "finished", []),
        ("either", (3, 3, 3), "issued", [("mismatch", [2])]),
    ],
)
def test_excerpts_count_only_if_they_are_aligned(numbering, counts, state, expected):
    snapshot = job(*(rank(number, ["all_reduce"] * 20) for number in range(3)))
    for process, count in zip(snapshot.processes, counts, strict=True):
        (view,), call = process.groups, MAX if process.rank == 2 else SUM
        view.numbering, view.excerpt = numbering, Excerpt([replace(call, group=view.id, seq=3, state=state)], count)
    for evidence in (snapshot, decode_part(encode_part(snapshot))):
        assert [(finding.kind, finding.culprits) for finding in diagnose(evidence).findings] == expected


def in_a_batch(last_state, differing):
    """Each rank has issued two calls at position 5. Rank 2 gave one of them another reduce op."""
    snapshot = job(*(rank(number, waits_in="all_reduce") for number in range(3)))
    for process in snapshot.processes:
        calls = [MAX if (process.rank, member) == (2, differing) else SUM for member in range(2)]
        (view,), issued = process.groups, process.operations.pop()
        members = [replace(issued, batch=1, reduce_op=call.reduce_op, state=last_state) for call in calls]
        process.operations += members
        view.excerpt = Excerpt([replace(members[differing], batch=0, seq=5 + differing)], 5 + differing)
    return snapshot


@pytest.mark.parametrize("differing", [0, 1])
def test_hang_in_a_batch_is_one_mismatch_whichever_member_differs(differing):
    diagnosis = diagnose(in_a_batch("blocked", differing))
    assert (diagnosis.state, [(f.kind, f.culprits) for f in diagnosis.findings]) == ("hung", [("mismatch", [2])])
    assert "completed_wrongly" not in codes(diagnosis.findings[0])


@pytest.mark.parametrize("differing", [0, 1])
@pytest.mark.parametrize(
    ("last_call", "seconds_ago", "state"),
    [("finished", 0.01, "failed"), ("blocked", 0.01, "failed"), ("blocked", 6, "hung"), ("finished", 500, "hung")],
)
def test_open_batch_is_a_hang_only_once_the_job_has_stopped(differing, last_call, seconds_ago, state):
    snapshot = in_a_batch("issued", differing)
    for process in snapshot.processes:
        at_ns, process.groups[0].issued = process.observed_ns - int(seconds_ago * 1e9), 6
        process.operations.append(Operation("barrier", 1, 6, last_call, at_ns))
    diagnosis = diagnose(snapshot)
    assert (diagnosis.state, [(f.kind, f.culprits) for f in diagnosis.findings]) == (state, [("mismatch", [2])])
    assert "completed_wrongly" not in codes(diagnosis.findings[0])


@pytest.mark.parametrize(
    ("call_state", "awaited", "seconds_ago", "state"),
    [
        ("issued", False, 60, "failed"),
        ("issued", False, 130, "hung"),
        ("unknown", False, 60, "failed"),
        ("unknown", False, 130, "hung"),
        ("issued", True, 5, "hung"),
        ("blocked", False, 0, "hung"),
    ],
)
def test_asynchronous_mismatch_is_no_hang_until_a_wait_or_a_long_silence(call_state, awaited, seconds_ago, state):
    snapshot = job(*(rank(number, waits_in="all_reduce") for number in range(3)))
    for process in snapshot.processes:
        call = process.operations[-1]
        call.state, call.awaited, call.reduce_op = call_state, awaited, "MAX" if process.rank == 2 else "SUM"
        call.entered_ns = process.observed_ns - seconds_ago * 10**9
    diagnosis = diagnose(snapshot)
    assert (diagnosis.state, [(f.kind, f.culprits) for f in diagnosis.findings]) == (state, [("mismatch", [2])])


@pytest.mark.parametrize(("exiting_for_s", "state"), [(1, "failed"), (130, "hung")])
def test_exit_beside_an_open_mismatch_is_a_hang_only_if_it_lasts(exiting_for_s, state):
    snapshot = job(*(rank(number, waits_in="all_reduce") for number in range(3)))
    for process in snapshot.processes:
        call = process.operations[-1]
        call.state, call.reduce_op = "issued", "MAX" if process.rank == 2 else "SUM"
        process.leaving_ns = process.observed_ns - exiting_for_s * 10**9
    assert diagnose(snapshot).state == state


@pytest.mark.parametrize("reason", ["is idle", "was just idle", "went on beside a call that may have finished"])
def test_silence_with_another_explanation_does_not_make_a_mismatch_a_hang(reason):
    snapshot = job(*(rank(number, waits_in="all_reduce") for number in range(3)))
    for process in snapshot.processes:
        call = process.operations[-1]
        call.state, call.reduce_op = "issued", "MAX" if process.rank == 2 else "SUM"
        if reason == "is idle":
            process.phases = [Phase("idle", call.entered_ns, idle=True)]
        elif reason == "was just idle":
            process.excused_ns = process.observed_ns
        else:
            later = replace(call, seq=call.seq + 1, reduce_op="SUM", entered_ns=call.entered_ns + 5 * 10**9)
            call.state, later.state = "unknown", "finished"
            process.operations.append(later)
    assert diagnose(snapshot).state == "failed"


def test_calls_whose_first_tensors_are_alike_show_their_totals():
    snapshot = job(*(rank(number, waits_in="all_reduce") for number in range(3)))
    for process in snapshot.processes:
        process.operations[-1].inputs = Tensor("float32", (4,)), Tensor("float32", (6 if process.rank == 2 else 8,))
    totals = (fact for fact in diagnose(snapshot).findings[0].facts if fact["code"] == "total_size")
    assert {fact["rank"]: fact["total_bytes"] for fact in totals} == {2: 40, 0: 48}


@pytest.mark.parametrize(("later", "waited_s", "state"), [(30, 0.01, "failed"), (30, 60, "hung"), (1, 0.01, "hung")])
def test_job_that_runs_on_far_beyond_a_mismatch_is_not_hung(later, waited_s, state):
    snapshot = job(*(rank(number, ["all_reduce"] * later, waits_in="all_reduce") for number in range(3)))
    for process in snapshot.processes:
        process.operations[0].inputs = (Tensor("float32", (8 if process.rank == 2 else 4,)),)
        process.operations[-1].entered_ns = process.observed_ns - int(waited_s * 1e9)
    diagnosis = diagnose(snapshot)
    assert (diagnosis.state, [(f.kind, f.culprits) for f in diagnosis.findings]) == (state, [("mismatch", [2])])
