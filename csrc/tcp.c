/* A link's messages on a socket: a frame of the tag and the length, and then the bytes. */
#include "link.h"
#include "sockets.h"

#define PARTS 256

static PyObject *view_of(struct iovec part) {
    return PyMemoryView_FromMemory(part.iov_base, (Py_ssize_t)part.iov_len, PyBUF_WRITE);
}

/* An OSError with no errno is not the connection's: a signal handler's TimeoutError, for example. */
static int errno_of(PyObject *error) {
    if (PyErr_GivenExceptionMatches(error, PyExc_BlockingIOError)) return EAGAIN;
    if (!PyErr_GivenExceptionMatches(error, PyExc_OSError)) return 0;
    PyObject *number = ((PyOSErrorObject *)error)->myerrno;
    return number && number != Py_None ? EIO : 0;
}

/* As sendmsg() or recvmsg(), through the methods of an object that stands in for a socket, as in the simulator. */
static ssize_t through_stream(Link *link, struct iovec *parts, int count, short direction) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *views = direction == POLLOUT ? PyList_New(0) : view_of(parts[0]), *moved = NULL;
    for (int i = 0; views && direction == POLLOUT && i < count; i++) {
        PyObject *view = view_of(parts[i]);
        if (!view || PyList_Append(views, view)) Py_CLEAR(views);
        Py_XDECREF(view);
    }
    if (views) moved = PyObject_CallMethod(link->socket, direction == POLLOUT ? "sendmsg" : "recv_into", "(N)", views);
    ssize_t length = moved ? PyLong_AsSsize_t(moved) : -1;
    PyObject *error = length < 0 ? take_error() : NULL;
    int number = error ? errno_of(error) : 0;
    if (error && !number) Py_XSETREF(link->raised, Py_NewRef(error));
    Py_XDECREF(error), Py_XDECREF(moved);
    PyGILState_Release(gil);
    errno = number;
    return length;
}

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
                    : link->is_stream      ? through_stream(link, parts, count, direction)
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
