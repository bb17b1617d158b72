/* The trace's call log and its digests. They find a mismatch that the ring of calls has long overwritten. */
#pragma once
#include "../../native/digest.h"

struct trace_log {
    struct call_digest digests[TRACE_COMMUNICATORS]; /* in the order of the communicators */
    struct trace_kind kinds[TRACE_KINDS];
    uint64_t logged;
    struct trace_logged_call calls[TRACE_LOGGED_CALLS];
};

/* For each collective, once it has its position. `slot` is its communicator's. */
void trace_log_add(struct trace_log *log, size_t slot, const struct trace_call *call);
