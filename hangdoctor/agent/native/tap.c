/* The hot path: stands in for ProcessGroup and Work methods, and records each call. */
#include "agent.h"

#include <pthread.h>

#define KNOWN_GROUPS 1024

HOT_DATA static PyObject *counter_name, *is_cpu_name;
static struct known_group { PyObject *group, *weak; int slots[2]; uint32_t serials[2]; } known_groups[KNOWN_GROUPS];
static struct { int callers; uint32_t batch; } group_states[GROUP_SLOTS];

int tap_init(void) {
    counter_name = PyUnicode_InternFromString("_get_sequence_number_for_group");
    is_cpu_name = PyUnicode_InternFromString("is_cpu");
    return counter_name && is_cpu_name ? 0 : -1;
}

void forget_groups(void) {
    memset(known_groups, 0, sizeof known_groups);
    memset(group_states, 0, sizeof group_states);
}

static bool still_known(const struct known_group *known, PyObject *group) {
    return known->group == group && ((PyWeakReference *)known->weak)->wr_object == group &&
           journal->groups[known->slots[0]].serial == known->serials[0] &&
           journal->groups[known->slots[1]].serial == known->serials[1];
}

static bool learn_group(struct known_group *known, PyObject *group) {
    int slots[2] = {-1, -1};
    PyObject *answer = PyObject_CallOneArg(callbacks.resolve_group, group);
    bool resolved = answer && PyArg_ParseTuple(answer, "ii", &slots[0], &slots[1]);
    Py_XDECREF(answer);
    if (!resolved || !journal_is_grown() || (unsigned)slots[0] >= GROUP_SLOTS || (unsigned)slots[1] >= GROUP_SLOTS)
        return false;
    PyObject *weak = PyWeakref_NewRef(group, NULL), *previous = known->weak;
    if (!weak) return false;
    *known = (struct known_group){group, weak, {slots[0], slots[1]},
                                  {journal->groups[slots[0]].serial, journal->groups[slots[1]].serial}};
    Py_XDECREF(previous);
    return true;
}

/* A group with two backends keeps two histories. Returns -1 if unknown, perhaps with an error set. */
static int group_slot(PyObject *group, PyObject *tensor) {
    struct known_group *known = &known_groups[hash_word(HASH_SEED, (uintptr_t)group) % KNOWN_GROUPS];
    if (!still_known(known, group) && !learn_group(known, group)) return -1;
    int primary = known->slots[0], host = known->slots[1];
    if (primary == host || !tensor) return primary;
    PyObject *is_cpu = PyObject_GetAttr(tensor, is_cpu_name);
    Py_XDECREF(is_cpu);
    return !is_cpu ? -1 : is_cpu == Py_True ? host : primary;
}

/* The method of the first class that is met is kept, since looking it up and binding it costs as much as the call. */
static PyObject *ask_for_counter(PyObject *object) {
    HOT_DATA static PyObject *usual_type, *method;
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (!usual_type) {
        if (!(method = PyObject_GetAttr(type, counter_name))) return NULL;
        usual_type = Py_NewRef(type);
    }
    return type == usual_type ? PyObject_Vectorcall(method, &object, 1, NULL) : PyObject_CallMethodNoArgs(object, counter_name);
}

/* The backend's own counter also moves for what C++ issues, so positions agree between ranks. */
static uint64_t backend_counter(PyObject *object, struct group *group) {
    if (!(group->flags & GROUP_SELF_COUNTED)) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        PyObject *counter = ask_for_counter(object);
        uint64_t value = counter ? PyLong_AsUnsignedLongLong(counter) : 0;
        Py_XDECREF(counter);
        if (PyErr_Occurred()) group->flags |= GROUP_SELF_COUNTED;
        PyErr_Restore(type, error, traceback);
        if (!(group->flags & GROUP_SELF_COUNTED)) return value;
    }
    return group->issued + group->shift;
}

/* Catches up with what C++ has issued. During a call the shift is not settled, so it waits. */
void note_backend_counter(int slot, uint64_t counter) {
    struct group *group = &journal->groups[slot];
    if (group_states[slot].callers || group_states[slot].batch || group->flags & GROUP_SELF_COUNTED) return;
    if (capture_is_open() && group->flags & GROUP_ON_DEVICE) return;
    if (counter > group->shift + group->issued) group->issued = counter - group->shift;
}

void catch_up_with_backend(int slot, PyObject *group) {
    note_backend_counter(slot, backend_counter(group, &journal->groups[slot]));
}

static int name_thread(struct op *op) {
    static __thread struct { unsigned epoch; uint32_t text; } name;
    if (name.epoch != journal_epoch) {
        name.epoch = journal_epoch;
        PyObject *string = PyObject_CallNoArgs(callbacks.name_thread);
        name.text = string ? intern_string(string) : 0;
        Py_XDECREF(string);
        if (!string) return absorb_error();
    }
    op->thread = (uint64_t)pthread_self();
    op->thread_name = name.text;
    return 0;
}

/* Set inside `except` and `finally` blocks. A long-running handler is described once. */
static int note_exception_in_flight(struct op *op) {
    HOT_DATA static struct { void *error, *traceback; unsigned epoch; uint32_t serial; } last;
    PyObject *type, *error, *traceback;
    PyErr_GetExcInfo(&type, &error, &traceback);
    if (!error || error == Py_None) {
        last.error = NULL;
    } else {
        if (last.error != error || last.traceback != traceback || last.epoch != journal_epoch) {
            PyObject *serial = PyObject_CallOneArg(callbacks.note_exception, error);
            last.error = error, last.traceback = traceback, last.epoch = journal_epoch;
            last.serial = serial ? (uint32_t)PyLong_AsLong(serial) : 0;
            Py_XDECREF(serial);
        }
        op->exception = last.serial;
    }
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return PyErr_Occurred() ? absorb_error() : 0;
}

int describe_caller(struct op *op) { return name_thread(op) || note_exception_in_flight(op) ? -1 : 0; }

struct call { struct op op; int group_slot, slot, device; bool on_device; uint32_t digest; uint64_t counter; };

/* Sends, receives and monitored barriers are counted apart from the group's collectives. */
static bool is_counted_apart(const struct op *op) { return op->flags & OP_P2P; }

/* Returns 1 if the call is to be recorded, 0 if not, and -1 with the job's own error set. */
static int describe_call(struct wrapper *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                         struct call *call) {
    struct arguments found;
    if (read_arguments(&self->signature, args + 1, count - 1, keywords, &found, &call->op)) return -1;
    if (found.first_tensor && is_traced_tensor(found.first_tensor)) return 0;
    call->group_slot = group_slot(args[0], found.first_tensor);
    if (call->group_slot < 0) return PyErr_Occurred() ? absorb_error() : 0;
    if (self->name_epoch != journal_epoch) {
        self->name_id = intern_string(self->name);
        self->name_epoch = journal_epoch;
    }
    call->op.name = self->name_id;
    call->op.flags = self->flags | OP_BLOCKING;
    if (store_shapes(&found, &call->op) || site_of(NULL, &call->op.site, &call->digest) ||
        describe_caller(&call->op))
        return -1;
    call->on_device = journal->groups[call->group_slot].flags & GROUP_ON_DEVICE;
    if (!call->on_device) return 1;
    call->op.tag = 0; /* NCCL ignores tags */
    call->device = device_of(found.first_tensor);
    if (PyErr_Occurred()) return -1;
    struct op described = call->op;
    if (group_states[call->group_slot].batch) described.flags |= OP_IRREGULAR;
    int captured = capture_op(call->group_slot, &described);
    return captured < 0 ? -1 : !captured;
}

static void enter_call(PyObject *object, struct call *call) {
    struct group *group = &journal->groups[call->group_slot];
    struct op *op = &call->op;
    if (group_states[call->group_slot].callers++) group->flags |= GROUP_RACED;
    call->counter = backend_counter(object, group);
    op->group = group->serial;
    op->batch = group_states[call->group_slot].batch;
    if (is_counted_apart(op)) {
        op->seq = link_advance(op->group, op->name, op->peer, op->tag, 1);
    } else if (!op->batch) {
        op->seq = call->counter - group->shift + 1;
    }
    call->slot = open_op(op);
    if (op->seq && !is_counted_apart(op)) group->issued = op->seq;
    if (call->on_device && call->slot >= 0) mark_op(call->slot, MARKER_BEFORE, call->device);
}

/* Returns false for a call that torch rejected before it took a position. */
static bool settle_position(PyObject *object, struct call *call, bool failed) {
    struct group *group = &journal->groups[call->group_slot];
    struct op *op = &call->op;
    if (is_counted_apart(op) || op->batch) {
        group->shift += backend_counter(object, group) - call->counter;
        bool rejected = failed && !(op->flags & OP_IRREGULAR);
        if (rejected && op->seq) link_advance(op->group, op->name, op->peer, op->tag, -1);
        return !rejected;
    }
    if (failed || op->flags & OP_IRREGULAR) {
        bool self_counted = group->flags & GROUP_SELF_COUNTED;
        group->issued = self_counted ? op->seq - failed : backend_counter(object, group) - group->shift;
        if (group->issued < op->seq) return false;
    }
    group_digest_add(group, op->seq, call->digest);
    return true;
}

static void leave_call(PyObject *object, struct call *call, PyObject *work) {
    bool positioned = settle_position(object, call, !work);
    group_states[call->group_slot].callers--;
    struct op *op = call->slot < 0 ? NULL : op_returned(call->slot, call->op.id);
    if (!op) return;
    if (!positioned) op->seq = 0;
    if (!work) {
        close_op(call->slot, OP_FAILED);
    } else if (work == Py_None && !call->on_device && !op->batch) {
        close_op(call->slot, OP_FINISHED);
    } else if (work != Py_None || op->batch || mark_op(call->slot, MARKER_AFTER, call->device)) {
        op->flags &= ~(uint32_t)OP_BLOCKING;
        if (!op->batch) attach_work(call->slot, work);
    }
}

static PyObject *call_operation(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *keywords) {
    struct wrapper *self = (struct wrapper *)callable;
    Py_ssize_t count = PyVectorcall_NARGS(flagged);
    struct call call = {0};
    unsigned epoch = journal_epoch;
    int recorded = journal_is_open() && count ? describe_call(self, args, count, keywords, &call) : 0;
    if (recorded < 0) return NULL;
    recorded &= epoch == journal_epoch;
    if (recorded) enter_call(args[0], &call);
    PyObject *work = PyObject_Vectorcall(self->original, args, flagged, keywords);
    if (recorded && epoch == journal_epoch) leave_call(args[0], &call, work);
    return work;
}

/* Members of a coalesced batch finish together, through the Work that ends the batch. */
static PyObject *call_batch_edge(struct wrapper *self, PyObject *const *args, size_t flagged, PyObject *keywords,
                                 bool starts) {
    static uint32_t last_batch;
    int slot = journal_is_open() && PyVectorcall_NARGS(flagged) ? group_slot(args[0], NULL) : -1;
    if (PyErr_Occurred() && absorb_error()) return NULL;
    if (slot < 0) return PyObject_Vectorcall(self->original, args, flagged, keywords);
    struct group *group = &journal->groups[slot];
    unsigned epoch = journal_epoch;
    uint64_t counter = backend_counter(args[0], group);
    uint32_t ended = group_states[slot].batch;
    if (ended) block_batch(ended, true); /* NCCL connects to new peers here */
    PyObject *work = PyObject_Vectorcall(self->original, args, flagged, keywords);
    if (epoch != journal_epoch) return work;
    if (ended) block_batch(ended, false);
    if (!capture_is_open() || !(group->flags & GROUP_ON_DEVICE)) group->shift += backend_counter(args[0], group) - counter;
    group_states[slot].batch = starts && work ? ++last_batch : 0;
    if (ended && work) attach_batch(ended, starts ? Py_None : work);
    return work;
}

static PyObject *call_batch_start(PyObject *self, PyObject *const *args, size_t flagged, PyObject *keywords) {
    return call_batch_edge((struct wrapper *)self, args, flagged, keywords, true);
}

static PyObject *call_batch_end(PyObject *self, PyObject *const *args, size_t flagged, PyObject *keywords) {
    return call_batch_edge((struct wrapper *)self, args, flagged, keywords, false);
}

#define FOR_EACH_SLOT(slot, work) \
    for (int slot = next_slot_of_work(work, -1); slot >= 0; slot = next_slot_of_work(work, slot))

static bool is_on_device(const struct op *op) {
    HOT_DATA static uint32_t last;
    for (uint32_t step = 0; step < GROUP_SLOTS; step++, last = (last + 1) % GROUP_SLOTS)
        if (journal->groups[last].serial == op->group) return journal->groups[last].flags & GROUP_ON_DEVICE;
    return true;
}

void begin_wait(PyObject *work) {
    FOR_EACH_SLOT(slot, work) {
        journal->tap_open[slot].waited_ns = now_ns();
        PUBLISH(journal->tap_open[slot].flags, journal->tap_open[slot].flags | OP_BLOCKING);
        journal->header.tap_events++;
    }
}

/* On a device, a wait only orders streams: it says nothing of the operation's end. */
void end_wait(PyObject *work, bool failed) {
    FOR_EACH_SLOT(slot, work) {
        if (failed || !is_on_device(&journal->tap_open[slot])) close_op(slot, failed ? OP_FAILED : OP_FINISHED);
        else if (mark_op(slot, MARKER_WAIT, -1)) close_op(slot, OP_AWAITED | OP_UNTRACKED);
    }
}

static PyObject *call_wait(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *keywords) {
    PyObject *work = PyVectorcall_NARGS(flagged) ? args[0] : Py_None;
    begin_wait(work);
    PyObject *result = PyObject_Vectorcall(((struct wrapper *)callable)->original, args, flagged, keywords);
    end_wait(work, !result);
    return result;
}

static PyObject *call_poll(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *keywords) {
    PyObject *result = PyObject_Vectorcall(((struct wrapper *)callable)->original, args, flagged, keywords);
    if (result == Py_True) FOR_EACH_SLOT(slot, args[0]) close_op(slot, OP_FINISHED);
    return result;
}

static PyObject *call_future(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *keywords) {
    PyObject *result = PyObject_Vectorcall(((struct wrapper *)callable)->original, args, flagged, keywords);
    if (result && PyVectorcall_NARGS(flagged)) FOR_EACH_SLOT(slot, args[0]) close_op(slot, OP_AWAITED | OP_UNTRACKED);
    return result;
}

PyObject *make_tap(PyObject *module, PyObject *args) {
    (void)module;
    static const struct { const char *kind; vectorcallfunc call; } kinds[] = {
        {"operation", call_operation}, {"batch_start", call_batch_start}, {"batch_end", call_batch_end},
        {"wait", call_wait},           {"poll", call_poll},               {"future", call_future}};
    PyObject *original, *owner, *name = NULL, *roles = NULL, *keyword_roles = NULL;
    const char *kind;
    unsigned flags = 0;
    int has_root = 0, has_reduce_op = 0;
    if (!PyArg_ParseTuple(args, "OOs|USO!Ipp", &original, &owner, &kind, &name, &roles, &PyDict_Type,
                          &keyword_roles, &flags, &has_root, &has_reduce_op))
        return NULL;
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        if (strcmp(kind, kinds[i].kind) || (kinds[i].call == call_operation && !keyword_roles)) continue;
        struct wrapper *self = new_wrapper(original, owner, kinds[i].call);
        if (!self) return NULL;
        self->name = Py_XNewRef(name);
        self->roles = Py_XNewRef(roles);
        self->flags = flags;
        self->signature = (struct signature){roles ? PyBytes_AS_STRING(roles) : "", Py_XNewRef(keyword_roles),
                                             has_root, has_reduce_op};
        return (PyObject *)self;
    }
    return PyErr_Format(PyExc_ValueError, "cannot make a tap of kind %s from these arguments", kind);
}
