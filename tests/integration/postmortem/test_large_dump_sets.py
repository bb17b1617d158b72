"""A large job's dumps are trimmed. That must not change the diagnosis."""

import pickle
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import dumps
from support.dumps import called_from, dump, entry
from support.facts import assert_fact
from support.jobs import sole_finding
from support.plans import plans, seeded
from support.simulator import HALTS, SLIPS, Plan

from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.model.snapshot import Input, Snapshot
from hangdoctor.postmortem.loading import needs_history, read_files
from hangdoctor.readers.flight_recorder import trimming
from hangdoctor.readers.flight_recorder.dump_parser import parse
from hangdoctor.readers.flight_recorder.dump_selection import DumpFile
from hangdoctor.readers.flight_recorder.rank_histories import read_ranks

MINUTE_NS = 60 * 10**9


def read(contents, trimmed=True):
    """Trims these few dumps as far as those of thousands of ranks, or not at all."""
    files = [DumpFile(Input(f"trace_{rank}"), parse(pickle.dumps(content)), 0) for rank, content in contents.items()]
    with mock.patch.multiple(trimming, WHOLE_UP_TO=0 if trimmed else 10**9, KEPT_IN_ALL=0):
        return Snapshot(read_ranks(files, needs_history), post_mortem=True)


def diagnosed_as_if_whole(contents):
    diagnosis = diagnose(read(contents))
    assert diagnosis == diagnose(read(contents, trimmed=False))
    return diagnosis


def played(programs, groups):
    """Each call is a group, a name, a line and a size. The last one of each rank is unfinished.

    The clocks of the ranks are minutes apart, and each has a thread id of its own.
    """
    contents = {}
    for rank, program in programs.items():
        counts, entries = dict.fromkeys(groups, 0), []
        own = [name for name, members in groups.items() if rank in members]
        facts = {"at_ns": 10**18 + rank * 7 % 5 * MINUTE_NS, "thread_id": str(1000 + rank)}
        for record, (group, name, line, size) in enumerate(program):
            counts[group] += 1
            more = {"over": record < len(program) - 1, "sizes": (size,), "frames": called_from(line)}
            entries.append(entry(record, group, name, counts[group], group_id=own.index(group), **facts, **more))
        contents[rank] = dump(entries, groups)
    return contents


def steps(count, group="0", calls=100):
    return [(group, "all_reduce", 10 + line, 8) for line in range(calls)] * count


@seeded
@given(plans(HALTS[:1] + SLIPS), st.sampled_from([0, 7, 40]), st.booleans())
@example(Plan(tp=2, pp=3, dp=3, steps=1, fault="absent", seed=0), 0, False)
def test_simulated_jobs(plan, overwritten, hashed):
    plan.on_device, plan.markers, plan.ring, plan.steps = True, False, 10**6, plan.steps + 6
    contents, _ = dumps.simulated(plan, lambda each: each["record_id"] >= overwritten or dumps.unfinished(each), hashed)
    with mock.patch.object(trimming, "KEPT_OF_EACH", 8):
        diagnosed_as_if_whole(contents)


def test_deadlock_in_a_step_of_many_calls():
    """Only three whole steps show which order is the usual one."""
    ending = [("0", "all_reduce", 200, 8), ("1", "all_reduce", 201, 8)]
    earlier = (steps(1) + ending) * 4 + steps(1)
    programs = {rank: [*earlier, ending[rank == 2]] for rank in range(4)}
    sole_finding(diagnosed_as_if_whole(played(programs, {"0": range(4), "1": range(4)})), "deadlock", [2])


def test_divergence_far_back():
    """Rank 5 skips a call, and all calls have one size, so the job goes on for 300 more."""
    programs = {rank: [*steps(6), ("0", "barrier", 200, 1)] for rank in range(8)}
    del programs[5][299]
    programs |= {rank: programs[rank][:-1] for rank in programs if rank != 5}
    finding = sole_finding(diagnosed_as_if_whole(played(programs, {"0": range(8)})), "mismatch", [5])
    assert_fact(finding, "diverged_earlier", seq=300)


def in_many_groups(differs):
    groups = {"0": range(16)} | {str(1 + first // 4): range(first, first + 4) for first in range(0, 16, 4)}
    programs = {rank: steps(4, str(1 + rank // 4)) + [("0", "barrier", 200, 1)] * 2 for rank in range(16)}
    if differs:
        programs[9][20] = ("3", "all_reduce", 30, 5)
    contents = played(programs, groups)
    del contents[2]["entries"][-1]
    contents[2]["pg_status"]["0"]["last_enqueued_collective"] = 1
    return contents


@pytest.mark.parametrize("differs", [False, True])
def test_only_the_members_of_a_group_that_disagrees_are_read_in_full(differs):
    contents = in_many_groups(differs)
    found = [(finding.kind, finding.culprits) for finding in diagnosed_as_if_whole(contents).findings]
    assert found == [("mismatch", [9])] * differs + [("absent", [2])]
    assert [rank.rank for rank in read(contents).ranks if len(rank.operations) > 400] == [8, 9, 10, 11] * differs


@pytest.mark.parametrize(
    ("odd", "call", "read_in_full"),
    [
        ([5], ("all_reduce", 10, 9), [0, 5]),
        ([0, 6], ("all_reduce", 10, 9), [0, 1, 6]),
        ([0, 1, 2, 3], ("all_reduce", 10, 9), range(8)),
        ([5], ("all_reduce", 200, 9), range(8)),
        ([5], ("all_gather", 10, 8), range(8)),
    ],
)
def test_vote_on_the_size_of_an_open_call_needs_the_past_of_few_ranks(odd, call, read_in_full):
    programs = {rank: [*steps(4), ("0", *call) if rank in odd else steps(1)[0]] for rank in range(8)}
    sole_finding(diagnosed_as_if_whole(contents := played(programs, {"0": range(8)})), "mismatch", odd)
    assert [rank.rank for rank in read(contents).ranks if len(rank.operations) > 400] == list(read_in_full)


def test_equal_histories_are_kept_once():
    ranks = read(in_many_groups(differs=True)).ranks
    assert ranks[8].operations[0] is ranks[11].operations[0] is not ranks[9].operations[0]
    for rank in ranks:
        times = [operation.entered_ns for operation in rank.operations]
        assert times == sorted(times) and times[-1] // MINUTE_NS - 10**18 // MINUTE_NS == rank.rank * 7 % 5


def test_ranks_that_always_call_from_different_lines_are_trimmed():
    programs = {rank: [("0", "broadcast", 10 + (rank == 0), 8)] * 300 for rank in range(4)}
    assert max(len(rank.operations) for rank in read(played(programs, {"0": range(4)})).ranks) < 50


def test_finished_batches_are_trimmed():
    """torch never retires the entries of a batch, but only the one that closes it."""

    def history(batches):
        names = ["all_gather_into_tensor_coalesced"] * 2 + ["coalesced"]
        calls = [(name, seq) for seq in range(1, batches + 1) for name in names]
        made = (entry(n, "0", *call, over=call[0] == "coalesced" and call[1] <= 100) for n, call in enumerate(calls))
        return dump(list(made), {"0": range(3)})

    contents = {rank: history(100 if rank == 1 else 101) for rank in range(3)}
    sole_finding(diagnosed_as_if_whole(contents), "absent", [1])
    assert max(len(rank.operations) for rank in read(contents).ranks) < 50


def test_file_that_crashes_a_worker_costs_no_other_file(tmp_path):
    programs = {rank: steps(1, calls=5 if rank == 7 else 6) for rank in range(40)}
    folder = dumps.write(tmp_path, played(programs, {"0": range(40)}))
    (folder / "nccl_trace_rank_20").write_bytes(b"\x80\2})" + b"\x85" * 10**6 + b"Ns.")
    (snapshot,) = read_files([folder], lambda done, total: None)
    assert [rank.rank for rank in snapshot.ranks] == [rank for rank in range(40) if rank != 20]
    assert [each.name for each in snapshot.inputs if each.skipped] == [str(folder / "nccl_trace_rank_20")]
