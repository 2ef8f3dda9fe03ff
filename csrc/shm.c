/* A link's messages in shared memory, and the choice between that and its socket. */
#include "link.h"

#include <errno.h>
#include <unistd.h>

#define IN_SENDER UINT32_MAX /* in place of an offset */
#define PARTS 256
#define PAGE_BYTES 4096
#define MOST_SPACED_READERS 8 /* with more, a round's messages and their gaps might not fit */
#define READ_AHEAD_BYTES (4 << 20)
#define PREFETCH_BYTES 2048 /* less than any copy that bypasses the cache */
#define HITS_TO_PREDICT 8
#define MOST_LOOKS 6 /* for a message that counts as a hit */

int direct_reads_fail;

static inline void prefetch_to_write(const char *line) {
#ifdef __x86_64__
    __asm__("prefetchw %0" ::"m"(*line)); /* the built-in one asks only to read, unless the compiler knows the processor */
#else
    __builtin_prefetch(line, 1);
#endif
}

int arena_open(Arena *arena, PyObject *memory) {
    if (PyObject_GetBuffer(memory, &arena->view, PyBUF_WRITABLE)) return -1;
    if (!(arena->leases = malloc(LEASES * sizeof(Lease)))) return arena_close(arena), PyErr_NoMemory(), -1;
    arena->shared = arena->view.buf, arena->capacity = (size_t)arena->view.len - sizeof(SharedArena);
    arena->shared->address = (uintptr_t)arena->shared, arena->shared->nonce = (uint64_t)now_ns() << 20 ^ (uint64_t)getpid();
    return 0;
}

void arena_reset(Arena *arena, uint64_t epoch, size_t readers) {
    arena->gap = readers <= MOST_SPACED_READERS ? PAGE_BYTES : 0;
    arena->head = arena->first_lease = arena->next_lease = 0;
    if (arena->shared) atomic_store(&arena->shared->epoch, epoch), atomic_store(&arena->shared->choices, 0);
    atomic_thread_fence(memory_order_seq_cst); /* before the arena is written again */
}

void arena_close(Arena *arena) {
    PyBuffer_Release(&arena->view);
    free(arena->leases);
    *arena = (Arena){0};
}

int link_consumed(Link *link, uint64_t sequence) {
    if (link->seen_consumed < sequence) link->seen_consumed = atomic_load_explicit(&link->out->consumed, memory_order_acquire);
    return link->seen_consumed >= sequence;
}

static uint64_t in_lines(size_t length) { return (length + CACHE_LINE - 1) & ~(uint64_t)(CACHE_LINE - 1); }

Link *arena_put(Arena *arena, Slice slice, size_t readers, uint32_t *offset) {
    struct iovec first;
    int is_long = slice.length > PREFETCH_BYTES && slice_parts(slice, &first, 1) && first.iov_len == slice.length;
    /* Copies and folds are quicker between the same places in their lines. A reader's arrays often lie as the sender's do. */
    size_t skew = is_long ? (uintptr_t)first.iov_base % CACHE_LINE : 0;
    uint64_t size = in_lines(skew + slice.length), start = arena->head, at = start % arena->capacity;
    if (at + size > arena->capacity) start += arena->capacity - at, at = 0;
    for (; arena->first_lease < arena->next_lease; arena->first_lease++) {
        Lease *oldest = &arena->leases[arena->first_lease % LEASES];
        if (start + size - oldest->start <= arena->capacity && arena->next_lease + readers - arena->first_lease <= LEASES) break;
        if (!link_consumed(oldest->link, oldest->sequence)) return oldest->link;
    }
    char *place = arena->shared->bytes + (*offset = (uint32_t)(at + skew));
    if (is_long) copy_out(&arena->copier, place, first.iov_base, slice.length);
    else copy_from_slice(place, slice);
    arena->last_start = start, arena->head = start + size;
    if (size > PREFETCH_BYTES) return NULL;
    arena->head += arena->gap;
    /* The next small message then need not wait until the readers' caches give up these lines. */
    for (size_t line = 0; line < size; line += CACHE_LINE) prefetch_to_write(place + size + arena->gap + line);
    return NULL;
}

void arena_lease(Arena *arena, Link *link, Transfer *transfer, uint32_t offset) {
    arena->leases[arena->next_lease++ % LEASES] = (Lease){link, link->sent + 1, arena->last_start};
    transfer->placed = 1, transfer->offset = offset;
}

static Slot *next_slot(Link *link) { return &link->in->slots[link->received & (link->slots - 1)]; }

static void wake_if_asleep(Link *link) {
    atomic_thread_fence(memory_order_seq_cst); /* pairs with the one that follows setting `asleep` */
    if (atomic_load_explicit(&link->in->asleep, memory_order_relaxed) && atomic_exchange(&link->in->asleep, 0)) link_wake(link);
}

static void prefetch_message(const char *bytes, size_t length) {
    for (size_t at = 0; at < Py_MIN(length, PREFETCH_BYTES); at += CACHE_LINE) __builtin_prefetch(bytes + at, 0, 2);
}

/* In an exchange, this fetches the peer's bytes along with its slot, and not after it. That takes the lines from
 * a peer that has yet to write them, so it is only for one that has kept in step. */
static void prefetch_answer(Link *link, size_t length) {
#ifdef __x86_64__
    if (link->hits < HITS_TO_PREDICT || length <= INLINE_BYTES || length > PREFETCH_BYTES) return;
    __builtin_ia32_lfence(); /* or the prefetches would run while this task's own message is still on its way */
    __builtin_prefetch(next_slot(link));
    prefetch_message(link->peer_arena->bytes + link->next_offset, length); /* this cannot fault, even past the arena's end */
#else
    (void)link, (void)length;
#endif
}

static void predict_offset(Link *link, const Slot *slot) {
    if (slot->length > INLINE_BYTES) {
        link->hits = slot->offset == link->next_offset && link->looks <= MOST_LOOKS ? link->hits + 1 : 0;
        link->next_offset = in_lines((size_t)slot->offset + slot->length) + PAGE_BYTES;
    }
    link->looks = 0;
}

static int shm_send(Link *link, Transfer *transfer, uint64_t tag, Slice slice) {
    if (link->sent >= link->slots && !link_consumed(link, link->sent - link->slots + 1)) return link_blocked(link, POLLIN);
    Slot *slot = &link->out->slots[link->sent & (link->slots - 1)];
    slot->tag = tag, slot->length = (uint32_t)slice.length, slot->offset = transfer->placed ? transfer->offset : IN_SENDER;
    if (slice.length <= INLINE_BYTES) copy_from_slice(slot->bytes, slice);
    else if (!transfer->placed) slice_parts((Slice){slice.block, slice.position, slice.block->length - slice.position}, (struct iovec *)slot->bytes, 1);
    atomic_store_explicit(&slot->sequence, ++link->sent, memory_order_release);
    __builtin_prefetch(next_slot(link)); /* so that this miss overlaps the one that the fence waits for */
    wake_if_asleep(link);
    prefetch_answer(link, slice.length);
    return DONE;
}

int link_send(Link *link, Transfer *transfer, uint64_t tag, Slice slice) {
    transfer->frame = (Frame){tag, slice.length};
    int status = link->out ? shm_send(link, transfer, tag, slice) : tcp_move(link, transfer, slice, POLLOUT);
    if (status == DONE) link->bytes_sent += slice.length;
    return status;
}

int link_peek(Link *link, Transfer *transfer) {
    if (!link->out) return tcp_move(link, transfer, (Slice){0}, POLLIN);
    Slot *slot = next_slot(link);
    if (atomic_load_explicit(&slot->sequence, memory_order_acquire) != link->received + 1) return link->looks++, link_blocked(link, POLLIN);
    size_t length = slot->length, offset = slot->offset;
    transfer->frame = (Frame){slot->tag, length};
    if (length <= INLINE_BYTES) transfer->arrived = slot->bytes;
    else if (offset == IN_SENDER) transfer->arrived = NULL;
    else if (offset + length > (size_t)link->peer_view.len - sizeof(SharedArena)) return BROKEN;
    else prefetch_message(transfer->arrived = link->peer_arena->bytes + offset, length);
    return DONE;
}

int link_release(Link *link) {
    if (!link->out) return DONE;
    atomic_thread_fence(memory_order_acquire); /* the bytes were read before the epoch is */
    if (atomic_load_explicit(&link->peer_arena->epoch, memory_order_relaxed) != link->epoch) return BROKEN;
    predict_offset(link, next_slot(link));
    atomic_store_explicit(&link->in->consumed, ++link->received, memory_order_release);
    wake_if_asleep(link);
    return DONE;
}

/* The sender stays in the call until this is over. If it gives up, the call commits nowhere.
 * A system call costs as much as copying 64 KiB, so it takes the block's next slices along. */
static int read_from_sender(Link *link, Slice slice) {
#ifdef __linux__
    struct iovec there, here[PARTS];
    memcpy(&there, next_slot(link)->bytes, sizeof there);
    if (slice.position + slice.length <= slice.block->filled) return DONE;
    size_t rest = Py_MIN(there.iov_len, slice.block->length - slice.position);
    slice.length = Py_MAX(slice.length, Py_MIN(rest, READ_AHEAD_BYTES));
    while (slice.length) {
        there.iov_len = slice.length;
        ssize_t got = process_vm_readv(link->pid, here, (unsigned long)slice_parts(slice, here, PARTS), &there, 1, 0);
        if (got <= 0) {
            /* Some memory cannot be read so. The next epoch's links then go through the arena. */
            direct_reads_fail |= errno != ESRCH;
            return BROKEN;
        }
        there.iov_base = (char *)there.iov_base + got, slice.position += (size_t)got, slice.length -= (size_t)got;
    }
    slice.block->filled = slice.position;
    return DONE;
#else
    return (void)link, (void)slice, BROKEN;
#endif
}

static int arrive(Link *link, Transfer *transfer, uint64_t tag, Slice slice) {
    int status = link->out ? link_peek(link, transfer) : tcp_move(link, transfer, slice, POLLIN);
    int has_frame = status == DONE || transfer->moved >= sizeof(Frame);
    if (has_frame && (transfer->frame.tag != tag || transfer->frame.length != slice.length)) return MISMATCH;
    if (status == DONE && link->out && !transfer->arrived) status = read_from_sender(link, slice);
    if (status == DONE) link->bytes_received += slice.length;
    return status;
}

int link_receive(Link *link, Transfer *transfer, uint64_t tag, Slice slice) {
    int status = arrive(link, transfer, tag, slice);
    if (status != DONE) return status;
    if (transfer->arrived) copy_to_slice(slice, transfer->arrived);
    return link_release(link);
}

int link_borrow(Link *link, Transfer *transfer, uint64_t tag, char *landing, size_t length) {
    Block block;
    block_over(&block, landing, length);
    int status = arrive(link, transfer, tag, (Slice){&block, 0, length});
    if (status == DONE && !transfer->arrived) transfer->arrived = landing;
    return status;
}
