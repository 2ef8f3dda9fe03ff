/* The engine: a task's queue of calls, each an Operation that runs programs and then commits.
 * groupcomm/collectives/engine.py says what Python sees of it. The GIL guards all of this. */
#pragma once
#include "progress.h"
#include "tree.h"

#define CACHED_PROGRAMS 128
#define QUICK_BYTES (64 << 10) /* less than this is moved without releasing the GIL */

/* As `Kind` in groupcomm/collectives/engine.py. */
enum Kind { ALLREDUCE, REDUCE, REDUCE_SCATTER, VOTE, BROADCAST, SCATTER, GATHER, ALLGATHER, ALLTOALL, BARRIER, CUSTOM };

/* A task's position in the sequence of calls. protocol/task/commit_state.py adds the driver's side. */
typedef struct {
    PyObject_HEAD
    unsigned long long returned, kept_call;
    Vector kept;
    char attention, in_call, connected, retiring, has_pending, is_steady;
} CommitState;

typedef struct Operation Operation;

typedef struct {
    PyObject_HEAD
    Progress progress;
    CommitState *state;
    PyObject *dispatcher, *compile, *view, *shown, *routes, *ended, *picks;
    PyObject *spare_staging, *spare_heads;
    int rank, size;
    Py_ssize_t shortcut_bytes, eager_bytes;
    unsigned long long salt, epoch;
    struct {
        uint64_t key;
        Program *program;
    } programs[CACHED_PROGRAMS]; /* a hash table, which is emptied before it fills up */
    int program_count;

    Operation *first, *last, *current; /* the queue, and whose program `progress` has */
    unsigned long owner, runner, server; /* the threads that drive the queue, run without the GIL, and serve */
    unsigned long begun;                 /* calls so far, by which the server sees that one is stuck */
    unsigned long left;                  /* those that were left to their callers, which the server then looks for */
    char detour, has_blocking, has_server, is_looking, in_callback;
    Event *changed, *work;
} Engine;

/* A run of leaves of one type that is reduced as one array. */
typedef struct {
    int element, first, last, count; /* its leaves are chained by their `segment` */
    size_t nbytes;
    char *source, *result;
    PyObject *owner; /* of `result`, if the results are views of it */
    int is_staged;
} Segment;

/* One value on its way through this task. */
typedef struct {
    BlockName name;
    size_t first_leaf, leaf_count, description_length, data_length;
    const char *description, *data; /* `data` is set if it came with the head */
    PyObject *value, *long_description;
    char head[20];
    int head_length, is_late;
} Item;

struct Operation {
    PyObject_HEAD
    Engine *engine;
    Operation *next;
    PyObject *value, *out, *argument, *root, *weight, *timeout, *on_failure, *given_out;
    PyObject *shares, *inputs, *programs, *total_weight; /* set by Python, for the calls that it plans */
    PyObject *entry, *view, *result, *error, *watcher;
    unsigned long long tag;
    unsigned int deferred; /* a bit for each element that Python reduces itself */
    int kind, status;
    char whole, is_blocking, begun, settled, finished;

    /* What one attempt needs, from here on. */
    int stage, route, fold, in_pass, is_closing;
    char gets_result, has_shortcut, overflowed, committed;
    uint64_t message_tag;
    size_t nbytes, unit, trial_bytes;
    double *trial; /* where its time goes, if it tries a way of copying */
    int64_t trial_start;
    union { /* this task's, and then that of all */
        double weights[2];
        int64_t ballots[2];
    };
    Program *program;
    PyObject *staging, *heads;
    Vector leaves, parts, blocks, pieces, description, extents; /* `parts` are Segments or Items */
    size_t sorted_extents;
    _Alignas(16) struct {
        char staging[256], description[128];
        Leaf leaves[4];
        Item parts[4];
        Block blocks[4];
        struct iovec pieces[12], extents[4];
    } storage;
};

static inline int is_reduction(int kind) { return kind <= VOTE; }

/* Each collective's steps. They return a Status: begin_pass() and what calls it give BLOCKED. */
int prepare_reduction(Operation *op, uint64_t *signature);
int prepare_vote(Operation *op);
int continue_reduction(Operation *op);
PyObject *finish_reduction(Operation *op);
PyObject *deferred_segments(Operation *op, PyObject *args);
int prepare_movement(Operation *op);
int continue_movement(Operation *op);
PyObject *finish_movement(Operation *op);

/* What those steps use. */
void clear_programs(Engine *self);
int choose_program(Operation *op, int kind, size_t nbytes, int variant);
void note_pick(Operation *op);
Block *new_blocks(Operation *op);
int begin_pass(Operation *op, Kernel kernel);
char *take_buffer(PyObject **held, PyObject **spare, size_t nbytes);
char *take_staging(Operation *op, size_t nbytes);
int note_input(Operation *op, PyArrayObject *array);
int can_write_early(Operation *op, PyArrayObject *target);
int deliver(Operation *op);
void copy_bytes(char *to, const char *from, size_t length);
static inline size_t aligned(size_t nbytes) { return (nbytes + CACHE_LINE - 1) & ~(size_t)(CACHE_LINE - 1); }

Operation *operation_new(Engine *engine, PyObject *const *args, Py_ssize_t count);
void operation_start(Operation *op);
void operation_advance(Operation *op, int wait);
PyObject *operation_finish(Operation *op);
void operation_release(Operation *op);
PyObject *operation_exposed(Operation *op);

/* How large blocks are copied, in trials.c. */
void choose_copying(Operation *op);
void note_copying_time(Operation *op);

/* The commit rule's steps, in commit.c. */
int may_begin(CommitState *state);
int close_and_commit(Operation *op);
PyObject *adopt_result(Operation *op, PyObject *result);
int end_call(CommitState *state);

/* The queue, in submit.c. */
PyObject *engine_call(Engine *engine, PyObject *const *args, Py_ssize_t count);
PyObject *engine_start(Engine *engine, PyObject *const *args, Py_ssize_t count);
PyObject *engine_step(Engine *engine, PyObject *args);
PyObject *engine_settle(Engine *engine, PyObject *args);
PyObject *engine_serve(Engine *engine, PyObject *args);
PyObject *engine_drain(Engine *engine, PyObject *args);
PyObject *engine_end(Engine *engine, PyObject *error);
PyObject *operation_wait(Operation *op, PyObject *timeout);
PyObject *operation_watch(Operation *op, PyObject *watcher);
PyObject *operation_publish(Operation *op, PyObject *args);
PyObject *raise_ended(Engine *engine);
/* With an exception set: takes the task out, unless the others share the error. Returns NULL. */
PyObject *leave_unless_shared(Engine *engine);
