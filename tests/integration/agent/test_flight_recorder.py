"""The copy of torch's Flight Recorder, against torch's own dump, and what happens where there can be none."""

import ctypes
import os
import pickle
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.cuda_stand_in import join_on_device
from support.facts import assert_fact
from support.in_job import ready
from support.jobs import without_ptrace
from support.recorder import wait_until_recorder_is_copied
from support.releases import needs_readable_recorder
from torch.distributed import _functional_collectives as functional

import hangdoctor
from hangdoctor.collectors.flight_recorder import recorder_layout
from hangdoctor.model import torch_names
from hangdoctor.model.layers import user_frame

TORCH = Path(torch.__file__).parent


def reduce_in_cpp(tensor, group=None):
    functional.all_reduce(tensor, "sum", group or dist.group.WORLD).sum().item()  # issued


def own_dump():
    return pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, False, False))["entries"]


@needs_readable_recorder
def test_copy_equals_the_dump(start):
    def job(rank):
        other = dist.new_group(group_desc="a description that is too long for a short string")
        for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.float16, torch.float64):
            reduce_in_cpp(torch.ones([2, 3, 1, 2, 1, 2, 1, 2, 3], dtype=dtype))
            reduce_in_cpp(torch.ones([], dtype=dtype), other)
            functional.broadcast(torch.ones(5, dtype=dtype), 0, other).sum().item()
        fields = ("profiling_name", "collective_seq_id", "time_created_ns", "input_sizes", "input_dtypes")
        return [[entry["process_group"][0], *(entry[field] for field in fields)] for entry in own_dump()]

    job = start(job, 2, park=True)
    process, dump = job.histories()[0], job.results()[0]
    names = {group.id: group.name for group in process.groups}
    assert len(dump) == 18
    assert [
        (names[op.group], op.name, op.seq, op.entered_ns, op.inputs[0].shape, op.inputs[0].dtype)
        for op in process.operations
    ] == [
        (group, name.partition(":")[2], seq, at_ns, tuple(sizes[0]), torch_names.dtype_by_name(dtypes[0]))
        for group, name, seq, at_ns, sizes, dtypes in dump
    ]
    assert user_frame(process.sites[process.operations[0].site]).line == job.line("issued")
    assert {(op.state, op.from_python, op.reduce_op, op.peer) for op in process.operations} == {
        ("finished", False, None, None)
    }


@needs_readable_recorder
def test_entries_that_change_while_they_are_copied_are_never_torn(start):
    def job(rank):
        reduce_in_cpp(torch.ones(1, 2))
        wait_until_recorder_is_copied()
        end, seq = time.monotonic() + 4, 1
        while time.monotonic() < end:
            seq += 1
            reduce_in_cpp(torch.ones([1] * (seq % 11) + [seq % 101 + 1]))

    (process,) = start(job, 1, park=True, env={"TORCH_FR_BUFFER_SIZE": "16"}).histories()
    assert len(process.operations) > 50
    assert all(op.inputs[0].shape == (1,) * (op.seq % 11) + (op.seq % 101 + 1,) for op in process.operations)
    assert len({op.seq for op in process.operations}) == len(process.operations)


@needs_readable_recorder
def test_killed_rank_keeps_what_cpp_issued(start):
    def job(rank):
        for step in range(1, 99):
            reduce_in_cpp(torch.ones(step))
            if step == 20:
                wait_until_recorder_is_copied()
            if (rank, step) == (1, 20):
                os.kill(os.getpid(), signal.SIGKILL)

    job = start(job, 2)
    assert job.finding("exited", [1]).operations[0].seq == 21
    assert [op.inputs[0].shape for op in job.snapshot().ranks[1].operations] == [(step,) for step in range(1, 21)]


def altered_torch(folder, change):
    """The installed torch, with one file replaced. The loader resolves symbolic links, so these are hard."""
    try:
        copy = shutil.copytree(TORCH, folder / "altered/site-packages/torch", copy_function=os.link)
    except shutil.Error:
        pytest.skip("needs torch and the temporary folder on one file system")
    name = "lib/libtorch_cpu.so" if change == "stripped" else "include/torch/csrc/distributed/c10d/FlightRecorder.hpp"
    (copy / name).unlink()
    if change == "stripped":
        subprocess.run(["strip", "-o", copy / name, TORCH / name], check=True)
    else:
        (copy / name).write_text((TORCH / name).read_text().replace("struct Entry {", "struct Entry { int added;"))
    return {"PYTHONPATH": str(copy.parent)}


@pytest.mark.parametrize(
    ("obstacle", "said"), [("layout", "unknown layout"), ("stripped", "is stripped"), ("seccomp", "process_vm_readv")]
)
@needs_readable_recorder
def test_torch_is_asked_for_its_dump_where_memory_cannot_be_read(start, tmp_path, obstacle, said):
    def job(rank):
        for _ in range(4):
            reduce_in_cpp(torch.ones(4))
        dist.barrier() if rank == 1 else reduce_in_cpp(torch.ones(4))

    job = start(
        job, **{"prefix": without_ptrace()} if obstacle == "seccomp" else {"env": altered_torch(tmp_path, obstacle)}
    )
    finding = job.finding("mismatch", [1])
    assert [(op.name, op.seq) for op in finding.operations] == [("all_reduce", 5), ("barrier", 5)]
    assert any(said in gap.why for gap in job.snapshot().gaps)
    shutil.rmtree(tmp_path / "altered", ignore_errors=True)


@pytest.fixture
def ascend_library(tmp_path):
    """It has only the name of torch_npu's."""
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", library := tmp_path / "libtorch_npu.so"], check=True)
    return str(library)


@needs_readable_recorder
def test_gloo_entries_do_not_end_the_dumps_beside_a_device_whose_recorder_is_unknown(start, ascend_library):
    def job(rank, library):
        ctypes.CDLL(library)
        dist.init_process_group("gloo")
        for _ in range(4):
            reduce_in_cpp(torch.ones(4))
        dist.barrier() if rank == 1 else reduce_in_cpp(torch.ones(4))

    job = start(job, init=False, library=ascend_library)
    assert [(op.name, op.seq) for op in job.finding("mismatch", [1]).operations] == [("all_reduce", 5), ("barrier", 5)]
    assert any("libtorch_npu.so" in gap.why and "own dump" in gap.why for gap in job.snapshot().gaps)


@needs_readable_recorder
def test_attach_reports_a_devices_unknown_recorder_as_missing(start, ascend_library):
    def job(rank, library):
        ctypes.CDLL(library)
        join_on_device(real=True)
        dist.barrier()
        ready(rank)
        if rank == 1:
            time.sleep(600)
        dist.barrier()

    diagnosis, snapshot = start(job, 2, run=None, init=False, library=ascend_library).attach()
    assert sum("libtorch_npu.so" in gap.why for gap in snapshot.gaps) == 2
    assert {group.numbering for rank in snapshot.ranks for group in rank.groups} == {"stacks"}
    assert [(finding.kind, finding.culprits) for finding in diagnosis.findings] == [("absent", [1])]


def test_absent_rank_is_found_with_the_recorder_off(start):
    def job(rank):
        for step in range(9):
            time.sleep(100 * ((rank, step) == (2, 4)))
            reduce_in_cpp(torch.ones(4))

    job = start(job, env={"TORCH_FR_BUFFER_SIZE": "0"})
    assert_fact(job.finding("absent", [2]), "never_issued", call={"origin": "cpp"})
    assert any("switched off" in gap.why for gap in job.snapshot().gaps)


@pytest.mark.parametrize(("version", "known"), [("2.13.0+cpu", True), ("2.13.0a0+git12", False), ("2.99.0", False)])
def test_without_headers_only_checked_releases_have_a_layout(tmp_path, version, known):
    (tmp_path / "version.py").write_text(f"__version__ = '{version}'")
    assert recorder_layout.is_known_build(tmp_path) == known


@pytest.mark.parametrize(
    ("version", "chosen", "size"), [("2.4.1", None, "2000"), ("2.10.0", "7", "7"), ("2.11.0+cpu", None, None)]
)
def test_recorder_is_switched_on_for_old_releases_unless_the_user_chose(start, version, chosen, size):
    def job(version):
        torch.__version__ = version
        hangdoctor.enable()
        return os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")

    env = {"TORCH_NCCL_TRACE_BUFFER_SIZE": chosen} if chosen else {}
    assert start(job, 1, launcher=None, run=None, park=True, env=env, version=version).results() == [size]
