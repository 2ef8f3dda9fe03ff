/* What links of either kind share: slices of memory, attaching, and waiting. */
#include "link.h"

#include <sched.h>

#define SPINS 48                  /* looks at a link before the core is offered to others */
#define SWITCH_NS 1500            /* a yield that takes longer has let another task run */
#define CROWDED_YIELDS 64         /* how many yields must find nobody before spinning resumes */
#define OWN_WORK_NS 15000000      /* a thread that has not yielded for so long has been computing, or asleep */
#define AWAKE_AFTER_WORK_NS 100000

/* Moves the block's cursor to the slice's first piece, and gives the slice's place in that. */
static size_t seek(Slice slice) {
    Block *block = slice.block;
    while (block->cursor_start > slice.position) block->cursor_start -= block->pieces[--block->cursor].iov_len;
    while (block->cursor_start + block->pieces[block->cursor].iov_len <= slice.position)
        block->cursor_start += block->pieces[block->cursor++].iov_len;
    return slice.position - block->cursor_start;
}

int slice_parts(Slice slice, struct iovec *parts, int most) {
    Block *block = slice.block;
    if (!slice.length) return 0;
    size_t skip = seek(slice);
    int count = 0;
    for (const struct iovec *piece = &block->pieces[block->cursor]; slice.length && count < most; piece++, skip = 0) {
        size_t length = piece->iov_len - skip < slice.length ? piece->iov_len - skip : slice.length;
        if (length) parts[count++] = (struct iovec){(char *)piece->iov_base + skip, length};
        slice.length -= length;
    }
    return count;
}

void copy_pieces(Slice slice, char *other, int into_slice) {
    if (!slice.length) return;
    size_t skip = seek(slice);
    for (const struct iovec *piece = &slice.block->pieces[slice.block->cursor]; slice.length; piece++, skip = 0) {
        size_t length = Py_MIN(piece->iov_len - skip, slice.length);
        if (!length) continue;
        char *own = (char *)piece->iov_base + skip;
        if (!into_slice) copy_cached(other, own, length);
        else if (slice.block->is_uncached) copy_past_cache(own, other, length);
        else copy_cached(own, other, length);
        other += length, slice.length -= length;
    }
}

/* Whether the kernel lets this process read the peer's memory, and the pid is truly the peer's. */
static int can_read_peer(Link *link) {
#ifdef __linux__
    uint64_t nonce = 0;
    struct iovec here = {&nonce, sizeof nonce};
    struct iovec there = {(char *)(uintptr_t)link->peer_arena->address + offsetof(SharedArena, nonce), sizeof nonce};
    return !direct_reads_fail && link->pid > 0 && process_vm_readv(link->pid, &here, 1, &there, 1, 0) == sizeof nonce && nonce &&
           nonce == link->peer_arena->nonce;
#else
    return (void)link, 0;
#endif
}

static int attach_rings(Link *link, PyObject *page, PyObject *arena, int dialled) {
    if (PyObject_GetBuffer(page, &link->page, PyBUF_WRITABLE) || PyObject_GetBuffer(arena, &link->peer_view, PyBUF_SIMPLE))
        return -1;
    size_t half = (size_t)link->page.len / 2 / CACHE_LINE * CACHE_LINE;
    if (half < sizeof(Ring) + sizeof(Slot) || (size_t)link->peer_view.len < sizeof(SharedArena))
        return PyErr_SetString(PyExc_ValueError, "a peer's shared memory is too small"), -1;
    for (link->slots = 1; sizeof(Ring) + 2 * link->slots * sizeof(Slot) <= half;) link->slots *= 2;
    link->out = (Ring *)((char *)link->page.buf + half * (size_t)dialled);
    link->in = (Ring *)((char *)link->page.buf + half * (size_t)!dialled);
    link->peer_arena = link->peer_view.buf;
    atomic_store(&link->in->readable, (uint32_t)can_read_peer(link));
    return 0;
}

int link_attach(Link *link, PyObject *connection, uint64_t epoch) {
    PyObject *parts = PyObject_CallMethod(connection, "parts", NULL), *socket, *stream, *page, *arena;
    int dialled;
    link_detach(link);
    int failed = !parts || !PyArg_ParseTuple(parts, "OiOOOpi", &socket, &link->fd, &stream, &page, &arena, &dialled, &link->pid) ||
                 (page != Py_None && attach_rings(link, page, arena, dialled));
    if (failed) link_detach(link);
    else {
        link->socket = Py_NewRef(socket), link->epoch = epoch;
        link->tls = Py_IS_TYPE(stream, &TlsStreamType) ? (TlsStream *)stream : NULL;
        link->is_stream = stream == Py_True;
    }
    Py_XDECREF(parts);
    return -failed;
}

void link_detach(Link *link) {
    Link old = *link;
    *link = (Link){.bytes_sent = old.bytes_sent, .bytes_received = old.bytes_received};
    PyBuffer_Release(&old.page), PyBuffer_Release(&old.peer_view);
    Py_XDECREF(old.socket), Py_XDECREF(old.raised);
}

/* While tasks outnumber cores, spinning only keeps the awaited one from running. */
static _Atomic int crowded;

int spin(Backoff *backoff) {
    if (atomic_load_explicit(&crowded, memory_order_relaxed) || backoff->looks >= SPINS) return 0;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return ++backoff->looks;
}

/* After long work a wait sleeps soon, as waking then costs little beside that work. It frees the core:
   the kernel moves a busy task to a core that falls idle, but not to one whose task keeps yielding.
   A peer that is there may still be copying, for which it gets a nanosecond a byte. */
static _Thread_local int64_t last_yield, computed_until;

int yield_within(Backoff *backoff, int64_t nanoseconds, size_t nbytes, int64_t *waited) {
    int64_t before = now_ns();
    if (!backoff->idle_since) backoff->idle_since = before;
    if (before - last_yield > OWN_WORK_NS) computed_until = before;
    if (before - computed_until < OWN_WORK_NS) nanoseconds = Py_MIN(nanoseconds, AWAKE_AFTER_WORK_NS + (int64_t)nbytes);
    if (before - backoff->idle_since >= nanoseconds) return 0;
    sched_yield();
    int64_t took = (last_yield = now_ns()) - before;
    int was = atomic_load_explicit(&crowded, memory_order_relaxed);
    atomic_store_explicit(&crowded, took > SWITCH_NS ? CROWDED_YIELDS : was - (was > 0), memory_order_relaxed);
    *waited += took;
    return 1;
}
