/* The journal's bytes. layout.py mirrors this file and docs/formats.md describes it. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define JOURNAL_MAGIC "HANGDOC\n"
#define JOURNAL_VERSION 1

#define GROUP_SLOTS 512
#define LINK_SLOTS 1024
#define OPEN_SLOTS 512
#define TAP_RING_SLOTS 4096
#define MIRROR_RING_SLOTS 2048
#define DIGEST_BUCKETS 64
#define INLINE_DETAILS 88
#define MAX_DETAILS (32 * 1024)
#define SPILL_BYTES (128 * 1024)
#define TEXT_BYTES (512 * 1024)
#define RECORDER_SOURCES 4
#define SAMPLE_SLOTS 640
#define STREAM_SLOTS 8
#define MARKER_SLOTS 512

enum { BOARD_IDENTITY, BOARD_EXCEPTIONS, BOARD_SETUP, BOARD_PHASES, BOARD_NOTES, BOARD_HANDLED, BOARD_COUNT };
enum { MIRROR_WAITING, MIRROR_LIVE, MIRROR_UNREADABLE };
enum { WANT_DUMP = 1, WANT_TASKS = 2 };
enum { SOURCE_NONE, SOURCE_POINTER, SOURCE_REGISTRY };

enum {
    OP_FINISHED = 1,   /* known to be over */
    OP_FAILED = 2,     /* the call or the wait raised */
    OP_BLOCKING = 4,   /* a thread is inside the call or its wait */
    OP_P2P = 8,
    OP_AWAITED = 16,   /* a stream or a future waits for it, out of sight */
    OP_UNTRACKED = 32, /* its end can no longer be seen */
    OP_IRREGULAR = 64, /* backends disagree on how many positions it takes */
    OP_PARKS = 128,    /* a worker waits here for its next command */
    OP_MESSAGE = 256,  /* one end of a queue */
    OP_REPLAY = 512,   /* of a CUDA graph; details has its number, count and contents, then each lane's first position */
    OP_MARKED_BEFORE = 1024,
    OP_MARKED_AFTER = 2048, /* on the stream that runs it */
    OP_MARKED_WAIT = 4096,  /* on a stream that waits for it */
    OP_UNMARKED = 8192,     /* it is launched later, or on another stream */
};

enum { MARKER_BEFORE, MARKER_AFTER, MARKER_WAIT, MARKER_STEP };

enum {
    GROUP_ON_DEVICE = 1,
    GROUP_SELF_COUNTED = 2,
    GROUP_RACED = 4,
    GROUP_FOREIGN = 8,
    GROUP_QUEUE = 16,
    GROUP_IN_GRAPHS = 32, /* its positions count replayed operations, and not captured ones */
};

/* Byte offsets into torch's FlightRecorder and its Entry; the order is recorder_layout.py's. */
struct recorder_layout {
    uint32_t mutex, entries, max_entries, next, id, epoch;
    uint32_t entry_size, entry_id, entry_epoch, group_name, collective_seq, name, traceback;
    uint32_t created, is_p2p, input_dims, input_dtypes, output_dims, output_dtypes, sizes;
    uint32_t thread, retired, p2p_seq, frames, timeout;
};

/* The only part that the coordinator writes. */
struct control {
    uint32_t coordinator_pid;
    uint32_t question;  /* raised to ask the responder thread for stacks and counters */
    uint32_t wanted;    /* what else the answer should include */
    uint32_t alarm;     /* raised to have faulthandler's signal sent */
    uint32_t alarm_tid; /* to this thread, or to the responder if 0 */
    uint32_t armed;     /* written last, after sources and layout */
    struct { uint64_t kind, address; } sources[RECORDER_SOURCES];
    struct recorder_layout layout;
};

struct request_totals {
    uint64_t arrived, finished, latency_ns;
    uint64_t outputs, deliveries;
    uint64_t streamed, streamed_ns, first_output_ns; /* of finished requests that were to be streamed */
    uint64_t oldest_ns, loop_lag_ns;
};

struct counters {
    int64_t done, pending; /* pending is -1 if unknown */
    uint64_t steps;
    uint64_t reported_ns, advanced_ns, pending_since_ns;
    uint64_t operations, operated_ns;
    struct request_totals requests;
};

struct sample {
    uint64_t serial, at_ns;
    struct counters counters;
};

struct header {
    char magic[8];
    uint32_t version, pid;
    uint64_t text_used, spill_used;
    uint64_t heartbeat_ns;
    uint64_t tap_events, mirror_events;
    uint64_t tap_closed, mirror_closed;
    uint64_t transfers, sampled;
    uint64_t exit_ns;
    int64_t exit_status;
    uint32_t grown, mirror_state;
    uint32_t answered, alarmed;
    uint32_t tap_open_limit, mirror_open_limit; /* slots ever used, so that polling reads little */
    uint32_t group_limit, links_full;
    uint64_t torch_groups;
    uint64_t stream_limit, stream_events;
    uint64_t posted[BOARD_COUNT];
    struct counters counters;
};

/* `id` is 0 while a slot is free or being filled, and is stored last. */
struct op {
    uint64_t id;
    uint64_t seq; /* position in the group, or on the link for send and recv; 0 if unknown */
    uint64_t thread;
    uint64_t entered_ns, returned_ns, waited_ns, finished_ns;
    uint64_t spill_at;
    uint32_t flags, name, group, site, thread_name, exception;
    int32_t peer, tag; /* the mirror's tag is the timeout, in milliseconds */
    int16_t reduce_op;
    uint16_t details_size;
    uint32_t batch; /* taps: the coalesced batch, or 0; mirror: the recorder's p2p_seq_id */
    uint8_t details[INLINE_DETAILS];
};

struct group {
    uint32_t serial, flags;
    uint64_t issued;   /* last position by the backend's counter */
    uint64_t recorded; /* last position by the Flight Recorder's */
    uint64_t shift;    /* counter steps that were not collectives */
    uint64_t created_ns, closed_ns, name_hash;
    uint32_t members, digest_stride;
    uint32_t digest[DIGEST_BUCKETS];
    char description[192];
};

/* How many sends or receives one rank has issued towards one peer. */
struct link {
    uint32_t group, name;
    int32_t peer, tag;
    uint64_t count;
};

/* The issuing thread writes the first three fields and `enqueued`, and the querying thread the rest. */
struct stream {
    uint64_t handle;
    uint8_t uuid[16];
    int32_t device, error;
    uint64_t enqueued, passed; /* serials of markers */
    uint64_t moved_ns, checked_ns;
    uint64_t query_ns; /* when the query began that has not returned yet */
};

struct marker {
    uint64_t serial, at_ns;
    uint64_t call_ns; /* when its operation was entered */
    uint64_t kind;
};

/* A board is a ring of JSON posts. Each slot starts with this. */
struct post {
    uint64_t serial;
    uint32_t size, unused;
};

struct journal {
    union { struct header header; char header_space[512]; };
    union { struct control control; char control_space[3584]; };
    char identity[2][4096];
    char exceptions[8][4096];
    /* A helper process never allocates what follows. */
    char setup[256][512];
    char phases[16][2048];
    char notes[256][512];
    char handled[16][2048];
    struct sample samples[SAMPLE_SLOTS];
    struct stream streams[STREAM_SLOTS];
    struct marker markers[STREAM_SLOTS][MARKER_SLOTS];
    struct group groups[GROUP_SLOTS];
    struct link links[LINK_SLOTS];
    struct op tap_open[OPEN_SLOTS];
    struct op mirror_open[OPEN_SLOTS];
    struct op tap_ring[TAP_RING_SLOTS];
    struct op mirror_ring[MIRROR_RING_SLOTS];
    uint8_t spill[SPILL_BYTES];
    char text[TEXT_BYTES];
};

_Static_assert(sizeof(struct op) == 192, "op size is part of the format");
_Static_assert(sizeof(struct group) == 512, "group size is part of the format");
_Static_assert(sizeof(struct sample) == 160, "sample size is part of the format");
_Static_assert(sizeof(struct stream) == 72, "stream size is part of the format");
_Static_assert(sizeof(struct link) == 24, "link size is part of the format");
_Static_assert(offsetof(struct control, sources) == 24, "control is part of the format");
