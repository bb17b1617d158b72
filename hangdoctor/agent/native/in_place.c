/* Reads torch's options objects and plain tensors in place, at the offsets that offsets.py has found.
   Asking torch for the same costs more than the rest of a tap. */
#include "agent.h"

#define OPTION_KINDS 16

HOT_DATA static struct option_kind { PyTypeObject *type; int root_at, reduce_op_at; } option_kinds[OPTION_KINDS];
HOT_DATA static struct { PyTypeObject *type; int body_at, sizes_at, elements_at; } tensors;

#define FIELD(type, base, offset) (*(type const *)((const char *)(base) + (offset)))

PyObject *know_options(PyObject *Py_UNUSED(module), PyObject *args) {
    struct option_kind given, *kind = option_kinds;
    if (!PyArg_ParseTuple(args, "O!ii", &PyType_Type, &given.type, &given.root_at, &given.reduce_op_at)) return NULL;
    while (kind < option_kinds + OPTION_KINDS && kind->type) kind++;
    if (kind < option_kinds + OPTION_KINDS) *kind = given, Py_INCREF(given.type);
    Py_RETURN_NONE;
}

bool read_options_in_place(const struct signature *signature, PyObject *options, struct op *op) {
    const struct option_kind *kind = option_kinds;
    while (kind < option_kinds + OPTION_KINDS && kind->type && kind->type != Py_TYPE(options)) kind++;
    if (kind == option_kinds + OPTION_KINDS || !kind->type) return false;
    const void *body = FIELD(void *, options, sizeof(PyObject)); /* NULL until __init__ has run */
    if (!body || (signature->has_root && kind->root_at < 0) || (signature->has_reduce_op && kind->reduce_op_at < 0))
        return false;
    if (signature->has_root) op->peer = (int32_t)FIELD(int64_t, body, kind->root_at);
    if (signature->has_reduce_op) op->reduce_op = FIELD(uint8_t, body, kind->reduce_op_at);
    return true;
}

PyObject *know_tensors(PyObject *Py_UNUSED(module), PyObject *args) {
    PyTypeObject *type;
    if (!PyArg_ParseTuple(args, "O!iii", &PyType_Type, &type, &tensors.body_at, &tensors.sizes_at, &tensors.elements_at))
        return NULL;
    Py_INCREF(type);
    tensors.type = type;
    Py_RETURN_NONE;
}

/* A tensor whose sizes live elsewhere, such as a nested or symbolic one, fails the check against its element count. */
bool read_tensor_in_place(PyObject *tensor, struct plain_tensor *found) {
    const void *body = Py_TYPE(tensor) == tensors.type ? FIELD(void *, tensor, tensors.body_at) : NULL;
    if (!body) return false;
    const uint64_t *shape = &FIELD(uint64_t, body, tensors.sizes_at);
    uint64_t elements = 1;
    if ((found->dims = shape[0]) > INLINE_DIMS) return false;
    for (uint64_t dim = 0; dim < found->dims; dim++) elements *= found->sizes[dim] = shape[1 + dim];
    found->scalar_type = FIELD(uint16_t, body, tensors.elements_at + sizeof elements);
    return elements && elements == FIELD(uint64_t, body, tensors.elements_at);
}
