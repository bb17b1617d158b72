/* Copies new entries of torch's Flight Recorder into the journal, so that they outlive the process.
   It takes neither the recorder's lock nor the GIL: it reads, then checks that nothing moved. */
#include "agent.h"

#include <pthread.h>

#define MAX_RECORDERS 8
#define MAX_HEAD 256
#define MAX_ENTRY 1024
#define MAX_TENSORS 512
#define MAX_SIZES 2048
#define BATCH 64
#define FEWEST_TO_RELAX 100
#define MOST_EVENTS_TO_RELAX 600 /* in one beat; more could lap the recorder between two reads */
#define UNTAPPED_COUNTS_NS 3000000000u
#define REGISTRY_FIRST_NODE 16 /* libstdc++'s unordered_map<string, T*> */
#define REGISTRY_NODE_VALUE 40

struct head { uint64_t locked, begin, end, capacity, max_entries, next, id, epoch; };
struct recorder { uint64_t address, epoch, copied; };
struct origin { uint64_t recorder, index, id, epoch; };

static struct {
    struct recorder_layout layout;
    struct recorder recorders[MAX_RECORDERS];
    struct origin origins[OPEN_SLOTS];
    struct intern_table texts;
    uint64_t last_id, last_untapped_ns;
} mirror;
static pthread_mutex_t syncing = PTHREAD_MUTEX_INITIALIZER;

void mirror_forget(void) {
    if (mirror.layout.entry_size) memset(&mirror, 0, sizeof mirror);
    syncing = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static uint64_t word(const uint8_t *bytes, size_t offset) {
    uint64_t value;
    memcpy(&value, bytes + offset, sizeof value);
    return value;
}

static bool layout_fits(const struct recorder_layout *layout) {
    const uint32_t *offset = &layout->mutex;
    for (; offset < &layout->entry_size; offset++)
        if (*offset > MAX_HEAD - 32) return false;
    for (; offset <= &layout->timeout; offset++)
        if (*offset > MAX_ENTRY - 32) return false;
    return layout->entry_size > 0;
}

static bool read_head(uint64_t address, struct head *head) {
    const struct recorder_layout *layout = &mirror.layout;
    uint8_t bytes[MAX_HEAD] = {0};
    if (!peek(address, bytes, layout->epoch + sizeof(uint64_t))) return false;
    *head = (struct head){(uint32_t)word(bytes, layout->mutex), word(bytes, layout->entries),
                          word(bytes, layout->entries + 8),     word(bytes, layout->entries + 16),
                          word(bytes, layout->max_entries),     word(bytes, layout->next),
                          word(bytes, layout->id),              word(bytes, layout->epoch)};
    return head->max_entries && head->begin <= head->end && (head->end - head->begin) % layout->entry_size == 0;
}

/* True if entries from `first_id` on can have been neither moved nor overwritten since `before`. */
static bool stayed_put(uint64_t address, const struct head *before, uint64_t first_id) {
    struct head after;
    if (!read_head(address, &after)) return false;
    uint64_t held = (after.end - after.begin) / mirror.layout.entry_size;
    bool reallocating = after.locked && after.end == after.capacity && held < after.max_entries;
    return after.begin == before->begin && after.epoch == before->epoch && !reallocating &&
           after.id + (after.locked != 0) <= first_id + after.max_entries;
}

/* One entry: a copy of its bytes, and where they came from. */
struct entry { const uint8_t *bytes; uint64_t address; };

/* Short strings and vectors keep their data inside the entry. */
static bool read_pointed(struct entry entry, uint64_t pointer, void *into, size_t size) {
    uint64_t offset = pointer - entry.address;
    if (offset > mirror.layout.entry_size || offset + size > mirror.layout.entry_size) return peek(pointer, into, size);
    memcpy(into, entry.bytes + offset, size);
    return true;
}

static size_t read_string(struct entry entry, size_t offset, char *into, size_t capacity) {
    uint64_t size = word(entry.bytes, offset + 8);
    return size <= capacity && read_pointed(entry, word(entry.bytes, offset), into, size) ? size : 0;
}

static bool read_small_vector(struct entry entry, size_t offset, uint64_t *into, size_t capacity, size_t *count) {
    *count = (uint32_t)word(entry.bytes, offset + 8);
    return *count <= capacity && read_pointed(entry, word(entry.bytes, offset), into, *count * sizeof *into);
}

struct sizes { uint64_t values[MAX_SIZES]; size_t count, used; };

static bool add_tensors(struct details *details, struct entry entry, size_t dims_at, size_t dtypes_at,
                        struct sizes *sizes) {
    uint64_t dims[MAX_TENSORS];
    uint8_t dtypes[MAX_TENSORS];
    size_t count;
    if (!read_small_vector(entry, dims_at, dims, MAX_TENSORS, &count)) return false;
    if (!peek(word(entry.bytes, dtypes_at), dtypes, count)) return false;
    for (size_t i = 0; i < count; i++) {
        if (dims[i] > sizes->count - sizes->used) return false;
        details_add(details, dtypes[i] + 1u);
        details_add(details, dims[i]);
        for (uint64_t dim = 0; dim < dims[i]; dim++) details_add(details, sizes->values[sizes->used++]);
    }
    details_add(details, 0);
    return true;
}

static void copy_shapes(struct entry entry, struct op *op) {
    static struct details details;
    static struct sizes sizes;
    const struct recorder_layout *layout = &mirror.layout;
    details_reset(&details);
    sizes.used = 0;
    if (!read_small_vector(entry, layout->sizes, sizes.values, MAX_SIZES, &sizes.count) ||
        !add_tensors(&details, entry, layout->input_dims, layout->input_dtypes, &sizes) ||
        !add_tensors(&details, entry, layout->output_dims, layout->output_dtypes, &sizes))
        return;
    details_add(&details, 0); /* the recorder has no splits */
    details_add(&details, 0);
    details_store(&details, op);
}

/* Names come back after destroy_process_group, and a group with two backends has two slots. */
static struct group *find_group(uint64_t name_hash, uint64_t at_ns, bool on_host) {
    struct group *best = NULL;
    for (uint32_t i = 0; i < journal->header.group_limit; i++) {
        struct group *group = &journal->groups[i];
        if (!OBSERVE(group->serial) || group->name_hash != name_hash || group->created_ns > at_ns) continue;
        if (group->closed_ns && group->closed_ns < at_ns) continue;
        if (!best || !(group->flags & GROUP_ON_DEVICE) == on_host) best = group;
    }
    return best;
}

static struct group *describe_entry(struct entry entry, struct op *op) {
    const struct recorder_layout *layout = &mirror.layout;
    char name[128] = {0}, group_name[128];
    size_t name_size = read_string(entry, layout->name, name, sizeof name);
    size_t group_name_size = read_string(entry, layout->group_name, group_name, sizeof group_name);
    *op = (struct op){.seq = word(entry.bytes, layout->collective_seq), .thread = word(entry.bytes, layout->thread),
                      .entered_ns = word(entry.bytes, layout->created), .peer = -1, .reduce_op = -1,
                      .batch = (uint32_t)word(entry.bytes, layout->p2p_seq)};
    if (entry.bytes[layout->is_p2p]) op->flags |= OP_P2P;
    if (entry.bytes[layout->retired]) op->flags |= OP_FINISHED;
    bool on_host = name_size > 5 && !memcmp(name, "gloo:", 5);
    struct group *group = find_group(hash_bytes(group_name, group_name_size), op->entered_ns, on_host);
    if (!group || !memchr(name, ':', name_size)) return NULL;
    /* The older backend records some captured operations, and never retires them. */
    if (group->flags & GROUP_ON_DEVICE && was_capturing(op->entered_ns)) return NULL;
    op->group = group->serial;
    op->tag = (int32_t)Py_MIN(word(entry.bytes, layout->timeout), INT32_MAX);
    /* The backend that came with torch 2.15 gives a captured operation no number. */
    bool counts_captured = memcmp(name, "nccl2", 5) && memcmp(name, "nccl-", 5);
    if (!(op->flags & OP_P2P)) op->seq = position_with_graphs(group, op->seq, op->entered_ns, counts_captured);
    if (name_size > 10 && !memcmp(name + name_size - 10, ":coalesced", 10)) op->flags |= OP_IRREGULAR;
    op->name = intern_text(&mirror.texts, name, name_size);
    if (!was_tapped(op->thread, op->entered_ns)) {
        mirror.last_untapped_ns = op->entered_ns;
        copy_shapes(entry, op);
        op->site = peek_site(&mirror.texts, word(entry.bytes, layout->traceback) + layout->frames);
    }
    return group;
}

static void close_entry(struct op *op, uint32_t flags) {
    op->flags |= flags;
    op_append(journal->mirror_ring, MIRROR_RING_SLOTS, &journal->header.mirror_closed, op);
    PUBLISH(op->id, 0);
    journal->header.mirror_events++;
}

/* NCCL never retires the members of a batch: a closing entry with their numbers stands for them. */
static void close_batch_members(const struct op *closing) {
    for (uint32_t slot = 0; slot < journal->header.mirror_open_limit; slot++) {
        struct op *op = &journal->mirror_open[slot];
        if (op->id && op->group == closing->group && op->seq == closing->seq && op->batch == closing->batch)
            close_entry(op, OP_UNTRACKED);
    }
}

static void commit_entry(struct op *op, struct group *group, struct origin origin) {
    op->id = ++mirror.last_id;
    if (op->flags & OP_IRREGULAR) close_batch_members(op);
    uint32_t slot = 0;
    while (!(op->flags & OP_FINISHED) && slot < OPEN_SLOTS && journal->mirror_open[slot].id) slot++;
    if (op->flags & OP_FINISHED || slot == OPEN_SLOTS) {
        close_entry(op, op->flags & OP_FINISHED ? 0 : OP_UNTRACKED);
    } else {
        if (slot >= journal->header.mirror_open_limit) journal->header.mirror_open_limit = slot + 1;
        mirror.origins[slot] = origin;
        op_publish(&journal->mirror_open[slot], op);
        journal->header.mirror_events++;
    }
    if (!(op->flags & OP_P2P) && op->seq > group->recorded) PUBLISH(group->recorded, op->seq);
}

static bool is_entry(const uint8_t *bytes, uint64_t id, uint64_t epoch) {
    return word(bytes, mirror.layout.entry_id) == id && word(bytes, mirror.layout.entry_epoch) == epoch;
}

/* Returns false when there is nothing more to copy for now. */
static bool copy_batch(struct recorder *recorder) {
    static uint8_t bytes[(BATCH + 1) * MAX_ENTRY];
    static struct op ops[BATCH];
    struct group *groups[BATCH];
    struct head head;
    if (!read_head(recorder->address, &head)) return false;
    if (head.epoch != recorder->epoch) *recorder = (struct recorder){recorder->address, head.epoch, 0};
    if (head.id <= recorder->copied) return false;
    /* The oldest are about to be overwritten, and a huge recorder holds more than the journal. */
    uint64_t reach = head.max_entries - head.max_entries / 16;
    if (reach > MIRROR_RING_SLOTS) reach = MIRROR_RING_SLOTS;
    if (head.id - recorder->copied > reach) recorder->copied = head.id - reach;

    size_t size = mirror.layout.entry_size;
    uint64_t first = recorder->copied, count = head.id - first;
    uint64_t index = (head.next + head.max_entries - count) % head.max_entries;
    if (count > BATCH) count = BATCH;
    if (count > head.max_entries - index) count = head.max_entries - index;
    uint64_t address = head.begin + index * size;
    if (!peek(address, bytes, count * size)) return true;
    for (uint64_t i = 0; i < count; i++) {
        if (!is_entry(bytes + i * size, first + i, head.epoch)) return true;
        groups[i] = describe_entry((struct entry){bytes + i * size, address + i * size}, &ops[i]);
    }
    if (!stayed_put(recorder->address, &head, first)) return true;
    for (uint64_t i = 0; i < count; i++)
        if (groups[i]) commit_entry(&ops[i], groups[i], (struct origin){recorder->address, index + i, first + i, head.epoch});
    recorder->copied += count;
    return recorder->copied < head.id;
}

static void refresh_open_entries(uint64_t address) {
    struct head head = {0};
    uint8_t bytes[MAX_ENTRY];
    for (uint32_t slot = 0; slot < journal->header.mirror_open_limit; slot++) {
        struct op *op = &journal->mirror_open[slot];
        struct origin *origin = &mirror.origins[slot];
        if (!op->id || origin->recorder != address) continue;
        if (!head.max_entries && !read_head(address, &head)) return;
        if (head.epoch != origin->epoch || head.id > origin->id + head.max_entries) {
            close_entry(op, OP_UNTRACKED);
        } else if (peek(head.begin + origin->index * mirror.layout.entry_size, bytes, mirror.layout.entry_size) &&
                   is_entry(bytes, origin->id, origin->epoch) && bytes[mirror.layout.retired] == 1) {
            op->finished_ns = now_ns();
            close_entry(op, OP_FINISHED);
        }
    }
}

static void follow_recorder(uint64_t address) {
    for (struct recorder *recorder = mirror.recorders; address && recorder < mirror.recorders + MAX_RECORDERS; recorder++) {
        if (recorder->address && recorder->address != address) continue;
        recorder->address = address;
        refresh_open_entries(address);
        for (int round = 0; round < 2 * MIRROR_RING_SLOTS / BATCH && copy_batch(recorder); round++) {}
        return;
    }
}

static bool follow_source(uint64_t kind, uint64_t address) {
    uint64_t pointer = 0, recorder;
    if (kind == SOURCE_NONE) return true;
    if (!peek(kind == SOURCE_REGISTRY ? address + REGISTRY_FIRST_NODE : address, &pointer, sizeof pointer)) return false;
    if (kind == SOURCE_POINTER) follow_recorder(pointer);
    for (int node = 0; kind == SOURCE_REGISTRY && pointer && node < MAX_RECORDERS; node++) {
        if (peek(pointer + REGISTRY_NODE_VALUE, &recorder, sizeof recorder)) follow_recorder(recorder);
        if (!peek(pointer, &pointer, sizeof pointer)) break;
    }
    return true;
}

/* False while the recorder has long held only calls that the taps saw, and they have kept coming. */
bool mirror_is_urgent(void) {
    static uint64_t seen_events;
    uint64_t events = journal->header.tap_events, before = seen_events;
    seen_events = events;
    if (events == before || mirror.last_id < FEWEST_TO_RELAX || events - before > MOST_EVENTS_TO_RELAX) return true;
    return now_ns() - mirror.last_untapped_ns < UNTAPPED_COUNTS_NS;
}

void mirror_sync(void) {
    const struct control *control = &journal->control;
    if (!OBSERVE(control->armed) || journal->header.mirror_state == MIRROR_UNREADABLE) return;
    if (pthread_mutex_trylock(&syncing)) return;
    if (!mirror.layout.entry_size) mirror.layout = control->layout;
    bool readable = layout_fits(&mirror.layout);
    for (int i = 0; readable && i < RECORDER_SOURCES; i++)
        readable = follow_source(control->sources[i].kind, control->sources[i].address);
    PUBLISH(journal->header.mirror_state, readable ? MIRROR_LIVE : MIRROR_UNREADABLE);
    pthread_mutex_unlock(&syncing);
}
