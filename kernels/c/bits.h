/* The bit stream of a sparse block: numbers, lists, subsets and steps. The twin of bits.py. */
#pragma once

#include "kernels.h"

enum { ORDER_BITS = 5, PEEK_BITS = 56 };

INLINE unsigned bit_length(u32 value) { return 63 - __builtin_clzll(2 * (u64)value + 1); }
INLINE u64 low_bits(u64 value, unsigned count) { return value & (((u64)1 << count) - 1); }

/* The bit length of a value under 2^31, in a form that AVX2 can vectorise. Without its second bit, none rounds up. */
INLINE unsigned bit_length_by_float(u32 value) {
    int length = (int)(bits_of((float)(int32_t)(value & ~(value >> 1))) >> 23 & 0xFF) - 126;
    return length > 0 ? length : 0;
}

/* Writing */

typedef struct {
    u8 *at, *end;
    u64 pending;
    unsigned used;
    bool full;
} writer;

/* `put` checks nothing, so each run of puts asks for its room first. */
INLINE bool has_room(writer *w, u64 bits) {
    w->full |= w->used + bits > 8 * (u64)(w->end - w->at);
    return !w->full;
}

INLINE void put(writer *w, u64 value, unsigned count) {
    w->pending |= value << w->used;
    w->used += count;
    *(loose_u64 *)w->at = w->pending;
    w->at += w->used >> 3;
    w->pending >>= w->used & ~7u;
    w->used &= 7;
}

INLINE void put_unary(writer *w, u32 zeros) {
    for (; __builtin_expect(zeros >= 48, 0); zeros -= 48) put(w, 0, 48);
    put(w, (u64)1 << zeros, zeros + 1);
}

INLINE void put_four_unaries(writer *w, const u32 values[4], unsigned order) {
    u64 ones = 0, length = 0;
    for (unsigned i = 0; i < 4; i++) length += values[i] >> order, ones |= (u64)1 << length++ % 64;
    if (__builtin_expect(length <= PEEK_BITS, 1)) put(w, ones, length);
    else for (unsigned i = 0; i < 4; i++) put_unary(w, values[i] >> order);
}

INLINE void write_bits(writer *w, u32 value, unsigned count) {
    if (has_room(w, count)) put(w, value, count);
}

INLINE void write_number(writer *w, u32 value, unsigned order) {
    unsigned zeros = bit_length((value >> order) + 1) - 1;
    if (!has_room(w, 2 * zeros + 1 + order)) return;
    put_unary(w, zeros);
    put(w, low_bits(value + (1u << order), zeros + order), zeros + order);
}

typedef struct {
    bool exponential;
    unsigned order;
    u64 bits;
} code;

/* The cheapest of two Rice codes near the mean, and an exponential one for heavy tails. */
INLINE code choose_code(const u32 *values, size_t count) {
    u64 sum = 0;
    u32 lengths = 0;
    for (size_t i = 0; i < count; i++) sum += values[i], lengths += bit_length_by_float(values[i]);
    unsigned high = bit_length((u32)(sum / count) | 1) - 1, low = high - (high > 0);
    unsigned tail = lengths / count - (lengths >= count);

    u32 low_zeros = 0, high_zeros = 0, tail_zeros = 0;
    for (size_t i = 0; i < count; i++) {
        low_zeros += values[i] >> low;
        high_zeros += values[i] >> high;
        tail_zeros += bit_length_by_float(((values[i] >> tail) + 1) >> 1);
    }
    code options[] = {{false, low, count * (low + 1) + low_zeros},
                      {false, high, count * (high + 1) + high_zeros},
                      {true, tail, count * (tail + 1) + 2 * (u64)tail_zeros}};
    code best = options[1].bits < options[0].bits ? options[1] : options[0];
    return options[2].bits < best.bits ? options[2] : best;
}

/* One or more values, each under 2^31. */
INLINE void write_list(writer *w, const u32 *values, size_t count) {
    code chosen = choose_code(values, count);
    unsigned order = chosen.order;
    if (!has_room(w, 1 + ORDER_BITS + chosen.bits)) return;
    put(w, chosen.exponential | order << 1, 1 + ORDER_BITS);
    if (chosen.exponential) {
        for (size_t i = 0; i < count; i++) put_unary(w, bit_length((values[i] >> order) + 1) - 1);
        for (size_t i = 0; i < count; i++) {
            u32 shifted = values[i] + (1u << order);
            unsigned length = bit_length(shifted) - 1;
            put(w, low_bits(shifted, length), length);
        }
    } else {
        size_t i = 0;
        for (; i + 4 <= count; i += 4) put_four_unaries(w, values + i, order);
        for (; i < count; i++) put_unary(w, values[i] >> order);
        for (i = 0; order && 4 * order <= PEEK_BITS && i + 4 <= count; i += 4) {
            u64 four = 0;
            for (unsigned j = 0; j < 4; j++) four |= low_bits(values[i + j], order) << j * order;
            put(w, four, 4 * order);
        }
        for (; order && i < count; i++) put(w, low_bits(values[i], order), order);
    }
}

/* One or more rising members. `gaps` is scratch for as many. */
INLINE void write_subset(writer *w, const u32 *members, size_t count, u32 *gaps) {
    u32 holes = members[count - 1] + 1 - (u32)count;
    bool inverted = 2 * (size_t)holes < count;
    write_bits(w, inverted, 1);
    if (inverted) {
        /* Member i has members[i] - i holes before it. First note where the run before each hole ends. */
        memset(gaps, 0, holes * sizeof *gaps);
        for (u32 i = 0; i < count; i++) gaps[members[i] - i] = i + 1;
        for (u32 hole = 0, start = 0; hole < holes; hole++) {
            u32 end = gaps[hole] > start ? gaps[hole] : start;
            gaps[hole] = end - start, start = end;
        }
        write_number(w, holes, 0);
        count = holes;
    } else {
        gaps[0] = members[0];
        for (size_t i = 1; i < count; i++) gaps[i] = members[i] - members[i - 1] - 1;
    }
    if (count) write_list(w, gaps, count);
}

/* Signs; which steps are larger than one; and their sizes. Overwrites `steps`. */
INLINE void write_steps(writer *w, u32 *steps, size_t count, u32 *large, u32 *scratch) {
    if (!has_room(w, count)) return;
    u32 larger = 0;
    for (size_t start = 0; start < count; start += 32) {
        unsigned run = count - start < 32 ? count - start : 32;
        u32 signs = 0, are_large = 0, sizes[32];
        for (unsigned i = 0; i < run; i++) {
            u32 step = steps[start + i], negative = step >> 31;
            sizes[i] = (step ^ -negative) + negative;
            signs |= negative << i, are_large |= (u32)(sizes[i] > 1) << i;
        }
        for (; are_large; are_large &= are_large - 1, larger++) {
            unsigned i = __builtin_ctz(are_large);
            large[larger] = start + i, steps[larger] = sizes[i] - 2;
        }
        put(w, signs, run);
    }
    write_number(w, larger, 0);
    if (!larger) return;
    write_subset(w, large, larger, scratch);
    write_list(w, steps, larger);
}

/* Reading. Past the end there are zeros; `finished` notices that they were taken. */

typedef struct {
    const u8 *data;
    size_t size, at; /* bytes; bits */
} reader;

INLINE u64 peek(const reader *r) {
    size_t byte = r->at >> 3;
    u64 word = 0;
    if (__builtin_expect(byte + 8 <= r->size, 1)) word = *(const loose_u64 *)(r->data + byte);
    else for (size_t i = byte; i < r->size; i++) word |= (u64)r->data[i] << 8 * (i - byte);
    return low_bits(word >> (r->at & 7), PEEK_BITS);
}

INLINE u32 read_bits(reader *r, unsigned count) {
    u32 value = (u32)low_bits(peek(r), count);
    r->at += count;
    return value;
}

INLINE bool finished(const reader *r) { return (r->at + 7) / 8 == r->size; }

INLINE bool read_number(reader *r, unsigned order, u32 most, u32 *value) {
    unsigned zeros = __builtin_ctzll(peek(r) | (u64)1 << 32);
    if (zeros + order > 31) return false;
    r->at += zeros + 1;
    *value = read_bits(r, zeros + order) + (1u << (zeros + order)) - (1u << order);
    return *value <= most;
}

INLINE bool read_unaries(reader *r, u32 *zeros, size_t count) {
    size_t start = r->at;
    for (size_t i = 0; i < count; r->at += PEEK_BITS) {
        if (r->at >= 8 * r->size) return false;
        for (u64 ones = peek(r); ones && i < count; ones &= ones - 1) {
            size_t one = r->at + __builtin_ctzll(ones);
            zeros[i++] = (u32)(one - start);
            start = one + 1;
        }
    }
    r->at = start;
    return true;
}

INLINE bool read_list(reader *r, u32 *values, size_t count) {
    bool exponential = read_bits(r, 1);
    unsigned order = read_bits(r, ORDER_BITS);
    if (!read_unaries(r, values, count)) return false;
    u64 seen = 0;
    for (size_t i = 0; exponential && i < count; i++) {
        unsigned length = values[i] + order;
        if (length > 31) return false;
        seen |= values[i] = read_bits(r, length) + (1u << length) - (1u << order);
    }
    size_t done = 0;
    for (; !exponential && 4 * order <= PEEK_BITS && done + 4 <= count; done += 4, r->at += 4 * order) {
        u64 four = peek(r);
        for (size_t i = done; i < done + 4; i++, four >>= order) {
            u64 value = (u64)values[i] << order | low_bits(four, order);
            seen |= value, values[i] = (u32)value;
        }
    }
    for (size_t i = done; !exponential && i < count; i++) {
        u64 value = (u64)values[i] << order | read_bits(r, order);
        seen |= value, values[i] = (u32)value;
    }
    return seen >> 31 == 0;
}

/* One or more rising members, all under `bound`. `holes` is scratch for as many. */
INLINE bool read_subset(reader *r, u32 *members, size_t count, size_t bound, u32 *holes) {
    bool inverted = read_bits(r, 1);
    u32 listed = (u32)count, *list = inverted ? holes : members;
    if (inverted && !read_number(r, 0, (u32)count - 1, &listed)) return false;
    if (listed && !read_list(r, list, listed)) return false;
    u64 next = 0;
    for (size_t i = 0; i < listed; i++) next += (u64)list[i] + 1, list[i] = (u32)(next - 1);
    if (!inverted) return next <= bound;
    if (next >= count + listed || count + listed > bound) return false;

    /* Each hole moves the members after it up by one. */
    memset(members, 0, count * sizeof *members);
    for (u32 i = 0; i < listed; i++) members[holes[i] - i] = i + 1;
    for (u32 i = 0, passed = 0; i < count; i++) {
        passed = members[i] > passed ? members[i] : passed;
        members[i] = i + passed;
    }
    return true;
}

INLINE bool read_steps(reader *r, u32 *steps, size_t count, u32 *large, u32 *scratch) {
    for (size_t start = 0; start < count; start += 32) {
        unsigned run = count - start < 32 ? count - start : 32;
        u32 signs = read_bits(r, run);
        for (unsigned i = 0; i < run; i++) steps[start + i] = 1 - 2 * (signs >> i & 1);
    }
    u32 larger;
    if (!read_number(r, 0, count, &larger)) return false;
    if (!larger) return true;
    if (!read_subset(r, large, larger, count, scratch) || !read_list(r, scratch, larger)) return false;
    for (size_t i = 0; i < larger; i++) steps[large[i]] *= scratch[i] + 2;
    return true;
}
