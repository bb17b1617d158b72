/* Unfinished operations. They stay outside the ring, each with a weak reference to its Work. */
#include "agent.h"

#include <pthread.h>

static bool work_is_alive(int slot) {
    return ((PyWeakReference *)state.works[slot].weak)->wr_object == state.works[slot].work;
}

static bool is_this_threads(int slot) { return journal->tap_open[slot].thread == (uint64_t)pthread_self(); }

static void note_return(struct op *op, uint64_t at_ns) {
    op->returned_ns = at_ns;
    if (persistent.last_op_id - op->id < RECENT_CALLS) state.calls[op->id % RECENT_CALLS].returned_ns = at_ns;
}

HOT void close_op(int slot, uint32_t flags) {
    struct op *op = &journal->tap_open[slot];
    if (flags & (OP_FINISHED | OP_FAILED)) op->finished_ns = now_ns();
    if (is_awaited_at_once(slot)) note_return(op, op->finished_ns);
    op->flags = (op->flags & ~(uint32_t)OP_BLOCKING) | flags;
    op_append(journal->tap_ring, TAP_RING_SLOTS, &journal->header.tap_closed, op);
    PUBLISH(op->id, 0);
    journal->header.tap_events++;
    state.awaited_at_once -= is_awaited_at_once(slot);
    state.works[slot].work = NULL;
    Py_CLEAR(state.works[slot].weak);
}

/* An exception can come between a call and its wait. That shows when the thread makes its next call. */
static COLD void close_abandoned(void) {
    for (int slot = 0, used = tap_slots_in_use(); slot < used; slot++)
        if (is_awaited_at_once(slot) && is_this_threads(slot)) close_op(slot, OP_UNTRACKED);
}

static int vacant_slot(void) {
    int oldest = -1;
    for (int slot = 0; slot < TAP_OPEN_SLOTS; slot++) {
        struct op *op = &journal->tap_open[slot];
        if (op->id && state.works[slot].weak && !work_is_alive(slot)) close_op(slot, OP_UNTRACKED);
        if (!op->id) return slot;
        if (!(op->flags & OP_BLOCKING) && (oldest < 0 || op->id < journal->tap_open[oldest].id)) oldest = slot;
    }
    if (oldest >= 0) close_op(oldest, OP_UNTRACKED);
    return oldest;
}

HOT int open_op(struct op *op) {
    if (state.awaited_at_once) close_abandoned();
    int slot = vacant_slot();
    if (slot < 0) { /* a thread is blocked in every slot */
        record_loss(LOST_OPERATIONS);
        return -1;
    }
    if ((uint32_t)slot >= journal->header.tap_open_limit) journal->header.tap_open_limit = (uint32_t)slot + 1;
    op->id = persistent.last_op_id + 1;
    op->entered_ns = now_ns();
    state.calls[op->id % RECENT_CALLS] = (struct recent_call){op->thread, op->entered_ns, UINT64_MAX};
    PUBLISH(persistent.last_op_id, op->id);
    op_publish(&journal->tap_open[slot], op);
    journal->header.tap_events++;
    return slot;
}

HOT struct op *op_returned(int slot, uint64_t id) {
    struct op *op = op_if_open(slot, id);
    if (op) note_return(op, now_ns());
    return op;
}

HOT void attach_work(int slot, PyObject *work) {
    uint64_t id = journal->tap_open[slot].id;
    PyObject *weak = work == Py_None ? NULL : PyWeakref_NewRef(work, NULL);
    if (!weak) PyErr_Clear();
    if (journal->tap_open[slot].id != id) { /* a collection ran, and other threads with it */
        Py_XDECREF(weak);
    } else if (weak) {
        state.works[slot].work = work;
        Py_XSETREF(state.works[slot].weak, weak);
    } else { /* a synchronous call on a device returns no Work */
        close_op(slot, OP_AWAITED | OP_UNTRACKED);
    }
}

void block_batch(uint32_t batch, bool blocks) {
    for (struct op *op = journal->tap_open, *end = op + tap_slots_in_use(); op < end; op++)
        if (op->id && op->batch == batch)
            PUBLISH(op->flags, blocks ? op->flags | OP_BLOCKING : op->flags & ~(uint32_t)OP_BLOCKING);
    journal->header.tap_events++;
}

void attach_batch(uint32_t batch, PyObject *work) {
    for (int slot = 0, used = tap_slots_in_use(); slot < used; slot++)
        if (journal->tap_open[slot].id && journal->tap_open[slot].batch == batch) attach_work(slot, work);
}

HOT int next_slot_of_work(PyObject *work, int after) {
    if (!journal_is_grown()) return -1;
    for (int slot = after + 1, used = tap_slots_in_use(); slot < used; slot++)
        if (state.works[slot].work == work && (state.works[slot].weak ? work_is_alive(slot) : is_this_threads(slot)))
            return slot;
    return -1;
}

static bool was_in_call(uint64_t id, uint64_t thread, uint64_t at_ns) {
    const struct recent_call *call = &state.calls[id % RECENT_CALLS];
    return call->thread == thread && call->entered_ns <= at_ns && at_ns <= call->returned_ns;
}

/* This only saves the recorder copy some reading, so a wrong answer in a race loses only detail. */
bool was_tapped(uint64_t thread, uint64_t at_ns) {
    if (was_in_call(++state.recorder.last_call, thread, at_ns)) return true; /* most calls make one entry */
    uint64_t high = OBSERVE(persistent.last_op_id), low = high >= RECENT_CALLS ? high - RECENT_CALLS + 1 : 1;
    if (!high) return false;
    while (low < high) {
        uint64_t middle = (low + high + 1) / 2;
        if (state.calls[middle % RECENT_CALLS].entered_ns <= at_ns) low = middle;
        else high = middle - 1;
    }
    return was_in_call(state.recorder.last_call = low, thread, at_ns);
}
