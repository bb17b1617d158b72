/* Taps on the methods of Work: they show when a thread waits for an operation, and when that has finished. */
#include "agent.h"

#define FOR_EACH_SLOT(slot, work)                                                                                      \
    for (int slot = next_slot_of_work(work, -1); slot >= 0; slot = next_slot_of_work(work, slot))

static bool is_on_device(const struct op *op) {
    for (uint32_t step = 0; step < GROUPS_SLOTS; step++) {
        const struct group *group = &journal->groups[state.last_waited_group];
        if (group->serial == op->group) return group->flags & GROUP_ON_DEVICE;
        state.last_waited_group = (state.last_waited_group + 1) % GROUPS_SLOTS;
    }
    return true;
}

HOT void begin_wait(PyObject *work) {
    FOR_EACH_SLOT(slot, work) {
        struct op *op = &journal->tap_open[slot];
        if (!is_awaited_at_once(slot)) op->waited_ns = now_ns();
        PUBLISH(op->flags, op->flags | OP_BLOCKING);
        journal->header.tap_events++;
    }
}

/* On a device, a wait only orders streams: it says nothing of the operation's end. */
HOT void end_wait(PyObject *work, bool failed) {
    FOR_EACH_SLOT(slot, work) {
        if (failed || !is_on_device(&journal->tap_open[slot])) close_op(slot, failed ? OP_FAILED : OP_FINISHED);
        else if (record_op_event(slot, CUDA_EVENT_WAIT, -1)) close_op(slot, OP_AWAITED | OP_UNTRACKED);
    }
}

HOT PyObject *call_wait(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *keywords) {
    PyObject *work = PyVectorcall_NARGS(flagged) ? args[0] : Py_None;
    if (work != Py_None) state.waited_type = Py_TYPE(work);
    begin_wait(work);
    PyObject *result = call_original((struct wrapper *)callable, args, flagged, keywords);
    end_wait(work, !result);
    return result;
}

PyObject *call_poll(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *keywords) {
    PyObject *result = call_original((struct wrapper *)callable, args, flagged, keywords);
    if (result == Py_True)
        FOR_EACH_SLOT(slot, args[0]) close_op(slot, OP_FINISHED);
    return result;
}

PyObject *call_future(PyObject *callable, PyObject *const *args, size_t flagged, PyObject *keywords) {
    PyObject *result = call_original((struct wrapper *)callable, args, flagged, keywords);
    if (result && PyVectorcall_NARGS(flagged))
        FOR_EACH_SLOT(slot, args[0]) close_op(slot, OP_AWAITED | OP_UNTRACKED);
    return result;
}
