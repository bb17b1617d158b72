"""Where a stream stands, in words."""

from collections import Counter

from hangdoctor.analysis import vocabulary as words
from hangdoctor.analysis.device_state import Halt
from hangdoctor.analysis.job import Rank
from hangdoctor.analysis.signatures import payload
from hangdoctor.model.layers import user_frame
from hangdoctor.model.operations import Operation
from hangdoctor.model.streams import Marker, Replay

_MAX_KINDS = 4


def replay_at(rank: Rank, entered_ns: int) -> Replay | None:
    return next((replay for replay in rank.process.replays if replay.entered_ns == entered_ns), None)


def replay_words(replay: Replay) -> str:
    return f"replay {replay.count} of CUDA graph {replay.graph}" if replay.graph else "a replay of a CUDA graph"


def replay_place(rank: Rank, replay: Replay) -> str:
    return words.place(user_frame(rank.process.sites.get(replay.site, ())))


def contents(rank: Rank, replay: Replay) -> str:
    """`2 all_reduce of float32[8] on group "tp"`."""
    held = next((graph.operations for graph in rank.process.graphs if graph.number == replay.graph), [])
    kinds = Counter(
        op.name
        + (f" of {words.tensors(tensors)}" if (tensors := payload(op)) else "")
        + (f' on group "{rank.groups[op.group].title}"' if op.group in rank.groups else "")
        for op in held
    )
    listed = [f"{count} {kind}" for kind, count in kinds.items()]
    return ", ".join(listed[:_MAX_KINDS]) + (", and more" if listed[_MAX_KINDS:] else "") or "no recorded collective"


def marked_call(rank: Rank, marker: Marker) -> Replay | Operation | None:
    operations = (op for op in rank.process.operations if op.entered_ns == marker.call_ns)
    return replay_at(rank, marker.call_ns) or next(operations, None)


def _call(rank: Rank, marker: Marker | None) -> str:
    if marker is None or marker.kind == "step":
        return "the end of a step" if marker else "its start"
    call = marked_call(rank, marker)
    if isinstance(call, Replay):
        return replay_words(call)
    return words.numbered(rank, call) if call else "an operation"


def halt_words(rank: Rank, halt: Halt) -> str:
    """`in the compute between all_reduce #811 and all_reduce #812`."""
    if halt.marker.kind == "after":
        return f"inside {_call(rank, halt.marker)}"
    stretch = f"between {_call(rank, halt.stream.last_passed)} and {_call(rank, halt.marker)}"
    if halt.marker.kind == "wait":
        stretch = f"before its wait for {_call(rank, halt.marker)} ends"
    return f"in the compute {stretch}" if halt == rank.halt else stretch
