/* The progress engine: runs one program at a time over a task's links. It needs no GIL. */
#pragma once
#include "kernels.h"
#include "link.h"

/* As `Opcode` and `Space` in groupcomm/collectives/program.py, which says what each one means. */
enum Step { ROUND, SEND, RECEIVE, COPY, MERGE, LOCAL, REMOTE };
enum Space { INPUT, OUTPUT, SCRATCH };

typedef struct {
    int step, block, peer, count;
    double scale;
} Instruction;

typedef struct {
    int space, key;
} BlockName;

typedef struct {
    PyObject_HEAD
    PyObject *name;
    Instruction *code;
    BlockName *blocks;
    int length, block_count, widest_round, landings, has_scratch, highest_peer;
    int is_connected; /* a program belongs to one epoch, in which links are only added */
    int shares; /* how many blocks a reduction cuts its array into */
    int window; /* how many slices may be in flight */
    Py_ssize_t slice_bytes, direct_bytes; /* a peer may read a block of `direct_bytes` or more itself */
} Program;

/* A place in a program, whose rounds run in turn for each slice of a window. */
typedef struct {
    size_t slice, first; /* `first` begins the window */
    int round, fresh;
    uint64_t steps;
} Cursor;

#define TRIAL_KINDS 5 /* the calls that move data unchanged */
#define TRIAL_SIZES 12 /* each kind and size has a bit in an arena's `choices` */

/* What trials.c has measured for one kind of call and one size. */
typedef struct {
    unsigned calls;
    int is_unusual;  /* the result is cached if it outgrows the cache, and the reverse */
    double least[3]; /* nanoseconds a byte with each change, or 0 */
} Trial;

typedef struct {
    Link *links;
    int link_count, culprit, wakeup_fd;
    int *awaited, awaited_count;
    struct pollfd *polls;
    Arena arena;
    const char *attention; /* set when Python has something to see to */
    int64_t waited_ns;
    Backoff backoff;

    const Program *program;
    Block *blocks;
    Kernel kernel; /* without one, empty blocks are no messages */
    uint64_t tag;
    size_t longest, slices, stride; /* a slice takes `stride` bytes of the scratch space */
    size_t result_bytes;
    size_t scratch_slices;          /* how many of those are for scratch blocks; the rest are landings */
    int is_direct;  /* peers are to read the large blocks themselves */
    int is_lending; /* a peer may still have to read this task's memory */
    Cursor sending, receiving;
    Transfer *sends, *receives;
    const char **sources;
    double *scales;
    char *scratch;
    size_t round_capacity, scratch_capacity;
    Trial trials[TRIAL_KINDS * TRIAL_SIZES];
} Progress;

/* These need the GIL, and raise MemoryError. */
int progress_reset(Progress *progress, int link_count, uint64_t epoch);
int progress_start(Progress *progress, const Program *program, Block *blocks, Kernel kernel, uint64_t tag);
void progress_free(Progress *progress);

void progress_bypass_cache(Progress *progress, int bypasses);

/* Whether every link of the program is attached. Those that are not become `awaited`. */
int progress_connected(Progress *progress);
/* Does what can be done at once, and with `spinning` waits for a few microseconds. */
int progress_try(Progress *progress, int spinning);
/* Goes on until the program ends or fails or, giving BLOCKED, until a wake-up, a signal or a tick. */
int progress_wait(Progress *progress, size_t nbytes, int64_t tick_ns);
