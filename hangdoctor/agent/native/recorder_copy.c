/* Copies new entries of torch's Flight Recorder into the journal, so that they outlive the process.
   It takes neither the recorder's lock nor the GIL: it reads, then checks that nothing moved. */
#include "agent.h"

#define MAX_HEAD 256
#define MAX_ENTRY 1024
#define BATCH 128
#define MIN_ENTRIES_TO_SLOW_DOWN 100
#define MAX_PUT_OFF_BEATS 10
#define MAX_PUT_OFF_EVENTS 1500 /* with more, the recorder could wrap between two reads */
#define URGENT_AFTER_UNTAPPED_NS 3000000000u
#define REGISTRY_FIRST_NODE 16 /* libstdc++'s unordered_map<string, T*> */
#define REGISTRY_NODE_VALUE 40

struct head {
    uint64_t locked, begin, end, capacity, max_entries, next, id, epoch;
};

static bool layout_fits(const struct recorder_layout *layout) {
    const uint32_t *offset = &layout->mutex;
    for (; offset < &layout->entry_size; offset++)
        if (*offset > MAX_HEAD - 32) return false;
    for (; offset <= &layout->completed; offset++)
        if (*offset > MAX_ENTRY - 32) return false;
    return layout->entry_size > 0;
}

static bool read_head(uint64_t address, struct head *head) {
    const struct recorder_layout *layout = &state.recorder.layout;
    uint8_t bytes[MAX_HEAD] = {0};
    if (!peek(address, bytes, layout->epoch + sizeof(uint64_t))) return false;
    *head = (struct head){(uint32_t)word_at(bytes, layout->mutex),
                          word_at(bytes, layout->entries),
                          word_at(bytes, layout->entries + 8),
                          word_at(bytes, layout->entries + 16),
                          word_at(bytes, layout->max_entries),
                          word_at(bytes, layout->next),
                          word_at(bytes, layout->id),
                          word_at(bytes, layout->epoch)};
    return head->max_entries && head->begin <= head->end && (head->end - head->begin) % layout->entry_size == 0;
}

/* True if entries from `first_id` on can have been neither moved nor overwritten since `before`. */
static bool entries_are_unmoved(uint64_t address, const struct head *before, uint64_t first_id) {
    struct head after;
    if (!read_head(address, &after)) return false;
    uint64_t held = (after.end - after.begin) / state.recorder.layout.entry_size;
    bool reallocating = after.locked && after.end == after.capacity && held < after.max_entries;
    return after.begin == before->begin && after.epoch == before->epoch && !reallocating &&
           after.id + (after.locked != 0) <= first_id + after.max_entries;
}

static void close_entry(struct op *op, uint32_t flags) {
    op->flags |= flags;
    op_append(journal->recorder_ring, RECORDER_RING_SLOTS, &journal->header.recorder_closed, op);
    PUBLISH(op->id, 0);
    journal->header.recorder_events++;
}

/* NCCL never retires the members of a batch: a closing entry with their numbers stands for them. */
static void close_batch_members(const struct op *closing) {
    for (int slot = 0, used = recorder_slots_in_use(); slot < used; slot++) {
        struct op *op = &journal->recorder_open[slot];
        if (op->id && op->group == closing->group && op->seq == closing->seq && op->batch == closing->batch)
            close_entry(op, OP_UNTRACKED);
    }
}

static void commit_entry(struct op *op, struct group *group, struct origin origin) {
    op->id = ++state.recorder.last_id;
    recorder_log_add(group, op);
    if (op->flags & OP_IRREGULAR) close_batch_members(op);
    uint32_t slot = 0;
    while (!(op->flags & OP_FINISHED) && slot < RECORDER_OPEN_SLOTS && journal->recorder_open[slot].id) slot++;
    if (op->flags & OP_FINISHED || slot == RECORDER_OPEN_SLOTS) {
        close_entry(op, op->flags & OP_FINISHED ? 0 : OP_UNTRACKED);
    } else {
        if (slot >= journal->header.recorder_open_limit) journal->header.recorder_open_limit = slot + 1;
        state.recorder.origins[slot] = origin;
        op_publish(&journal->recorder_open[slot], op);
        journal->header.recorder_events++;
    }
    if (!(op->flags & OP_P2P) && op->seq > group->recorded) PUBLISH(group->recorded, op->seq);
}

static bool is_entry(const uint8_t *bytes, uint64_t id, uint64_t epoch) {
    return word_at(bytes, state.recorder.layout.entry_id) == id &&
           word_at(bytes, state.recorder.layout.entry_epoch) == epoch;
}

/* Returns false when there is nothing more to copy for now. */
static bool copy_batch(struct recorder *recorder) {
    static struct {
        uint8_t bytes[(BATCH + 1) * MAX_ENTRY];
        struct op ops[BATCH];
    } scratch_batch;
    uint8_t *bytes = scratch_batch.bytes;
    struct op *ops = scratch_batch.ops;
    struct group *groups[BATCH];
    struct head head;
    if (!read_head(recorder->address, &head)) return false;
    if (head.epoch != recorder->epoch) *recorder = (struct recorder){recorder->address, head.epoch, 0};
    if (head.id <= recorder->copied) return false;
    /* The oldest are about to be overwritten, and a huge recorder holds more than the journal. */
    uint64_t reach = head.max_entries - head.max_entries / 16;
    if (reach > RECORDER_RING_SLOTS) reach = RECORDER_RING_SLOTS;
    if (head.id - recorder->copied > reach) recorder->copied = head.id - reach;

    size_t size = state.recorder.layout.entry_size;
    uint64_t first = recorder->copied, count = head.id - first;
    uint64_t index = (head.next + head.max_entries - count) % head.max_entries;
    if (count > BATCH) count = BATCH;
    if (count > head.max_entries - index) count = head.max_entries - index;
    uint64_t address = head.begin + index * size;
    if (!peek(address, bytes, count * size)) return true;
    for (uint64_t i = 0; i < count; i++) {
        if (!is_entry(bytes + i * size, first + i, head.epoch)) return true;
        groups[i] = describe_entry((struct recorder_entry){bytes + i * size, address + i * size}, &ops[i]);
    }
    if (!entries_are_unmoved(recorder->address, &head, first)) return true;
    for (uint64_t i = 0; i < count; i++)
        if (groups[i])
            commit_entry(&ops[i], groups[i], (struct origin){recorder->address, index + i, first + i, head.epoch});
    recorder->copied += count;
    return recorder->copied < head.id;
}

static void refresh_open_entries(uint64_t address) {
    struct head head = {0};
    uint8_t bytes[MAX_ENTRY];
    for (int slot = 0, used = recorder_slots_in_use(); slot < used; slot++) {
        struct op *op = &journal->recorder_open[slot];
        struct origin *origin = &state.recorder.origins[slot];
        if (!op->id || origin->recorder != address) continue;
        if (!head.max_entries && !read_head(address, &head)) return;
        if (head.epoch != origin->epoch || head.id > origin->id + head.max_entries) {
            close_entry(op, OP_UNTRACKED);
        } else if (peek(head.begin + origin->index * state.recorder.layout.entry_size, bytes,
                        state.recorder.layout.entry_size) &&
                   is_entry(bytes, origin->id, origin->epoch) && ending_flags(bytes)) {
            op->finished_ns = now_ns();
            close_entry(op, ending_flags(bytes));
        }
    }
}

static void copy_recorder(uint64_t address) {
    for (struct recorder *recorder = state.recorder.recorders;
         address && recorder < state.recorder.recorders + MAX_RECORDERS; recorder++) {
        if (recorder->address && recorder->address != address) continue;
        recorder->address = address;
        refresh_open_entries(address);
        for (int round = 0; round < 2 * RECORDER_RING_SLOTS / BATCH && copy_batch(recorder); round++) {}
        return;
    }
}

static bool copy_source(uint64_t kind, uint64_t address) {
    uint64_t pointer = 0, recorder;
    if (kind == SOURCE_NONE) return true;
    if (!peek(kind == SOURCE_REGISTRY ? address + REGISTRY_FIRST_NODE : address, &pointer, sizeof pointer))
        return false;
    if (kind == SOURCE_POINTER) copy_recorder(pointer);
    for (int node = 0; kind == SOURCE_REGISTRY && pointer && node < MAX_RECORDERS; node++) {
        if (peek(pointer + REGISTRY_NODE_VALUE, &recorder, sizeof recorder)) copy_recorder(recorder);
        if (!peek(pointer, &pointer, sizeof pointer)) break;
    }
    return true;
}

/* A copy is put off while calls keep coming and the taps have seen all recent entries. */
bool recorder_copy_is_due(void) {
    struct recorder_copy *copy = &state.recorder;
    uint64_t new_events = journal->header.tap_events - copy->seen_tap_events;
    copy->seen_tap_events += new_events;
    copy->put_off_events += new_events;
    bool repeats_taps = new_events && copy->last_id >= MIN_ENTRIES_TO_SLOW_DOWN &&
                        now_ns() - copy->last_untapped_ns >= URGENT_AFTER_UNTAPPED_NS;
    if (repeats_taps && ++copy->put_off_beats < MAX_PUT_OFF_BEATS && copy->put_off_events < MAX_PUT_OFF_EVENTS)
        return false;
    copy->put_off_beats = copy->put_off_events = 0;
    return true;
}

void recorder_copy_sync(void) {
    const struct control *control = &journal->control;
    if (!OBSERVE(control->recorder_found) || journal->header.recorder_state == RECORDER_UNREADABLE) return;
    if (__atomic_test_and_set(&state.recorder.busy, __ATOMIC_ACQUIRE)) return;
    if (!state.recorder.layout.entry_size) state.recorder.layout = control->layout;
    bool readable = layout_fits(&state.recorder.layout);
    for (int i = 0; readable && i < RECORDER_SOURCES; i++)
        readable = copy_source(control->sources[2 * i], control->sources[2 * i + 1]);
    PUBLISH(journal->header.recorder_state, readable ? RECORDER_LIVE : RECORDER_UNREADABLE);
    __atomic_clear(&state.recorder.busy, __ATOMIC_RELEASE);
}
