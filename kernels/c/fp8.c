/* BF16 matrices as E4M3 with a scale for each tile. The twin of fp8_reference.py.
 *
 * A run is cut into stretches, each within one row of one tile, whose loops the compiler turns into vectors.
 */
#include "kernels.h"

enum { BF16_INFINITY = 0x7F80, E4M3_NAN = 0x7F, LARGEST = 0x43E00000, LEAST_NORMAL = 0x3C800000 };

INLINE size_t least(size_t a, size_t b) { return a < b ? a : b; }

INLINE u16 largest_finite(const loose_u16 *halves, size_t count, int16_t largest) {
    for (size_t i = 0; i < count; i++) {
        int16_t magnitude = halves[i] & 0x7FFF;
        magnitude = magnitude < BF16_INFINITY ? magnitude : 0;
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

/* Floats that are not negative compare as their bits do. Adding 2^14 rounds to E4M3's subnormals. */
INLINE void to_e4m3(const loose_u16 *restrict halves, size_t count, float multiplier, u8 *restrict out) {
    for (size_t i = 0; i < count; i++) {
        u32 half = halves[i], magnitude = half & 0x7FFF;
        u32 bits = bits_of(float_of(magnitude << 16) * multiplier);
        bits = bits < LARGEST ? bits : LARGEST;
        u32 normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
        u32 subnormal = bits_of(float_of(bits) + 0x1p14f), is_subnormal = -(u32)((int32_t)bits < LEAST_NORMAL);
        u32 code = (subnormal & is_subnormal) | (normal & ~is_subnormal) | -(u32)((int32_t)magnitude >= BF16_INFINITY);
        out[i] = (code & E4M3_NAN) | (half >> 8 & 0x80);
    }
}

/* With `out` it quantises by `multipliers`; without, it raises `maxima`. */
INLINE void walk(matrix_run run, loose_u16 *maxima, const loose_f32 *multipliers, u8 *out) {
    size_t row = run.start / run.columns, column = run.start % run.columns;
    for (size_t at = 0, length; at < run.count; at += length) {
        size_t tile = row / FP8_TILE * fp8_tiles(run.columns) + column / FP8_TILE;
        length = least(least(FP8_TILE - column % FP8_TILE, run.columns - column), run.count - at);
        if (out) to_e4m3(run.halves + at, length, multipliers[tile], out + at);
        else maxima[tile] = largest_finite(run.halves + at, length, maxima[tile]);
        if ((column += length) == run.columns) row++, column = 0;
    }
}

#define COMPILE(level, attributes)                                                                       \
    attributes static void walk_##level(matrix_run run, void *maxima, const void *multipliers, u8 *out) { \
        walk(run, maxima, multipliers, out);                                                             \
    }
COMPILE(PORTABLE, )
COMPILE(AVX2, FOR_AVX2)
COMPILE(AVX512, FOR_AVX512)

void raise_maxima(isa level, matrix_run run, void *maxima) { PICK(walk, level)(run, maxima, NULL, NULL); }

void quantise(isa level, matrix_run run, const void *multipliers, u8 *out) {
    PICK(walk, level)(run, NULL, multipliers, out);
}
