"""What the profiler plugin writes, with no coordinator. Its caller is a stand-in, which checks every result."""

import contextlib
import itertools
import os
import random
import subprocess

import pytest
from support.nccl_caller import plugin_variables

from hangdoctor.analysis.align import signatures
from hangdoctor.analysis.align.digests import classes
from hangdoctor.analysis.diagnose import diagnose
from hangdoctor.journal import layout
from hangdoctor.journal.nccl.call_log import TraceLog, read_digests
from hangdoctor.journal.nccl.file import TraceFile
from hangdoctor.journal.nccl.history import to_group
from hangdoctor.journal.nccl.join import add_trace
from hangdoctor.journal.nccl.plugin import library_path
from hangdoctor.model.call_log import Digest
from hangdoctor.model.errors import InputError
from hangdoctor.model.operations import Tensor
from hangdoctor.model.snapshot import Process, Snapshot

INIT = "init abc 2 0"


@pytest.fixture
def call(nccl_caller, tmp_path):
    def call(*ranks, level="1", version=5, status=0, folder=tmp_path):
        """Returns the traces, in the order of the ranks and then of their children."""
        env = os.environ | plugin_variables(level, folder) | {"PROFILER_VERSION": str(version)}
        started = [subprocess.Popen([nccl_caller, *statements], cwd=tmp_path, env=env) for statements in ranks]
        assert [process.wait(120) for process in started] == [status] * len(ranks)
        own = [path for process in started for path in tmp_path.glob(f"{process.pid}-*.nccl")]
        return [*own, *set(tmp_path.glob("*.nccl")) - set(own)]

    return call


def read(path, newest=None):
    with contextlib.closing(TraceFile(path)) as file:
        add_trace(process := Process(1, 0, role="rank", rank=0, world_size=2), file, newest)
        return process, file.header()


@pytest.mark.parametrize("version", [4, 5])
def test_every_call_with_its_arguments(call, version):
    calls = [
        "AllReduce 1024 0 ncclBfloat16",
        "Broadcast 8 1 Unknown",
        "Send 3 1",
        "Recv 5 1",
        "Send 4 1",
        "AllGather 2",
    ]
    (path,) = call([INIT, *calls, "init def 4 3", "ReduceScatter 6"], version=version)
    process, _ = read(path)
    groups = {group.id: group.name for group in process.groups}
    assert [(groups[op.group], op.name, op.seq, op.peer, *(op.inputs or op.outputs)) for op in process.operations] == [
        ("abc", "all_reduce", 1, None, Tensor("bfloat16", (1024,))),
        ("abc", "broadcast", 2, 1, Tensor("uint8", (8,))),
        ("abc", "send", 1, 1, Tensor("float32", (3,))),
        ("abc", "recv", 1, 1, Tensor("float32", (5,))),
        ("abc", "send", 2, 1, Tensor("float32", (4,))),
        ("abc", "all_gather", 3, None, Tensor("float32", (2,))),
        ("def", "reduce_scatter", 1, None, Tensor("float32", (6,))),
    ]
    assert [(g.issued, g.membership.rank, g.membership.size) for g in process.groups] == [(3, 0, 2), (1, 3, 4)]
    assert sorted((link.name, link.peer, link.count) for link in process.links) == [("recv", 1, 1), ("send", 1, 2)]


def test_captured_calls_take_no_position(call):
    (path,) = call([INIT, "capture", "AllReduce 1", "Send 2 1", "end", "AllReduce 3"])
    process, _ = read(path)
    assert [(op.name, op.capture, op.seq) for op in process.captured] == [("all_reduce", 1, None), ("send", 2, None)]
    assert ([op.seq for op in process.operations], process.groups[0].issued, process.links) == ([1], 1, [])
    assert not process.groups[0].exact and not process.operations[0].awaited


def test_positions_of_nccl_2_27_are_not_compared_after_a_capture(call):
    (path,) = call([INIT, "AllReduce 1", "capture", "AllReduce 2", "end", "AllReduce 3"], version=4)
    process, _ = read(path)
    assert [op.inputs[0].elements for op in process.captured] == [2]
    assert not process.groups[0].exact and not any(op.awaited for op in process.operations)


def test_kernel_events_give_each_replay_its_calls_and_their_states(call):
    graph = ["capture", "AllReduce 1", "AllGather 2", "end", "replay", "replay"]
    first, _ = call([INIT, *graph, "sync"], ["init abc 2 1", *graph, "sync"], level="kernels")
    process, _ = read(first)
    replayed = [(op.seq, op.capture, op.state) for op in process.operations]
    assert replayed == [(1, 1, "finished"), (2, 2, "finished"), (3, 1, "finished"), (4, 2, "finished")]
    assert [group.issued for group in process.groups] == [4]


def logged(path):
    """The log and the digest of each communicator."""
    with contextlib.closing(TraceFile(path)) as file:
        groups = {group.id: group for group in map(to_group, file.communicators())}
        return [(TraceLog(file, groups[id_]), Digest(0, 0, at, sums)) for id_, _, at, sums in read_digests(file)]


@pytest.mark.parametrize("version", [4, 5])
def test_digests_differ_exactly_where_the_analysis_sees_a_mismatch(call, version):
    parts = ["4 0 ncclFloat32", "4 0 ncclInt32", "8 0 ncclBfloat16", "16 0 Unknown", "16 0 ncclFloat8e4m3", "5"]
    calls = [f"{name} {part}" for name in ("AllReduce", "AllGather", "ReduceScatter", "Reduce") for part in parts]
    calls += ["Reduce 4 1", "Broadcast 4 0", "Broadcast 4 1", "Broadcast 16 1 Unknown"]
    (path,) = call([step for n, each in enumerate(calls) for step in (f"init a{n} 2 0", each)], version=version)
    groups = logged(path)
    assert len(groups) == len(calls)
    for pair in itertools.combinations(groups, 2):
        made = {n: log.excerpt(1, 1).calls[0] for n, (log, _) in enumerate(pair)}
        found = classes({n: digest for n, (_, digest) in enumerate(pair)})
        assert (len(found.by_sum) == 2) == bool(signatures.compare(made)), made


def test_log_that_has_wrapped_has_the_latest_collectives(call):
    calls = layout.TRACE_LOGGED_CALLS + 10
    (path,) = call([INIT, f"time {calls} AllReduce", "time 5000 Send", "AllGather 2"])
    ((log, digest),) = logged(path)
    assert digest.position == calls + 1 and sorted(log.range(1, calls + 1).calls) == list(range(12, calls + 2))
    assert [op.name for op in log.excerpt(calls + 1, 2).calls] == ["all_reduce", "all_gather"]


def test_trace_from_before_the_call_log_still_opens(call):
    (path,) = call([INIT, "AllReduce 8"])
    os.truncate(path, 536_632)
    assert [op.seq for op in read(path)[0].operations] == [1] and not logged(path)


def test_counts_outlast_the_ring(call):
    calls = 2 * layout.TRACE_CALLS + 7
    (path,) = call([INIT, f"time {calls} AllReduce", f"time {calls} Send"])
    process, _ = read(path)
    assert (process.groups[0].issued, process.links[0].count) == (calls, calls)
    assert [op.seq for op in process.operations] == list(range(calls - layout.TRACE_CALLS + 1, calls + 1))
    assert [op.seq for op in read(path, newest=2)[0].operations] == [calls - 1, calls]


def test_it_survives_being_unloaded_and_records_the_exit(call):
    (path,) = call([INIT, "AllReduce 1", "destroy", "init def 2 0", "Reduce 1", "destroy", "exit 7"], status=7)
    process, header = read(path)
    assert [(group.name, group.issued, bool(group.closed_ns)) for group in process.groups] == [
        ("abc", 1, True),
        ("def", 1, True),
    ]
    assert header.exit_ns and header.exit_status == 7


def test_forked_child_leaves_its_parents_trace_alone(call):
    child = ["AllReduce 2", "destroy", "init def 2 0", "AllGather 3", "exit 0"]
    parent, own = call([INIT, "AllReduce 1", "fork", *child, "parent", "crash"], status=-9)
    process, header = read(parent)
    assert ([op.name for op in process.operations], process.groups[0].closed_ns) == (["all_reduce"], 0)
    assert not header.exit_ns
    assert [op.name for op in read(own)[0].operations] == ["all_gather"]


def test_slots_of_destroyed_communicators_are_used_again(call):
    cycles = [statement for n in range(300) for statement in (f"init {n + 1:x} 2 0", "destroy")]
    process, header = read(*call([INIT, *cycles, "init fff 2 0", "AllReduce 1"]))
    assert {"abc", "fff"} <= {group.name for group in process.groups} and len(process.operations) == 1
    assert not header.flags & layout.TRACE_LOST_COMMUNICATORS


def test_too_many_communicators_are_flagged(call):
    inits = [f"init {n + 1:x} 2 0" for n in range(layout.TRACE_COMMUNICATORS + 1)]
    process, header = read(*call([*inits, "AllReduce 1", "destroy", "use 0", "AllGather 1"]))
    assert [op.name for op in process.operations] == ["all_gather"]
    assert header.flags & layout.TRACE_LOST_COMMUNICATORS


def test_job_goes_on_if_nothing_can_be_recorded(call, tmp_path, capfd):
    statements = [INIT, "AllReduce 1", "destroy"]
    assert not call(statements, folder=None) and not call(statements, level="0") and not capfd.readouterr().err
    assert not call(statements, folder=tmp_path / "gone") and capfd.readouterr().err.count("not recorded") == 1


def test_library_cannot_allocate_and_needs_no_python():
    imported = subprocess.run(["nm", "-D", "-u", library_path()], capture_output=True, text=True, check=True).stdout
    names = {line.split()[-1].partition("@")[0] for line in imported.splitlines()}
    assert "clock_gettime" in names and names.isdisjoint(["malloc", "calloc", "realloc", "__tls_get_addr"])
    assert not any(name.lstrip("_").startswith("Py") for name in names)


def test_damaged_trace_is_read_or_refused(call):
    (path,) = call([INIT, *["AllReduce 1", "Send 1 1", "Broadcast 1 1"] * 3], level="kernels")
    content, choose, outcomes = path.read_bytes(), random.Random(0), set()
    used = [at for at in range(len(content)) if any(content[at - at % 16 : at - at % 16 + 16])]
    for _ in range(150):
        damaged = bytearray(content)
        for at in choose.sample(used, 12):
            damaged[at] = choose.choice([0, 1, 0x80, 0xFF])
        path.write_bytes(damaged)
        try:
            outcomes.add(not any(finding.culprits for finding in diagnose(Snapshot([read(path)[0]])).findings))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
