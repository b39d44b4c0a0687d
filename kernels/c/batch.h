/* Many blocks in one call: read, round, decode, encode, hash and write, with no Python between them.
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
    u64 (*short_digest)(const void *state); /* of 64 bits, from the same state */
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

/* Writes a range of a file from start to end. */
typedef struct {
    int descriptor;
    size_t offset;
    size_t unflushed; /* the bytes before `offset` that the disk has not been told to start on */
} file_writer;

typedef struct {
    u8 *data; /* with `keep`, room for all blocks end to end; or else at least for the largest */
    size_t room;
    bool keep;
    u8 *digests;          /* one for each block */
    file_writer *file;    /* NULL, or where the blocks go */
    change_list *changes; /* NULL, or for the words that the payloads change, counted from the first block */
    size_t most_changes;  /* it stops before a block that might not fit */
    u8 *spare;            /* with `changes`, room for the largest block */

    /* For the journal's edits. A block that is smaller whole than as changes comes alone, and is left in `data`. */
    bool is_edit, is_dense;
    u64 result; /* `result_digest` in formats/journal.py */
} scan_output;

/* Returns how many blocks it made. */
size_t scan_batch(isa, const hash_library *, const recipe *, size_t count, scan_output *);

/* Writes the words at these rising positions into the next `size` bytes of a file. False if it could not finish. */
bool edit_file(file_writer *, size_t size, unsigned width, const change_list *);

typedef struct {
    word_format format;
    u32 suspect; /* a word of this magnitude or more may be NaN or infinite */
    size_t changes;
    ptrdiff_t size; /* of the payload, or NO_ROOM */
    u8 digests[2][DIGEST];
} coding;

typedef struct {
    u8 *sides[2]; /* room for the largest block, of the base and of the target */
    u8 *payloads; /* end to end */
    size_t room;  /* it stops before a block whose size and WRITE_SLACK would not fit */
    bool needs_look;
} encode_output;

/* Each coding has two recipes, its base's and its target's. Returns how many blocks it coded.
 * With `needs_look` the last of them may be smaller dense, or may hold a NaN, and is left in `sides`. */
size_t encode_batch(isa, const hash_library *, const recipe *, coding *, size_t count, encode_output *);
