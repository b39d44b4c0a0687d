/* Lists of steps that have no base. The twin of encode_steps and decode_steps in sparse_reference.py. */
#include <stdlib.h>

#include "bits.h"

enum { STRETCH = 1 << 16 };

typedef struct {
    u32 members[STRETCH], steps[STRETCH], large[STRETCH], scratch[STRETCH + 1];
} workspace;

INLINE ptrdiff_t encode(step_list list, size_t words, writer w, workspace *room) {
    const u8 *payload = w.at;
    for (size_t start = 0, next = 0; start < words; start += STRETCH) {
        u32 count = 0;
        for (; next < list.count && list.positions[next] - start < STRETCH; next++, count++)
            room->members[count] = list.positions[next] - start, room->steps[count] = list.steps[next];
        write_number(&w, count, 0);
        if (!count) continue;
        write_subset(&w, room->members, count, room->scratch);
        write_steps(&w, room->steps, count, room->large, room->scratch);
    }
    return w.full ? NO_ROOM : w.at - payload + (w.used > 0);
}

INLINE ptrdiff_t decode(reader r, size_t words, step_list out, workspace *room) {
    for (size_t start = 0; start < words; start += STRETCH) {
        u32 size = words - start < STRETCH ? words - start : STRETCH, count;
        if (!read_number(&r, 0, size, &count)) return DAMAGED;
        if (!count) continue;
        if (!read_subset(&r, room->members, count, size, room->scratch)) return DAMAGED;
        if (!read_steps(&r, room->steps, count, room->large, room->scratch)) return DAMAGED;
        for (u32 i = 0; i < count; i++) out.positions[out.count + i] = start + room->members[i];
        memcpy(out.steps + out.count, room->steps, count * sizeof(u32));
        out.count += count;
    }
    return finished(&r) ? (ptrdiff_t)out.count : DAMAGED;
}

#define COMPILE(level, attributes)                                                                        \
    attributes static ptrdiff_t encode_##level(step_list list, size_t words, writer w, workspace *room) { \
        return encode(list, words, w, room);                                                              \
    }                                                                                                     \
    attributes static ptrdiff_t decode_##level(reader r, size_t words, step_list out, workspace *room) {  \
        return decode(r, words, out, room);                                                               \
    }
COMPILE(PORTABLE, )
COMPILE(AVX2, FOR_AVX2)
COMPILE(AVX512, FOR_AVX512)

ptrdiff_t encode_steps(isa level, step_list list, size_t words, u8 *payload, size_t capacity) {
    workspace *room = malloc(sizeof *room);
    writer w = {.at = payload, .end = payload + capacity};
    ptrdiff_t size = room ? PICK(encode, level)(list, words, w, room) : NO_MEMORY;
    free(room);
    return size;
}

ptrdiff_t decode_steps(isa level, const u8 *payload, size_t size, size_t words, step_list out) {
    workspace *room = malloc(sizeof *room);
    ptrdiff_t count = room ? PICK(decode, level)((reader){.data = payload, .size = size}, words, out, room) : NO_MEMORY;
    free(room);
    return count;
}
