/* Float arithmetic: the cast to BF16, and PULSELoCo's gates and outer step. The twin of loco_reference.py.
 *
 * Every operation rounds to FP32 on its own and in the written order, so all machines agree.
 */
#include "kernels.h"

INLINE u32 is_finite(u32 bits) { return (bits & 0x7F800000) != 0x7F800000; }

INLINE bool gate_all(gate_settings settings, size_t count, const loose_f32 *restrict theta,
                     const loose_f32 *restrict trained, loose_f32 *restrict buffer, loose_f32 *restrict sent,
                     loose_u16 *restrict before, loose_u16 *restrict after) {
    const unsigned dropped = 23 - settings.value_bits;
    const u32 kept = ~0u << dropped, half = ~kept >> 1, tie = dropped > 0;
    const u32 from_bf16 = -(u32)settings.from_bf16, ungated = !settings.is_gated;
    u32 finite = 1;
    for (size_t i = 0; i < count; i++) {
        u32 visible = bf16_of(bits_of(theta[i]));
        float start = float_of((visible << 16 & from_bf16) | (bits_of(theta[i]) & ~from_bf16));
        float update = (start - trained[i]) + buffer[i];
        u32 bits = bits_of(update), rounded = (bits + half + (bits >> dropped & tie)) & kept;
        u32 shows = bf16_of(bits_of(theta[i] - settings.gain * update)) != visible;
        u32 chosen = rounded & -((shows | ungated) & (rounded << 1 != 0));
        sent[i] = float_of(chosen);
        buffer[i] = update - float_of(chosen);
        before[i] = visible, after[i] = visible ^ (chosen != 0);
        finite &= is_finite(bits) & is_finite(rounded);
    }
    return finite;
}

/* Two loops, so that the first is vectorised. */
INLINE void count_all(size_t count, const loose_f32 *start, const loose_f32 *trained, const loose_f32 *buffer,
                      loose_u32 *counts) {
    enum { RUN = 1024 };
    u16 bins[RUN];
    for (size_t first = 0; first < count; first += RUN, start += RUN, trained += RUN, buffer += RUN) {
        size_t size = count - first < RUN ? count - first : RUN;
        for (size_t i = 0; i < size; i++) bins[i] = (bits_of((start[i] - trained[i]) + buffer[i]) >> 16) % SIZE_BINS;
        for (size_t i = 0; i < size; i++) counts[bins[i]]++;
    }
}

INLINE bool round_all(grid g, size_t count, const loose_f32 *restrict start, const loose_f32 *restrict trained,
                      loose_f32 *restrict buffer, loose_u32 *restrict steps) {
    const u32 sign = 0x80000000, most = bits_of(MOST_STEPS);
    u32 finite = 1;
    for (size_t i = 0; i < count; i++) {
        float update = (start[i] - trained[i]) + buffer[i];
        u32 size = bits_of(float_of(bits_of(update) & ~sign) * g.inverse + 0.5f); /* as bits, NaN is largest */
        int32_t whole = (int32_t)float_of((size < most ? size : most) | (bits_of(update) & sign));
        steps[i] = whole;
        buffer[i] = update - (float)whole * g.step;
        finite &= is_finite(bits_of(buffer[i]));
    }
    return finite;
}

/* The shards are summed a run at a time, in the L1 cache. */
INLINE bool step_all(step_settings settings, shard_list shards, size_t count, loose_f32 *restrict theta,
                     loose_f32 *restrict momentum) {
    enum { RUN = 2048 };
    u32 finite = 1;
    for (size_t start = 0; start < count; start += RUN, theta += RUN, momentum += RUN) {
        float total[RUN] = {0};
        for (size_t shard = 0; shard < shards.count; shard++) {
            u64 i = shards.spans[shard][0], end = shards.spans[shard][1];
            for (; i < end && shards.positions[i] - start < RUN; i++) total[shards.positions[i] - start] += shards.values[i];
            shards.spans[shard][0] = i;
        }
        for (size_t i = 0, size = count - start < RUN ? count - start : RUN; i < size; i++) {
            float gradient = total[i] / settings.trainers;
            momentum[i] = settings.momentum * momentum[i] + gradient;
            theta[i] = theta[i] - settings.lr * (gradient + settings.momentum * momentum[i]);
            finite &= is_finite(bits_of(theta[i]));
        }
    }
    return finite;
}

#define COMPILE(level, attributes)                                                                             \
    attributes static bool gate_##level(gate_settings s, size_t n, const void *theta, const void *trained,     \
                                        void *buffer, void *sent, void *before, void *after) {                 \
        return gate_all(s, n, theta, trained, buffer, sent, before, after);                                    \
    }                                                                                                          \
    attributes static void count_##level(size_t n, const void *start, const void *trained, const void *buffer, \
                                         void *counts) {                                                       \
        count_all(n, start, trained, buffer, counts);                                                          \
    }                                                                                                          \
    attributes static bool grid_##level(grid g, size_t n, const void *start, const void *trained,              \
                                        void *buffer, void *steps) {                                           \
        return round_all(g, n, start, trained, buffer, steps);                                                 \
    }                                                                                                          \
    attributes static bool step_##level(step_settings s, shard_list shards, size_t n, void *theta, void *m) {  \
        return step_all(s, shards, n, theta, m);                                                               \
    }                                                                                                          \
    attributes static void round_##level(const u8 *restrict floats, size_t n, u8 *restrict halves) {           \
        for (size_t i = 0; i < n; i++) store_word(halves, i, 2, bf16_of(load_word(floats, i, 4)));             \
    }
COMPILE(PORTABLE, )
COMPILE(AVX2, FOR_AVX2)
COMPILE(AVX512, FOR_AVX512)

bool gate(isa level, gate_settings settings, size_t count, const void *theta, const void *trained, void *buffer,
          void *sent, void *before, void *after) {
    return PICK(gate, level)(settings, count, theta, trained, buffer, sent, before, after);
}

void count_sizes(isa level, size_t count, const void *start, const void *trained, const void *buffer, void *counts) {
    PICK(count, level)(count, start, trained, buffer, counts);
}

bool round_to_grid(isa level, grid g, size_t count, const void *start, const void *trained, void *buffer, void *steps) {
    return PICK(grid, level)(g, count, start, trained, buffer, steps);
}

bool outer_step(isa level, step_settings settings, shard_list shards, size_t count, void *theta, void *momentum) {
    return PICK(step, level)(settings, shards, count, theta, momentum);
}

void round_to_bf16(isa level, const u8 *floats, size_t count, u8 *halves) {
    PICK(round, level)(floats, count, halves);
}
