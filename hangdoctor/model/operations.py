"""What a rank asked of its process groups."""

import math
from typing import Literal

from msgspec import Struct

from hangdoctor.model.worlds import WorldRank

OperationState = Literal["blocked", "issued", "finished", "failed", "unknown"]
"""`blocked`: a thread is inside the call or its wait. `issued`: not finished, and no thread is seen waiting."""

OperationSource = Literal["python", "flight_recorder", "stacks", "backend_counter", "nccl"]
"""What saw an operation. docs/dev/operations.md says what each source knows, and how to add one."""

POINT_TO_POINT = ("send", "recv")
COUNTED_APART = (*POINT_TO_POINT, "monitored_barrier")
SYNCHRONISING = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
LOADING = ("broadcast", "barrier")
"""Loading a model repeats these too, so they are no sign that a job's steps have begun."""
UNNAMED = "collective"
"""The name of an operation that only the backend's counter revealed."""


class Tensor(Struct, frozen=True, array_like=True, gc=False):
    dtype: str
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class Operation(Struct, omit_defaults=True, gc=False):
    name: str
    group: int
    seq: int | None
    """Position among the group's collectives; for the kinds counted apart, on its own link."""
    state: OperationState
    entered_ns: int
    returned_ns: int = 0
    waited_ns: int = 0
    """When a wait for it began. 0 if the call itself waited."""
    finished_ns: int = 0
    source: OperationSource = "python"
    """If several saw it, the one nearest to the caller."""
    from_python: bool = True
    """Follows `source`; do not set it. Older bundles have only this key, and older releases read only this one."""
    recorded_as: str = ""
    """The Flight Recorder's name for it, where that differs: gloo runs reduce_scatter as all_reduce."""
    awaited: bool = False
    """Something that we cannot observe waits for it: a stream, a future or C++ code."""
    inputs: tuple[Tensor, ...] | None = None
    outputs: tuple[Tensor, ...] | None = None
    input_splits: tuple[int, ...] = ()
    output_splits: tuple[int, ...] = ()
    peer: int | None = None
    """The root or the other end, as a global rank if the group's members are known."""
    tag: int = 0
    reduce_op: str | None = None
    batch: int = 0
    site: int = 0
    thread: int = 0
    thread_name: str = ""
    """Empty for a thread that Python did not start, and for what C++ issued."""
    exception: int = 0
    parks: bool = False
    """A worker waits here for its next command."""
    queued: bool = False
    """A CUDA event or a kernel event shows that its device has not reached it."""
    started_ns: int = 0
    """Since when such events show its device inside it, or inside its replay."""
    replay_ns: int = 0
    """If it is part of a CUDA graph's replay: when that replay was entered."""
    timeout_s: float = 0.0
    """Of an unfinished one on a device: when torch's watchdog gives up on it."""
    host_timeout_s: float = 0.0
    """Of an unfinished one on the host: when it raises an error."""
    p2p_seq: int = 0
    """Its number among the rank's sends and receives in the group, from a backend that numbers each one."""
    reached_ms: tuple[int, int] | None = None
    """By CUDA events: the earliest and the latest that its device can have reached it, after `entered_ns`."""
    capture: int = 0
    """From the NCCL trace: its number among the calls that were captured into CUDA graphs on its communicator."""
    ended_ms: tuple[int, int] | None = None
    """As `reached_ms`, for when its device finished it."""

    def __post_init__(self) -> None:
        if self.source != "python":
            self.from_python = False
        elif not self.from_python:
            self.source = self._source_in_older_bundle()

    def _source_in_older_bundle(self) -> OperationSource:
        if self.state == "blocked" and self.inputs is None:  # the recorder's memory always gave the tensors
            return "stacks"
        return "backend_counter" if self.name == UNNAMED else "flight_recorder"

    @property
    def is_as_called(self) -> bool:
        """It has the caller's own name, peer and size, and its link counts it. torch's recorder may change those."""
        return self.source in ("python", "nccl")

    @property
    def counted_apart(self) -> bool:
        return self.name in COUNTED_APART

    @property
    def blocked_during_ns(self) -> tuple[int, int]:
        """From when to when it held up its thread: in the wait, or else in the call."""
        return (self.waited_ns, self.finished_ns) if self.waited_ns else (self.entered_ns, self.returned_ns)

    @property
    def last_event_ns(self) -> int:
        return max(self.entered_ns, self.returned_ns, self.waited_ns, self.finished_ns)


def needs_everyone(operation: Operation) -> bool:
    """It cannot end anywhere before every member has entered it."""
    if not operation.name.startswith(SYNCHRONISING):
        return False
    for tensor in operation.inputs or ():
        if 0 not in tensor.shape:
            return True
    return not operation.inputs


class Truncation(Struct, omit_defaults=True):
    """What was removed from a rank's history because the job is large. The node's own bundle still has it."""

    operations: int = 0
    """How many past operations were removed."""
    sites: dict[int, int] = {}
    """Their call sites, each with a count that leaves out the names in LOADING."""
    entered_by_all: dict[int, int] = {}
    """By group: the last of them that needed every member, and finished."""
    queue_ns: int = 0
    """Operations still queued on the device were removed from this time on."""
    setup_calls: int = 0


class Excerpt(Struct, omit_defaults=True):
    """From a rank's call log: a collective in which the members differ, after some of those that came before it."""

    calls: list[Operation]
    """With the backend's positions."""
    count: int
    """How many calls the rank had logged in the group by then. 0 if the positions are only that count."""
    seq_in_history: int = 0
    """The position of the last call in the rank's history, if that still had it."""
    is_recorded: bool = False
    """The positions are the Flight Recorder's, and `count` is 0."""
    recorded_seq: int = 0
    """Otherwise, the Flight Recorder's position of the last call, if that is known."""


class Group(Struct, omit_defaults=True, gc=False):
    """One rank's view of a process group."""

    id: int
    name: str
    members: tuple[int, ...] | None
    label: str = ""
    backend: str = ""
    generation: int = 0
    on_device: bool = False
    foreign: bool = False
    """A plugin recorded it, and torch.distributed does not know it."""
    is_queue: bool = False
    """`issued` then counts this end's messages."""
    issued: int = 0
    """The position of the last collective that the rank entered."""
    completed: int = 0
    """Up to this position, operations that are missing from the history are known to have finished."""
    exact: bool = True
    """False if positions cannot be compared with those of other ranks."""
    numbering: Literal["either", "recorder", "backend", "stacks"] = "either"
    """With `stacks` nothing was counted: a member is at 1 if it is blocked in the group, else at 0."""
    created_ns: int = 0
    closed_ns: int = 0
    digest_stride: int = 0
    digest: tuple[int, ...] = ()
    """For each run of `digest_stride` positions, a sum over its call sites."""
    membership: WorldRank | None = None
    """Set if `members`, and the peers of its operations, are ranks of that world or stand-alone group."""
    excerpt: Excerpt | None = None
    remade: int = 0
    """How many groups of this generation had its name and its members before it."""

    @property
    def key(self) -> tuple[object, ...]:
        """Equal on all members, within one world. It lists only a few of them, as all would cost its size squared."""
        members = self.members or ()
        return self.generation, self.remade, self.name, self.backend, len(members), members[:2], members[-1:]

    @property
    def title(self) -> str:
        if self.label == "default_pg" or (self.name == "0" and not self.foreign):
            return "default"
        label = "" if self.label == "undefined" else self.label.removeprefix("mesh_")
        return label or self.name[:8] or "unregistered"


class Link(Struct, gc=False):
    """How many operations of a kind that is counted apart one rank has issued."""

    group: int
    name: str
    peer: int | None
    tag: int
    count: int


class SetupCall(Struct, omit_defaults=True):
    name: str
    state: OperationState
    entered_ns: int
    finished_ns: int = 0
    generation: int = 0
    site: int = 0
    thread: int = 0
    exception: int = 0
    members: tuple[int, ...] | None = None
    counter: int | None = None
    """torch's count of groups, which becomes the new group's name."""
    world_size: int | None = None
    rendezvous: str = ""
    whole_job: bool = False
    timeout_s: float | None = None
    prefix: str = ""
    """Of the store that it was given."""
    membership: WorldRank | None = None
    """Set if it belongs to a world with ranks of its own."""

    @property
    def world(self) -> str:
        return self.membership.world if self.membership else ""
