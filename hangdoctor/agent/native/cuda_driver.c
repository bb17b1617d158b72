/* Finds the CUDA driver that the job has loaded, and the stream that a thread is using. */
#include "agent.h"

#include <dlfcn.h>

PyObject *enable_cuda_events(PyObject *Py_UNUSED(module), PyObject *args) {
    struct cuda *cuda = &persistent.cuda;
    if (!PyArg_ParseTuple(args, "O!O!", &PyDict_Type, &cuda->torch_cuda, &PyDict_Type, &cuda->torch_bindings))
        return NULL;
    Py_INCREF(args); /* keeps them for the life of the process */
    cuda->status = DRIVER_AWAITED;
    Py_RETURN_NONE;
}

static bool is_ready_to_load(void) {
    return persistent.cuda.status == DRIVER_AWAITED &&
           PyDict_GetItem(persistent.cuda.torch_cuda, persistent.names.initialized) == Py_True;
}

/* CUDA cannot be used in the child of a process that has used it. */
void disable_inherited_cuda(void) {
    if (persistent.cuda.status == DRIVER_LOADED || is_ready_to_load()) persistent.cuda.status = DRIVER_UNUSED;
}

static bool load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
#define LOAD(field, symbol, ...) &&(persistent.cuda.driver.field = dlsym(library, #symbol))
    return library DRIVER_CALLS(LOAD);
}

static bool driver_is_in_use(void) {
    struct cuda *cuda = &persistent.cuda;
    if (is_ready_to_load()) {
        bool loaded;
        cuda->status = DRIVER_UNUSED;
        cuda->get_raw_stream = Py_XNewRef(PyDict_GetItemString(cuda->torch_bindings, "_cuda_getCurrentRawStream"));
        Py_BEGIN_ALLOW_THREADS
        loaded = load_driver();
        Py_END_ALLOW_THREADS
        cuda->status = loaded && cuda->get_raw_stream ? DRIVER_LOADED : DRIVER_UNUSED;
    }
    return cuda->status == DRIVER_LOADED;
}

/* The two calls of the driver only read what this thread has selected. A pending exception is kept. */
HOT bool find_current_stream(struct current_stream *found) {
    if (!driver_is_in_use() || persistent.cuda.driver.get_context(&found->context) || !found->context ||
        persistent.cuda.driver.get_device(&found->device))
        return false;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *handle = PyObject_CallFunction(persistent.cuda.get_raw_stream, "i", found->device);
    found->handle = handle ? PyLong_AsVoidPtr(handle) : NULL;
    Py_XDECREF(handle);
    bool known = !PyErr_Occurred();
    PyErr_Restore(type, error, traceback);
    return known;
}

/* An error here means that the legacy stream is blocked by another's capture, which is as good as capturing. */
bool is_capturing(CUstream handle) {
    CUstreamCaptureStatus status;
    return persistent.cuda.driver.is_capturing(handle, &status) || status != CU_STREAM_CAPTURE_STATUS_NONE;
}
