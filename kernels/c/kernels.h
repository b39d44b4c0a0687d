/* The C kernels: plain functions over arrays, with no Python in them.
 *
 * Each gives the same bytes as its namesake in reference.py on every instruction set, and
 * checks every bound that depends on a payload. Pointers need no alignment.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the C kernels need a little-endian machine"
#endif

#define INLINE static inline __attribute__((always_inline))

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef u16 loose_u16 __attribute__((aligned(1), may_alias));
typedef u32 loose_u32 __attribute__((aligned(1), may_alias));
typedef u64 loose_u64 __attribute__((aligned(1), may_alias));
typedef float loose_f32 __attribute__((aligned(1), may_alias));

/* Each family of processors numbers its own from 1. */
typedef enum { PORTABLE, AVX2, AVX512, NEON = 1 } isa;

#if defined(__x86_64__)
#define FOR_AVX2 __attribute__((target("avx2,bmi,bmi2,lzcnt,popcnt")))
#define FOR_AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx512cd,avx2,bmi,bmi2,lzcnt,popcnt")))
#else
#define FOR_AVX2
#define FOR_AVX512
#endif
#define PICK(name, level) (level == AVX512 ? name##_AVX512 : level == AVX2 ? name##_AVX2 : name##_PORTABLE)

/* A word of `width` bytes, whose exponent is (word >> shift) & mask. Integers have mask 0. */
typedef struct {
    unsigned width, shift, mask;
} word_format;

typedef struct {
    const u8 *base;
    size_t words;
    word_format format;
} block;

/* Changed words in rising order. A kernel appends a block's, and needs room for all its words. */
typedef struct {
    u8 *positions; /* a u32 each */
    u8 *values;    /* the new words; or NULL, if they are not wanted */
    size_t count;
    u32 start; /* the position of the block's first word */
    u8 *replaced; /* the old words, or NULL */
} change_list;

/* A block is larger than the L2 cache, so the coder hashes each tile while it has it at hand. */
typedef struct {
    int (*update)(void *state, const void *data, size_t size);
    void *state;
} running_hash;

/* What a caller wants of a payload. Any may be NULL. */
typedef struct {
    u8 *target; /* it may be the base itself */
    change_list *changes;
    const running_hash *hash; /* of the target */
} decode_output;

enum { MAX_WORDS = 1 << 21 };
enum { DAMAGED = -1, NO_ROOM = -2, NO_MEMORY = -3 };
enum { WRITE_SLACK = 8 }; /* the encoder may scribble this far past its capacity */

isa best_isa(void);

/* Returns the payload's size (0 if nothing changed) or an error, and counts the changes.
 * `hashes` is NULL, or has the base's and the target's. */
ptrdiff_t sparse_encode(isa, block, const u8 *target, bool with_steps, u8 *payload, size_t capacity,
                        size_t *changes, const running_hash *hashes);

/* Returns the number of changes, or an error. A payload without steps gives only their positions. */
ptrdiff_t sparse_decode(isa, block, const u8 *payload, size_t size, bool with_steps, decode_output);

/* Rising positions, and for each a step that is not zero. */
typedef struct {
    loose_u32 *positions, *steps;
    size_t count;
} step_list;

/* They return the payload's size and the number of steps, or an error. The decoder needs room for every word. */
ptrdiff_t encode_steps(isa, step_list, size_t words, u8 *payload, size_t capacity);
ptrdiff_t decode_steps(isa, const u8 *payload, size_t size, size_t words, step_list out);

void list_differences(isa, block, const u8 *target, change_list *);

/* The differences with their values. `indices` and `values` have room for every word; `mirror` is the base or NULL. */
size_t changes(isa, block, const u8 *target, u64 start, u8 *mirror, loose_u64 *indices, u8 *values);

/* False, after writing some, if an index is out of range. */
bool scatter(u8 *words, size_t size, unsigned width, const loose_u64 *indices, const u8 *values, size_t count);

void split_planes(const u8 *words, size_t count, unsigned width, u8 *planes);
void join_planes(const u8 *planes, size_t count, unsigned width, u8 *words);
void round_to_bf16(isa, const u8 *floats, size_t count, u8 *halves);

typedef struct {
    float gain;
    unsigned value_bits;
    int is_gated, from_bf16;
} gate_settings;

typedef struct {
    float step, inverse;
} grid;

enum { SIZE_BINS = 1 << 15, MOST_STEPS = 1 << 30 };

typedef struct {
    float lr, momentum, trainers;
} step_settings;

/* Each shard is a span of rising positions and their values. The step uses the spans up. */
typedef struct {
    const loose_u32 *positions;
    const loose_f32 *values;
    loose_u64 (*spans)[2];
    size_t count;
} shard_list;

void count_sizes(isa, size_t count, const void *start, const void *trained, const void *buffer, void *counts);

/* These say whether all results are finite. */
bool gate(isa, gate_settings, size_t count, const void *theta, const void *trained, void *buffer, void *sent,
          void *before, void *after);
bool round_to_grid(isa, grid, size_t count, const void *start, const void *trained, void *buffer, void *steps);
bool outer_step(isa, step_settings, shard_list, size_t count, void *theta, void *momentum);

/* `count` elements of a BF16 matrix in row order, from element `start` on. */
typedef struct {
    const loose_u16 *halves;
    size_t count, start, columns;
} matrix_run;

enum { FP8_TILE = 128 };

INLINE size_t fp8_tiles(size_t length) { return (length + FP8_TILE - 1) / FP8_TILE; }

/* `maxima` and `multipliers` have a value for each tile, up to the last row that the run touches. */
void raise_maxima(isa, matrix_run, void *maxima);
void quantise(isa, matrix_run, const void *multipliers, u8 *out);

INLINE u32 bits_of(float value) {
    u32 bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(u32 bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE u32 load_word(const u8 *words, size_t index, unsigned width) {
    if (width == 1) return words[index];
    return width == 2 ? ((const loose_u16 *)words)[index] : ((const loose_u32 *)words)[index];
}

INLINE void store_word(u8 *words, size_t index, unsigned width, u32 word) {
    if (width == 1) words[index] = (u8)word;
    else if (width == 2) ((loose_u16 *)words)[index] = (u16)word;
    else ((loose_u32 *)words)[index] = word;
}

/* To nearest, ties to even; every NaN becomes 0xFFFF, as in torch on x86-64. */
INLINE u16 bf16_of(u32 bits) {
    bool is_nan = (int32_t)(bits & 0x7FFFFFFF) > 0x7F800000;
    return (u16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 | -(u32)is_nan);
}
