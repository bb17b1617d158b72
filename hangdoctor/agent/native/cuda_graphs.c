/* CUDA graphs. A captured operation takes no position; each replay takes one for every operation of its graph. */
#include "agent.h"

static void add_graph_counts(int slot, uint64_t replayed, uint64_t captured) {
    struct group *group = &journal->groups[slot];
    struct graph_log *log = &state.graphs;
    if (log->counts[slot].serial != group->serial) log->counts[slot] = (struct graph_counts){.serial = group->serial};
    log->changes[log->change_count % GRAPH_LOG_SLOTS].at_ns = now_ns();
    log->changes[log->change_count % GRAPH_LOG_SLOTS].before = log->counts[slot];
    PUBLISH(log->change_count, log->change_count + 1);
    PUBLISH(log->counts[slot].replayed, log->counts[slot].replayed + replayed);
    PUBLISH(log->counts[slot].captured, log->counts[slot].captured + captured);
    PUBLISH(group->flags, group->flags | GROUP_IN_GRAPHS);
    group->shift += captured - replayed;
    group->issued += replayed;
}

uint64_t position_with_graphs(const struct group *group, uint64_t recorded, uint64_t at_ns, bool counts_captured) {
    if (!(OBSERVE(group->flags) & GROUP_IN_GRAPHS)) return recorded;
    const struct graph_log *log = &state.graphs;
    const struct graph_counts *now = &log->counts[group - journal->groups];
    struct graph_counts then = {group->serial, OBSERVE(now->replayed), OBSERVE(now->captured)};
    uint64_t newest = OBSERVE(log->change_count), at = newest;
    for (; at && log->changes[(at - 1) % GRAPH_LOG_SLOTS].at_ns > at_ns; at--) {
        if (newest - at > GRAPH_LOG_SLOTS / 2) return 0;
        if (log->changes[(at - 1) % GRAPH_LOG_SLOTS].before.serial == group->serial)
            then = log->changes[(at - 1) % GRAPH_LOG_SLOTS].before;
    }
    return recorded + then.replayed - (counts_captured ? then.captured : 0);
}

bool was_capturing(uint64_t at_ns) {
    const struct graph_log *log = &state.graphs;
    uint64_t newest = OBSERVE(log->capture_count);
    for (uint64_t at = newest; at && newest - at < GRAPH_LOG_SLOTS; at--)
        if (log->captures[(at - 1) % GRAPH_LOG_SLOTS].began_ns <= at_ns)
            return at_ns <= OBSERVE(log->captures[(at - 1) % GRAPH_LOG_SLOTS].ended_ns);
    return false;
}

PyObject *set_capture(PyObject *Py_UNUSED(module), PyObject *callback) {
    PyObject *previous = state.on_captured;
    if (!previous && callback != Py_None) {
        state.graphs.captures[state.graphs.capture_count % GRAPH_LOG_SLOTS].began_ns = now_ns();
        state.graphs.captures[state.graphs.capture_count % GRAPH_LOG_SLOTS].ended_ns = UINT64_MAX;
        PUBLISH(state.graphs.capture_count, state.graphs.capture_count + 1);
    } else if (previous && callback == Py_None) {
        PUBLISH(state.graphs.captures[(state.graphs.capture_count - 1) % GRAPH_LOG_SLOTS].ended_ns, now_ns());
    }
    PUBLISH(state.on_captured, callback == Py_None ? NULL : Py_NewRef(callback));
    Py_XDECREF(previous);
    Py_RETURN_NONE;
}

PyObject *count_captured(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned slot;
    unsigned long long steps;
    if (!PyArg_ParseTuple(args, "IK", &slot, &steps)) return NULL;
    if (journal_is_grown() && slot < GROUPS_SLOTS) add_graph_counts((int)slot, 0, steps);
    Py_RETURN_NONE;
}

int capture_op(int slot, const struct op *op) {
    struct group *group = &journal->groups[slot];
    struct current_stream current;
    if (!state.on_captured || !(group->flags & GROUP_ON_DEVICE)) return 0;
    bool runs_now = false;
    if (find_current_stream(&current)) {
        Py_BEGIN_ALLOW_THREADS
        runs_now = !is_capturing(current.handle);
        Py_END_ALLOW_THREADS
    }
    if (runs_now || !state.on_captured) {
        /* Its step of the counter would be taken for a captured one. */
        if (!(group->flags & GROUP_SELF_COUNTED)) group->flags |= GROUP_RACED;
        return 0;
    }
    PyObject *callback = Py_NewRef(state.on_captured);
    Py_ssize_t size = op->details_size <= INLINE_DETAILS ? op->details_size : 0;
    PyObject *done = PyObject_CallFunction(callback, "IiIIIIiiiy#", state.groups[slot].batch, slot, group->serial,
                                           op->name, op->site, op->flags, op->peer, op->tag, op->reduce_op,
                                           op->details, size);
    Py_DECREF(callback);
    Py_XDECREF(done);
    return !done && report_internal_error(LOST_OPERATIONS) ? -1 : 1;
}

/* A sequence is a group's collectives, or one of its links. Returns the first position that this replay takes, or 0. */
static uint64_t advance_sequence(PyObject *sequence) {
    int slot, peer, tag, taken;
    unsigned serial, link_name;
    PyObject *reference;
    if (!PyArg_ParseTuple(sequence, "iIIiiiO", &slot, &serial, &link_name, &peer, &tag, &taken, &reference)) return 0;
    if ((unsigned)slot >= GROUPS_SLOTS || journal->groups[slot].serial != serial) return 0;
    if (link_name) {
        uint64_t last = link_advance(serial, link_name, peer, tag, taken);
        return last ? last - (uint64_t)taken + 1 : 0;
    }
    PyObject *group = reference == Py_None ? Py_NewRef(Py_None) : PyObject_CallNoArgs(reference);
    if (group && group != Py_None) catch_up_with_backend(slot, group);
    Py_XDECREF(group);
    add_graph_counts(slot, (uint64_t)taken, 0);
    return journal->groups[slot].issued - (uint64_t)taken + 1;
}

/* `known` is [number, contents, sequences, replays, calls, templates], as torch/cuda_graphs.py made it. */
static int describe_replay(PyObject *known, uint64_t firsts[MAX_GRAPH_SEQUENCES], struct op *op) {
    static uint8_t scratch_details[MAX_DETAILS];
    PyObject *sequences = PyList_GET_ITEM(known, 2);
    Py_ssize_t used = Py_MIN(PyTuple_GET_SIZE(sequences), MAX_GRAPH_SEQUENCES);
    for (Py_ssize_t i = 0; i < used; i++)
        firsts[i] = PyErr_Occurred() ? 0 : advance_sequence(PyTuple_GET_ITEM(sequences, i));
    PyObject *replays = PyLong_FromLongLong(PyLong_AsLongLong(PyList_GET_ITEM(known, 3)) + 1);
    if (replays) PyList_SetItem(known, 3, replays);
    struct details details = details_begin(op, scratch_details);
    for (int item = 0; item < 4; item++)
        if (item != 2) details_add(&details, (uint64_t)PyLong_AsLongLong(PyList_GET_ITEM(known, item)));
    for (Py_ssize_t i = 0; i < used; i++) details_add(&details, firsts[i]);
    details_store(&details, op);
    return PyErr_Occurred() ? report_internal_error(LOST_OPERATIONS) : 0;
}

/* Each is logged as if it were called now, since a peer may make the same call outside a graph. */
static void log_replayed_calls(PyObject *known, const uint64_t firsts[MAX_GRAPH_SEQUENCES], uint64_t entered_ns) {
    PyObject *calls = PyList_GET_ITEM(known, 4);
    const char *templates = PyBytes_AS_STRING(PyList_GET_ITEM(known, 5));
    struct captured_call call;
    struct op op;
    for (Py_ssize_t at = 0; at < PyBytes_GET_SIZE(calls); at += sizeof call) {
        memcpy(&call, PyBytes_AS_STRING(calls) + at, sizeof call);
        if (!firsts[call.sequence]) continue; /* its group is gone */
        memcpy(&op, templates + call.template * sizeof op, sizeof op);
        op.seq = firsts[call.sequence] + call.among_sequence;
        op.entered_ns = entered_ns + call.among_captured; /* as journal/replays.py numbers them */
        if (op.batch) { /* it follows that position, and no operation of the history stands for it */
            op.seq--, op.entered_ns = entered_ns - 1;
            state.groups[call.group_slot].batched++;
        }
        log_collective((int)call.group_slot, &op, op.seq);
    }
}

PyObject *begin_replay(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                       PyObject *Py_UNUSED(keywords)) {
    struct op op = {.flags = OP_REPLAY | OP_BLOCKING, .peer = -1, .reduce_op = -1};
    struct call_site site;
    unsigned epoch = persistent.epoch;
    if (!count || !journal_is_grown()) Py_RETURN_NONE;
    if (site_of(NULL, &site) || describe_caller(&op)) return NULL;
    op.site = site.id;
    uint64_t firsts[MAX_GRAPH_SEQUENCES];
    PyObject *known = PyObject_GetAttrString(args[0], "_hangdoctor");
    if (!known) PyErr_Clear(); /* it was captured before the agent started */
    bool failed = known && describe_replay(known, firsts, &op);
    int slot = !failed && epoch == persistent.epoch ? open_op(&op) : -1;
    if (known && slot >= 0) log_replayed_calls(known, firsts, op.entered_ns);
    Py_XDECREF(known);
    if (failed) return NULL;
    if (slot < 0 || !record_op_event(slot, CUDA_EVENT_BEFORE, -1)) Py_RETURN_NONE;
    return Py_BuildValue("iK", slot, (unsigned long long)op.id);
}

PyObject *end_replay(PyObject *Py_UNUSED(module), PyObject *args) {
    int slot;
    unsigned long long id;
    PyObject *begun, *error;
    if (!PyArg_ParseTuple(args, "OO", &begun, &error)) return NULL;
    if (begun == Py_None) Py_RETURN_NONE;
    if (!PyArg_ParseTuple(begun, "iK", &slot, &id)) return NULL;
    if ((unsigned)slot >= TAP_OPEN_SLOTS || !op_returned(slot, id)) Py_RETURN_NONE;
    if (error != Py_None) close_op(slot, OP_FAILED);
    else if (record_op_event(slot, CUDA_EVENT_AFTER, -1)) close_op(slot, OP_AWAITED | OP_UNTRACKED);
    Py_RETURN_NONE;
}
