/* A stand-in for a function or method. It adds no Python frame, so tracebacks stay as they were. */
#include "agent.h"

static int wrapper_traverse(struct wrapper *self, visitproc visit, void *arg) {
    Py_VISIT(self->original);
    Py_VISIT(self->owner);
    Py_VISIT(self->before);
    Py_VISIT(self->after);
    Py_VISIT(self->dict);
    return 0;
}

static void wrapper_dealloc(struct wrapper *self) {
    PyObject_GC_UnTrack(self);
    if (self->weakrefs) PyObject_ClearWeakRefs((PyObject *)self);
    PyObject *held[] = {self->original, self->owner, self->before, self->after, self->dict,
                        self->roles, self->name, self->signature.keyword_roles};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) Py_XDECREF(held[i]);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *wrapper_bind(struct wrapper *self, PyObject *instance, PyObject *type) {
    (void)type;
    if (!instance || instance == Py_None) return Py_NewRef(self);
    /* pybind11 looks for Python overrides this way. Finding us, it would call us for ever. */
    bool subclassed = self->owner && (PyObject *)Py_TYPE(instance) != self->owner;
    return PyMethod_New(subclassed ? self->original : (PyObject *)self, instance);
}

static PyObject *wrapper_getattr(struct wrapper *self, PyObject *name) {
    PyObject *value = PyObject_GenericGetAttr((PyObject *)self, name);
    if (value || !PyErr_ExceptionMatches(PyExc_AttributeError)) return value;
    PyErr_Clear();
    return PyObject_GetAttr(self->original, name);
}

static PyObject *wrapper_repr(struct wrapper *self) { return PyObject_Repr(self->original); }

static PyObject *wrapper_reduce(struct wrapper *self, PyObject *unused) {
    (void)unused;
    return PyObject_GetAttrString(self->original, "__qualname__");
}

/* Ray makes an actor's methods of what inspect.isfunction() accepts, so a plugin's hook must pass for its target. */
static PyObject *wrapper_class(struct wrapper *self, void *unused) {
    (void)unused;
    bool passes = self->before && self->flags && PyFunction_Check(self->original);
    return Py_NewRef((PyObject *)Py_TYPE(passes ? self->original : (PyObject *)self));
}

static PyTypeObject wrapper_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "hangdoctor.Wrapper",
    .tp_basicsize = sizeof(struct wrapper),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(struct wrapper, vectorcall),
    .tp_dictoffset = offsetof(struct wrapper, dict),
    .tp_weaklistoffset = offsetof(struct wrapper, weakrefs),
    .tp_call = PyVectorcall_Call,
    .tp_traverse = (traverseproc)wrapper_traverse,
    .tp_dealloc = (destructor)wrapper_dealloc,
    .tp_descr_get = (descrgetfunc)wrapper_bind,
    .tp_getattro = (getattrofunc)wrapper_getattr,
    .tp_repr = (reprfunc)wrapper_repr,
    .tp_methods = (PyMethodDef[]){{"__reduce__", (PyCFunction)wrapper_reduce, METH_NOARGS, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
                                 {"__class__", (getter)wrapper_class, NULL, NULL, NULL}, {0}},
};

/* For a function such as os._exit, which gets no `self` when a class holds it. */
static PyTypeObject unbinding_type;

int wrapper_init(void) {
    if (!unbinding_type.tp_name) {
        unbinding_type = wrapper_type;
        unbinding_type.tp_descr_get = NULL;
        unbinding_type.tp_flags &= ~Py_TPFLAGS_METHOD_DESCRIPTOR;
    }
    return PyType_Ready(&wrapper_type) || PyType_Ready(&unbinding_type);
}

struct wrapper *new_wrapper(PyObject *original, PyObject *owner, vectorcallfunc call) {
    PyTypeObject *type = owner || Py_TYPE(original)->tp_descr_get ? &wrapper_type : &unbinding_type;
    struct wrapper *self = (struct wrapper *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->vectorcall = call;
    self->original = Py_NewRef(original);
    self->owner = Py_XNewRef(owner);
    return self;
}

/* Calls after(token, error or None), with the result too if it was asked for, and leaves the call's own outcome as it was. */
static PyObject *run_after(struct wrapper *self, PyObject *token, PyObject *result) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (type) {
        PyErr_NormalizeException(&type, &error, &traceback);
        if (traceback) PyException_SetTraceback(error, traceback);
    }
    PyObject *outcome = !self->flags ? NULL : result ? result : Py_None;
    PyObject *ignored = PyObject_CallFunctionObjArgs(self->after, token, error ? error : Py_None, outcome, NULL);
    Py_XDECREF(ignored);
    if (!ignored && absorb_error()) {
        PyObject *dropped[] = {type, error, traceback, result};
        for (size_t i = 0; i < sizeof dropped / sizeof *dropped; i++) Py_XDECREF(dropped[i]);
        return NULL;
    }
    PyErr_Restore(type, error, traceback);
    return result;
}

static PyObject *call_hook(PyObject *callable, PyObject *const *args, size_t count, PyObject *keywords) {
    struct wrapper *self = (struct wrapper *)callable;
    PyObject *token = self->before == Py_None ? Py_NewRef(Py_None)
                                              : PyObject_Vectorcall(self->before, args, count, keywords);
    if (!token && absorb_error()) return NULL;
    PyObject *result = PyObject_Vectorcall(self->original, args, count, keywords);
    if (token && self->after != Py_None) result = run_after(self, token, result);
    Py_XDECREF(token);
    return result;
}

PyObject *make_hook(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *original, *before, *after;
    int wants_result = 0;
    if (!PyArg_ParseTuple(args, "OOO|p", &original, &before, &after, &wants_result)) return NULL;
    struct wrapper *self = new_wrapper(original, NULL, call_hook);
    if (!self) return NULL;
    self->before = Py_NewRef(before);
    self->after = Py_NewRef(after);
    self->flags = (uint32_t)wants_result;
    return (PyObject *)self;
}

/* setattr refuses a class that is written in C. A subclass in its place would change every object's type. */
PyObject *set_method(PyObject *Py_UNUSED(module), PyObject *args) {
    PyTypeObject *owner;
    PyObject *name, *method;
    if (!PyArg_ParseTuple(args, "O!UO", &PyType_Type, &owner, &name, &method)) return NULL;
    if (!owner->tp_dict) return PyErr_Format(PyExc_TypeError, "%s is built into Python", owner->tp_name);
    PyType_Modified(owner);
    return PyDict_SetItem(owner->tp_dict, name, method) ? NULL : Py_NewRef(Py_None);
}
