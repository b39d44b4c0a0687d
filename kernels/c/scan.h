/* The one pass over every word, and the search of what it finds: the code that differs by instruction set.
 *
 * A tile is as much of a block as the L1 cache can describe. For each group of 64 words it
 * holds the four bits of their classes as four bit planes, and how many words of each class
 * came before. Rank and select within a class are then a table look-up and a popcount.
 */
#pragma once

#include "kernels.h"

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

/* Turns each class in `places` into the place of its member of that rank, which the tile must have. */
void locate(isa, const tile *, const u16 *ranks, size_t count, u16 *places);

INLINE unsigned class_of(u32 word, word_format format, unsigned lowest) {
    u8 exponent = word >> format.shift & format.mask;
    u8 above = (exponent > (u8)lowest ? exponent : (u8)lowest) - (u8)lowest;
    return above < CLASSES ? above : CLASSES - 1;
}

INLINE u64 members_of(const u64 planes[4], unsigned class) {
#define FLIPS(c) {(c & 1) - 1, (c >> 1 & 1) - 1, (c >> 2 & 1) - 1, (c >> 3) - 1} /* all ones where c has a zero */
    static const u64 flips[CLASSES][4] = {FLIPS(0),  FLIPS(1),  FLIPS(2),  FLIPS(3), FLIPS(4),  FLIPS(5),
                                          FLIPS(6),  FLIPS(7),  FLIPS(8),  FLIPS(9), FLIPS(10), FLIPS(11),
                                          FLIPS(12), FLIPS(13), FLIPS(14), FLIPS(15)};
    const u64 *flip = flips[class];
    return (planes[0] ^ flip[0]) & (planes[1] ^ flip[1]) & (planes[2] ^ flip[2]) & (planes[3] ^ flip[3]);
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
