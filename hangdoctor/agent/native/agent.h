/* What the parts of the C core share. Functions here need the GIL unless they say otherwise. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>

#ifdef Py_GIL_DISABLED
#error "hangdoctor's C core relies on the GIL, so it cannot be built for a free-threaded Python"
#endif

#include "../../journal/native/writer.h"
#include "cuda_driver.h"
#include "state.h"

/* errors.c */
/* Hands the pending error to report_error and returns 0. Ctrl-C, or anything else that a signal handler raised,
   belongs to the job: it stays set, and -1 is returned. `lost` has the LOST_ flags of what the error may have cost. */
int report_internal_error(uint32_t lost);
#define LOST_ANYTHING UINT32_MAX
void record_loss(uint32_t lost);
PyObject *none_or_errno(int error);

/* module.c */
uint32_t intern_string(PyObject *string);

/* lifecycle.c */
PyObject *open_journal(PyObject *module, PyObject *args);
PyObject *grow_journal(PyObject *module, PyObject *args);
PyObject *record_exit(PyObject *module, PyObject *args);
PyObject *hold_failed_exit(PyObject *module, PyObject *args);

/* call_sites.c */
/* `innermost` is a running frame, or NULL for the current one. */
int site_of(PyFrameObject *innermost, struct call_site *site);
void prefetch_frames(void);

/* arguments.c */
#define MAX_ROLES 8
struct signature {
    char roles[MAX_ROLES];   /* one letter for each positional argument, then zeros */
    PyObject *keyword_roles; /* dict of keyword to letter */
    bool has_root, has_reduce_op;
};
struct arguments {
    PyObject *inputs, *outputs, *input_splits, *output_splits, *first_tensor;
    bool is_synchronous;
};
int read_arguments(const struct signature *signature, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                   struct arguments *found, struct op *op);
int read_peer_or_tag(PyObject *value, int32_t *into); /* -1 with the job's error */
int store_shapes(const struct arguments *found, struct op *op);
bool is_traced_tensor(PyObject *tensor);
int device_of(PyObject *tensor); /* -1 if it does not say */

/* attributes.c: each `read_` function returns NULL, perhaps with no error set, for what it cannot read. */
PyObject *set_tensor_access(PyObject *module, PyObject *args);
PyObject *check_own_dispatch(PyObject *module, PyObject *value);
PyObject *read_attribute(PyObject *value, PyObject *name);
PyObject *read_device_index(PyObject *value);
PyObject *read_integer(PyObject *value);
PyObject *read_integers(PyObject *values); /* a list */
int is_host_tensor(PyObject *value);       /* -1 with an error set */

/* in_place.c */
#define INLINE_DIMS 5
struct plain_tensor {
    uint64_t dims, sizes[INLINE_DIMS];
    uint16_t scalar_type;
    uint8_t device_type;
};
enum in_place {
    IN_PLACE_REFUSED,   /* use torch's public attributes */
    IN_PLACE_UNCHECKED, /* use them too, and pass both results to check_in_place_read() */
    IN_PLACE_READ,
};
PyObject *set_tensor_offsets(PyObject *module, PyObject *args);
enum in_place read_tensor_in_place(PyObject *tensor, struct plain_tensor *found);
/* One disagreement turns in-place reads off for that device type. `shape` is a list or tuple of ints. */
void check_in_place_read(const struct plain_tensor *plain, uint32_t dtype_text, PyObject *shape);
PyObject *set_options_offsets(PyObject *module, PyObject *args);
/* False if refused. */
bool read_options_in_place(const struct signature *signature, PyObject *options, struct op *op, bool *is_synchronous);

/* stacks.c */
PyObject *dump_stacks(PyObject *module, PyObject *args);

/* open_ops.c */
/* In pieces, because for the whole the compiler emits a string instruction, which is slow to start. */
static inline void clear_op(struct op *op) {
    _Static_assert(sizeof *op == 3 * CACHE_LINE, "clear_op() must cover the record");
    memset(op, 0, CACHE_LINE);
    memset((char *)op + CACHE_LINE, 0, CACHE_LINE);
    memset((char *)op + 2 * CACHE_LINE, 0, CACHE_LINE);
}
int open_op(struct op *op);
static inline struct op *op_if_open(int slot, uint64_t id) {
    return journal_is_grown() && journal->tap_open[slot].id == id ? &journal->tap_open[slot] : NULL;
}
struct op *op_returned(int slot, uint64_t id); /* NULL once it has been closed */
void close_op(int slot, uint32_t flags);
void attach_work(int slot, PyObject *work);
/* For a Work that torch waits for at once. It needs no weak reference, and the wait is timed as part of the call. */
static inline void attach_awaited_work(int slot, PyObject *work) {
    state.works[slot].work = work;
    state.awaited_at_once++;
}
static inline bool is_awaited_at_once(int slot) { return state.works[slot].work && !state.works[slot].weak; }
void block_batch(uint32_t batch, bool blocks);
void attach_batch(uint32_t batch, PyObject *work);
int next_slot_of_work(PyObject *work, int after);
bool was_tapped(uint64_t thread, uint64_t at_ns); /* no GIL */

/* wrapper.c: a callable that replaces another and adds no Python frame. */
struct wrapper {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *original, *before, *after, *weakrefs;
    /* The original's C function and its `self`, if a tap can call that directly. */
    PyObject *(*function)(PyObject *, PyObject *const *, Py_ssize_t, PyObject *);
    PyObject *record;
    struct signature signature;
    PyObject *name;
    uint32_t name_id, flags;
    unsigned name_epoch;
    PyMethodDef definition; /* of the built-in function that calls a tap */
};
int wrapper_init(void);
struct wrapper *new_wrapper(PyObject *original, vectorcallfunc call);

/* After a context switch, the return from each C frame is mispredicted. So this leaves out Python's two. */
static inline PyObject *call_original(const struct wrapper *tap, PyObject *const *args, size_t flagged,
                                      PyObject *keywords) {
    if (tap->function) return tap->function(tap->record, args, PyVectorcall_NARGS(flagged), keywords);
    return PyObject_Vectorcall(tap->original, args, flagged, keywords);
}

/* hook.c */
PyObject *make_hook(PyObject *module, PyObject *args);
PyObject *make_method_hook(PyObject *module, PyObject *args);
PyObject *make_stand_in(PyObject *module, PyObject *args);
PyObject *set_method(PyObject *module, PyObject *args);

/* pybind_methods.c */
PyObject *as_pybind_method(struct wrapper *tap); /* the tap itself, if its original is not built in */

/* tap.c */
PyObject *make_tap(PyObject *module, PyObject *args);

/* groups.c */
int find_group_slot(PyObject *group, PyObject *tensor);
static inline void log_collective(int slot, const struct op *op, uint64_t backend_position) {
    call_log_add(&journal->groups[slot], op, backend_position + state.groups[slot].batched);
}

/* backend_counters.c */
PyObject *find_symbol(PyObject *module, PyObject *args);
PyObject *set_counter_function(PyObject *module, PyObject *args);
uint64_t backend_counter(PyObject *object, int slot);
void note_backend_counter(int slot, uint64_t counter);
void catch_up_with_backend(int slot, PyObject *group);

/* caller.c */
int describe_caller(struct op *op);

/* waits.c */
void begin_wait(PyObject *work);
void end_wait(PyObject *work, bool failed);
PyObject *call_wait(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *keywords);
PyObject *call_poll(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *keywords);
PyObject *call_future(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *keywords);

/* foreign_ops.c */
PyObject *enter_foreign(PyObject *module, PyObject *args);
PyObject *leave_foreign(PyObject *module, PyObject *args);
PyObject *wait_foreign(PyObject *module, PyObject *args);
PyObject *invalidate_foreign_positions(PyObject *module, PyObject *args);

/* cuda_driver.c */
PyObject *enable_cuda_events(PyObject *module, PyObject *args);
bool find_current_stream(struct current_stream *found); /* false unless this thread uses CUDA */
bool is_capturing(CUstream handle);                     /* no GIL */
void disable_inherited_cuda(void);

/* cuda_events.c: these release the GIL. `device` is the one that the event is meant for, or -1. */
bool record_cuda_event(unsigned kind, uint64_t call_ns, int device);
bool record_op_event(int slot, unsigned kind, int device);
PyObject *record_step_event(PyObject *module, PyObject *args);

/* cuda_graphs.c */
#define MAX_GRAPH_SEQUENCES 64
static inline bool capture_is_open(void) { return OBSERVE(state.on_captured); } /* no GIL */
bool was_capturing(uint64_t at_ns);                                             /* no GIL */
int capture_op(int slot, const struct op *op); /* 1 if it is being captured, 0 if it runs, -1 with the job's error */
/* No GIL. A position of the Flight Recorder's, as the taps count it; 0 if that is no longer known. */
uint64_t position_with_graphs(const struct group *group, uint64_t recorded, uint64_t at_ns, bool counts_captured);
PyObject *set_capture(PyObject *module, PyObject *callback);
PyObject *count_captured(PyObject *module, PyObject *args);
PyObject *begin_replay(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
PyObject *end_replay(PyObject *module, PyObject *args);

/* counters.c */
#define MAX_COUNT (1LL << 62)
bool read_plain_count(PyObject *value, int64_t *count); /* false for all but an int below MAX_COUNT */
PyObject *report_progress(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *repeat_progress(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *report_requests(PyObject *module, PyObject *args);
PyObject *report_loop_lag(PyObject *module, PyObject *args);
PyObject *forget_pending(PyObject *module, PyObject *args);
void counters_sample(void); /* no GIL */

/* phases.c */
extern PyTypeObject span_type;
PyObject *make_span(PyObject *module, PyObject *facts);
void publish_spans(void);
void record_worker_thread(void);
void close_all_spans(void);

/* notes.c */
PyObject *post_plain_note(PyObject *module, PyObject *facts);

/* handled_exceptions.c */
PyObject *make_handled_filter(PyObject *module, PyObject *note);

/* threads.c: no GIL */
int start_native_thread(void *(*run)(void *)); /* with all signals blocked; returns 0 or an errno */

/* heartbeat.c */
PyObject *start_heartbeat(PyObject *module, PyObject *args);
PyObject *wait_for_request(PyObject *module, PyObject *args);

/* recorder_copy.c: no GIL */
bool recorder_copy_is_due(void); /* call it once in each heartbeat */
void recorder_copy_sync(void);

/* recorder_entry.c: no GIL */
struct recorder_entry {
    const uint8_t *bytes;
    uint64_t address;
};                                                                        /* a copy, and where it came from */
struct group *describe_entry(struct recorder_entry entry, struct op *op); /* NULL if it is not to be recorded */
uint32_t ending_flags(const uint8_t *entry);
static inline uint64_t word_at(const uint8_t *bytes, size_t offset) {
    uint64_t value;
    memcpy(&value, bytes + offset, sizeof value);
    return value;
}

/* peek.c: no GIL. Reads this process's memory in a way that cannot fault. */
bool peek(uint64_t address, void *into, size_t size);
uint32_t peek_site(struct intern_table *texts, uint64_t frames_vector);
