/* See batch.h. */
#define _FILE_OFFSET_BITS 64
#include "batch.h"

#include <fcntl.h>
#include <unistd.h>

enum { FLOATS_AT_ONCE = 1 << 14 };

/* The file that was read last. One for each side is enough, since neighbouring blocks share theirs. */
typedef struct {
    const char *path;
    int descriptor;
} open_file;

static void close_file(open_file *file) {
    if (file->path) close(file->descriptor);
    file->path = NULL;
}

static bool read_file(open_file *file, const char *path, size_t offset, size_t size, u8 *out) {
    if (file->path != path) {
        close_file(file);
        if ((file->descriptor = open(path, O_RDONLY | O_CLOEXEC)) < 0) return false;
        file->path = path;
    }
    for (size_t done = 0; done < size;) { /* some mounts give short reads */
        ssize_t count = pread(file->descriptor, out + done, size - done, offset + done);
        if (count <= 0) return false;
        done += count;
    }
    return true;
}

/* These give the block, in `out` or in the recipe's memory; or NULL. */

static const u8 *load(isa level, open_file *file, const recipe *r, u8 *out) {
    if (!r->path && !r->is_rounded) return r->memory + r->offset;
    if (!r->is_rounded) return read_file(file, r->path, r->offset, r->size, out) ? out : NULL;
    u8 floats[4 * FLOATS_AT_ONCE] __attribute__((aligned(64)));
    for (size_t start = 0, words = r->size / 2; start < words; start += FLOATS_AT_ONCE) {
        size_t count = words - start < FLOATS_AT_ONCE ? words - start : FLOATS_AT_ONCE;
        size_t offset = r->offset + 4 * start;
        if (r->path && !read_file(file, r->path, offset, 4 * count, floats)) return NULL;
        round_to_bf16(level, r->path ? floats : r->memory + offset, count, out + 2 * start);
    }
    return out;
}

static block block_of(const u8 *data, size_t size, word_format format) {
    return (block){data, size / format.width, format};
}

static const u8 *decode_layers(isa level, const recipe *r, const u8 *data, u8 *out, change_list *list) {
    for (size_t i = 0; data && i < r->layers; i++) {
        span payload = r->payloads[i];
        block base = block_of(data, r->size, r->format);
        data = sparse_decode(level, base, payload.data, payload.size, true, out, list) >= 0 ? out : NULL;
    }
    return data;
}

static const u8 *make(isa level, open_file *file, const recipe *r, u8 *out) {
    return decode_layers(level, r, load(level, file, r, out), out, NULL);
}

static void digest(hash_function hash, const u8 *data, size_t size, u8 *out) {
    hash128 value = hash(data, size);
    u64 canonical[2] = {__builtin_bswap64(value.high), __builtin_bswap64(value.low)};
    memcpy(out, canonical, DIGEST);
}

/* Scanning */

/* Also lists the words that the payloads change. The block goes `start` bytes into the output. */
static const u8 *make_and_list(isa level, open_file *file, const recipe *r, size_t start, scan_output *out) {
    u8 *place = out->data + start;
    out->changes->start = start / r->format.width;
    if (r->layers <= 1) return decode_layers(level, r, load(level, file, r, place), place, out->changes);

    /* Several payloads may change one word, or change it back, so a chain's result is compared with its base. */
    const u8 *base = load(level, file, r, out->spare);
    const u8 *data = decode_layers(level, r, base, place, NULL);
    if (data) list_differences(level, block_of(base, r->size, r->format), data, out->changes);
    return data;
}

size_t scan_batch(isa level, hash_function hash, const recipe *recipes, size_t count, scan_output *out) {
    open_file file = {0};
    size_t done = 0;
    for (size_t start = 0; done < count; done++) {
        const recipe *r = &recipes[done];
        u8 *place = out->data + start;
        const u8 *data = out->changes ? make_and_list(level, &file, r, start, out) : make(level, &file, r, place);
        if (!data) break;
        if (out->keep && data != place) data = memcpy(place, data, r->size); /* what is hashed is what is kept */
        digest(hash, data, r->size, out->digests + DIGEST * done);
        start += out->keep ? r->size : 0;
    }
    close_file(&file);
    return done;
}

/* Encoding */

/* Adding the distance from `suspect` to the sign bit carries into that bit, in all words of a u64 at once. */
static bool has_suspect(const u8 *data, size_t size, unsigned width, u32 suspect) {
    u64 sign = (u64)1 << (8 * width - 1), ones = UINT64_MAX / (2 * sign - 1);
    if (suspect >= sign) return false;
    u64 magnitudes = ones * (sign - 1), distances = ones * (sign - suspect), rest = 0;
    memcpy(&rest, data + size / 8 * 8, size % 8);
    u64 carries = (rest & magnitudes) + distances;
    for (size_t i = 0; i < size / 8; i++) carries |= (((const loose_u64 *)data)[i] & magnitudes) + distances;
    return carries & ones * sign;
}

/* True wherever its namesake in formats/blocks.py is. */
static bool dense_may_win(const u8 *target, size_t size, ptrdiff_t sparse_size) {
    size_t middle = size / 16 * 8;
    if (sparse_size == NO_ROOM || 8 * (size_t)sparse_size > size || middle + 32 > size) return true;
    return memcmp(target, target + middle, 32) == 0;
}

size_t encode_batch(isa level, hash_function hash, const recipe *recipes, coding *codings, size_t count,
                    encode_output *out) {
    open_file files[2] = {0};
    size_t done = 0;
    for (u8 *payload = out->payloads; done < count && !out->needs_look; done++) {
        coding *c = &codings[done];
        const u8 *sides[2];
        size_t size = recipes[2 * done].size;
        for (int side = 0; side < 2; side++) { /* each is hashed while it is in the cache */
            sides[side] = make(level, &files[side], &recipes[2 * done + side], out->sides[side]);
            if (sides[side]) digest(hash, sides[side], size, c->digests[side]);
        }
        if (!sides[0] || !sides[1]) break;
        c->size = sparse_encode(level, block_of(sides[0], size, c->format), sides[1], true, payload, size, &c->changes);
        if (c->size < 0 && c->size != NO_ROOM) break;
        payload += c->size > 0 ? c->size : 0;
        out->needs_look = c->changes && (dense_may_win(sides[1], size, c->size) ||
                                         has_suspect(sides[1], size, c->format.width, c->suspect));
        for (int side = 0; out->needs_look && side < 2; side++)
            if (sides[side] != out->sides[side]) memcpy(out->sides[side], sides[side], size);
    }
    close_file(&files[0]), close_file(&files[1]);
    return done;
}
