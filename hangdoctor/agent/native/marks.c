/* Phases and notes, which a job makes at every step. They are posted as JSON that is written here, for speed. */
#include "agent.h"

#include <math.h>
#include <pthread.h>

#define SHOWN_SPANS 10
#define MAX_WORKERS 1024
#define MAX_TEXT 64
#define NUMBER_ROOM 32

struct json { size_t size; bool overflowed; char bytes[sizeof journal->phases[0]]; };

static void add_bytes(struct json *json, const char *bytes, size_t size) {
    json->overflowed |= json->size + size > sizeof json->bytes;
    if (json->overflowed) return;
    memcpy(json->bytes + json->size, bytes, size);
    json->size += size;
}

#define ADD(json, literal) add_bytes(json, literal, sizeof literal - 1)

static void begin(struct json *json) { json->size = json->overflowed = 0; }

static void add_number(struct json *json, uint64_t number) {
    char digits[NUMBER_ROOM], *first = digits + sizeof digits;
    do *--first = (char)('0' + number % 10);
    while (number /= 10);
    add_bytes(json, first, (size_t)(digits + sizeof digits - first));
}

static bool post(unsigned board, const struct json *json) {
    return !json->overflowed && journal_post(board, json->bytes, json->size);
}

/* An open span is in the list, which holds a reference to it. */
struct span { PyObject_HEAD PyObject *facts; struct span *earlier, *later; uint64_t thread, since_ns; bool is_open; };

HOT_DATA static struct span *newest;
HOT_DATA static size_t worker_count;
HOT_DATA static uint64_t last_worker;
static uint64_t workers[MAX_WORKERS]; /* the threads that have reported work */

static bool is_worker(uint64_t thread) {
    if (thread == last_worker) return true;
    for (size_t i = 0; i < worker_count; i++)
        if (workers[i] == thread) return true;
    return false;
}

static void add_span(struct json *json, const struct span *span) {
    ADD(json, "{");
    add_bytes(json, PyBytes_AS_STRING(span->facts), (size_t)PyBytes_GET_SIZE(span->facts));
    ADD(json, ",\"thread\":");
    add_number(json, span->thread);
    ADD(json, ",\"since_ns\":");
    add_number(json, span->since_ns);
    if (worker_count && worker_count < MAX_WORKERS && !is_worker(span->thread)) ADD(json, ",\"aside\":true");
    ADD(json, "}");
}

/* The newest that fit. */
void publish_spans(void) {
    struct json json;
    struct span *first = newest;
    for (int shown = 1; first && first->earlier && shown < SHOWN_SPANS; shown++) first = first->earlier;
    for (;; first = first->later) {
        begin(&json);
        ADD(&json, "[");
        for (struct span *span = first; span; span = span->later) {
            add_span(&json, span);
            if (span->later) ADD(&json, ",");
        }
        ADD(&json, "]");
        if (post(BOARD_PHASES, &json) || !first) return;
    }
}

void credit_thread(void) {
    uint64_t thread = (uint64_t)pthread_self();
    bool is_new = !is_worker(thread) && worker_count < MAX_WORKERS;
    if (is_new) workers[worker_count++] = thread;
    last_worker = thread;
    if (is_new && newest) publish_spans();
}

static void close_span(struct span *span) {
    if (!span->is_open) return;
    if (span->earlier) span->earlier->later = span->later;
    *(span->later ? &span->later->earlier : &newest) = span->earlier;
    span->is_open = false;
    Py_DECREF(span);
}

void forget_marks(void) {
    while (newest) close_span(newest);
    worker_count = last_worker = 0;
}

static PyObject *span_enter(struct span *span, PyObject *Py_UNUSED(args)) {
    span->thread = (uint64_t)pthread_self();
    span->since_ns = now_ns();
    if (!span->is_open) {
        Py_INCREF(span);
        span->is_open = true, span->earlier = newest, span->later = NULL;
        if (newest) newest->later = span;
        newest = span;
    }
    publish_spans();
    Py_RETURN_NONE;
}

static PyObject *span_exit(struct span *span, PyObject *const *Py_UNUSED(args), Py_ssize_t Py_UNUSED(count)) {
    mark(MARKER_STEP, 0, -1);
    close_span(span);
    publish_spans();
    Py_RETURN_NONE;
}

/* A copy may land in a process that has no agent. */
static PyObject *span_reduce(PyObject *Py_UNUSED(span), PyObject *Py_UNUSED(args)) {
    PyObject *contextlib = PyImport_ImportModule("contextlib");
    PyObject *nothing = contextlib ? PyObject_GetAttrString(contextlib, "nullcontext") : NULL;
    Py_XDECREF(contextlib);
    return nothing ? Py_BuildValue("N()", nothing) : NULL;
}

static void span_dealloc(struct span *span) {
    Py_DECREF(span->facts);
    PyObject_Free(span);
}

PyTypeObject span_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "hangdoctor.Span",
    .tp_basicsize = sizeof(struct span),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)span_dealloc,
    .tp_methods = (PyMethodDef[]){{"__enter__", (PyCFunction)span_enter, METH_NOARGS, NULL},
                                  {"__reduce__", span_reduce, METH_NOARGS, NULL},
                                  {"__exit__", (PyCFunction)(void (*)(void))span_exit, METH_FASTCALL, NULL}, {0}},
};

PyObject *make_span(PyObject *Py_UNUSED(module), PyObject *facts) {
    if (!PyBytes_Check(facts)) return PyErr_Format(PyExc_TypeError, "a span's facts are bytes");
    struct span *span = PyObject_New(struct span, &span_type);
    if (span) span->facts = Py_NewRef(facts), span->is_open = false;
    return (PyObject *)span;
}

/* Only what needs neither escaping nor cutting. */
static bool add_plain_text(struct json *json, PyObject *text) {
    if (!PyUnicode_CheckExact(text) || !PyUnicode_IS_COMPACT_ASCII(text) || PyUnicode_GET_LENGTH(text) > MAX_TEXT) return false;
    const char *bytes = PyUnicode_DATA(text);
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); i++)
        if (bytes[i] < ' ' || bytes[i] == '"' || bytes[i] == '\\') return false;
    ADD(json, "\"");
    add_bytes(json, bytes, (size_t)PyUnicode_GET_LENGTH(text));
    ADD(json, "\"");
    return true;
}

static bool add_plain_float(struct json *json, double number) {
    char *text = fabs(number) < (double)MAX_COUNT ? PyOS_double_to_string(number, 'r', 0, Py_DTSF_ADD_DOT_0, NULL) : NULL;
    if (!text) return PyErr_Clear(), false;
    add_bytes(json, text, strlen(text));
    PyMem_Free(text);
    return true;
}

static bool add_plain_value(struct json *json, PyObject *value) {
    int64_t count;
    if (read_plain_count(value, &count)) {
        if (count < 0) ADD(json, "-");
        add_number(json, (uint64_t)llabs(count));
    } else if (value == Py_None || PyBool_Check(value)) {
        const char *word = value == Py_None ? "null" : value == Py_True ? "true" : "false";
        add_bytes(json, word, strlen(word));
    } else {
        return PyFloat_CheckExact(value) ? add_plain_float(json, PyFloat_AS_DOUBLE(value)) : add_plain_text(json, value);
    }
    return true;
}

PyObject *post_plain_note(PyObject *Py_UNUSED(module), PyObject *facts) {
    if (!journal_is_grown() || !PyDict_Check(facts)) Py_RETURN_FALSE;
    uint32_t site = 0, digest;
    if (site_of(NULL, &site, &digest)) return NULL; /* first, as it may run Python */
    struct json json;
    begin(&json);
    ADD(&json, "{\"at_ns\":");
    add_number(&json, now_ns());
    ADD(&json, ",\"site\":");
    add_number(&json, site);
    ADD(&json, ",\"facts\":{");
    PyObject *name, *value;
    for (Py_ssize_t at = 0, count = 0; PyDict_Next(facts, &at, &name, &value); count++) {
        if (count) ADD(&json, ",");
        if (!add_plain_text(&json, name)) Py_RETURN_FALSE;
        ADD(&json, ":");
        if (!add_plain_value(&json, value)) Py_RETURN_FALSE;
    }
    ADD(&json, "}}");
    return Py_NewRef(post(BOARD_NOTES, &json) ? Py_True : Py_False);
}
