/* Inbox: the messages that one task has sent here, by tag, until they are claimed. */
#include "messages.h"

#define MESSAGE_OVERHEAD 512
#define BETWEEN_FRAMES_NS 200000 /* how long the messenger's thread waits for the rest of a message */
#define RECEIPT_NS 10000000      /* how long a receipt waits, so that one covers many messages */

typedef struct {
    PyObject_HEAD
    Link link;
    Transfer transfer, receipt;
    PyObject *partial, *queues, *fault;
    PyObject *waits; /* the peer's set of calls that wait for a message */
    Event *arrival;
    Block block; /* over `partial` */
    size_t position;
    unsigned long long number, unclaimed;
    int64_t waited_ns, receipt_due; /* 0 if none is owed */
    char busy, broken, attended;
} Inbox;

static Envelope *envelope_of(PyObject *message) { return PyArray_DATA((PyArrayObject *)message); }
static size_t length_of(PyObject *message) { return (size_t)PyArray_DIM((PyArrayObject *)message, 0); }

/* Needs no GIL. With no message begun, it only waits for the next frame's header. */
static int read_frames(Inbox *self, int64_t patience) {
    Backoff backoff = {0};
    for (int64_t until = now_ns() + TICK_NS; now_ns() < until;) {
        Slice slice = {&self->block, self->position, Py_MIN(self->block.length - self->position, frame_bytes(&self->link))};
        int status = self->partial ? link_receive(&self->link, &self->transfer, self->block.length, slice) : link_peek(&self->link, &self->transfer);
        if (status == DONE && self->partial) {
            self->transfer = (Transfer){0};
            if ((self->position += slice.length) < self->block.length) status = MOVED;
        }
        if (status == MOVED) backoff = (Backoff){0};
        else if (status != BLOCKED || !yield_within(&backoff, patience, self->partial ? self->block.length : 0, &self->waited_ns)) return status;
    }
    return MOVED;
}

static int without_gil(Inbox *self, int64_t patience) {
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = read_frames(self, patience);
    Py_END_ALLOW_THREADS
    return status;
}

static int fail(Inbox *self) {
    Py_XSETREF(self->fault, take_error());
    return BROKEN;
}

static void send_receipt(Inbox *self) {
    uint64_t count = self->receipt.frame.tag ? self->receipt.frame.tag : self->number; /* one that has begun must go on unchanged */
    int status = link_send(&self->link, &self->receipt, count, (Slice){0});
    if (status == BLOCKED || status == MOVED) return;
    self->receipt = (Transfer){0};
    if (count == self->number) self->receipt_due = 0;
}

static void owe_receipt(Inbox *self, int is_urgent) {
    if (self->link.out) atomic_store_explicit(&self->link.out->consumed, self->number, memory_order_relaxed);
    else if (is_urgent) self->receipt_due = 1;
    else if (!self->receipt_due) self->receipt_due = now_ns() + RECEIPT_NS;
}

/* Reads on. At DONE, `partial` is a whole message. `patience` is for a message that has not begun. */
static int read_message(Inbox *self, int64_t patience) {
    Link *link = &self->link;
    int status = MOVED;
    if (!self->partial) {
        for (Backoff backoff = {0}; (status = link_peek(link, &self->transfer)) == BLOCKED && patience && link->out && spin(&backoff);) continue;
        if (status == MOVED || (status == BLOCKED && patience)) status = without_gil(self, patience);
        if (status != DONE) return status;
        uint64_t length = self->transfer.frame.tag;
        if (length < sizeof(Envelope) || length > 2 * MAX_VALUE_BYTES) return refuse("garbled"), fail(self);
        if (!(self->partial = make_array(dtype_of(U8), 1, &(npy_intp){(npy_intp)length}, NULL, NULL))) return fail(self);
        block_over(&self->block, envelope_of(self->partial), length), self->position = 0;
        self->block.is_uncached = outgrows_cache(length);
        status = length > SHARED_FRAME_BYTES ? MOVED : link_receive(link, &self->transfer, length, (Slice){&self->block, 0, length});
        if (status == DONE) self->transfer = (Transfer){0};
    }
    if (status == MOVED || status == BLOCKED) status = without_gil(self, Py_MAX(patience, BETWEEN_FRAMES_NS));
    if (status == MISMATCH) return refuse("garbled"), fail(self);
    if (status == DONE && envelope_of(self->partial)->number < self->number) {
        Py_CLEAR(self->partial); /* it came over an earlier link too */
        return MOVED;
    }
    if (status == DONE && envelope_of(self->partial)->number != self->number++) return refuse("lost messages"), fail(self);
    if (status == DONE) owe_receipt(self, self->block.length > MOST_COPIED_BYTES);
    if (status == DONE && self->receipt_due && now_ns() >= self->receipt_due) send_receipt(self);
    return status;
}

/* Puts the whole message in its tag's queue. */
static int keep(Inbox *self) {
    PyObject *message = self->partial, *tag = PyLong_FromLongLong(envelope_of(message)->tag);
    PyObject *queue = tag ? Py_XNewRef(PyDict_GetItem(self->queues, tag)) : NULL;
    if (tag && !queue) queue = PyObject_CallNoArgs(hooks.deque);
    PyObject *added = queue ? PyObject_CallMethod(queue, "append", "(O)", message) : NULL;
    int failed = !added || PyDict_SetItem(self->queues, tag, queue);
    self->unclaimed += length_of(message) + MESSAGE_OVERHEAD, self->partial = NULL;
    Py_XDECREF(added), Py_XDECREF(queue), Py_XDECREF(tag), Py_DECREF(message);
    event_set(self->arrival);
    return failed ? fail(self) : DONE;
}

/* Keeps messages while less than `limit` is unclaimed, or until one with the tag is whole. */
static int read_messages(Inbox *self, const int64_t *tag, int64_t patience, unsigned long long limit) {
    int status = self->broken ? BROKEN : self->busy || !self->link.socket ? BLOCKED : DONE;
    if (status != DONE) return status;
    self->busy = 1;
    for (int count = 0; status == DONE; status = ++count < 4096 ? status : MOVED) {
        if (!self->partial && self->unclaimed >= limit) status = DECLINED;
        else if ((status = read_message(self, patience)) == DONE && tag && envelope_of(self->partial)->tag == *tag) break;
        else if (status == DONE) status = keep(self);
        if (status != DONE) break;
    }
    self->busy = 0, self->broken = status == BROKEN;
    return status;
}

typedef struct {
    PyObject *message;
    size_t position;
} Body;

static PyObject *array_in_message(Reader *reader, int node, PyArray_Descr *dtype, int ndim, npy_intp *shape, size_t nbytes,
                                  PyArrayObject *Py_UNUSED(target)) {
    Body *body = reader->context;
    if (body->position + nbytes > length_of(body->message)) return refuse("garbled"), NULL;
    char *data = (char *)envelope_of(body->message) + body->position;
    body->position += padded(nbytes);
    return restore(node, make_array(dtype, ndim, shape, data, body->message));
}

/* Takes over the message. Its arrays stay where they are. */
static PyObject *open_message(PyObject *message) {
    Envelope *envelope = envelope_of(message);
    PyObject *value = NULL;
    if (envelope->description_length > length_of(message) - sizeof(Envelope)) refuse("garbled");
    else {
        const char *description = (char *)(envelope + 1);
        Body body = {message, sizeof(Envelope) + padded(envelope->description_length)};
        value = read_value(&(Reader){description, description + envelope->description_length, 0, array_in_message, &body}, NULL, NULL);
    }
    Py_DECREF(message);
    return value;
}

/* take(tag, missing, wait) gives the next value with the tag, or `missing`. With `wait` it reads the
 * link for a few milliseconds. TLS reads ahead, and could hide a message that another call waits for
 * from the messenger's poll, so an encrypted link is then left to that thread. */
static PyObject *take(Inbox *self, PyObject *const *args, Py_ssize_t count) {
    int64_t tag = count == 3 ? PyLong_AsLongLong(args[0]) : (PyErr_BadArgument(), -1);
    if (tag == -1 && PyErr_Occurred()) return NULL;
    PyObject *queue = PyDict_GET_SIZE(self->queues) ? Py_XNewRef(PyDict_GetItem(self->queues, args[0])) : NULL, *message;
    if (queue) {
        message = PyObject_CallMethod(queue, "popleft", NULL);
        if (message && !PyObject_Length(queue)) PyDict_DelItem(self->queues, args[0]);
        if (message) self->unclaimed -= length_of(message) + MESSAGE_OVERHEAD;
        Py_DECREF(queue);
        return message ? open_message(message) : NULL;
    }
    if (args[2] != Py_True || (self->link.tls && (!self->waits || PyObject_IsTrue(self->waits)))) return Py_NewRef(args[1]);
    self->attended = 1;
    if (read_messages(self, &tag, AWAKE_NS, ULLONG_MAX) != DONE) return Py_NewRef(args[1]);
    message = self->partial, self->partial = NULL;
    return open_message(message);
}

/* On the messenger's thread, drain(limit, wanted) keeps what has come, and gives the Status, which is
 * DECLINED at the limit. If a message is `wanted`, the sender's next one wakes that thread. */
static PyObject *drain(Inbox *self, PyObject *args) {
    unsigned long long limit;
    int wanted;
    if (!PyArg_ParseTuple(args, "Kp", &limit, &wanted)) return NULL;
    if (self->busy || !self->link.socket) return PyLong_FromLong(MOVED);
    if (self->link.out) link_clear(&self->link);
    if (wanted || self->partial) arm(&self->link);
    return PyLong_FromLong(read_messages(self, NULL, 0, limit));
}

/* On the messenger's thread, confirm(at_once) sends the receipt that is owed, if it is due. */
static PyObject *confirm(Inbox *self, PyObject *at_once) {
    if (self->busy || !self->receipt_due || (at_once != Py_True && now_ns() < self->receipt_due)) Py_RETURN_NONE;
    self->busy = 1;
    send_receipt(self);
    self->busy = 0;
    Py_RETURN_NONE;
}

/* attach(connection) goes on with the sender's next link or, with None, with none. A message that
 * was cut short is dropped. False if the link is in use. */
static PyObject *attach(Inbox *self, PyObject *connection) {
    if (self->busy) Py_RETURN_FALSE;
    link_detach(&self->link);
    Link link = self->link;
    Py_CLEAR(self->partial);
    self->transfer = self->receipt = (Transfer){0}, self->broken = 0, self->receipt_due = 0;
    if (connection != Py_None && link_attach(&link, connection, 0)) return NULL;
    self->link = link;
    if (link.socket && self->number && !self->fault) owe_receipt(self, 1); /* the last link may have swallowed it */
    Py_RETURN_TRUE;
}

/* Inbox(arrival), where that Event is set whenever a message has been kept. */
static PyObject *new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *arrival;
    Inbox *self = PyArg_ParseTuple(args, "O!", &EventType, &arrival) ? (Inbox *)type->tp_alloc(type, 0) : NULL;
    if (self) self->arrival = (Event *)Py_NewRef(arrival);
    if (self && !(self->queues = PyDict_New())) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *get_owes_receipt(Inbox *self, void *Py_UNUSED(closure)) { return PyBool_FromLong(self->receipt_due != 0); }
static PyObject *get_is_mid_message(Inbox *self, void *Py_UNUSED(closure)) { return PyBool_FromLong(self->partial != NULL); }

/* A fault's traceback may lead back to the inbox. */
static int traverse(Inbox *self, visitproc visit, void *arg) {
    Py_VISIT(self->fault);
    Py_VISIT(self->waits);
    return 0;
}

static void dealloc(Inbox *self) {
    PyObject_GC_UnTrack(self);
    link_detach(&self->link);
    Py_XDECREF(self->partial), Py_XDECREF(self->queues), Py_XDECREF(self->fault), Py_XDECREF(self->waits), Py_XDECREF(self->arrival);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject InboxType = {
    TYPE("Inbox", Inbox),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_new = new,
    .tp_traverse = (traverseproc)traverse,
    .tp_dealloc = (destructor)dealloc,
    .tp_methods = (PyMethodDef[]){METHOD("take", take, METH_FASTCALL), METHOD("drain", drain, METH_VARARGS), METHOD("attach", attach, METH_O),
                                  METHOD("confirm", confirm, METH_O), {0}},
    .tp_getset = (PyGetSetDef[]){{"owes_receipt", (getter)get_owes_receipt, NULL, NULL, NULL},
                                 {"is_mid_message", (getter)get_is_mid_message, NULL, NULL, NULL}, {0}},
    .tp_members = (PyMemberDef[]){MEMBER(Inbox, queues, T_OBJECT, READONLY), MEMBER(Inbox, fault, T_OBJECT, 0),
                                  MEMBER(Inbox, waits, T_OBJECT, 0),
                                  MEMBER(Inbox, busy, T_BOOL, READONLY), MEMBER(Inbox, attended, T_BOOL, 0),
                                  MEMBER(Inbox, waited_ns, T_LONGLONG, READONLY), MEMBER(Inbox, number, T_ULONGLONG, READONLY),
                                  {"nbytes", T_ULONGLONG, offsetof(Inbox, link.bytes_received), READONLY, NULL}, {0}},
};
