/* The hot path: taps on the methods of ProcessGroup, which record each operation. */
#include "agent.h"

#define EVICTED_AFTER_NS 100000

struct call {
    struct op op;
    int group_slot, slot, device;
    bool on_device;
    bool torch_waits_next; /* a synchronous call on the host, made by torch's own function */
    struct call_site site;
    uint64_t counter;
};

/* Sends, receives and monitored barriers are counted separately from the group's collectives. */
static bool is_counted_separately(const struct op *op) { return op->flags & OP_P2P; }

/* Returns 1 if the call is to be recorded, 0 if not, and -1 with the job's own error set. */
static int describe_call(struct wrapper *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                         struct call *call) {
    struct arguments found;
    if (state.calls_are_far_apart) prefetch_frames();
    if (read_arguments(&self->signature, args + 1, count - 1, keywords, &found, &call->op)) return -1;
    if (found.first_tensor && is_traced_tensor(found.first_tensor)) return 0;
    call->group_slot = find_group_slot(args[0], found.first_tensor);
    if (call->group_slot < 0) return PyErr_Occurred() ? report_internal_error(LOST_OPERATIONS) : 0;
    if (self->name_epoch != persistent.epoch) {
        self->name_id = intern_string(self->name);
        self->name_epoch = persistent.epoch;
        if (!self->name_id) record_loss(LOST_OPERATIONS);
    }
    call->op.name = self->name_id;
    call->op.flags = self->flags | OP_BLOCKING;
    if (store_shapes(&found, &call->op) || site_of(NULL, &call->site) || describe_caller(&call->op)) return -1;
    call->op.site = call->site.id;
    call->on_device = journal->groups[call->group_slot].flags & GROUP_ON_DEVICE;
    call->torch_waits_next = found.is_synchronous && call->site.is_in_runtime && !call->on_device;
    if (!call->on_device) return 1;
    call->op.tag = 0; /* NCCL ignores tags */
    call->device = device_of(found.first_tensor);
    if (PyErr_Occurred()) return -1;
    struct op described = call->op;
    if (state.groups[call->group_slot].batch) described.flags |= OP_IRREGULAR;
    int captured = capture_op(call->group_slot, &described);
    return captured < 0 ? -1 : !captured;
}

/* These lines then load while torch runs the call. */
static void prefetch_for_return(const struct group *group, const struct op *op, int slot) {
    PREFETCH(state.works[slot]);
    PREFETCH(journal->tap_ring[journal->header.tap_closed % TAP_RING_SLOTS]);
    PREFETCH(group->digest);
    call_log_prefetch(group, op);
}

static void enter_call(PyObject *object, struct call *call) {
    struct group *group = &journal->groups[call->group_slot];
    struct op *op = &call->op;
    if (state.groups[call->group_slot].callers++) group->flags |= GROUP_RACED;
    call->counter = backend_counter(object, call->group_slot);
    op->group = group->serial;
    op->batch = state.groups[call->group_slot].batch;
    if (is_counted_separately(op)) {
        op->seq = link_advance(op->group, op->name, op->peer, op->tag, 1);
    } else if (!op->batch) {
        op->seq = call->counter - group->shift + 1;
    }
    call->slot = open_op(op);
    if (op->seq && !is_counted_separately(op)) group->issued = op->seq;
    if (call->on_device && call->slot >= 0) record_op_event(call->slot, CUDA_EVENT_BEFORE, call->device);
    state.calls_are_far_apart = op->entered_ns - state.last_call_ns > EVICTED_AFTER_NS;
    state.last_call_ns = op->entered_ns;
    if (state.calls_are_far_apart && call->slot >= 0) prefetch_for_return(group, op, call->slot);
}

/* Returns false for a call that torch rejected before it took a position. */
static bool settle_position(PyObject *object, struct call *call, bool failed) {
    struct group *group = &journal->groups[call->group_slot];
    struct op *op = &call->op;
    if (is_counted_separately(op) || op->batch) {
        uint64_t backend_position = call->counter - group->shift;
        group->shift += backend_counter(object, call->group_slot) - call->counter;
        if (!is_counted_separately(op) && !failed) {
            state.groups[call->group_slot].batched++;
            log_collective(call->group_slot, op, backend_position);
        }
        bool rejected = failed && !(op->flags & OP_IRREGULAR);
        if (rejected && op->seq) link_advance(op->group, op->name, op->peer, op->tag, -1);
        return !rejected;
    }
    if (failed || op->flags & OP_IRREGULAR) {
        bool self_counted = group->flags & GROUP_SELF_COUNTED;
        group->issued = self_counted ? op->seq - failed : backend_counter(object, call->group_slot) - group->shift;
        if (group->issued < op->seq) return false;
    }
    group_digest_add(group, op->seq, call->site.digest);
    log_collective(call->group_slot, op, op->seq);
    return true;
}

static void leave_call(PyObject *object, struct call *call, PyObject *work) {
    bool positioned = settle_position(object, call, !work);
    state.groups[call->group_slot].callers--;
    if (call->slot < 0) return;
    bool is_awaited_at_once = call->torch_waits_next && work && Py_TYPE(work) == state.waited_type && !call->op.batch;
    struct op *op = is_awaited_at_once ? op_if_open(call->slot, call->op.id) : op_returned(call->slot, call->op.id);
    if (!op) return;
    if (!positioned) op->seq = 0;
    if (!work) {
        close_op(call->slot, OP_FAILED);
    } else if (work == Py_None && !call->on_device && !op->batch) {
        close_op(call->slot, OP_FINISHED);
    } else if (work != Py_None || op->batch || record_op_event(call->slot, CUDA_EVENT_AFTER, call->device)) {
        op->flags &= ~(uint32_t)OP_BLOCKING;
        if (op->batch) return;
        if (is_awaited_at_once) attach_awaited_work(call->slot, work);
        else attach_work(call->slot, work);
    }
}

static HOT PyObject *call_operation(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *keywords) {
    struct wrapper *self = (struct wrapper *)callable;
    Py_ssize_t count = PyVectorcall_NARGS(flagged);
    struct call call;
    clear_op(&call.op);
    call.device = -1;
    unsigned epoch = persistent.epoch;
    int recorded = journal_is_open() && count ? describe_call(self, args, count, keywords, &call) : 0;
    if (recorded < 0) return NULL;
    recorded &= epoch == persistent.epoch;
    if (recorded) enter_call(args[0], &call);
    PyObject *work = call_original(self, args, flagged, keywords);
    if (recorded && epoch == persistent.epoch) leave_call(args[0], &call, work);
    return work;
}

/* Members of a coalesced batch finish together, through the Work that ends the batch. */
static PyObject *call_batch_edge(struct wrapper *self, PyObject *const *args, size_t flagged, PyObject *keywords,
                                 bool starts) {
    int slot = journal_is_open() && PyVectorcall_NARGS(flagged) ? find_group_slot(args[0], NULL) : -1;
    if (PyErr_Occurred() && report_internal_error(LOST_OPERATIONS)) return NULL;
    if (slot < 0) return call_original(self, args, flagged, keywords);
    struct group *group = &journal->groups[slot];
    unsigned epoch = persistent.epoch;
    uint64_t counter = backend_counter(args[0], slot);
    uint32_t ended = state.groups[slot].batch;
    if (ended) block_batch(ended, true); /* NCCL connects to new peers here */
    PyObject *work = call_original(self, args, flagged, keywords);
    if (epoch != persistent.epoch) return work;
    if (ended) block_batch(ended, false);
    if (!capture_is_open() || !(group->flags & GROUP_ON_DEVICE))
        group->shift += backend_counter(args[0], slot) - counter;
    state.groups[slot].batch = starts && work ? ++state.last_batch : 0;
    if (ended && work) attach_batch(ended, starts ? Py_None : work);
    return work;
}

static PyObject *call_batch_start(PyObject *self, PyObject *const *args, size_t flagged, PyObject *keywords) {
    return call_batch_edge((struct wrapper *)self, args, flagged, keywords, true);
}

static PyObject *call_batch_end(PyObject *self, PyObject *const *args, size_t flagged, PyObject *keywords) {
    return call_batch_edge((struct wrapper *)self, args, flagged, keywords, false);
}

PyObject *make_tap(PyObject *module, PyObject *args) {
    (void)module;
    static const struct {
        const char *kind;
        vectorcallfunc call;
    } tap_kinds[] = {{"operation", call_operation}, {"batch_start", call_batch_start},
                     {"batch_end", call_batch_end}, {"wait", call_wait},
                     {"poll", call_poll},           {"future", call_future}};
    PyObject *original, *name = NULL, *keyword_roles = NULL;
    const char *kind, *roles = "";
    unsigned flags = 0;
    int has_root = 0, has_reduce_op = 0;
    if (!PyArg_ParseTuple(args, "Os|UyO!Ipp", &original, &kind, &name, &roles, &PyDict_Type, &keyword_roles, &flags,
                          &has_root, &has_reduce_op))
        return NULL;
    for (size_t i = 0; i < sizeof tap_kinds / sizeof *tap_kinds; i++) {
        if (strcmp(kind, tap_kinds[i].kind) || (tap_kinds[i].call == call_operation && !keyword_roles)) continue;
        if (PyInstanceMethod_Check(original)) original = PyInstanceMethod_GET_FUNCTION(original);
        struct wrapper *self = new_wrapper(original, tap_kinds[i].call);
        if (!self) return NULL;
        self->name = Py_XNewRef(name);
        self->flags = flags;
        self->signature = (struct signature){"", Py_XNewRef(keyword_roles), has_root, has_reduce_op};
        memcpy(self->signature.roles, roles, strnlen(roles, MAX_ROLES));
        PyObject *method = as_pybind_method(self);
        Py_DECREF(self);
        return method;
    }
    return PyErr_Format(PyExc_ValueError, "cannot make a tap of kind %s from these arguments", kind);
}
