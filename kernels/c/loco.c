/* PULSELoCo's arithmetic, one weight at a time. The twin of loco_reference.py.
 *
 * Every operation rounds to FP32 on its own and in the written order, so all machines agree.
 */
#include <string.h>

#include "kernels.h"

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

INLINE bool step_all(step_settings settings, size_t count, const loose_f32 *restrict total,
                     loose_f32 *restrict theta, loose_f32 *restrict momentum) {
    u32 finite = 1;
    for (size_t i = 0; i < count; i++) {
        float gradient = total[i] / settings.trainers;
        momentum[i] = settings.momentum * momentum[i] + gradient;
        theta[i] = theta[i] - settings.lr * (gradient + settings.momentum * momentum[i]);
        finite &= is_finite(bits_of(theta[i]));
    }
    return finite;
}

#define COMPILE(level, attributes)                                                                           \
    attributes static bool gate_##level(gate_settings s, size_t n, const void *theta, const void *trained,   \
                                        void *buffer, void *sent, void *before, void *after) {               \
        return gate_all(s, n, theta, trained, buffer, sent, before, after);                                  \
    }                                                                                                        \
    attributes static bool step_##level(step_settings s, size_t n, const void *total, void *theta, void *m) { \
        return step_all(s, n, total, theta, m);                                                              \
    }
COMPILE(PORTABLE, )
COMPILE(AVX2, FOR_AVX2)
COMPILE(AVX512, FOR_AVX512)

bool gate(isa level, gate_settings settings, size_t count, const void *theta, const void *trained, void *buffer,
          void *sent, void *before, void *after) {
    return PICK(gate, level)(settings, count, theta, trained, buffer, sent, before, after);
}

bool outer_step(isa level, step_settings settings, size_t count, const void *total, void *theta, void *momentum) {
    return PICK(step, level)(settings, count, total, theta, momentum);
}

bool add_at(loose_f32 *total, size_t size, const loose_u32 *positions, const loose_f32 *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (positions[i] >= size) return false;
        total[positions[i]] += values[i];
    }
    return true;
}
