"""What a rank that is in no collective is doing: waiting for input, compiling, or getting on with work."""

import re
from collections import Counter

from hangdoctor.analysis.job import Job, Rank, SharedGroup
from hangdoctor.model.code import Frame, Frames, Stack
from hangdoctor.model.layers import is_own_code, layer_of

# The standard library's ways to wait for work: the function that the application calls, by file.
_INPUT_FUNCTIONS = {
    "queue.py": ("get",),
    "queues.py": ("get",),
    "connection.py": ("recv", "recv_bytes", "recv_bytes_into", "poll", "wait", "accept"),
    "selectors.py": ("select",),
    "socket.py": ("accept",),
    "socketserver.py": ("serve_forever", "handle_request"),
}
# C functions leave no frame, so only the calling line shows them.
_INPUT_CALL = re.compile(r"\.(recv\w*|accept|select|poll)\(|\binput\(|\bstdin\b|(\bq|(?i:queue)\w*)\.get\(")
_PEER_CALL = re.compile(r"(?i)store\w*\.(get|wait)\(|barrier\w*(\.wait)?\(|\.synchronize\(")
_COMPILERS = re.compile(
    r"/torch/_dynamo/(convert_frame|output_graph)\.py|/torch/_inductor/(compile_fx|async_compile|codecache)\.py"
    r"|/torch/utils/cpp_extension\.py|/triton/(compiler/|runtime/(autotuner|build))"
)
_STEADY_REPEATS = 3
_STEADY_OPERATIONS = 48


def _split_at_standard_library(frames: Frames) -> tuple[Frames, Frame | None]:
    """The innermost frames that are the standard library's, and the frame that called them."""
    count = next((i for i, frame in enumerate(frames) if layer_of(frame.file) != "python"), len(frames))
    return frames[:count], frames[count] if count < len(frames) else None


def _stack_waits_for_input(job: Job, stack: Stack) -> bool:
    inner, caller = _split_at_standard_library(stack.frames)
    if caller and not is_own_code(caller):
        return False  # torch's DataLoader waits on a queue too
    if not inner:
        in_zmq = caller and "/zmq/" in caller.file and caller.function.startswith(("recv", "poll"))
        return bool(caller and (in_zmq or _INPUT_CALL.search(job.source_text(caller))))
    if any("/asyncio/" in frame.file for frame in inner):  # uvloop's whole loop is in C
        return inner[0].file.endswith(("/selectors.py", "/asyncio/runners.py"))
    return inner[-1].function in _INPUT_FUNCTIONS.get(inner[-1].file.rpartition("/")[2], ())


def waits_for_input(job: Job, rank: Rank, group: SharedGroup | None = None) -> bool:
    if any(phase.idle for phase in rank.process.phases):
        return True
    stack = rank.stack(rank.lanes_of(group)[0])
    return bool(stack and not rank.process.gil_held and _stack_waits_for_input(job, stack))


def may_wait_for_a_peer(job: Job, rank: Rank, group: SharedGroup | None) -> bool:
    """It is blocked on something that another rank may owe it, outside any recorded operation."""
    stack = rank.stack(rank.lanes_of(group)[0])
    if stack is None or not stack.frames:
        return waits_for_input(job, rank, group)
    inner, caller = _split_at_standard_library(stack.frames)
    if caller and not inner and "/torch/distributed/" in caller.file and "/checkpoint/" not in caller.file:
        return True
    in_barrier = any(frame.file.endswith("/multiprocessing/synchronize.py") for frame in inner)
    calls_peer = bool(caller and _PEER_CALL.search(job.source_text(caller)))
    return in_barrier or calls_peer or waits_for_input(job, rank, group)


def is_compiling(rank: Rank) -> bool:
    for stack in rank.process.stacks:
        if any(_COMPILERS.search(frame.file) for frame in stack.frames):
            return True
        # torch imports its compiler, which takes seconds, on first use.
        if any(frame.function == "<module>" and layer_of(frame.file) == "torch" for frame in stack.frames):
            return True
    return False


def is_in_torch(rank: Rank) -> bool:
    """Some thread is where torch would wait for what C++ issued. True where no stack tells."""
    innermost = [stack.frames[0].file for stack in rank.process.stacks if stack.frames]
    waiting = (file for file in innermost if layer_of(file) == "torch" and "/utils/data/" not in file)
    return not rank.process.gil_held and (not innermost or any(waiting))


def has_reached_steady_state(rank: Rank) -> bool:
    """Loading a model repeats broadcasts and barriers too, so only other operations count."""
    if rank.process.progress and rank.process.progress.advanced_ns:
        return True
    sites = Counter(op.site for op in rank.process.operations if op.name not in ("broadcast", "barrier"))
    return sites.total() >= _STEADY_OPERATIONS or max(sites.values(), default=0) >= _STEADY_REPEATS


def last_active_ns(rank: Rank, group: SharedGroup | None) -> int:
    """A thread that only sends heartbeats on a group of its own does not keep a rank alive."""
    process, lanes = rank.process, rank.lanes_of(group)
    times = [process.started_ns, process.progress.advanced_ns if process.progress else 0]
    times += [max(call.entered_ns, call.finished_ns) for call in process.setup_calls[-2:]]
    times += [op.last_event_ns for op in process.operations if rank.lane(op.thread) in lanes]
    return max(times)


def is_busy(job: Job, rank: Rank) -> bool:
    busy_ns = rank.process.busy_ns
    return bool(busy_ns) and job.age_s(rank, busy_ns) < job.snapshot.patience.stall_after_s
