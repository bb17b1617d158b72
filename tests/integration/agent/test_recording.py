"""What the agent records of the calls that Python makes."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.in_job import fork
from support.jobs import wait_for
from support.processes import descendants, has_ended, signal_each, status_of

import hangdoctor
from hangdoctor.agent import _core
from hangdoctor.agent.torch import offsets
from hangdoctor.analysis.align.signatures import family
from hangdoctor.collectors.journals.journal_folder import read_folder
from hangdoctor.journal import layout
from hangdoctor.model.layers import user_frame
from hangdoctor.model.operations import Tensor
from hangdoctor.readers.faulthandler_text import read_stacks


def test_every_operation_with_its_arguments(start):
    def job(rank):
        two = lambda: [torch.ones(3), torch.ones(3)]  # noqa: E731
        dist.all_reduce(torch.ones(2, 3, dtype=torch.bfloat16), dist.ReduceOp.MAX)  # first
        dist.broadcast(torch.ones(5, dtype=torch.int64), src=1)
        dist.reduce(torch.ones(3), dst=1, op=dist.ReduceOp.MIN)
        dist.all_gather(two(), torch.ones(3))
        dist.all_gather_into_tensor(torch.ones(6), torch.ones(3))
        dist.gather(torch.ones(3), two() if rank == 0 else None)
        dist.scatter(torch.ones(3), two() if rank == 0 else None)
        dist.all_to_all_single(torch.ones(2 + 2 * rank), torch.ones(3), [1 + rank] * 2, [1, 2])
        dist.barrier()
        dist.send(torch.ones(7), 1, tag=9) if rank == 0 else dist.recv(torch.ones(7), 0, tag=9)
        dist.all_gather_object([None, None], rank)

    job = start(job, 2, park=True)
    first, second = job.histories()
    assert [(op.name, op.seq, op.peer, op.reduce_op) for op in first.operations[:10]] == [
        ("all_reduce", 1, None, "MAX"),
        ("broadcast", 2, 1, None),
        ("reduce", 3, 1, "MIN"),
        ("all_gather", 4, None, None),
        ("all_gather_into_tensor", 5, None, None),
        ("gather", 6, 0, None),
        ("scatter", 7, 0, None),
        ("all_to_all_single", 8, None, None),
        ("barrier", 9, None, None),
        ("send", 1, 1, None),
    ]
    assert [(family(op.name), op.seq) for op in first.operations[10:]] == [("all_gather", 10), ("all_gather", 11)]
    reduction, exchange, receive = first.operations[0], second.operations[7], second.operations[9]
    assert reduction.inputs == (Tensor("bfloat16", (2, 3)),)
    assert (exchange.input_splits, exchange.output_splits) == ((1, 2), (2, 2))
    assert (receive.name, receive.peer, receive.tag) == ("recv", 0, 9)
    assert user_frame(first.sites[reduction.site]).line == job.line("first")
    for op in first.operations:
        assert (op.state, op.thread_name, op.from_python) == ("finished", "MainThread", True)
        assert op.entered_ns <= op.returned_ns <= (op.waited_ns or op.returned_ns) <= op.finished_ns


def test_async_coalesced_and_batched_work(start):
    def job(rank):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(0.2)
        work.wait()
        with dist._coalescing_manager():
            dist.all_reduce(torch.ones(2))
            dist.all_reduce(torch.ones(3))
        halves = [dist.P2POp(dist.isend, torch.ones(4), 1 - rank), dist.P2POp(dist.irecv, torch.ones(4), 1 - rank)]
        for work in dist.batch_isend_irecv(halves):
            work.wait()
        if rank == 0:
            globals()["unanswered"] = dist.all_reduce(torch.ones(5), async_op=True)

    waited, coalesced, send, recv, unanswered = start(job, 2, park=True).histories()[0].operations
    assert waited.waited_ns - waited.returned_ns >= 200_000_000
    assert (coalesced.name, [t.shape for t in coalesced.inputs]) == ("all_reduce_coalesced", [(2,), (3,)])
    assert [(op.name, op.state) for op in (send, recv)] == [("send", "finished"), ("recv", "finished")]
    assert (unanswered.seq, unanswered.state, unanswered.waited_ns) == (3, "issued", 0)


def test_only_torchs_own_synchronous_call_is_taken_to_wait_at_once(start):
    def job(rank):
        dist.barrier()  # shows the agent that it sees the wait of this backend's Work
        dist.all_reduce(torch.ones(1))
        options = dist.AllreduceOptions()
        with contextlib.suppress(AttributeError):
            options.asyncOp = False
        work = dist.group.WORLD.allreduce([torch.ones(2)], options)
        dist.all_reduce(torch.ones(3))
        time.sleep(0.2)
        work.wait()
        return hasattr(options, "asyncOp") and offsets.is_allowed(str(torch.__version__))

    job = start(job, 1, park=True)
    _, at_once, later, _ = job.histories()[0].operations
    is_one_call = (at_once.waited_ns, at_once.returned_ns) == (0, at_once.finished_ns)
    assert is_one_call == job.results()[0] and at_once.state == later.state == "finished"
    assert later.waited_ns - later.returned_ns >= 200_000_000


def test_call_that_an_exception_parts_from_its_wait_is_never_taken_for_a_later_one(start):
    def job(rank):
        def interrupt(frame, event, function):
            if event == "c_return" and function.__name__ == "allreduce":
                raise TimeoutError

        dist.barrier()
        earlier = dist.barrier(async_op=True)  # takes the first slot, and leaves it free for the last call
        for _ in range(20):
            with contextlib.suppress(TimeoutError):
                sys.setprofile(interrupt)
                dist.all_reduce(torch.ones(1))
        earlier.wait()
        dist.barrier()

    job = start(job, 1, park=True, env={"TORCH_FR_BUFFER_SIZE": "0"})
    job.results()
    (snapshot,) = read_folder(job.journals)
    _, _, *interrupted, barrier = snapshot.ranks[0].operations
    assert {op.state for op in interrupted} <= {"unknown", "issued"} and not any(op.waited_ns for op in interrupted)
    assert barrier.state == "finished" and interrupted[0].state == "unknown"


def test_groups_threads_and_set_up_calls(start):
    def job(rank):
        pair = dist.new_group([1, 2], group_desc="tp")
        if rank:
            thread = threading.Thread(target=dist.broadcast, args=(torch.ones(1), 2, pair), name="sync")
            thread.start()
            thread.join()
            dist.destroy_process_group(pair)

    process = start(job, park=True).histories()[1]
    (broadcast,), (world, pair) = process.operations, process.groups
    assert (broadcast.peer, broadcast.thread_name, broadcast.group) == (2, "sync", pair.id)
    assert (world.members, pair.members, pair.label) == ((0, 1, 2), (1, 2), "tp")
    assert pair.closed_ns and not world.closed_ns
    assert [call.name for call in process.setup_calls] == ["init_process_group", "new_group", "destroy_process_group"]


def test_set_up_calls_have_the_timeout_that_torch_uses(start):
    def job(rank):
        c10d = dist.distributed_c10d
        c10d.default_pg_nccl_timeout = timedelta(minutes=10)  # as in a build with NCCL
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=90))
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group([0], timedelta(seconds=70.5))]
        groups.append(c10d._new_group_with_tag([0], timedelta(hours=2), "gloo", None, "tag"))
        used = [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups]
        for refused in ({"backend": "NCCL"}, {"timeout": 5}):
            with contextlib.suppress(RuntimeError, TypeError, ValueError):
                dist.new_group(**refused)
        dist.destroy_process_group()
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        return used

    job = start(job, 1, init=False, park=True)
    assert job.results() == [[90, 1800, 70.5, 7200]]
    assert [call.timeout_s for call in job.histories()[0].setup_calls] == [90, 1800, 70.5, 7200, 600, None, None, 1800]


def test_counters_and_unfinished_work_outlast_the_ring(start):
    def job(rank, count):
        other = dist.new_group()
        if rank == 0:
            globals()["pending"] = dist.irecv(torch.ones(1), 1, other)
        for _ in range(count):
            dist.all_reduce(torch.ones(1))

    count = layout.TAP_RING.slots + 500
    job = start(job, 2, park=True, count=count)
    process = job.histories()[0]
    assert (process.operations[0].name, process.operations[0].state) == ("recv", "issued")
    assert [op.seq for op in process.operations[1:]] == list(range(501, count + 1))
    assert process.groups[0].issued == count
    assert max(path.stat().st_size for path in job.journals.glob("*.journal")) == layout.FULL_SIZE


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_journal_is_whole_whenever_its_writer_is_halted(start, number):
    def job():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        print(os.getpid(), flush=True)
        for step in range(1, 10**9):
            dist.all_reduce(torch.empty(step % 97, step % 89))
            hangdoctor.note(step=step, twice=2 * step)

    def read_and_check():
        (process,) = read_folder(folder)[0].ranks
        assert all(op.inputs[0].shape == (op.seq % 97, op.seq % 89) for op in process.operations)
        assert all(note.facts["twice"] == 2 * note.facts["step"] for note in process.notes)
        return [op.seq for op in process.operations]

    job = start(job, launcher=None, run=["--stall-after=1000"])
    pid, folder = int(job.wait_for(lambda: job.stdout)), job.journals
    job.wait_for(lambda: len(read_and_check()) > 1000)
    # Or the coordinator clears the folder away.
    signal_each(descendants(lambda process: process.pid != pid, of=job.process.pid), signal.SIGSTOP)
    for _ in range(12 if number == signal.SIGSTOP else 1):
        os.kill(pid, signal.SIGCONT)
        read_and_check()
        os.kill(pid, number)
        job.wait_for(lambda: has_ended(pid) or status_of(pid) == "stopped")
        positions = read_and_check()
        assert positions == list(range(positions[0], positions[-1] + 1)) and len(positions) > 1000


def test_progress_phases_and_notes(start):
    def job(rank):
        hangdoctor.progress(3, pending=7)
        hangdoctor.progress(2, pending=5)
        hangdoctor.note(batch=32, graph=True, mode="decode", logits=torch.ones(2))
        with hangdoctor.phase("load"):
            pass
        globals()["kept"] = [hangdoctor.phase("prefill", timeout=9), hangdoctor.idle()]
        for span in globals()["kept"]:
            span.__enter__()

    (process,) = start(job, 1, park=True).histories()
    assert (process.progress.done, process.progress.pending) == (5, 5)
    assert [note.facts for note in process.notes] == [
        {"batch": 32, "graph": True, "mode": "decode", "logits": "<Tensor>"}
    ]
    assert [(p.name, p.timeout_s, p.idle) for p in process.phases] == [("prefill", 9, False), ("idle", None, True)]


def test_plain_marks_read_as_those_that_python_encodes(start):
    """The C core writes the JSON of plain values itself. A value that is not plain sends the note through Python."""

    def job(rank):
        plain = {"zero": 0, "less": -7, "most": 2**62 - 1, "whole": 3.0, "tiny": -1e-300, "no": False, "none": None}
        hangdoctor.note(**plain, text="a b")
        hangdoctor.note(**plain, text='"\\\n')
        hangdoctor.note(huge=2**62, nan=float("nan"), endless=float("inf"), long="x" * 65, größe="é")
        hangdoctor.note()
        globals()["kept"] = spans = [hangdoctor.phase(f'"{index}é', timeout=index + 1) for index in range(14)]
        for span in spans:
            span.__enter__()
        for index in (13, 0, 7, 7):
            spans[index].__exit__(None, None, None)
        return plain

    job = start(job, 1, park=True)
    (process,), (plain,) = job.histories(), job.results()
    first, second, odd, empty = (note.facts for note in process.notes)
    assert repr(first) == repr(plain | {"text": "a b"}) and repr(second) == repr(plain | {"text": '"\\\n'})
    assert odd == {"huge": "huge", "nan": "nan", "endless": "huge", "long": "x" * 64, "größe": "é"} and empty == {}
    assert [(p.name, p.timeout_s) for p in process.phases] == [(f'"{n}é', n + 1) for n in range(2, 13) if n != 7]


def test_sites_are_the_frames_that_python_reports(start):
    def job(rank):
        import traceback

        def issue():
            stack, _ = traceback.extract_stack(), dist.barrier()
            return [[frame.lineno, frame.name] for frame in reversed(stack) if frame.filename.endswith("job.py")][:6]

        def through(depth):
            return issue() if not depth else next(through(depth - 1) for _ in "x")

        def made(line):  # short-lived code, whose address the next one takes
            return eval(compile("\n" * line + "issue()", "job.py", "eval"), {"issue": issue})

        return [call(number) for _ in range(2) for call in (through, made) for number in (0, 1, 2, 90)]

    job = start(job, 1, park=True)
    (process,) = job.histories()
    sites = [process.sites[op.site] for op in process.operations]
    assert [[[f.line, f.function] for f in site if f.file.endswith("job.py")] for site in sites] == job.results()[0]


def test_stacks_that_begin_alike_keep_their_own_sites(start):
    def job(rank):
        import copy
        import functools
        import random
        import threading
        import traceback

        def issue():
            stack, _ = traceback.extract_stack(), dist.barrier()
            own = [[frame.lineno, frame.name] for frame in reversed(stack) if frame.filename.endswith("job.py")]
            expected.append(own[:6])

        def directly(inner):
            inner()

        def through_c(inner):
            sorted("x", key=lambda _: inner())

        def through_the_standard_library(inner):
            copy.deepcopy([[type("Hook", (), {"__deepcopy__": lambda *_: inner()})()]])

        expected, lots, calls = [], random.Random(0), []
        for _ in range(60):
            calls.append(functools.partial(directly, issue))
            for way in lots.choices([directly, through_c, through_the_standard_library], k=lots.randrange(6)):
                calls[-1] = functools.partial(way, calls[-1])
        for call in lots.choices(calls, k=300):
            (thread := threading.Thread(target=call)).start()  # a stack that can end before the sixth frame
            thread.join()
        return expected

    job = start(job, 1, park=True)
    (process,) = job.histories()
    sites = [process.sites[op.site] for op in process.operations]
    assert [[[f.line, f.function] for f in site if f.file.endswith("job.py")] for site in sites] == job.results()[0]


def test_stacks_read_as_faulthandlers_do(tmp_path):
    def größe(depth):
        return größe(depth - 1) if depth else (arrived.release(), leave.acquire(), leave.release())

    arrived, leave, others = threading.Semaphore(0), threading.Lock(), set()
    with leave, (tmp_path / "ours").open("w+") as ours, (tmp_path / "theirs").open("w+") as theirs:
        for depth in range(0, 140, 10):
            (thread := threading.Thread(target=größe, args=(depth,), daemon=True)).start()
            others.add(thread.ident)
            arrived.acquire()
        wait_for(lambda: all(sys._current_frames()[ident].f_code is größe.__code__ for ident in others))
        _core.dump_stacks(ours.fileno())
        faulthandler.dump_traceback(theirs, all_threads=True)
    found, expected = (
        [stack for stack in read_stacks((tmp_path / name).read_text()) if stack.thread in others]
        for name in ("ours", "theirs")
    )
    assert found == expected and len(found) == len(others) and found[0].frames[0].function == "größe"


def test_spans_are_kept_in_compiled_code(start):
    def job(rank):
        @torch.compile(backend="eager")
        def step(tensor):
            with hangdoctor.phase("checkpoint", timeout=600), hangdoctor.idle():
                torch.compiler.disable(stay)(tensor + 1)

        def stay(tensor):
            print("inside", flush=True)
            time.sleep(1000)

        step(torch.ones(1))

    job = start(job, 1)
    job.wait_for(lambda: "inside" in job.stdout)
    (process,) = read_folder(job.journals)[0].ranks
    assert [(p.name, p.timeout_s) for p in process.phases] == [("checkpoint", 600), ("idle", None)]
    assert "UserWarning" not in job.stderr, job.stderr


def test_span_from_before_a_fork_is_kept_in_the_child(start):
    def job():
        rest = hangdoctor.idle()
        if not fork():
            with rest:
                hangdoctor.progress(1)
                print(os.getpid(), flush=True)
                time.sleep(1000)
        os.wait()

    job = start(job, launcher=None)
    pid = int(job.wait_for(lambda: job.stdout))
    (child,) = (p for snapshot in read_folder(job.journals) for p in snapshot.processes if p.pid == pid)
    assert [phase.name for phase in child.phases] == ["idle"]


def test_phase_that_is_entered_again_has_its_own_timeout_each_time(start):
    def job():
        for timeout in (None, 600, None):
            with hangdoctor.phase("save", timeout=timeout):
                pass
        with hangdoctor.phase("save"), hangdoctor.phase("save", timeout=600), hangdoctor.phase("save"):
            print("inside", flush=True)
            time.sleep(1000)

    job = start(job, launcher=None)
    job.wait_for(lambda: "inside" in job.stdout)
    (process,) = (p for snapshot in read_folder(job.journals) for p in snapshot.processes if p.phases)
    assert [phase.timeout_s for phase in process.phases] == [None, 600, None]


@pytest.mark.parametrize(("stops_counting", "pending"), [(False, 3), (True, None)])
def test_forked_child_reports_its_own_progress(start, stops_counting, pending):
    def job(stops_counting):
        from hangdoctor.agent import api

        for _ in range(2):
            hangdoctor.progress(100)
        if not fork():
            if stops_counting:
                api.annotator.stop_counting()
            for _ in range(3):
                hangdoctor.progress(2, pending=3)
            print(os.getpid(), flush=True)
            time.sleep(1000)
        os.wait()

    job = start(job, launcher=None, stops_counting=stops_counting)
    pid = int(job.wait_for(lambda: job.stdout))
    (child,) = (p for snapshot in read_folder(job.journals) for p in snapshot.watched if p.pid == pid)
    assert (child.progress.done, child.progress.pending) == (6, pending)
