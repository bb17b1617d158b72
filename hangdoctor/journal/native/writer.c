#define _GNU_SOURCE
#include "writer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define FIRST_DIGEST_STRIDE 16
#define MAX_PROBES 64

HOT_DATA struct journal *journal;

/* The wall clock, because torch's recorder uses it and the two histories are joined by time. */
HOT uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

uint64_t hash_bytes(const void *bytes, size_t size) {
    uint64_t hash = HASH_SEED;
    for (size_t i = 0; i < size; i++) hash = hash_word(hash, ((const uint8_t *)bytes)[i]);
    return hash;
}

/* Pages are reserved before they are mapped: on a full tmpfs a touch would be SIGBUS. */
static int back_with_file(int fd, size_t size) {
    int error;
    while ((error = posix_fallocate(fd, 0, (off_t)size)) == EINTR) {}
    if (error) return error;
    /* Not MAP_FIXED, which leaves a hole if the file system refuses. */
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED) return errno;
    if (mremap(mapped, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, journal) != MAP_FAILED) return 0;
    error = errno;
    munmap(mapped, size);
    return error;
}

static void *map_private(int flags) {
    return mmap(journal, sizeof *journal, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags,
                -1, 0);
}

void journal_abandon(void) {
    if (journal && map_private(MAP_FIXED) == MAP_FAILED) journal = NULL;
}

int journal_open(int fd) {
    void *room = journal ? journal : map_private(0);
    if (room == MAP_FAILED) return errno;
    journal = room;
    int error = back_with_file(fd, offsetof(struct journal, setup));
    if (error) return error;
    journal->header.version = JOURNAL_VERSION;
    journal->header.pid = (uint32_t)getpid();
    journal->header.text_used = sizeof(uint32_t); /* id 0 means "unknown" */
    journal->counters.pending = -1;
    memcpy(journal->header.magic, JOURNAL_MAGIC, sizeof journal->header.magic);
    return 0;
}

int journal_grow(int fd) {
    int error = back_with_file(fd, sizeof *journal);
    if (!error) PUBLISH(journal->header.grown, 1);
    return error;
}

#define RING(field)                                                                                                    \
    {offsetof(struct journal, field), sizeof journal->field[0], sizeof journal->field / sizeof journal->field[0]}

uint64_t *journal_posted(unsigned ring) {
    return ring == RING_TRANSFERS ? &journal->transfers_posted.count : &journal->header.posted[ring];
}

HOT bool journal_post(unsigned ring, const char *bytes, size_t size) {
    static const struct {
        size_t at, slot_size, slots;
    } rings[] = {RING(identity), RING(exceptions), RING(setup),    RING(phases),
                 RING(notes),    RING(handled), RING(transfers)};
    if (!journal_is_open() || ring > RING_TRANSFERS || (ring >= RING_SETUP && !journal_is_grown())) return false;
    if (size > rings[ring].slot_size - sizeof(struct event)) return false;
    uint64_t serial = *journal_posted(ring) + 1;
    char *slot = (char *)journal + rings[ring].at + serial % rings[ring].slots * rings[ring].slot_size;
    struct event *event = (struct event *)slot;
    PUBLISH(event->serial, 0);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    event->size = (uint32_t)size;
    memcpy(event + 1, bytes, size);
    PUBLISH(event->serial, serial);
    PUBLISH(*journal_posted(ring), serial);
    return true;
}

struct interned *intern_find(struct intern_table *table, uint64_t hash) {
    hash |= 1;
    for (size_t probe = 0; probe < MAX_PROBES; probe++) {
        struct interned *slot = &table->slots[((hash >> 1) + probe) % INTERN_SLOTS];
        if (slot->hash == 0) slot->hash = hash;
        if (slot->hash == hash) return slot;
    }
    return NULL;
}

uint32_t intern_text(struct intern_table *table, const void *bytes, size_t size) {
    struct interned *slot = journal_is_grown() ? intern_find(table, hash_bytes(bytes, size)) : NULL;
    if (!slot) return 0;
    if (slot->id) return slot->id;
    uint32_t length = (uint32_t)size;
    uint64_t at = __atomic_fetch_add(&journal->header.text_used, sizeof length + size, __ATOMIC_RELAXED);
    if (at > TEXT_SLOTS || sizeof length + size > TEXT_SLOTS - at) return 0;
    memcpy(journal->text + at, &length, sizeof length);
    memcpy(journal->text + at + sizeof length, bytes, size);
    return slot->id = (uint32_t)at;
}

uint32_t intern_code(struct intern_table *table, const char *file, const char *function) {
    char text[1400];
    int size = snprintf(text, sizeof text, "%.1024s%c%.256s", file, 0, function);
    return intern_text(table, text, (size_t)size);
}

COLD bool details_grow(struct details *details) {
    details->overflowed = details->bytes == details->scratch;
    if (!details->overflowed) details->bytes = memcpy(details->scratch, details->bytes, details->size);
    details->capacity = MAX_DETAILS;
    return !details->overflowed;
}

void details_store_scratch(const struct details *details, struct op *op) {
    size_t size = details->overflowed ? 0 : details->size;
    op->details_size = (uint16_t)size;
    if (size <= INLINE_DETAILS) {
        memcpy(op->details, details->bytes, size);
        return;
    }
    op->spill_at = __atomic_fetch_add(&journal->header.spill_used, size, __ATOMIC_ACQ_REL);
    size_t start = op->spill_at % SPILL_SLOTS;
    size_t first = size < SPILL_SLOTS - start ? size : SPILL_SLOTS - start;
    memcpy(journal->spill + start, details->bytes, first);
    memcpy(journal->spill, details->bytes + first, size - first);
}

HOT void op_publish(struct op *slot, const struct op *op) {
    PUBLISH(slot->id, 0);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    memcpy((char *)slot + sizeof op->id, (const char *)op + sizeof op->id, sizeof *op - sizeof op->id);
    PUBLISH(slot->id, op->id);
}

HOT void op_append(struct op *ring, size_t slots, uint64_t *closed, const struct op *op) {
    op_publish(&ring[*closed % slots], op);
    PUBLISH(*closed, *closed + 1);
    /* The ring is larger than the CPU's nearest caches, so the next write would wait for its slot. */
    const char *next = (const char *)&ring[*closed % slots];
    for (size_t at = 0; at < sizeof *op; at += 64) __builtin_prefetch(next + at, 1);
}

/* An unused slot, else that of the group destroyed longest ago. */
static int vacant_group_slot(void) {
    int used = groups_in_use();
    if (used < GROUPS_SLOTS) {
        journal->header.group_limit = (uint32_t)used + 1;
        return used;
    }
    int oldest = -1;
    for (int i = 0; i < GROUPS_SLOTS; i++) {
        uint64_t closed_ns = journal->groups[i].closed_ns;
        if (closed_ns && (oldest < 0 || closed_ns < journal->groups[oldest].closed_ns)) oldest = i;
    }
    return oldest;
}

int group_add(uint32_t serial, uint32_t flags, uint64_t created_ns, const char *name, uint32_t members,
              const char *description) {
    int index = vacant_group_slot();
    if (index < 0) return -1;
    journal->header.torch_groups += !(flags & GROUP_FOREIGN);
    struct group *group = &journal->groups[index];
    PUBLISH(group->serial, 0);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    *group = (struct group){.flags = flags,
                            .created_ns = created_ns,
                            .members = members,
                            .name_hash = hash_bytes(name, strlen(name)),
                            .digest_stride = FIRST_DIGEST_STRIDE};
    snprintf(group->description, sizeof group->description, "%s", description);
    PUBLISH(group->serial, serial);
    return index;
}

/* Buckets hold sums, so neighbours can merge and a fixed number covers a run of any length.
   The stride is a power of two. */
HOT void group_digest_add(struct group *group, uint64_t position, uint32_t digest) {
    uint32_t stride = OBSERVE(group->digest_stride);
    if (!stride) return; /* the file is damaged */
    while ((position - 1) >> __builtin_ctz(stride) >= DIGEST_BUCKETS) {
        if (stride >> 31) return;
        PUBLISH(group->digest_stride, 0);
        for (int i = 0; i < DIGEST_BUCKETS; i++)
            group->digest[i] = i < DIGEST_BUCKETS / 2 ? group->digest[2 * i] + group->digest[2 * i + 1] : 0;
        stride *= 2;
        PUBLISH(group->digest_stride, stride);
    }
    group->digest[(position - 1) >> __builtin_ctz(stride)] += (uint32_t)hash_word(digest, position);
}

uint64_t link_advance(uint32_t group, uint32_t name, int32_t peer, int32_t tag, int step) {
    journal->header.transfers += step > 0;
    uint64_t hash = hash_word(hash_word(group, name), (uint64_t)(uint32_t)peer << 32 | (uint32_t)tag);
    for (size_t probe = 0; probe < MAX_PROBES; probe++) {
        struct link *link = &journal->links[(hash + probe) % LINKS_SLOTS];
        if (link->group == 0) {
            *link = (struct link){.name = name, .peer = peer, .tag = tag};
            PUBLISH(link->group, group);
        }
        if (link->group == group && link->name == name && link->peer == peer && link->tag == tag)
            return link->count += (uint64_t)(int64_t)step;
    }
    journal->header.links_full = 1;
    return 0;
}
