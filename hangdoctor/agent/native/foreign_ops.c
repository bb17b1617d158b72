/* Communication that bypasses torch.distributed. A plugin reports each start and end. */
#include "agent.h"

static bool is_group_slot(int slot) { return journal_is_grown() && slot >= 0 && slot < groups_in_use(); }

PyObject *enter_foreign(PyObject *Py_UNUSED(module), PyObject *args) {
    int group_slot;
    PyObject *name, *peer, *tag, *tensor, *frame;
    struct op op = {.peer = -1, .reduce_op = -1};
    if (!PyArg_ParseTuple(args, "iUIOOOO!", &group_slot, &name, &op.flags, &peer, &tag, &tensor, &PyFrame_Type, &frame))
        return NULL;
    if (!is_group_slot(group_slot)) Py_RETURN_NONE;
    if (tensor != Py_None && is_traced_tensor(tensor)) Py_RETURN_NONE;
    struct arguments found = {.inputs = tensor};
    struct call_site site;
    unsigned epoch = persistent.epoch;
    if (read_peer_or_tag(peer, &op.peer) || read_peer_or_tag(tag, &op.tag)) return NULL;
    if (!(op.name = intern_string(name))) record_loss(LOST_OPERATIONS);
    op.flags |= OP_BLOCKING;
    if (tensor != Py_None && store_shapes(&found, &op)) return NULL;
    if (site_of((PyFrameObject *)frame, &site) || describe_caller(&op)) return NULL;
    op.site = site.id;
    struct group *group = &journal->groups[group_slot];
    int device = group->flags & GROUP_ON_DEVICE ? device_of(tensor) : -1;
    int captured = PyErr_Occurred() ? -1 : capture_op(group_slot, &op);
    if (captured || epoch != persistent.epoch) return captured < 0 ? NULL : Py_NewRef(Py_None);
    op.group = group->serial;
    op.seq = op.flags & OP_P2P ? link_advance(op.group, op.name, op.peer, op.tag, 1) : group->issued + 1;
    int slot = open_op(&op);
    if (!(op.flags & OP_P2P)) group->issued = op.seq;
    if (!(op.flags & (OP_P2P | OP_MESSAGE))) {
        group_digest_add(group, op.seq, site.digest);
        log_collective(group_slot, &op, op.seq);
    }
    if (slot >= 0 && group->flags & GROUP_ON_DEVICE && !(op.flags & OP_NO_EVENTS))
        record_op_event(slot, CUDA_EVENT_BEFORE, device);
    return slot < 0 ? Py_NewRef(Py_None) : Py_BuildValue("iiK", group_slot, slot, (unsigned long long)op.id);
}

PyObject *leave_foreign(PyObject *Py_UNUSED(module), PyObject *args) {
    int group_slot, slot, failed;
    unsigned long long id;
    PyObject *work;
    if (!PyArg_ParseTuple(args, "(iiK)pO", &group_slot, &slot, &id, &failed, &work)) return NULL;
    struct op *op = is_group_slot(group_slot) && (unsigned)slot < TAP_OPEN_SLOTS ? op_returned(slot, id) : NULL;
    if (!op) Py_RETURN_NONE;
    struct group *group = &journal->groups[group_slot];
    if (failed && op->flags & OP_MESSAGE) op->seq = 0, group->issued--; /* a poll that timed out took no message */
    if (failed || (work == Py_None && !(group->flags & GROUP_ON_DEVICE))) {
        close_op(slot, failed ? OP_FAILED : OP_FINISHED);
    } else if (work != Py_None || record_op_event(slot, CUDA_EVENT_AFTER, -1)) {
        op->flags &= ~(uint32_t)OP_BLOCKING;
        attach_work(slot, work);
    }
    Py_RETURN_NONE;
}

PyObject *wait_foreign(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *work, *failed;
    if (!PyArg_ParseTuple(args, "OO", &work, &failed)) return NULL;
    if (failed == Py_None) begin_wait(work);
    else end_wait(work, failed == Py_True);
    Py_RETURN_NONE;
}

PyObject *invalidate_foreign_positions(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    for (int slot = 0; is_group_slot(slot); slot++)
        if (journal->groups[slot].flags & GROUP_FOREIGN) journal->groups[slot].flags |= GROUP_RACED;
    Py_RETURN_NONE;
}
