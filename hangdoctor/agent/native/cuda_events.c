/* CUDA events show how far each stream has run. The issuing thread records them, and a polling thread queries them.
   Any call of the driver may block forever, so none is made with the GIL, or on the heartbeat's thread. */
#include "agent.h"

#include <semaphore.h>
#include <sys/prctl.h>

#define QUERY_EVERY_NS 50000000
#define EXIT_WAIT_MS 200

/* A stream runs in order, so a search finds the last event that it has passed. */
static CUresult find_passed(const struct event_pool *pool, uint64_t *passed, uint64_t enqueued) {
    for (uint64_t probe = enqueued, highest = enqueued; *passed < highest; probe = highest - (highest - *passed) / 2) {
        CUevent event = pool->events[probe % CUDA_EVENTS_SLOTS];
        if (!event) break; /* the file is damaged */
        CUresult result = persistent.cuda.driver.query_event(event);
        if (result == CUDA_SUCCESS) *passed = probe;
        else if (result == CUDA_ERROR_NOT_READY) highest = probe - 1;
        else return result;
    }
    return CUDA_SUCCESS;
}

/* The stream passed it after the previous query began, if that query covered it, and before this one ended. */
static void note_when_passed(struct cuda_event *event, uint64_t previous_ns, uint64_t ended_ns) {
    if (event->kind == CUDA_EVENT_STEP || ended_ns < event->call_ns) return;
    bool was_covered = event->call_ns <= event->at_ns && event->at_ns < previous_ns;
    uint64_t earliest_ms = was_covered ? (previous_ns - event->call_ns) / 1000000 : 0,
             latest_ms = (ended_ns - event->call_ns) / 1000000 + 1;
    if (earliest_ms < latest_ms && latest_ms <= PASSED_MAX_MS)
        PUBLISH(event->kind, event->kind | earliest_ms << PASSED_EARLIEST_SHIFT | latest_ms << PASSED_LATEST_SHIFT);
}

static void query_stream(struct stream *stream, const struct event_pool *pool, struct cuda_event *events) {
    uint64_t began_ns = now_ns(), before = OBSERVE(stream->passed), passed = before,
             enqueued = OBSERVE(stream->enqueued);
    bool is_damaged = !pool->context || enqueued < before || enqueued - before > CUDA_EVENTS_SLOTS;
    if (is_damaged || before == enqueued || OBSERVE(stream->error)) return;
    PUBLISH(stream->query_ns, began_ns);
    /* In the default mode a query would break another thread's capture. */
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    CUresult result = persistent.cuda.driver.set_context(pool->context);
    if (!result) result = persistent.cuda.driver.swap_mode(&mode);
    if (!result) result = find_passed(pool, &passed, enqueued);
    if (passed != before) {
        stream->moved_ns = began_ns;
        /* Step events are not progress: a loop that does no work also ends its phases. */
        for (uint64_t serial = passed, ended_ns = now_ns(); serial > before; serial--) {
            journal->header.stream_events += events[serial % CUDA_EVENTS_SLOTS].kind != CUDA_EVENT_STEP;
            note_when_passed(&events[serial % CUDA_EVENTS_SLOTS], stream->checked_ns, ended_ns);
        }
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
        sem_timedwait(&state.poller.pool_half_full,
                      &(struct timespec){(time_t)(until_ns / 1000000000), (long)(until_ns % 1000000000)});
        __atomic_store_n(&state.poller.querying, true, __ATOMIC_SEQ_CST);
        bool is_over = __atomic_load_n(&state.poller.exiting, __ATOMIC_SEQ_CST);
        for (int slot = 0; !is_over && !capture_is_open() && slot < streams_in_use(); slot++)
            query_stream(&journal->streams[slot], &state.event_pools[slot], journal->cuda_events[slot]);
        PUBLISH(state.poller.querying, false);
        if (is_over) return unused;
    }
}

/* Registered after CUDA's own handlers, so it runs before they take the context and its events away. */
static void stop_querying(void) {
    __atomic_store_n(&state.poller.exiting, true, __ATOMIC_SEQ_CST);
    for (int ms = 0;
         getpid() == state.poller.pid && ms < EXIT_WAIT_MS && __atomic_load_n(&state.poller.querying, __ATOMIC_SEQ_CST);
         ms++)
        usleep(1000);
}

static bool start_polling(void) {
    if (!state.poller.pid) {
        state.poller.pid = getpid();
        sem_init(&state.poller.pool_half_full, 0, 0);
        state.poller.exiting = atexit(stop_querying) || start_native_thread(query_streams);
    }
    return !state.poller.exiting;
}

/* Its own slot, a new one, or that of a stream which has passed all of its events. */
static int slot_of_stream(const struct current_stream *current) {
    int used = streams_in_use(), spare = -1;
    for (int slot = 0; slot < used; slot++) {
        const struct stream *stream = &journal->streams[slot];
        if (state.event_pools[slot].context != current->context) continue;
        if (stream->handle == (uintptr_t)current->handle) return slot;
        bool is_drained =
            !state.event_pools[slot].busy && !stream->error && OBSERVE(stream->passed) == stream->enqueued;
        if (is_drained && (spare < 0 || stream->moved_ns < journal->streams[spare].moved_ns)) spare = slot;
    }
    int slot = used < STREAMS_SLOTS ? used : spare;
    if (slot < 0) return -1;
    state.event_pools[slot].context = current->context;
    journal->streams[slot].handle = (uintptr_t)current->handle;
    journal->streams[slot].device = current->device;
    if (slot == used) PUBLISH(journal->header.stream_limit, (uint64_t)used + 1);
    return slot;
}

static bool record(struct stream *stream, CUevent *event, const struct current_stream *current) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    if (persistent.cuda.driver.swap_mode(&mode)) return false;
    if (!stream->enqueued) persistent.cuda.driver.get_uuid((CUuuid *)stream->uuid, current->device);
    bool may_record = !is_capturing(current->handle);
    CUresult result =
        may_record && !*event ? persistent.cuda.driver.create_event(event, CU_EVENT_DISABLE_TIMING) : CUDA_SUCCESS;
    if (may_record && !result) result = persistent.cuda.driver.record_event(*event, current->handle);
    persistent.cuda.driver.swap_mode(&mode);
    if (result) PUBLISH(stream->error, (int32_t)result);
    return may_record && !result;
}

HOT bool record_cuda_event(unsigned kind, uint64_t call_ns, int device) {
    struct current_stream current;
    if (!journal_is_grown() || capture_is_open() || !find_current_stream(&current)) return false;
    int slot = (device < 0 || device == current.device) && start_polling() ? slot_of_stream(&current) : -1;
    if (slot < 0 || state.event_pools[slot].busy || OBSERVE(journal->streams[slot].error)) return false;
    struct stream *stream = &journal->streams[slot];
    /* A full pool drops the newest: those nearest to the device are what a hang needs. */
    uint64_t serial = stream->enqueued + 1, waiting = serial - OBSERVE(stream->passed);
    if (waiting + (kind == CUDA_EVENT_BEFORE) >= CUDA_EVENTS_SLOTS) return false;
    bool recorded;
    state.event_pools[slot].busy = true;
    Py_BEGIN_ALLOW_THREADS
    recorded = record(stream, &state.event_pools[slot].events[serial % CUDA_EVENTS_SLOTS], &current);
    Py_END_ALLOW_THREADS
    state.event_pools[slot].busy = false;
    if (!recorded) return false;
    struct cuda_event *event = &journal->cuda_events[slot][serial % CUDA_EVENTS_SLOTS];
    PUBLISH(event->serial, 0);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    event->at_ns = now_ns(), event->call_ns = call_ns, event->kind = kind;
    PUBLISH(event->serial, serial);
    PUBLISH(stream->enqueued, serial);
    if (waiting == CUDA_EVENTS_SLOTS / 2) sem_post(&state.poller.pool_half_full);
    return true;
}

/* The GIL is released meanwhile, so the slot may have passed to another operation. Returns whether it has not. */
bool record_op_event(int slot, unsigned kind, int device) {
    struct op *op = &journal->tap_open[slot];
    uint64_t id = op->id;
    /* With no event before it, it may run on another device. */
    bool recorded =
        (kind == CUDA_EVENT_BEFORE || op->flags & OP_EVENT_BEFORE) && record_cuda_event(kind, op->entered_ns, device);
    if (op->id != id) return false;
    if (recorded) PUBLISH(op->flags, op->flags | (uint32_t)OP_EVENT_BEFORE << kind);
    return true;
}

PyObject *record_step_event(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    record_cuda_event(CUDA_EVENT_STEP, 0, -1);
    Py_RETURN_NONE;
}
