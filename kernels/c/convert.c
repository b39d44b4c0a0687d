/* Words moved about. They are bound by memory, so the compiler's vectors suffice. */
#include "kernels.h"

/* Rotating the sign to the bottom puts a BF16 or FP32 exponent into a byte of its own. */
INLINE void split(const u8 *restrict words, size_t count, unsigned width, u8 *restrict planes) {
    for (size_t i = 0; i < count; i++) {
        u32 word = load_word(words, i, width), rotated = word << 1 | word >> (8 * width - 1);
        for (unsigned plane = 0; plane < width; plane++) planes[plane * count + i] = rotated >> 8 * plane;
    }
}

INLINE void join(const u8 *restrict planes, size_t count, unsigned width, u8 *restrict words) {
    for (size_t i = 0; i < count; i++) {
        u32 rotated = 0;
        for (unsigned plane = 0; plane < width; plane++) rotated |= (u32)planes[plane * count + i] << 8 * plane;
        store_word(words, i, width, rotated >> 1 | rotated << (8 * width - 1));
    }
}

void split_planes(const u8 *words, size_t count, unsigned width, u8 *planes) {
    if (width == 2) split(words, count, 2, planes);
    else split(words, count, 4, planes);
}

void join_planes(const u8 *planes, size_t count, unsigned width, u8 *words) {
    if (width == 2) join(planes, count, 2, words);
    else join(planes, count, 4, words);
}

/* Each write misses the cache, so the next ones are fetched meanwhile. */
bool scatter(u8 *words, size_t size, unsigned width, const loose_u64 *indices, const u8 *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (i + 32 < count) __builtin_prefetch((const void *)((uintptr_t)words + indices[i + 32] * width), 1);
        if (indices[i] >= size) return false;
        if (width == 8) ((loose_u64 *)words)[indices[i]] = ((const loose_u64 *)values)[i];
        else store_word(words, indices[i], width, load_word(values, i, width));
    }
    return true;
}
