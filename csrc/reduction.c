/* allreduce, reduce and reduce_scatter with a built-in op. Small leaves of one type are packed into
 * a segment, a large array is a segment alone, and each segment is one pass of a program. */
#include "engine.h"

#include <math.h>

#define SMALL_BYTES (64 << 10)
#define SEGMENT_BYTES (4 << 20)
#define SEGMENTS(op) ITEMS(Segment, (op)->parts)
#define LEAVES(op) ITEMS(Leaf, (op)->leaves)

static int is_array(const Leaf *leaf) { return leaf->node >= N_NUMPY; }
static int is_weighted(const Operation *op) { return op->weight != Py_None; }

static int read_fold(PyObject *op) {
    static const char *const NAMES[FOLDS] = {"sum", "prod", "min", "max", "and", "or", "xor", "mean"};
    for (int fold = 0; fold < FOLDS && PyUnicode_Check(op) && PyUnicode_IS_ASCII(op); fold++)
        if (strlen(NAMES[fold]) == (size_t)PyUnicode_GET_LENGTH(op) && !memcmp(NAMES[fold], PyUnicode_DATA(op), strlen(NAMES[fold]))) return fold;
    return -1;
}

static int read_weight(Operation *op) {
    PyObject *weight = op->weight;
    if (!(PyFloat_Check(weight) || PyLong_CheckExact(weight) || PyArray_IsScalar(weight, Integer) || PyArray_IsScalar(weight, Floating)))
        return 0;
    op->weights[0] = PyFloat_AsDouble(weight);
    if (op->weights[0] == -1) PyErr_Clear();
    return op->weights[0] >= 0 && isfinite(op->weights[0]) && (op->fold == SUM || op->fold == SCALED);
}

/* Sets the type and the size of the leaf's result, and gives its part of the signature, or 0. */
static uint64_t type_leaf(Operation *op, Leaf *leaf) {
    PyArrayObject *array = (PyArrayObject *)leaf->source;
    int whole = is_weighted(op) ? F64 : INTEGER, ndim = is_array(leaf) ? PyArray_NDIM(array) : 0;
    int given = is_array(leaf) ? element_of(PyArray_DESCR(array)) : leaf->node == N_FLOAT ? F64 : leaf->node == N_COMPLEX ? C128 : whole;
    leaf->element = given <= U64 && (is_weighted(op) || op->fold == SCALED) ? F64 : given;
    if (!find_kernel(leaf->element, op->fold)) return 0;
    uint64_t hash = mix(leaf->path, (uint64_t)(given << 8 | ndim));
    leaf->nbytes = element_bytes(leaf->element);
    for (int axis = 0; axis < ndim; axis++)
        hash = mix(hash, (uint64_t)PyArray_DIM(array, axis)), leaf->nbytes *= (size_t)PyArray_DIM(array, axis);
    return hash | 1;
}

/* By path, so that the order of a dict's keys does not matter. Hashes fill buckets evenly. */
static int *sort_leaves(const Leaf *leaves, size_t count) {
    int *order = calloc(2 * count + 1, sizeof(int)), *ends = order + count;
    if (!order) return PyErr_NoMemory(), NULL;
    for (size_t i = 0; i < count; i++) ends[((leaves[i].path >> 32) * count >> 32) + 1]++;
    for (size_t i = 1; i < count; i++) ends[i] += ends[i - 1];
    for (size_t i = 0; i < count; i++) order[ends[(leaves[i].path >> 32) * count >> 32]++] = (int)i;
    for (size_t i = 1, at; i < count; i++) {
        int moving = order[i];
        for (at = i; at && leaves[order[at - 1]].path > leaves[moving].path; at--) order[at] = order[at - 1];
        order[at] = moving;
    }
    return order;
}

static int pack_segments(Operation *op, int has_dict) {
    size_t count = COUNT(Leaf, op->leaves);
    int open[ELEMENTS] = {0}; /* for each type, a segment's index plus 1 */
    int *order = has_dict && count > 1 ? sort_leaves(LEAVES(op), count) : NULL;
    if (has_dict && count > 1 && !order) return -1;
    for (size_t i = 0; i < count; i++) {
        int index = order ? order[i] : (int)i;
        Leaf *leaf = &LEAVES(op)[index];
        int small = leaf->nbytes < SMALL_BYTES;
        Segment *segment = small && open[leaf->element] ? &SEGMENTS(op)[open[leaf->element] - 1] : NULL;
        if (segment && segment->nbytes < SEGMENT_BYTES) LEAVES(op)[segment->last].segment = index;
        else {
            if (!(segment = vector_add(&op->parts, sizeof(Segment)))) return free(order), -1;
            *segment = (Segment){.element = leaf->element, .first = index};
            if (small) open[leaf->element] = (int)COUNT(Segment, op->parts);
        }
        segment->last = index, segment->count++, segment->nbytes += leaf->nbytes, op->nbytes += leaf->nbytes;
        leaf->segment = -1;
    }
    return free(order), 0;
}

/* Whether the leaf can be sent from where it is. */
static int is_ready(Operation *op, const Leaf *leaf) {
    PyArrayObject *array = (PyArrayObject *)leaf->source;
    return is_array(leaf) && !is_weighted(op) && PyArray_IS_C_CONTIGUOUS(array) && element_of(PyArray_DESCR(array)) == leaf->element;
}

/* Gives the segment the memory of `out` or of a new array, or else marks it for staging. */
static int place_segment(Operation *op, Segment *segment) {
    Leaf *leaf = &LEAVES(op)[segment->first];
    PyArrayObject *array = (PyArrayObject *)leaf->source;
    int alone = segment->count == 1, fresh = op->gets_result && op->out == Py_None;
    if (alone && is_ready(op, leaf)) segment->source = PyArray_DATA(array);
    if (fresh && alone && is_array(leaf)) {
        leaf->target = (PyArrayObject *)make_array(dtype_of(leaf->element), PyArray_NDIM(array), PyArray_DIMS(array), NULL, NULL);
        if (!leaf->target) return -1;
        segment->result = PyArray_DATA(leaf->target);
    } else if (fresh && !alone) {
        if (!(segment->owner = make_array(dtype_of(U8), 1, &(npy_intp){(npy_intp)segment->nbytes}, NULL, NULL))) return -1;
        segment->result = PyArray_DATA((PyArrayObject *)segment->owner);
    } else if (alone && leaf->target && can_write_early(op, leaf->target)) segment->result = PyArray_DATA(leaf->target);
    else segment->is_staged = op->gets_result || !segment->source;
    return 0;
}

static int place_segments(Operation *op, Segment *first, Segment *end) {
    size_t staged = 0;
    for (Segment *segment = first; segment < end; segment++) {
        if (place_segment(op, segment)) return -1;
        if (segment->is_staged) staged += aligned(segment->nbytes);
    }
    char *staging = take_staging(op, staged);
    if (!staging) return -1;
    for (Segment *segment = first; segment < end; segment++) {
        if (segment->is_staged) segment->result = staging, staging += aligned(segment->nbytes);
        char *place = segment->is_staged || segment->owner ? segment->result : NULL;
        for (int i = segment->first; place && i >= 0; i = LEAVES(op)[i].segment) LEAVES(op)[i].staged = place, place += LEAVES(op)[i].nbytes;
    }
    return 0;
}

/* In a reduce_scatter, the one array's result is this task's share of its rows. */
static int place_share(Operation *op) {
    Leaf *leaf = LEAVES(op);
    Segment *segment = SEGMENTS(op);
    PyArrayObject *array = (PyArrayObject *)leaf->source;
    npy_intp shape[NPY_MAXDIMS], rows = PyArray_DIM(array, 0), size = op->engine->size;
    memcpy(shape, PyArray_DIMS(array), (size_t)PyArray_NDIM(array) * sizeof *shape);
    shape[0] = rows / size + (op->engine->rank < rows % size);
    op->unit = leaf->nbytes ? leaf->nbytes / (size_t)rows : 1;
    leaf->nbytes = leaf->nbytes ? (size_t)shape[0] * op->unit : 0;
    PyArray_Descr *dtype = dtype_of(leaf->element);
    leaf->target = op->out == Py_None ? (PyArrayObject *)make_array(dtype, PyArray_NDIM(array), shape, NULL, NULL)
                                      : out_array(op->out, NULL, dtype, PyArray_NDIM(array), shape, NULL);
    if (!leaf->target) return -1;
    size_t share = can_write_early(op, leaf->target) ? 0 : aligned(leaf->nbytes);
    char *staging = take_staging(op, share + (is_ready(op, leaf) ? 0 : segment->nbytes));
    if (!staging) return -1;
    segment->result = share ? (leaf->staged = staging) : PyArray_DATA(leaf->target);
    segment->source = is_ready(op, leaf) ? PyArray_DATA(array) : staging + share;
    return 0;
}

/* A segment with no leaves, which reduces the operation's first number into its second. */
static void add_own_number(Operation *op, int element) {
    *(Segment *)vector_add(&op->parts, sizeof(Segment)) = (Segment){element, -1, -1, 0, 8, (char *)op->weights, (char *)&op->weights[1], NULL, 0};
    op->nbytes = 8;
}

/* A ballot needs no walk. That keeps a `sync` with nothing to do near the cost of a barrier. */
int prepare_vote(Operation *op) {
    op->ballots[0] = PyLong_AsLongLong(op->value), op->fold = OR;
    if (op->ballots[0] == -1 && PyErr_Occurred()) return FAILED;
    add_own_number(op, I64);
    op->has_shortcut = op->whole && (Py_ssize_t)op->nbytes <= op->engine->shortcut_bytes;
    return BLOCKED;
}

int prepare_reduction(Operation *op, uint64_t *signature) {
    Engine *engine = op->engine;
    int scatters = op->kind == REDUCE_SCATTER;
    if ((op->fold = read_fold(op->argument)) < 0 || (is_weighted(op) && !read_weight(op))) return DECLINED;
    op->gets_result = op->kind != REDUCE || op->route % engine->size == engine->rank;
    Walk walk = {.purpose = REDUCING, .leaves = &op->leaves, .widens = is_weighted(op) || op->fold == SCALED};
    PyObject *walked = walk_value(&walk, op->value, op->gets_result && op->out != Py_None && !scatters ? op->out : NULL);
    if (!walked) return FAILED;
    Py_DECREF(walked);
    Leaf *leaves = LEAVES(op), *end = leaves + COUNT(Leaf, op->leaves);
    if (scatters && (end - leaves != 1 || leaves->object != op->value || !is_array(leaves) || !PyArray_NDIM((PyArrayObject *)leaves->source)))
        return DECLINED;
    for (Leaf *leaf = leaves; leaf < end; leaf++) {
        uint64_t hash = type_leaf(op, leaf);
        if (!hash) return DECLINED;
        walk.structure += hash;
        if (op->out != Py_None && is_array(leaf) && note_input(op, (PyArrayObject *)leaf->source)) return FAILED;
    }
    *signature = mix(mix(*signature, walk.structure), (uint64_t)(2 * op->fold + is_weighted(op)));
    int sums_weights = is_weighted(op) && op->total_weight == Py_None;
    if (is_weighted(op) && !sums_weights) op->weights[1] = PyFloat_AsDouble(op->total_weight);
    if (sums_weights) add_own_number(op, F64);
    if (pack_segments(op, walk.has_dict)) return FAILED;
    size_t count = COUNT(Segment, op->parts);
    if (scatters ? place_share(op) : place_segments(op, SEGMENTS(op) + sums_weights, SEGMENTS(op) + count)) return FAILED;
    op->has_shortcut = op->whole && op->kind == ALLREDUCE && count && (Py_ssize_t)op->nbytes <= engine->shortcut_bytes;
    return BLOCKED;
}

static void scale(int element, char *to, const char *from, double factor, double divisor, size_t nbytes) {
    PyThreadState *thread = nbytes > QUICK_BYTES ? PyEval_SaveThread() : NULL;
    if (factor) find_kernel(element, SCALED)(to, &from, &factor, 1, divisor, nbytes);
    else memset(to, 0, nbytes); /* even of a NaN, such as the mean of an empty batch */
    if (thread) PyEval_RestoreThread(thread);
}

static int write_number(Leaf *leaf, char *to) {
    int overflow = 0;
    if (leaf->element == INTEGER) {
        int64_t whole = PyLong_AsLongLongAndOverflow(leaf->source, &overflow);
        memcpy(to, &(int64_t){overflow ? TOO_LARGE : whole}, sizeof whole);
        return 0;
    }
    Py_complex number = leaf->node == N_COMPLEX ? PyComplex_AsCComplex(leaf->source) : (Py_complex){PyFloat_AsDouble(leaf->source), 0};
    memcpy(to, &number, leaf->nbytes);
    return number.real == -1 && PyErr_Occurred() ? -1 : 0;
}

static int write_array(Leaf *leaf, char *to) {
    PyArrayObject *array = (PyArrayObject *)leaf->source;
    if (PyArray_IS_C_CONTIGUOUS(array) && element_of(PyArray_DESCR(array)) == leaf->element)
        return copy_bytes(to, PyArray_DATA(array), array_bytes(array)), 0;
    PyObject *place = make_array(dtype_of(leaf->element), PyArray_NDIM(array), PyArray_DIMS(array), to, NULL);
    int failed = !place || PyArray_CopyInto((PyArrayObject *)place, array);
    Py_XDECREF(place);
    return -failed;
}

/* An input that cannot be sent as it is, is prepared where its result will go. */
static int fill(Operation *op, Segment *segment) {
    if (!segment->count || (segment->count == 1 && is_ready(op, &LEAVES(op)[segment->first]))) return 0;
    char *place = segment->source = segment->source ? segment->source : segment->result;
    for (int i = segment->first; i >= 0; place += LEAVES(op)[i].nbytes, i = LEAVES(op)[i].segment)
        if ((is_array(&LEAVES(op)[i]) ? write_array : write_number)(&LEAVES(op)[i], place)) return -1;
    if (!is_weighted(op)) return 0;
    int exponent = 0;
    if (op->fold == SCALED) {
        if (!(op->weights[1] > 0 && isfinite(op->weights[1]))) return refuse(op->weights[1] ? "infinite weights" : "no weights");
        frexp(op->weights[1], &exponent); /* dividing by a power of two is exact, and keeps the sum in range */
    }
    return scale(segment->element, segment->source, segment->source, ldexp(op->weights[0], -exponent), 1, segment->nbytes), 0;
}

static int reduce_segment(Operation *op, Segment *segment) {
    /* Every task must learn the sum of the weights, and whether an integer has overflowed. */
    int for_all = !segment->count || segment->element == INTEGER;
    if (choose_program(op, for_all ? ALLREDUCE : op->kind, segment->nbytes, segment->element == F16 || segment->element == BF16)) return FAILED;
    Program *program = op->program;
    Block *blocks = new_blocks(op);
    if (!blocks) return FAILED;
    if (segment->count) note_pick(op);
    size_t unit = op->unit ? op->unit : element_bytes(segment->element), shares = (size_t)program->shares;
    size_t each = shares > 1 ? segment->nbytes / unit / shares : 0, extra = shares > 1 ? segment->nbytes / unit % shares : 0;
    for (int i = 0; i < program->block_count; i++) {
        size_t key = (size_t)program->blocks[i].key, offset = (key * each + Py_MIN(key, extra)) * unit;
        int space = program->blocks[i].space;
        char *start = space == INPUT ? segment->source + offset : space == OUTPUT ? segment->result + (op->unit ? 0 : offset) : NULL;
        block_over(&blocks[i], start, shares > 1 ? (each + (key < extra)) * unit : segment->nbytes);
        blocks[i].is_scratch = space == SCRATCH;
        blocks[i].is_stable = space == INPUT && segment->source != segment->result && !op->has_shortcut;
    }
    return begin_pass(op, find_kernel(segment->element, is_weighted(op) ? SUM : op->fold));
}

static int has_overflowed(const Segment *segment) {
    for (size_t at = 0; segment->element == INTEGER && at < segment->nbytes; at += sizeof(int64_t))
        if (!memcmp(segment->result + at, &(int64_t){TOO_LARGE}, sizeof(int64_t))) return 1;
    return 0;
}

int continue_reduction(Operation *op) {
    while ((size_t)op->stage < COUNT(Segment, op->parts)) {
        Segment *segment = &SEGMENTS(op)[op->stage++];
        if (fill(op, segment)) return FAILED;
        if (!segment->count || !(op->deferred >> segment->element & 1)) return reduce_segment(op, segment);
    }
    for (size_t i = 0; i < COUNT(Segment, op->parts); i++) op->overflowed |= has_overflowed(&SEGMENTS(op)[i]);
    return DONE;
}

/* For each segment that Python reduces: its element, and the bytes of its source and of its result. */
PyObject *deferred_segments(Operation *op, PyObject *Py_UNUSED(args)) {
    PyObject *found = PyList_New(0);
    for (size_t i = 0; found && is_reduction(op->kind) && i < COUNT(Segment, op->parts); i++) {
        Segment *segment = &SEGMENTS(op)[i];
        npy_intp length = (npy_intp)segment->nbytes;
        if (!segment->count || !length || !(op->deferred >> segment->element & 1)) continue;
        PyObject *entry = Py_BuildValue("iNN", segment->element, make_array(dtype_of(U8), 1, &length, segment->source, (PyObject *)op),
                                        make_array(dtype_of(U8), 1, &length, segment->result, (PyObject *)op));
        if (!entry || PyList_Append(found, entry)) Py_CLEAR(found);
        Py_XDECREF(entry);
    }
    return found;
}

static PyObject *read_number(Operation *op, Leaf *leaf) {
    union { int64_t whole; Py_complex parts; } number;
    memcpy(&number, leaf->staged, leaf->nbytes);
    if (leaf->element == F64) return PyFloat_FromDouble(number.parts.real);
    if (leaf->element == C128) return PyComplex_FromCComplex(number.parts);
    if (leaf->node != N_INT && op->fold >= MIN && op->fold <= XOR && (uint64_t)number.whole < 2) return PyBool_FromLong((long)number.whole);
    PyObject *total = PyLong_FromLongLong(number.whole);
    if (total && op->fold == SCALED) Py_SETREF(total, PyObject_CallMethod(total, "__truediv__", "i", op->engine->size));
    return total;
}

static PyObject *result_of_leaf(Walk *walk, PyObject *Py_UNUSED(object)) {
    Operation *op = walk->context;
    if (walk->next >= COUNT(Leaf, op->leaves)) return refuse("changed"), NULL;
    Leaf *leaf = &LEAVES(op)[walk->next++];
    PyArrayObject *array = (PyArrayObject *)leaf->source;
    if (!is_array(leaf)) return read_number(op, leaf);
    if (leaf->target) return restore(leaf->node, Py_NewRef(leaf->target));
    return restore(leaf->node, make_array(dtype_of(leaf->element), PyArray_NDIM(array), PyArray_DIMS(array), leaf->staged,
                                          SEGMENTS(op)[leaf->segment].owner));
}

PyObject *finish_reduction(Operation *op) {
    if (op->kind == VOTE) return PyLong_FromLongLong(op->ballots[1]);
    if (!op->gets_result) Py_RETURN_NONE;
    int exponent;
    double divisor = is_weighted(op) && op->fold == SCALED ? frexp(op->weights[1], &exponent) : 1;
    for (int index = 0; (size_t)index < COUNT(Segment, op->parts); index++) {
        Segment *segment = &SEGMENTS(op)[index];
        if (segment->count && divisor != 1) scale(segment->element, segment->result, segment->result, 1, divisor, segment->nbytes);
        /* The chain has served, so each leaf now names its segment. */
        for (int i = segment->first, next; i >= 0; i = next) next = LEAVES(op)[i].segment, LEAVES(op)[i].segment = index;
    }
    if (op->out != Py_None) return deliver(op) ? NULL : Py_NewRef(op->given_out);
    return walk_value(&(Walk){.purpose = REDUCING, .leaves = &op->leaves, .map = result_of_leaf, .context = op}, op->value, NULL);
}
