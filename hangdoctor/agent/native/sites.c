/* The call site of a tapped operation, interned so that a repeat costs one walk and one hash. */
#include "frames.h"

#define USER_FRAMES 6
#define CODE_SLOTS 4096
#define RECENT_STACKS 128

/* Holds a reference, so that an address always means the same code. */
struct known_code { PyCodeObject *code; uint32_t text, digest; bool library; };

static struct known_code codes[CODE_SLOTS];
static struct intern_table sites;
HOT_DATA static struct interned recent[RECENT_STACKS]; /* by the whole stack, which takes no look at any code */

void forget_sites(void) {
    memset(codes, 0, sizeof codes);
    memset(recent, 0, sizeof recent);
    memset(&sites, 0, sizeof sites);
}

static struct known_code *code_slot(PyCodeObject *code) {
    uint64_t hash = hash_word(HASH_SEED, (uintptr_t)code);
    for (size_t probe = 0; probe < 32; probe++) {
        struct known_code *slot = &codes[(hash + probe) % CODE_SLOTS];
        if (slot->code == code || !slot->code) return slot;
    }
    return NULL;
}

/* Returns NULL when the table is crowded, after a fork, or with an error set. */
static struct known_code *know_code(PyCodeObject *code) {
    struct known_code *slot = code_slot(code);
    if (!slot || slot->code) return slot;
    unsigned epoch = journal_epoch;
    PyObject *library = PyObject_CallOneArg(callbacks.is_library, code->co_filename);
    if (!library) return NULL;
    bool is_library = library == Py_True;
    Py_DECREF(library);
    if (epoch != journal_epoch) return NULL;
    const char *file = PyUnicode_AsUTF8(code->co_filename);
    const char *function = file ? PyUnicode_AsUTF8(code->co_name) : NULL;
    if (!function) { /* a name with lone surrogates */
        PyErr_Clear();
        file = function = "?";
    }
    slot = code_slot(code); /* the callback let other threads run */
    if (!slot || slot->code) return slot;
    Py_INCREF(code);
    *slot = (struct known_code){code, intern_code(&python_texts, file, function),
                                (uint32_t)hash_bytes(function, strlen(function)), is_library};
    return slot;
}

struct step { struct known_code *code; int instruction; };

static void describe_site(struct interned *site, const struct step *steps, size_t count) {
    struct site_frame frames[MAX_SITE_FRAMES];
    uint64_t digest = HASH_SEED;
    for (size_t i = 0; i < count; i++) {
        int line = PyCode_Addr2Line(steps[i].code->code, steps[i].instruction);
        frames[i] = (struct site_frame){steps[i].code->text, line > 0 ? (uint32_t)line : 0};
        /* Library lines differ between a root and its receivers, so they stay out of the digest. */
        if (!steps[i].code->library) digest = hash_word(hash_word(digest, steps[i].code->digest), frames[i].line);
    }
    site->id = intern_text(&python_texts, frames, count * sizeof *frames);
    site->digest = (uint32_t)digest | 1;
}

/* Returns NULL when a table is crowded, after a fork, or with an error set. */
static struct interned *find_site(running_frame *frame, bool *is_whole) {
    struct step steps[MAX_SITE_FRAMES];
    size_t count = 0, user_frames = 0;
    uint64_t hash = HASH_SEED;
    unsigned epoch = journal_epoch;
    for (; frame; frame = caller_of(frame)) {
        PyCodeObject *code = code_of(frame);
        struct known_code *known = know_code(code);
        if (!(*is_whole = known)) break;
        steps[count] = (struct step){known, instruction_of(frame)};
        hash = hash_word(hash_word(hash, (uintptr_t)code), (uint64_t)steps[count].instruction);
        user_frames += !known->library;
        if (++count == MAX_SITE_FRAMES || user_frames == USER_FRAMES) break;
    }
    if (PyErr_Occurred() || epoch != journal_epoch) return NULL;
    struct interned *interned = intern_find(&sites, hash);
    if (interned && !interned->digest) describe_site(interned, steps, count);
    return interned;
}

/* Twice a site's depth, since the interpreter may put a frame of its own under each. */
static uint64_t hash_stack(running_frame *frame) {
    uint64_t hash = HASH_SEED;
    for (int depth = 0; frame && depth < 2 * MAX_SITE_FRAMES; frame = any_caller_of(frame), depth++)
        hash = hash_word(hash, place_of(frame));
    return hash;
}

int site_of(PyFrameObject *innermost, uint32_t *site, uint32_t *digest) {
    if (!journal_is_grown()) return 0;
    running_frame *frame = innermost ? frame_of_object(innermost) : innermost_frame(PyThreadState_Get());
    uint64_t hash = hash_stack(frame);
    struct interned *found = &recent[hash % RECENT_STACKS];
    if (found->hash != hash) {
        bool is_whole = true;
        if (!(found = find_site(frame, &is_whole))) return PyErr_Occurred() ? absorb_error() : 0;
        if (is_whole) recent[hash % RECENT_STACKS] = (struct interned){hash, found->id, found->digest};
    }
    *site = found->id;
    *digest = found->digest;
    return 0;
}
