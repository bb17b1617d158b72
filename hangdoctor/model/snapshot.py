"""Everything known of one job at one moment. Times are each host's own wall clock."""

from typing import Literal

from msgspec import Struct, field

from hangdoctor.model.activity import Activity
from hangdoctor.model.code import Frame, Frames, Hotspot, RaisedError, SourceLine, Stack, Task
from hangdoctor.model.conditions import Blocker, Pressure, Thread
from hangdoctor.model.errors import with_next_step
from hangdoctor.model.hardware import Hardware
from hangdoctor.model.logs import Logs
from hangdoctor.model.mask import Digest
from hangdoctor.model.nccl import NcclState
from hangdoctor.model.nodes import Launch, SilentNode
from hangdoctor.model.operations import Group, Link, Operation, SetupCall, Truncation
from hangdoctor.model.progress import Counters, Progress, ServerMetrics
from hangdoctor.model.rank_classes import RankClass
from hangdoctor.model.ras import RasReport
from hangdoctor.model.stores import StoreUse
from hangdoctor.model.streams import Graph, Replay, Stream
from hangdoctor.model.transfers import Transfers
from hangdoctor.model.worlds import WorldRank

Role = Literal["rank", "engine", "launcher", "loader worker", "helper"]
"""An `engine` process has no rank, but reports on the job's work: a scheduler, a driver or an API server."""
RecordPart = Literal["operations", "counts", "phases", "notes"]
SHORTEST_DEFAULT_STALL_S = 15.0
LONGEST_DEFAULT_STALL_S = 120.0
DEFAULT_BUSY_AFTER_S = 1800.0
LASTING_STOP_CONFIRMATIONS = 2.5  # times `Thresholds.confirm_after_s`; a stop may be brief
USAGE_WINDOW_S = 0.4  # the shortest time over which CPU use is measured for `Process.busy_ns`


class Ending(Struct, omit_defaults=True):
    at_ns: int
    status: int | None = None
    signal: str | None = None
    out_of_memory: str = ""
    """Where the kernel counted an out-of-memory kill at that moment."""


class Phase(Struct, omit_defaults=True):
    name: str
    since_ns: int
    thread: int = 0
    timeout_s: float | None = None
    idle: bool = False
    aside: bool = False
    """Other threads have reported work, and this one never has."""
    allowance_s: float = 0.0
    """A plugin's estimate of how long it may go with no sign of work."""


def pause_of(phases: list[Phase]) -> Phase | None:
    """An idle phase that holds for the whole process. An accept loop's does not, while a worker is in a step."""
    at_work = {phase.thread for phase in phases if not phase.idle}
    return next((phase for phase in phases if phase.idle and not phase.aside and at_work <= {phase.thread}), None)


def is_side_thread(name: str) -> bool:
    """The application started it. Autograd's threads work for the main one."""
    return bool(name) and not name.startswith(("MainThread", "Dummy"))


class Note(Struct, omit_defaults=True):
    at_ns: int
    facts: dict[str, str | int | float | bool | None]
    site: int = 0
    serial: int = 0
    """Its place among all the notes of its process, from 1."""
    digests: dict[str, Digest] | None = None
    """Of the facts that were masked, by name."""


def last_facts(notes: list[Note]) -> dict[str, str | int | float | bool | None]:
    """Those of the last step, which may have taken several notes."""
    facts: dict[str, str | int | float | bool | None] = {}
    for note in reversed(notes[-2:]):
        if not facts.keys().isdisjoint(note.facts):
            break
        facts = note.facts | facts
    return facts


class Process(Struct, omit_defaults=True):
    pid: int
    observed_ns: int
    host: str = ""
    parent_pid: int = 0
    role: Role = "helper"
    target: str = ""
    """The function that multiprocessing runs in it."""
    title: str = ""
    front_end: bool = False
    """It only hands requests on."""
    rank: int | None = None
    world_size: int | None = None
    started_ns: int = 0
    heartbeat_ns: int = 0
    busy_ns: int = 0
    """When it or its children were last seen using CPU or I/O."""
    excused_ns: int = 0
    """When it was last seen idle, compiling, working, or in a phase with a budget of its own."""
    activities: list[Activity] = []
    measured_ns: int = 0
    """When its activities were last measured."""
    engine_timeout_s: float = 0.0
    """After how long without a step its engine ends the job."""
    leaving_ns: int = 0
    """When its Python program came to an end."""
    stopping_ns: int = 0
    """When it began to shut the engine down."""
    ending: Ending | None = None
    may_have_next_step: bool = False
    """It ended before it joined the job, and its parent, which still runs, may start another process as this rank."""
    stopped_by: str | None = None
    gil_held: bool = False
    communicated_ns: int = 0
    """When it was last seen getting on with operations that its history lacks."""
    history_unread: bool = False
    """Nothing is known of what it issued."""
    incomplete: list[RecordPart] = []
    """What its agent may have failed to record, after an error of its own or for lack of room."""
    from_dump: bool = False
    """Only a Flight Recorder dump is known of it. That has no time, so `observed_ns` is made up."""
    groups: list[Group] = []
    operations: list[Operation] = []
    """In the order issued. The oldest may have been overwritten."""
    left_out: Truncation | None = None
    links: list[Link] = []
    links_complete: bool = True
    streams: list[Stream] = []
    graphs: list[Graph] = []
    replays: list[Replay] = []
    setup_calls: list[SetupCall] = []
    sites: dict[int, Frames] = {}
    exceptions: list[RaisedError] = []
    handled: list[RaisedError] = []
    phases: list[Phase] = []
    notes: list[Note] = []
    progress: Progress | None = None
    history: list[Counters] = []
    """The last minutes, oldest first. Each holds until the next."""
    stacks: list[Stack] = []
    tasks: list[Task] = []
    hotspots: list[Hotspot] = []
    threads: list[Thread] = []
    pressure: Pressure = field(default_factory=Pressure)
    gpus: list[str] = []
    """The UUIDs of those that it uses, as NVML writes them."""
    connections: list[int] = []
    """Digests of some of its TCP connections, each equal at both ends. They tie the parts of one launch together."""
    forked: bool = False
    command: list[str] = []
    environment: dict[str, str] = {}
    versions: dict[str, str] = {}
    advice: dict[int, list[str]] = {}
    """By call site: what plugins advise if only some ranks call from there, for the outermost function first."""
    world: WorldRank | None = None
    """Its default world, if that has ranks of its own. `rank` and `world_size` are then those of the whole job."""
    stand_alone: list[WorldRank] = []
    """The groups that it has made outside its default world."""
    store: StoreUse | None = None
    """None unless its agent was asked."""
    request: Blocker | None = None
    """The connection on which its main thread waits for the answer to an HTTP request."""
    app_code: list[str] = []
    """The packages and folders that it gave to `enable()` as the application's."""
    batch_asked_ns: int = 0
    """When it last asked a DataLoader for a batch. 0 if that is not known."""
    nccl: NcclState | None = None
    """None if it has no communicator, or they could not be read."""
    captured: list[Operation] = []
    """The NCCL calls that it captured into CUDA graphs, where only the NCCL trace saw that."""
    installation: str = ""
    """Its key in the snapshot's `installations`."""
    transfers: Transfers | None = None
    """None unless it is a scheduler that exchanges KV cache with other servers."""
    is_reaped: bool = False
    """For a helper that has ended: its parent has collected its exit status."""

    @property
    def name(self) -> str:
        if self.role == "rank" and self.rank is not None:
            return f"rank {self.rank}"
        return f"the {self.title} (pid {self.pid})" if self.title else f"pid {self.pid}"

    @property
    def world_key(self) -> str:
        """Empty for the world whose ranks are the job's."""
        return self.world.world if self.world else ""

    @property
    def calls(self) -> list[Operation | SetupCall]:
        """Operations and set-up calls together, in the order entered."""
        calls: list[Operation | SetupCall] = [*self.operations, *self.setup_calls]
        return sorted(calls, key=lambda call: call.entered_ns)

    def is_computing(self, tid: int | None) -> bool:
        """That thread kept a core busy at the latest measurement."""
        latest = (each for each in self.activities if each.kind == "computing" and each.at_ns >= self.measured_ns)
        return bool(tid) and any(each.tid == tid for each in latest)

    def tid_of(self, stack: Stack | None) -> int | None:
        """With no stack, the main thread's. After a fork, Python may still give that thread the parent's id."""
        return self.pid if stack is None or stack.is_main else stack.tid

    def thread_of(self, stack: Stack | None) -> Thread | None:
        tid = self.tid_of(stack)
        return next((thread for thread in self.threads if thread.tid == tid), None)


class Gap(Struct, frozen=True):
    """Evidence that could not be collected."""

    what: str
    why: str
    pid: int | None = None
    host: str = ""
    """Set in a merged snapshot."""


ReadingValue = str | int | float | bool | None


class Reading(Struct, omit_defaults=True):
    """Evidence that has no type of its own. It is merged, anonymized and reported without any code for it."""

    values: dict[str, ReadingValue]
    pid: int | None = None
    """None if it describes the host."""
    source: str = ""
    """The collector sets this and `host`."""
    host: str = ""


class Input(Struct, omit_defaults=True):
    name: str
    read_as: str = ""
    skipped: str = ""
    """Why, if it was not read."""
    next_step: str = ""
    """What the user can do about that."""

    def skip(self, cause: str, next_step: str = "") -> None:
        self.skipped, self.next_step = cause, next_step

    @property
    def skip_message(self) -> str:
        return with_next_step(self.skipped, self.next_step)


class Thresholds(Struct, omit_defaults=True):
    """How long a wait may last before it is a hang."""

    stall_after_s: float = SHORTEST_DEFAULT_STALL_S
    chosen_by_user: bool = False
    phase_budgets: dict[str, float] = {}
    counting_from_ns: int = 0
    """Time before this does not count: the job was paused, or the clock was set."""
    progress_s: float | None = None
    """For the rules on progress, where it differs from `stall_after_s`."""
    progress_from_ns: int = 0
    """Until this, some process had a good reason to hold the work up."""
    busy_after_s: float = DEFAULT_BUSY_AFTER_S
    """For a wait on a rank that is working."""
    by_call_site: dict[int, float] = {}
    """Learned from earlier waits at a call site, by its digest."""
    confirm_after_s: float = 0.0
    """For a fault that will not end by itself. With 0, such a fault gets the whole threshold."""
    is_preliminary: bool = False
    """The verdict only decides whether to collect more, so stacks that were not read yet count for a fault."""

    def phase_timeout(self, phases: list[Phase]) -> float | None:
        """That of the innermost open phase that has one."""
        timeouts = (self.phase_budgets.get(phase.name, phase.timeout_s) for phase in reversed(phases))
        return next(filter(None, timeouts), None)


class Node(Struct, omit_defaults=True):
    """In a merged snapshot, what each part said that holds only for its own clock or pids."""

    host: str
    """Unique in the snapshot. Of several with one name, each has a number added."""
    hostname: str
    facts: dict[str, str] = {}
    interrupted_ns: int = 0
    counting_from_ns: int = 0
    progress_from_ns: int = 0
    later_endings: dict[int, Ending] = {}


JOB_WIDE_FIELDS = ("served", "ras")
"""Fields of a snapshot that describe the whole job, and name in `host` the node that collected them."""
FIELD_TITLES = {"logs": "From the logs", "ras": "From NCCL RAS"}


class Snapshot(Struct, omit_defaults=True):
    processes: list[Process]
    thresholds: Thresholds = field(default_factory=Thresholds, name="patience")
    name: str = "job"
    interrupted_ns: int = 0
    """When the job as a whole was told to stop."""
    post_mortem: bool = False
    watched_s: float = 0.0
    """How long `attach` watched the job; 0 if it was watched from its start."""
    sources: dict[str, dict[int, SourceLine]] = {}
    host: dict[str, str] = {}
    gaps: list[Gap] = []
    served: ServerMetrics | None = None
    hardware: list[Hardware] = []
    ras: RasReport | None = None
    readings: list[Reading] = []
    logs: Logs | None = None
    inputs: list[Input] = []
    """The files that it was made from, where those are not one bundle."""
    later_endings: dict[int, Ending] = {}
    """By pid: how the processes ended, if the job never recovered."""
    recovered_after_s: float | None = None
    """Set if the job continued later: how long the ranks had waited in all."""
    launch: Launch | None = None
    """Set where the job spans nodes."""
    silent_nodes: list[SilentNode] = field(default_factory=list, name="silences")
    nodes: list[Node] = []
    """Empty unless it was merged from parts."""
    installations: dict[str, dict[str, str]] = {}
    """The versions of the installed Python packages, by name. Processes that have the same ones share an entry."""
    rank_classes: list[RankClass] = []
    """Set if some ranks of a large job have no process here, because others stand for them."""

    @property
    def ranks(self) -> list[Process]:
        return [process for process in self.processes if process.role == "rank"]

    @property
    def represented(self) -> set[int]:
        return {rank for alike in self.rank_classes for rank in alike.represented}

    @property
    def nccl_version(self) -> str:
        read = (process.nccl.version for process in self.processes if process.nccl)
        return self.ras.nccl_version if self.ras else next(read, "")

    def packages(self, process: Process) -> dict[str, str]:
        """Empty if they were not read. Names are lower case, with hyphens."""
        return self.installations.get(process.installation, {})

    def source(self, frame: Frame) -> SourceLine | None:
        return self.sources.get(frame.file, {}).get(frame.line)

    def source_text(self, frame: Frame) -> str:
        line = self.source(frame)
        return line.text if line else ""

    @property
    def watched(self) -> list[Process]:
        return [process for process in self.processes if process.role in ("rank", "engine")]
