/* See batch.h. */
#define _FILE_OFFSET_BITS 64
#include "batch.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

enum { FLOATS_AT_ONCE = 1 << 14, EDITED_AT_ONCE = 2 << 20 };
enum { WORTH_FLUSHING_EARLY = 1 << 16, FLUSHED_AT_ONCE = 8 << 20 };
enum { WORTH_OWN_EDIT = 1 << 16, UNDIGESTED_START = 8 };

/* The file that was read last. One for each side is enough, since neighbouring blocks share theirs. */
typedef struct {
    const char *path;
    int descriptor;
} open_file;

static void close_file(open_file *file) {
    if (file->path) close(file->descriptor);
    file->path = NULL;
}

static bool read_range(int descriptor, size_t offset, size_t size, u8 *out) {
    for (size_t done = 0; done < size;) { /* some mounts give short reads */
        ssize_t count = pread(descriptor, out + done, size - done, offset + done);
        if (count <= 0) return false;
        done += count;
    }
    return true;
}

static bool read_file(open_file *file, const char *path, size_t offset, size_t size, u8 *out) {
    if (file->path != path) {
        close_file(file);
        if ((file->descriptor = open(path, O_RDONLY | O_CLOEXEC)) < 0) return false;
        file->path = path;
    }
    return read_range(file->descriptor, offset, size, out);
}

/* As `write_at` in pulse_cli/disk.py does. */
static void flush_early(file_writer *file, size_t least) {
    if (file->unflushed < least) return;
#ifdef __linux__
    posix_fadvise(file->descriptor, file->offset - file->unflushed, file->unflushed, POSIX_FADV_DONTNEED);
#endif
    file->unflushed = 0;
}

static bool write_next(file_writer *file, const u8 *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pwrite(file->descriptor, data + done, size - done, file->offset + done);
        if (count <= 0) return false;
        done += count;
    }
    file->offset += size, file->unflushed += size;
    flush_early(file, FLUSHED_AT_ONCE);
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

static bool decode_layer(isa level, const recipe *r, size_t layer, const u8 *data, decode_output out) {
    span payload = r->payloads[layer];
    return sparse_decode(level, block_of(data, r->size, r->format), payload.data, payload.size, true, out) >= 0;
}

static const u8 *decode_layers(isa level, const recipe *r, size_t layers, const u8 *data, u8 *out) {
    for (size_t i = 0; data && i < layers; i++)
        data = decode_layer(level, r, i, data, (decode_output){.target = out}) ? out : NULL;
    return data;
}

static const u8 *make(isa level, open_file *file, const recipe *r, u8 *out) {
    return decode_layers(level, r, r->layers, load(level, file, r, out), out);
}

/* Hashing */

/* Without memory, its state is NULL. */
static running_hash new_hash(const hash_library *library) {
    running_hash hash = {library->update, library->create()};
    if (hash.state) library->reset(hash.state);
    return hash;
}

/* The hash then starts again. */
static void take_digest(const hash_library *library, running_hash hash, u8 *out) {
    hash128 value = library->digest(hash.state);
    u64 canonical[2] = {__builtin_bswap64(value.high), __builtin_bswap64(value.low)};
    memcpy(out, canonical, DIGEST);
    library->reset(hash.state);
}

/* Scanning */

/* If its bytes are wanted, the block goes to `place`. */
static bool scan_block(isa level, open_file *file, const recipe *r, u8 *place, running_hash hash, scan_output *out) {
    /* Several payloads may change one word, or change it back, so a chain's result is compared with its base. */
    bool is_compared = out->changes && r->layers > 1, is_wanted = out->keep || out->file || out->is_edit;
    const u8 *base = load(level, file, r, is_compared ? out->spare : place);
    if (!base) return false;
    if (!r->layers) {
        if (is_wanted && base != place) base = memcpy(place, base, r->size); /* what is hashed is what is kept */
        hash.update(hash.state, base, r->size);
        return true;
    }
    const u8 *below = decode_layers(level, r, r->layers - 1, base, place);
    decode_output top = {is_wanted || below == place ? place : NULL, is_compared ? NULL : out->changes, &hash};
    if (!below || !decode_layer(level, r, r->layers - 1, below, top)) return false;
    if (is_compared) list_differences(level, block_of(base, r->size, r->format), place, out->changes);
    return true;
}

static size_t hash_blocks(isa level, const hash_library *library, const recipe *recipes, size_t count,
                          open_file *file, running_hash hash, running_hash result, scan_output *out) {
    size_t done = 0;
    for (size_t start = 0; done < count && !out->is_dense; start += recipes[done++].size) {
        const recipe *r = &recipes[done];
        size_t width = r->format.width, listed = out->changes ? out->changes->count : 0;
        if (out->changes && listed + r->size / width > out->most_changes) break;
        if (out->changes) out->changes->start = start / width;
        bool is_made = scan_block(level, file, r, out->data + (out->keep ? start : 0), hash, out);
        bool is_dense = out->is_edit && r->size >= WORTH_OWN_EDIT &&
                        (out->changes->count - listed) * (4 + width) >= r->size;
        if (!is_made || (is_dense && done)) {
            if (out->changes) out->changes->count = listed;
            break;
        }
        take_digest(library, hash, out->digests + DIGEST * done);
        size_t skipped = start < UNDIGESTED_START ? UNDIGESTED_START - start : 0;
        if (out->is_edit && skipped < r->size) result.update(result.state, out->data + skipped, r->size - skipped);
        out->is_dense = is_dense;
    }
    if (out->is_edit) out->result = library->short_digest(result.state);
    return done;
}

/* Small blocks gather in `data`, and go out in one write. */
static size_t write_blocks(isa level, const hash_library *library, const recipe *recipes, size_t count,
                           open_file *file, running_hash hash, scan_output *out) {
    size_t written = 0;
    for (size_t next = 0, held = 0; next < count;) {
        if (!scan_block(level, file, &recipes[next], out->data + held, hash, out)) break;
        take_digest(library, hash, out->digests + DIGEST * next);
        held += recipes[next++].size;
        if (next < count && held + recipes[next].size <= out->room) continue;
        if (!write_next(out->file, out->data, held)) break;
        written = next, held = 0;
    }
    flush_early(out->file, WORTH_FLUSHING_EARLY);
    return written;
}

size_t scan_batch(isa level, const hash_library *library, const recipe *recipes, size_t count, scan_output *out) {
    open_file file = {0};
    running_hash hash = new_hash(library), result = new_hash(library);
    size_t done = 0;
    if (hash.state && result.state)
        done = out->file ? write_blocks(level, library, recipes, count, &file, hash, out)
                         : hash_blocks(level, library, recipes, count, &file, hash, result, out);
    close_file(&file), library->release(hash.state), library->release(result.state);
    return done;
}

/* Editing */

bool edit_file(file_writer *file, size_t size, unsigned width, const change_list *changes) {
    u8 *words = malloc(size < EDITED_AT_ONCE ? size : EDITED_AT_ONCE);
    size_t start = 0, next = 0;
    while (words && start < size) {
        size_t length = size - start < EDITED_AT_ONCE ? size - start : EDITED_AT_ONCE;
        if (!read_range(file->descriptor, file->offset, length, words)) break;
        for (size_t first = start / width, count = length / width; next < changes->count; next++) {
            size_t place = load_word(changes->positions, next, 4) - first;
            if (place >= count) break;
            store_word(words, place, width, load_word(changes->values, next, width));
        }
        if (!write_next(file, words, length)) break;
        start += length;
    }
    flush_early(file, WORTH_FLUSHING_EARLY);
    free(words);
    return start == size && next == changes->count;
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

size_t encode_batch(isa level, const hash_library *library, const recipe *recipes, coding *codings, size_t count,
                    encode_output *out) {
    open_file files[2] = {0};
    running_hash hashes[2] = {new_hash(library), new_hash(library)};
    size_t done = 0;
    if (!hashes[0].state || !hashes[1].state) count = 0;
    for (u8 *payload = out->payloads; done < count && !out->needs_look; done++) {
        coding *c = &codings[done];
        const u8 *sides[2];
        size_t size = recipes[2 * done].size;
        if (payload - out->payloads + size + WRITE_SLACK > out->room) break;
        for (int side = 0; side < 2; side++)
            sides[side] = make(level, &files[side], &recipes[2 * done + side], out->sides[side]);
        if (!sides[0] || !sides[1]) break;
        block base = block_of(sides[0], size, c->format);
        c->size = sparse_encode(level, base, sides[1], true, payload, size, &c->changes, hashes);
        if (c->size < 0 && c->size != NO_ROOM) break;
        for (int side = 0; side < 2; side++) take_digest(library, hashes[side], c->digests[side]);
        payload += c->size > 0 ? c->size : 0;
        out->needs_look = c->changes && (dense_may_win(sides[1], size, c->size) ||
                                         has_suspect(sides[1], size, c->format.width, c->suspect));
        for (int side = 0; out->needs_look && side < 2; side++)
            if (sides[side] != out->sides[side]) memcpy(out->sides[side], sides[side], size);
    }
    for (int side = 0; side < 2; side++) close_file(&files[side]), library->release(hashes[side].state);
    return done;
}
