#include "scan.h"

#include <string.h>

/* The hardware prefetcher stops at page ends; this carries the stream across them. */
INLINE void prefetch_ahead(const u8 *group) {
    __builtin_prefetch((const void *)((uintptr_t)group + 4096), 0, 2);
    __builtin_prefetch((const void *)((uintptr_t)group + 4096 + 64), 0, 2);
}

INLINE void count_classes(isa level, tile *t, size_t group) {
    const u64 *p = t->planes[group];
    u64 low[4] = {~p[0] & ~p[1], p[0] & ~p[1], ~p[0] & p[1], p[0] & p[1]};
    u64 high[4] = {~p[2] & ~p[3], p[2] & ~p[3], ~p[2] & p[3], p[2] & p[3]};
    const loose_u64 *before = (const loose_u64 *)t->before[group];
    for (unsigned h = 0; h < 4; h++) { /* four 16-bit counters at a time */
        u64 counts = 0;
        for (unsigned l = 0; l < 4; l++) counts |= (u64)count_ones(level, low[l] & high[h]) << 16 * l;
        ((loose_u64 *)t->before[group + 1])[h] = before[h] + counts;
    }
}

/* Collects one bit of each of 64 bytes. The multiplication moves eight of them to the top byte. */
INLINE u64 bit_plane(const u8 bytes[GROUP], unsigned bit) {
    u64 plane = 0;
    for (unsigned i = 0; i < 8; i++) {
        u64 spread = ((const loose_u64 *)bytes)[i] >> bit & 0x0101010101010101;
        plane |= (spread * 0x0102040810204080 >> 56) << 8 * i;
    }
    return plane;
}

INLINE void scan_group(isa level, tile *t, size_t group, const u8 *base, const u8 *target,
                       word_format format, unsigned lowest) {
    u8 notes[GROUP];
    for (unsigned i = 0; i < GROUP; i++) {
        u32 word = load_word(base, i, format.width);
        notes[i] = class_of(word, format, lowest) | (word != load_word(target, i, format.width)) << 4;
    }
    for (unsigned bit = 0; bit < 4; bit++) t->planes[group][bit] = bit_plane(notes, bit);
    t->changed[group] = base == target ? 0 : bit_plane(notes, 4);
    count_classes(level, t, group);
}

INLINE void scan_format(isa level, tile *t, block b, const u8 *target, word_format format, unsigned lowest) {
    for (size_t group = 0, at = 0; group < b.words / GROUP; group++, at += GROUP * format.width) {
        prefetch_ahead(b.base + at), prefetch_ahead(target + at);
        scan_group(level, t, group, b.base + at, target + at, format, lowest);
    }
}

/* Constant formats let the compiler vectorise each case. */
INLINE void scan_any(isa level, tile *t, block b, const u8 *target, unsigned lowest) {
    unsigned width = b.format.width, shift = b.format.shift, mask = b.format.mask;
    if (width == 1) scan_format(level, t, b, target, (word_format){1, shift, mask}, lowest);
    else if (width == 4) scan_format(level, t, b, target, (word_format){4, shift, mask}, lowest);
    else if (shift == 7) scan_format(level, t, b, target, (word_format){2, 7, mask}, lowest);
    else scan_format(level, t, b, target, (word_format){2, shift, mask}, lowest);
}

#if defined(__x86_64__)
#include <immintrin.h>

isa best_isa(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return PORTABLE;
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vpopcntdq") ? AVX512 : AVX2;
}

FOR_AVX2 static void scan_any_avx2(tile *t, block b, const u8 *target, unsigned lowest) {
    scan_any(AVX2, t, b, target, lowest);
}

/* 32 words to 32 bytes. Packing works within 128-bit lanes, so the quarters need reordering. */
#define IN_ORDER_256(packed) _mm256_permute4x64_epi64(packed, 0xD8)

FOR_AVX2 static void scan_16_avx2(tile *t, block b, const u8 *target, unsigned lowest) {
    const __m128i shift = _mm_cvtsi32_si128(b.format.shift);
    const __m256i mask = _mm256_set1_epi16(b.format.mask), floor = _mm256_set1_epi8(lowest);
    const __m256i *old = (const __m256i *)b.base, *new = (const __m256i *)target;
    for (size_t group = 0; group < b.words / GROUP; group++) {
        prefetch_ahead((const u8 *)old), prefetch_ahead((const u8 *)new);
        for (unsigned half = 0; half < 2; half++, old += 2, new += 2) {
            __m256i x = _mm256_loadu_si256(old), y = _mm256_loadu_si256(old + 1);
            __m256i same = _mm256_packs_epi16(_mm256_cmpeq_epi16(x, _mm256_loadu_si256(new)),
                                              _mm256_cmpeq_epi16(y, _mm256_loadu_si256(new + 1)));
            ((loose_u32 *)&t->changed[group])[half] = ~_mm256_movemask_epi8(IN_ORDER_256(same));

            __m256i exponents = _mm256_packus_epi16(_mm256_and_si256(_mm256_srl_epi16(x, shift), mask),
                                                    _mm256_and_si256(_mm256_srl_epi16(y, shift), mask));
            __m256i classes = _mm256_min_epu8(_mm256_subs_epu8(IN_ORDER_256(exponents), floor),
                                              _mm256_set1_epi8(CLASSES - 1));
            for (unsigned bit = 0; bit < 4; bit++)
                ((loose_u32 *)&t->planes[group][bit])[half] =
                    _mm256_movemask_epi8(_mm256_slli_epi16(classes, 7 - bit));
        }
        if (group) count_classes(AVX2, t, group - 1); /* one behind, when the stores have settled */
    }
    if (b.words >= GROUP) count_classes(AVX2, t, b.words / GROUP - 1);
}

FOR_AVX512 static void scan_16_avx512(tile *t, block b, const u8 *target, unsigned lowest) {
    const __m512i shift = _mm512_set1_epi16(b.format.shift), mask = _mm512_set1_epi16(b.format.mask);
    const __m512i floor = _mm512_set1_epi8(lowest), in_order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
    /* Lane c of flips[bit] is all ones where class c has that bit clear. */
    const __m512i flips[3] = {_mm512_maskz_set1_epi64(0x55, -1), _mm512_maskz_set1_epi64(0x33, -1),
                              _mm512_maskz_set1_epi64(0x0F, -1)};
    const __m512i *old = (const __m512i *)b.base, *new = (const __m512i *)target;
    __m256i before = _mm256_setzero_si256();
    for (size_t group = 0; group < b.words / GROUP; group++, old += 2, new += 2) {
        prefetch_ahead((const u8 *)old), prefetch_ahead((const u8 *)new);
        __m512i x = _mm512_loadu_si512(old), y = _mm512_loadu_si512(old + 1);
        t->changed[group] = _mm512_kunpackd(_mm512_cmpneq_epi16_mask(y, _mm512_loadu_si512(new + 1)),
                                            _mm512_cmpneq_epi16_mask(x, _mm512_loadu_si512(new)));

        __m512i exponents = _mm512_packus_epi16(_mm512_and_si512(_mm512_srlv_epi16(x, shift), mask),
                                                _mm512_and_si512(_mm512_srlv_epi16(y, shift), mask));
        __m512i classes = _mm512_subs_epu8(_mm512_permutexvar_epi64(in_order, exponents), floor);
        classes = _mm512_min_epu8(classes, _mm512_set1_epi8(CLASSES - 1));
        u64 *planes = t->planes[group];
        for (unsigned bit = 0; bit < 4; bit++)
            planes[bit] = _mm512_test_epi8_mask(classes, _mm512_set1_epi8(1 << bit));

        __m512i members = _mm512_set1_epi64(-1), top = _mm512_set1_epi64(planes[3]);
        for (unsigned bit = 0; bit < 3; bit++)
            members = _mm512_and_si512(members, _mm512_xor_si512(_mm512_set1_epi64(planes[bit]), flips[bit]));
        __m128i lower = _mm512_cvtepi64_epi16(_mm512_popcnt_epi64(_mm512_andnot_si512(top, members)));
        __m128i upper = _mm512_cvtepi64_epi16(_mm512_popcnt_epi64(_mm512_and_si512(top, members)));
        before = _mm256_add_epi16(before, _mm256_set_m128i(upper, lower));
        _mm256_storeu_si256((__m256i *)t->before[group + 1], before);
    }
}

static void scan_whole_groups(isa level, tile *t, block b, const u8 *target, unsigned lowest) {
    if (level == PORTABLE) scan_any(PORTABLE, t, b, target, lowest);
    else if (b.format.width != 2) scan_any_avx2(t, b, target, lowest);
    else if (level == AVX2) scan_16_avx2(t, b, target, lowest);
    else scan_16_avx512(t, b, target, lowest);
}
#else
isa best_isa(void) { return PORTABLE; }
#define scan_whole_groups(level, ...) ((void)level, scan_any(PORTABLE, __VA_ARGS__))
#endif

void scan_tile(isa level, tile *t, block b, const u8 *target, unsigned lowest) {
    if (!target) target = b.base;
    memset(t->before[0], 0, sizeof t->before[0]);
    scan_whole_groups(level, t, b, target, lowest);

    size_t group = b.words / GROUP, rest = b.words % GROUP * b.format.width;
    if (rest) {
        u8 old[4 * GROUP] = {0}, new[4 * GROUP] = {0};
        memcpy(old, b.base + group * GROUP * b.format.width, rest);
        memcpy(new, target + group * GROUP * b.format.width, rest);
        scan_group(PORTABLE, t, group++, old, new, b.format, lowest);
    }
    for (; group < TILE_GROUPS; group++) {
        t->changed[group] = 0;
        memcpy(t->before[group + 1], t->before[group], sizeof t->before[0]);
    }
}
