/* Engine: its life, its epochs and its links. submit.c has its queue. */
#include "engine.h"

/* Engine(position, wakeup_fd, arena) */
static PyObject *new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *state, *arena;
    int wakeup_fd;
    if (!PyArg_ParseTuple(args, "O!iO", &CommitStateType, &state, &wakeup_fd, &arena)) return NULL;
    Engine *self = (Engine *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->state = (CommitState *)Py_NewRef(state), self->shown = Py_NewRef(Py_None);
    self->progress.wakeup_fd = wakeup_fd, self->progress.attention = &self->state->attention;
    self->picks = PyList_New(CUSTOM);
    for (int kind = 0; self->picks && kind < CUSTOM; kind++) PyList_SET_ITEM(self->picks, kind, Py_NewRef(Py_None));
    if (!self->picks || !(self->changed = (Event *)PyObject_CallNoArgs((PyObject *)&EventType)) || !(self->work = (Event *)PyObject_CallNoArgs((PyObject *)&EventType)) ||
        (arena != Py_None && arena_open(&self->progress.arena, arena)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

void clear_programs(Engine *self) {
    for (int i = 0; i < CACHED_PROGRAMS; i++) Py_CLEAR(self->programs[i].program);
    self->program_count = 0;
}

static void forget_programs(Engine *self) {
    self->current = NULL;
    clear_programs(self);
}

/* enter(view, epoch, rank, size, routes, compile, shortcut_bytes, eager_bytes, salt)
 * begins an epoch. The earlier one's links go, with whatever is on its way. */
static PyObject *enter(Engine *self, PyObject *args) {
    PyObject *view, *routes, *compile;
    unsigned long long epoch;
    if (self->ended) return raise_ended(self);
    if (!PyArg_ParseTuple(args, "OKiiO!OnnK", &view, &epoch, &self->rank, &self->size, &PyDict_Type, &routes, &compile,
                          &self->shortcut_bytes, &self->eager_bytes, &self->salt))
        return NULL;
    forget_programs(self);
    Py_XSETREF(self->view, Py_NewRef(view));
    Py_XSETREF(self->routes, Py_NewRef(routes));
    Py_XSETREF(self->compile, Py_NewRef(compile));
    self->epoch = epoch;
    return progress_reset(&self->progress, self->size, epoch) ? NULL : Py_NewRef(Py_None);
}

static Link *link_to(Engine *self, PyObject *peer) {
    long rank = PyLong_AsLong(peer);
    if (self->ended) return raise_ended(self), NULL;
    if (rank < 0 || rank >= self->progress.link_count) return PyErr_SetString(PyExc_ValueError, "there is no such peer"), NULL;
    return &self->progress.links[rank];
}

/* attach(peer, connection) */
static PyObject *attach(Engine *self, PyObject *args) {
    PyObject *peer, *connection;
    Link *link = PyArg_ParseTuple(args, "OO", &peer, &connection) ? link_to(self, peer) : NULL, made = {0};
    /* Attaching runs Python, during which another thread may close the engine. */
    if (!link || link_attach(&made, connection, self->epoch)) return NULL;
    if ((link = link_to(self, peer)) && (link->socket || (made.out && !self->progress.arena.shared))) link = NULL, PyErr_BadArgument();
    if (!link) return link_detach(&made), NULL;
    made.is_listed = link->is_listed, *link = made;
    Py_RETURN_NONE;
}

/* traffic() gives the bytes sent to each peer and received from it, in this epoch. */
static PyObject *traffic(Engine *self, PyObject *Py_UNUSED(args)) {
    PyObject *counts = PyDict_New();
    for (int peer = 0; counts && peer < self->progress.link_count; peer++) {
        const Link *link = &self->progress.links[peer];
        if (!link->socket) continue;
        PyObject *pair = Py_BuildValue("KK", (unsigned long long)link->bytes_sent, (unsigned long long)link->bytes_received);
        PyObject *rank = PyLong_FromLong(peer);
        if (!pair || !rank || PyDict_SetItem(counts, rank, pair)) Py_CLEAR(counts);
        Py_XDECREF(pair), Py_XDECREF(rank);
    }
    return counts;
}

static PyObject *awaited(Engine *self, PyObject *Py_UNUSED(args)) {
    PyObject *peers = PyList_New(0);
    for (int i = 0; peers && i < self->progress.awaited_count; i++) {
        PyObject *peer = PyLong_FromLong(self->progress.awaited[i]);
        if (!peer || PyList_Append(peers, peer)) Py_CLEAR(peers);
        Py_XDECREF(peer);
    }
    return peers;
}

/* operation(...) takes what call() does, and makes a step of a call that Python runs. */
static PyObject *operation(Engine *self, PyObject *const *args, Py_ssize_t count) {
    Operation *op = operation_new(self, args, count);
    return op ? operation_exposed(op) : NULL;
}

/* After end(), lets go of the links. False if this thread is itself in the middle of using them. */
static PyObject *close_links(Engine *self, PyObject *Py_UNUSED(args)) {
    if (!self->ended || self->runner == PyThread_get_thread_ident()) Py_RETURN_FALSE;
    while (self->runner) {
        Py_BEGIN_ALLOW_THREADS
        nanosleep(&(struct timespec){0, 200000}, NULL);
        Py_END_ALLOW_THREADS
    }
    forget_programs(self);
    progress_free(&self->progress);
    Py_CLEAR(self->spare_staging);
    Py_CLEAR(self->spare_heads);
    Py_RETURN_TRUE;
}

/* In a forked child, where the parent's threads are gone and may have left a lock held. */
static PyObject *disown(Engine *self, PyObject *error) {
    self->owner = self->runner = 0, self->changed->sleepers = self->work->sleepers = 0;
    PyObject *watched = engine_end(self, error);
    for (Py_ssize_t i = 0; watched && i < PyList_GET_SIZE(watched); i++) ((Operation *)PyList_GET_ITEM(watched, i))->finished = 1;
    return watched;
}

static PyObject *get_runs_callback(Engine *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->in_callback && self->owner == PyThread_get_thread_ident());
}

static PyObject *get_first(Engine *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->first ? operation_exposed(self->first) : Py_None);
}

static int traverse(Engine *self, visitproc visit, void *arg) {
    PyObject *owned[] = {(PyObject *)self->state, self->dispatcher, self->compile, self->ended};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) Py_VISIT(owned[i]);
    return 0;
}

static void dealloc(Engine *self) {
    PyObject_GC_UnTrack(self);
    forget_programs(self);
    progress_free(&self->progress);
    PyObject *owned[] = {(PyObject *)self->state, self->dispatcher, self->compile, self->view, self->shown, self->routes, self->ended,
                         self->picks, self->spare_staging, self->spare_heads, (PyObject *)self->changed, (PyObject *)self->work};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) Py_XDECREF(owned[i]);
    Py_TYPE(self)->tp_free(self);
}

#define FIELD(name, type, flags) MEMBER(Engine, name, type, flags)

PyTypeObject EngineType = {
    TYPE("Engine", Engine),
    .tp_flags = Py_TPFLAGS_HAVE_GC,
    .tp_new = new,
    .tp_dealloc = (destructor)dealloc,
    .tp_traverse = (traverseproc)traverse,
    .tp_methods = (PyMethodDef[]){
        METHOD("call", engine_call, METH_FASTCALL), METHOD("start", engine_start, METH_FASTCALL),
        METHOD("operation", operation, METH_FASTCALL), METHOD("step", engine_step, METH_NOARGS),
        METHOD("settle", engine_settle, METH_VARARGS), METHOD("serve", engine_serve, METH_NOARGS),
        METHOD("drain", engine_drain, METH_NOARGS), METHOD("end", engine_end, METH_O), METHOD("disown", disown, METH_O),
        METHOD("close", close_links, METH_NOARGS), METHOD("enter", enter, METH_VARARGS), METHOD("attach", attach, METH_VARARGS),
        METHOD("traffic", traffic, METH_NOARGS), METHOD("awaited", awaited, METH_NOARGS), {0}},
    .tp_getset = (PyGetSetDef[]){{"first", (getter)get_first, NULL, NULL, NULL}, {"runs_callback", (getter)get_runs_callback, NULL, NULL, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        FIELD(dispatcher, T_OBJECT, 0), FIELD(shown, T_OBJECT, 0), FIELD(picks, T_OBJECT, READONLY), FIELD(ended, T_OBJECT, READONLY), FIELD(detour, T_BOOL, 0), FIELD(server, T_ULONG, READONLY),
        FIELD(owner, T_ULONG, READONLY), FIELD(in_callback, T_BOOL, READONLY), FIELD(begun, T_ULONG, READONLY),
        {"culprit", T_INT, offsetof(Engine, progress.culprit), READONLY, NULL},
        {"waited_ns", T_LONGLONG, offsetof(Engine, progress.waited_ns), READONLY, NULL}, {0}},
};
