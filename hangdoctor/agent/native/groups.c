/* Finds a process group's slot in the journal. */
#include "agent.h"

static bool still_known(const struct known_group *known, PyObject *group) {
    return known->group == group && ((PyWeakReference *)known->weak)->wr_object == group &&
           journal->groups[known->slots[0]].serial == known->serials[0] &&
           journal->groups[known->slots[1]].serial == known->serials[1];
}

static COLD bool learn_group(struct known_group *known, PyObject *group) {
    int slots[2] = {-1, -1};
    PyObject *answer = PyObject_CallOneArg(persistent.callbacks.resolve_group, group);
    bool resolved = answer && PyArg_ParseTuple(answer, "ii", &slots[0], &slots[1]);
    Py_XDECREF(answer);
    if (!resolved || !journal_is_grown() || (unsigned)slots[0] >= GROUPS_SLOTS || (unsigned)slots[1] >= GROUPS_SLOTS)
        return false;
    PyObject *weak = PyWeakref_NewRef(group, NULL), *previous = known->weak;
    if (!weak) return false;
    *known = (struct known_group){
        group, weak, {slots[0], slots[1]}, {journal->groups[slots[0]].serial, journal->groups[slots[1]].serial}};
    state.last_group = *known;
    Py_XDECREF(previous);
    return true;
}

/* A group with two backends keeps two histories. Returns -1 if unknown, perhaps with an error set. */
HOT int find_group_slot(PyObject *group, PyObject *tensor) {
    struct known_group *known = &state.last_group;
    if (!still_known(known, group)) {
        known = &state.known_groups[hash_word(HASH_SEED, (uintptr_t)group) % KNOWN_GROUPS];
        if (!still_known(known, group) && !learn_group(known, group)) return -1;
        state.last_group = *known;
    }
    int primary = known->slots[0], host = known->slots[1];
    if (primary == host || !tensor) return primary;
    int is_on_host = is_host_tensor(tensor);
    return is_on_host < 0 ? -1 : is_on_host ? host : primary;
}
