"""Operations, places and ranks in the words of the person who wrote the job."""

import re
from collections.abc import Iterable, Mapping

from hangdoctor.analysis.job import Job, Rank, SharedGroup
from hangdoctor.analysis.signatures import family, payload
from hangdoctor.analysis.waits import Wait
from hangdoctor.model.code import Frame, Frames, RaisedError
from hangdoctor.model.layers import is_own_code, user_frame
from hangdoctor.model.operations import UNNAMED, Operation, SetupCall, Tensor
from hangdoctor.model.ranges import name_ranks

DDP_GRADIENTS = "DDP gradient all_reduce in backward"

# A pattern on "file:function" of torch's frames, and the words for it; the first match is taken.
_PURPOSES = [
    (re.compile(pattern), words)
    for pattern, words in (
        (r"parallel/distributed\.py:_sync_(module_)?buffers", "DDP buffer {name}"),
        (r"parallel/distributed\.py:__init__", "DDP start-up {name}"),
        (r"algorithms/join\.py", "DDP join {name}"),
        (r"parallel/distributed\.py:_pre_forward", "DDP {name} before forward"),
        (r"/fsdp/.*:(foreach_reduce|_reduce_grad|post_backward)", "FSDP gradient {dashed}"),
        (r"/fsdp/.*:(foreach_all_gather|_all_gather_flat_param|unshard)", "FSDP parameter {dashed}"),
        (r"/fsdp/", "FSDP {dashed}"),
        (r"/pipelining/", "pipeline {name}"),
        (r"/distributed/checkpoint/", "checkpoint {name}"),
        (r"/tensor/_api\.py:full_tensor", "DTensor full_tensor() {name}"),
        (r"/distributed/_?tensor/", "DTensor {name}"),
        (r"/torchinductor_|/_inductor/|<eval_with_key>", "{name} in a compiled graph"),
        (r"/_functional_collectives", "functional {name}"),
        (r"distributed_c10d\.py:(?P<call>\w+_object\w*|batch_isend_irecv)$", "{name} in {call}"),
    )
]


def _library_frames(frames: Frames) -> Frames:
    """Those between the application's call and the collective."""
    return frames[: next((i for i, frame in enumerate(frames) if is_own_code(frame)), len(frames))]


def true_name(rank: Rank, call: Operation | SetupCall) -> str:
    """The name in torch.distributed, also where the recorder knows it only by how gloo runs it."""
    if isinstance(call, Operation) and not call.from_python and call.name == "all_reduce":
        inner = _library_frames(rank.frames(call))
        if any(frame.function.startswith("reduce_scatter") for frame in inner):
            return "reduce_scatter_tensor"
    return call.name


def purpose(rank: Rank, call: Operation | SetupCall) -> str:
    name = true_name(rank, call)
    if isinstance(call, SetupCall):
        return name
    if (shared := rank.groups.get(call.group)) and shared.first_view.foreign:
        return f"{shared.first_view.backend} {name}"
    if name == UNNAMED:
        group = rank.groups.get(call.group)
        return "an unrecorded operation" if group and group.is_uncounted else "a collective from C++"
    inner = _library_frames(rank.frames(call))
    from_reducer = inner and inner[0].function in ("_engine_run_backward", "backward")
    if not call.from_python and name == "all_reduce" and (from_reducer or not rank.frames(call)):
        return DDP_GRADIENTS if from_reducer else name
    for pattern, words in _PURPOSES:
        for frame in inner:
            if found := pattern.search(f"{frame.file}:{frame.function}"):
                return words.format(name=name, dashed=family(name).replace("_", "-"), **found.groupdict())
    return name


def place(frame: Frame | None) -> str:
    return f"{frame.file.rpartition('/')[2]}:{frame.line} in {frame.function}" if frame else ""


def call_place(rank: Rank, call: Operation | SetupCall) -> str:
    return place(user_frame(rank.frames(call)))


def called_from(rank: Rank, call: Operation | SetupCall) -> str:
    where = call_place(rank, call)
    return f", from {where}" if where else ""


def tensors(listed: tuple[Tensor, ...]) -> str:
    first = f"{listed[0].dtype}[{', '.join(map(str, listed[0].shape))}]"
    return first if len(listed) == 1 else f"{first} and {len(listed) - 1} more"


def numbered(rank: Rank, call: Operation | SetupCall) -> str:
    """`all_reduce #12`, `send to rank 3`, `new_group(ranks 0-1)`."""
    words = purpose(rank, call)
    if isinstance(call, SetupCall):
        return f"{words}({name_ranks(call.members)})" if call.members else words
    if call.name not in ("send", "recv"):
        seq = rank.position(call)
        return words if seq is None else f"{words} (#{seq})" if " " in words else f"{words} #{seq}"
    peer = "any rank" if call.peer is None else f"rank {call.peer}"
    return f"{words} {'to' if call.name == 'send' else 'from'} {peer}{f' with tag {call.tag}' if call.tag else ''}"


def with_arguments(rank: Rank, call: Operation | SetupCall) -> str:
    parts = [numbered(rank, call)]
    if isinstance(call, Operation):
        if listed := payload(call):
            parts.append(tensors(listed))
        if call.peer is not None and not call.counted_apart:
            parts.append(f"root {call.peer}")
        if call.reduce_op not in (None, "SUM"):
            parts.append(f"op {call.reduce_op}")
    return ", ".join(parts)


def on_group(group: SharedGroup | None) -> str:
    if group is None:
        return ""
    return f' on group "{group.title}"' + (f" ({name_ranks(group.members)})" if group.members else "")


def waited_in(wait: Wait) -> str:
    """`all_reduce #12 on group "tp" (ranks 0-3)`."""
    return numbered(wait.rank, wait.call) + on_group(wait.group)


def wait_verb(wait: Wait) -> str:
    return "failed in" if wait.failed else "last seen in" if wait.rank.has_ended else "waiting in"


def error_words(error: RaisedError) -> str:
    message = error.message.strip().partition("\n")[0][:200]
    where = place(user_frame(error.frames))
    return error.type + (f": {message}" if message else "") + (f" (at {where})" if where else "")


def do(ranks: Iterable[int], singular: str, plural: str | None = None) -> str:
    """`rank 2 waits`, `ranks 0-1 wait`. The plural is the singular without its s, unless given."""
    distinct = set(ranks)
    return f"{name_ranks(distinct)} {singular if len(distinct) == 1 else plural or singular.removesuffix('s')}"


def name_members(job: Job, numbers: Iterable[int]) -> str:
    """`ranks 0-1 and the engine core (pid 7)`."""
    distinct = sorted(set(numbers))
    ranks = [number for number in distinct if number >= 0]
    return " and ".join([*([name_ranks(ranks)] if ranks else []), *(job.members[n].name for n in distinct if n < 0)])


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def figure(value: float) -> str:
    """To two or three digits, and never with an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 1 else f"{value:.2f}"


def duration(seconds: float) -> str:
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(seconds * 1000)} ms"


def facts(noted: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in noted.items())


def message(rank: Rank, operation: Operation) -> str:
    return f'{operation.name} #{operation.seq} on queue "{rank.queues[operation.group].label}"'


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(text: str) -> str:
    return capital(text) + ("" if text.endswith(".") else ".")
