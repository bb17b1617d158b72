/* A hash of what must be equal on every member of a collective. It follows analysis/align/signatures.py, which has
   the last word: a difference here only makes the coordinator look at the calls. */
#include <string.h>

#include "writer.h"

#define MAX_NAME 64

struct name {
    char text[MAX_NAME];
};

static struct name name_of(uint32_t id) {
    struct name name = {""};
    uint32_t size;
    if (!id || id > TEXT_SLOTS - sizeof size) return name;
    memcpy(&size, journal->text + id, sizeof size);
    if (size >= MAX_NAME) size = MAX_NAME - 1;
    if (size <= TEXT_SLOTS - sizeof size - id) memcpy(name.text, journal->text + id + sizeof size, size);
    return name;
}

static bool starts_with(const struct name *name, const char *start) {
    return !strncmp(name->text, start, strlen(start));
}

static uint64_t hash_family(const struct name *name) {
    static const char families[][16] = {"all_gather", "all_reduce", "all_to_all", "reduce_scatter"};
    for (size_t i = 0; i < sizeof families / sizeof *families; i++)
        if (starts_with(name, families[i])) return i;
    return hash_bytes(name->text, strlen(name->text));
}

static bool is_rooted(const struct name *name) {
    static const char rooted[][16] = {"broadcast", "reduce", "gather", "scatter"};
    for (size_t i = 0; i < sizeof rooted / sizeof *rooted; i++)
        if (!strcmp(name->text, rooted[i])) return true;
    return false;
}

struct cursor {
    const uint8_t *at, *end;
};

static inline uint64_t next_number(struct cursor *cursor) {
    if (cursor->at < cursor->end && *cursor->at < 0x80) return *cursor->at++;
    uint64_t number = 0;
    for (unsigned shift = 0; cursor->at < cursor->end && shift < 64; shift += 7) {
        number |= (uint64_t)(*cursor->at & 0x7f) << shift;
        if (*cursor->at++ < 0x80) break;
    }
    return number;
}

struct tensor {
    uint32_t dtype;
    uint64_t width, dims, rows, elements;
};

/* False at the end of a list. */
static bool next_shape(struct cursor *cursor, struct tensor *tensor) {
    if (!(tensor->dtype = (uint32_t)next_number(cursor))) return false;
    tensor->dims = next_number(cursor);
    tensor->elements = tensor->rows = tensor->dims ? next_number(cursor) : 1;
    for (uint64_t dim = 1; dim < tensor->dims && cursor->at < cursor->end; dim++)
        tensor->elements *= next_number(cursor);
    return true;
}

/* `tensor` has the one before it, or zeros. */
static bool next_tensor(struct cursor *cursor, struct tensor *tensor) {
    uint32_t last_dtype = tensor->dtype;
    if (!next_shape(cursor, tensor)) return false;
    if (tensor->dtype != last_dtype) {
        struct name name = name_of(tensor->dtype);
        tensor->width = element_bytes(name.text, sizeof name.text);
    }
    return true;
}

struct tensors {
    struct cursor start;
    struct tensor first;
    uint64_t count, bytes, hash_of_parts;
    bool is_uneven;
};

static struct tensors next_tensors(struct cursor *cursor) {
    struct tensors found = {.start = *cursor};
    for (struct tensor tensor = {0}; next_tensor(cursor, &tensor);) {
        uint64_t bytes = tensor.width * tensor.elements;
        if (!found.count++) found.first = tensor;
        found.is_uneven |= bytes != found.first.width * found.first.elements;
        found.bytes += bytes;
        found.hash_of_parts = hash_word(found.hash_of_parts + 1, bytes);
    }
    return found;
}

bool sizes_may_differ(uint32_t name_id) {
    struct name name = name_of(name_id);
    return starts_with(&name, "all_to_all") || !strcmp(name.text, "barrier");
}

uint32_t call_signature(const struct op *op, const uint8_t *details, size_t size) {
    struct name name = name_of(op->name);
    struct cursor cursor = {details, details + size};
    struct tensors inputs = next_tensors(&cursor), outputs = next_tensors(&cursor);
    const struct tensors *payload = !inputs.count || !strcmp(name.text, "scatter") ? &outputs : &inputs;
    uint64_t hash = hash_word(hash_word(HASH_SEED, hash_family(&name)), (uint16_t)op->reduce_op);
    if (is_rooted(&name)) hash = hash_word(hash, (uint32_t)op->peer);
    if (strstr(name.text, "reduce")) { /* only a reduction interprets the bytes */
        struct name dtype = name_of(payload->first.dtype);
        hash = hash_word(hash, hash_bytes(dtype.text, strlen(dtype.text)));
    }
    bool lists_parts = !strcmp(name.text, "all_gather") && outputs.count;
    if (lists_parts && (outputs.is_uneven || outputs.bytes / outputs.count != payload->bytes))
        hash = hash_word(hash, outputs.hash_of_parts);
    return (uint32_t)(lists_parts && outputs.is_uneven ? hash : hash_word(hash, payload->bytes));
}

/* The recorder has no splits, and NCCL's entry for a scatter has other tensors on the root than elsewhere. */
bool recorded_sizes_must_agree(uint32_t name_id) {
    struct name name = name_of(name_id);
    return !strstr(name.text, "all_to_all") && !strstr(name.text, "barrier") && !strstr(name.text, ":scatter");
}

/* Its name starts with the backend's, and its data types are numbers. */
uint32_t recorded_signature(const struct op *op, const uint8_t *details, size_t size) {
    struct name name = name_of(op->name);
    struct cursor cursor = {details, details + size};
    uint64_t hash = strstr(name.text, "all_to_all") ? HASH_SEED : hash_bytes(name.text, strlen(name.text));
    for (struct tensor input; next_shape(&cursor, &input);)
        hash = hash_word(hash_word(hash, input.dtype), input.elements);
    return (uint32_t)hash;
}

/* Adds a hash of the sender, the receiver and the bytes for each member. False if the sizes are not known. */
static bool add_shares(struct group_place own, bool sends, struct tensors tensors, struct cursor *splits,
                       uint32_t *sum) {
    uint64_t split_count = next_number(splits), rows = tensors.first.rows;
    bool is_list = tensors.count == own.size && !split_count;
    bool is_divided = tensors.count == 1 && tensors.first.dims && (!split_count || split_count == own.size);
    if (!is_list && !is_divided) return false;
    uint64_t even = tensors.bytes / own.size, row_bytes = rows ? tensors.bytes / rows : 0;
    struct tensor part = {0};
    for (uint64_t other = 0; other < own.size; other++) {
        uint64_t bytes = split_count ? row_bytes * next_number(splits) : even;
        if (is_list && next_tensor(&tensors.start, &part)) bytes = part.width * part.elements;
        uint64_t pair = sends ? (uint64_t)own.rank << 32 | other : other << 32 | own.rank;
        *sum += (uint32_t)hash_word(hash_word(HASH_SEED, pair), bytes);
    }
    return true;
}

bool splits_balance(struct group_place own, const uint8_t *details, size_t size, uint32_t *balance) {
    struct cursor cursor = {details, details + size};
    struct tensors inputs = next_tensors(&cursor), outputs = next_tensors(&cursor);
    uint32_t sent = 0, expected = 0;
    if (!own.size || own.size > MAX_GROUP_SIZE || !add_shares(own, true, inputs, &cursor, &sent) ||
        !add_shares(own, false, outputs, &cursor, &expected))
        return false;
    *balance = sent - expected;
    return true;
}
