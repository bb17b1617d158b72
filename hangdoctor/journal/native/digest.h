/* Hashing, and the digest of a group's calls. The journal and the NCCL trace share these. */
#pragma once
#include "layout.h" /* generated from ../layout.py */

#define PUBLISH(field, value) __atomic_store_n(&(field), (value), __ATOMIC_RELEASE)
#define OBSERVE(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)

#define HASH_SEED 0xcbf29ce484222325u
#define HASH_MULTIPLIER 0x9e3779b97f4a7c15u

static inline uint64_t hash_word(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * HASH_MULTIPLIER;
    return hash ^ (hash >> 29);
}

/* From the first number in a data type's name, such as torch.bfloat16 or ncclFloat8e4m3. */
static inline uint64_t element_bytes(const char *dtype, size_t capacity) {
    uint64_t bits = 0;
    for (const char *at = dtype; at < dtype + capacity && *at; at++) {
        if (*at >= '0' && *at <= '9') bits = 10 * bits + (uint64_t)(*at - '0');
        else if (bits) break;
    }
    return bits < 8 ? 1 : bits / 8;
}

static inline uint32_t term_of(uint32_t signature, uint64_t position) {
    return (uint32_t)hash_word(signature, position << 32);
}

/* Each level has the sum as it was at its two latest multiples of 2**level. Two levels change in an average call. */
static inline __attribute__((always_inline)) void add_to_digest(struct call_digest *digest, uint64_t position,
                                                                uint32_t term) {
    uint64_t last = digest->position;
    uint32_t before = digest->sums[last & 1], after = before + term;
    for (unsigned level = 0; level < DIGEST_LEVELS && position >> level != last >> level; level++) {
        uint64_t multiple = position >> level;
        digest->sums[2 * level + (multiple & 1)] = multiple << level == position ? after : before;
        if (multiple - (last >> level) > 1) digest->sums[2 * level + (~multiple & 1)] = before;
    }
    PUBLISH(digest->position, position);
}
