/* Finds the CUDA driver that the job has loaded, and the stream that a thread is using. */
#include "agent.h"

#include <dlfcn.h>

struct driver driver;

static enum { UNUSED, AWAITED, LOADED } state;
static PyObject *torch_cuda, *torch_bindings, *initialized_name, *get_raw_stream;

PyObject *follow_cuda(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "O!O!", &PyDict_Type, &torch_cuda, &PyDict_Type, &torch_bindings)) return NULL;
    Py_INCREF(args); /* keeps them for the life of the process */
    if (!(initialized_name = PyUnicode_InternFromString("_initialized"))) return NULL;
    state = AWAITED;
    Py_RETURN_NONE;
}

/* CUDA cannot be used in the child of a process that has used it. */
void forget_driver(void) {
    if (state == LOADED || (state == AWAITED && PyDict_GetItem(torch_cuda, initialized_name) == Py_True)) state = UNUSED;
}

static bool load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
#define LOAD(field, symbol, ...) && (driver.field = dlsym(library, #symbol))
    return library DRIVER_CALLS(LOAD);
}

static bool driver_is_in_use(void) {
    if (state == AWAITED && PyDict_GetItem(torch_cuda, initialized_name) == Py_True) {
        bool loaded;
        state = UNUSED;
        get_raw_stream = Py_XNewRef(PyDict_GetItemString(torch_bindings, "_cuda_getCurrentRawStream"));
        Py_BEGIN_ALLOW_THREADS
        loaded = load_driver();
        Py_END_ALLOW_THREADS
        state = loaded && get_raw_stream ? LOADED : UNUSED;
    }
    return state == LOADED;
}

/* The two calls of the driver only read what this thread has selected. A pending exception is kept. */
bool find_current_stream(struct current_stream *found) {
    if (!driver_is_in_use() || driver.get_context(&found->context) || !found->context ||
        driver.get_device(&found->device))
        return false;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *handle = PyObject_CallFunction(get_raw_stream, "i", found->device);
    found->handle = handle ? PyLong_AsVoidPtr(handle) : NULL;
    Py_XDECREF(handle);
    bool known = !PyErr_Occurred();
    PyErr_Restore(type, error, traceback);
    return known;
}

/* An error here means that the legacy stream is blocked by another's capture, which is as good as capturing. */
bool is_capturing(CUstream handle) {
    CUstreamCaptureStatus status;
    return driver.is_capturing(handle, &status) || status != CU_STREAM_CAPTURE_STATUS_NONE;
}
