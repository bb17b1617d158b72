/* All variables of the C core. A file may also have `scratch_` buffers, which keep nothing between two calls.
   A test fails on any other variable, because a fork would not reset it. */
#pragma once
#include <semaphore.h>
#include <signal.h>
#include <sys/stat.h>

#define BOUND_TAPS 128 /* twice what is needed, and few enough for `persistent` to fit in a page */
#define CODE_SLOTS 4096
#define DEVICE_TYPES 32
#define DTYPE_SLOTS 64
#define GRAPH_LOG_SLOTS 4096
#define HANDLERS 1024
#define KNOWN_GROUPS 1024
#define MAX_ENTRY_NAME 128
#define MAX_RECORDERS 8
#define MAX_WORKERS 1024
#define OPTIONS_TYPES 16
#define RECENT_CALLS 4096
#define RECENT_STACKS 128
#define STACK_BEGINNINGS 128

struct heartbeat {
    bool started;
    uint32_t last_request, ptracer;
    sem_t request_arrived;
    pid_t responder_tid;
    int dump_signal, stacks_fd; /* faulthandler's */
    struct sigaction dump_action;
    struct stat stacks_file;
};

struct recorder_copy {
    bool busy; /* the heartbeat thread and an exiting thread may both want to copy */
    uint64_t last_id, last_call, last_untapped_ns;
    uint64_t seen_tap_events, put_off_events, put_off_beats;
    struct entry_name {
        char text[MAX_ENTRY_NAME];
        size_t size;
        uint32_t id;
    } last_name;
    struct recorder_layout layout; /* a private copy, checked before use */
    struct recorder {
        uint64_t address, epoch, copied;
    } recorders[MAX_RECORDERS];
    struct origin {
        uint64_t recorder, index, id, epoch;
    } origins[RECORDER_OPEN_SLOTS];
    struct intern_table texts;
};

/* What CUDA graphs have added to the Flight Recorder's positions, and what that was before each recent change. */
struct graph_log {
    uint64_t change_count, capture_count;
    struct graph_counts {
        uint64_t serial, replayed, captured;
    } counts[GROUPS_SLOTS];
    struct {
        uint64_t at_ns;
        struct graph_counts before;
    } changes[GRAPH_LOG_SLOTS];
    struct {
        uint64_t began_ns, ended_ns;
    } captures[GRAPH_LOG_SLOTS];
};

struct call_site {
    uint32_t id : 31;           /* packed, so that the recent stacks fit in the hot page */
    uint32_t is_in_runtime : 1; /* its innermost frame is Python's or torch's */
    uint32_t digest;
};

struct known_group {
    PyObject *group, *weak;
    int slots[2];
    uint32_t serials[2];
};

/* Everything that belongs to one journal. A forked child zeroes it, so zero must be each member's initial value. */
struct state {
    /* The hot path's small members come first, so that they share a page. */
    struct span *newest_span;
    uint64_t worker_count, last_worker;
    bool ignores_pending;
    PyObject *on_captured; /* Python's callback, while a CUDA graph is being captured */
    uint32_t last_batch, last_waited_group;
    uint32_t awaited_at_once;        /* how many open operations have a Work with no weak reference */
    const PyTypeObject *waited_type; /* only compared: a subclass of Work may have a wait() that is not tapped */
    uint64_t last_call_ns;
    bool calls_are_far_apart; /* so the job's own work evicts the agent from the CPU caches between them */
    struct known_group last_group; /* a copy that borrows its reference */
    struct last_caller {
        uint64_t thread_state_id, thread; /* Python never repeats that id, and starts it at 1 */
        uint32_t name;
    } last_caller;
    struct last_exception {
        void *error, *traceback;
        unsigned epoch;
        uint32_t serial;
    } last_exception;
    uint32_t dtype_texts[DTYPE_SLOTS]; /* by torch's ScalarType */
    struct recent_stack {
        uint64_t hash; /* of the frames that decide the site */
        struct call_site site;
    } recent_stacks[RECENT_STACKS];
    uint32_t callers_needed[STACK_BEGINNINGS]; /* how many those are, by a hash of the innermost frames */
    bool shapes_busy;

    struct {
        int callers;
        uint32_t batch;
        uint64_t batched; /* collectives in coalesced batches, which take a position only in the call log */
        struct counter_function {
            PyObject *group; /* only compared: while a call holds that object, its backend lives */
            void *backend;
            uint64_t (*call)(void *backend);
            bool agrees; /* with torch's public method, when that was last asked */
        } counter;
    } groups[GROUPS_SLOTS];
    struct known_group known_groups[KNOWN_GROUPS];
    struct {
        PyObject *work, *weak;
    } works[TAP_OPEN_SLOTS]; /* weak, because a Work keeps its tensors alive; NULL if torch waits for it at once */
    struct recent_call {
        uint64_t thread, entered_ns, returned_ns;
    } calls[RECENT_CALLS];
    struct {
        PyObject *dtype;
        uint32_t text;
    } dtypes[DTYPE_SLOTS];
    /* Each holds a reference, so that an address always means the same code. */
    struct known_code {
        PyCodeObject *code;
        uint32_t text, digest;
        enum code_kind { CODE_RUNTIME, CODE_LIBRARY, CODE_APPLICATION } kind; /* the runtime is Python and torch */
    } codes[CODE_SLOTS];
    struct intern_table python_texts, sites;
    uint64_t workers[MAX_WORKERS]; /* the threads that have reported work */
    /* These pointers are only compared, so they hold no reference. A stale match only skips or repeats a record. */
    struct handler {
        void *code, *type;
        long offset;
        uint64_t count, seen_ns, noted_at_event;
        bool ignored;
    } handlers[HANDLERS];

    struct event_pool {
        CUcontext context;
        CUevent events[CUDA_EVENTS_SLOTS];
        bool busy;
    } event_pools[STREAMS_SLOTS];
    struct {
        pid_t pid;
        bool exiting, querying;
        sem_t pool_half_full;
    } poller;
    struct graph_log graphs;
    struct heartbeat heartbeat;
    struct recorder_copy recorder;
};

/* Slow paths, supplied by Python through _core.configure(). */
struct callbacks {
    PyObject *resolve_group;  /* process group -> (slot, slot for host tensors) */
    PyObject *kind_of_code;   /* file name -> enum code_kind */
    PyObject *name_thread;    /* () -> str */
    PyObject *note_exception; /* exception -> its serial in the event ring */
    PyObject *report_error;   /* exception, LOST_ flags -> None */
};

#define ATTRIBUTE_NAMES(X)                                                                                             \
    X(dtype, "dtype")                                                                                                  \
    X(enter, "__enter__")                                                                                              \
    X(exit, "__exit__")                                                                                                \
    X(get_device, "get_device")                                                                                        \
    X(initialized, "_initialized")                                                                                     \
    X(is_cpu, "is_cpu")                                                                                                \
    X(reduce_op, "reduceOp")                                                                                           \
    X(root_rank, "rootRank")                                                                                           \
    X(sequence_number, "_get_sequence_number_for_group")                                                               \
    X(shape, "shape")                                                                                                  \
    X(torch_dispatch, "__torch_dispatch__")
#define NAME_FIELD(field, text) PyObject *field;

struct tensor_offsets {
    PyTypeObject *type;
    int body_at, sizes_at, summary_at;
    struct device_checks {
        bool allowed;
        uint8_t checks_left;
    } devices[DEVICE_TYPES]; /* by c10::DeviceType */
};

/* Supplied through _core.set_tensor_access(). */
struct tensor_access {
    PyTypeObject *base, *tensor, *parameter;
    PyObject *has_torch_function, *disable_torch_function;
    PyObject *is_on_cpu, *integer, *integers; /* the slow paths, in torch/plain_values.py */
};

struct cuda {
    enum { DRIVER_UNUSED, DRIVER_AWAITED, DRIVER_LOADED } status;
    PyObject *torch_cuda, *torch_bindings, *get_raw_stream;
    struct driver driver;
};

/* What a forked child keeps. Nothing here points into the journal. */
struct persistent {
    unsigned epoch; /* counts forks and opened journals, so that a call in progress can notice one */
    /* These never repeat, so that a handle from before a fork matches nothing in the child's journal. */
    uint32_t last_group_serial;
    uint64_t last_op_id;
    struct callbacks callbacks;
    struct {
        ATTRIBUTE_NAMES(NAME_FIELD)
    } names;
    PyObject *counter_owner, *counter_method;
    struct tensor_offsets tensors;
    struct options_offsets {
        PyTypeObject *type;
        int root_at, reduce_op_at, async_at;
    } options[OPTIONS_TYPES];
    struct cuda cuda;
    struct tensor_access access;
    struct bound_tap {
        PyObject *record; /* pybind11's description of a method, which its built-in function gets as `self` */
        struct wrapper *tap;
    } bound_taps[BOUND_TAPS];
    uint32_t losses; /* LOST_ flags; what broke the parent's record may break a child's too */
    struct exit_hold {
        char *path;
        int seconds;
        pid_t pid; /* a forked child must not wait */
    } exit_hold;
};

/* Hidden, so that the compiler addresses them directly. */
extern __attribute__((visibility("hidden"))) struct state state;
extern __attribute__((visibility("hidden"))) struct persistent persistent;
