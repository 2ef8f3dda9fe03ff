/* The task's half of the commit rule. Every call that meets no fault returns through here.
 * docs/protocol.md gives the rule, and protocol/task/commit_state.py the reports that rest on it. */
#include "engine.h"

/* From here on the control thread leaves a fence to this thread. One that came earlier may have
 * been answered already, with the promise that the task goes no further. */
int may_begin(CommitState *state) {
    state->in_call = 1;
    return !state->attention;
}

int end_call(CommitState *state) {
    state->in_call = 0;
    PyObject *answered = state->attention ? PyObject_CallMethod((PyObject *)state, "answer_if_idle", NULL) : Py_NewRef(Py_None);
    Py_XDECREF(answered);
    return answered ? 0 : -1;
}

/* A task that skips the closing round keeps its result, for any other that never gets it. */
static int keep_result(CommitState *state, Operation *op) {
    state->kept.length = state->kept_call = 0;
    for (Segment *segment = ITEMS(Segment, op->parts), *end = segment + COUNT(Segment, op->parts); segment < end; segment++) {
        if (!segment->nbytes) continue;
        char *place = vector_add(&state->kept, segment->nbytes);
        if (!place) return -1;
        memcpy(place, segment->result, segment->nbytes);
    }
    state->kept_call = state->returned + 1;
    return 0;
}

/* For a call whose result this task holds. Gives BLOCKED while the closing round has yet to run. */
int close_and_commit(Operation *op) {
    CommitState *state = op->engine->state;
    if (!op->has_shortcut && !op->is_closing) {
        op->is_closing = 1;
        return choose_program(op, BARRIER, 0, 0) || !new_blocks(op) ? FAILED : begin_pass(op, find_kernel(U8, OR));
    }
    if (op->has_shortcut && keep_result(state, op)) return FAILED;
    if (op->trial) note_copying_time(op);
    state->returned++, op->committed = 1;
    return DONE;
}

/* The verdict says that the call stands. `result` is what another task kept, if one did. */
PyObject *adopt_result(Operation *op, PyObject *result) {
    char *bytes;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(result, &bytes, &length)) return NULL;
    if (!op->has_shortcut || !length) Py_RETURN_NONE;
    if ((size_t)length != op->nbytes) return refuse("garbled"), NULL;
    for (Segment *segment = ITEMS(Segment, op->parts), *end = segment + COUNT(Segment, op->parts); segment < end; segment++)
        if (segment->nbytes) memcpy(segment->result, bytes, segment->nbytes), bytes += segment->nbytes;
    Py_RETURN_NONE;
}

static PyObject *get_kept(CommitState *self, void *Py_UNUSED(closure)) {
    return PyBytes_FromStringAndSize(self->kept.bytes, self->kept_call == self->returned ? (Py_ssize_t)self->kept.length : 0);
}

static void dealloc(CommitState *self) {
    vector_free(&self->kept);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject CommitStateType = {
    TYPE("Position", CommitState),
    .tp_flags = Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)dealloc,
    .tp_getset = (PyGetSetDef[]){{"kept", (getter)get_kept, NULL, NULL, NULL}, {0}},
    .tp_members = (PyMemberDef[]){MEMBER(CommitState, returned, T_ULONGLONG, 0), MEMBER(CommitState, attention, T_BOOL, 0),
                                  MEMBER(CommitState, in_call, T_BOOL, READONLY), MEMBER(CommitState, connected, T_BOOL, 0),
                                  MEMBER(CommitState, retiring, T_BOOL, 0), MEMBER(CommitState, has_pending, T_BOOL, 0),
                                  MEMBER(CommitState, is_steady, T_BOOL, 0), {0}},
};
