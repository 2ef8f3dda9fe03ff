/* Whether readers on this host copy a large block from the sender's memory, or through its arena.
 *
 * One copy by the kernel may be quicker or slower than two by the tasks, depending on the
 * processor and on which cores share a cache. So calls of each kind and size try both now and then.
 * Tasks that make the same calls try the same way together, but a reader follows either. */
#include "engine.h"

/* A trial is three runs of calls: the usual way, the other, and the usual again, so that caches which
 * are still warming up do not favour the other. The quickest call counts, as a task may come late to any. */
#define RUN 4
#define PERIOD 128  /* calls from one trial to the next */
#define MARGIN 0.95 /* by which the other way must win */

void choose_copying(Operation *op) {
    Progress *progress = &op->engine->progress;
    size_t multiple = progress->longest / (size_t)op->program->direct_bytes;
    if (!multiple) return;
    Trial *trial = &progress->trials[op->kind - BROADCAST][Py_MIN(63 - __builtin_clzll(multiple), TRIAL_SIZES - 1)];
    int usual = op->kind != BROADCAST && op->kind != GATHER; /* in those, the two copies overlap on two cores */
    /* Only a whole call's time includes the readers' work. */
    unsigned turn = op->whole ? trial->calls++ % PERIOD : PERIOD;
    if (turn >= 3 * RUN) {
        progress->is_direct = trial->least[!usual] && trial->least[!usual] < MARGIN * trial->least[usual] ? !usual : usual;
        return;
    }
    if (!turn) trial->least[0] = trial->least[1] = 0;
    progress->is_direct = turn / RUN == 1 ? !usual : usual;
    op->trial = &trial->least[progress->is_direct], op->trial_start = now_ns(), op->trial_bytes = progress->longest;
}

void note_copying_time(Operation *op) {
    double each = (double)(now_ns() - op->trial_start) / (double)op->trial_bytes;
    if (!*op->trial || each < *op->trial) *op->trial = each;
}
