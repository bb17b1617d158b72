"""The call log and its digests, as the C core writes them for real calls on torch's fake backend."""

import itertools
from contextlib import ExitStack, closing

import torch
import torch.distributed as dist

from hangdoctor.analysis.align import signatures
from hangdoctor.analysis.align.digests import classes, first_difference
from hangdoctor.journal import layout, records
from hangdoctor.journal.call_log import CallLog, SplitsLog, read_digests
from hangdoctor.journal.file import JournalFile
from hangdoctor.model.call_log import Digest


def fake_world():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", FakeStore(), rank=0, world_size=16)


def own_journal(job, stack):
    job.results()
    files = [stack.enter_context(closing(JournalFile(path))) for path in job.journals.glob("*.journal")]
    (file,) = (file for file in files if file.header().group_limit)
    return file


def logged_groups(job, stack):
    """The log and the digest of each group that has one."""
    file = own_journal(job, stack)
    slots, stored = records.read_groups(file, file.header()), read_digests(file, file.header().group_limit)
    return [(CallLog(file, slots[serial].group), Digest(0, 0, position, sums)) for serial, _, position, sums in stored]


def test_digests_differ_exactly_where_the_analysis_sees_a_mismatch(start):
    def job(rank):
        fake_world()
        ones, half = torch.ones(4), torch.ones(8, dtype=torch.bfloat16)
        wide = torch.ones(1, 1, 1, 1, 4)
        calls = [
            *(lambda g, t=t: dist.all_reduce(t, group=g) for t in (ones, ones.view(2, 2), half, ones[:3], ones.int())),
            lambda g: dist.all_reduce(ones, dist.ReduceOp.MAX, g),
            *(lambda g, t=t: dist.broadcast(t, 0, g) for t in (ones, half, ones[:3], ones.bool())),
            lambda g: dist.broadcast(ones, 1, g),
            *(lambda g, root=root: dist.reduce(ones, root, group=g) for root in (0, 1)),
            *(lambda g, t=t: dist.all_gather([t.clone() for _ in range(16)], t, g) for t in (ones, wide, ones[:3])),
            lambda g: dist.all_gather_into_tensor(torch.ones(64), ones, g),
            *(lambda g, n=n: dist.all_to_all_single(torch.ones(n), torch.ones(n), group=g) for n in (16, 32)),
            lambda g: dist.reduce_scatter_tensor(ones, torch.ones(64), group=g),
            lambda g: dist.barrier(g),
        ]
        for call in calls:
            call(dist.new_group())

    with ExitStack() as stack:
        groups = logged_groups(start(job, 1, init=False, park=True), stack)
        assert len(groups) == 21
        for pair in itertools.combinations(groups, 2):
            calls = {n: log.excerpt(1, 1).calls[0] for n, (log, _) in enumerate(pair)}
            found = classes({n: digest for n, (_, digest) in enumerate(pair)})
            assert (len(found.by_sum) == 2) == bool(signatures.compare(calls)), calls


def test_log_that_has_wrapped_has_the_latest_calls_of_each_group(start):
    def job(rank, calls):
        fake_world()
        ahead, behind = dist.new_group(), dist.new_group()
        values = torch.ones(30_000)
        for step in range(calls):
            part = [values[: step % 30_000 + 1]]  # more shapes than the log has room to describe
            ahead.allreduce(part)
            if step < calls - 1000:
                behind.allreduce(part)

    calls = layout.CALL_LOG.slots // 2 + 2000
    with ExitStack() as stack:
        (ahead, first), (behind, second) = logged_groups(start(job, 1, init=False, park=True, calls=calls), stack)
        found = classes({0: first, 1: second})
        assert len(found.by_sum) == 1 and calls - 3000 <= found.position <= calls - 1000
        for log, last in ((ahead, calls), (behind, calls - 1000)):
            known = log.range(1, calls)
            shapes = {position: known.distinct[index].inputs[0].shape for position, index in known.calls.items()}
            assert len(shapes) > 5000
            assert shapes == {n: ((n - 1) % 30_000 + 1,) for n in range(last - len(shapes) + 1, last + 1)}
        excerpt = behind.excerpt(calls - 2000, 3)
        assert [call.seq for call in excerpt.calls] == [calls - 2002, calls - 2001, calls - 2000]
        assert behind.excerpt(calls, 3) is None


def test_balance_is_zero_exactly_where_the_analysis_sees_no_bad_pair(start):
    """One process is each of two members in turn, and any call of the first can meet any of the second."""

    def job(rank):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        def rows(count, dtype=torch.float32):
            return torch.ones(count, 3, dtype=dtype)

        calls = [
            lambda: dist.all_to_all_single(rows(4), rows(4)),
            lambda: dist.all_to_all_single(rows(4), rows(4), [2, 2], [2, 2]),
            lambda: dist.all_to_all_single(rows(8, torch.half), rows(8, torch.half)),
            lambda: dist.all_to_all([rows(2), rows(2)], [rows(2), rows(2)]),
            lambda: dist.all_to_all([rows(1), rows(3)], [rows(1), rows(3)]),
            lambda: dist.all_to_all_single(rows(7), rows(8), [2, 5], [3, 5]),
            lambda: dist.all_to_all_single(rows(0), rows(0), [0, 0], [0, 0]),
        ]
        for member, call in itertools.product(range(2), calls):
            dist.init_process_group("fake", FakeStore(), rank=member, world_size=2)
            call()
            dist.destroy_process_group()

    job = start(job, 1, init=False, park=True)
    with ExitStack() as stack:
        file = own_journal(job, stack)
        logs = [SplitsLog(file, slot.group) for slot in records.read_groups(file, file.header()).values()]
        outcomes = set()
        for pair in itertools.product(logs[:7], logs[7:]):
            calls = {member: log.excerpt(1, 1).calls[0] for member, log in enumerate(pair)}
            has_bad_pair = any(signatures.bad_pairs(calls, (0, 1)))
            outcomes.add(has_bad_pair)
            assert (first_difference([log.range(1, 1) for log in pair]) == 1) == has_bad_pair, calls
        assert outcomes == {False, True}
