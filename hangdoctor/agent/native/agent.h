/* What the parts of the C core share. Functions here need the GIL unless they say otherwise. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>

#include "../../journal/native/writer.h"
#include "cuda_driver.h"

/* Slow paths, supplied by Python through _core.configure(). */
struct callbacks {
    PyObject *resolve_group;  /* process group -> (slot, slot for host tensors) */
    PyObject *is_library;     /* file name -> bool */
    PyObject *name_thread;    /* () -> str */
    PyObject *note_exception; /* exception -> its serial on the board */
    PyObject *report_error;   /* exception -> None */
};

extern struct callbacks callbacks;
extern struct intern_table python_texts;
extern unsigned journal_epoch; /* counts forks and journals opened, so that caches and calls under way notice */

/* module.c: hands the pending error to report_error and returns 0. Ctrl-C, or whatever
   else a signal handler raised, is the job's: it stays, and -1 is returned. */
int absorb_error(void);
uint32_t intern_string(PyObject *string);

/* sites.c */
int site_of(PyFrameObject *innermost, uint32_t *site, uint32_t *digest); /* a running frame, or NULL for the present one */
void forget_sites(void);

/* arguments.c */
struct signature {
    const char *roles;       /* one letter for each positional argument */
    PyObject *keyword_roles; /* dict of keyword to letter */
    bool has_root, has_reduce_op;
};
struct arguments { PyObject *inputs, *outputs, *input_splits, *output_splits, *first_tensor; };
int arguments_init(void);
int read_arguments(const struct signature *signature, PyObject *const *args, Py_ssize_t count,
                   PyObject *keywords, struct arguments *found, struct op *op);
int store_shapes(const struct arguments *found, struct op *op);
bool is_traced_tensor(PyObject *tensor);
int device_of(PyObject *tensor); /* -1 if it does not say */
void forget_dtypes(void);

/* in_place.c: the two readers return false if torch has to be asked. */
#define INLINE_DIMS 5
struct plain_tensor { uint64_t dims, sizes[INLINE_DIMS]; uint16_t scalar_type; };
PyObject *know_tensors(PyObject *module, PyObject *args);
bool read_tensor_in_place(PyObject *tensor, struct plain_tensor *found);
PyObject *know_options(PyObject *module, PyObject *args);
bool read_options_in_place(const struct signature *signature, PyObject *options, struct op *op);

/* stacks.c */
PyObject *dump_stacks(PyObject *module, PyObject *args);

/* open_ops.c */
int open_op(struct op *op);
struct op *op_returned(int slot, uint64_t id); /* NULL once it has been closed */
void close_op(int slot, uint32_t flags);
void attach_work(int slot, PyObject *work);
void block_batch(uint32_t batch, bool blocks);
void attach_batch(uint32_t batch, PyObject *work);
int next_slot_of_work(PyObject *work, int after);
bool was_tapped(uint64_t thread, uint64_t at_ns); /* no GIL */
void forget_open_ops(void);

/* wrapper.c: a callable that stands in for another and adds no Python frame. */
struct wrapper {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *original, *owner, *before, *after, *roles, *dict, *weakrefs;
    struct signature signature;
    PyObject *name;
    uint32_t name_id, flags;
    unsigned name_epoch;
};
int wrapper_init(void);
struct wrapper *new_wrapper(PyObject *original, PyObject *owner, vectorcallfunc call);
PyObject *make_hook(PyObject *module, PyObject *args);
PyObject *set_method(PyObject *module, PyObject *args);

/* tap.c */
int tap_init(void);
PyObject *make_tap(PyObject *module, PyObject *args);
void note_backend_counter(int slot, uint64_t counter);
void catch_up_with_backend(int slot, PyObject *group);
void forget_groups(void);
int describe_caller(struct op *op);
void begin_wait(PyObject *work);
void end_wait(PyObject *work, bool failed);

/* foreign.c */
PyObject *enter_foreign(PyObject *module, PyObject *args);
PyObject *leave_foreign(PyObject *module, PyObject *args);
PyObject *wait_foreign(PyObject *module, PyObject *args);
PyObject *distrust_foreign(PyObject *module, PyObject *args);

/* cuda_driver.c */
PyObject *follow_cuda(PyObject *module, PyObject *args);
bool find_current_stream(struct current_stream *found); /* false unless this thread uses CUDA */
bool is_capturing(CUstream handle);                     /* no GIL */
void forget_driver(void);

/* markers.c: these let go of the GIL. `device` is the one that the marker is meant for, or -1. */
bool mark(unsigned kind, uint64_t call_ns, int device);
bool mark_op(int slot, unsigned kind, int device);
PyObject *mark_step(PyObject *module, PyObject *args);

/* graphs.c */
#define MAX_GRAPH_LANES 64
bool capture_is_open(void);                    /* no GIL */
bool was_capturing(uint64_t at_ns);            /* no GIL */
int capture_op(int slot, const struct op *op); /* 1 if it is being captured, 0 if it runs, -1 with the job's error */
/* No GIL. A position of the Flight Recorder's, as the taps count it; 0 if that is no longer known. */
uint64_t position_with_graphs(const struct group *group, uint64_t recorded, uint64_t at_ns, bool counts_captured);
PyObject *set_capture(PyObject *module, PyObject *callback);
PyObject *count_captured(PyObject *module, PyObject *args);
PyObject *begin_replay(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords);
PyObject *end_replay(PyObject *module, PyObject *args);
void forget_graphs(void);

/* counters.c */
#define MAX_COUNT (1LL << 62)
bool read_plain_count(PyObject *value, int64_t *count); /* false for all but an int below MAX_COUNT */
PyObject *report_progress(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *report_requests(PyObject *module, PyObject *args);
PyObject *report_loop_lag(PyObject *module, PyObject *args);
PyObject *forget_pending(PyObject *module, PyObject *args);
void counters_sample(void); /* no GIL */

/* marks.c */
extern PyTypeObject span_type;
PyObject *make_span(PyObject *module, PyObject *facts);
PyObject *post_plain_note(PyObject *module, PyObject *facts);
void publish_spans(void);
void credit_thread(void);
void forget_marks(void);

/* handled.c */
PyObject *make_handled_filter(PyObject *module, PyObject *note);

/* pulse.c: no GIL */
int start_quiet_thread(void *(*run)(void *)); /* returns 0 or an errno */
int pulse_start(int alarm_signal, int stacks_fd);
uint32_t pulse_wait_for_question(uint32_t last);
void pulse_forget(void);

/* mirror.c: no GIL */
bool mirror_is_urgent(void);
void mirror_sync(void);
void mirror_forget(void);

/* peek.c: no GIL. Reads this process's memory in a way that cannot fault. */
bool peek(uint64_t address, void *into, size_t size);
uint32_t peek_site(struct intern_table *texts, uint64_t frames_vector);
