/* Writing to the journal. Nothing here takes a lock, allocates or needs Python. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "digest.h"

/* Between two collectives the model evicts the agent from the CPU caches, and each page touched then costs more
   than the work done in it. So the small variables of the hot path share a page. */
#define HOT_DATA __attribute__((section("hangdoctor_hot")))
#define HOT __attribute__((hot)) /* the linker puts such functions together */
#define COLD __attribute__((cold, noinline)) /* a slow path, which is kept out of those pages */
#define CACHE_LINE 64

/* It cannot fault, whatever the address. */
static inline __attribute__((always_inline)) void prefetch(const void *start, size_t size) {
    uintptr_t end = (uintptr_t)start + size;
    for (uintptr_t at = (uintptr_t)start & -(uintptr_t)CACHE_LINE; at < end; at += CACHE_LINE)
        __builtin_prefetch((const void *)at);
}
#define PREFETCH(object) prefetch(&(object), sizeof(object))

/* Another process can write to the file. So a value from it is read once, and clamped, before it bounds a loop. */
#define CLAMPED(field, limit)                                                                                          \
    ({                                                                                                                 \
        uint64_t value_ = __atomic_load_n(&(field), __ATOMIC_ACQUIRE);                                                 \
        (int)(value_ < (limit) ? value_ : (limit));                                                                    \
    })

#define MAX_DETAILS (32 * 1024)
#define INTERN_SLOTS 8192
#define MAX_SITE_FRAMES 64

/* NULL until first opened. From then on all of it can be touched: where no file backs it, private memory does.
   So a call that a fork has interrupted can go on in the child. */
extern __attribute__((visibility("hidden"))) struct journal *journal;

static inline bool journal_is_open(void) { return journal && journal->header.version; }
static inline bool journal_is_grown(void) { return journal && journal->header.grown; }

static inline int groups_in_use(void) { return CLAMPED(journal->header.group_limit, GROUPS_SLOTS); }
static inline int streams_in_use(void) { return CLAMPED(journal->header.stream_limit, STREAMS_SLOTS); }
static inline int tap_slots_in_use(void) { return CLAMPED(journal->header.tap_open_limit, TAP_OPEN_SLOTS); }
static inline int recorder_slots_in_use(void) {
    return CLAMPED(journal->header.recorder_open_limit, RECORDER_OPEN_SLOTS);
}

/* Hash to text id. Each writing thread has its own, so none needs a lock. */
struct interned {
    uint64_t hash;
    uint32_t id, digest;
};
struct intern_table {
    struct interned slots[INTERN_SLOTS];
};

struct site_frame {
    uint32_t code, line;
};

/* Written straight into an operation's record for as long as they fit, and then into `scratch`. */
struct details {
    uint8_t *bytes, *scratch;
    size_t size, capacity;
    bool overflowed;
};

uint64_t now_ns(void);
uint64_t hash_bytes(const void *bytes, size_t size);

int journal_open(int fd); /* these two return 0 or an errno */
int journal_grow(int fd);
void journal_abandon(void); /* in a forked child */
uint64_t *journal_posted(unsigned ring); /* its count of events */
bool journal_post(unsigned ring, const char *bytes, size_t size);

struct interned *intern_find(struct intern_table *table, uint64_t hash);          /* NULL when the table is too full */
uint32_t intern_text(struct intern_table *table, const void *bytes, size_t size); /* 0 when full */
uint32_t intern_code(struct intern_table *table, const char *file, const char *function);

static inline struct details details_begin(struct op *op, uint8_t scratch[MAX_DETAILS]) {
    return (struct details){.bytes = op->details, .scratch = scratch, .capacity = INLINE_DETAILS};
}

bool details_grow(struct details *details); /* false once they have overflowed */

static inline void details_add(struct details *details, uint64_t number) {
    size_t size = details->size;
    if (size + 10 > details->capacity && !details_grow(details)) return;
    uint8_t *bytes = details->bytes;
    for (; number >= 0x80; number >>= 7) bytes[size++] = (uint8_t)(number | 0x80);
    bytes[size++] = (uint8_t)number;
    details->size = size;
}

void details_store_scratch(const struct details *details, struct op *op);
static inline void details_store(const struct details *details, struct op *op) {
    if (details->bytes == op->details) op->details_size = (uint16_t)details->size;
    else details_store_scratch(details, op);
}

void op_publish(struct op *slot, const struct op *op);
void op_append(struct op *ring, size_t slots, uint64_t *closed, const struct op *op);

int group_add(uint32_t serial, uint32_t flags, uint64_t created_ns, const char *name, uint32_t members,
              const char *description);
void group_digest_add(struct group *group, uint64_t position, uint32_t digest);
uint64_t link_advance(uint32_t group, uint32_t name, int32_t peer, int32_t tag, int step);

/* call_log.c: for each collective, once its position is certain. */
void call_log_add(const struct group *group, const struct op *op, uint64_t position);
void call_log_prefetch(const struct group *group, const struct op *op); /* what that call will touch */
void recorder_log_add(const struct group *group, const struct op *op); /* for each copied entry */

/* call_signature.c */
bool sizes_may_differ(uint32_t name);
uint32_t call_signature(const struct op *op, const uint8_t *details, size_t size);
bool recorded_sizes_must_agree(uint32_t name);
uint32_t recorded_signature(const struct op *op, const uint8_t *details, size_t size);
/* False if the call's sizes are not known. */
bool splits_balance(struct group_place own, const uint8_t *details, size_t size, uint32_t *balance);
