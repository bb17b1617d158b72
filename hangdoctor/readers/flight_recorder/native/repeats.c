/* Takes the entries that repeat an earlier one out of a Flight Recorder pickle, so that Python need not build them.
   It only steps over opcodes. Python's unpickler reads and checks what is left. See ../_repeats.py. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#define MAX_KEYS 16
#define MAX_MARKS 16
#define NO_KEY 0xff
#define ENTRIES_KEY 0xfe

enum level { IN_DUMP = 1, IN_ENTRIES, IN_ENTRY }; /* the number of open marks */
enum kind { UNKNOWN, PLAIN, INTEGER, FLOAT, TEXT, PUT, GET, MARK, TO_MARK, STOP };

/* Those of plain data in protocol 2. For a text or a long integer, the argument is the length of what follows. */
static const struct opcode {
    uint8_t kind, argument_size;
    int8_t pushed;
    bool has_length;
} opcodes[256] = {
    [0x80] = {PLAIN, 1, 0, false},  ['.'] = {STOP, 0, 0, false},    ['N'] = {PLAIN, 0, 1, false},
    [0x88] = {PLAIN, 0, 1, false},  [0x89] = {PLAIN, 0, 1, false},  ['K'] = {INTEGER, 1, 1, false},
    ['M'] = {INTEGER, 2, 1, false}, ['J'] = {INTEGER, 4, 1, false}, [0x8a] = {INTEGER, 1, 1, true},
    ['G'] = {FLOAT, 8, 1, false},   ['X'] = {TEXT, 4, 1, true},     ['}'] = {PLAIN, 0, 1, false},
    [']'] = {PLAIN, 0, 1, false},   [')'] = {PLAIN, 0, 1, false},   ['a'] = {PLAIN, 0, -1, false},
    ['s'] = {PLAIN, 0, -2, false},  [0x85] = {PLAIN, 0, 0, false},  [0x86] = {PLAIN, 0, -1, false},
    [0x87] = {PLAIN, 0, -2, false}, ['q'] = {PUT, 1, 0, false},     ['r'] = {PUT, 4, 0, false},
    ['h'] = {GET, 1, 1, false},     ['j'] = {GET, 4, 1, false},     ['('] = {MARK, 0, 0, false},
    ['e'] = {TO_MARK, 0, 0, false}, ['u'] = {TO_MARK, 0, 0, false}, ['t'] = {TO_MARK, 0, 1, false},
};

struct scan {
    PyObject *keys;
    Py_ssize_t key_count, kept_key_count;
    uint8_t *memo; /* for each of the pickle's memo slots, the key that it holds */
    size_t memo_size, next_memo;
    uint8_t key; /* on top of the stack */
    Py_ssize_t depth, marks[MAX_MARKS];
    int level;
    bool is_in_entries, has_seen_entries;

    const uint8_t *entry_start, *copied_to;
    uint8_t *likeness; /* the entry's opcodes, without its memo slots and the values of `keys` */
    size_t likeness_size;
    int64_t row[1 + MAX_KEYS];
    PyObject *distinct, *rows;
    uint8_t *rest;
    size_t rest_size;
};

static inline uint64_t little_endian(const uint8_t *bytes, size_t size) {
    uint64_t number = 0;
    while (size--) number = number << 8 | bytes[size];
    return number;
}

static uint8_t key_named(const struct scan *scan, const uint8_t *text, size_t size) {
    for (Py_ssize_t index = 0; index < scan->key_count; index++) {
        PyObject *key = PyTuple_GET_ITEM(scan->keys, index);
        if ((size_t)PyBytes_GET_SIZE(key) == size && !memcmp(PyBytes_AS_STRING(key), text, size)) return (uint8_t)index;
    }
    return size == strlen("entries") && !memcmp(text, "entries", size) ? ENTRIES_KEY : NO_KEY;
}

static void copy_up_to(struct scan *scan, const uint8_t *end) {
    memcpy(scan->rest + scan->rest_size, scan->copied_to, (size_t)(end - scan->copied_to));
    scan->rest_size += (size_t)(end - scan->copied_to);
    scan->copied_to = end;
}

/* Returns false with an error set. */
static bool end_entry(struct scan *scan, const uint8_t *end) {
    Py_ssize_t known = PyDict_GET_SIZE(scan->distinct), used = PyByteArray_GET_SIZE(scan->rows);
    PyObject *likeness = PyBytes_FromStringAndSize((char *)scan->likeness, (Py_ssize_t)scan->likeness_size);
    PyObject *next = likeness ? PyLong_FromSsize_t(known) : NULL;
    PyObject *place = next ? PyDict_SetDefault(scan->distinct, likeness, next) : NULL;
    scan->row[0] = place ? PyLong_AsSsize_t(place) : 0;
    Py_XDECREF(likeness);
    Py_XDECREF(next);
    size_t row_size = (size_t)(1 + scan->kept_key_count) * sizeof *scan->row;
    if (!place || PyByteArray_Resize(scan->rows, used + (Py_ssize_t)row_size)) return false;
    memcpy(PyByteArray_AS_STRING(scan->rows) + used, scan->row, row_size);
    if (scan->row[0] < known) {
        copy_up_to(scan, scan->entry_start);
        scan->copied_to = end;
    }
    scan->entry_start = NULL;
    return true;
}

/* True if it is the value of one of the entry's `keys`, which then does not count for the likeness. */
static bool take_value(struct scan *scan, struct opcode op, bool is_signed, const uint8_t *bytes, size_t size) {
    bool is_value = scan->level == IN_ENTRY && scan->depth % 2 != scan->marks[IN_ENTRY - 1] % 2;
    if (!is_value || scan->key >= scan->key_count) return false;
    if (scan->key >= scan->kept_key_count) return true;
    if (op.kind != INTEGER || size > sizeof(int64_t)) return false;
    uint64_t number = little_endian(bytes, size), sign = is_signed && size ? UINT64_C(1) << (8 * size - 1) : 0;
    scan->row[1 + scan->key] = (int64_t)((number ^ sign) - sign);
    return true;
}

/* False for anything but a dict whose "entries" are a list of dicts, and with an error set. */
static bool scan_pickle(struct scan *scan, const uint8_t *at, const uint8_t *end) {
    while (at < end) {
        const uint8_t *start = at++;
        struct opcode op = opcodes[*start];
        size_t size = op.argument_size;
        if (op.kind == UNKNOWN || size > (size_t)(end - at)) return false;
        uint64_t argument = little_endian(at, size);
        if (op.has_length) at += size, size = argument;
        if (size > (size_t)(end - at)) return false;
        const uint8_t *value = at;
        at += size;

        if (op.kind == PUT) { /* a slot that is used once always means the same */
            if (argument < scan->next_memo || argument >= scan->memo_size) return false;
            scan->next_memo = argument + 1;
            scan->memo[argument] = scan->key;
            continue;
        }
        if (scan->is_in_entries && scan->level == IN_ENTRIES && !scan->entry_start && *start != 'e') {
            if (*start != '}') return false;
            scan->entry_start = start, scan->likeness_size = 0;
            memset(scan->row, 0, sizeof scan->row);
        } else if (scan->entry_start && scan->level == IN_ENTRIES && op.kind != MARK) {
            return false;
        }
        if (scan->entry_start) {
            bool is_number = op.kind == INTEGER || op.kind == FLOAT;
            if (is_number && take_value(scan, op, *start == 'J' || op.has_length, value, size)) {
                scan->likeness[scan->likeness_size++] = 0;
            } else {
                for (const uint8_t *byte = start; byte < at; byte++) scan->likeness[scan->likeness_size++] = *byte;
            }
        }
        if (scan->level == IN_DUMP && op.kind != MARK) {
            scan->is_in_entries = scan->key == ENTRIES_KEY && *start == ']';
            if (scan->is_in_entries && scan->has_seen_entries) return false;
            scan->has_seen_entries |= scan->is_in_entries;
        }

        scan->key = op.kind == TEXT                              ? key_named(scan, value, size)
                    : op.kind == GET && argument < scan->next_memo ? scan->memo[argument]
                                                                   : NO_KEY;
        if (op.kind == STOP) return !scan->level;
        if (op.kind == MARK) {
            if (scan->level == MAX_MARKS) return false;
            scan->marks[scan->level++] = scan->depth;
        } else if (op.kind == TO_MARK) {
            if (!scan->level) return false;
            scan->depth = scan->marks[--scan->level];
            bool ends_entry = scan->entry_start && scan->level == IN_ENTRIES;
            if (ends_entry && (*start != 'u' || !end_entry(scan, at))) return false;
        }
        scan->depth += op.pushed;
    }
    return false;
}

static PyObject *without_repeats(PyObject *Py_UNUSED(module), PyObject *args) {
    const uint8_t *content;
    Py_ssize_t size;
    struct scan scan = {.key = NO_KEY};
    if (!PyArg_ParseTuple(args, "y#O!n", &content, &size, &PyTuple_Type, &scan.keys, &scan.kept_key_count)) return NULL;
    scan.key_count = PyTuple_GET_SIZE(scan.keys);
    bool are_keys = scan.key_count <= MAX_KEYS && 0 <= scan.kept_key_count && scan.kept_key_count <= scan.key_count;
    for (Py_ssize_t index = 0; index < scan.key_count; index++)
        are_keys &= PyBytes_Check(PyTuple_GET_ITEM(scan.keys, index));
    if (!are_keys) return PyErr_Format(PyExc_ValueError, "expected at most %d keys, as bytes", MAX_KEYS);

    /* None of the three can outgrow the pickle. */
    uint8_t *buffers = PyMem_Malloc(3 * (size_t)size + 1);
    if (!buffers) return PyErr_NoMemory();
    scan.memo = buffers, scan.likeness = buffers + size, scan.rest = buffers + 2 * size;
    memset(scan.memo, NO_KEY, scan.memo_size = (size_t)size);
    scan.copied_to = content;
    scan.distinct = PyDict_New(), scan.rows = PyByteArray_FromStringAndSize(NULL, 0);
    PyObject *result = NULL;
    if (scan.distinct && scan.rows && scan_pickle(&scan, content, content + size)) {
        copy_up_to(&scan, content + size);
        result = Py_BuildValue("y#nO", scan.rest, (Py_ssize_t)scan.rest_size, PyDict_GET_SIZE(scan.distinct), scan.rows);
    } else if (!PyErr_Occurred()) {
        result = Py_NewRef(Py_None);
    }
    Py_XDECREF(scan.distinct);
    Py_XDECREF(scan.rows);
    PyMem_Free(buffers);
    return result;
}

PyMODINIT_FUNC PyInit__repeats(void) {
    static PyMethodDef functions[] = {{"without_repeats", without_repeats, METH_VARARGS, NULL}, {0}};
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_repeats", .m_methods = functions};
    return PyModuleDef_Init(&module);
}
