/* The job's progress counters, and the ring that keeps their last minutes. */
#include "agent.h"

#define SAMPLE_EVERY_NS 500000000

static bool has_work(const struct counters *counters) {
    return counters->pending > 0 || counters->requests.arrived > counters->requests.finished;
}

/* The times are stored before the counts, so a reader never pairs new work with an old time. */
static HOT struct counters *begin_report(bool advanced) {
    struct counters *counters = &journal->counters;
    counters->reported_ns = now_ns();
    if (advanced) counters->advanced_ns = counters->reported_ns;
    if (!has_work(counters)) counters->pending_since_ns = counters->reported_ns;
    __atomic_thread_fence(__ATOMIC_RELEASE);
    return counters;
}

HOT bool read_plain_count(PyObject *value, int64_t *count) {
    int overflowed;
    if (!PyLong_CheckExact(value)) return false;
    *count = PyLong_AsLongLongAndOverflow(value, &overflowed);
    return !overflowed && -MAX_COUNT < *count && *count < MAX_COUNT;
}

HOT PyObject *report_progress(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    int64_t done, pending = -1;
    if (!journal_is_open() || count != 2 || !read_plain_count(args[0], &done)) Py_RETURN_FALSE;
    if (args[1] != Py_None && !read_plain_count(args[1], &pending)) Py_RETURN_FALSE;
    struct counters *counters = begin_report(done > 0);
    counters->steps += done > 0;
    counters->done = (int64_t)((uint64_t)counters->done + (uint64_t)done);
    if (pending >= 0 && !state.ignores_pending) counters->pending = pending;
    if (done) record_worker_thread();
    if (done > 0) record_cuda_event(CUDA_EVENT_STEP, 0, -1);
    Py_RETURN_TRUE;
}

/* The first report also makes the process one that is watched, and only Python can do that. */
HOT PyObject *repeat_progress(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!journal_is_open() || !journal->counters.reported_ns) Py_RETURN_FALSE;
    return report_progress(module, args, count);
}

PyObject *report_requests(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long arrived, finished, latency_ns, outputs, first_output_ns, oldest_ns;
    if (!PyArg_ParseTuple(args, "KKKKKK", &arrived, &finished, &latency_ns, &outputs, &first_output_ns, &oldest_ns))
        return NULL;
    if (!journal_is_open()) Py_RETURN_NONE;
    struct request_totals *totals = &begin_report(!arrived)->requests;
    totals->arrived += arrived;
    totals->finished += finished;
    totals->latency_ns += latency_ns;
    totals->outputs += outputs;
    totals->deliveries += outputs > 0;
    if (first_output_ns) {
        totals->streamed++;
        totals->streamed_ns += latency_ns;
        totals->first_output_ns += first_output_ns;
    }
    totals->oldest_ns = oldest_ns;
    if (!arrived) record_worker_thread();
    Py_RETURN_NONE;
}

PyObject *report_loop_lag(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long lag_ns;
    if (!PyArg_ParseTuple(args, "K", &lag_ns)) return NULL;
    if (journal_is_open()) journal->counters.requests.loop_lag_ns += lag_ns;
    Py_RETURN_NONE;
}

PyObject *forget_pending(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    state.ignores_pending = true;
    if (!journal_is_open()) Py_RETURN_NONE;
    struct counters *counters = &journal->counters;
    counters->pending = -1;
    counters->requests = (struct request_totals){0};
    Py_RETURN_NONE;
}

static void count_operations(struct counters *counters, uint64_t at_ns) {
    uint64_t total = journal->header.transfers;
    for (int slot = 0, used = groups_in_use(); slot < used; slot++) {
        const struct group *group = &journal->groups[slot];
        if (!(group->flags & GROUP_QUEUE)) total += group->issued > group->recorded ? group->issued : group->recorded;
    }
    if (total != counters->operations) counters->operations = total, counters->operated_ns = at_ns;
}

/* Nothing is written while nothing changes, so an idle period does not push the history out. */
void counters_sample(void) {
    struct header *header = &journal->header;
    const struct sample *last = &journal->samples[header->sampled % SAMPLES_SLOTS];
    uint64_t at_ns = now_ns();
    count_operations(&journal->counters, at_ns);
    if (at_ns - last->at_ns < SAMPLE_EVERY_NS || !memcmp(&last->counters, &journal->counters, sizeof last->counters))
        return;
    struct sample *next = &journal->samples[(header->sampled + 1) % SAMPLES_SLOTS];
    PUBLISH(next->serial, 0);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    next->at_ns = at_ns;
    next->counters = journal->counters;
    PUBLISH(next->serial, header->sampled + 1);
    PUBLISH(header->sampled, header->sampled + 1);
}
