/* How a call that only moves data copies its large blocks: whether readers on this host take them from the
 * sender's memory or through its arena, and whether a result is written past the cache.
 *
 * Either way may be quicker, depending on the processor, on which cores share a cache, and on what else
 * uses it. So calls of each kind and size try the other way now and then, on all tasks together. */
#include "engine.h"

enum Way { DIRECT = 1, UNCACHED = 2 };

/* A trial is runs of calls with these changes. It ends as it began, so that caches which are still warming
 * up do not favour a change. The quickest call counts, as a task may come late to any. */
static const int CHANGES[] = {0, DIRECT, UNCACHED, 0};
#define RUN 4
#define TRIAL_CALLS (RUN * sizeof CHANGES / sizeof *CHANGES)
#define PERIOD 128  /* calls from one trial to the next */
#define WARM_UP 16  /* calls before the first, as those may touch new memory, or be all that there are */
#define MARGIN 0.95 /* by which a change must win */

/* A task that sent through its arena while the others lent their memory would have the work of both ways.
 * So each goes by the lowest rank that it shares memory with, and only the lowest `changes` by itself. */
static int sends_unusually(const Engine *engine, uint64_t bit, int changes) {
    const SharedArena *lower = NULL;
    for (int rank = 0; rank < engine->rank && !lower; rank++) lower = engine->progress.links[rank].peer_arena;
    _Atomic uint64_t *own = &engine->progress.arena.shared->choices;
    if (lower ? (lower->choices ^ *own) & bit : (uint64_t)changes) *own ^= bit;
    return (*own & bit) != 0;
}

static int best_change(const Trial *trial) {
    int best = 0;
    for (int change = DIRECT; change <= UNCACHED; change++)
        if (trial->least[change] && trial->least[change] < MARGIN * trial->least[best]) best = change;
    return best;
}

void choose_copying(Operation *op) {
    Progress *progress = &op->engine->progress;
    size_t multiple = progress->longest / (size_t)op->program->direct_bytes;
    if (!multiple || !progress->arena.shared) return;
    int index = (op->kind - BROADCAST) * TRIAL_SIZES + Py_MIN(63 - __builtin_clzll(multiple), TRIAL_SIZES - 1);
    Trial *trial = &progress->trials[index];
    /* Only a whole call's time includes the readers' work. */
    unsigned turn = op->whole ? (trial->calls++ + PERIOD - WARM_UP) % PERIOD : PERIOD;
    if (!turn) memset(trial->least, 0, sizeof trial->least);
    int change = turn < TRIAL_CALLS ? CHANGES[turn / RUN] : 0, won = turn == TRIAL_CALLS ? best_change(trial) : 0;
    trial->is_unusual ^= won == UNCACHED;

    int is_usually_direct = op->kind != BROADCAST && op->kind != GATHER; /* in those, the two copies overlap on two cores */
    progress->is_direct = is_usually_direct ^ sends_unusually(op->engine, 1ull << index, won == DIRECT) ^ (change == DIRECT);
    if (outgrows_cache(2 * progress->result_bytes))
        progress_bypass_cache(progress, outgrows_cache(progress->result_bytes) ^ trial->is_unusual ^ (change == UNCACHED));
    else if (change == UNCACHED) change = 0;
    if (turn < TRIAL_CALLS) op->trial = &trial->least[change], op->trial_start = now_ns(), op->trial_bytes = progress->longest;
}

void note_copying_time(Operation *op) {
    double each = (double)(now_ns() - op->trial_start) / (double)op->trial_bytes;
    if (!*op->trial || each < *op->trial) *op->trial = each;
}
