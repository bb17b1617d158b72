/* hangdoctor.agent._core: what Python may ask of the C core. _core.pyi has the signatures. */
#include "agent.h"

#include <pthread.h>

struct callbacks callbacks;
struct intern_table python_texts;
HOT_DATA unsigned journal_epoch;

int absorb_error(void) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    if (callbacks.report_error) Py_XDECREF(PyObject_CallOneArg(callbacks.report_error, error));
    bool raised_again = PyErr_Occurred() == (PyObject *)Py_TYPE(error);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    if (raised_again || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))) return -1;
    PyErr_Clear();
    return 0;
}

uint32_t intern_string(PyObject *string) {
    Py_ssize_t size;
    const char *bytes = PyUnicode_AsUTF8AndSize(string, &size);
    if (!bytes) PyErr_Clear();
    return bytes && size ? intern_text(&python_texts, bytes, (size_t)size) : 0;
}

static PyObject *none_or_errno(int error) {
    if (!error) Py_RETURN_NONE;
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static void abandon_journal(void) {
    journal_abandon();
    journal_epoch++;
}

static void record_exit(int status, void *unused) {
    (void)unused;
    if (!journal_is_open()) return;
    if (journal_is_grown()) mirror_sync();
    journal->header.exit_status = status & 0xff;
    PUBLISH(journal->header.exit_ns, now_ns());
}

#define FUNCTION(name) static PyObject *core_##name(PyObject *Py_UNUSED(module), PyObject *args)

FUNCTION(configure) {
    struct callbacks given;
    if (!PyArg_ParseTuple(args, "OOOOO", &given.resolve_group, &given.is_library, &given.name_thread,
                          &given.note_exception, &given.report_error))
        return NULL;
    Py_INCREF(args); /* keeps them for the life of the process */
    callbacks = given;
    Py_RETURN_NONE;
}

FUNCTION(open) {
    int fd;
    if (!PyArg_ParseTuple(args, "i", &fd)) return NULL;
    if (journal_is_open() || !callbacks.report_error) return none_or_errno(EINVAL);
    if (journal_epoch++) { /* a forked child: what the caches hold is the parent's */
        memset(&python_texts, 0, sizeof python_texts);
        forget_sites();
        forget_marks();
        forget_dtypes();
        forget_open_ops();
        forget_groups();
        forget_driver();
        forget_graphs();
        pulse_forget();
        mirror_forget();
    } else {
        pthread_atfork(NULL, NULL, abandon_journal);
#ifdef __GLIBC__
        on_exit(record_exit, NULL);
#endif
    }
    return none_or_errno(journal_open(fd));
}

FUNCTION(grow) {
    int fd;
    if (!PyArg_ParseTuple(args, "i", &fd)) return NULL;
    int error = journal_is_open() ? journal_grow(fd) : EINVAL;
    if (!error) publish_spans(); /* a forked child may be in one already */
    return none_or_errno(error);
}

FUNCTION(start_pulse) {
    int alarm_signal, stacks_fd;
    if (!PyArg_ParseTuple(args, "ii", &alarm_signal, &stacks_fd)) return NULL;
    return none_or_errno(journal_is_open() ? pulse_start(alarm_signal, stacks_fd) : EINVAL);
}

FUNCTION(wait_for_question) {
    unsigned question;
    if (!PyArg_ParseTuple(args, "I", &question)) return NULL;
    if (!journal_is_open()) return none_or_errno(EINVAL);
    PUBLISH(journal->header.answered, question);
    Py_BEGIN_ALLOW_THREADS
    question = pulse_wait_for_question(question);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("II", question, journal->control.wanted);
}

FUNCTION(post) {
    unsigned board;
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "Is#", &board, &bytes, &size)) return NULL;
    return PyLong_FromUnsignedLongLong(journal_post(board, bytes, (size_t)size) ? journal->header.posted[board] : 0);
}

FUNCTION(intern) {
    PyObject *text;
    if (!PyArg_ParseTuple(args, "U", &text)) return NULL;
    return PyLong_FromUnsignedLong(journal_is_grown() ? intern_string(text) : 0);
}

FUNCTION(site) {
    (void)args;
    uint32_t site = 0, digest;
    if (site_of(NULL, &site, &digest)) return NULL;
    return PyLong_FromUnsignedLong(site);
}

FUNCTION(add_group) {
    unsigned flags, members;
    unsigned long long created_ns;
    const char *name, *description;
    if (!PyArg_ParseTuple(args, "IKsIs", &flags, &created_ns, &name, &members, &description)) return NULL;
    return PyLong_FromLong(journal_is_grown() ? group_add(flags, created_ns, name, members, description) : -1);
}

FUNCTION(close_group) {
    unsigned slot;
    if (!PyArg_ParseTuple(args, "I", &slot)) return NULL;
    if (journal_is_grown() && slot < GROUP_SLOTS) PUBLISH(journal->groups[slot].closed_ns, now_ns());
    Py_RETURN_NONE;
}

FUNCTION(group_serial) {
    unsigned slot;
    if (!PyArg_ParseTuple(args, "I", &slot)) return NULL;
    return PyLong_FromUnsignedLong(journal_is_grown() && slot < GROUP_SLOTS ? journal->groups[slot].serial : 0);
}

FUNCTION(set_backend_counter) {
    unsigned slot;
    unsigned long long counter;
    if (!PyArg_ParseTuple(args, "IK", &slot, &counter)) return NULL;
    if (journal_is_grown() && slot < GROUP_SLOTS) note_backend_counter((int)slot, counter);
    Py_RETURN_NONE;
}

FUNCTION(record_exit) {
    int status;
    if (!PyArg_ParseTuple(args, "i", &status)) return NULL;
    record_exit(status, NULL);
    Py_RETURN_NONE;
}

FUNCTION(mirror_is_live) {
    (void)args;
    return PyBool_FromLong(journal_is_open() && journal->header.mirror_state == MIRROR_LIVE);
}

FUNCTION(peek) {
    unsigned long long address;
    unsigned char size;
    char bytes[UCHAR_MAX];
    if (!PyArg_ParseTuple(args, "Kb", &address, &size)) return NULL;
    return PyBytes_FromStringAndSize(bytes, peek(address, bytes, size) ? size : 0);
}

#define ENTRY(name) {#name, core_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    ENTRY(configure), ENTRY(open), ENTRY(grow), ENTRY(start_pulse), ENTRY(wait_for_question), ENTRY(post),
    ENTRY(intern), ENTRY(site), ENTRY(add_group), ENTRY(close_group), ENTRY(set_backend_counter),
    ENTRY(group_serial), ENTRY(record_exit), ENTRY(mirror_is_live), ENTRY(peek),
    {"span", make_span, METH_O, NULL}, {"note", post_plain_note, METH_O, NULL},
    {"progress", (PyCFunction)(void (*)(void))report_progress, METH_FASTCALL, NULL},
    {"requests", report_requests, METH_VARARGS, NULL},
    {"loop_lag", report_loop_lag, METH_VARARGS, NULL}, {"forget_pending", forget_pending, METH_NOARGS, NULL},
    {"enter", enter_foreign, METH_VARARGS, NULL}, {"leave", leave_foreign, METH_VARARGS, NULL},
    {"wait", wait_foreign, METH_VARARGS, NULL},
    {"distrust_foreign", distrust_foreign, METH_NOARGS, NULL}, {"set_method", set_method, METH_VARARGS, NULL},
    {"follow_cuda", follow_cuda, METH_VARARGS, NULL}, {"mark_step", mark_step, METH_NOARGS, NULL},
    {"set_capture", set_capture, METH_O, NULL}, {"count_captured", count_captured, METH_VARARGS, NULL},
    {"begin_replay", (PyCFunction)(void (*)(void))begin_replay, METH_FASTCALL | METH_KEYWORDS, NULL},
    {"end_replay", end_replay, METH_VARARGS, NULL},
    {"know_tensors", know_tensors, METH_VARARGS, NULL}, {"know_options", know_options, METH_VARARGS, NULL},
    {"dump_stacks", dump_stacks, METH_VARARGS, NULL},
    {"handled_filter", make_handled_filter, METH_O, NULL},
    {"tap", make_tap, METH_VARARGS, NULL}, {"hook", make_hook, METH_VARARGS, NULL}, {0}};

PyMODINIT_FUNC PyInit__core(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "hangdoctor.agent._core", .m_size = -1,
                                     .m_methods = functions};
    if (wrapper_init() || PyType_Ready(&span_type) || tap_init() || arguments_init()) return NULL;
    return PyModule_Create(&definition);
}
