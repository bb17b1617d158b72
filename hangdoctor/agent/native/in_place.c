/* Reads torch's options objects and plain tensors in place, at the offsets that torch/offsets.py has found.
   Torch's public attributes cost more than the rest of a tap. With no offsets set, nothing here reads anything. */
#include "agent.h"

#define FIELD(type, base, offset) (*(type const *)((const char *)(base) + (offset)))

/* The neighbours of `numel_` in c10::TensorImpl. */
struct tensor_summary {
    uint64_t elements;
    uint16_t scalar_type;
    uint8_t device_type;
    int8_t device_index;
    uint8_t has_device;
};

PyObject *set_options_offsets(PyObject *Py_UNUSED(module), PyObject *args) {
    struct options_offsets given;
    if (!PyArg_ParseTuple(args, "O!iii", &PyType_Type, &given.type, &given.root_at, &given.reduce_op_at,
                          &given.async_at))
        return NULL;
    for (struct options_offsets *slot = persistent.options; slot < persistent.options + OPTIONS_TYPES; slot++) {
        if (slot->type) continue;
        Py_INCREF(given.type);
        *slot = given;
        break;
    }
    Py_RETURN_NONE;
}

HOT bool read_options_in_place(const struct signature *signature, PyObject *options, struct op *op,
                               bool *is_synchronous) {
    const struct options_offsets *known = persistent.options, *end = known + OPTIONS_TYPES;
    while (known < end && known->type && known->type != Py_TYPE(options)) known++;
    if (known == end || !known->type) return false;
    const void *body = FIELD(void *, options, sizeof(PyObject)); /* NULL until __init__ has run */
    if (!body || (signature->has_root && known->root_at < 0) || (signature->has_reduce_op && known->reduce_op_at < 0))
        return false;
    if (signature->has_root) op->peer = (int32_t)FIELD(int64_t, body, known->root_at);
    if (signature->has_reduce_op) op->reduce_op = FIELD(uint8_t, body, known->reduce_op_at);
    *is_synchronous = known->async_at >= 0 && !FIELD(uint8_t, body, known->async_at);
    return true;
}

PyObject *set_tensor_offsets(PyObject *Py_UNUSED(module), PyObject *args) {
    struct tensor_offsets given = {0};
    PyObject *checks;
    if (!PyArg_ParseTuple(args, "O!iiiO!", &PyType_Type, &given.type, &given.body_at, &given.sizes_at,
                          &given.summary_at, &PyDict_Type, &checks))
        return NULL;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(checks, &at, &key, &value);) {
        int64_t device_type, count;
        if (!read_plain_count(key, &device_type) || !read_plain_count(value, &count) ||
            (uint64_t)device_type >= DEVICE_TYPES || (uint64_t)count > UINT8_MAX)
            return PyErr_Format(PyExc_ValueError, "bad device type %R or number of checks %R", key, value);
        given.devices[device_type] = (struct device_checks){.allowed = true, .checks_left = (uint8_t)count};
    }
    Py_INCREF(given.type);
    persistent.tensors = given;
    Py_RETURN_NONE;
}

HOT enum in_place read_tensor_in_place(PyObject *tensor, struct plain_tensor *found) {
    const struct tensor_offsets *offsets = &persistent.tensors;
    bool is_tensor = offsets->type && PyObject_TypeCheck(tensor, offsets->type);
    const void *body = is_tensor ? FIELD(void *, tensor, offsets->body_at) : NULL;
    if (!body) return IN_PLACE_REFUSED;
    const struct tensor_summary *summary = &FIELD(struct tensor_summary, body, offsets->summary_at);
    found->device_type = summary->device_type;
    found->scalar_type = summary->scalar_type;
    if (!summary->has_device || found->device_type >= DEVICE_TYPES || found->scalar_type >= DTYPE_SLOTS)
        return IN_PLACE_REFUSED;
    struct device_checks device = offsets->devices[found->device_type];
    const uint64_t *shape = &FIELD(uint64_t, body, offsets->sizes_at);
    if (!device.allowed || (found->dims = shape[0]) > INLINE_DIMS) return IN_PLACE_REFUSED;
    uint64_t elements = 1;
    for (uint64_t dim = 0; dim < found->dims; dim++) elements *= found->sizes[dim] = shape[1 + dim];
    /* A tensor that keeps its sizes elsewhere, such as a nested or symbolic one, fails this test. */
    if (!elements || elements != summary->elements) return IN_PLACE_REFUSED;
    return device.checks_left ? IN_PLACE_UNCHECKED : IN_PLACE_READ;
}

static bool has_shape(const struct plain_tensor *plain, PyObject *shape) {
    if ((uint64_t)PySequence_Fast_GET_SIZE(shape) != plain->dims) return false;
    for (uint64_t dim = 0; dim < plain->dims; dim++)
        if ((uint64_t)PyLong_AsLongLong(PySequence_Fast_GET_ITEM(shape, dim)) != plain->sizes[dim]) return false;
    return true;
}

void check_in_place_read(const struct plain_tensor *plain, uint32_t dtype_text, PyObject *shape) {
    struct device_checks *device = &persistent.tensors.devices[plain->device_type];
    uint32_t *known_text = &state.dtype_texts[plain->scalar_type];
    if ((*known_text && *known_text != dtype_text) || !has_shape(plain, shape)) {
        device->allowed = false;
    } else if (device->checks_left) {
        *known_text = dtype_text;
        device->checks_left--;
    }
}
