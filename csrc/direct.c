/* Whether readers on this host copy a large block from the sender's memory, or through its arena.
 *
 * One copy by the kernel takes from half to 1.3 times as long as two by the tasks, depending on the
 * processor and on which cores share a cache. So calls of each kind and size try both now and then.
 * Tasks that make the same calls try the same way together, but a reader follows either. */
#include "engine.h"

#define TRIES 4    /* of each way, whose quickest counts, as a task may come late to any call */
#define PERIOD 256 /* calls from one trial to the next */

void choose_copying(Operation *op) {
    Progress *progress = &op->engine->progress;
    size_t multiple = progress->longest / (size_t)op->program->direct_bytes;
    if (!multiple) return;
    Trial *trial = &progress->trials[op->kind - BROADCAST][Py_MIN(63 - __builtin_clzll(multiple), TRIAL_SIZES - 1)];
    int usual = op->kind != BROADCAST && op->kind != GATHER; /* in those, the two copies overlap on two cores */
    /* Only a whole call's time includes the readers' work. */
    unsigned turn = op->whole ? trial->calls++ % PERIOD : PERIOD;
    if (turn >= 2 * TRIES) {
        progress->is_direct = trial->least[!usual] && trial->least[!usual] < trial->least[usual] ? !usual : usual;
        return;
    }
    progress->is_direct = turn < TRIES ? usual : !usual;
    op->trial = &trial->least[progress->is_direct], op->trial_start = now_ns(), op->trial_bytes = progress->longest;
    if (turn % TRIES == 0) *op->trial = 0;
}

void note_copying_time(Operation *op) {
    double each = (double)(now_ns() - op->trial_start) / (double)op->trial_bytes;
    if (!*op->trial || each < *op->trial) *op->trial = each;
}
