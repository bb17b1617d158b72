"""Tells a thread that computes from one that polls, retries or spins, by the places at which it was seen."""

import ast
import functools
import re
from collections.abc import Sequence

from msgspec import structs

from hangdoctor.analysis.align.job import Job
from hangdoctor.analysis.align.kernel_libraries import library_in_call
from hangdoctor.model.code import Frame, Frames, Stack, Visit
from hangdoctor.model.layers import layer_of, user_frame

_POLLING_MODULES = re.compile(
    r"/(socket|ssl|selectors|subprocess|threading|queue|queues|connection|synchronize|popen_\w+|os|glob|traceback"
    r"|linecache|file_baton)\.py$|/(http|urllib3?|requests|httpx|httpcore|email|idna|logging|filelock|zmq|pathlib)[/.]"
    r"|genericpath|posixpath|<frozen os>|/torch/(distributed/(distributed_c10d|utils)\.py|cuda/)"
)
_LOCK_MODULES = ("/threading.py", "/queue.py")
_POLLING_CALL = re.compile(
    r"\b(sleep|sched_yield|exists|is_?(file|dir|set|completed|alive|ready)|listdir|stat|poll|empty|qsize|done|query"
    r"|acquire|get_nowait|connect|urlopen|check|print|[iI]probe)\(|\brequests\.\w+\(|\blog(ger|ging)?\."
    r"|\.get\(.*\b(timeout|block)=|^(pass|continue|try:|except\b.*)$"
)
_NUMERIC_MODULES = re.compile(r"-packages/(numpy|scipy|sklearn|pandas|jax|tokenizers|PIL)/")
_NUMERIC_CALL = re.compile(
    r"\b(torch|np|numpy|scipy|F|hashlib|zlib|gzip|lzma|bz2)\.\w|\s@=?\s|[\w)\]]\s*@=?\s*[\w(]"
    r"|\.(mm|matmul|backward|item)\("
)
_CALLED_NAME = re.compile(r"(\w+|[\])])\(")
_BRIEF_CALLS = {"abs", "add", "append", "chr", "divmod", "float", "int", "len", "max", "min", "ord", "range", "round"}
_DEVICE_WAIT = re.compile(r"\b(synchronize|item)\(")
_COMPREHENSIONS = ("<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>")
_OPEN_ENDED_TEST = re.compile(r"^(not |True$|1$)|( is None| is not True| not in .*)$|!=")
_CLOCK_TEST = re.compile(r"(?=.*[<>]).*\b(time|monotonic|perf_counter|process_time|now)(_ns)?\(\)")
_THRESHOLDS_REMEMBERED = 3  # a loop may spend nearly all its time at one of its lines


def _visits(stack: Stack) -> list[Visit]:
    return stack.visits or ([Visit(stack.frames, 0, 1)] if stack.frames else [])


def _pooled(stacks: Sequence[Stack]) -> Stack:
    """One stack with the visits of them all."""
    visits: dict[Frames, Visit] = {}
    for visit in (visit for stack in stacks for visit in _visits(stack)):
        known = visits.get(place := visit.frames[:2]) or structs.replace(visit, count=0)
        visits[place] = Visit(known.frames, max(known.at_ns, visit.at_ns), known.count + visit.count)
    return structs.replace(stacks[0], visits=list(visits.values()))


def _loop_test(job: Job, frame: Frame) -> str | None:
    """Of the innermost loop around the frame's line: empty for a `for`, and None outside any loop."""
    line = job.source(frame)
    return line.loops[-1][1] if line and line.loops else None


@functools.lru_cache(maxsize=256)
def _body_on_the_same_line(text: str) -> str:
    """What follows the colon in `while more(): total += sum(rows)`."""
    try:
        (statement,) = ast.parse(text).body
    except (SyntaxError, ValueError):
        return ""
    return "; ".join(map(ast.unparse, getattr(statement, "body", ())))


def _runs_for_a_set_time(job: Job, frame: Frame) -> bool:
    """As in `while time.time() < until:`, which waits for nothing else."""
    test = _loop_test(job, frame) or ""
    return bool(_CLOCK_TEST.match(test)) and not _OPEN_ENDED_TEST.search(test) and " and " not in test


def _works_on_the_same_line(job: Job, frame: Frame) -> bool:
    text = job.source_text(frame)
    if not (body := _body_on_the_same_line(text)) or _is_polling_line(text) or _is_polling_line(body):
        return False
    return "(" in body or bool(_NUMERIC_CALL.search(body)) or _runs_for_a_set_time(job, frame)


def _tests_a_condition(job: Job, frame: Frame) -> bool:
    text = job.source_text(frame)
    if text.startswith(("while ", "if ")) and _works_on_the_same_line(job, frame):
        return False
    return text.startswith("while ") or (text.startswith(("if ", "elif ")) and bool(_loop_test(job, frame)))


def _is_polling_line(text: str) -> bool:
    """A line that prints a tensor's norm spends its time on the norm."""
    return "sleep(" in text or bool(_POLLING_CALL.search(text) and not _NUMERIC_CALL.search(text))


def _is_polling_place(job: Job, frames: Frames) -> bool:
    innermost = frames[0]
    if layer_of(innermost.file) != "user" and _POLLING_MODULES.search(innermost.file):
        return True
    if any(_tests_a_condition(job, frame) for frame in frames[:2]):
        return True
    return _is_polling_line(job.source_text(innermost))


def polls(job: Job, stack: Stack) -> bool:
    """In most of the latest samples it slept, tested a condition, logged, or asked the system or a server."""
    visits = _visits(stack)
    polling = sum(visit.count for visit in visits if _is_polling_place(job, visit.frames))
    return 2 * polling > sum(visit.count for visit in visits)


def polls_until_something_changes(job: Job, stack: Stack) -> bool:
    """As in `while not ready():`. A loop over data may sleep as well, but it ends by itself."""
    frames = (frame for visit in _visits(stack) if visit.count and (frame := user_frame(visit.frames)))
    return polls(job, stack) and any(_OPEN_ENDED_TEST.search(_loop_test(job, frame) or "") for frame in frames)


def only_repeats_a_while_loop(job: Job, stack: Stack) -> bool:
    """It polls there, or calls nothing, so no long call into a library can explain its use of the CPU."""
    frames = [frame for visit in _visits(stack) if visit.count and (frame := user_frame(visit.frames))]
    if not any(_loop_test(job, frame) or job.source_text(frame).startswith("while ") for frame in frames):
        return False
    return polls(job, stack) or not any("(" in job.source_text(frame) for frame in frames)


def logs_in_a_loop(job: Job, stack: Stack) -> bool:
    """It polls without sleeping, so what it writes is its log."""
    sleeps = any("sleep(" in job.source_text(visit.frames[0]) for visit in _visits(stack) if visit.count)
    prints = any(
        "/logging/" in visit.frames[0].file or "print(" in job.source_text(visit.frames[0]) for visit in _visits(stack)
    )
    return prints and not sleeps and polls(job, stack)


def _cannot_spin_at(job: Job, frame: Frame, uses_device: bool, runs_bytecode: bool) -> bool:
    text = job.source_text(frame)
    calls_return = runs_bytecode or _BRIEF_CALLS.issuperset(_CALLED_NAME.findall(text))
    iterates = frame.function in _COMPREHENSIONS or (_loop_test(job, frame) == "" and calls_return)
    is_numeric = layer_of(frame.file) == "torch" or _NUMERIC_MODULES.search(frame.file) or _NUMERIC_CALL.search(text)
    is_on_a_timer = _runs_for_a_set_time(job, frame) and "(" not in (_body_on_the_same_line(text) or text)
    # Any call may spin while it waits for a device.
    return iterates or (bool(is_numeric or is_on_a_timer) and not uses_device)


def _is_past_the_loop(job: Job, loop: Frames, frame: Frame) -> bool:
    """`loop` is a frame in a loop, and that frame's caller."""
    function, line, loop_line = (frame.file, frame.function), job.source(frame), job.source(loop[0])
    if function != (loop[0].file, loop[0].function):
        return function in [(caller.file, caller.function) for caller in loop[1:]]
    return bool(line and loop_line and loop_line.loops and loop_line.loops[-1] not in line.loops)


def _keeps_leaving_its_loop(job: Job, stack: Stack) -> bool:
    """Most of its time goes to the test of a `while`, but that loop ends each time, so the test is the work."""
    recent = [visit for visit in _visits(stack) if visit.count]
    usual = max(recent, key=lambda visit: visit.count).frames if recent else ()
    tests = (usual[at : at + 2] for at, frame in enumerate(usual[:2]) if _tests_a_condition(job, frame))
    if (loop := next(tests, None)) is None or _is_polling_line(job.source_text(usual[0])):
        return False
    elsewhere = (user_frame(visit.frames) for visit in recent if not _is_polling_place(job, visit.frames))
    return any(frame and _is_past_the_loop(job, loop, frame) for frame in elsewhere)


def _without_lock_waits(stack: Stack) -> Stack:
    """A worker may wait for its queue most of the time. Its CPU time goes to the other places."""
    running = [visit for visit in stack.visits if not visit.frames[0].file.endswith(_LOCK_MODULES)]
    return structs.replace(stack, visits=running)


def without_polls_before(job: Job, stack: Stack, since_ns: int) -> Stack:
    """Where a thread slept before it got busy says nothing about what keeps it busy."""
    kept = [visit for visit in stack.visits if visit.at_ns >= since_ns or not _is_polling_place(job, visit.frames)]
    return structs.replace(stack, visits=kept)


def _places_left(stacks: Sequence[Stack], since_ns: float) -> set[Frames]:
    """Where a thread was, and then no longer was."""
    by_time = (sorted(stack.visits, key=lambda visit: visit.at_ns) for stack in stacks)
    earlier = (visit for visits in by_time for visit in visits if since_ns <= visit.at_ns < visits[-1].at_ns)
    return {visit.frames[:2] for visit in earlier}


def computes(job: Job, stacks: Sequence[Stack], now_ns: int, uses_device: bool, runs_bytecode: bool = False) -> bool:
    """For threads that keep a core busy: they are at changing places, or at one where they must be getting on."""
    stack = _without_lock_waits(_pooled(stacks) if stacks[1:] else stacks[0])
    since_ns = now_ns - _THRESHOLDS_REMEMBERED * job.snapshot.thresholds.stall_after_s * 1e9
    visits = [visit for visit in _visits(stack) if not visit.at_ns or visit.at_ns >= since_ns]
    places = [visit.frames for visit in visits if not _is_polling_place(job, visit.frames)]
    places = [frames for frames in places if not (uses_device and _DEVICE_WAIT.search(job.source_text(frames[0])))]
    places = [frames for frames in places if not library_in_call(job, frames)]  # such a wait spins
    waits_for_device_in_turn = uses_device and not polls_until_something_changes(job, stack)
    if polls(job, stack) and not waits_for_device_in_turn:
        return _keeps_leaving_its_loop(job, stack)
    # A worker may spend all its time on one line, and wait for its queue in between.
    left = _places_left(stacks, since_ns)
    finishes_a_call = any(frames[:2] in left and "(" in job.source_text(frames[0]) for frames in places)
    gets_on = any(_cannot_spin_at(job, frames[0], uses_device, runs_bytecode) for frames in places)
    return len(places) > 1 or finishes_a_call or gets_on
