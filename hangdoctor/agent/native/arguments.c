/* Reads shapes, dtypes, roots and splits from a call's arguments. Never a tensor's contents. */
#include "agent.h"

#define MAX_NESTING 2

/* A bad argument is for torch to reject, with its own message. */
static int ignore_bad_argument(void) {
    if (!PyErr_Occurred()) return 0;
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    PyErr_Clear();
    return 0;
}

static bool is_sequence(PyObject *value) { return PyList_Check(value) || PyTuple_Check(value); }

/* Tracing runs the call on fake tensors, and nothing is sent. */
HOT bool is_traced_tensor(PyObject *tensor) {
    if (Py_IS_TYPE(tensor, persistent.access.tensor)) return false;
    const char *type = Py_TYPE(tensor)->tp_name;
    return type[0] == 'F' && (!strcmp(type, "FakeTensor") || !strcmp(type, "FunctionalTensor"));
}

static inline PyObject *first_tensor(PyObject *value) {
    for (int depth = 0; value && is_sequence(value); depth++) {
        if (depth == MAX_NESTING || !PySequence_Fast_GET_SIZE(value)) return NULL;
        value = PySequence_Fast_GET_ITEM(value, 0);
    }
    return value;
}

static void read_int(PyObject *value, int32_t *into) {
    PyObject *integer = read_integer(value);
    if (integer) *into = (int32_t)PyLong_AsUnsignedLongMask(integer);
    else if (PyIndex_Check(value)) record_loss(LOST_OPERATIONS); /* torch will accept it, and we cannot read it */
    Py_XDECREF(integer);
}

int read_peer_or_tag(PyObject *value, int32_t *into) {
    read_int(value, into);
    return ignore_bad_argument();
}

int device_of(PyObject *tensor) {
    int32_t device = -1;
    PyObject *index = read_device_index(tensor);
    if (index) read_int(index, &device);
    Py_XDECREF(index);
    ignore_bad_argument();
    return device;
}

/* Overloads put an options object, a root or a reduce op in the same place. */
static COLD int read_option(const struct signature *signature, PyObject *value, struct op *op) {
    const char *type = Py_TYPE(value)->tp_name;
    if (strstr(type, "Options")) {
        PyObject *root = signature->has_root ? PyObject_GetAttr(value, persistent.names.root_rank) : NULL;
        if (root) read_int(root, &op->peer);
        Py_XDECREF(root);
        if (!signature->has_reduce_op || PyErr_Occurred()) return ignore_bad_argument();
        PyObject *reduce_op = PyObject_GetAttr(value, persistent.names.reduce_op);
        if (reduce_op) op->reduce_op = (int16_t)PyObject_Hash(reduce_op); /* its enum value */
        Py_XDECREF(reduce_op);
    } else if (strstr(type, "ReduceOp") || strstr(type, "RedOpType")) {
        op->reduce_op = (int16_t)PyObject_Hash(value);
    } else if (signature->has_root) {
        read_int(value, &op->peer);
    }
    return ignore_bad_argument();
}

static COLD char keyword_role(const struct signature *signature, PyObject *keyword) {
    PyObject *role = PyDict_GetItem(signature->keyword_roles, keyword);
    return role ? (char)PyUnicode_READ_CHAR(role, 0) : 0;
}

HOT int read_arguments(const struct signature *signature, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                       struct arguments *found, struct op *op) {
    *found = (struct arguments){0};
    op->peer = signature->has_root ? 0 : -1;
    op->reduce_op = signature->has_reduce_op ? 0 : -1;
    Py_ssize_t total = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    for (Py_ssize_t i = 0; i < total; i++) {
        char role = i >= count      ? keyword_role(signature, PyTuple_GET_ITEM(keywords, i - count))
                    : i < MAX_ROLES ? signature->roles[i]
                                    : 0;
        bool failed = false;
        switch (role) {
        case 'i': found->inputs = args[i]; break;
        case 'o': found->outputs = args[i]; break;
        case 'I': found->input_splits = args[i]; break;
        case 'O': found->output_splits = args[i]; break;
        case 'p': failed = read_peer_or_tag(args[i], &op->peer); break;
        case 't': failed = read_peer_or_tag(args[i], &op->tag); break;
        case 'v':
            failed = !read_options_in_place(signature, args[i], op, &found->is_synchronous) &&
                     read_option(signature, args[i], op);
        }
        if (failed) return -1;
    }
    found->first_tensor = first_tensor(found->inputs);
    if (!found->first_tensor) found->first_tensor = first_tensor(found->outputs);
    return 0;
}

static uint32_t dtype_text(PyObject *dtype) {
    for (int i = 0; i < DTYPE_SLOTS; i++) {
        if (state.dtypes[i].dtype == dtype) return state.dtypes[i].text;
        if (state.dtypes[i].dtype) continue;
        bool is_written_in_c = !PyType_HasFeature(Py_TYPE(dtype), Py_TPFLAGS_HEAPTYPE);
        PyObject *name = is_written_in_c ? PyObject_Str(dtype) : NULL;
        if (!name) return 0;
        state.dtypes[i].text = intern_string(name);
        if (state.dtypes[i].text || journal_is_grown()) state.dtypes[i].dtype = Py_NewRef(dtype);
        Py_DECREF(name);
        return state.dtypes[i].text;
    }
    return 0;
}

/* Only plain ints: converting a symbolic one would add a guard to a compiled graph. */
static bool add_sizes(struct details *details, PyObject *sizes) {
    if (!is_sequence(sizes)) return false;
    Py_ssize_t count = PySequence_Fast_GET_SIZE(sizes);
    details_add(details, (uint64_t)count);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *size = PySequence_Fast_GET_ITEM(sizes, i);
        long long number = PyLong_Check(size) ? PyLong_AsLongLong(size) : -1;
        if (number < 0) return false;
        details_add(details, (uint64_t)number);
    }
    return true;
}

static bool has_only_ints(PyObject *values) {
    if (!is_sequence(values)) return false;
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(values); i++)
        if (!PyLong_Check(PySequence_Fast_GET_ITEM(values, i))) return false;
    return true;
}

/* Splits are often computed with numpy or torch. */
static COLD bool add_splits(struct details *details, PyObject *splits) {
    if (has_only_ints(splits)) return add_sizes(details, splits);
    PyObject *plain = read_integers(splits);
    bool added = plain && add_sizes(details, plain);
    Py_XDECREF(plain);
    return added;
}

static bool add_any_splits(struct details *details, PyObject *splits) {
    if (splits) return add_splits(details, splits);
    details_add(details, 0);
    return true;
}

static COLD uint32_t read_dtype(PyObject *tensor) {
    PyObject *dtype = read_attribute(tensor, persistent.names.dtype);
    uint32_t text = dtype ? dtype_text(dtype) : 0;
    Py_XDECREF(dtype);
    return text;
}

/* `unchecked` is what was read in place, if that is to be compared. */
static COLD bool add_public_tensor(struct details *details, PyObject *tensor, const struct plain_tensor *unchecked) {
    uint32_t text = read_dtype(tensor);
    PyObject *shape = text ? read_attribute(tensor, persistent.names.shape) : NULL;
    details_add(details, text);
    bool added = shape && add_sizes(details, shape);
    if (added && unchecked) check_in_place_read(unchecked, text, shape);
    Py_XDECREF(shape);
    return added;
}

static bool add_tensor(struct details *details, PyObject *tensor) {
    struct plain_tensor plain;
    enum in_place result = read_tensor_in_place(tensor, &plain);
    if (result != IN_PLACE_READ)
        return add_public_tensor(details, tensor, result == IN_PLACE_UNCHECKED ? &plain : NULL);
    uint32_t *text = &state.dtype_texts[plain.scalar_type];
    if (!*text) *text = read_dtype(tensor);
    details_add(details, *text);
    details_add(details, plain.dims);
    for (uint64_t dim = 0; dim < plain.dims; dim++) details_add(details, plain.sizes[dim]);
    return *text;
}

static HOT bool add_tensors(struct details *details, PyObject *value, int depth) {
    if (!is_sequence(value)) return add_tensor(details, value);
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); i++) {
        PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(value, i));
        bool added = depth < MAX_NESTING && add_tensors(details, item, depth + 1);
        Py_DECREF(item);
        if (!added) return false;
    }
    return true;
}

static bool add_tensor_list(struct details *details, PyObject *tensors) {
    bool added = !tensors || add_tensors(details, tensors, 0);
    details_add(details, 0);
    return added;
}

HOT int store_shapes(const struct arguments *found, struct op *op) {
    /* A slow path runs Python, which can let another thread in. That thread records no shapes. */
    static uint8_t scratch_details[MAX_DETAILS];
    if (state.shapes_busy) return 0;
    state.shapes_busy = true;
    struct details details = details_begin(op, scratch_details);
    bool whole = add_tensor_list(&details, found->inputs) && add_tensor_list(&details, found->outputs) &&
                 add_any_splits(&details, found->input_splits) && add_any_splits(&details, found->output_splits);
    if (whole) details_store(&details, op);
    state.shapes_busy = false;
    return whole ? 0 : ignore_bad_argument();
}
