/* The sparse coder. The twin of sparse_reference.py; docs/patch-format.md has the format.
 *
 * The gap between neighbouring floats doubles with each exponent, so a weight's exponent says
 * how likely it is to change, and by how many values. Both sides hold the base. So words are
 * sorted into classes by the base's exponent, a change is named by its rank within its class,
 * and each class gets codes of its own.
 */
#include <stdlib.h>
#include <string.h>

#include "bits.h"
#include "scan.h"

enum { SAMPLES = 64 };

/* A block's changes, class by class. A step is a distance in representable values, modulo 2^32. */
typedef struct {
    u32 first[CLASSES + 1];
    u32 *ranks, *steps, *large, *scratch;
} change_table;

static bool allocate(change_table *table, size_t count) {
    table->ranks = malloc(4 * (count + 1) * sizeof(u32));
    if (!table->ranks) return false;
    table->steps = table->ranks + count + 1;
    table->large = table->steps + count + 1;
    table->scratch = table->large + count + 1;
    return true;
}

/* Numbers floats in rising order, so that neighbours differ by one. It is its own inverse. */
INLINE u32 ordinal(u32 word, word_format format) {
    unsigned top = 8 * format.width - 1;
    u32 magnitude = format.mask ? (1u << top) - 1 : 0;
    return word ^ (magnitude & -(word >> top & 1));
}

INLINE block tile_of(block b, size_t start) {
    size_t left = b.words - start;
    return (block){b.base + start * b.format.width, left < TILE ? left : TILE, b.format};
}

INLINE void hash_tile(const running_hash *hash, const u8 *words, block part) {
    hash->update(hash->state, words, part.words * part.format.width);
}

/* Lists the set bits of `changed`. Writing three blindly spares most of the mispredictions. */
INLINE size_t list_changed(isa level, const tile *t, u16 places[TILE + 3]) {
    size_t count = 0;
    for (unsigned group = 0; group < TILE_GROUPS; group++) {
        u64 bits = t->changed[group];
        size_t end = count + count_ones(level, bits);
        do {
            for (int i = 0; i < 3; i++, bits &= bits - 1)
                places[count++] = group * GROUP + __builtin_ctzll(bits | (u64)1 << 63);
        } while (bits);
        count = end;
    }
    return count;
}

/* Appends the tile's changed words. It lies `start` words into its block, and `words` has its new values. */
INLINE void append_changed(isa level, const tile *t, size_t start, const u8 *old, const u8 *words, unsigned width,
                           change_list *list) {
    u16 places[TILE + 3];
    const change_list to = *list; /* a copy, which the stores below cannot alias */
    size_t count = list_changed(level, t, places);
    for (size_t i = 0; i < count; i++) store_word(to.positions, to.count + i, 4, to.start + start + places[i]);
    for (size_t i = 0; to.values && i < count; i++)
        store_word(to.values, to.count + i, width, load_word(words, places[i], width));
    for (size_t i = 0; to.replaced && i < count; i++)
        store_word(to.replaced, to.count + i, width, load_word(old, places[i], width));
    list->count += count;
}

/* Encoding */

/* Models differ in scale, so the classes end at the largest exponent of a sample. */
static unsigned lowest_exponent(block b) {
    unsigned top = 0;
    for (size_t i = 0; i < SAMPLES; i++) {
        u32 word = load_word(b.base, i * b.words / SAMPLES, b.format.width);
        unsigned exponent = word >> b.format.shift & b.format.mask;
        top = exponent > top ? exponent : top;
    }
    return top >= CLASSES ? top - (CLASSES - 1) : 0;
}

/* A block's changes in rising order. */
typedef struct {
    u32 *keys; /* the rank times CLASSES, plus the class */
    u32 *steps;
} found_changes;

INLINE size_t find_changes(isa level, block b, const u8 *target, unsigned lowest, found_changes found,
                           const running_hash *hashes) {
    const word_format format = b.format;
    const unsigned unused = 32 - 8 * format.width;
    u32 seen[CLASSES] = {0};
    size_t count = 0;
    tile t;
    u16 places[TILE + 3];
    for (size_t start = 0; start < b.words; start += TILE) {
        block part = tile_of(b, start);
        const u8 *new_words = target + start * format.width;
        scan_tile(level, &t, part, new_words, lowest);
        size_t listed = list_changed(level, &t, places);
        u32 *keys = found.keys + count, *steps = found.steps + count;
        /* Three loops, so that the second is vectorised. The first lends it the old words and the new. */
        for (size_t i = 0; i < listed; i++) {
            keys[i] = load_word(part.base, places[i], format.width);
            steps[i] = load_word(new_words, places[i], format.width);
        }
        for (size_t i = 0; i < listed; i++) {
            u32 old = keys[i], new = steps[i];
            keys[i] = class_of(old, format, lowest);
            steps[i] = (int32_t)((ordinal(new, format) - ordinal(old, format)) << unused) >> unused;
        }
        for (size_t i = 0; i < listed; i++) {
            size_t place = places[i], group = place / GROUP, class = keys[i];
            u64 earlier = low_bits(members_of(t.planes[group], class), place % GROUP);
            keys[i] += CLASSES * (seen[class] + t.before[group][class] + count_ones(level, earlier));
        }
        if (hashes) hash_tile(&hashes[0], part.base, part), hash_tile(&hashes[1], new_words, part);
        for (unsigned class = 0; class < CLASSES; class++) seen[class] += t.before[TILE_GROUPS][class];
        count += listed;
    }
    return count;
}

INLINE void sort_by_class(found_changes found, size_t count, change_table *table) {
    u32 next[CLASSES] = {0};
    for (size_t i = 0; i < count; i++) next[found.keys[i] % CLASSES]++;
    table->first[0] = 0;
    for (unsigned class = 0; class < CLASSES; class++) table->first[class + 1] = table->first[class] + next[class];
    memcpy(next, table->first, sizeof next);
    for (size_t i = 0; i < count; i++) {
        u32 key = found.keys[i], step = found.steps[i], slot = next[key % CLASSES]++;
        table->ranks[slot] = key / CLASSES, table->steps[slot] = step;
    }
}

INLINE ptrdiff_t encode(isa level, block b, const u8 *target, bool with_steps, u8 *payload, size_t capacity,
                        size_t *changes, const running_hash *hashes) {
    u32 *room = malloc(2 * b.words * sizeof *room);
    if (!room) return NO_MEMORY;
    found_changes found = {room, room + b.words};
    unsigned lowest = lowest_exponent(b);
    word_format bf16 = {2, 7, 0xFF}; /* the tuned case gets its own copy, with the format folded in */
    *changes = memcmp(&b.format, &bf16, sizeof bf16) == 0
                   ? find_changes(level, (block){b.base, b.words, bf16}, target, lowest, found, hashes)
                   : find_changes(level, b, target, lowest, found, hashes);
    change_table table;
    bool has_table = *changes && allocate(&table, *changes);
    if (has_table) sort_by_class(found, *changes, &table);
    free(room);
    if (!has_table) return *changes ? NO_MEMORY : 0;

    writer w = {.at = payload, .end = payload + capacity};
    write_bits(&w, lowest, 8);
    for (u32 class = 0, previous = 0; class < CLASSES; class++) {
        u32 count = table.first[class + 1] - table.first[class];
        write_number(&w, count, bit_length(previous));
        previous = count;
    }
    for (unsigned class = 0; class < CLASSES; class++) {
        u32 first = table.first[class], count = table.first[class + 1] - first;
        if (count) write_subset(&w, table.ranks + first, count, table.scratch);
        if (count && with_steps) write_steps(&w, table.steps + first, count, table.large, table.scratch);
    }
    free(table.ranks);
    return w.full ? NO_ROOM : w.at - payload + (w.used > 0);
}

/* Decoding */

/* Returns the number of changes. The caller frees the table, also after an error. */
INLINE ptrdiff_t read_changes(reader *r, size_t words, bool with_steps, change_table *table) {
    for (u32 class = 0, count = 0; class < CLASSES; class++) {
        if (!read_number(r, bit_length(count), words - table->first[class], &count)) return DAMAGED;
        table->first[class + 1] = table->first[class] + count;
    }
    if (!allocate(table, table->first[CLASSES])) return NO_MEMORY;
    for (unsigned class = 0; class < CLASSES; class++) {
        u32 first = table->first[class], count = table->first[class + 1] - first;
        if (!count) continue;
        if (!read_subset(r, table->ranks + first, count, words, table->scratch)) return DAMAGED;
        if (with_steps && !read_steps(r, table->steps + first, count, table->large, table->scratch)) return DAMAGED;
    }
    return finished(r) ? (ptrdiff_t)table->first[CLASSES] : DAMAGED;
}

INLINE bool place_changes(isa level, block b, unsigned lowest, const change_table *table, bool with_steps,
                          decode_output out) {
    const word_format format = b.format;
    u32 seen[CLASSES] = {0}, next[CLASSES], steps[TILE];
    memcpy(next, table->first, sizeof next);
    tile t;
    u16 places[TILE], ranks[TILE];
    u8 spare[4 * TILE] __attribute__((aligned(64))); /* for the new words, if there is no target */
    u8 old[4 * TILE] __attribute__((aligned(64)));   /* the changed words alone, since the target may be the base */
    for (size_t start = 0; start < b.words; start += TILE) {
        block part = tile_of(b, start);
        u8 *words = out.target ? out.target + start * format.width : spare;
        bool needs_copy = words != part.base && (out.target || out.hash);
        scan_and_copy_tile(level, &t, part, needs_copy ? words : NULL, lowest);

        size_t count = 0;
        for (unsigned class = 0; class < CLASSES; class++) {
            const u32 end = table->first[class + 1], passed = seen[class], members = t.before[TILE_GROUPS][class];
            size_t i = next[class];
            for (; i < end && table->ranks[i] - passed < members; i++, count++) {
                places[count] = class, ranks[count] = table->ranks[i] - passed;
                if (with_steps) steps[count] = table->steps[i];
            }
            next[class] = i, seen[class] += members;
        }
        if (count) locate(level, &t, ranks, count, places);
        for (size_t i = 0; i < count; i++) {
            size_t place = places[i];
            if (place >= part.words) return false;
            if (out.changes) t.changed[place / GROUP] |= (u64)1 << place % GROUP;
            if (!with_steps) continue;
            u32 word = load_word(part.base, place, format.width), moved = ordinal(word, format) + steps[i];
            if (out.changes) store_word(old, place, format.width, word);
            store_word(words, place, format.width, ordinal(moved, format));
        }
        if (out.changes) append_changed(level, &t, start, old, words, format.width, out.changes);
        if (out.hash) hash_tile(out.hash, words, part);
    }
    return memcmp(next, table->first + 1, sizeof next) == 0;
}

INLINE ptrdiff_t decode(isa level, block b, const u8 *payload, size_t size, bool with_steps, decode_output out) {
    reader r = {.data = payload, .size = size};
    change_table table = {0};
    unsigned lowest = read_bits(&r, 8);
    ptrdiff_t count = read_changes(&r, b.words, with_steps, &table);
    if (count >= 0) {
        word_format bf16 = {2, 7, 0xFF};
        bool placed = with_steps && memcmp(&b.format, &bf16, sizeof bf16) == 0
                          ? place_changes(level, (block){b.base, b.words, bf16}, lowest, &table, true, out)
                          : place_changes(level, b, lowest, &table, with_steps, out);
        count = placed ? count : DAMAGED;
    }
    free(table.ranks);
    return count;
}

INLINE void compare(isa level, block b, const u8 *target, change_list *list) {
    tile t;
    for (size_t start = 0; start < b.words; start += TILE) {
        const u8 *words = target + start * b.format.width;
        compare_tile(level, &t, tile_of(b, start), words);
        append_changed(level, &t, start, b.base + start * b.format.width, words, b.format.width, list);
    }
}

/* The same source, compiled once for each instruction set. */

#define COMPILE(level, attributes)                                                                        \
    attributes static ptrdiff_t encode_##level(block b, const u8 *target, bool with_steps, u8 *payload,   \
                                               size_t capacity, size_t *changes, const running_hash *h) { \
        return encode(level, b, target, with_steps, payload, capacity, changes, h);                       \
    }                                                                                                     \
    attributes static ptrdiff_t decode_##level(block b, const u8 *payload, size_t size, bool with_steps,  \
                                               decode_output out) {                                       \
        return decode(level, b, payload, size, with_steps, out);                                          \
    }                                                                                                     \
    attributes static void compare_##level(block b, const u8 *target, change_list *list) {                \
        compare(level, b, target, list);                                                                  \
    }
COMPILE(PORTABLE, )
COMPILE(AVX2, FOR_AVX2)
COMPILE(AVX512, FOR_AVX512)

ptrdiff_t sparse_encode(isa level, block b, const u8 *target, bool with_steps, u8 *payload, size_t capacity,
                        size_t *changes, const running_hash *hashes) {
    return PICK(encode, level)(b, target, with_steps, payload, capacity, changes, hashes);
}

ptrdiff_t sparse_decode(isa level, block b, const u8 *payload, size_t size, bool with_steps, decode_output out) {
    return PICK(decode, level)(b, payload, size, with_steps, out);
}

void list_differences(isa level, block b, const u8 *target, change_list *list) {
    PICK(compare, level)(b, target, list);
}

size_t changes(isa level, block b, const u8 *target, u64 start, u8 *mirror, loose_u64 *indices, u8 *values) {
    const unsigned width = b.format.width;
    u32 places[TILE];
    size_t count = 0;
    for (size_t first = 0; first < b.words; first += TILE) {
        change_list list = {.positions = (u8 *)places};
        list_differences(level, tile_of(b, first), target + first * width, &list);
        for (size_t i = 0; i < list.count; i++, count++) {
            u32 word = load_word(target, first + places[i], width);
            indices[count] = start + first + places[i];
            store_word(values, count, width, word);
            if (mirror) store_word(mirror, first + places[i], width, word);
        }
    }
    return count;
}
