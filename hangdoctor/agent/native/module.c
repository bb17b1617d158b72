/* hangdoctor.agent._core: what Python may ask of the C core. _core.pyi has the signatures. */
#include "agent.h"

uint32_t intern_string(PyObject *string) {
    Py_ssize_t size;
    const char *bytes = PyUnicode_AsUTF8AndSize(string, &size);
    if (!bytes) PyErr_Clear();
    return bytes && size ? intern_text(&state.python_texts, bytes, (size_t)size) : 0;
}

#define FUNCTION(name) static PyObject *core_##name(PyObject *Py_UNUSED(module), PyObject *args)

FUNCTION(configure) {
    struct callbacks given;
    if (!PyArg_ParseTuple(args, "OOOOO", &given.resolve_group, &given.kind_of_code, &given.name_thread,
                          &given.note_exception, &given.report_error))
        return NULL;
    Py_INCREF(args); /* keeps them for the life of the process */
    persistent.callbacks = given;
    Py_RETURN_NONE;
}

FUNCTION(record_loss) {
    unsigned lost;
    if (!PyArg_ParseTuple(args, "I", &lost)) return NULL;
    record_loss(lost);
    Py_RETURN_NONE;
}

FUNCTION(post) {
    unsigned ring;
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "Is#", &ring, &bytes, &size)) return NULL;
    return PyLong_FromUnsignedLongLong(journal_post(ring, bytes, (size_t)size) ? *journal_posted(ring) : 0);
}

FUNCTION(intern) {
    PyObject *text;
    if (!PyArg_ParseTuple(args, "U", &text)) return NULL;
    uint32_t id = journal_is_grown() ? intern_string(text) : 0;
    if (!id && journal_is_grown()) record_loss(LOST_OPERATIONS);
    return PyLong_FromUnsignedLong(id);
}

FUNCTION(site) {
    (void)args;
    struct call_site site;
    if (site_of(NULL, &site)) return NULL;
    return PyLong_FromUnsignedLong(site.id);
}

FUNCTION(add_group) {
    unsigned flags, members;
    unsigned long long created_ns;
    const char *name, *description;
    struct group_place own = {0};
    if (!PyArg_ParseTuple(args, "IKsIs|(II)", &flags, &created_ns, &name, &members, &description, &own.rank, &own.size))
        return NULL;
    uint32_t serial = persistent.last_group_serial + 1;
    int slot = journal_is_grown() ? group_add(serial, flags, created_ns, name, members, description) : -1;
    if (slot >= 0) {
        persistent.last_group_serial = serial;
        journal->group_places[slot] = own;
        state.groups[slot].counter = (struct counter_function){0}; /* of the group that had this slot */
        state.groups[slot].batched = 0;
    } else if (journal_is_grown()) {
        record_loss(LOST_OPERATIONS);
    }
    return PyLong_FromLong(slot);
}

FUNCTION(close_group) {
    unsigned slot;
    if (!PyArg_ParseTuple(args, "I", &slot)) return NULL;
    if (journal_is_grown() && slot < GROUPS_SLOTS) PUBLISH(journal->groups[slot].closed_ns, now_ns());
    Py_RETURN_NONE;
}

FUNCTION(group_serial) {
    unsigned slot;
    if (!PyArg_ParseTuple(args, "I", &slot)) return NULL;
    return PyLong_FromUnsignedLong(journal_is_grown() && slot < GROUPS_SLOTS ? journal->groups[slot].serial : 0);
}

FUNCTION(set_backend_counter) {
    unsigned slot;
    unsigned long long counter;
    if (!PyArg_ParseTuple(args, "IK", &slot, &counter)) return NULL;
    if (journal_is_grown() && slot < GROUPS_SLOTS) note_backend_counter((int)slot, counter);
    Py_RETURN_NONE;
}

FUNCTION(recorder_copy_is_live) {
    (void)args;
    return PyBool_FromLong(journal_is_open() && journal->header.recorder_state == RECORDER_LIVE);
}

FUNCTION(peek) {
    unsigned long long address;
    unsigned char size;
    char bytes[UCHAR_MAX];
    if (!PyArg_ParseTuple(args, "Kb", &address, &size)) return NULL;
    return PyBytes_FromStringAndSize(bytes, peek(address, bytes, size) ? size : 0);
}

#define LOCAL(name) {#name, core_##name, METH_VARARGS, NULL}
#define ENTRY(name, function, convention) {name, (PyCFunction)(void (*)(void))function, convention, NULL}

static PyMethodDef module_functions[] = {
    LOCAL(configure),
    LOCAL(record_loss),
    LOCAL(post),
    LOCAL(intern),
    LOCAL(site),
    LOCAL(add_group),
    LOCAL(close_group),
    LOCAL(group_serial),
    LOCAL(set_backend_counter),
    LOCAL(recorder_copy_is_live),
    LOCAL(peek),
    ENTRY("open", open_journal, METH_VARARGS),
    ENTRY("grow", grow_journal, METH_VARARGS),
    ENTRY("record_exit", record_exit, METH_VARARGS),
    ENTRY("hold_failed_exit", hold_failed_exit, METH_VARARGS),
    ENTRY("start_heartbeat", start_heartbeat, METH_VARARGS),
    ENTRY("wait_for_request", wait_for_request, METH_VARARGS),
    ENTRY("dump_stacks", dump_stacks, METH_VARARGS),
    ENTRY("span", make_span, METH_O),
    ENTRY("note", post_plain_note, METH_O),
    ENTRY("progress", report_progress, METH_FASTCALL),
    ENTRY("repeat_progress", repeat_progress, METH_FASTCALL),
    ENTRY("requests", report_requests, METH_VARARGS),
    ENTRY("loop_lag", report_loop_lag, METH_VARARGS),
    ENTRY("forget_pending", forget_pending, METH_NOARGS),
    ENTRY("enter", enter_foreign, METH_VARARGS),
    ENTRY("leave", leave_foreign, METH_VARARGS),
    ENTRY("wait", wait_foreign, METH_VARARGS),
    ENTRY("invalidate_foreign_positions", invalidate_foreign_positions, METH_NOARGS),
    ENTRY("enable_cuda_events", enable_cuda_events, METH_VARARGS),
    ENTRY("record_step_event", record_step_event, METH_NOARGS),
    ENTRY("set_capture", set_capture, METH_O),
    ENTRY("count_captured", count_captured, METH_VARARGS),
    ENTRY("begin_replay", begin_replay, METH_FASTCALL | METH_KEYWORDS),
    ENTRY("end_replay", end_replay, METH_VARARGS),
    ENTRY("set_tensor_offsets", set_tensor_offsets, METH_VARARGS),
    ENTRY("set_tensor_access", set_tensor_access, METH_VARARGS),
    ENTRY("has_own_dispatch", check_own_dispatch, METH_O),
    ENTRY("set_options_offsets", set_options_offsets, METH_VARARGS),
    ENTRY("find_symbol", find_symbol, METH_VARARGS),
    ENTRY("set_counter_function", set_counter_function, METH_VARARGS),
    ENTRY("handled_filter", make_handled_filter, METH_O),
    ENTRY("tap", make_tap, METH_VARARGS),
    ENTRY("hook", make_hook, METH_VARARGS),
    ENTRY("method_hook", make_method_hook, METH_VARARGS),
    ENTRY("stand_in", make_stand_in, METH_VARARGS),
    ENTRY("set_method", set_method, METH_VARARGS),
    {0},
};

static int intern_names(void) {
#define INTERN(field, text) &&(persistent.names.field = PyUnicode_InternFromString(text))
    return true ATTRIBUTE_NAMES(INTERN) ? 0 : -1;
}

static PyModuleDef module_definition = {PyModuleDef_HEAD_INIT, .m_name = "hangdoctor.agent._core", .m_size = -1,
                                        .m_methods = module_functions};

PyMODINIT_FUNC PyInit__core(void) {
    if (wrapper_init() || PyType_Ready(&span_type) || intern_names()) return NULL;
    return PyModule_Create(&module_definition);
}
