#include "trace_log.h"

#include <stdbool.h>
#include <string.h>

static uint64_t hash_name(uint64_t hash, const char name[16]) {
    uint64_t words[2];
    memcpy(words, name, sizeof words);
    return hash_word(hash_word(hash, words[0]), words[1]);
}

/* TRACE_KINDS if the table is full. */
static uint32_t find_kind(struct trace_log *log, const struct trace_call *call, uint64_t hash) {
    for (uint32_t probe = 0; probe < TRACE_KINDS; probe++) {
        uint32_t index = (uint32_t)((hash >> 1) + probe) % TRACE_KINDS;
        struct trace_kind *kind = &log->kinds[index];
        uint64_t found = OBSERVE(kind->hash);
        if (found == hash) return index;
        if (found || !__atomic_compare_exchange_n(&kind->hash, &found, hash, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            continue;
        memcpy(kind->function, call->function, sizeof kind->function);
        memcpy(kind->datatype, call->datatype, sizeof kind->datatype);
        return index;
    }
    return TRACE_KINDS;
}

static bool is_reduction(const char *function) {
    return !memcmp(function, "Reduce", strlen("Reduce")) || !memcmp(function, "AllReduce", strlen("AllReduce"));
}

void trace_log_add(struct trace_log *log, size_t slot, const struct trace_call *call) {
    struct call_digest *digest = &log->digests[slot];
    if (digest->group != call->communicator) *digest = (struct call_digest){.group = call->communicator};
    if (call->seq <= digest->position) return; /* threads have raced */
    uint64_t function = hash_name(HASH_SEED, call->function), kind = hash_name(function, call->datatype) | 1;

    uint64_t index = __atomic_fetch_add(&log->logged, 1, __ATOMIC_RELAXED);
    struct trace_logged_call *entry = &log->calls[index % TRACE_LOGGED_CALLS];
    PUBLISH(entry->entered_ns, 0);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    *entry = (struct trace_logged_call){.elements = call->elements,
                                        .position = (uint32_t)call->seq,
                                        .communicator = call->communicator,
                                        .peer = call->peer,
                                        .kind = find_kind(log, call, kind)};
    PUBLISH(entry->entered_ns, call->entered_ns);

    /* As in analysis/align/signatures.py, only a reduction interprets the bytes. */
    uint64_t signature = hash_word(is_reduction(call->function) ? kind : function, (uint32_t)call->peer);
    signature = hash_word(signature, call->elements * element_bytes(call->datatype, sizeof call->datatype));
    digest->count++;
    add_to_digest(digest, call->seq, term_of((uint32_t)signature, call->seq));
}
