/* From a class and a rank to a place in a tile: find the group, and then the member within it. */
#include "scan.h"

/* A binary search of the class's column. */
static void locate_portable(const tile *t, const u16 *ranks, size_t count, u16 *places) {
    for (size_t i = 0; i < count; i++) {
        const u16 *column = &t->before[0][places[i]];
        size_t row = 0;
        for (size_t jump = TILE_GROUPS / 2 * CLASSES; jump >= CLASSES; jump /= 2)
            row = column[row + jump] <= ranks[i] ? row + jump : row;
        size_t group = row / CLASSES;
        u64 members = members_of(t->planes[group], places[i]);
        for (unsigned skip = ranks[i] - column[row]; skip; skip--) members &= members - 1;
        places[i] = group * GROUP + __builtin_ctzll(members);
    }
}

#if defined(__x86_64__)
#include <immintrin.h>

/* Every `step`th row of `before`, as columns end to end. Three interleavings turn eight rows around. */
FOR_AVX2 INLINE void transpose_avx2(const tile *t, size_t step, u16 *columns) {
    for (size_t first = 0, height = TILE_GROUPS / step; first < height; first += 8) {
        __m256i rows[8], mixed[8];
        for (unsigned i = 0; i < 8; i++) rows[i] = _mm256_loadu_si256((const __m256i *)t->before[(first + i) * step]);
        for (unsigned round = 0; round < 3; round++) {
            for (unsigned i = 0; i < 4; i++) {
                mixed[2 * i] = _mm256_unpacklo_epi16(rows[i], rows[i + 4]);
                mixed[2 * i + 1] = _mm256_unpackhi_epi16(rows[i], rows[i + 4]);
            }
            for (unsigned i = 0; i < 8; i++) rows[i] = mixed[i];
        }
        for (unsigned class = 0; class < 8; class++) {
            *(__m128i *)(columns + class * height + first) = _mm256_castsi256_si128(rows[class]);
            *(__m128i *)(columns + (class + 8) * height + first) = _mm256_extracti128_si256(rows[class], 1);
        }
    }
}

/* A node has 16 counts that never fall, of which the first is not above the rank. Gives the index of the last such. */
FOR_AVX2 INLINE size_t descend_avx2(const u16 *counts, size_t node, u16 rank) {
    __m256i above = _mm256_cmpgt_epi16(((const __m256i *)counts)[node], _mm256_set1_epi16(rank));
    return 16 * node + _tzcnt_u32(_mm256_movemask_epi8(above)) / 2 - 1;
}

/* The columns form a tree of two levels, with a root for each class. */
FOR_AVX2 static void locate_avx2(const tile *t, const u16 *ranks, size_t count, u16 *places) {
    _Alignas(32) u16 coarse[CLASSES * TILE_GROUPS / 16], fine[CLASSES * TILE_GROUPS];
    transpose_avx2(t, 16, coarse), transpose_avx2(t, 1, fine);
    /* Short loops, so that the processor overlaps many turns. */
    for (size_t i = 0; i < count; i++) places[i] = descend_avx2(coarse, places[i], ranks[i]);
    for (size_t i = 0; i < count; i++) places[i] = descend_avx2(fine, places[i], ranks[i]);
    for (size_t i = 0; i < count; i++) {
        size_t index = places[i], group = index % TILE_GROUPS;
        u64 members = members_of(t->planes[group], index / TILE_GROUPS);
        places[i] = group * GROUP + _tzcnt_u64(_pdep_u64((u64)1 << (ranks[i] - fine[index]), members));
    }
}
#else
#define locate_avx2 locate_portable
#endif

void locate(isa level, const tile *t, const u16 *ranks, size_t count, u16 *places) {
    (level == PORTABLE ? locate_portable : locate_avx2)(t, ranks, count, places);
}
