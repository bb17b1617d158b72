"""The journal's bytes, as native/layout.h defines them."""

from struct import Struct

MAGIC = b"HANGDOC\n"
VERSION = 1

BOARD_IDENTITY, BOARD_EXCEPTIONS, BOARD_SETUP, BOARD_PHASES, BOARD_NOTES, BOARD_HANDLED = range(6)
MIRROR_WAITING, MIRROR_LIVE, MIRROR_UNREADABLE = range(3)
SOURCE_NONE, SOURCE_POINTER, SOURCE_REGISTRY = range(3)
RECORDER_SOURCES = 4
WANT_DUMP, WANT_TASKS = 1, 2

OP_FINISHED = 1
OP_FAILED = 2
OP_BLOCKING = 4
OP_P2P = 8
OP_AWAITED = 16
OP_UNTRACKED = 32
OP_IRREGULAR = 64
OP_PARKS = 128
OP_MESSAGE = 256
OP_REPLAY = 512
OP_MARKED_BEFORE = 1024
OP_MARKED_AFTER = 2048
OP_MARKED_WAIT = 4096
OP_UNMARKED = 8192

GROUP_ON_DEVICE = 1
GROUP_SELF_COUNTED = 2
GROUP_RACED = 4
GROUP_FOREIGN = 8
GROUP_QUEUE = 16
GROUP_IN_GRAPHS = 32

HEADER = Struct("<8sII10Qq8I9Q")
COUNTERS = Struct("<2q16Q")  # they follow the header
SAMPLE = Struct("<2Q2q16Q")
OP = Struct("<8Q6IiihHI88s")
GROUP = Struct("<II6QII256s192s")
LINK = Struct("<IIiiQ")
STREAM = Struct("<Q16sii5Q")
MARKER = Struct("<4Q")
POST = Struct("<QI4x")

CONTROL_COORDINATOR_PID = 512
CONTROL_QUESTION = 516
CONTROL_WANTED = 520
CONTROL_ALARM = 524
CONTROL_ALARM_TID = 528
CONTROL_ARMED = 532
CONTROL_SOURCES = 536


class Region:
    """An array of equal slots that starts where another ends."""

    def __init__(self, start: int, slots: int, slot_size: int) -> None:
        self.start, self.slots, self.slot_size = start, slots, slot_size
        self.end = start + slots * slot_size


IDENTITY = Region(4096, 2, 4096)
EXCEPTIONS = Region(IDENTITY.end, 8, 4096)
SETUP = Region(EXCEPTIONS.end, 256, 512)
PHASES = Region(SETUP.end, 16, 2048)
NOTES = Region(PHASES.end, 256, 512)
HANDLED = Region(NOTES.end, 16, 2048)
SAMPLES = Region(HANDLED.end, 640, SAMPLE.size)
STREAMS = Region(SAMPLES.end, 8, STREAM.size)
MARKERS = [Region(STREAMS.end + index * 512 * MARKER.size, 512, MARKER.size) for index in range(STREAMS.slots)]
GROUPS = Region(MARKERS[-1].end, 512, GROUP.size)
LINKS = Region(GROUPS.end, 1024, LINK.size)
TAP_OPEN = Region(LINKS.end, 512, OP.size)
MIRROR_OPEN = Region(TAP_OPEN.end, 512, OP.size)
TAP_RING = Region(MIRROR_OPEN.end, 4096, OP.size)
MIRROR_RING = Region(TAP_RING.end, 2048, OP.size)
SPILL = Region(MIRROR_RING.end, 128 * 1024, 1)
TEXT = Region(SPILL.end, 512 * 1024, 1)

BOARDS = (IDENTITY, EXCEPTIONS, SETUP, PHASES, NOTES, HANDLED)
HELPER_SIZE = EXCEPTIONS.end
FULL_SIZE = TEXT.end
