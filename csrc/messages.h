/* send and recv. Each ordered pair of tasks has a link for them, which outlasts the epochs.
 *
 * A message is an envelope, a description and the arrays, each padded to a multiple of 16 bytes.
 * It goes in frames whose tag is its whole length. The GIL guards a box, and `busy` its link.
 *
 * A receipt is the number of whole messages that the receiver has read. On a socket it goes back as
 * the tag of an empty frame, and in shared memory as `consumed` of the ring that carries no data. */
#pragma once
#include "link.h"
#include "tree.h"

#define SHARED_FRAME_BYTES (64 << 10)
#define SOCKET_FRAME_BYTES (1 << 20)
#define MOST_COPIED_BYTES (64 << 20) /* of one message; the send of a larger one waits for its receipt */

typedef struct {
    uint64_t number;
    int64_t tag;
    uint64_t description_length, unused;
} Envelope;

static inline size_t padded(size_t nbytes) { return (nbytes + 15) & ~(size_t)15; }
static inline size_t frame_bytes(const Link *link) { return link->out ? SHARED_FRAME_BYTES : SOCKET_FRAME_BYTES; }

/* Asks the peer for a wake-up when it next sends or consumes. */
static inline void arm(Link *link) {
    if (link->out) atomic_store(&link->out->asleep, 1);
    atomic_thread_fence(memory_order_seq_cst);
}
