/* The one pass over every word, and the only code that differs by instruction set.
 *
 * A tile is as much of a block as the L1 cache can describe. For each group of 64 words it
 * holds the four bits of their classes as four bit planes, and how many words of each class
 * came before. Rank and select within a class are then a table look-up and a popcount.
 */
#pragma once

#include "kernels.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

enum { CLASSES = 16, GROUP = 64, TILE_GROUPS = 256, TILE = GROUP * TILE_GROUPS };

typedef struct {
    u64 planes[TILE_GROUPS][4];
    u64 changed[TILE_GROUPS];
    u16 before[TILE_GROUPS + 1][CLASSES]; /* the last row holds the tile's totals */
} tile;

/* Describes up to TILE words. Without a target, `changed` is all zeros. A last, partial group
 * is filled up with unchanged zero words. */
void scan_tile(isa, tile *, block, const u8 *target, unsigned lowest);

/* The same without a target. It also copies the words, unless `copy` is NULL. */
void scan_and_copy_tile(isa, tile *, block, u8 *copy, unsigned lowest);

/* As `scan_tile`, but only `changed` is sure to be filled. */
void compare_tile(isa, tile *, block, const u8 *target);

/* A tile's `before` class by class, as a tree of two levels to search: for every 16th group, and for every group. */
typedef struct {
    _Alignas(64) u16 coarse[CLASSES * TILE_GROUPS / 16];
    u16 fine[CLASSES * TILE_GROUPS];
} class_columns;

void fill_columns(isa, const tile *, class_columns *);

INLINE unsigned class_of(u32 word, word_format format, unsigned lowest) {
    u8 exponent = word >> format.shift & format.mask;
    u8 above = (exponent > (u8)lowest ? exponent : (u8)lowest) - (u8)lowest;
    return above < CLASSES ? above : CLASSES - 1;
}

INLINE u64 members_of(const u64 planes[4], unsigned class) {
    static const u64 flips[4][2] = {{-1, -1}, {0, -1}, {-1, 0}, {0, 0}}; /* all ones where a pair of bits has a zero */
    const u64 *low = flips[class % 4], *high = flips[class / 4];
    return (planes[0] ^ low[0]) & (planes[1] ^ low[1]) & (planes[2] ^ high[0]) & (planes[3] ^ high[1]);
}

INLINE unsigned count_ones(isa level, u64 bits) {
#if defined(__x86_64__)
    if (level == PORTABLE) { /* the builtin would be a library call */
        bits -= bits >> 1 & 0x5555555555555555;
        bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
        bits = (bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F;
        return bits * 0x0101010101010101 >> 56;
    }
#endif
    (void)level;
    return __builtin_popcountll(bits);
}

/* The place of the set bit that has `skip` set bits below it. */
INLINE unsigned select_one(isa level, u64 bits, unsigned skip) {
#if defined(__x86_64__)
    if (level != PORTABLE) { /* the intrinsic cannot appear in code that PORTABLE shares */
        __asm__("pdep %2, %1, %0" : "=r"(bits) : "r"((u64)1 << skip), "r"(bits));
        return __builtin_ctzll(bits);
    }
#endif
    (void)level;
    while (skip--) bits &= bits - 1;
    return __builtin_ctzll(bits);
}

/* A node of the tree has 16 counts that never fall, and its first is not above the rank. Gives the last such index. */
INLINE size_t descend(const u16 *counts, size_t node, u16 rank) {
#if defined(__x86_64__)
    const __m128i *halves = (const __m128i *)(counts + 16 * node), ranks = _mm_set1_epi16(rank);
    __m128i above = _mm_packs_epi16(_mm_cmpgt_epi16(halves[0], ranks), _mm_cmpgt_epi16(halves[1], ranks));
    return 16 * node + __builtin_ctz(_mm_movemask_epi8(above) | 1 << 16) - 1;
#else
    u16 not_above = 0;
#pragma GCC unroll 1 /* or it is not vectorised */
    for (size_t i = 0; i < 16; i++) not_above += counts[16 * node + i] <= rank;
    return 16 * node + not_above - 1;
#endif
}
