"""The journal's bytes, format 1. This is the only definition: the build generates the C header from it.

docs/reference/formats.md describes the format.
"""

from struct import Struct, calcsize


class Raw(str):
    """The `struct` code of an array that Python unpacks as one bytes object."""


class Record(Struct):
    """A little-endian C struct with no padding. Each field is a `struct` code or another record."""

    def __init__(self, **fields: "str | Record") -> None:
        self.fields = fields
        super().__init__("<" + "".join(map(_format_of, fields.values())))

    def offset_of(self, name: str) -> int:
        earlier = list(self.fields.values())[: list(self.fields).index(name)]
        return calcsize("<" + "".join(map(_format_of, earlier)))


def _format_of(field: "str | Record") -> str:
    if isinstance(field, Record):
        return field.format[1:]
    return f"{calcsize('<' + field)}s" if isinstance(field, Raw) else field


class Region:
    """An array of equal slots. A slot is a record, or a number of bytes."""

    def __init__(self, start: int, slots: int, slot: Record | int) -> None:
        self.start, self.slots, self.slot = start, slots, slot
        self.slot_size = slot.size if isinstance(slot, Record) else slot
        self.end = start + slots * self.slot_size


MAGIC = b"HANGDOC\n"
VERSION = 1

RING_IDENTITY, RING_EXCEPTIONS, RING_SETUP, RING_PHASES, RING_NOTES, RING_HANDLED, RING_COUNT = range(7)
RING_TRANSFERS = RING_COUNT  # the header has no room for its count, which is in TRANSFERS_POSTED
RECORDER_WAITING, RECORDER_LIVE, RECORDER_UNREADABLE = range(3)
SOURCE_NONE, SOURCE_POINTER, SOURCE_REGISTRY = range(3)
CUDA_EVENT_BEFORE, CUDA_EVENT_AFTER, CUDA_EVENT_WAIT, CUDA_EVENT_STEP = range(4)
WANT_DUMP, WANT_TASKS = 1, 2

RECORDER_SOURCES = 4
DIGEST_BUCKETS = 64
DIGEST_LEVELS = 18
INLINE_DETAILS = 88
MAX_GROUP_SIZE = 1 << 20  # a larger one is taken for damage

OP_FINISHED = 1  # known to be over
OP_FAILED = 2  # the call or the wait raised
OP_BLOCKING = 4  # a thread is inside the call or its wait
OP_P2P = 8
OP_AWAITED = 16  # a stream or a future waits for it, which the agent cannot see
OP_UNTRACKED = 32  # its end can no longer be seen; with OP_FINISHED, torch retired it but never saw it complete
OP_IRREGULAR = 64  # backends disagree on how many positions it takes
OP_PARKS = 128  # a worker waits here for its next command
OP_MESSAGE = 256  # one end of a queue
OP_REPLAY = 512  # of a CUDA graph; `details` has its number, contents and count, then each sequence's first position
OP_EVENT_BEFORE = 1024  # a CUDA event was recorded before it
OP_EVENT_AFTER = 2048  # and one after it, on the stream that runs it
OP_EVENT_WAIT = 4096  # and one on a stream that waits for it
OP_NO_EVENTS = 8192  # it is launched later, or on another stream

GROUP_ON_DEVICE = 1
GROUP_SELF_COUNTED = 2  # the backend has no counter, so the agent counts
GROUP_RACED = 4  # its positions cannot be compared with those of other ranks
GROUP_FOREIGN = 8  # a plugin describes it, and torch does not know it
GROUP_QUEUE = 16
GROUP_IN_GRAPHS = 32  # its positions count replayed operations, and not captured ones

# What the agent may have failed to record. Each stays set for the life of the process.
LOST_OPERATIONS = 1  # operations, groups or set-up calls
LOST_COUNTS = 2  # progress and requests
LOST_PHASES = 4  # phases, their timeouts, and idle periods
LOST_NOTES = 8

HEADER = Record(
    magic="8s",
    version="I",
    pid="I",
    text_used="Q",
    spill_used="Q",
    heartbeat_ns="Q",
    tap_events="Q",
    recorder_events="Q",
    tap_closed="Q",
    recorder_closed="Q",
    transfers="Q",
    sampled="Q",
    exit_ns="Q",
    exit_status="q",
    grown="I",
    recorder_state="I",
    answered="I",
    signal_dumps="I",
    tap_open_limit="I",  # each limit is the number of slots ever used, so that polling reads little
    recorder_open_limit="I",
    group_limit="I",
    links_full="I",
    torch_groups="Q",
    stream_limit="Q",
    stream_events="Q",
    posted=f"{RING_COUNT}Q",  # events ever written to each ring
)
REQUEST_TOTALS = Record(
    arrived="Q",
    finished="Q",
    latency_ns="Q",
    outputs="Q",
    deliveries="Q",
    streamed="Q",  # this and the next two cover finished requests whose output was to be streamed
    streamed_ns="Q",
    first_output_ns="Q",
    oldest_ns="Q",
    loop_lag_ns="Q",
)
COUNTERS = Record(
    done="q",
    pending="q",  # -1 if unknown
    steps="Q",
    reported_ns="Q",
    advanced_ns="Q",
    pending_since_ns="Q",
    operations="Q",
    operated_ns="Q",
    requests=REQUEST_TOTALS,
)
LOSSES = Record(flags="I")  # LOST_ flags. A journal from before these existed has zeros here
TRANSFERS_POSTED = Record(count="Q")  # a journal from before this existed has zeros here too
SAMPLE = Record(serial="Q", at_ns="Q", counters=COUNTERS)

# Byte offsets into torch's FlightRecorder, and from `entry_size` on into its Entry.
RECORDER_LAYOUT = Record(
    **dict.fromkeys(("mutex", "entries", "max_entries", "next", "id", "epoch"), "I"),
    **dict.fromkeys(("entry_size", "entry_id", "entry_epoch", "group_name", "collective_seq", "name"), "I"),
    **dict.fromkeys(("traceback", "created", "is_p2p", "input_dims", "input_dtypes", "output_dims"), "I"),
    **dict.fromkeys(("output_dtypes", "sizes", "thread", "retired", "p2p_seq", "frames", "timeout"), "I"),
    completed="I",
)
# The only part that the coordinator writes.
CONTROL = Record(
    coordinator_pid="I",
    request="I",  # incremented to ask the responder thread for stacks and counters
    wanted="I",  # WANT_ flags: what else the answer should include
    signal_dump="I",  # incremented to have faulthandler's signal sent
    signal_dump_tid="I",  # to this thread, or to the responder thread if 0
    recorder_found="I",  # written last, after the next two
    sources=f"{2 * RECORDER_SOURCES}Q",  # pairs of a SOURCE_ kind and an address
    layout=RECORDER_LAYOUT,
)

OP = Record(
    id="Q",  # 0 while the slot is free or being filled; stored last
    seq="Q",  # position in the group, or on the link for send and recv; 0 if unknown
    thread="Q",
    entered_ns="Q",
    returned_ns="Q",
    waited_ns="Q",  # in a copy of a Flight Recorder entry: `entered_ns` of the tapped call that made it, or 0
    finished_ns="Q",
    spill_at="Q",
    flags="I",
    name="I",
    group="I",
    site="I",
    thread_name="I",
    exception="I",
    peer="i",
    tag="i",  # in a copy of a Flight Recorder entry: the timeout in milliseconds
    reduce_op="h",
    details_size="H",
    batch="I",  # the coalesced batch, or 0; in a copy of a Flight Recorder entry: its p2p_seq_id
    details=Raw(f"{INLINE_DETAILS}B"),
)
GROUP = Record(
    serial="I",
    flags="I",
    issued="Q",  # last position by the backend's counter
    recorded="Q",  # last position by the Flight Recorder's counter
    shift="Q",  # counter steps that were not collectives
    created_ns="Q",
    closed_ns="Q",
    name_hash="Q",
    members="I",
    digest_stride="I",
    digest=Raw(f"{DIGEST_BUCKETS}I"),
    description="192s",
)
# How many sends or receives this rank has issued towards one peer.
LINK = Record(group="I", name="I", peer="i", tag="i", count="Q")
# The issuing thread writes the first three fields and `enqueued`. The polling thread writes the rest.
STREAM = Record(
    handle="Q",
    uuid="16s",
    device="i",
    error="i",
    enqueued="Q",  # serial of the last CUDA event that was recorded
    passed="Q",  # serial of the last one that completed
    moved_ns="Q",
    checked_ns="Q",
    query_ns="Q",  # start of a query that has not returned yet
)
CUDA_EVENT = Record(serial="Q", at_ns="Q", call_ns="Q", kind="Q")  # call_ns: when its operation was entered
# Once an event of an operation has passed, its `kind` also has the earliest and the latest moment at which it can
# have, in ms after call_ns. The latest is 0 where they are not known.
PASSED_EARLIEST_SHIFT, PASSED_LATEST_SHIFT, PASSED_MAX_MS = 16, 40, (1 << 24) - 1
EVENT = Record(serial="Q", size="I", unused="4x")  # starts each slot of an event ring; JSON follows

# The call log has every collective that the taps or a plugin saw, in a few bytes. It reaches much further back than the
# ring of operations. A journal from before it existed has zeros for these counts, and ends with TEXT.
CALL_LOG_COUNTS = Record(logged="Q", described="I", unused="4x")  # calls, and bytes of descriptions, ever written
LOGGED_CALL = Record(entered_ns="Q", description="I", position="I")  # the last two are modulo 2**32
# Equal calls share one. Its details follow it.
CALL_DESCRIPTION = Record(group="I", name="I", site="I", exception="I", peer="i", reduce_op="h", details_size="H")
KNOWN_CALL = Record(hash="Q", at="I", signature="I")  # the writer's index of the descriptions
# A sum over what must be equal on all members. sums[2 * level + n % 2] has the calls up to position n << level, for the
# two largest n that the group has reached. So members that are d positions apart have a sum in common, at most 2d back.
CALL_DIGEST = Record(group="I", count="I", position="Q", sums=Raw(f"{2 * DIGEST_LEVELS}I"))
# Two more logs have the same parts. The recorder log has the Flight Recorder's entries, at its positions. An entry
# that a tapped call made has that call's time with this bit set, and the group in place of a description.
LOGGED_TAPPED_SHIFT = 63
# The splits log has each all_to_all with its sizes. In place of a peer, a description has the call's balance: a hash
# of what it sends, less one of what it expects. The balances of all members add up to 0, and so do their digests.
GROUP_PLACE = Record(rank="I", size="I")  # of this process in a group; the size is 0 if unknown
# Not in the file: a collective that each replay of a CUDA graph adds to the call log.
CAPTURED_CALL = Record(sequence="I", template="I", among_captured="I", among_sequence="I", group_slot="I")

# The file, from its first byte to its last.
HEADER_AT = Region(0, 1, HEADER)
COUNTERS_AT = Region(HEADER_AT.end, 1, COUNTERS)
LOSSES_AT = Region(COUNTERS_AT.end, 1, LOSSES)
CALL_LOG_COUNTS_AT = Region(368, 1, CALL_LOG_COUNTS)
RECORDER_LOG_COUNTS_AT = Region(CALL_LOG_COUNTS_AT.end, 1, CALL_LOG_COUNTS)
SPLITS_LOG_COUNTS_AT = Region(RECORDER_LOG_COUNTS_AT.end, 1, CALL_LOG_COUNTS)
CONTROL_AT = Region(512, 1, CONTROL)
TRANSFERS_POSTED_AT = Region(1016, 1, TRANSFERS_POSTED)
TRANSFERS = Region(TRANSFERS_POSTED_AT.end, 2, 1536)
IDENTITY = Region(4096, 2, 4096)
EXCEPTIONS = Region(IDENTITY.end, 8, 4096)
SETUP = Region(EXCEPTIONS.end, 256, 512)  # a helper process's file ends before this
PHASES = Region(SETUP.end, 16, 2048)
NOTES = Region(PHASES.end, 256, 512)
HANDLED = Region(NOTES.end, 16, 2048)
SAMPLES = Region(HANDLED.end, 640, SAMPLE)
STREAMS = Region(SAMPLES.end, 8, STREAM)
CUDA_EVENTS = [Region(STREAMS.end + stream * 512 * CUDA_EVENT.size, 512, CUDA_EVENT) for stream in range(STREAMS.slots)]
GROUPS = Region(CUDA_EVENTS[-1].end, 512, GROUP)
LINKS = Region(GROUPS.end, 1024, LINK)
TAP_OPEN = Region(LINKS.end, 512, OP)
RECORDER_OPEN = Region(TAP_OPEN.end, 512, OP)
TAP_RING = Region(RECORDER_OPEN.end, 4096, OP)
RECORDER_RING = Region(TAP_RING.end, 2048, OP)
SPILL = Region(RECORDER_RING.end, 128 * 1024, 1)
TEXT = Region(SPILL.end, 512 * 1024, 1)
CALL_DIGESTS = Region(TEXT.end, GROUPS.slots, CALL_DIGEST)  # in the order of GROUPS
KNOWN_CALLS = Region(CALL_DIGESTS.end, 4096, KNOWN_CALL)
CALL_DESCRIPTIONS = Region(KNOWN_CALLS.end, 512 * 1024, 1)
CALL_LOG = Region(CALL_DESCRIPTIONS.end, 128 * 1024, LOGGED_CALL)
RECORDER_DIGESTS = Region(CALL_LOG.end, GROUPS.slots, CALL_DIGEST)
RECORDER_KNOWN_CALLS = Region(RECORDER_DIGESTS.end, 1024, KNOWN_CALL)
RECORDER_DESCRIPTIONS = Region(RECORDER_KNOWN_CALLS.end, 128 * 1024, 1)
RECORDER_LOG = Region(RECORDER_DESCRIPTIONS.end, 48 * 1024, LOGGED_CALL)
GROUP_PLACES = Region(RECORDER_LOG.end, GROUPS.slots, GROUP_PLACE)
SPLITS_DIGESTS = Region(GROUP_PLACES.end, GROUPS.slots, CALL_DIGEST)
SPLITS_KNOWN_CALLS = Region(SPLITS_DIGESTS.end, 256, KNOWN_CALL)
SPLITS_DESCRIPTIONS = Region(SPLITS_KNOWN_CALLS.end, 512 * 1024, 1)
SPLITS_LOG = Region(SPLITS_DESCRIPTIONS.end, 8 * 1024, LOGGED_CALL)

EVENT_RINGS = (IDENTITY, EXCEPTIONS, SETUP, PHASES, NOTES, HANDLED, TRANSFERS)  # in the order of RING_
HELPER_SIZE = EXCEPTIONS.end
SIZE_WITHOUT_CALL_LOG = TEXT.end
FULL_SIZE = SPLITS_LOG.end

# The NCCL trace. NCCL's profiler plugin writes it beside the journal, as a process with no Python has no agent.
# It is one header, then the communicators, the links and the ring of calls. Its call log follows: a CALL_DIGEST for
# each communicator, the kinds, the number of calls ever logged, and their ring. An older trace has no call log.
TRACE_MAGIC = b"HANGNCCL"
TRACE_VERSION = 1
TRACE_COMMUNICATORS, TRACE_LINKS, TRACE_CALLS = 256, 4096, 4096
TRACE_KINDS, TRACE_LOGGED_CALLS = 256, 64 * 1024

TRACE_KERNELS = 1  # kernel events were asked for
TRACE_LOST_COMMUNICATORS = 2
TRACE_LINKS_FULL = 4

COMMUNICATOR_UNCOUNTED = 1  # graphs use it, and without kernel events their replays cannot be counted

CALL_P2P = 1
CALL_CAPTURED = 2  # into a CUDA graph; it did not run, and has no position
CALL_REPLAYED = 4  # by a CUDA graph
CALL_SEEN_LATE = 8  # at its launch, which may be after the call has returned, or on another thread
CALL_HAS_KERNEL = 16  # kernel events are expected

TRACE_HEADER = Record(
    magic="8s",
    version="I",
    flags="I",
    calls="Q",  # ever written
    kernel_ns="Q",  # of the last kernel event
    communicators="Q",  # ever created
    exit_ns="Q",
    exit_status="q",
)
TRACE_COMMUNICATOR = Record(
    serial="I",  # 0 while the slot is free or being filled
    flags="I",
    hash="Q",
    rank="i",
    size="i",
    created_ns="Q",
    closed_ns="Q",
    issued="Q",  # the position of its last collective
)
# The key is 1 + the peer, then from bit 32: whether it is a receive, and the communicator's serial.
TRACE_LINK = Record(key="Q", count="Q")
TRACE_CALL = Record(
    id="Q",  # 0 while the slot is being filled; stored last
    flags="I",
    communicator="I",
    seq="Q",  # position in the communicator, or on the link for a send or receive; 0 if unknown
    thread="Q",
    entered_ns="Q",
    started_ns="Q",
    finished_ns="Q",
    elements="Q",
    peer="i",  # or the root; -1 if unknown
    capture="I",  # its number among the communicator's captured calls
    channels_started="I",
    channels_stopped="I",
    function="16s",
    datatype="16s",
)
TRACE_KIND = Record(hash="Q", function="16s", datatype="16s")
TRACE_LOGGED_CALL = Record(
    entered_ns="Q",  # 0 while the slot is being filled; stored last
    elements="Q",
    position="I",  # modulo 2**32
    communicator="I",
    peer="i",
    kind="I",  # an index into the kinds
)
