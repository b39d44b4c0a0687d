#include "scan.h"

#include <string.h>

/* The hardware prefetcher stops at page ends; this carries the stream across them. */
INLINE void prefetch_ahead(const u8 *group) {
    __builtin_prefetch((const void *)((uintptr_t)group + 4096), 0, 2);
    __builtin_prefetch((const void *)((uintptr_t)group + 4096 + 64), 0, 2);
}

typedef u8 u8x16 __attribute__((vector_size(16)));
typedef u16 u16x16 __attribute__((vector_size(32), aligned(2), may_alias));

/* For a byte that holds two classes, how many of each class that is. */
static u8x16 pair_counts[256];

__attribute__((constructor)) static void fill_pair_counts(void) {
    for (unsigned pair = 0; pair < 256; pair++) pair_counts[pair][pair % 16]++, pair_counts[pair][pair / 16]++;
}

/* Exchanges the bits of `low` under the mask with those of `high` that lie `shift` further up. */
INLINE void swap_bits(u64 *high, u64 *low, unsigned shift, u64 mask) {
    u64 differing = (*high >> shift ^ *low) & mask;
    *low ^= differing, *high ^= differing << shift;
}

INLINE u64 transposed(u64 square) {
    swap_bits(&square, &square, 7, 0x00AA00AA00AA00AA);
    swap_bits(&square, &square, 14, 0x0000CCCC0000CCCC);
    swap_bits(&square, &square, 28, 0x00000000F0F0F0F0);
    return square;
}

INLINE u64 changed_bits(const u8 *base, const u8 *target, unsigned width) {
    u8 differs[GROUP];
    for (unsigned i = 0; i < GROUP; i++) differs[i] = load_word(base, i, width) != load_word(target, i, width);
    u64 square = 0;
    for (unsigned i = 0; i < 8; i++) square |= ((const loose_u64 *)differs)[i] << i;
    return transposed(square);
}

INLINE void scan_group(tile *t, size_t group, const u8 *base, const u8 *target, word_format format,
                       unsigned lowest) {
    u8 classes[GROUP], pairs[GROUP / 2];
    for (unsigned i = 0; i < GROUP; i++) classes[i] = class_of(load_word(base, i, format.width), format, lowest);
    for (unsigned i = 0; i < GROUP / 2; i++) pairs[i] = classes[i] | classes[i + GROUP / 2] << 4;
    t->changed[group] = base == target ? 0 : changed_bits(base, target, format.width);

    u8x16 counts = {0};
    for (unsigned i = 0; i < GROUP / 2; i++) counts += pair_counts[pairs[i]];
    *(u16x16 *)t->before[group + 1] = *(u16x16 *)t->before[group] + __builtin_convertvector(counts, u16x16);

    u64 rows[4]; /* after the swaps, each has one bit of every class */
    memcpy(rows, pairs, sizeof rows);
    for (unsigned i = 0; i < 2; i++) swap_bits(&rows[i], &rows[i + 2], 2, 0x3333333333333333);
    for (unsigned i = 0; i < 4; i += 2) swap_bits(&rows[i], &rows[i + 1], 1, 0x5555555555555555);
    for (unsigned bit = 0; bit < 4; bit++) t->planes[group][bit] = transposed(rows[bit]);
}

INLINE void scan_format(tile *t, block b, const u8 *target, word_format format, unsigned lowest) {
    for (size_t group = 0, at = 0; group < b.words / GROUP; group++, at += GROUP * format.width) {
        prefetch_ahead(b.base + at), prefetch_ahead(target + at);
        scan_group(t, group, b.base + at, target + at, format, lowest);
    }
}

/* Constant formats let the compiler vectorise each case. */
INLINE void scan_any(tile *t, block b, const u8 *target, unsigned lowest) {
    unsigned width = b.format.width, shift = b.format.shift, mask = b.format.mask;
    if (width == 1) scan_format(t, b, target, (word_format){1, shift, mask}, lowest);
    else if (width == 4) scan_format(t, b, target, (word_format){4, shift, mask}, lowest);
    else if (shift == 7) scan_format(t, b, target, (word_format){2, 7, mask}, lowest);
    else scan_format(t, b, target, (word_format){2, shift, mask}, lowest);
}

#if defined(__x86_64__)
#include <immintrin.h>

isa best_isa(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return PORTABLE;
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") ? AVX512 : AVX2;
}

FOR_AVX2 static void scan_any_avx2(tile *t, block b, const u8 *target, unsigned lowest) {
    scan_any(t, b, target, lowest);
}

enum { LAG = 8 }; /* groups; by then the planes' stores have settled, and can be loaded whole */

/* 32 words to 32 bytes. Packing works within 128-bit lanes, so the quarters need reordering. */
#define IN_ORDER_256(packed) _mm256_permute4x64_epi64(packed, 0xD8)

FOR_AVX2 INLINE u64 changed_16_avx2(const u8 *base, const u8 *target) {
    const __m256i *old = (const __m256i *)base, *new = (const __m256i *)target;
    __m256i same[4];
    for (unsigned i = 0; i < 4; i++) same[i] = _mm256_cmpeq_epi16(_mm256_loadu_si256(old + i), _mm256_loadu_si256(new + i));
    u32 low = _mm256_movemask_epi8(IN_ORDER_256(_mm256_packs_epi16(same[0], same[1])));
    u32 high = _mm256_movemask_epi8(IN_ORDER_256(_mm256_packs_epi16(same[2], same[3])));
    return ~((u64)high << 32 | low);
}

/* Lane l counts classes 4l to 4l + 3, in 16 bits each. Ones are counted a nibble at a time, by a shuffle. */
FOR_AVX2 INLINE __m256i count_classes_avx2(const u64 planes[4]) {
    const __m256i ones = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
    const __m256i nibble = _mm256_set1_epi8(15), zero = _mm256_setzero_si256();
    __m256i first = _mm256_set1_epi64x(planes[0]), second = _mm256_set1_epi64x(planes[1]);
    __m256i quarter = (_mm256_set1_epi64x(planes[2]) ^ _mm256_setr_epi64x(-1, 0, -1, 0)) &
                      (_mm256_set1_epi64x(planes[3]) ^ _mm256_setr_epi64x(-1, -1, 0, 0));
    __m256i upper = quarter & second, lower = quarter ^ upper, counts[4];
    __m256i members[4] = {lower & ~first, lower & first, upper & ~first, upper & first};
    for (unsigned i = 0; i < 4; i++) {
        __m256i low = _mm256_shuffle_epi8(ones, members[i] & nibble);
        __m256i high = _mm256_shuffle_epi8(ones, _mm256_srli_epi16(members[i], 4) & nibble);
        counts[i] = _mm256_sad_epu8(_mm256_add_epi8(low, high), zero);
    }
    return counts[0] | counts[1] << 16 | counts[2] << 32 | counts[3] << 48;
}

FOR_AVX2 static void scan_16_avx2(tile *t, block b, const u8 *target, u8 *copy, unsigned lowest) {
    const __m128i shift = _mm_cvtsi32_si128(b.format.shift);
    const __m256i mask = _mm256_set1_epi16(b.format.mask), floor = _mm256_set1_epi8(lowest);
    __m256i before = _mm256_setzero_si256();
    for (size_t group = 0, groups = b.words / GROUP; group < groups + LAG; group++) {
        if (group >= LAG) {
            before = _mm256_add_epi16(before, count_classes_avx2(t->planes[group - LAG]));
            _mm256_storeu_si256((__m256i *)t->before[group - LAG + 1], before);
        }
        if (group >= groups) continue;
        const u8 *old = b.base + 2 * GROUP * group, *new = target + 2 * GROUP * group;
        prefetch_ahead(old);
        if (old != new) prefetch_ahead(new);
        if (copy) prefetch_ahead(copy + 2 * GROUP * group);
        t->changed[group] = old == new ? 0 : changed_16_avx2(old, new);
        for (unsigned half = 0; half < 2; half++) {
            __m256i x = _mm256_loadu_si256((const __m256i *)old + 2 * half);
            __m256i y = _mm256_loadu_si256((const __m256i *)old + 2 * half + 1);
            if (copy) {
                __m256i *to = (__m256i *)(copy + 2 * GROUP * group) + 2 * half;
                _mm256_storeu_si256(to, x), _mm256_storeu_si256(to + 1, y);
            }
            __m256i exponents = _mm256_packus_epi16(_mm256_srl_epi16(x, shift) & mask, _mm256_srl_epi16(y, shift) & mask);
            __m256i classes = _mm256_min_epu8(_mm256_subs_epu8(IN_ORDER_256(exponents), floor),
                                              _mm256_set1_epi8(CLASSES - 1));
            for (unsigned bit = 0; bit < 4; bit++)
                ((loose_u32 *)&t->planes[group][bit])[half] =
                    _mm256_movemask_epi8(_mm256_slli_epi16(classes, 7 - bit));
        }
    }
}

FOR_AVX2 static void compare_16_vectors(tile *t, block b, const u8 *target) {
    for (size_t group = 0, at = 0; group < b.words / GROUP; group++, at += 2 * GROUP) {
        prefetch_ahead(b.base + at), prefetch_ahead(target + at);
        t->changed[group] = changed_16_avx2(b.base + at, target + at);
    }
}

/* The ones of each 64-bit lane. The instruction for it would shut out Skylake and Cascade Lake. */
FOR_AVX512 INLINE __m512i count_ones_avx512(__m512i bits) {
    const __m512i ones = _mm512_broadcast_i32x4(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
    const __m512i nibble = _mm512_set1_epi8(15), eight = _mm512_set1_epi8(8);
    __m512i low = _mm512_shuffle_epi8(_mm512_add_epi8(eight, ones), bits & nibble);
    __m512i high = _mm512_shuffle_epi8(_mm512_sub_epi8(eight, ones), _mm512_srli_epi16(bits, 4) & nibble);
    return _mm512_sad_epu8(low, high); /* (8 + a) - (8 - b), summed over the lane */
}

/* Word c counts the members of class c. */
FOR_AVX512 INLINE __m256i count_classes_avx512(const u64 planes[4]) {
    /* Lane l has classes 2l and 2l + 1. In flips[i] it is all ones where bit i of l is clear. */
    const __m512i flips[3] = {_mm512_maskz_set1_epi64(0x55, -1), _mm512_maskz_set1_epi64(0x33, -1),
                              _mm512_maskz_set1_epi64(0x0F, -1)};
    __m512i pair = _mm512_set1_epi64(-1), odd = _mm512_set1_epi64(planes[0]);
    for (unsigned i = 0; i < 3; i++) pair &= _mm512_set1_epi64(planes[i + 1]) ^ flips[i];
    return _mm512_cvtepi64_epi32(count_ones_avx512(pair & ~odd) | count_ones_avx512(pair & odd) << 16);
}

FOR_AVX512 static void scan_16_avx512(tile *t, block b, const u8 *target, u8 *copy, unsigned lowest) {
    const __m512i shift = _mm512_set1_epi16(b.format.shift), mask = _mm512_set1_epi16(b.format.mask);
    const __m512i floor = _mm512_set1_epi8(lowest), in_order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
    __m256i before = _mm256_setzero_si256();
    for (size_t group = 0, groups = b.words / GROUP; group < groups + LAG; group++) {
        if (group >= LAG) {
            before = _mm256_add_epi16(before, count_classes_avx512(t->planes[group - LAG]));
            _mm256_storeu_si256((__m256i *)t->before[group - LAG + 1], before);
        }
        if (group >= groups) continue;
        const u8 *old = b.base + 2 * GROUP * group, *new = target + 2 * GROUP * group;
        __m512i x = _mm512_loadu_si512(old), y = _mm512_loadu_si512(old + GROUP);
        prefetch_ahead(old);
        t->changed[group] = 0;
        if (old != new) {
            prefetch_ahead(new);
            t->changed[group] = _mm512_kunpackd(_mm512_cmpneq_epi16_mask(y, _mm512_loadu_si512(new + GROUP)),
                                                _mm512_cmpneq_epi16_mask(x, _mm512_loadu_si512(new)));
        }
        if (copy) {
            u8 *to = copy + 2 * GROUP * group;
            prefetch_ahead(to);
            _mm512_storeu_si512(to, x), _mm512_storeu_si512(to + GROUP, y);
        }
        __m512i exponents = _mm512_packus_epi16(_mm512_srlv_epi16(x, shift) & mask, _mm512_srlv_epi16(y, shift) & mask);
        __m512i classes = _mm512_subs_epu8(_mm512_permutexvar_epi64(in_order, exponents), floor);
        classes = _mm512_min_epu8(classes, _mm512_set1_epi8(CLASSES - 1));
        for (unsigned bit = 0; bit < 4; bit++)
            t->planes[group][bit] = _mm512_test_epi8_mask(classes, _mm512_set1_epi8(1 << bit));
    }
}

static void scan_whole_groups(isa level, tile *t, block b, const u8 *target, unsigned lowest) {
    if (level == PORTABLE) scan_any(t, b, target, lowest);
    else if (b.format.width != 2) scan_any_avx2(t, b, target, lowest);
    else if (level == AVX2) scan_16_avx2(t, b, target, NULL, lowest);
    else scan_16_avx512(t, b, target, NULL, lowest);
}
#elif defined(__aarch64__)
#include <arm_neon.h>

isa best_isa(void) { return NEON; }

/* Byte i is the sum of the ith run of four bytes. */
INLINE uint8x16_t sums_of_four(const uint8x16_t v[4]) { return vpaddq_u8(vpaddq_u8(v[0], v[1]), vpaddq_u8(v[2], v[3])); }

/* One bit for each of 64 bytes that are all ones or all zeros. NEON has no instruction for it. */
INLINE u64 bits_neon(const uint8x16_t flags[4]) {
    const uint8x16_t places = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
    uint8x16_t placed[4];
    for (unsigned i = 0; i < 4; i++) placed[i] = vandq_u8(flags[i], places);
    uint8x16_t sums = sums_of_four(placed);
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

INLINE uint16x8_t load_neon(const u8 *words, unsigned vector) { return vreinterpretq_u16_u8(vld1q_u8(words + 16 * vector)); }

INLINE uint8x16_t low_bytes_neon(uint16x8_t first, uint16x8_t second) {
    return vuzp1q_u8(vreinterpretq_u8_u16(first), vreinterpretq_u8_u16(second));
}

INLINE u64 changed_16_neon(const u8 *base, const u8 *target) {
    uint8x16_t same[4];
    for (unsigned i = 0; i < 4; i++)
        same[i] = low_bytes_neon(vceqq_u16(load_neon(base, 2 * i), load_neon(target, 2 * i)),
                                 vceqq_u16(load_neon(base, 2 * i + 1), load_neon(target, 2 * i + 1)));
    return ~bits_neon(same);
}

/* Byte c counts the words of class c. */
INLINE uint8x16_t count_classes_neon(const u64 planes[4]) {
    uint8x16_t ones[CLASSES / 2];
    uint64x2_t even_and_odd = vcombine_u64(vcreate_u64(~planes[0]), vcreate_u64(planes[0]));
    for (unsigned pair = 0; pair < CLASSES / 2; pair++) {
        uint64x2_t members = even_and_odd;
        for (unsigned bit = 1; bit < 4; bit++) {
            uint64x2_t plane = vdupq_n_u64(planes[bit]);
            members = 2 * pair >> bit & 1 ? vandq_u64(members, plane) : vbicq_u64(members, plane);
        }
        ones[pair] = vcntq_u8(vreinterpretq_u8_u64(members));
    }
    return vpaddq_u8(sums_of_four(ones), sums_of_four(ones + 4));
}

static void scan_16_neon(tile *t, block b, const u8 *target, unsigned lowest) {
    const int16x8_t shift = vdupq_n_s16(-(int)b.format.shift);
    const uint8x16_t mask = vdupq_n_u8(b.format.mask), floor = vdupq_n_u8(lowest), top = vdupq_n_u8(CLASSES - 1);
    uint16x8_t lower = vdupq_n_u16(0), upper = lower;
    for (size_t group = 0; group < b.words / GROUP; group++) {
        const u8 *old = b.base + 2 * GROUP * group, *new = target + 2 * GROUP * group;
        prefetch_ahead(old), prefetch_ahead(new);
        t->changed[group] = old == new ? 0 : changed_16_neon(old, new);

        uint8x16_t classes[4], flags[4];
        for (unsigned i = 0; i < 4; i++) {
            uint8x16_t shifted =
                low_bytes_neon(vshlq_u16(load_neon(old, 2 * i), shift), vshlq_u16(load_neon(old, 2 * i + 1), shift));
            classes[i] = vminq_u8(vqsubq_u8(vandq_u8(shifted, mask), floor), top);
        }
        for (unsigned bit = 0; bit < 4; bit++) {
            for (unsigned i = 0; i < 4; i++) flags[i] = vtstq_u8(classes[i], vdupq_n_u8(1 << bit));
            t->planes[group][bit] = bits_neon(flags);
        }
        uint8x16_t counts = count_classes_neon(t->planes[group]);
        lower = vaddw_u8(lower, vget_low_u8(counts)), upper = vaddw_high_u8(upper, counts);
        vst1q_u16(t->before[group + 1], lower), vst1q_u16(t->before[group + 1] + CLASSES / 2, upper);
    }
}

static void compare_16_vectors(tile *t, block b, const u8 *target) {
    for (size_t group = 0, at = 0; group < b.words / GROUP; group++, at += 2 * GROUP) {
        prefetch_ahead(b.base + at), prefetch_ahead(target + at);
        t->changed[group] = changed_16_neon(b.base + at, target + at);
    }
}

static void scan_whole_groups(isa level, tile *t, block b, const u8 *target, unsigned lowest) {
    if (level == NEON && b.format.width == 2) scan_16_neon(t, b, target, lowest);
    else scan_any(t, b, target, lowest);
}
#else
isa best_isa(void) { return PORTABLE; }
#define scan_whole_groups(level, ...) ((void)level, scan_any(__VA_ARGS__))
#define compare_16_vectors(...) __builtin_unreachable()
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
        scan_group(t, group++, old, new, b.format, lowest);
    }
    for (; group < TILE_GROUPS; group++) {
        t->changed[group] = 0;
        memcpy(t->before[group + 1], t->before[group], sizeof t->before[0]);
    }
}

void scan_and_copy_tile(isa level, tile *t, block b, u8 *copy, unsigned lowest) {
#if defined(__x86_64__)
    if (level != PORTABLE && b.format.width == 2 && b.words == TILE) { /* the stores wait for memory as it computes */
        memset(t->before[0], 0, sizeof t->before[0]);
        (level == AVX2 ? scan_16_avx2 : scan_16_avx512)(t, b, b.base, copy, lowest);
        return;
    }
#endif
    scan_tile(level, t, b, NULL, lowest);
    if (copy) memcpy(copy, b.base, b.words * b.format.width);
}

INLINE void compare_width(tile *t, block b, const u8 *target, unsigned width) {
    for (size_t group = 0, at = 0; group < b.words / GROUP; group++, at += GROUP * width)
        t->changed[group] = changed_bits(b.base + at, target + at, width);
}

void compare_tile(isa level, tile *t, block b, const u8 *target) {
    if (b.words < TILE) scan_tile(level, t, b, target, 0);
    else if (b.format.width == 1) compare_width(t, b, target, 1);
    else if (b.format.width == 4) compare_width(t, b, target, 4);
    else if (level == PORTABLE) compare_width(t, b, target, 2);
    else compare_16_vectors(t, b, target);
}
