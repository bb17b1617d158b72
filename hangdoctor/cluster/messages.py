"""What the nodes send to each other. No host's clock is ever compared with another's.

Every version of hangdoctor can read `Heartbeat` and `LeaderState`, and learns the sender's version from them.
So only append fields to those, with defaults. `Part` and `Verdict` may change, because their topics name the version.
"""

from enum import IntEnum

from msgspec import Struct

from hangdoctor.cluster.node_summary import NodeSummary
from hangdoctor.model.call_log import Digest
from hangdoctor.model.diagnosis import Diagnosis

PROTOCOL_VERSION = 6
"""Raise this when a message changes its fields or its meaning."""
UNVERSIONED = 1
"""The releases whose messages have no version."""

LEADER_TOPIC = "orders"
"""The only topic that all attempts of a job share."""
FINAL_ROUND = -1
"""Marks the part that a node sends when it leaves. That part is used in every later round."""

ProbeAddress = tuple[str, int]
Source = tuple[str, int]
"""A sender, and the pid of one of its ranks."""


def heartbeat_topic(attempt: str) -> str:
    return f"summary-{attempt}"


def part_topic(attempt: str, version: int = PROTOCOL_VERSION) -> str:
    return f"part-{attempt}" if version == UNVERSIONED else f"part-v{version}-{attempt}"


def survey_topic(attempt: str) -> str:
    return f"survey-v{PROTOCOL_VERSION}-{attempt}"


def range_topic(attempt: str) -> str:
    return f"range-v{PROTOCOL_VERSION}-{attempt}"


def verdict_topic(attempt: str) -> str:
    return f"verdict-v{PROTOCOL_VERSION}-{attempt}"


class Alarm(IntEnum):
    NONE = 0
    SUSPECT = 1
    """Something is overdue or has failed, and only the other nodes' evidence can show whether that is a fault."""
    FAULT = 2


class KillStage(IntEnum):
    """How far a node is with `--on-hang kill`."""

    NONE = 0
    WAITING = 1
    WANTS_RECHECK = 2
    BLOCKED = 3
    """The user's command or function is still running."""


class NodeInfo(Struct, array_like=True):
    host: str
    ranks: tuple[int, ...]
    probe_address: ProbeAddress | None = None
    started_ns: int = 0
    """When its first rank started. It is compared only between nodes of the same host."""
    version: int = UNVERSIONED


STOPPED = 0
"""In `NodeStatus.standstill`, the place of a stopped rank."""


class NodeStatus(Struct, array_like=True):
    """The state of one node's ranks."""

    alarm: Alarm = Alarm.NONE
    failed_ranks: tuple[int, ...] = ()
    has_ended: bool = False
    is_idle: bool = False
    progress_token: int = 0
    """Changes whenever a rank makes progress."""
    stall_token: int = 0
    """Nonzero once the node has made no progress, without a good reason, for the threshold. New for each stall."""
    new_fault_token: int = 0
    """Nonzero while, during an incident, the node sees a fault that has not been reported. New for each such fault."""
    kill_stage: KillStage = KillStage.NONE
    standstill: tuple[int, ...] = ()
    """Digests of where its ranks stand, once every one waits, is stopped, or is in a long sleep."""


class Heartbeat(Struct, array_like=True):
    node: NodeInfo
    status: NodeStatus
    answered_round: int = 0
    read_verdict_round: int = 0
    digests: tuple[Digest, ...] = ()


class RangeRequest(Struct, array_like=True):
    """These ranks are to send their calls between two positions of a group, because their digests differ."""

    number: int
    group: int
    first: int
    last: int
    sources: list[Source]


class Difference(Struct, array_like=True):
    """Every member is to add its call at this position to its next part."""

    group: int
    position: int


class SurveyRequest(Struct, array_like=True):
    """When every node is to read its latest operations."""

    at_ns: int
    """On the leader's wall clock. It is also the survey's number."""
    in_s: float
    """The same moment, for a node whose clock differs."""


class LeaderState(Struct, array_like=True):
    """Sent by the node that has the first rank, and by the backup leader, which has the last rank."""

    node: NodeInfo
    job: str
    attempt: str
    is_backup: bool
    rendezvous: str
    world_size: int
    age_s: float
    is_running: bool
    open_round: int = 0
    """The round for which the leader wants parts, or 0."""
    finished_round: int = 0
    fault_round: int = 0
    """The latest round that found a fault, while the incident lasts. Otherwise 0."""
    has_left: bool = False
    ended_without_fault: bool = False
    """Every node has ended, and the last round found no fault."""
    survey: SurveyRequest | None = None
    range_request: RangeRequest | None = None
    difference: Difference | None = None
    has_compared_last: bool = False
    """Every node has ended, and nothing is left to ask about their last digests."""


class Part(Struct, array_like=True):
    """One node's snapshot."""

    round: int
    """Or the number of a survey or of a range request."""
    content: bytes
    summary: NodeSummary | None = None
    """Only in a large job, as is `detail`."""
    detail: bytes = b""
    """As `content`, with a longer history."""


class Verdict(Struct):
    round: int
    host: str
    diagnosis: Diagnosis
    new_findings: list[int]
    """Indexes into the findings of the diagnosis. The others were reported earlier.

    Empty for a recheck, from which the nodes decide whether to end the job.
    """
    report: str
    bundle: str | None
    senders: list[str]
    """Each node picks a new sender name for each launch, so a replayed verdict cannot name it."""
    lacks_a_node: bool = False
    """A node that may be healthy gave no evidence, and nothing else explains the wait."""
