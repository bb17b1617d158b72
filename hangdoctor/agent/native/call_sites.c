/* The call site of a tapped operation, interned so that a repeat costs one walk and one hash. */
#include "frames.h"

#define OWN_FRAMES 6 /* outside Python and torch */
#define CALLED_FRAMES 2 /* a library's outermost: a function, and perhaps its decorator */
#define APP_FRAMES 3
#define MAX_STEPS (MAX_SITE_FRAMES + CALLED_FRAMES + APP_FRAMES)
#define INNERMOST_FRAMES 4 /* usually two of torch's, and two of its caller's */
#define INNERMOST_BYTES 3072 /* of the frames that decide a usual site */

static struct known_code *code_slot(PyCodeObject *code) {
    uint64_t hash = hash_word(HASH_SEED, (uintptr_t)code);
    for (size_t probe = 0; probe < 32; probe++) {
        struct known_code *slot = &state.codes[(hash + probe) % CODE_SLOTS];
        if (slot->code == code || !slot->code) return slot;
    }
    return NULL;
}

/* Returns NULL when the table is too full, after a fork, or with an error set. */
static struct known_code *learn_code(PyCodeObject *code) {
    struct known_code *slot = code_slot(code);
    if (!slot || slot->code) return slot;
    unsigned epoch = persistent.epoch;
    PyObject *answer = PyObject_CallOneArg(persistent.callbacks.kind_of_code, code->co_filename);
    if (!answer) return NULL;
    enum code_kind kind = (enum code_kind)PyLong_AsLong(answer);
    Py_DECREF(answer);
    if (epoch != persistent.epoch) return NULL;
    const char *file = PyUnicode_AsUTF8(code->co_filename);
    const char *function = file ? PyUnicode_AsUTF8(code->co_name) : NULL;
    if (!function) { /* a name with lone surrogates */
        PyErr_Clear();
        file = function = "?";
    }
    slot = code_slot(code); /* the callback let other threads run */
    if (!slot || slot->code) return slot;
    Py_INCREF(code);
    *slot = (struct known_code){code, intern_code(&state.python_texts, file, function),
                                (uint32_t)hash_bytes(function, strlen(function)), kind};
    return slot;
}

struct step {
    struct known_code *code;
    int instruction;
};

static void describe_site(struct interned *site, const struct step *steps, size_t count) {
    struct site_frame frames[MAX_STEPS];
    uint64_t digest = HASH_SEED;
    for (size_t i = 0; i < count; i++) {
        int line = PyCode_Addr2Line(steps[i].code->code, steps[i].instruction);
        frames[i] = (struct site_frame){steps[i].code->text, line > 0 ? (uint32_t)line : 0};
        /* torch's lines differ between a root and its receivers, so they stay out of the digest. */
        if (steps[i].code->kind != CODE_RUNTIME)
            digest = hash_word(hash_word(digest, steps[i].code->digest), frames[i].line);
    }
    site->id = intern_text(&state.python_texts, frames, count * sizeof *frames);
    site->digest = (uint32_t)digest | 1;
}

struct walk {
    struct step steps[MAX_STEPS];
    size_t count;        /* how many frames were kept */
    running_frame *last; /* the outermost that was seen */
    bool is_whole;
};

/* Returns false if the frame's code cannot be learned, which ends the walk. */
static bool visit(struct walk *walk, running_frame *frame, struct step *step) {
    *step = (struct step){learn_code(code_of(frame)), instruction_of(frame)};
    walk->last = frame;
    return walk->is_whole = step->code;
}

/* Skips the rest of a deep library. Keeps the function that the application called, and its first callers. */
static void walk_to_application(struct walk *walk, running_frame *frame) {
    struct step step, called[CALLED_FRAMES] = {0};
    for (int kept = 0; frame && kept < APP_FRAMES && visit(walk, frame, &step); frame = caller_of(frame)) {
        if (step.code->kind == CODE_LIBRARY) called[0] = called[1], called[1] = step;
        if (step.code->kind != CODE_APPLICATION) continue;
        for (int i = 0; !kept && i < CALLED_FRAMES; i++)
            if (called[i].code) walk->steps[walk->count++] = called[i];
        kept++;
        walk->steps[walk->count++] = step;
    }
}

/* Returns NULL when a table is too full, after a fork, or with an error set. */
static struct interned *find_site(running_frame *frame, struct walk *walk) {
    unsigned epoch = persistent.epoch;
    bool has_application = false;
    struct step step;
    for (int own = 0; frame && own < OWN_FRAMES && walk->count < MAX_SITE_FRAMES; frame = caller_of(frame)) {
        if (!visit(walk, frame, &step)) break;
        walk->steps[walk->count++] = step;
        own += step.code->kind != CODE_RUNTIME;
        has_application |= step.code->kind == CODE_APPLICATION;
    }
    if (walk->is_whole && !has_application) walk_to_application(walk, frame);
    if (PyErr_Occurred() || epoch != persistent.epoch) return NULL;
    uint64_t hash = HASH_SEED;
    for (size_t i = 0; i < walk->count; i++)
        hash = hash_word(hash_word(hash, (uintptr_t)walk->steps[i].code->code), (uint64_t)walk->steps[i].instruction);
    struct interned *interned = intern_find(&state.sites, hash);
    if (interned && !interned->digest) describe_site(interned, walk->steps, walk->count);
    return interned;
}

/* Leaves in `rest` the first frame that it did not take. The caller mixes the result, to keep this loop short. */
static inline uint64_t hash_frames(uint64_t hash, running_frame **rest, uint32_t count) {
    running_frame *frame = *rest;
    for (; frame && count; frame = any_caller_of(frame), count--)
        hash = (hash + instruction_key(frame)) * HASH_MULTIPLIER;
    *rest = frame;
    return hash;
}

/* Hashes the innermost frames, and as many of their callers as any site that begins with them has needed. */
static inline uint64_t hash_stack(running_frame *frame, uint32_t **callers_needed) {
    uint64_t hash = hash_frames(HASH_SEED, &frame, INNERMOST_FRAMES);
    *callers_needed = &state.callers_needed[(hash >> 32) % STACK_BEGINNINGS];
    hash = hash_frames(hash, &frame, **callers_needed);
    return hash_word(hash ^ hash >> 32, !frame); /* a stack that ends here is not one that goes on */
}

/* The interpreter's own frames count, also those after `last`: only what follows them shows if the stack ends. */
static uint32_t count_frames(running_frame *frame, running_frame *last) {
    uint32_t count = 0;
    for (running_frame *end = last ? caller_of(last) : NULL; frame != end; frame = any_caller_of(frame)) count++;
    return count;
}

static COLD int learn_stack(running_frame *frame, struct call_site *site) {
    struct walk walk;
    walk.count = 0, walk.last = NULL, walk.is_whole = true;
    struct interned *found = find_site(frame, &walk);
    if (!found) return PyErr_Occurred() ? report_internal_error(LOST_OPERATIONS) : 0;
    *site = (struct call_site){found->id, walk.count && walk.steps[0].code->kind == CODE_RUNTIME, found->digest};
    if (!walk.is_whole) return 0;
    uint32_t *callers_needed, frames = count_frames(frame, walk.last);
    hash_stack(frame, &callers_needed);
    if (frames > INNERMOST_FRAMES + *callers_needed) *callers_needed = frames - INNERMOST_FRAMES;
    uint64_t hash = hash_stack(frame, &callers_needed);
    state.recent_stacks[hash % RECENT_STACKS] = (struct recent_stack){hash, *site};
    return 0;
}

/* Python keeps a thread's frames side by side. Following their links would wait for one after another. */
HOT void prefetch_frames(void) {
    prefetch((void *)((uintptr_t)innermost_frame(PyThreadState_Get()) - INNERMOST_BYTES), INNERMOST_BYTES);
}

HOT int site_of(PyFrameObject *innermost, struct call_site *site) {
    *site = (struct call_site){0};
    if (!journal_is_grown()) return 0;
    running_frame *frame = innermost ? frame_of_object(innermost) : innermost_frame(PyThreadState_Get());
    uint32_t *callers_needed;
    uint64_t hash = hash_stack(frame, &callers_needed);
    const struct recent_stack *found = &state.recent_stacks[hash % RECENT_STACKS];
    if (found->hash != hash) return learn_stack(frame, site);
    *site = found->site;
    return 0;
}
