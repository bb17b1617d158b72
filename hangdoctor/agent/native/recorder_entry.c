/* Turns one entry of torch's Flight Recorder into a journal record. It needs no GIL. */
#include "agent.h"

#define MAX_TENSORS 512
#define MAX_SIZES 2048

/* Short strings and vectors keep their data inside the entry. */
static bool read_pointed(struct recorder_entry entry, uint64_t pointer, void *into, size_t size) {
    uint64_t offset = pointer - entry.address;
    if (offset > state.recorder.layout.entry_size || offset + size > state.recorder.layout.entry_size)
        return peek(pointer, into, size);
    memcpy(into, entry.bytes + offset, size);
    return true;
}

static size_t read_string(struct recorder_entry entry, size_t offset, char *into, size_t capacity) {
    uint64_t size = word_at(entry.bytes, offset + 8);
    return size <= capacity && read_pointed(entry, word_at(entry.bytes, offset), into, size) ? size : 0;
}

static bool read_small_vector(struct recorder_entry entry, size_t offset, uint64_t *into, size_t capacity,
                              size_t *count) {
    *count = (uint32_t)word_at(entry.bytes, offset + 8);
    return *count <= capacity && read_pointed(entry, word_at(entry.bytes, offset), into, *count * sizeof *into);
}

struct sizes {
    uint64_t values[MAX_SIZES];
    size_t count, used;
};

static bool add_tensors(struct details *details, struct recorder_entry entry, size_t dims_at, size_t dtypes_at,
                        struct sizes *sizes) {
    uint64_t dims[MAX_TENSORS];
    uint8_t dtypes[MAX_TENSORS];
    size_t count;
    if (!read_small_vector(entry, dims_at, dims, MAX_TENSORS, &count)) return false;
    if (!peek(word_at(entry.bytes, dtypes_at), dtypes, count)) return false;
    for (size_t i = 0; i < count; i++) {
        if (dims[i] > sizes->count - sizes->used) return false;
        details_add(details, dtypes[i] + 1u);
        details_add(details, dims[i]);
        for (uint64_t dim = 0; dim < dims[i]; dim++) details_add(details, sizes->values[sizes->used++]);
    }
    details_add(details, 0);
    return true;
}

static void copy_shapes(struct recorder_entry entry, struct op *op) {
    static uint8_t scratch_details[MAX_DETAILS];
    static struct sizes scratch_sizes;
    struct details details = details_begin(op, scratch_details);
    struct sizes *sizes = &scratch_sizes;
    const struct recorder_layout *layout = &state.recorder.layout;
    sizes->used = 0;
    if (!read_small_vector(entry, layout->sizes, sizes->values, MAX_SIZES, &sizes->count) ||
        !add_tensors(&details, entry, layout->input_dims, layout->input_dtypes, sizes) ||
        !add_tensors(&details, entry, layout->output_dims, layout->output_dtypes, sizes))
        return;
    details_add(&details, 0); /* the recorder has no splits */
    details_add(&details, 0);
    details_store(&details, op);
}

/* Names come back after destroy_process_group, and a group with two backends has two slots. */
static struct group *find_group(uint64_t name_hash, uint64_t at_ns, bool on_host) {
    struct group *best = NULL;
    for (int i = 0, used = groups_in_use(); i < used; i++) {
        struct group *group = &journal->groups[i];
        if (!OBSERVE(group->serial) || group->name_hash != name_hash || group->created_ns > at_ns) continue;
        if (group->closed_ns && group->closed_ns < at_ns) continue;
        if (!best || !(group->flags & GROUP_ON_DEVICE) == on_host) best = group;
    }
    return best;
}

/* 0 while torch still tracks the entry. The reader decides what a retired one that never completed means. */
uint32_t ending_flags(const uint8_t *entry) {
    const struct recorder_layout *layout = &state.recorder.layout;
    if (entry[layout->completed] == 1) return OP_FINISHED;
    return entry[layout->retired] == 1 ? OP_FINISHED | OP_UNTRACKED : 0;
}

/* Neighbouring entries mostly have the same name, and comparing is faster than hashing. */
static uint32_t intern_name(const char *text, size_t size) {
    struct entry_name *last = &state.recorder.last_name;
    if (size != last->size || memcmp(text, last->text, size)) {
        memcpy(last->text, text, last->size = size);
        last->id = intern_text(&state.recorder.texts, text, size);
    }
    return last->id;
}

/* When the tapped call that made the entry was entered. 0 if there is none. */
static uint64_t tapped_call_ns(const struct op *op) {
    if (!was_tapped(op->thread, op->entered_ns)) return 0;
    uint64_t entered_ns = OBSERVE(state.calls[state.recorder.last_call % RECENT_CALLS].entered_ns);
    return entered_ns <= op->entered_ns ? entered_ns : 0; /* or a later call has just taken its slot */
}

struct group *describe_entry(struct recorder_entry entry, struct op *op) {
    const struct recorder_layout *layout = &state.recorder.layout;
    char name[MAX_ENTRY_NAME], group_name[MAX_ENTRY_NAME];
    memset(name, 0, sizeof "nccl-"); /* for the comparisons below */
    size_t name_size = read_string(entry, layout->name, name, sizeof name);
    size_t group_name_size = read_string(entry, layout->group_name, group_name, sizeof group_name);
    clear_op(op);
    op->seq = word_at(entry.bytes, layout->collective_seq);
    op->thread = word_at(entry.bytes, layout->thread);
    op->entered_ns = word_at(entry.bytes, layout->created);
    op->peer = op->reduce_op = -1;
    op->batch = (uint32_t)word_at(entry.bytes, layout->p2p_seq);
    if (entry.bytes[layout->is_p2p]) op->flags |= OP_P2P;
    op->flags |= ending_flags(entry.bytes);
    bool on_host = name_size > 5 && !memcmp(name, "gloo:", 5);
    struct group *group = find_group(hash_bytes(group_name, group_name_size), op->entered_ns, on_host);
    if (!group || !memchr(name, ':', name_size)) return NULL;
    /* The older backend records some captured operations, and never retires them. */
    if (group->flags & GROUP_ON_DEVICE && was_capturing(op->entered_ns)) return NULL;
    op->group = group->serial;
    op->tag = (int32_t)Py_MIN(word_at(entry.bytes, layout->timeout), INT32_MAX);
    /* The backend that came with torch 2.15 gives a captured operation no number. */
    bool counts_captured = memcmp(name, "nccl2", 5) && memcmp(name, "nccl-", 5);
    if (!(op->flags & OP_P2P)) op->seq = position_with_graphs(group, op->seq, op->entered_ns, counts_captured);
    if (name_size > 10 && !memcmp(name + name_size - 10, ":coalesced", 10)) op->flags |= OP_IRREGULAR;
    op->name = intern_name(name, name_size);
    /* The taps' positions mean nothing once threads have raced, so then the recorder log needs the details. */
    if (!(group->flags & GROUP_RACED)) op->waited_ns = tapped_call_ns(op);
    if (!op->waited_ns) {
        state.recorder.last_untapped_ns = op->entered_ns;
        copy_shapes(entry, op);
        op->site = peek_site(&state.recorder.texts, word_at(entry.bytes, layout->traceback) + layout->frames);
    }
    return group;
}
