/* Runs a program once for each slice of its blocks, with a window of slices in flight: the sends of
 * some go out while another waits for its receives. */
#include "progress.h"

#include <unistd.h>

static int resize(void *pointer, size_t bytes) {
    void *larger = realloc(*(void **)pointer, bytes);
    if (!larger) return PyErr_Format(PyExc_MemoryError, "there is no memory for %zu bytes", bytes), -1;
    *(void **)pointer = larger;
    return 0;
}

int progress_reset(Progress *self, int link_count, uint64_t epoch) {
    while (self->link_count) link_detach(&self->links[--self->link_count]);
    self->program = NULL, self->awaited_count = 0;
    size_t count = (size_t)link_count + 1;
    if (resize(&self->links, count * sizeof(Link)) || resize(&self->awaited, 2 * count * sizeof(int)) ||
        resize(&self->polls, count * sizeof(struct pollfd)))
        return -1;
    memset(self->links, 0, count * sizeof(Link));
    memset(self->trials, 0, sizeof self->trials); /* so that they are in step with a newcomer's */
    self->link_count = link_count;
    arena_reset(&self->arena, epoch, (size_t)link_count);
    return 0;
}

/* The arena keeps its epoch, since a peer may still have to read the last call's bytes. */
void progress_free(Progress *self) {
    while (self->link_count) link_detach(&self->links[--self->link_count]);
    arena_close(&self->arena);
    void *owned[] = {self->links, self->awaited, self->polls, self->sends, self->receives, self->sources, self->scales, self->scratch};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
    *self = (Progress){.waited_ns = self->waited_ns, .attention = self->attention};
}

void progress_bypass_cache(Progress *self, int bypasses) {
    for (int i = 0; i < self->program->block_count; i++) self->blocks[i].is_uncached = bypasses;
}

int progress_start(Progress *self, const Program *program, Block *blocks, Kernel kernel, uint64_t tag) {
    size_t longest = 0, slice = (size_t)program->slice_bytes, width = (size_t)program->widest_round + 1;
    self->result_bytes = 0;
    for (int i = 0; i < program->block_count; i++) {
        longest = Py_MAX(longest, blocks[i].length);
        if (program->blocks[i].space == OUTPUT) self->result_bytes += blocks[i].length;
    }
    self->stride = (Py_MIN(longest, slice) + CACHE_LINE) / CACHE_LINE * CACHE_LINE;
    self->slices = !program->length ? 0 : longest <= slice ? 1 : (longest + slice - 1) / slice;
    self->scratch_slices = program->has_scratch ? Py_MIN(self->slices, (size_t)program->window) : 0;
    size_t scratch = self->stride * (self->scratch_slices + (size_t)program->landings);
    if (width > self->round_capacity) {
        if (resize(&self->sends, width * sizeof(Transfer)) || resize(&self->receives, width * sizeof(Transfer)) ||
            resize(&self->sources, width * sizeof(char *)) || resize(&self->scales, width * sizeof(double)))
            return -1;
        self->round_capacity = width;
    }
    if (scratch > self->scratch_capacity) {
        if (resize(&self->scratch, scratch)) return -1;
        self->scratch_capacity = scratch;
    }
    self->program = program, self->blocks = blocks, self->kernel = kernel, self->tag = tag;
    self->longest = longest, self->is_direct = self->is_lending = 0;
    self->sending = self->receiving = (Cursor){.fresh = 1};
    self->backoff = (Backoff){0};
    if (outgrows_cache(self->result_bytes)) progress_bypass_cache(self, 1);
    return 0;
}

static void forget_awaited(Progress *self) {
    while (self->awaited_count) {
        Link *link = &self->links[self->awaited[--self->awaited_count]];
        link->awaited = link->is_listed = 0;
    }
}

/* Notes which link a status is about. */
static int about(Progress *self, Link *link, int status) {
    if (status > BLOCKED) self->culprit = (int)(link - self->links);
    if (status == BLOCKED && !link->is_listed) link->is_listed = 1, self->awaited[self->awaited_count++] = (int)(link - self->links);
    return status;
}

int progress_connected(Progress *self) {
    forget_awaited(self);
    for (const Instruction *step = self->program->code; step < self->program->code + self->program->length; step++)
        if ((step->step == SEND || step->step == RECEIVE || step->step == REMOTE) && !self->links[step->peer].socket)
            about(self, &self->links[step->peer], BLOCKED);
    return !self->awaited_count;
}

/* The block's bytes in this slice. False if it takes no part in it. `scratch` may stand in for it. */
static int cut(Progress *self, int index, size_t slice, Block *scratch, Slice *part) {
    Block *block = &self->blocks[index];
    size_t size = (size_t)self->program->slice_bytes, position = slice * size;
    if (position >= block->length && (slice || !self->kernel)) return 0;
    *part = (Slice){block, position, Py_MIN(size, block->length - position)};
    if (!block->is_scratch) return 1;
    block_over(scratch, self->scratch + self->stride * (slice % (size_t)self->program->window), part->length);
    return part->block = scratch, part->position = 0, 1;
}

static char *address(Slice part) { return (char *)part.block->only.iov_base + part.position; }

/* Whether the peers can and should read the slice themselves, which spares a copy. A value of many arrays
 * lies in small pages, and the kernel takes longer to pin those than to copy them. */
static int goes_directly(Progress *self, const Instruction *twins, Slice part) {
    const Block *block = part.block;
    if (!self->is_direct || !block->is_stable || block->count != 1 || (Py_ssize_t)block->length < self->program->direct_bytes) return 0;
    for (int i = 0; i < twins->count; i++) {
        Ring *ring = self->links[twins[i].peer].out;
        if (ring && !atomic_load_explicit(&ring->readable, memory_order_relaxed)) return 0;
    }
    return 1;
}

/* Makes the bytes of some twin sends ready, once for all their readers on this host. */
static int place(Progress *self, const Instruction *twins, Transfer *transfers, Slice part) {
    int readers = 0;
    uint32_t offset;
    for (int i = 0; i < twins->count; i++) readers += self->links[twins[i].peer].out != NULL;
    if (!readers || part.length <= INLINE_BYTES) return DONE;
    if (goes_directly(self, twins, part)) return self->is_lending = 1, DONE;
    uint64_t oldest = self->arena.first_lease;
    Link *in_the_way = arena_put(&self->arena, part, (size_t)readers, &offset);
    if (in_the_way) {
        int status = about(self, in_the_way, link_blocked(in_the_way, POLLIN));
        return status == BLOCKED && oldest != self->arena.first_lease ? MOVED : status;
    }
    for (int i = 0; i < twins->count; i++)
        if (self->links[twins[i].peer].out) arena_lease(&self->arena, &self->links[twins[i].peer], &transfers[i], offset);
    return DONE;
}

typedef struct {
    int pending, moved;
} Tally;

static int count_in(Tally *tally, Transfer *transfer, int status) {
    transfer->done = status == DONE;
    tally->pending |= status != DONE, tally->moved |= status != BLOCKED;
    return status > BLOCKED;
}

static int outcome(Tally tally) { return !tally.pending ? DONE : tally.moved ? MOVED : BLOCKED; }

static int try_sends(Progress *self) {
    Cursor *cursor = &self->sending;
    const Instruction *round = &self->program->code[cursor->round], *steps = round + 1;
    Transfer *transfers = self->sends;
    Tally tally = {0};
    if (cursor->fresh) memset(transfers, 0, (size_t)round->peer * sizeof(Transfer)), cursor->fresh = 0;
    for (int first = 0, status; first < round->peer; first += steps[first].count) {
        Block scratch;
        Slice part;
        if (!cut(self, steps[first].block, cursor->slice, &scratch, &part)) continue;
        if (!transfers[first].is_ready) {
            if ((status = place(self, &steps[first], &transfers[first], part)) > BLOCKED) return status;
            transfers[first].is_ready = status == DONE;
            tally.pending |= status != DONE, tally.moved |= status == MOVED;
        }
        for (int i = first; transfers[first].is_ready && i < first + steps[first].count; i++) {
            Link *link = &self->links[steps[i].peer];
            if (transfers[i].done) continue;
            status = about(self, link, link_send(link, &transfers[i], self->tag, part));
            if (count_in(&tally, &transfers[i], status)) return status;
        }
    }
    return outcome(tally);
}

static void copy_block(Slice to, Slice from) {
    struct iovec part;
    if (to.block->is_open) to.length = to.block->length = from.length;
    for (; slice_parts(from, &part, 1); from.position += part.iov_len, from.length -= part.iov_len) {
        if (to.block->count > 1 || address(to) != part.iov_base) copy_to_slice((Slice){to.block, to.position, part.iov_len}, part.iov_base);
        to.position += part.iov_len;
    }
}

static int receive(Progress *self, Link *link, Transfer *transfer, Slice part) {
    if (part.block->is_open) {
        int status = link_peek(link, transfer);
        if (status != DONE) return status;
        if (transfer->frame.length > part.length) return MISMATCH;
        part.length = part.block->length = transfer->frame.length, part.block->is_open = 0;
    }
    return link_receive(link, transfer, self->tag, part);
}

static int merge(Progress *self, const Instruction *step, const Transfer *transfers, size_t slice) {
    Block scratch;
    Slice to, from;
    if (!cut(self, step->block, slice, &scratch, &to)) return DONE;
    char *target = address(to);
    for (int i = 1; i <= step->count; i++) {
        int is_local = step[i].step == LOCAL && cut(self, step[i].block, slice, &scratch, &from);
        self->sources[i - 1] = is_local ? address(from) : transfers[i].arrived;
        self->scales[i - 1] = step[i].scale;
    }
    if (to.length) self->kernel(target, self->sources, self->scales, step->count, step->scale, to.length);
    for (int i = 1; i <= step->count; i++) {
        Link *link = &self->links[step[i].peer];
        if (step[i].step == REMOTE && about(self, link, link_release(link)) != DONE) return BROKEN;
    }
    return DONE;
}

/* Tries each of the round's receives, and folds once they and its sends have all ended. */
static int try_receives(Progress *self) {
    Cursor *cursor = &self->receiving;
    const Instruction *round = &self->program->code[cursor->round], *steps = round + 1 + round->peer;
    int count = round->count - round->peer, landing = (int)self->scratch_slices;
    Transfer *transfers = self->receives;
    Tally tally = {.pending = self->sending.steps == cursor->steps};
    if (cursor->fresh) memset(transfers, 0, (size_t)count * sizeof(Transfer)), cursor->fresh = 0;
    for (int i = 0, status; i < count; i++) {
        const Instruction *step = &steps[i];
        Link *link = &self->links[step->peer];
        Block scratch, other;
        Slice part, source;
        landing += step->step == REMOTE;
        if (transfers[i].done || step->step == MERGE || step->step == LOCAL || !cut(self, step->block, cursor->slice, &scratch, &part))
            continue;
        if (step->step == COPY) {
            if (cut(self, step[1].block, cursor->slice, &other, &source)) copy_block(part, source);
            status = DONE;
        } else if (step->step == RECEIVE) status = about(self, link, receive(self, link, &transfers[i], part));
        else status = about(self, link, link_borrow(link, &transfers[i], self->tag, self->scratch + self->stride * (size_t)(landing - 1), part.length));
        if (count_in(&tally, &transfers[i], status)) return status;
    }
    for (int i = 0; i < count && !tally.pending; i++)
        if (steps[i].step == MERGE && merge(self, &steps[i], &transfers[i], cursor->slice) != DONE) return BROKEN;
    return outcome(tally);
}

/* Of the window that the cursor is in. The last one may be short. */
static size_t window_length(const Progress *self, const Cursor *cursor) {
    return Py_MIN((size_t)self->program->window, self->slices - cursor->first);
}

static void step_on(Progress *self, Cursor *cursor) {
    cursor->steps++, cursor->fresh = 1;
    if (++cursor->slice < cursor->first + window_length(self, cursor)) return;
    cursor->round += 1 + self->program->code[cursor->round].count;
    if (cursor->round == self->program->length) cursor->round = 0, cursor->first = cursor->slice;
    cursor->slice = cursor->first;
}

/* A send follows the receives of its slice's previous round, or those that last used its scratch space. */
static int may_send(const Progress *self) {
    const Cursor *cursor = &self->sending;
    size_t distance = cursor->round ? window_length(self, cursor) : (size_t)self->program->window;
    return cursor->slice < self->slices && cursor->steps - self->receiving.steps < distance;
}

static int await_readers(Progress *self) {
    int status = DONE;
    for (const Instruction *step = self->program->code; step < self->program->code + self->program->length; step++) {
        Link *link = &self->links[step->step == SEND ? step->peer : 0];
        if (step->step == SEND && link->out && !link_consumed(link, link->sent) &&
            (status = about(self, link, link_blocked(link, POLLIN))) > BLOCKED)
            break;
    }
    return status;
}

/* Runs rounds until one cannot end, or a pair of slices has. */
static int try_program(Progress *self) {
    int moved = 0;
    for (size_t pair = self->receiving.slice / 2; self->receiving.slice < self->slices;) {
        if (self->receiving.slice / 2 != pair) return MOVED;
        forget_awaited(self);
        int status = DONE;
        while (may_send(self) && (status = try_sends(self)) == DONE) step_on(self, &self->sending), moved = 1;
        if (status > BLOCKED) return status;
        moved |= status == MOVED;
        if ((status = try_receives(self)) != DONE) return status == BLOCKED && moved ? MOVED : status;
        step_on(self, &self->receiving), moved = 1;
    }
    forget_awaited(self);
    return self->is_lending ? await_readers(self) : DONE;
}

int progress_try(Progress *self, int spinning) {
    for (size_t pair = self->receiving.slice / 2;;) {
        int status = try_program(self);
        if (status == MOVED && self->receiving.slice / 2 != pair) return MOVED;
        if (status == MOVED) self->backoff = (Backoff){0};
        else if (status != BLOCKED || !spinning || !self->links[self->awaited[0]].out || !spin(&self->backoff)) return status;
    }
}

static int doze(Progress *self, int64_t nanoseconds) {
    int count = self->awaited_count, *peers = self->awaited + self->link_count + 1;
    memcpy(peers, self->awaited, (size_t)count * sizeof(int));
    for (int i = 0; i < count; i++) {
        Link *link = &self->links[peers[i]];
        self->polls[i] = (struct pollfd){link->fd, link->awaited, 0};
        if (link->out) atomic_store(&link->out->asleep, 1);
    }
    self->polls[count] = (struct pollfd){self->wakeup_fd, POLLIN, 0};
    atomic_thread_fence(memory_order_seq_cst);
    int status = try_program(self);
    int64_t before = now_ns();
    if (status == BLOCKED && poll(self->polls, (nfds_t)count + 1, (int)(nanoseconds / 1000000) + 1) > 0)
        status = self->polls[count].revents ? BLOCKED : MOVED;
    self->waited_ns += now_ns() - before;
    char wakeups[256];
    if (self->polls[count].revents) (void)!read(self->wakeup_fd, wakeups, sizeof wakeups);
    for (int i = 0; i < count; i++) {
        Link *link = &self->links[peers[i]];
        if (link->out) atomic_store(&link->out->asleep, 0);
        if (link->out && self->polls[i].revents) link_clear(link);
    }
    return status;
}

int progress_wait(Progress *self, size_t nbytes, int64_t tick_ns) {
    for (int64_t until = 0, awake = AWAKE_NS;;) {
        int status = progress_try(self, 1);
        if (status != BLOCKED && status != MOVED) return status;
        if (status == BLOCKED && __atomic_load_n(self->attention, __ATOMIC_RELAXED)) return BLOCKED;
        int64_t now = now_ns();
        if (!until) until = now + tick_ns;
        if (now > until) return BLOCKED;
        if (status == BLOCKED && yield_within(&self->backoff, awake, nbytes, &self->waited_ns)) continue;
        if (status == BLOCKED) {
            if ((status = doze(self, until - now)) != MOVED) return status;
            /* The tasks are far apart, so from now on a peer gets only the time to copy: a nanosecond a byte. */
            awake = Py_MIN(awake, (int64_t)nbytes);
        }
        self->backoff = (Backoff){0};
    }
}
