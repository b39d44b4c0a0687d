/* The sparse coder as a program, for processors on which the tests have no Python: coder_driver LEVEL.
 *
 * A case on stdin is four u32 (width, shift, mask and words), a base and a target. Its answer on stdout is three
 * runs of bytes, each after its size: the payload, what that decodes to, and the positions that differ.
 */
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static void answer(const u8 *data, u32 size) {
    fwrite(&size, sizeof size, 1, stdout);
    fwrite(data, 1, size, stdout);
}

int main(int count, char **arguments) {
    isa level = atoi(arguments[count - 1]);
    if (level > best_isa()) return 1;
    static u8 input[1 + 8 * MAX_WORDS], payload[16 * MAX_WORDS], out[4 * MAX_WORDS];
    for (u32 head[4]; fread(head, sizeof head, 1, stdin);) {
        size_t size = head[0] * head[3], changed;
        u8 *base = input + 1, *target = base + size; /* no kernel may count on alignment */
        if (!fread(base, 2 * size, 1, stdin)) return 2;
        block b = {base, head[3], {head[0], head[1], head[2]}};

        size_t capacity = sizeof payload - WRITE_SLACK;
        ptrdiff_t written = sparse_encode(level, b, target, true, payload, capacity, &changed, NULL);
        decode_output decoded = {.target = out};
        if (written < 0 || (written && sparse_decode(level, b, payload, written, true, decoded) < 0)) return 3;
        answer(payload, written);
        answer(written ? out : base, size);
        change_list list = {.positions = out};
        list_differences(level, b, target, &list);
        answer(out, 4 * list.count);
    }
}
