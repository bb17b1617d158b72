"""What the native stacks of a process show that it waits for."""

import re
from collections.abc import Iterator

from hangdoctor.analysis.align.rank import Rank
from hangdoctor.model.conditions import Thread

_DEVICE_CALL = re.compile(r"\b(cu|cuda|hip|cublas|cublasLt|cudnn)[A-Z]|\blib(cuda|cudart|amdhip64)\b")
_PEER_CALL = re.compile(r"\b(P?MPI_|ompi_|opal_|ucp_|nvshmem|p?nccl[A-Z]|gloo::|c10d::)|\blib(mpi|[nr]ccl|ucp)\w*\.so")
_THREAD_START = re.compile(r"\b(main|__libc_start_\w+|start_thread)\b")
# These stand in the driver or in a library at all times, and launch nothing.
_SERVICE_THREAD = re.compile(
    r"(cuda(-EvtHandlr|[0-9a-f]{8,})|hangdoctor(-py)?|gloo_tcp_loop|pt_gloo_runloop|pt_tcpstore_uv)$"
)
_SERVICE_LOOP = re.compile(r"ncclProxy(Service|Progress)|rasThreadMain|ncclIbAsyncThreadMain|progress_engine")
_CALLS_INTO_PYTHON = re.compile(r"(?i)^TP_|grpc|event_engine|ray|^(server|client)\.poll")


def may_call_into_python(member: Rank) -> bool:
    """It has a native thread that runs callbacks for what comes from the network."""
    return any(_CALLS_INTO_PYTHON.search(thread.name) for thread in member.process.threads)


def working_threads(member: Rank) -> Iterator[Thread]:
    for thread in member.process.threads:
        if not _SERVICE_THREAD.match(thread.name) and not _stands_in(thread, _SERVICE_LOOP):
            yield thread


def _stands_in(thread: Thread, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(frame) for frame in thread.native_frames)


def waits_for_device(member: Rank) -> bool:
    return any(_stands_in(thread, _DEVICE_CALL) for thread in working_threads(member))


def waits_for_device_or_peer(member: Rank) -> bool:
    return waits_for_device(member) or any(_stands_in(thread, _PEER_CALL) for thread in working_threads(member))


def _is_cut_short(thread: Thread) -> bool:
    """The unwinder got lost: its last frame is in no function and no file, and it never reached the thread's start."""
    return not re.search("[A-Za-z]", thread.native_frames[-1]) and not _stands_in(thread, _THREAD_START)


def has_whole_native_stacks(member: Rank) -> bool:
    """Only those can show that a host does not wait for its device: in Python, any line may."""
    threads = list(working_threads(member))
    read = [thread for thread in threads if any(re.match(r"[A-Za-z_]", frame) for frame in thread.native_frames)]
    # py-spy reads only Python's threads, which is enough where torch makes the NCCL calls.
    uses_torch = any(group.on_device for group in member.process.groups)
    has_all_threads = len(read) == len(threads) or uses_torch
    return bool(read) and has_all_threads and not any(map(_is_cut_short, read))
