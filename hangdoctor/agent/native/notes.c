/* The fast path of note(), for plain values. Python encodes the rest. */
#include "json.h"

#include <math.h>

#define MAX_TEXT 64

/* Only what needs neither escaping nor cutting. */
static HOT bool add_plain_text(struct json *json, PyObject *text) {
    if (!PyUnicode_CheckExact(text) || !PyUnicode_IS_COMPACT_ASCII(text) || PyUnicode_GET_LENGTH(text) > MAX_TEXT)
        return false;
    const char *bytes = PyUnicode_DATA(text);
    for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); i++)
        if (bytes[i] < ' ' || bytes[i] == '"' || bytes[i] == '\\') return false;
    JSON_ADD(json, "\"");
    json_add_bytes(json, bytes, (size_t)PyUnicode_GET_LENGTH(text));
    JSON_ADD(json, "\"");
    return true;
}

static bool add_plain_float(struct json *json, double number) {
    char *text =
        fabs(number) < (double)MAX_COUNT ? PyOS_double_to_string(number, 'r', 0, Py_DTSF_ADD_DOT_0, NULL) : NULL;
    if (!text) return PyErr_Clear(), false;
    json_add_bytes(json, text, strlen(text));
    PyMem_Free(text);
    return true;
}

static bool add_plain_value(struct json *json, PyObject *value) {
    int64_t count;
    if (read_plain_count(value, &count)) {
        if (count < 0) JSON_ADD(json, "-");
        json_add_number(json, (uint64_t)llabs(count));
    } else if (value == Py_None || PyBool_Check(value)) {
        const char *word = value == Py_None ? "null" : value == Py_True ? "true" : "false";
        json_add_bytes(json, word, strlen(word));
    } else {
        return PyFloat_CheckExact(value) ? add_plain_float(json, PyFloat_AS_DOUBLE(value))
                                         : add_plain_text(json, value);
    }
    return true;
}

HOT PyObject *post_plain_note(PyObject *Py_UNUSED(module), PyObject *facts) {
    if (!journal_is_grown() || !PyDict_Check(facts)) Py_RETURN_FALSE;
    struct call_site site;
    if (site_of(NULL, &site)) return NULL; /* first, as it may run Python */
    struct json json;
    json_begin(&json);
    JSON_ADD(&json, "{\"at_ns\":");
    json_add_number(&json, now_ns());
    JSON_ADD(&json, ",\"site\":");
    json_add_number(&json, site.id);
    JSON_ADD(&json, ",\"facts\":{");
    PyObject *name, *value;
    for (Py_ssize_t at = 0, count = 0; PyDict_Next(facts, &at, &name, &value); count++) {
        if (count) JSON_ADD(&json, ",");
        if (!add_plain_text(&json, name)) Py_RETURN_FALSE;
        JSON_ADD(&json, ":");
        if (!add_plain_value(&json, value)) Py_RETURN_FALSE;
    }
    JSON_ADD(&json, "}}");
    return Py_NewRef(json_post(RING_NOTES, &json) ? Py_True : Py_False);
}
