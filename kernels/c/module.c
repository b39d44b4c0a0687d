/* Python's door to the kernels: check the sizes, release the GIL, call. See _native.pyi. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "batch.h"

#define BUFFER __attribute__((cleanup(PyBuffer_Release))) Py_buffer
#define WITHOUT_GIL(call) do { Py_BEGIN_ALLOW_THREADS call; Py_END_ALLOW_THREADS } while (0)
#define REQUIRE(condition) \
    if (!(condition)) return PyErr_Format(PyExc_ValueError, "kernel called without %s", #condition)

static bool is_isa(int level) { return level >= PORTABLE && level <= (int)best_isa(); }

static bool is_block_size(word_format f, size_t size) {
    if ((f.width != 1 && f.width != 2 && f.width != 4) || f.shift >= 8 * f.width || f.mask > 0xFF) return false;
    return size % f.width == 0 && size > 0 && size / f.width <= MAX_WORDS;
}

static bool is_block(int level, block *b, const Py_buffer *base) {
    if (!is_isa(level) || !is_block_size(b->format, base->len)) return false;
    b->base = base->buf, b->words = (size_t)base->len / b->format.width;
    return true;
}

static PyObject *py_best_isa(PyObject *self, PyObject *args) { return PyLong_FromLong(best_isa()); }

static PyObject *py_encode(PyObject *self, PyObject *args) {
    BUFFER base = {0}, target = {0}, payload = {0};
    block b;
    int level, with_steps;
    if (!PyArg_ParseTuple(args, "i(III)y*y*pw*", &level, &b.format.width, &b.format.shift, &b.format.mask,
                          &base, &target, &with_steps, &payload))
        return NULL;
    REQUIRE(is_block(level, &b, &base) && target.len == base.len && payload.len >= WRITE_SLACK);
    size_t changes = 0;
    ptrdiff_t size;
    WITHOUT_GIL(size = sparse_encode(level, b, target.buf, with_steps, payload.buf, payload.len - WRITE_SLACK,
                                     &changes, NULL));
    return size == NO_MEMORY ? PyErr_NoMemory() : Py_BuildValue("nn", (Py_ssize_t)size, (Py_ssize_t)changes);
}

static PyObject *decoded(ptrdiff_t count) { return count == NO_MEMORY ? PyErr_NoMemory() : PyLong_FromSsize_t(count); }

static PyObject *py_decode(PyObject *self, PyObject *args) {
    BUFFER base = {0}, payload = {0}, out = {0};
    block b;
    int level;
    if (!PyArg_ParseTuple(args, "i(III)y*y*w*", &level, &b.format.width, &b.format.shift, &b.format.mask, &base,
                          &payload, &out))
        return NULL;
    REQUIRE(is_block(level, &b, &base) && out.len == base.len && payload.len <= 8 * MAX_WORDS);
    ptrdiff_t count;
    WITHOUT_GIL(count = sparse_decode(level, b, payload.buf, payload.len, true, (decode_output){.target = out.buf}));
    return decoded(count);
}

static PyObject *py_decode_changes(PyObject *self, PyObject *args) {
    BUFFER base = {0}, payload = {0}, positions = {0}, values = {0};
    block b;
    int level, with_steps;
    if (!PyArg_ParseTuple(args, "i(III)y*y*pw*w*", &level, &b.format.width, &b.format.shift, &b.format.mask, &base,
                          &payload, &with_steps, &positions, &values))
        return NULL;
    REQUIRE(is_block(level, &b, &base) && (size_t)positions.len == 4 * b.words && payload.len <= 8 * MAX_WORDS);
    REQUIRE(!with_steps || values.len == base.len);
    change_list list = {positions.buf, with_steps ? values.buf : NULL};
    ptrdiff_t count;
    WITHOUT_GIL(count = sparse_decode(level, b, payload.buf, payload.len, with_steps, (decode_output){.changes = &list}));
    return decoded(count);
}

static bool are_rising(step_list list, size_t words) {
    bool rising = !list.count || list.positions[list.count - 1] < words;
    for (size_t i = 1; i < list.count; i++) rising &= list.positions[i - 1] < list.positions[i];
    return rising;
}

static PyObject *py_encode_steps(PyObject *self, PyObject *args) {
    BUFFER positions = {0}, steps = {0}, payload = {0};
    Py_ssize_t words;
    int level;
    if (!PyArg_ParseTuple(args, "iny*y*w*", &level, &words, &positions, &steps, &payload)) return NULL;
    step_list list = {positions.buf, steps.buf, steps.len / 4};
    REQUIRE(is_isa(level) && words > 0 && words <= MAX_WORDS && payload.len >= WRITE_SLACK);
    REQUIRE(positions.len == steps.len && are_rising(list, words));
    ptrdiff_t size;
    WITHOUT_GIL(size = encode_steps(level, list, words, payload.buf, payload.len - WRITE_SLACK));
    REQUIRE(size != NO_ROOM);
    return decoded(size);
}

static PyObject *py_decode_steps(PyObject *self, PyObject *args) {
    BUFFER payload = {0}, positions = {0}, steps = {0};
    int level;
    if (!PyArg_ParseTuple(args, "iy*w*w*", &level, &payload, &positions, &steps)) return NULL;
    REQUIRE(is_isa(level) && positions.len == steps.len && payload.len <= 8 * MAX_WORDS);
    ptrdiff_t count;
    WITHOUT_GIL(count = decode_steps(level, payload.buf, payload.len, steps.len / 4, (step_list){positions.buf, steps.buf}));
    return decoded(count);
}

static PyObject *py_differences(PyObject *self, PyObject *args) {
    BUFFER base = {0}, target = {0}, positions = {0};
    block b = {0};
    int level;
    if (!PyArg_ParseTuple(args, "iIy*y*w*", &level, &b.format.width, &base, &target, &positions)) return NULL;
    REQUIRE(is_block(level, &b, &base) && target.len == base.len && (size_t)positions.len == 4 * b.words);
    change_list list = {.positions = positions.buf};
    WITHOUT_GIL(list_differences(level, b, target.buf, &list));
    return PyLong_FromSize_t(list.count);
}

static PyObject *py_changes(PyObject *self, PyObject *args) {
    BUFFER base = {0}, target = {0}, indices = {0}, values = {0};
    block b = {0};
    Py_ssize_t start;
    int level, catch_up;
    if (!PyArg_ParseTuple(args, "iIy*y*npw*w*", &level, &b.format.width, &base, &target, &start, &catch_up, &indices,
                          &values))
        return NULL;
    REQUIRE(is_block(level, &b, &base) && target.len == base.len && !(catch_up && base.readonly));
    REQUIRE((size_t)indices.len == 8 * b.words && values.len == base.len);
    size_t count;
    WITHOUT_GIL(count = changes(level, b, target.buf, start, catch_up ? base.buf : NULL, indices.buf, values.buf));
    return PyLong_FromSize_t(count);
}

static PyObject *py_scatter(PyObject *self, PyObject *args) {
    BUFFER words = {0}, indices = {0}, values = {0};
    unsigned width;
    if (!PyArg_ParseTuple(args, "w*Iy*y*", &words, &width, &indices, &values)) return NULL;
    REQUIRE((width == 1 || width == 2 || width == 4 || width == 8) && indices.len / 8 * width == values.len);
    bool indices_in_range;
    WITHOUT_GIL(indices_in_range = scatter(words.buf, words.len / width, width, indices.buf, values.buf, indices.len / 8));
    REQUIRE(indices_in_range);
    Py_RETURN_NONE;
}

static PyObject *rearrange(PyObject *args, void (*kernel)(const u8 *, size_t, unsigned, u8 *)) {
    BUFFER in = {0}, out = {0};
    unsigned width;
    if (!PyArg_ParseTuple(args, "y*Iw*", &in, &width, &out)) return NULL;
    REQUIRE((width == 2 || width == 4) && in.len % width == 0 && out.len == in.len);
    WITHOUT_GIL(kernel(in.buf, in.len / width, width, out.buf));
    Py_RETURN_NONE;
}

static PyObject *py_split_planes(PyObject *self, PyObject *args) { return rearrange(args, split_planes); }
static PyObject *py_join_planes(PyObject *self, PyObject *args) { return rearrange(args, join_planes); }

static PyObject *py_round_to_bf16(PyObject *self, PyObject *args) {
    BUFFER floats = {0}, halves = {0};
    int level;
    if (!PyArg_ParseTuple(args, "iy*w*", &level, &floats, &halves)) return NULL;
    REQUIRE(is_isa(level) && floats.len == 2 * halves.len);
    WITHOUT_GIL(round_to_bf16(level, floats.buf, floats.len / 4, halves.buf));
    Py_RETURN_NONE;
}

static bool is_run(matrix_run *run, const Py_buffer *halves, Py_ssize_t start, Py_ssize_t columns, size_t tiles) {
    if (start < 0 || columns < 1 || halves->len < 2 || halves->len % 2) return false;
    *run = (matrix_run){halves->buf, halves->len / 2, start, columns};
    return fp8_tiles((run->start + run->count - 1) / run->columns + 1) <= tiles / fp8_tiles(run->columns);
}

static PyObject *py_raise_maxima(PyObject *self, PyObject *args) {
    BUFFER halves = {0}, maxima = {0};
    Py_ssize_t start, columns;
    matrix_run run;
    int level;
    if (!PyArg_ParseTuple(args, "iy*nnw*", &level, &halves, &start, &columns, &maxima)) return NULL;
    REQUIRE(is_isa(level) && is_run(&run, &halves, start, columns, maxima.len / 2));
    WITHOUT_GIL(raise_maxima(level, run, maxima.buf));
    Py_RETURN_NONE;
}

static PyObject *py_quantise(PyObject *self, PyObject *args) {
    BUFFER halves = {0}, multipliers = {0}, out = {0};
    Py_ssize_t start, columns;
    matrix_run run;
    int level;
    if (!PyArg_ParseTuple(args, "iy*nny*w*", &level, &halves, &start, &columns, &multipliers, &out)) return NULL;
    REQUIRE(is_isa(level) && is_run(&run, &halves, start, columns, multipliers.len / 4) && halves.len == 2 * out.len);
    WITHOUT_GIL(quantise(level, run, multipliers.buf, out.buf));
    Py_RETURN_NONE;
}

static PyObject *py_gate(PyObject *self, PyObject *args) {
    BUFFER theta = {0}, trained = {0}, buffer = {0}, sent = {0}, before = {0}, after = {0};
    gate_settings s;
    int level;
    if (!PyArg_ParseTuple(args, "i(fIpp)y*y*w*w*w*w*", &level, &s.gain, &s.value_bits, &s.is_gated, &s.from_bf16,
                          &theta, &trained, &buffer, &sent, &before, &after))
        return NULL;
    REQUIRE(is_isa(level) && s.value_bits <= 23 && trained.len == theta.len && buffer.len == theta.len);
    REQUIRE(sent.len == theta.len && 2 * before.len == theta.len && after.len == before.len);
    bool finite;
    WITHOUT_GIL(finite = gate(level, s, theta.len / 4, theta.buf, trained.buf, buffer.buf, sent.buf, before.buf,
                              after.buf));
    return PyBool_FromLong(finite);
}

static PyObject *py_count_sizes(PyObject *self, PyObject *args) {
    BUFFER start = {0}, trained = {0}, buffer = {0}, counts = {0};
    int level;
    if (!PyArg_ParseTuple(args, "iy*y*y*w*", &level, &start, &trained, &buffer, &counts)) return NULL;
    REQUIRE(is_isa(level) && trained.len == start.len && buffer.len == start.len && counts.len == 4 * SIZE_BINS);
    WITHOUT_GIL(count_sizes(level, start.len / 4, start.buf, trained.buf, buffer.buf, counts.buf));
    Py_RETURN_NONE;
}

static PyObject *py_round_to_grid(PyObject *self, PyObject *args) {
    BUFFER start = {0}, trained = {0}, buffer = {0}, steps = {0};
    grid g;
    int level;
    if (!PyArg_ParseTuple(args, "i(ff)y*y*w*w*", &level, &g.step, &g.inverse, &start, &trained, &buffer, &steps))
        return NULL;
    REQUIRE(is_isa(level) && trained.len == start.len && buffer.len == start.len && steps.len == start.len);
    bool finite;
    WITHOUT_GIL(finite = round_to_grid(level, g, start.len / 4, start.buf, trained.buf, buffer.buf, steps.buf));
    return PyBool_FromLong(finite);
}

static PyObject *py_outer_step(PyObject *self, PyObject *args) {
    BUFFER positions = {0}, values = {0}, spans = {0}, theta = {0}, momentum = {0};
    step_settings s;
    int level;
    if (!PyArg_ParseTuple(args, "i(fff)y*y*w*w*w*", &level, &s.lr, &s.momentum, &s.trainers, &positions, &values,
                          &spans, &theta, &momentum))
        return NULL;
    shard_list shards = {positions.buf, values.buf, spans.buf, spans.len / 16};
    REQUIRE(is_isa(level) && positions.len == values.len && momentum.len == theta.len);
    for (size_t i = 0; i < shards.count; i++) REQUIRE(shards.spans[i][1] <= (u64)values.len / 4);
    bool finite;
    WITHOUT_GIL(finite = outer_step(level, s, shards, theta.len / 4, theta.buf, momentum.buf));
    return PyBool_FromLong(finite);
}

/* Batches. Recipes are tuples and bytes, so what they point to stays as it is without the GIL. */

typedef struct {
    recipe *recipes;
    Py_buffer *memories;
    size_t count, total, largest; /* the last two in bytes */
} recipe_list;

static void release_recipes(recipe_list *list) {
    for (size_t i = 0; i < list->count; i++) PyBuffer_Release(&list->memories[i]), PyMem_Free(list->recipes[i].payloads);
    PyMem_Free(list->recipes), PyMem_Free(list->memories);
}

static void release_memory(void *pointer) { PyMem_Free(*(void **)pointer); }

#define RECIPES __attribute__((cleanup(release_recipes))) recipe_list
#define OWNED __attribute__((cleanup(release_memory)))

static recipe_list room_for_recipes(size_t count) {
    return (recipe_list){PyMem_Calloc(count, sizeof(recipe)), PyMem_Calloc(count, sizeof(Py_buffer))};
}

/* Gives `item`, or NULL with an exception. */
static PyObject *add_recipe(recipe_list *list, PyObject *item) {
    recipe *r = &list->recipes[list->count];
    Py_buffer *memory = &list->memories[list->count++];
    PyObject *place, *origin, *payloads;
    Py_ssize_t offset, size;
    int is_rounded;
    word_format f;
    if (!PyArg_ParseTuple(item, "O!(III)O!", &PyTuple_Type, &place, &f.width, &f.shift, &f.mask, &PyTuple_Type, &payloads))
        return NULL;
    if (!PyArg_ParseTuple(place, "Onnp", &origin, &offset, &size, &is_rounded)) return NULL;
    REQUIRE(offset >= 0 && size > 0 && is_block_size(f, size) && !(is_rounded && size % 2));
    *r = (recipe){.offset = offset, .size = size, .is_rounded = is_rounded, .format = f};
    if (PyBytes_Check(origin)) {
        r->path = PyBytes_AsString(origin);
    } else {
        if (PyObject_GetBuffer(origin, memory, PyBUF_SIMPLE) < 0) return NULL;
        REQUIRE(offset <= memory->len && size << is_rounded <= memory->len - offset);
        r->memory = memory->buf;
    }
    r->layers = PyTuple_Size(payloads);
    if (!(r->payloads = PyMem_Calloc(r->layers, sizeof(span)))) return PyErr_NoMemory();
    for (size_t i = 0; i < r->layers; i++) {
        char *data;
        Py_ssize_t length;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(payloads, i), &data, &length) < 0) return NULL;
        REQUIRE(length <= 8 * MAX_WORDS);
        r->payloads[i] = (span){(const u8 *)data, length};
    }
    list->total += r->size, list->largest = r->size > list->largest ? r->size : list->largest;
    return item;
}

/* From the addresses of its functions, packed in their order. */
static int to_hash_library(PyObject *addresses, void *library) {
    if (!PyBytes_Check(addresses) || PyBytes_Size(addresses) != sizeof(hash_library)) return PyErr_BadArgument();
    memcpy(library, PyBytes_AsString(addresses), sizeof(hash_library));
    return 1;
}

/* Takes over `item`. Without it, the list is dropped. */
static void set_item(PyObject **list, size_t index, PyObject *item) {
    if (item) PyList_SetItem(*list, index, item);
    else Py_CLEAR(*list);
}

static PyObject *py_scan_batch(PyObject *self, PyObject *args) {
    BUFFER data = {0}, spare = {0}, positions = {0}, values = {0}, replaced = {0};
    PyObject *items;
    hash_library hash;
    Py_ssize_t offset;
    int level, keep, is_edit, descriptor;
    if (!PyArg_ParseTuple(args, "iO&O!pp(in)w*w*w*w*w*", &level, to_hash_library, &hash, &PyTuple_Type, &items, &keep,
                          &is_edit, &descriptor, &offset, &data, &spare, &positions, &values, &replaced))
        return NULL;
    size_t count = PyTuple_Size(items), most_changes = positions.len / 4, done;
    RECIPES list = room_for_recipes(count);
    OWNED u8 *digests = PyMem_Calloc(count, DIGEST);
    if (!list.recipes || !list.memories || !digests) return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++)
        if (!add_recipe(&list, PyTuple_GetItem(items, i))) return NULL;
    REQUIRE(is_isa(level) && (size_t)data.len >= (keep ? list.total : list.largest));
    REQUIRE((descriptor < 0 || (offset >= 0 && !keep && !most_changes)) && (!is_edit || (most_changes && !keep)));
    for (size_t i = 0; most_changes && i < count; i++) {
        unsigned width = list.recipes[i].format.width;
        REQUIRE(width == list.recipes[0].format.width && (size_t)spare.len >= list.largest && list.total <= UINT32_MAX);
        REQUIRE((size_t)values.len == most_changes * width && (!replaced.len || replaced.len == values.len));
    }
    change_list changes = {positions.buf, values.buf, .replaced = replaced.len ? replaced.buf : NULL};
    file_writer file = {descriptor, offset};
    scan_output out = {data.buf, data.len, keep, digests, descriptor < 0 ? NULL : &file,
                       most_changes ? &changes : NULL, most_changes, spare.buf, is_edit};
    WITHOUT_GIL(done = scan_batch(level, &hash, list.recipes, count, &out));
    PyObject *results = PyList_New(done);
    for (size_t i = 0; results && i < done; i++)
        set_item(&results, i, PyBytes_FromStringAndSize((char *)digests + DIGEST * i, DIGEST));
    if (!results) return NULL;
    return Py_BuildValue("NnNK", results, (Py_ssize_t)changes.count, PyBool_FromLong(out.is_dense),
                         (unsigned long long)out.result);
}

static PyObject *py_edit_file(PyObject *self, PyObject *args) {
    BUFFER positions = {0}, values = {0};
    Py_ssize_t offset, size;
    unsigned width;
    int descriptor;
    if (!PyArg_ParseTuple(args, "(in)nIy*y*", &descriptor, &offset, &size, &width, &positions, &values)) return NULL;
    REQUIRE((width == 1 || width == 2 || width == 4) && positions.len / 4 * width == values.len);
    REQUIRE(offset >= 0 && size > 0);
    change_list changes = {positions.buf, values.buf, positions.len / 4};
    file_writer file = {descriptor, offset};
    bool is_done;
    WITHOUT_GIL(is_done = edit_file(&file, size, width, &changes));
    return PyBool_FromLong(is_done);
}

static PyObject *py_encode_batch(PyObject *self, PyObject *args) {
    BUFFER base = {0}, target = {0}, payloads = {0};
    PyObject *items, *old, *new;
    hash_library hash;
    int level;
    if (!PyArg_ParseTuple(args, "iO&O!w*w*w*", &level, to_hash_library, &hash, &PyTuple_Type, &items, &base, &target,
                          &payloads))
        return NULL;
    size_t count = PyTuple_Size(items), done;
    RECIPES list = room_for_recipes(2 * count);
    OWNED coding *codings = PyMem_Calloc(count, sizeof(coding));
    if (!list.recipes || !list.memories || !codings) return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++) {
        word_format *f = &codings[i].format;
        if (!PyArg_ParseTuple(PyTuple_GetItem(items, i), "OO(III)I", &old, &new, &f->width, &f->shift, &f->mask,
                              &codings[i].suspect))
            return NULL;
        if (!add_recipe(&list, old) || !add_recipe(&list, new)) return NULL;
        REQUIRE(list.recipes[2 * i].size == list.recipes[2 * i + 1].size && is_block_size(*f, list.recipes[2 * i].size));
    }
    REQUIRE(is_isa(level) && (size_t)base.len >= list.largest && target.len == base.len);
    encode_output out = {{base.buf, target.buf}, payloads.buf, payloads.len};
    WITHOUT_GIL(done = encode_batch(level, &hash, list.recipes, codings, count, &out));
    PyObject *results = PyList_New(done);
    const u8 *payload = payloads.buf;
    for (size_t i = 0; results && i < done; i++) {
        const coding *c = &codings[i];
        Py_ssize_t size = c->size > 0 ? c->size : 0, length = DIGEST;
        set_item(&results, i, Py_BuildValue("y#ny#y#", c->size == NO_ROOM ? NULL : payload, size,
                                            (Py_ssize_t)c->changes, c->digests[0], length, c->digests[1], length));
        payload += size;
    }
    return results ? Py_BuildValue("NN", results, PyBool_FromLong(out.needs_look)) : NULL;
}

static PyMethodDef methods[] = {
    {"best_isa", py_best_isa, METH_NOARGS, NULL},
    {"encode", py_encode, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"decode_changes", py_decode_changes, METH_VARARGS, NULL},
    {"encode_steps", py_encode_steps, METH_VARARGS, NULL},
    {"decode_steps", py_decode_steps, METH_VARARGS, NULL},
    {"differences", py_differences, METH_VARARGS, NULL},
    {"changes", py_changes, METH_VARARGS, NULL},
    {"scatter", py_scatter, METH_VARARGS, NULL},
    {"split_planes", py_split_planes, METH_VARARGS, NULL},
    {"join_planes", py_join_planes, METH_VARARGS, NULL},
    {"round_to_bf16", py_round_to_bf16, METH_VARARGS, NULL},
    {"raise_maxima", py_raise_maxima, METH_VARARGS, NULL},
    {"quantise", py_quantise, METH_VARARGS, NULL},
    {"gate", py_gate, METH_VARARGS, NULL},
    {"count_sizes", py_count_sizes, METH_VARARGS, NULL},
    {"round_to_grid", py_round_to_grid, METH_VARARGS, NULL},
    {"outer_step", py_outer_step, METH_VARARGS, NULL},
    {"scan_batch", py_scan_batch, METH_VARARGS, NULL},
    {"edit_file", py_edit_file, METH_VARARGS, NULL},
    {"encode_batch", py_encode_batch, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
