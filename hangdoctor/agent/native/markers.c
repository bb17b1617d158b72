/* Markers: CUDA events that the issuing thread records, and that a thread of their own queries.
   Any call of the driver may block for good, so none is made with the GIL, or on the heartbeat's thread. */
#include "agent.h"

#include <semaphore.h>
#include <sys/prctl.h>

#define QUERY_EVERY_NS 50000000
#define EXIT_WAIT_MS 200

static struct lane { CUcontext context; CUevent events[MARKER_SLOTS]; bool busy; } lanes[STREAM_SLOTS];
static sem_t filling_up;
static pid_t querying_in;
static bool exiting, querying;

/* A stream runs in order, so a search finds the last marker that it has passed. */
static CUresult find_passed(const struct lane *lane, uint64_t *passed, uint64_t enqueued) {
    for (uint64_t probe = enqueued, highest = enqueued; *passed < highest; probe = (*passed + highest + 1) / 2) {
        CUresult result = driver.query_event(lane->events[probe % MARKER_SLOTS]);
        if (result == CUDA_SUCCESS) *passed = probe;
        else if (result == CUDA_ERROR_NOT_READY) highest = probe - 1;
        else return result;
    }
    return CUDA_SUCCESS;
}

static void query_stream(struct stream *stream, const struct lane *lane, const struct marker *markers) {
    uint64_t began_ns = now_ns(), passed = stream->passed, enqueued = OBSERVE(stream->enqueued);
    if (passed == enqueued || OBSERVE(stream->error)) return;
    PUBLISH(stream->query_ns, began_ns);
    /* In the default mode a query would break another thread's capture. */
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    CUresult result = driver.set_context(lane->context);
    if (!result) result = driver.swap_mode(&mode);
    if (!result) result = find_passed(lane, &passed, enqueued);
    if (passed != stream->passed) {
        stream->moved_ns = began_ns;
        /* A loop that gets nowhere ends its phases too. */
        for (uint64_t serial = stream->passed + 1; serial <= passed; serial++)
            journal->header.stream_events += markers[serial % MARKER_SLOTS].kind != MARKER_STEP;
        PUBLISH(stream->passed, passed);
    }
    if (result) PUBLISH(stream->error, (int32_t)result);
    PUBLISH(stream->checked_ns, began_ns);
    PUBLISH(stream->query_ns, 0);
}

static void *query_streams(void *unused) {
    prctl(PR_SET_NAME, "hangdoctor-cuda", 0, 0, 0);
    for (;;) {
        uint64_t until_ns = now_ns() + QUERY_EVERY_NS;
        sem_timedwait(&filling_up, &(struct timespec){(time_t)(until_ns / 1000000000), (long)(until_ns % 1000000000)});
        __atomic_store_n(&querying, true, __ATOMIC_SEQ_CST);
        bool is_over = __atomic_load_n(&exiting, __ATOMIC_SEQ_CST);
        for (uint64_t slot = 0; !is_over && !capture_is_open() && slot < OBSERVE(journal->header.stream_limit); slot++)
            query_stream(&journal->streams[slot], &lanes[slot], journal->markers[slot]);
        PUBLISH(querying, false);
        if (is_over) return unused;
    }
}

/* Registered after CUDA's own handlers, so it runs before they take the context and its events away. */
static void stop_querying(void) {
    __atomic_store_n(&exiting, true, __ATOMIC_SEQ_CST);
    for (int ms = 0; getpid() == querying_in && ms < EXIT_WAIT_MS && __atomic_load_n(&querying, __ATOMIC_SEQ_CST); ms++)
        usleep(1000);
}

static bool is_queried(void) {
    if (!querying_in) {
        querying_in = getpid();
        sem_init(&filling_up, 0, 0);
        exiting = atexit(stop_querying) || start_quiet_thread(query_streams);
    }
    return !exiting;
}

/* Its own slot, a new one, or that of a stream which has passed all of its markers. */
static int slot_of_stream(const struct current_stream *current) {
    int used = (int)journal->header.stream_limit, spare = -1;
    for (int slot = 0; slot < used; slot++) {
        const struct stream *stream = &journal->streams[slot];
        if (lanes[slot].context != current->context) continue;
        if (stream->handle == (uintptr_t)current->handle) return slot;
        bool is_drained = !lanes[slot].busy && !stream->error && OBSERVE(stream->passed) == stream->enqueued;
        if (is_drained && (spare < 0 || stream->moved_ns < journal->streams[spare].moved_ns)) spare = slot;
    }
    int slot = used < STREAM_SLOTS ? used : spare;
    if (slot < 0) return -1;
    lanes[slot].context = current->context;
    journal->streams[slot].handle = (uintptr_t)current->handle;
    journal->streams[slot].device = current->device;
    if (slot == used) PUBLISH(journal->header.stream_limit, (uint64_t)used + 1);
    return slot;
}

static bool record(struct stream *stream, CUevent *event, CUstream handle) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (driver.swap_mode(&mode)) return false;
    if (!stream->enqueued) driver.get_uuid((CUuuid *)stream->uuid, stream->device);
    bool may_record = !is_capturing(handle);
    CUresult result = may_record && !*event ? driver.create_event(event, CU_EVENT_DISABLE_TIMING) : CUDA_SUCCESS;
    if (may_record && !result) result = driver.record_event(*event, handle);
    driver.swap_mode(&mode);
    if (result) PUBLISH(stream->error, (int32_t)result);
    return may_record && !result;
}

bool mark(unsigned kind, uint64_t call_ns, int device) {
    struct current_stream current;
    if (!journal_is_grown() || capture_is_open() || !find_current_stream(&current)) return false;
    int slot = (device < 0 || device == current.device) && is_queried() ? slot_of_stream(&current) : -1;
    if (slot < 0 || lanes[slot].busy || OBSERVE(journal->streams[slot].error)) return false;
    struct stream *stream = &journal->streams[slot];
    /* A full pool drops the newest: those nearest to the device are what a hang needs. */
    uint64_t serial = stream->enqueued + 1, waiting = serial - OBSERVE(stream->passed);
    if (waiting + (kind == MARKER_BEFORE) >= MARKER_SLOTS) return false;
    bool recorded;
    lanes[slot].busy = true;
    Py_BEGIN_ALLOW_THREADS
    recorded = record(stream, &lanes[slot].events[serial % MARKER_SLOTS], current.handle);
    Py_END_ALLOW_THREADS
    lanes[slot].busy = false;
    if (!recorded) return false;
    struct marker *marker = &journal->markers[slot][serial % MARKER_SLOTS];
    PUBLISH(marker->serial, 0);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    marker->at_ns = now_ns(), marker->call_ns = call_ns, marker->kind = kind;
    PUBLISH(marker->serial, serial);
    PUBLISH(stream->enqueued, serial);
    if (waiting == MARKER_SLOTS / 2) sem_post(&filling_up);
    return true;
}

/* The GIL is let go meanwhile, so the slot may have passed to another operation. Returns whether it has not. */
bool mark_op(int slot, unsigned kind, int device) {
    struct op *op = &journal->tap_open[slot];
    uint64_t id = op->id;
    /* With no marker before it, it may run on another device. */
    bool marked = (kind == MARKER_BEFORE || op->flags & OP_MARKED_BEFORE) && mark(kind, op->entered_ns, device);
    if (op->id != id) return false;
    if (marked) PUBLISH(op->flags, op->flags | (uint32_t)OP_MARKED_BEFORE << kind);
    return true;
}

PyObject *mark_step(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    mark(MARKER_STEP, 0, -1);
    Py_RETURN_NONE;
}
