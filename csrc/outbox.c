/* Outbox: the messages on their way to one task, in order.
 *
 * For a link to another machine, it keeps copies of the messages that may not have arrived, and
 * sends those again over the next link. The receiver drops the ones that it has. */
#include "messages.h"

#include <sys/ioctl.h>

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
    char was_written; /* a link has taken all of it, so its number is fixed */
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
    Message *first, *last, *first_kept, *last_kept;
    size_t kept_bytes;
    Transfer receipt;
    PyObject *waiter;
    unsigned long long written, confirmed; /* how many messages links have taken, and the receiver has read */
    int64_t waited_ns;
    char busy, broken, keeps_copies, is_relayed;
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
        arena_lease(&self->arena, link, transfer, offset);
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
        else if (!yield_within(&backoff, nudged ? patience : Py_MIN(patience, NUDGE_NS), message->block.length, &self->waited_ns)) {
            if (nudged++) return BLOCKED;
            if (self->link.out) link_wake(&self->link);
            backoff = (Backoff){0};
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

static void drop_first_kept(Outbox *self, char has_arrived) {
    Message *message = self->first_kept;
    if (!(self->first_kept = message->next)) self->last_kept = NULL;
    self->kept_bytes -= message->block.length, message->sent = has_arrived;
    Py_DECREF(message);
}

/* Memory is reused sooner if this does not wait for receipts. A relay's acknowledgement proves nothing,
 * and the kernel forgets what a broken link has not delivered. */
static void drop_acknowledged(Outbox *self) {
    int unacknowledged;
    struct pollfd trouble = {self->link.fd, 0, 0};
    if (!self->first_kept || self->is_relayed || ioctl(self->link.fd, TIOCOUTQ, &unacknowledged) || poll(&trouble, 1, 0)) return;
    while (self->first_kept && self->kept_bytes - self->first_kept->block.length >= (size_t)unacknowledged) drop_first_kept(self, 1);
}

/* NULL if the message is too large, or there is no room. */
static Message *copy_of(Message *message) {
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
        return NULL;
    }
    copy_from_slice(bytes, (Slice){&message->block, 0, length});
    block_over(&copy->block, bytes, length), copy->envelope = message->envelope, copy->is_copy = copy->was_written = 1;
    return copy;
}

/* Takes the first message, which has gone whole, off the queue. Without a copy, it is kept itself, and
 * counts as sent only once it has arrived. */
static void finish_first(Outbox *self) {
    Message *message = self->first, *kept = NULL;
    self->written += !message->was_written, message->was_written = 1;
    if (self->keeps_copies && message->envelope.number >= self->confirmed && (message->is_copy || !(kept = copy_of(message))))
        kept = (Message *)Py_NewRef(message);
    message->sent = kept != message;
    drop_first(self);
    if (!kept) return;
    kept->next = NULL, kept->position = 0, kept->was_tried = 0;
    *(self->last_kept ? &self->last_kept->next : &self->first_kept) = kept;
    self->last_kept = kept, self->kept_bytes += kept->block.length;
    if (self->kept_bytes > SHARED_FRAME_BYTES) drop_acknowledged(self);
}

static int send_first(Outbox *self, int64_t patience) {
    Message *message = self->first;
    if (!message->was_written) message->envelope.number = self->written;
    else if (!message->was_tried && message->envelope.number < self->confirmed) return DONE;
    message->was_tried = 1;
    int status = message->block.length <= SHARED_FRAME_BYTES ? send_frame(self, message) : MOVED;
    if (status == MOVED || status == BLOCKED) {
        Py_BEGIN_ALLOW_THREADS
        status = send_frames(self, message, patience);
        Py_END_ALLOW_THREADS
    }
    return status;
}

/* Sends what is queued, and gives the Status. A message that is cut short takes its link along. */
static int push(Outbox *self, int64_t patience) {
    int status = self->broken ? BROKEN : self->busy || !self->link.socket ? BLOCKED : DONE;
    if (status != DONE) return status;
    self->busy = 1;
    for (Message *message; status == DONE && (message = self->first);) {
        if (!message->cancelled && (status = send_first(self, patience)) == DONE) finish_first(self);
        else if (message->cancelled) {
            status = has_begun(message) ? BROKEN : DONE;
            drop_first(self);
        }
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

/* send(value, tag, timeout). What cannot be done at once is left to the messenger's thread. */
static PyObject *send_now(Outbox *self, PyObject *const *args, Py_ssize_t count) {
    Message *message = count == 3 ? enqueue(self, args[0], args[1]) : (PyErr_BadArgument(), NULL);
    if (!message) return NULL;
    push(self, AWAKE_NS);
    PyObject *result = message->sent ? Py_NewRef(Py_None) : PyObject_CallFunctionObjArgs(self->waiter, message, args[2], NULL);
    message->cancelled = !message->sent;
    Py_DECREF(message);
    return result;
}

/* post(value, tag) queues a message, sends what can go at once, and returns the message. */
static PyObject *post(Outbox *self, PyObject *args) {
    PyObject *value, *tag;
    Message *message = PyArg_ParseTuple(args, "OO", &value, &tag) ? enqueue(self, value, tag) : NULL;
    if (message && message == self->first) push(self, 0);
    return (PyObject *)message;
}

/* On the messenger's thread, flush() sends what it can, and gives the Status. */
static PyObject *flush(Outbox *self, PyObject *Py_UNUSED(args)) {
    if (self->busy || !self->link.socket) return PyLong_FromLong(MOVED);
    if (self->link.out) link_clear(&self->link);
    self->broken |= (char)self->link.hung_up;
    if (self->first) arm(&self->link);
    drop_acknowledged(self);
    return PyLong_FromLong(push(self, 0));
}

/* On the messenger's thread, read_receipts() updates `confirmed`. False if the link has ended. */
static PyObject *read_receipts(Outbox *self, PyObject *Py_UNUSED(args)) {
    Link *link = &self->link;
    if (self->busy || !link->socket) Py_RETURN_TRUE;
    int status = BLOCKED;
    uint64_t count = 0;
    self->busy = 1;
    if (link->out) link_clear(link), count = atomic_load(&link->in->consumed);
    else
        while ((status = link_peek(link, &self->receipt)) == DONE || status == MOVED)
            if (status == DONE) count = self->receipt.frame.tag, self->receipt = (Transfer){0};
    self->busy = 0, self->confirmed = Py_MAX(self->confirmed, Py_MIN(count, self->written));
    while (self->first_kept && self->first_kept->envelope.number < self->confirmed) drop_first_kept(self, 1);
    return PyBool_FromLong(status == BLOCKED && !link->hung_up);
}

/* attach(connection, arena) */
static PyObject *attach(Outbox *self, PyObject *args) {
    PyObject *connection, *memory;
    Link link = {.bytes_sent = self->link.bytes_sent};
    if (!PyArg_ParseTuple(args, "OO", &connection, &memory)) return NULL;
    if (self->link.socket) return PyErr_BadArgument(), NULL;
    if (link_attach(&link, connection, 0)) return NULL;
    if (link.out && arena_open(&self->arena, memory)) return link_detach(&link), NULL;
    self->link = link, self->broken = 0, self->receipt = (Transfer){0};
    Py_RETURN_NONE;
}

/* detach() lets go of the link, unless it is in use. What has not gone whole waits for the next. */
static PyObject *detach(Outbox *self, PyObject *Py_UNUSED(args)) {
    if (self->busy) Py_RETURN_FALSE;
    link_detach(&self->link), arena_close(&self->arena);
    while (self->first && self->first->cancelled) drop_first(self);
    if (self->first) self->first->position = 0, self->first->transfer = (Transfer){0}, self->first->was_tried = 0;
    if (self->first_kept) {
        self->last_kept->next = self->first;
        self->first = self->first_kept, self->last = self->last ? self->last : self->last_kept;
        self->first_kept = self->last_kept = NULL, self->kept_bytes = 0;
    }
    Py_RETURN_TRUE;
}

/* cancel(copies_too) gives up every message whose send has not ended, and perhaps those whose send has. */
static PyObject *cancel(Outbox *self, PyObject *copies_too) {
    for (Message *message = self->first; message; message = message->next) message->cancelled |= copies_too == Py_True || !message->is_copy;
    for (Message *message = self->first_kept; message; message = message->next) message->cancelled |= !message->is_copy;
    while (copies_too == Py_True && self->first_kept) drop_first_kept(self, 0);
    Py_RETURN_NONE;
}

static PyObject *get_pending(Outbox *self, void *Py_UNUSED(closure)) { return PyBool_FromLong(self->first != NULL); }

static PyObject *get_unwritten(Outbox *self, void *Py_UNUSED(closure)) {
    long count = 0;
    for (Message *message = self->first; message; message = message->next) count += !message->was_written && !message->cancelled;
    return PyLong_FromLong(count);
}

static int traverse(Outbox *self, visitproc visit, void *arg) {
    Py_VISIT(self->waiter);
    return 0;
}

static void dealloc(Outbox *self) {
    PyObject_GC_UnTrack(self);
    while (self->first) drop_first(self);
    while (self->first_kept) drop_first_kept(self, 0);
    link_detach(&self->link), arena_close(&self->arena);
    Py_XDECREF(self->waiter);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject MessageType = {
    TYPE("Message", Message),
    .tp_dealloc = (destructor)free_message,
    .tp_members = (PyMemberDef[]){MEMBER(Message, sent, T_BOOL, READONLY), MEMBER(Message, cancelled, T_BOOL, 0),
                                  MEMBER(Message, was_written, T_BOOL, READONLY),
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
                                  METHOD("detach", detach, METH_NOARGS), METHOD("cancel", cancel, METH_O),
                                  METHOD("read_receipts", read_receipts, METH_NOARGS), {0}},
    .tp_getset = (PyGetSetDef[]){{"pending", (getter)get_pending, NULL, NULL, NULL}, {"unwritten", (getter)get_unwritten, NULL, NULL, NULL}, {0}},
    .tp_members = (PyMemberDef[]){MEMBER(Outbox, waiter, T_OBJECT, 0), MEMBER(Outbox, busy, T_BOOL, READONLY),
                                  MEMBER(Outbox, waited_ns, T_LONGLONG, READONLY),
                                  MEMBER(Outbox, keeps_copies, T_BOOL, 0), MEMBER(Outbox, is_relayed, T_BOOL, 0),
                                  MEMBER(Outbox, written, T_ULONGLONG, READONLY), MEMBER(Outbox, confirmed, T_ULONGLONG, READONLY),
                                  {"nbytes", T_ULONGLONG, offsetof(Outbox, link.bytes_sent), READONLY, NULL}, {0}},
};
