/* Outbox: the messages on their way to one task, in order.
 *
 * For a link to another machine, it keeps copies of the messages that may not have arrived, and
 * sends those again over the next link. The receiver drops the ones that it has. */
#include "messages.h"

#include <sys/ioctl.h>

#define MOST_COPIED_BYTES (64 << 20) /* of one message */

#define NUDGE_NS 100000 /* a receiver that has not made room by now is not in a recv */

typedef struct Message {
    PyObject_HEAD
    struct Message *next;
    Block block;
    size_t position;
    Transfer transfer;
    Envelope envelope;
    Vector leaves, description, pieces;
    char sent, cancelled, was_tried, is_copy;
    struct {
        Leaf leaves[1];
        struct iovec pieces[5];
        char description[64];
    } storage;
} Message;

typedef struct {
    PyObject_HEAD
    Link link;
    Arena arena;
    Message *first, *last, *first_copy, *last_copy;
    size_t copied_bytes;
    Py_ssize_t relayed_bytes; /* how much a relay may hold, beyond what the kernel here does */
    PyObject *waiter;
    unsigned long long number;
    int64_t waited_ns;
    char busy, broken, keeps_copies;
} Outbox;

static void free_message(Message *self) {
    free_leaves(&self->leaves), vector_free(&self->description), vector_free(&self->pieces);
    PyObject_Free(self);
}

static void add_padded(Block *block, void *bytes, size_t length) {
    static char zeros[16];
    block->pieces[block->count++] = (struct iovec){bytes, length};
    block->pieces[block->count++] = (struct iovec){zeros, padded(length) - length};
    block->length += padded(length);
}

static Message *new_message(PyObject *value, PyObject *tag) {
    Message *self = PyObject_New(Message, &MessageType);
    if (!self) return NULL;
    memset(&self->next, 0, offsetof(Message, storage) - offsetof(Message, next));
    self->leaves = VECTOR_IN(self->storage.leaves), self->pieces = VECTOR_IN(self->storage.pieces);
    self->description = VECTOR_IN(self->storage.description);
    PyObject *walked = walk_value(&(Walk){.purpose = MOVING, .leaves = &self->leaves, .description = &self->description}, value, NULL);
    size_t count = COUNT(Leaf, self->leaves);
    struct iovec *pieces = walked ? vector_add(&self->pieces, (2 * count + 3) * sizeof(struct iovec)) : NULL;
    Py_XDECREF(walked);
    if (!pieces) return Py_DECREF(self), NULL;
    self->envelope = (Envelope){.tag = PyLong_AsLongLong(tag), .description_length = self->description.length};
    pieces[0] = (struct iovec){&self->envelope, sizeof(Envelope)};
    self->block = (Block){.pieces = pieces, .count = 1, .length = sizeof(Envelope)};
    add_padded(&self->block, self->description.bytes, self->description.length);
    for (Leaf *leaf = ITEMS(Leaf, self->leaves), *end = leaf + count; leaf < end && !PyErr_Occurred(); leaf++)
        if ((leaf->target = PyArray_GETCONTIGUOUS((PyArrayObject *)leaf->source))) add_padded(&self->block, PyArray_DATA(leaf->target), leaf->nbytes);
    return PyErr_Occurred() ? (Py_DECREF(self), NULL) : self;
}

static int send_frame(Outbox *self, Message *message) {
    Link *link = &self->link;
    Transfer *transfer = &message->transfer;
    Slice slice = {&message->block, message->position, Py_MIN(message->block.length - message->position, frame_bytes(link))};
    if (link->out && slice.length > INLINE_BYTES && !transfer->placed) {
        uint32_t offset;
        if (arena_put(&self->arena, slice, 1, &offset)) return link_blocked(link, POLLIN);
        arena_lease(&self->arena, link, transfer, offset, slice.length);
    }
    int status = link_send(link, transfer, message->block.length, slice);
    if (status != DONE) return status;
    *transfer = (Transfer){0};
    return (message->position += slice.length) == message->block.length ? DONE : MOVED;
}

/* Needs no GIL. Sends until the receiver has kept it waiting for `patience`, or for a tick. */
static int send_frames(Outbox *self, Message *message, int64_t patience) {
    Backoff backoff = {0};
    for (int64_t until = now_ns() + TICK_NS, nudged = 0; now_ns() < until && !__atomic_load_n(&message->cancelled, __ATOMIC_RELAXED);) {
        int status = send_frame(self, message);
        if (status != BLOCKED && status != MOVED) return status;
        if (status == MOVED) backoff = (Backoff){0}, nudged = 0;
        else if (!yield_within(&backoff, nudged ? patience : Py_MIN(patience, NUDGE_NS), &self->waited_ns)) {
            if (nudged++) return BLOCKED;
            if (self->link.out) link_wake(&self->link);
        }
    }
    return MOVED;
}

static int has_begun(const Message *message) { return message->position || message->transfer.moved || message->transfer.placed; }

static void drop_first(Outbox *self) {
    Message *message = self->first;
    if (!(self->first = message->next)) self->last = NULL;
    Py_DECREF(message);
}

static void drop_first_copy(Outbox *self) {
    Message *copy = self->first_copy;
    if (!(self->first_copy = copy->next)) self->last_copy = NULL;
    self->copied_bytes -= copy->block.length;
    Py_DECREF(copy);
}

/* The kernel forgets what a broken link has not delivered, so its count holds only for a sound one. */
static void drop_delivered_copies(Outbox *self) {
    int unacknowledged;
    struct pollfd trouble = {self->link.fd, 0, 0};
    if (!self->first_copy || ioctl(self->link.fd, TIOCOUTQ, &unacknowledged) || poll(&trouble, 1, 0)) return;
    size_t in_doubt = (size_t)unacknowledged + (size_t)self->relayed_bytes;
    while (self->first_copy && self->copied_bytes - self->first_copy->block.length >= in_doubt) drop_first_copy(self);
}

/* With no room for a copy, the receiver will at worst be told that a message was lost. */
static void keep_copy(Outbox *self, Message *message) {
    size_t length = message->block.length;
    Message *copy = length <= MOST_COPIED_BYTES ? PyObject_New(Message, &MessageType) : NULL;
    char *bytes = NULL;
    if (copy) {
        memset(&copy->next, 0, offsetof(Message, storage) - offsetof(Message, next));
        copy->leaves = VECTOR_IN(copy->storage.leaves), copy->pieces = VECTOR_IN(copy->storage.pieces);
        copy->description = VECTOR_IN(copy->storage.description);
        bytes = vector_add(&copy->description, length);
    }
    if (!bytes) {
        Py_XDECREF(copy), PyErr_Clear();
        return;
    }
    copy_from_slice(bytes, (Slice){&message->block, 0, length});
    block_over(&copy->block, bytes, length), copy->is_copy = 1;
    *(self->last_copy ? &self->last_copy->next : &self->first_copy) = copy;
    self->last_copy = copy, self->copied_bytes += length;
    if (self->copied_bytes > (size_t)self->relayed_bytes + SHARED_FRAME_BYTES) drop_delivered_copies(self);
}

/* Sends what is queued, and gives the Status. A message that is cut short takes its link along. */
static int push(Outbox *self, int64_t patience) {
    int status = self->broken ? BROKEN : self->busy || !self->link.socket ? BLOCKED : DONE;
    if (status != DONE) return status;
    self->busy = 1;
    for (Message *message; status == DONE && (message = self->first);) {
        if (!message->cancelled) {
            message->envelope.number = self->number, message->was_tried = 1;
            status = message->block.length <= SHARED_FRAME_BYTES ? send_frame(self, message) : MOVED;
            if (status == MOVED || status == BLOCKED) {
                Py_BEGIN_ALLOW_THREADS
                status = send_frames(self, message, patience);
                Py_END_ALLOW_THREADS
            }
            self->number += (message->sent = status == DONE) && !message->is_copy;
            if (message->sent && self->keeps_copies) keep_copy(self, message);
        }
        if (message->cancelled && !message->sent) status = has_begun(message) || (self->link.is_stream && message->was_tried) ? BROKEN : DONE;
        if (message->cancelled || message->sent) drop_first(self);
    }
    self->busy = 0, self->broken = status > BLOCKED;
    return status;
}

static Message *enqueue(Outbox *self, PyObject *value, PyObject *tag) {
    Message *message = new_message(value, tag);
    if (!message) return NULL;
    *(self->last ? &self->last->next : &self->first) = (Message *)Py_NewRef(message);
    return self->last = message;
}

/* send(value, tag, timeout). Encryption runs Python, which a signal could cut short, so an encrypted
 * link is left to the messenger's thread. So is all else that cannot be done at once. */
static PyObject *send_now(Outbox *self, PyObject *const *args, Py_ssize_t count) {
    Message *message = count == 3 ? enqueue(self, args[0], args[1]) : (PyErr_BadArgument(), NULL);
    if (!message) return NULL;
    if (!self->link.is_stream) push(self, AWAKE_NS);
    PyObject *result = message->sent ? Py_NewRef(Py_None) : PyObject_CallFunctionObjArgs(self->waiter, message, args[2], NULL);
    message->cancelled = !message->sent;
    Py_DECREF(message);
    return result;
}

/* post(value, tag) queues a message, sends what can go at once, and returns the message. */
static PyObject *post(Outbox *self, PyObject *args) {
    PyObject *value, *tag;
    Message *message = PyArg_ParseTuple(args, "OO", &value, &tag) ? enqueue(self, value, tag) : NULL;
    if (message && message == self->first && !self->link.is_stream) push(self, 0);
    return (PyObject *)message;
}

/* On the messenger's thread, flush() sends what it can, and gives the Status. */
static PyObject *flush(Outbox *self, PyObject *Py_UNUSED(args)) {
    if (self->busy || !self->link.socket) return PyLong_FromLong(MOVED);
    if (self->link.out) link_clear(&self->link);
    self->broken |= (char)self->link.hung_up;
    if (self->first) arm(&self->link);
    drop_delivered_copies(self);
    return PyLong_FromLong(push(self, 0));
}

/* attach(connection, arena) */
static PyObject *attach(Outbox *self, PyObject *args) {
    PyObject *connection, *memory;
    Link link = {.bytes_sent = self->link.bytes_sent};
    if (!PyArg_ParseTuple(args, "OO", &connection, &memory)) return NULL;
    if (self->link.socket) return PyErr_BadArgument(), NULL;
    if (link_attach(&link, connection, 0)) return NULL;
    if (link.out && arena_open(&self->arena, memory)) return link_detach(&link), NULL;
    self->link = link, self->broken = 0;
    Py_RETURN_NONE;
}

/* detach() lets go of the link, unless it is in use. What has not gone whole waits for the next. */
static PyObject *detach(Outbox *self, PyObject *Py_UNUSED(args)) {
    if (self->busy) Py_RETURN_FALSE;
    link_detach(&self->link), arena_close(&self->arena);
    while (self->first && self->first->cancelled) drop_first(self);
    if (self->first) self->first->position = 0, self->first->transfer = (Transfer){0}, self->first->was_tried = 0;
    if (self->first_copy) {
        self->last_copy->next = self->first;
        self->first = self->first_copy, self->last = self->last ? self->last : self->last_copy;
        self->first_copy = self->last_copy = NULL, self->copied_bytes = 0;
    }
    Py_RETURN_TRUE;
}

/* cancel() gives up every message that is queued. */
static PyObject *cancel(Outbox *self, PyObject *Py_UNUSED(args)) {
    for (Message *message = self->first; message; message = message->next) message->cancelled = 1;
    while (self->first_copy) drop_first_copy(self);
    Py_RETURN_NONE;
}

static PyObject *get_pending(Outbox *self, void *Py_UNUSED(closure)) { return PyBool_FromLong(self->first != NULL); }

static int traverse(Outbox *self, visitproc visit, void *arg) {
    Py_VISIT(self->waiter);
    return 0;
}

static void dealloc(Outbox *self) {
    PyObject_GC_UnTrack(self);
    while (self->first) drop_first(self);
    while (self->first_copy) drop_first_copy(self);
    link_detach(&self->link), arena_close(&self->arena);
    Py_XDECREF(self->waiter);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject MessageType = {
    TYPE("Message", Message),
    .tp_dealloc = (destructor)free_message,
    .tp_members = (PyMemberDef[]){MEMBER(Message, sent, T_BOOL, READONLY), MEMBER(Message, cancelled, T_BOOL, 0),
                                  {"tag", T_LONGLONG, offsetof(Message, envelope.tag), READONLY, NULL}, {0}},
};

PyTypeObject OutboxType = {
    TYPE("Outbox", Outbox),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)dealloc,
    .tp_traverse = (traverseproc)traverse,
    .tp_methods = (PyMethodDef[]){METHOD("send", send_now, METH_FASTCALL), METHOD("post", post, METH_VARARGS),
                                  METHOD("flush", flush, METH_NOARGS), METHOD("attach", attach, METH_VARARGS),
                                  METHOD("detach", detach, METH_NOARGS), METHOD("cancel", cancel, METH_NOARGS), {0}},
    .tp_getset = (PyGetSetDef[]){{"pending", (getter)get_pending, NULL, NULL, NULL}, {0}},
    .tp_members = (PyMemberDef[]){MEMBER(Outbox, waiter, T_OBJECT, 0), MEMBER(Outbox, busy, T_BOOL, READONLY),
                                  MEMBER(Outbox, waited_ns, T_LONGLONG, READONLY),
                                  MEMBER(Outbox, keeps_copies, T_BOOL, 0), MEMBER(Outbox, relayed_bytes, T_PYSSIZET, 0),
                                  {"nbytes", T_ULONGLONG, offsetof(Outbox, link.bytes_sent), READONLY, NULL}, {0}},
};
