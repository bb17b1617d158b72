"""What a rank that is in no collective is doing: waiting for input, compiling, or getting on with work."""

import re
from collections import Counter

from hangdoctor.analysis.align.group import SharedGroup
from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.kernel_libraries import library_in_call
from hangdoctor.analysis.align.rank import Rank
from hangdoctor.model.code import Frame, Frames, Stack
from hangdoctor.model.conditions import Thread
from hangdoctor.model.layers import is_own_code, layer_of
from hangdoctor.model.operations import LOADING, POINT_TO_POINT
from hangdoctor.model.snapshot import Process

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
_INPUT_CALL = re.compile(r"(?<!dist)\.(recv\w*|accept|select|poll)\(|\binput\(|\bstdin\b|(\bq|(?i:queue)\w*)\.get\(")
_NO_INPUT_YET = re.compile(r"(?i)\.empty\(|not \S*(\.poll\(|queue|request|inbox)")
STORE_CALL = re.compile(r"(?i)(?<!re)store\w*(?:\([^()]*\))?\.(get|multi_get|wait|barrier|queue_pop)\(")
_PEER_CALL = re.compile(
    STORE_CALL.pattern + r"|barrier\w*(\.wait)?\(|\.(wait(all|any|some)|m?probe|sendrecv\w*)\(|ProcessGroup\w*\("
)
_NATIVE_STORE = re.compile(r"c10d::(\w*Store::|detail::(SocketImpl|TCPClient)::)")
_STORE_METHOD = re.compile(r"\.(get|multi_get|wait|queue_pop)\(")
_STORE_POLL = re.compile(r"(?i)\.check\(\[|(?<!re)store\w*\.(check|add)\(")
_STORE_THREAD = "pt_tcpstore_uv"
_PORT = re.compile(r":(\d+)$")
_AWAITS_WORK = re.compile(r"\.wait\(|wait_tensor\(")
_READS_DEVICE = re.compile(r"\.(item|cpu|tolist|nonzero)\(|\.to\(.?cpu")
_COMPILERS = re.compile(
    r"/torch/_dynamo/(convert_frame|output_graph)\.py|/torch/_inductor/(compile_fx|async_compile|codecache)\.py"
    r"|/torch/utils/cpp_extension\.py|/triton/(compiler/|runtime/(autotuner|build))"
)
_RUNNING_SHARE = 0.1
_STEADY_REPEATS = 3
_STEADY_OPERATIONS = 48


def split_at_standard_library(frames: Frames) -> tuple[Frames, Frame | None]:
    """The innermost frames that are the standard library's, and the frame that called them."""
    count = next((i for i, frame in enumerate(frames) if layer_of(frame.file) != "python"), len(frames))
    return frames[:count], frames[count] if count < len(frames) else None


def stack_waits_for_input(job: Job, stack: Stack) -> bool:
    if stack.idle:
        return True
    inner, caller = split_at_standard_library(stack.frames)
    if caller and not is_own_code(caller):
        return False  # torch's DataLoader waits on a queue too
    if not inner:
        in_zmq = caller and "/zmq/" in caller.file and caller.function.startswith(("recv", "poll"))
        line = job.source(caller) if caller else None
        polls = line and "sleep(" in line.text and any(_NO_INPUT_YET.search(test) for _, test in line.loops[-1:])
        return bool(in_zmq or polls or (line and _INPUT_CALL.search(line.text)))
    if all(frame.file.endswith("/threading.py") for frame in inner):  # a Condition, as in a queue of the job's own
        return [frame.function for frame in inner] in (["wait"], ["wait", "wait_for"])
    if any("/asyncio/" in frame.file for frame in inner):  # uvloop's whole loop is in C
        return inner[0].file.endswith(("/selectors.py", "/asyncio/runners.py"))
    return inner[-1].function in _INPUT_FUNCTIONS.get(inner[-1].file.rpartition("/")[2], ())


def is_parked(rank: Rank) -> bool:
    """In a call that a plugin knows as the wait for the next command."""
    return any(op.parks and op.state == "blocked" for op in rank.process.operations[-2:])


def waits_for_input(job: Job, rank: Rank, group: SharedGroup | None = None) -> bool:
    if any(phase.idle for phase in rank.process.phases):
        return True
    if message := rank.awaited_message:
        return message.parks
    if is_parked(rank):
        return True
    stack = rank.stack_for(group)
    return bool(stack and not rank.process.gil_held and stack_waits_for_input(job, stack))


def main_thread_waits_for_input(job: Job, rank: Rank) -> bool:
    stack = rank.stack(0)
    return bool(stack and stack_waits_for_input(job, stack))


def _is_blocked_on_a_peer(job: Job, rank: Rank, stack: Stack | None) -> bool:
    thread = rank.process.thread_of(stack)
    if thread is None or thread.blocker is None or thread.blocker.kind not in ("file lock", "full pipe"):
        return False
    peers = {
        other.process.pid
        for other in job.ranks.values()
        if other is not rank and job.is_local(rank.process, other.process)
    }
    return any(holder.pid in peers for holder in thread.blocker.holders)


def _thread_in_unseen_call(rank: Rank, stack: Stack | None) -> Thread | None:
    """It is in C code. With no agent that may be a store's, since its line need not show what the object is."""
    if rank.process.store is not None or stack is None or split_at_standard_library(stack.frames)[0]:
        return None
    return rank.process.thread_of(stack)


def _awaited_port(thread: Thread) -> str | None:
    found = _PORT.search(thread.blocker.what) if thread.blocker and thread.blocker.kind == "socket" else None
    return found[1] if found else None


def _leads_to_a_store(job: Job, rank: Rank, thread: Thread) -> bool:
    """Its connection goes to the job's own store, or to a process that serves one."""
    if _awaited_port(thread) == rank.process.environment.get("MASTER_PORT", ""):
        return True
    holders = {holder.pid for holder in thread.blocker.holders} if thread.blocker else set()
    servers = (p for p in job.snapshot.processes if p.pid in holders and job.is_local(rank.process, p))
    return any(other.name == _STORE_THREAD for server in servers for other in server.threads)


def unrecorded_store_call(job: Job, rank: Rank, stack: Stack | None) -> str | None:
    """The store's method that a rank with no agent is in. The store's variable may have any name."""
    inner, caller = split_at_standard_library(stack.frames if stack else ())
    if rank.process.store is not None or stack is None or caller is None or inner:
        return None
    line = job.source_text(caller)
    if named := STORE_CALL.search(line):
        return named[1]
    if (thread := rank.process.thread_of(stack)) is None:
        return None
    # A client that is written in Python would show its own frames.
    method, is_on_tcp = _STORE_METHOD.search(line), bool(_awaited_port(thread))
    is_plain_socket_call = ".send" in line or stack_waits_for_input(job, stack)
    is_in_store = (
        any(map(_NATIVE_STORE.search, thread.native_frames))
        or (is_on_tcp and not is_plain_socket_call and _leads_to_a_store(job, rank, thread))
        or (is_on_tcp and method and not thread.native_frames)
    )
    return (method[1] if method else "get") if is_in_store else None


def _polls_a_store(job: Job, rank: Rank, stack: Stack | None) -> bool:
    caller = split_at_standard_library(stack.frames)[1] if stack and rank.process.store is None else None
    line = job.source(caller) if caller else None
    return line is not None and any(_STORE_POLL.search(test) for _, test in line.loops[-1:])


def _may_be_in_a_store(job: Job, rank: Rank, stack: Stack | None) -> bool:
    """A job can start a store on any port, and no native stack tells what this connection is for."""
    if stack is None or (thread := _thread_in_unseen_call(rank, stack)) is None:
        return False
    return bool(_awaited_port(thread)) and not thread.native_frames and not stack_waits_for_input(job, stack)


def awaited_library(job: Job, stack: Stack | None) -> str | None:
    """The library, such as DeepEP, in whose communication the thread stands."""
    return library_in_call(job, stack.frames) if stack and not stack.is_moving else None


def waits_for_a_peer(job: Job, rank: Rank, group: SharedGroup | None) -> bool:
    """It is blocked on something that another rank owes it, outside any recorded operation."""
    stack = rank.stack_for(group)
    in_store = {wait.thread for wait in rank.process.store.waits} if rank.process.store else set()
    if _is_blocked_on_a_peer(job, rank, stack) or (stack and stack.thread in in_store):
        return True
    if unrecorded_store_call(job, rank, stack) or _polls_a_store(job, rank, stack):
        return True
    if awaited_library(job, stack):
        return True
    inner, caller = split_at_standard_library(stack.frames if stack else ())
    line = job.source_text(caller) if caller else ""
    in_barrier = any(f.function == "wait" and f.file.endswith("/multiprocessing/synchronize.py") for f in inner)
    awaits_work = not inner and not rank.coverage.has_python_waits and _AWAITS_WORK.search(line)
    return bool(awaits_work or (_PEER_CALL.search(line) and (in_barrier or not inner)))


def may_wait_for_a_peer(job: Job, rank: Rank, group: SharedGroup | None) -> bool:
    if (message := rank.awaited_message) and not message.parks:
        return True
    if is_parked(rank):
        return False
    stack = rank.stack_for(group)
    inner, caller = split_at_standard_library(stack.frames if stack else ())
    if caller and not inner and "/torch/distributed/" in caller.file and "/checkpoint/" not in caller.file:
        return True
    shared = ("/multiprocessing/synchronize.py", "/file_baton.py")
    if any(frame.file.endswith(shared) for frame in (*inner, caller) if frame):
        return True
    if _may_be_in_a_store(job, rank, stack):
        return True
    return waits_for_a_peer(job, rank, group) or waits_for_its_device(job, rank, stack)


def depends_on_missing_line(job: Job, rank: Rank, group: SharedGroup | None) -> bool:
    """It is in a call that leaves no frame, so only the line could tell what it waits for, and that is missing."""
    stack = rank.stack_for(group)
    inner, caller = split_at_standard_library(stack.frames if stack else ())
    frames_tell = bool(inner) and not any(frame.file.endswith("/multiprocessing/synchronize.py") for frame in inner)
    return caller is not None and not frames_tell and job.lacks_source([caller])


def waits_for_its_device(job: Job, rank: Rank, stack: Stack | None) -> bool:
    """Which may in turn wait for a peer, in communication that is not on record."""
    if stack is None or not stack.frames or stack.is_moving:
        return False
    line, innermost = job.source_text(stack.frames[0]), stack.frames[0]
    uses_device = rank.process.streams or any(view.on_device for view in rank.process.groups)
    synchronises = ".synchronize(" in line or ("/torch/cuda/" in innermost.file and innermost.function == "synchronize")
    return synchronises or bool(uses_device and _READS_DEVICE.search(line))


def is_in_compiler(frames: Frames) -> bool:
    return any(_COMPILERS.search(frame.file) for frame in frames)


def is_running(process: Process) -> bool:
    return any(thread.state == "R" or thread.cpu_share >= _RUNNING_SHARE for thread in process.threads)


def is_compiling(rank: Rank) -> bool:
    for stack in rank.process.stacks:
        if is_in_compiler(stack.frames):
            return True
        # torch imports its compiler, which takes seconds, on first use.
        if any(frame.function == "<module>" and layer_of(frame.file) == "torch" for frame in stack.frames):
            return True
    return False


def is_in_torch(job: Job, rank: Rank) -> bool:
    """Some thread is where torch would wait for what C++ issued. True where no stack tells."""
    stacks = [stack for stack in rank.process.stacks if stack.frames]
    innermost = [stack.frames[0] for stack in stacks if not stack.is_moving]
    waiting = (
        (layer_of(frame.file) == "torch" and "/utils/" not in frame.file) or _AWAITS_WORK.search(job.source_text(frame))
        for frame in innermost
    )
    return not rank.process.gil_held and (not stacks or any(waiting))


def has_reached_steady_state(rank: Rank) -> bool:
    if rank.process.progress and rank.process.progress.advanced_ns:
        return True
    sites = Counter(op.site for op in rank.process.operations if op.name not in LOADING)
    sites.update(rank.process.left_out.sites if rank.process.left_out else ())
    return sites.total() >= _STEADY_OPERATIONS or max(sites.values(), default=0) >= _STEADY_REPEATS


def last_active_ns(rank: Rank, group: SharedGroup | None) -> int:
    """A thread that only sends heartbeats on a group of its own does not keep a rank alive."""
    process, logical_threads = rank.process, rank.logical_threads_of(group)
    times = [process.started_ns, process.communicated_ns, process.progress.advanced_ns if process.progress else 0]
    times += [max(call.entered_ns, call.finished_ns) for call in process.setup_calls[-2:]]
    if passed := {s.last_passed.call_ns: s.moved_ns for s in process.streams if s.last_passed}:
        own = (
            op.replay_ns or op.entered_ns
            for op in process.operations
            if rank.logical_thread(op.thread) in logical_threads
        )
        times += [passed[call_ns] for call_ns in own if call_ns in passed]
    times += [replay.entered_ns for replay in process.replays[-1:]]
    times += [op.last_event_ns for op in process.operations if rank.logical_thread(op.thread) in logical_threads]
    return max(times)


def last_active_beside_ns(rank: Rank, logical_thread: int) -> int:
    """On its other threads."""
    process = rank.process
    others = (op for op in process.operations if rank.logical_thread(op.thread) != logical_thread)
    times = [op.last_event_ns for op in others if op.state != "failed"]
    times += [replay.entered_ns for replay in process.replays[-1:]]
    return max([process.progress.advanced_ns if process.progress else 0, *times])


def quiet_s(job: Job, member: Rank) -> float:
    """Since it last did anything that is on record, on any thread."""
    process = member.process
    times = [last_active_ns(member, None), *(op.last_event_ns for op in process.operations[-4:])]
    times += [op.finished_ns for op in member.messages if op.state == "finished"]
    return job.age_s(member, max(times))


def is_busy(job: Job, rank: Rank) -> bool:
    busy_ns = rank.process.busy_ns
    return bool(busy_ns) and job.age_s(rank, busy_ns) < job.snapshot.thresholds.stall_after_s


def is_busy_compiling(job: Job, rank: Rank) -> bool:
    return is_compiling(rank) and is_busy(job, rank)


def was_seen_sending_or_receiving(rank: Rank) -> bool:
    """In its stacks. Without the agent, nothing else shows that on gloo."""
    places = (frame for stack in rank.process.stacks for frame in (*stack.frames[:1], *stack.earlier))
    return any(frame.function in POINT_TO_POINT and layer_of(frame.file) == "torch" for frame in places)


def last_finished_ns(rank: Rank) -> int:
    """When it last finished an operation or reported progress."""
    process = rank.process
    times = [op.last_event_ns for op in process.operations if op.state == "finished"]
    return max([process.progress.advanced_ns if process.progress else 0, *times])


def was_seen_moving(job: Job, rank: Rank) -> bool:
    """While `attach` watched. An operation that it is still in does not count."""
    return job.age_s(rank, max(rank.process.communicated_ns, last_finished_ns(rank))) <= job.coverage.window_s
