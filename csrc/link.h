/* A link to one peer, over shared memory or a socket. Collectives and messages both use it.
 * Nothing here needs the GIL, but for link_attach() and link_detach(). */
#pragma once
#include "native.h"

#include <poll.h>
#include <stdatomic.h>
#include <sys/uio.h>

#include "copy.h"
#include "tls.h"

#define CACHE_LINE 64
#define INLINE_BYTES 40
#define LEASES 4096
#define TICK_NS 100000000 /* the longest stay away from Python, which handles signals */

/* As `Status` in groupcomm/collectives/engine.py. MOVED is not done, but something happened. */
enum Status { MOVED = -1, DONE, BLOCKED, BROKEN, MISMATCH, UNCONNECTED, DECLINED, FAILED };

/* Bytes that travel as one run, though they may lie in several pieces. */
typedef struct {
    struct iovec *pieces, only;
    size_t count, length;
    size_t cursor, cursor_start; /* the piece that was last looked at, and its place in the run */
    size_t filled;               /* up to here, it was read from the sender's memory already */
    int is_scratch;              /* it has no memory of its own */
    int is_open;                 /* its length is a limit, until a message has given the true one */
    int is_stable;               /* nothing writes it during the call, so a peer may read it itself */
    int is_uncached;             /* it is written past the cache */
} Block;

typedef struct {
    Block *block;
    size_t position, length;
} Slice;

static inline void block_over(Block *block, void *data, size_t length) {
    *block = (Block){.pieces = &block->only, .only = {data, length}, .count = 1, .length = length};
}

/* Fills `parts` from the start of the slice, and returns how many it used. */
int slice_parts(Slice slice, struct iovec *parts, int most);
void copy_pieces(Slice slice, char *other, int into_slice);

static inline void copy_from_slice(char *to, Slice from) {
    if (from.length && from.block->count == 1) copy_cached(to, (char *)from.block->pieces->iov_base + from.position, from.length);
    else copy_pieces(from, to, 0);
}

static inline void copy_to_slice(Slice to, const char *from) {
    if (to.length && to.block->count == 1 && !to.block->is_uncached) copy_cached((char *)to.block->pieces->iov_base + to.position, from, to.length);
    else copy_pieces(to, (char *)from, 1);
}

/* One message in shared memory. Its bytes are here if they fit, and else in the sender's arena,
 * or in the sender's own memory at the address that is here. */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t sequence;
    uint64_t tag;
    uint32_t length, offset;
    char bytes[INLINE_BYTES];
} Slot;

/* One direction of a link. Each field has one writer, except that a waker clears `asleep`. */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t consumed;
    _Alignas(CACHE_LINE) _Atomic uint32_t asleep;
    _Atomic uint32_t readable; /* the kernel lets the receiver read the sender's memory */
    Slot slots[];
} Ring;

/* Written by its owner alone. A new epoch tells a reader that was left behind to trust nothing. */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t epoch;
    uint64_t address, nonce; /* by which a peer finds out whether it can read the owner's memory */
    _Atomic uint64_t choices; /* the kinds and sizes of call that it sends in the unusual way */
    _Alignas(CACHE_LINE) char bytes[];
} SharedArena;

typedef struct Link Link;

/* The arena's bytes from `start` on are in use until `link` has consumed `sequence`. */
typedef struct {
    Link *link;
    uint64_t sequence, start;
} Lease;

/* The owner's side of an arena. */
typedef struct {
    Py_buffer view;
    SharedArena *shared;
    size_t capacity;
    uint64_t head, last_start, first_lease, next_lease;
    Lease *leases;
    Copier copier;
    size_t gap; /* after a small message, or a reader's prefetching would take the next one's lines from the writer */
} Arena;

struct Link {
    PyObject *socket; /* NULL until attached */
    int fd;           /* carries the data or, if there are rings, only wake-ups */
    TlsStream *tls;   /* if the data is encrypted; `socket` owns it */
    int is_stream;    /* the data passes through the socket's methods */
    int hung_up, pid, is_listed;
    short awaited;    /* the poll events that the last attempt lacked */
    PyObject *raised; /* by the socket's methods, and not an error of the connection */
    Py_buffer page, peer_view;
    Ring *out, *in;
    const SharedArena *peer_arena;
    uint64_t epoch, slots, sent, received, seen_consumed;
    uint64_t bytes_sent, bytes_received;
    uint64_t next_offset; /* where the peer's next small message should lie in its arena */
    uint64_t looks;       /* failed looks for the next message */
    uint64_t hits;        /* messages in a row that came within a few looks, and lay at `next_offset` */
};

typedef struct {
    uint64_t tag, length;
} Frame;

/* How far one message has come. All zeros at first. */
typedef struct {
    int done, is_ready;
    int placed; /* its bytes are in the arena or encrypted, and so cannot be taken back */
    size_t moved;
    uint32_t offset;
    Frame frame;
    const char *arrived;
} Transfer;

int arena_open(Arena *arena, PyObject *memory);
void arena_reset(Arena *arena, uint64_t epoch, size_t readers);
void arena_close(Arena *arena);
/* Copies the slice in for this many readers, or returns the link whose lease is in the way. */
Link *arena_put(Arena *arena, Slice slice, size_t readers, uint32_t *offset);
/* Gives the link's next message the bytes that were last put. */
void arena_lease(Arena *arena, Link *link, Transfer *transfer, uint32_t offset);

/* `connection` is a handshake.Connection. */
int link_attach(Link *link, PyObject *connection, uint64_t epoch);
void link_detach(Link *link);

/* Over shared memory, a slice that is neither small nor in the arena is left for the peer to read. */
int link_send(Link *link, Transfer *transfer, uint64_t tag, Slice slice);
/* Puts the next message's tag and length into `transfer->frame`. */
int link_peek(Link *link, Transfer *transfer);
int link_receive(Link *link, Transfer *transfer, uint64_t tag, Slice slice);
/* As link_receive(), but a message in shared memory stays there, at `transfer->arrived`, until
 * link_release(). Any other goes to `landing`. */
int link_borrow(Link *link, Transfer *transfer, uint64_t tag, char *landing, size_t length);
int link_release(Link *link);
int link_consumed(Link *link, uint64_t sequence);
void link_wake(Link *link);
/* Reads the wake-ups, and notes whether the peer has hung up. */
void link_clear(Link *link);

extern int direct_reads_fail;
int tcp_move(Link *link, Transfer *transfer, Slice slice, short direction);

static inline int link_blocked(Link *link, short events) {
    link->awaited |= link->out ? POLLIN : events;
    return link->hung_up ? BROKEN : BLOCKED;
}

/* A wait spins, then yields, and ends once sleeping would be better. */
typedef struct {
    int looks;
    int64_t idle_since;
} Backoff;

int spin(Backoff *backoff);
/* False once the wait has lasted `nanoseconds`. Adds the time that it took to `waited`. The call moves `nbytes`. */
int yield_within(Backoff *backoff, int64_t nanoseconds, size_t nbytes, int64_t *waited);
#define AWAKE_NS 5000000 /* waking can take milliseconds, in which the peer would doze off too */
