/* The call site of a tapped operation, interned so that a repeat costs one walk and one hash. */
#include "agent.h"

#define USER_FRAMES 6
#define CODE_SLOTS 4096

/* Holds a reference, so that an address always means the same code. */
struct known_code { PyCodeObject *code; uint32_t text, digest; bool library; };

static struct known_code codes[CODE_SLOTS];
static struct intern_table sites;

void forget_sites(void) {
    memset(codes, 0, sizeof codes);
    memset(&sites, 0, sizeof sites);
}

static int last_instruction(PyFrameObject *frame) {
#if PY_VERSION_HEX >= 0x030B0000
    return PyFrame_GetLasti(frame);
#else
    return frame->f_lasti * 2;
#endif
}

static struct known_code *code_slot(PyCodeObject *code) {
    uint64_t hash = hash_word(HASH_SEED, (uintptr_t)code);
    for (size_t probe = 0; probe < 32; probe++) {
        struct known_code *slot = &codes[(hash + probe) % CODE_SLOTS];
        if (slot->code == code || !slot->code) return slot;
    }
    return NULL;
}

/* Returns NULL when the table is crowded, or with an error set. */
static struct known_code *know_code(PyCodeObject *code) {
    struct known_code *slot = code_slot(code);
    if (!slot || slot->code) return slot;
    PyObject *library = PyObject_CallOneArg(callbacks.is_library, code->co_filename);
    if (!library) return NULL;
    bool is_library = library == Py_True;
    Py_DECREF(library);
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

int site_of(PyFrameObject *frame, uint32_t *site, uint32_t *digest) {
    struct step steps[MAX_SITE_FRAMES];
    size_t count = 0, user_frames = 0;
    uint64_t hash = HASH_SEED;
    Py_XINCREF(frame);
    while (frame) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        struct known_code *known = know_code(code);
        Py_DECREF(code);
        if (!known) break;
        steps[count] = (struct step){known, last_instruction(frame)};
        hash = hash_word(hash_word(hash, (uintptr_t)code), (uint64_t)steps[count].instruction);
        user_frames += !known->library;
        if (++count == MAX_SITE_FRAMES || user_frames == USER_FRAMES) break;
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    if (PyErr_Occurred()) return absorb_error();
    struct interned *interned = intern_find(&sites, hash);
    if (!interned) return 0;
    if (!interned->digest) describe_site(interned, steps, count);
    *site = interned->id;
    *digest = interned->digest;
    return 0;
}
