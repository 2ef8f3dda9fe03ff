/* A link's messages on a socket: a frame of the tag and the length, and then the bytes. */
#include "link.h"
#include "sockets.h"

#define PARTS 256

/* Moves more of `transfer->frame` and of the slice. */
int tcp_move(Link *link, Transfer *transfer, Slice slice, short direction) {
    size_t whole = sizeof(Frame) + slice.length;
    if (transfer->moved >= whole) return DONE;
    size_t of_frame = transfer->moved < sizeof(Frame) ? transfer->moved : sizeof(Frame), of_data = transfer->moved - of_frame;
    struct iovec parts[PARTS];
    int count = 0;
    if (of_frame < sizeof(Frame)) parts[count++] = (struct iovec){(char *)&transfer->frame + of_frame, sizeof(Frame) - of_frame};
    count += slice_parts((Slice){slice.block, slice.position + of_data, slice.length - of_data}, parts + count, PARTS - count);
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = (size_t)count};
    ssize_t moved = link->tls              ? (direction == POLLOUT ? tls_send : tls_receive)(link->tls, link->fd, parts, count)
                    : direction == POLLOUT ? sendmsg(link->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                                           : recvmsg(link->fd, &message, MSG_DONTWAIT);
    if (link->tls && direction == POLLOUT) transfer->placed |= tls_has_unsent(link->tls);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return link_blocked(link, direction);
    if (moved <= 0) return BROKEN;
    return (transfer->moved += (size_t)moved) == whole ? DONE : MOVED;
}

/* Beside shared memory, the socket carries only wake-ups. */

void link_wake(Link *link) { (void)!send(link->fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

void link_clear(Link *link) {
    char wakeups[256];
    ssize_t got;
    while ((got = recv(link->fd, wakeups, sizeof wakeups, MSG_DONTWAIT)) > 0) continue;
    link->hung_up |= got == 0 || (errno != EAGAIN && errno != EINTR);
}
