/* Operation: one collective, from its arguments to its result, as passes of programs. */
#include "engine.h"

#include <math.h>

#define SPARE_BYTES (256 << 20) /* a larger staging buffer is not kept for the next call */
#define REFERENCES(op) (&(op)->value)
#define REFERENCE_COUNT ((offsetof(Operation, watcher) - offsetof(Operation, value)) / sizeof(PyObject *) + 1)

static Operation *spare; /* the memory of the last one, which is too large for Python's quick allocator */

static void clear_attempt(Operation *op) {
    memset(&op->stage, 0, offsetof(Operation, leaves) - offsetof(Operation, stage));
    op->leaves = VECTOR_IN(op->storage.leaves), op->parts = VECTOR_IN(op->storage.parts);
    op->blocks = VECTOR_IN(op->storage.blocks), op->pieces = VECTOR_IN(op->storage.pieces);
    op->description = VECTOR_IN(op->storage.description), op->extents = VECTOR_IN(op->storage.extents);
    op->sorted_extents = 0;
}

/* From (kind, value, out, argument, root, weight, timeout, on_failure). */
Operation *operation_new(Engine *engine, PyObject *const *args, Py_ssize_t count) {
    long kind = count == 8 ? PyLong_AsLong(args[0]) : -1;
    if (kind < 0 || kind > CUSTOM) return PyErr_SetString(PyExc_TypeError, "a call takes a kind and seven arguments"), NULL;
    Operation *op = spare ? (Operation *)PyObject_Init((PyObject *)spare, &OperationType) : PyObject_GC_New(Operation, &OperationType);
    spare = NULL;
    if (!op) return NULL;
    memset(&op->engine, 0, offsetof(Operation, stage) - offsetof(Operation, engine));
    clear_attempt(op);
    op->engine = (Engine *)Py_NewRef(engine), op->kind = (int)kind, op->status = DECLINED, op->whole = 1;
    for (int i = 1; i < 8; i++) REFERENCES(op)[i - 1] = Py_NewRef(args[i]);
    op->given_out = Py_NewRef(op->out), op->entry = Py_NewRef(engine->shown);
    op->shares = Py_NewRef(Py_None), op->inputs = Py_NewRef(Py_None);
    op->programs = Py_NewRef(Py_None), op->total_weight = Py_NewRef(Py_None);
    return op;
}

/* Only an operation that Python sees can be part of a cycle. */
PyObject *operation_exposed(Operation *op) {
    if (!PyObject_GC_IsTracked((PyObject *)op)) PyObject_GC_Track(op);
    return (PyObject *)op;
}

static void give_back(PyObject **held, PyObject **spare, Engine *engine) {
    if (*held && !*spare && !engine->ended && PyArray_DIM((PyArrayObject *)*held, 0) <= SPARE_BYTES) *spare = *held;
    else Py_XDECREF(*held);
}

void operation_release(Operation *op) {
    Engine *engine = op->engine;
    if (engine->current == op) engine->current = NULL;
    if (is_reduction(op->kind))
        for (size_t i = 0; i < COUNT(Segment, op->parts); i++) Py_XDECREF(ITEMS(Segment, op->parts)[i].owner);
    else
        for (Item *item = ITEMS(Item, op->parts), *end = item + COUNT(Item, op->parts); item < end; item++)
            Py_XDECREF(item->value), Py_XDECREF(item->long_description);
    free_leaves(&op->leaves);
    vector_free(&op->parts), vector_free(&op->blocks), vector_free(&op->pieces);
    vector_free(&op->description), vector_free(&op->extents);
    give_back(&op->staging, &engine->spare_staging, engine), give_back(&op->heads, &engine->spare_heads, engine);
    Py_XDECREF(op->program);
    clear_attempt(op);
}

/* Gives the key's slot, or else the empty one where it belongs. */
static size_t find_slot(const Engine *engine, uint64_t key) {
    size_t slot = (key * 0x9e3779b97f4a7c15u >> 56) % CACHED_PROGRAMS;
    while (engine->programs[slot].program && engine->programs[slot].key != key) slot = (slot + 1) % CACHED_PROGRAMS;
    return slot;
}

/* Programs do not depend on lengths, but the choice among them depends on a size's power of two. */
int choose_program(Operation *op, int kind, size_t nbytes, int variant) {
    Engine *engine = op->engine;
    int size_class = nbytes ? 64 - __builtin_clzll(nbytes) : 0, own = op->programs != Py_None && kind != BARRIER;
    uint64_t key = (uint64_t)op->route << 16 | (uint64_t)(size_class << 5 | variant << 4 | kind);
    PyObject *program = own ? NULL : Py_XNewRef(engine->programs[find_slot(engine, key)].program);
    if (!program) {
        if (engine->ended) return raise_ended(engine), -1;
        program = PyObject_CallFunction(own ? op->programs : engine->compile, "iiii", kind, op->route, size_class, variant);
        if (!program) return -1;
        if (!Py_IS_TYPE(program, &ProgramType)) return Py_DECREF(program), PyErr_BadArgument(), -1;
        if (!own) {
            if (engine->program_count >= CACHED_PROGRAMS * 3 / 4) clear_programs(engine);
            size_t slot = find_slot(engine, key);
            engine->programs[slot].key = key, engine->program_count++;
            Py_XSETREF(engine->programs[slot].program, (Program *)Py_NewRef(program));
        }
    }
    Py_XSETREF(op->program, (Program *)program);
    return 0;
}

void note_pick(Operation *op) {
    if (op->programs == Py_None) PyList_SetItem(op->engine->picks, op->kind, Py_NewRef(op->program->name));
}

Block *new_blocks(Operation *op) {
    op->blocks.length = 0;
    Block *blocks = vector_add(&op->blocks, (size_t)op->program->block_count * sizeof(Block));
    for (int i = 0; blocks && i < op->program->block_count; i++) block_over(&blocks[i], NULL, 0);
    return blocks;
}

int begin_pass(Operation *op, Kernel kernel) {
    Engine *engine = op->engine;
    if (engine->ended) return raise_ended(engine), FAILED;
    if (op->program->highest_peer >= engine->size) return PyErr_BadArgument(), FAILED;
    if (progress_start(&engine->progress, op->program, ITEMS(Block, op->blocks), kernel, op->message_tag)) return FAILED;
    engine->current = op, op->in_pass = 1;
    return BLOCKED;
}

static void set_status(Operation *op, int status) {
    op->status = status;
    if (status == FAILED) Py_XSETREF(op->error, take_error());
}

/* A route is a root's rank or, beyond the ranks, a configured operator with its root. */
static int find_route(Operation *op) {
    PyObject *root = op->root, *found = root;
    if (root == Py_None) return op->kind == REDUCE || (op->kind >= BROADCAST && op->kind <= GATHER) ? -1 : 0;
    int is_rank = PyLong_CheckExact(root), overflow;
    if (!is_rank) found = PyUnicode_CheckExact(root) || PyTuple_Check(root) ? PyDict_GetItem(op->engine->routes, root) : NULL;
    long route = found ? PyLong_AsLongAndOverflow(found, &overflow) : -1;
    return is_rank && route >= op->engine->size ? -1 : route < 0 ? -1 : (int)route;
}

/* Reads the arguments. What it declines, Python either puts into a plainer form or refuses. */
void operation_start(Operation *op) {
    Engine *engine = op->engine;
    if (op->kind == CUSTOM || (op->route = find_route(op)) < 0) return set_status(op, DECLINED);
    uint64_t signature = mix(engine->salt, (uint64_t)op->route << 8 | (uint64_t)op->kind);
    int labelled = op->kind != SCATTER && (op->kind == VOTE || !is_reduction(op->kind)) && PyUnicode_Check(op->argument);
    if (labelled && mix_text(&signature, op->argument)) return set_status(op, FAILED);
    if (op->kind == GATHER && !labelled && op->argument != Py_None) return set_status(op, DECLINED);
    if (is_reduction(op->kind)) set_status(op, op->kind == VOTE ? prepare_vote(op) : prepare_reduction(op, &signature));
    else set_status(op, op->kind == BARRIER ? BLOCKED : prepare_movement(op));
    op->message_tag = (op->tag ? op->tag : signature) + engine->state->returned;
}

static int64_t tick_of(Operation *op) {
    double seconds = PyFloat_CheckExact(op->timeout) ? PyFloat_AS_DOUBLE(op->timeout) : 1;
    return seconds > 0 && seconds < TICK_NS / 1e9 ? (int64_t)(seconds * 1e9) : TICK_NS;
}

static int run_pass(Operation *op, int wait) {
    Engine *engine = op->engine;
    Progress *progress = &engine->progress;
    if (engine->current != op) return PyErr_SetString(PyExc_RuntimeError, "the operation's links are gone"), FAILED;
    if (!op->program->is_connected && !(op->program->is_connected = progress_connected(progress))) return UNCONNECTED;
    engine->runner = PyThread_get_thread_ident();
    int status = op->nbytes <= QUICK_BYTES || op->is_closing ? progress_try(progress, wait) : MOVED;
    if (status == MOVED || (status == BLOCKED && wait)) {
        Py_BEGIN_ALLOW_THREADS
        status = wait ? progress_wait(progress, op->nbytes, tick_of(op)) : progress_try(progress, 0);
        Py_END_ALLOW_THREADS
    }
    engine->runner = 0;
    PyObject **raised = status == BROKEN ? &progress->links[progress->culprit].raised : NULL;
    if (raised && *raised) return raise_error(*raised), *raised = NULL, FAILED;
    return status == MOVED ? BLOCKED : status;
}

/* Goes on until the operation ends or needs Python. Without `wait`, only as far as it can at once. */
void operation_advance(Operation *op, int wait) {
    int status = op->status == UNCONNECTED ? BLOCKED : op->status;
    while (status == BLOCKED) {
        if (op->in_pass && !op->engine->ended && (status = run_pass(op, wait)) != DONE) break;
        op->in_pass = 0;
        if (op->engine->ended) raise_ended(op->engine), status = FAILED;
        else if (op->is_closing || op->kind == BARRIER) status = DONE;
        else status = is_reduction(op->kind) ? continue_reduction(op) : continue_movement(op);
        if (status == DONE && op->whole && !op->overflowed) status = op->engine->ended ? BLOCKED : close_and_commit(op);
    }
    if (status != op->status) set_status(op, status);
}

PyObject *operation_finish(Operation *op) {
    return is_reduction(op->kind) ? finish_reduction(op) : op->kind == BARRIER ? Py_NewRef(Py_None) : finish_movement(op);
}

/* What Python sees */

/* Once another thread has ended the call, `error` is its outcome, which these must leave alone. */
static PyObject *restart(Operation *op, PyObject *Py_UNUSED(args)) {
    if (op->settled && op->engine->ended) return raise_ended(op->engine);
    operation_release(op);
    Py_CLEAR(op->error);
    operation_start(op);
    Py_RETURN_NONE;
}

static PyObject *advance(Operation *op, PyObject *wait) {
    operation_advance(op, wait == Py_True);
    if (op->status != FAILED) return PyLong_FromLong(op->status);
    if (op->settled) return raise_error(Py_NewRef(op->error));
    PyObject *error = op->error;
    op->error = NULL, op->status = DECLINED;
    return raise_error(error);
}

static PyObject *finish(Operation *op, PyObject *Py_UNUSED(args)) {
    PyObject *result = operation_finish(op);
    operation_release(op);
    return result;
}

static int traverse(Operation *op, visitproc visit, void *arg) {
    Py_VISIT(op->engine);
    for (size_t i = 0; i < REFERENCE_COUNT; i++) Py_VISIT(REFERENCES(op)[i]);
    return 0;
}

static int clear(Operation *op) {
    Py_CLEAR(op->result);
    Py_CLEAR(op->error);
    Py_CLEAR(op->watcher);
    return 0;
}

static void dealloc(Operation *op) {
    PyObject_GC_UnTrack(op);
    if (op->program || op->leaves.length || op->parts.length) operation_release(op);
    for (size_t i = 0; i < REFERENCE_COUNT; i++) Py_XDECREF(REFERENCES(op)[i]);
    Py_DECREF(op->engine);
    if (spare) PyObject_GC_Del(op);
    else spare = op;
}

#define FIELD(name, type, flags) MEMBER(Operation, name, type, flags)
#define OBJECT(name) FIELD(name, T_OBJECT, 0)

PyTypeObject OperationType = {
    TYPE("Operation", Operation),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_dealloc = (destructor)dealloc,
    .tp_traverse = (traverseproc)traverse,
    .tp_clear = (inquiry)clear,
    .tp_methods = (PyMethodDef[]){
        METHOD("restart", restart, METH_NOARGS), METHOD("advance", advance, METH_O), METHOD("finish", finish, METH_NOARGS),
        METHOD("adopt", adopt_result, METH_O), METHOD("deferred_segments", deferred_segments, METH_NOARGS),
        METHOD("wait", operation_wait, METH_O), METHOD("watch", operation_watch, METH_O),
        METHOD("publish", operation_publish, METH_NOARGS), {0}},
    .tp_members = (PyMemberDef[]){
        FIELD(engine, T_OBJECT, READONLY), OBJECT(value), OBJECT(out), OBJECT(argument), OBJECT(root), OBJECT(weight), OBJECT(timeout), OBJECT(on_failure),
        OBJECT(given_out), OBJECT(shares), OBJECT(inputs), OBJECT(programs), OBJECT(total_weight), OBJECT(entry), OBJECT(view),
        OBJECT(result), OBJECT(error), OBJECT(watcher), FIELD(tag, T_ULONGLONG, 0), FIELD(deferred, T_UINT, 0),
        FIELD(whole, T_BOOL, 0), FIELD(kind, T_INT, 0), FIELD(is_blocking, T_BOOL, READONLY), FIELD(status, T_INT, READONLY),
        FIELD(overflowed, T_BOOL, READONLY), FIELD(committed, T_BOOL, READONLY), FIELD(finished, T_BOOL, READONLY), {0}},
};
