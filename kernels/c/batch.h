/* Many blocks in one call: read, round, decode, encode and hash, with no Python between them.
 *
 * Only the usual case is here. At anything else, be it a failed read or a damaged payload, a batch
 * stops. Python then does that block in the general way, which also words the error.
 */
#pragma once

#include "kernels.h"

enum { DIGEST = 16 };

typedef struct {
    u64 low, high;
} hash128;

/* XXH3 of 128 bits, from the library that Python hashes with. */
typedef struct {
    void *(*create)(void);
    int (*release)(void *state);
    int (*reset)(void *state);
    int (*update)(void *state, const void *data, size_t size);
    hash128 (*digest)(const void *state);
} hash_library;

typedef struct {
    const u8 *data;
    size_t size;
} span;

/* How to make one block: take it from a file or from memory, and decode each payload over it. */
typedef struct {
    const char *path; /* or NULL */
    const u8 *memory;
    size_t offset, size;
    bool is_rounded; /* what lies there is FP32, and twice the size */
    word_format format;
    span *payloads;
    size_t layers;
} recipe;

typedef struct {
    u8 *data; /* room for all blocks end to end; or, without `keep`, for the largest */
    bool keep;
    u8 *digests;          /* one for each block */
    change_list *changes; /* NULL, or for the words of `data` that the payloads change */
    u8 *spare;            /* with `changes`, room for the largest block */
} scan_output;

/* Returns how many blocks it made. */
size_t scan_batch(isa, const hash_library *, const recipe *, size_t count, scan_output *);

typedef struct {
    word_format format;
    u32 suspect; /* a word of this magnitude or more may be NaN or infinite */
    size_t changes;
    ptrdiff_t size; /* of the payload, or NO_ROOM */
    u8 digests[2][DIGEST];
} coding;

typedef struct {
    u8 *sides[2]; /* room for the largest block, of the base and of the target */
    u8 *payloads; /* end to end; room for all blocks and WRITE_SLACK */
    bool needs_look;
} encode_output;

/* Each coding has two recipes, its base's and its target's. Returns how many blocks it coded.
 * With `needs_look` the last of them may be smaller dense, or may hold a NaN, and is left in `sides`. */
size_t encode_batch(isa, const hash_library *, const recipe *, coding *, size_t count, encode_output *);
