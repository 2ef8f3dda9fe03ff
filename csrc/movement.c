/* The collectives that only move values, to tasks that do not know their shapes.
 *
 * A value's first message is its head: the lengths of its description and of its arrays, and then
 * the description and the arrays, as far as they fit. What did not fit follows in a pass each. */
#include "engine.h"

#define ITEM(op, index) (&ITEMS(Item, (op)->parts)[index])
#define ITEM_COUNT(op) COUNT(Item, (op)->parts)
#define LEAVES(op, item) (ITEMS(Leaf, (op)->leaves) + (item)->first_leaf)
#define EACH_ITEM(item, op) for (Item *item = ITEM(op, 0); item < ITEM(op, ITEM_COUNT(op)); item++)
#define EACH_LEAF(leaf, op, item) for (Leaf *leaf = LEAVES(op, item); leaf < LEAVES(op, item) + (item)->leaf_count; leaf++)

enum Stage { HEADS, DESCRIPTIONS, ARRAY_BYTES, HELD };

static int has_rows(const Operation *op) { return op->kind >= GATHER; }
static int is_root(const Operation *op) { return op->route % op->engine->size == op->engine->rank; }
static int root_has_it(const Operation *op) { return op->kind == BROADCAST && op->out == op->value && op->out != Py_None && is_root(op); }

static int description_fits(const Operation *op, const Item *item) {
    return (size_t)item->head_length + item->description_length <= (size_t)op->engine->eager_bytes;
}

static int data_fits(const Operation *op, const Item *item) {
    return (size_t)item->head_length + item->description_length + item->data_length <= (size_t)op->engine->eager_bytes;
}

/* The length of a value that is simple to cut, or -1 if Python must. */
static Py_ssize_t simple_length(PyObject *value) {
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) return Py_SIZE(value);
    return PyArray_CheckExact(value) && PyArray_NDIM((PyArrayObject *)value) ? PyArray_DIM((PyArrayObject *)value, 0) : -1;
}

static PyObject *outgoing(Operation *op, Py_ssize_t key) {
    if (op->kind != SCATTER && op->kind != ALLTOALL) return Py_NewRef(op->value);
    if (op->shares != Py_None) return PySequence_GetItem(op->shares, key);
    if (op->kind == ALLTOALL) return PyArray_Check(op->value) && PyArray_NDIM((PyArrayObject *)op->value) > 1 ? row_of((PyArrayObject *)op->value, key)
                                                                                                         : PySequence_GetItem(op->value, key);
    Py_ssize_t each = simple_length(op->value) / op->engine->size, extra = simple_length(op->value) % op->engine->size;
    return PySequence_GetSlice(op->value, key * each + Py_MIN(key, extra), (key + 1) * each + Py_MIN(key + 1, extra));
}

static int describe(Operation *op, Item *item) {
    size_t start = op->description.length;
    Walk walk = {.purpose = MOVING, .leaves = &op->leaves, .description = &op->description};
    PyObject *value = outgoing(op, item->name.key), *walked = NULL;
    item->first_leaf = COUNT(Leaf, op->leaves);
    if (value) walked = walk_value(&walk, value, NULL);
    Py_XDECREF(value), Py_XDECREF(walked);
    if (!walked) return -1;
    item->leaf_count = COUNT(Leaf, op->leaves) - item->first_leaf;
    item->description_length = op->description.length - start, item->data_length = walk.nbytes;
    Vector head = VECTOR_IN(item->head);
    put_number(&head, item->description_length), put_number(&head, item->data_length);
    item->head_length = (int)head.length;
    EACH_LEAF(leaf, op, item) {
        if (op->out != Py_None && note_input(op, (PyArrayObject *)leaf->source)) return -1;
        if (!(leaf->target = PyArray_GETCONTIGUOUS((PyArrayObject *)leaf->source))) return -1;
    }
    return 0;
}

/* Makes room for the pieces of all blocks at once, since they must not move afterwards. */
static struct iovec *new_pieces(Operation *op) {
    op->pieces.length = 0;
    return vector_add(&op->pieces, (COUNT(Leaf, op->leaves) + 2 * ITEM_COUNT(op)) * sizeof(struct iovec));
}

static void add_piece(Block *block, const void *bytes, size_t length) {
    block->pieces[block->count++] = (struct iovec){(void *)bytes, length}, block->length += length;
}

static void add_arrays(Operation *op, Item *item, Block *block) {
    EACH_LEAF(leaf, op, item) add_piece(block, leaf->staged ? leaf->staged : PyArray_DATA(leaf->target), leaf->nbytes);
}

int prepare_movement(Operation *op) {
    Engine *engine = op->engine;
    if (op->shares == Py_None && op->kind == ALLTOALL && simple_length(op->value) != engine->size) return DECLINED;
    if (op->shares == Py_None && op->kind == SCATTER && is_root(op) &&
        (simple_length(op->value) < 0 || op->argument != Py_None || op->route >= engine->size))
        return DECLINED;
    if (choose_program(op, op->kind, 0, root_has_it(op))) return FAILED;
    size_t count = (size_t)op->program->block_count;
    if (!vector_add(&op->parts, count * sizeof(Item))) return FAILED;
    for (size_t i = 0; i < count; i++) *ITEM(op, i) = (Item){.name = op->program->blocks[i]};
    EACH_ITEM(item, op) {
        if (item->name.space == INPUT && describe(op, item)) return FAILED;
        op->nbytes += item->description_length + item->data_length;
    }
    const char *description = op->description.bytes;
    EACH_ITEM(item, op) item->description = description, description += item->description_length;
    return BLOCKED;
}

static int send_heads(Operation *op) {
    size_t room = (size_t)op->engine->eager_bytes;
    char *heads = take_buffer(&op->heads, &op->engine->spare_heads, room * ITEM_COUNT(op));
    struct iovec *pieces = heads ? new_pieces(op) : NULL;
    Block *block = pieces ? new_blocks(op) : NULL;
    if (!block) return FAILED;
    for (Item *item = ITEM(op, 0); item < ITEM(op, ITEM_COUNT(op)); item++, block++, heads += room) {
        if (item->name.space != INPUT) {
            block_over(block, heads, room), block->is_open = 1;
            continue;
        }
        *block = (Block){.pieces = pieces};
        add_piece(block, item->head, (size_t)item->head_length);
        if (description_fits(op, item)) add_piece(block, item->description, item->description_length);
        if (data_fits(op, item)) add_arrays(op, item, block);
        pieces += block->count;
    }
    note_pick(op);
    return begin_pass(op, NULL);
}

static int read_head(Operation *op, Item *item, const Block *block) {
    const char *start = block->only.iov_base;
    Reader reader = {.at = start, .end = start + block->length};
    uint64_t described, data;
    if (get_number(&reader, &described) || get_number(&reader, &data)) return -1;
    if (described > MAX_DESCRIPTION_BYTES || data > MAX_VALUE_BYTES) return refuse(data > MAX_VALUE_BYTES ? "size" : "description size");
    item->head_length = (int)(reader.at - start), item->description_length = described, item->data_length = data;
    item->description = reader.at, item->data = data_fits(op, item) ? reader.at + described : NULL;
    op->nbytes += described + data;
    return (size_t)(reader.end - reader.at) == (item->data ? described + data : description_fits(op, item) ? described : 0) ? 0 : refuse("garbled");
}

static int send_long_descriptions(Operation *op) {
    int any = 0;
    for (size_t i = 0; i < ITEM_COUNT(op); i++) {
        if (ITEM(op, i)->name.space != INPUT && read_head(op, ITEM(op, i), &ITEMS(Block, op->blocks)[i])) return FAILED;
        any |= !description_fits(op, ITEM(op, i));
    }
    if (!any) return DONE;
    Block *block = new_blocks(op);
    for (Item *item = ITEM(op, 0); block && item < ITEM(op, ITEM_COUNT(op)); item++, block++) {
        npy_intp length = description_fits(op, item) ? 0 : (npy_intp)item->description_length;
        if (length && item->name.space == OUTPUT) {
            if (!(item->long_description = make_array(dtype_of(U8), 1, &length, NULL, NULL))) return FAILED;
            item->description = PyArray_DATA((PyArrayObject *)item->long_description);
        }
        block_over(block, (void *)item->description, (size_t)length), block->is_scratch = item->name.space == SCRATCH;
    }
    return block ? begin_pass(op, NULL) : FAILED;
}

typedef struct {
    Operation *op;
    Item *item;
    size_t next;
} Arrival;

static PyObject *room_for_array(Reader *reader, int node, PyArray_Descr *dtype, int ndim, npy_intp *shape, size_t nbytes,
                                PyArrayObject *target) {
    Arrival *arrival = reader->context;
    Item *item = arrival->item;
    if (reader->nbytes > item->data_length) return refuse("garbled"), NULL;
    PyObject *array = target ? Py_NewRef(target) : make_array(dtype, ndim, shape, NULL, NULL);
    Leaf *leaf = array ? vector_add(&arrival->op->leaves, sizeof(Leaf)) : NULL;
    if (!leaf) return Py_XDECREF(array), NULL;
    *leaf = (Leaf){.target = (PyArrayObject *)array, .nbytes = nbytes};
    item->leaf_count++;
    char *here = item->data ? (char *)item->data + reader->nbytes - nbytes : NULL;
    if (target) return leaf->staged = here, Py_NewRef(Py_None);
    if (here) copy_bytes(PyArray_DATA(leaf->target), here, nbytes);
    /* A JAX array copies its memory, so it can be made only once the bytes have come. */
    if (node == N_JAX && !here) return item->is_late = 1, Py_NewRef(Py_None);
    return restore(node, Py_NewRef(array));
}

static PyObject *filled_array(Reader *reader, int node, PyArray_Descr *Py_UNUSED(dtype), int Py_UNUSED(ndim), npy_intp *Py_UNUSED(shape),
                              size_t Py_UNUSED(nbytes), PyArrayObject *Py_UNUSED(target)) {
    Arrival *arrival = reader->context;
    return restore(node, Py_NewRef(LEAVES(arrival->op, arrival->item)[arrival->next++].target));
}

static int read_item(Operation *op, Item *item, PyObject *out, const Path *path) {
    Reader reader = {item->description, item->description + item->description_length, 0, item->is_late ? filled_array : room_for_array,
                     &(Arrival){op, item, 0}};
    if (!item->is_late) item->first_leaf = COUNT(Leaf, op->leaves);
    Py_XSETREF(item->value, read_value(&reader, out, path));
    return !item->value ? -1 : reader.nbytes == item->data_length ? 0 : refuse("garbled");
}

static Py_ssize_t count_results(Operation *op) {
    Py_ssize_t count = 0;
    EACH_ITEM(item, op) count += item->name.space == OUTPUT;
    return count;
}

static int read_items(Operation *op) {
    Py_ssize_t count = count_results(op), row = 0;
    PyObject *out = op->out == Py_None || !count ? NULL : op->out;
    PyObject *rows = out && has_rows(op) ? out_items(out, count, NULL) : NULL;
    int failed = out && has_rows(op) && !rows;
    for (Item *item = ITEM(op, 0); !failed && item < ITEM(op, ITEM_COUNT(op)); item++)
        if (item->name.space == OUTPUT)
            failed = rows ? read_item(op, item, PyTuple_GET_ITEM(rows, row), &(Path){NULL, NULL, row}) : read_item(op, item, out, NULL), row++;
    Py_XDECREF(rows);
    return -failed;
}

/* A receiver's value is not sent, but it too must be as it was after an error. */
static int note_unsent_inputs(Operation *op) {
    PyObject *unsent = has_rows(op) || is_root(op) ? op->inputs : op->value;
    if (unsent == Py_None) return 0;
    Vector leaves = {0};
    PyObject *walked = walk_value(&(Walk){.purpose = ARRAYS, .leaves = &leaves}, unsent, NULL);
    int failed = !walked;
    for (size_t i = 0; !failed && i < COUNT(Leaf, leaves); i++) failed = note_input(op, (PyArrayObject *)ITEMS(Leaf, leaves)[i].source);
    Py_XDECREF(walked), free_leaves(&leaves);
    return -failed;
}

static int stage_targets(Operation *op) {
    size_t needed = 0;
    if (note_unsent_inputs(op)) return -1;
    EACH_ITEM(item, op) if (item->name.space == OUTPUT && !item->data)
        EACH_LEAF(leaf, op, item) if ((leaf->segment = !can_write_early(op, leaf->target))) needed += aligned(leaf->nbytes);
    char *staging = take_staging(op, needed);
    if (!staging) return -1;
    for (Leaf *leaf = ITEMS(Leaf, op->leaves), *end = leaf + COUNT(Leaf, op->leaves); leaf < end; leaf++)
        if (leaf->segment) leaf->staged = staging, staging += aligned(leaf->nbytes);
    return 0;
}

static int send_arrays(Operation *op) {
    size_t longest = 0;
    if (read_items(op)) return FAILED;
    EACH_ITEM(item, op) if (!data_fits(op, item)) longest = Py_MAX(longest, item->data_length);
    if (!longest) return DONE;
    if (op->out != Py_None && stage_targets(op)) return FAILED;
    /* Only now do the receivers know the size, which decides a broadcast's tree. */
    if (op->kind == BROADCAST && choose_program(op, BROADCAST, longest, root_has_it(op))) return FAILED;
    struct iovec *pieces = new_pieces(op);
    Block *block = pieces ? new_blocks(op) : NULL;
    if (!block) return FAILED;
    if ((size_t)op->program->block_count != ITEM_COUNT(op)) return refuse("garbled"), FAILED;
    for (Item *item = ITEM(op, 0); item < ITEM(op, ITEM_COUNT(op)); item++, pieces += block++->count) {
        *block = (Block){.pieces = pieces, .is_scratch = item->name.space == SCRATCH, .is_stable = item->name.space == INPUT};
        if (data_fits(op, item)) continue;
        if (block->is_scratch) block->length = item->data_length;
        else add_arrays(op, item, block);
    }
    note_pick(op);
    int status = begin_pass(op, NULL);
    if (status == BLOCKED) choose_copying(op);
    return status;
}

int continue_movement(Operation *op) {
    static int (*const STAGES[])(Operation *) = {send_heads, send_long_descriptions, send_arrays};
    int status = DONE;
    while (status == DONE && op->stage < HELD) status = STAGES[op->stage++](op);
    EACH_ITEM(item, op) if (status == DONE && item->is_late && read_item(op, item, NULL, NULL)) return FAILED;
    return status;
}

PyObject *finish_movement(Operation *op) {
    Py_ssize_t count = count_results(op), row = 0;
    if (!count) return Py_NewRef(root_has_it(op) ? op->given_out : Py_None);
    if (op->out != Py_None) return deliver(op) ? NULL : Py_NewRef(op->given_out);
    PyObject *rows = has_rows(op) ? PyList_New(count) : NULL;
    if (has_rows(op) && !rows) return NULL;
    EACH_ITEM(item, op) if (item->name.space == OUTPUT) {
        if (!item->value) return Py_XDECREF(rows), refuse("garbled"), NULL; /* a verdict for a call that never got here */
        if (!rows) return Py_NewRef(item->value);
        PyList_SET_ITEM(rows, row++, Py_NewRef(item->value));
    }
    return rows;
}
