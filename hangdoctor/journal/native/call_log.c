/* The call logs and each group's digests of them. They find a mismatch that the rings have long overwritten.
   The recorder log is written by the thread that copies the recorder, and the others by the one that holds the GIL. */
#include <string.h>

#include "writer.h"

#define WAYS 2
#define INLINE static inline __attribute__((always_inline)) /* so that a log's sizes are constants */

struct log {
    struct call_log_counts *counts;
    struct call_digest *digests;
    struct known_call *known;
    char *descriptions;
    struct logged_call *entries;
    size_t known_slots, description_bytes, slots;
};

#define LENGTH(array) (sizeof journal->array / sizeof *journal->array)
#define LOG(name, known)                                                                                               \
    (struct log) {                                                                                                     \
        &journal->name##_log_counts, journal->name##_digests, journal->known, journal->name##_descriptions,            \
            journal->name##_log, LENGTH(known), LENGTH(name##_descriptions), LENGTH(name##_log)                        \
    }
#define TAPS LOG(call, known_calls)
#define RECORDER LOG(recorder, recorder_known_calls)
#define SPLITS LOG(splits, splits_known_calls)

static inline uint64_t hash_call(const struct op *op, const uint8_t *details, size_t size) {
    uint64_t hash = hash_word((uint64_t)op->group << 32 | op->name, HASH_SEED), word;
    hash = hash_word(hash, (uint64_t)op->site << 32 | op->exception);
    hash = hash_word(hash, (uint64_t)(uint32_t)op->peer << 32 | (uint64_t)(uint16_t)op->reduce_op << 16 | size);
    for (size_t at = 0; at < size; at += sizeof word) { /* both kinds of buffer end at a whole word */
        memcpy(&word, details + at, sizeof word);
        hash = hash_word(hash, size - at < sizeof word ? word << 8 * (sizeof word - (size - at)) : word);
    }
    return hash;
}

INLINE uint32_t age_of(struct log log, const struct known_call *known) { return log.counts->described - known->at; }

INLINE struct known_call *ways_of(struct log log, uint64_t hash) {
    return &log.known[hash % (log.known_slots / WAYS) * WAYS];
}

/* A description is written again after a quarter of the ring, so that it outlasts the calls that refer to it. */
INLINE struct known_call *find_known(struct log log, uint64_t hash) {
    for (struct known_call *known = ways_of(log, hash), *end = known + WAYS; known < end; known++)
        if (known->hash == hash && age_of(log, known) < log.description_bytes / 4) return known;
    return NULL;
}

static void write_wrapped(struct log log, uint32_t at, const void *bytes, size_t size) {
    size_t start = at % log.description_bytes, room = log.description_bytes - start;
    size_t first = size < room ? size : room;
    memcpy(log.descriptions + start, bytes, first);
    memcpy(log.descriptions, (const char *)bytes + first, size - first);
}

static struct known_call *add_description(struct log log, uint64_t hash, const struct op *op, const uint8_t *details,
                                          size_t size, uint32_t signature) {
    struct known_call *known = ways_of(log, hash);
    known += known[0].hash && (!known[1].hash || age_of(log, &known[1]) > age_of(log, &known[0]));
    struct call_description description = {op->group, op->name,      op->site,      op->exception,
                                           op->peer,  op->reduce_op, (uint16_t)size};
    uint32_t at = log.counts->described;
    PUBLISH(log.counts->described, at + (uint32_t)(sizeof description + size));
    __atomic_thread_fence(__ATOMIC_RELEASE);
    write_wrapped(log, at, &description, sizeof description);
    write_wrapped(log, at + (uint32_t)sizeof description, details, size);
    *known = (struct known_call){hash, at, signature};
    return known;
}

/* Sets the size to 0 if they have been overwritten. */
static const uint8_t *read_details(const struct op *op, uint8_t buffer[MAX_DETAILS], size_t *size) {
    if ((*size = op->details_size) <= INLINE_DETAILS) return op->details;
    if (*size > MAX_DETAILS) *size = 0;
    size_t start = op->spill_at % SPILL_SLOTS, first = *size < SPILL_SLOTS - start ? *size : SPILL_SLOTS - start;
    memcpy(buffer, journal->spill + start, first);
    memcpy(buffer + first, journal->spill, *size - first);
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    if (OBSERVE(journal->header.spill_used) > op->spill_at + SPILL_SLOTS) *size = 0;
    return buffer;
}

INLINE struct call_digest *digest_of(struct log log, const struct group *group, const struct op *op) {
    struct call_digest *digest = &log.digests[group - journal->groups];
    if (digest->group != op->group) *digest = (struct call_digest){.group = op->group};
    return digest;
}

INLINE void add_entry(struct log log, uint64_t entered_ns, uint32_t description, uint64_t position) {
    uint64_t logged = log.counts->logged;
    log.entries[logged % log.slots] = (struct logged_call){entered_ns, description, (uint32_t)position};
    PUBLISH(log.counts->logged, logged + 1);
}

/* NULL if its sizes are not known. */
static struct known_call *describe_splits(const struct group *group, const struct op *op, uint64_t hash,
                                          const uint8_t *details, size_t size) {
    struct op described = *op;
    uint32_t balance;
    if (!splits_balance(journal->group_places[group - journal->groups], details, size, &balance)) return NULL;
    described.peer = (int32_t)balance;
    return add_description(SPLITS, hash, &described, details, size, balance);
}

static void log_splits(const struct group *group, const struct op *op, uint64_t position,
                       const struct known_call *known) {
    struct call_digest *digest = digest_of(SPLITS, group, op);
    add_entry(SPLITS, op->entered_ns, known->at, position);
    digest->count++;
    add_to_digest(digest, position, known->signature * (term_of(0, position) | 1));
}

/* `hash` is that of the call with its details, if those are in the record. */
static __attribute__((noinline)) struct known_call *describe(const struct group *group, const struct op *op,
                                                             uint64_t position, uint64_t hash) {
    static uint8_t scratch_details[MAX_DETAILS];
    size_t size;
    const uint8_t *details = read_details(op, scratch_details, &size);
    if (details != op->details) hash = hash_call(op, details, size);
    struct known_call *known = details != op->details ? find_known(TAPS, hash) : NULL, *splits;
    if (known) return known;
    /* The splits of an all_to_all change all the time, and would push everything else out. */
    if ((splits = find_known(SPLITS, hash)) || (size && sizes_may_differ(op->name))) {
        if (!splits) splits = describe_splits(group, op, hash, details, size);
        if (splits) log_splits(group, op, position, splits);
        hash = hash_call(op, details, size = 0);
    }
    return find_known(TAPS, hash) ?: add_description(TAPS, hash, op, details, size, call_signature(op, details, size));
}

HOT void call_log_prefetch(const struct group *group, const struct op *op) {
    PREFETCH(TAPS.digests[group - journal->groups]);
    PREFETCH(TAPS.entries[TAPS.counts->logged % TAPS.slots]);
    if (op->details_size <= INLINE_DETAILS) PREFETCH(*ways_of(TAPS, hash_call(op, op->details, op->details_size)));
}

HOT void call_log_add(const struct group *group, const struct op *op, uint64_t position) {
    struct call_digest *digest = digest_of(TAPS, group, op);
    if (position <= digest->position) return; /* threads have raced */
    uint64_t hash = 0;
    struct known_call *known = NULL;
    if (op->details_size <= INLINE_DETAILS)
        known = find_known(TAPS, hash = hash_call(op, op->details, op->details_size));
    if (!known) known = describe(group, op, position, hash);
    add_entry(TAPS, op->entered_ns, known->at, position);
    digest->count++;
    add_to_digest(digest, position, term_of(known->signature, position));
}

static struct known_call *describe_recorded(const struct op *op) {
    static uint8_t scratch_details[MAX_DETAILS];
    size_t size;
    const uint8_t *details = read_details(op, scratch_details, &size);
    if (!recorded_sizes_must_agree(op->name)) size = 0;
    uint64_t hash = hash_call(op, details, size);
    return find_known(RECORDER, hash)
               ?: add_description(RECORDER, hash, op, details, size, recorded_signature(op, details, size));
}

/* The digest counts only what the taps cannot compare. An entry that is not copied just adds nothing to it. */
void recorder_log_add(const struct group *group, const struct op *op) {
    struct call_digest *digest = digest_of(RECORDER, group, op);
    if (op->flags & OP_P2P || !op->seq || op->seq < digest->position) return;
    /* The members of a batch share a position, and the copy may have missed the first. So only the taps
       compare them. */
    bool ends_batch = op->flags & OP_IRREGULAR || op->seq == digest->position;
    if (op->waited_ns || ends_batch) {
        uint64_t tapped_ns = ends_batch ? 0 : op->waited_ns;
        add_entry(RECORDER, tapped_ns | UINT64_C(1) << LOGGED_TAPPED_SHIFT, op->group, op->seq);
        add_to_digest(digest, op->seq, 0);
        return;
    }
    struct known_call *known = describe_recorded(op);
    add_entry(RECORDER, op->entered_ns, known->at, op->seq);
    digest->count++;
    add_to_digest(digest, op->seq, term_of(known->signature, op->seq));
}
