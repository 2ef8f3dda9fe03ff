/* Program: one task's part in a collective, for any lengths. collectives/program.py compiles it. */
#include "progress.h"

static int check(Program *self) {
    int landings = 0;
    for (int i = 0; i < self->length; i++) {
        const Instruction *step = &self->code[i];
        if (step->step == ROUND) landings = 0, self->widest_round = Py_MAX(self->widest_round, step->count);
        else if (step->block < 0 || step->block >= self->block_count) return -1;
        else self->highest_peer = Py_MAX(self->highest_peer, step->peer);
        if (step->count < 0 || step->peer < 0 || i + step->count > self->length) return -1;
        if (step->step == REMOTE) landings++, self->landings = Py_MAX(self->landings, landings);
    }
    for (int i = 0; i < self->block_count; i++) self->has_scratch |= self->blocks[i].space == SCRATCH;
    return self->slice_bytes > 0 && self->shares > 0 && self->window > 0 ? 0 : -1;
}

/* Program(name, code, blocks, shares, slice_bytes, window, direct_bytes) */
static PyObject *new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *name, *code, *blocks;
    Program *self = (Program *)type->tp_alloc(type, 0);
    int parsed = self && PyArg_ParseTuple(args, "UO!O!inin", &name, &PyList_Type, &code, &PyList_Type, &blocks,
                                          &self->shares, &self->slice_bytes, &self->window, &self->direct_bytes);
    if (!parsed) return Py_XDECREF(self), NULL;
    self->name = Py_NewRef(name);
    self->length = (int)PyList_GET_SIZE(code), self->block_count = (int)PyList_GET_SIZE(blocks);
    self->code = calloc((size_t)self->length + 1, sizeof(Instruction));
    self->blocks = calloc((size_t)self->block_count + 1, sizeof(BlockName));
    if (!self->code || !self->blocks) return Py_DECREF(self), PyErr_NoMemory();
    for (Instruction *to = self->code; parsed && to < self->code + self->length; to++)
        parsed = PyArg_ParseTuple(PyList_GET_ITEM(code, to - self->code), "iiiid", &to->step, &to->block, &to->peer, &to->count, &to->scale);
    for (int i = 0; parsed && i < self->block_count; i++)
        parsed = PyArg_ParseTuple(PyList_GET_ITEM(blocks, i), "ii", &self->blocks[i].space, &self->blocks[i].key);
    if (parsed && !check(self)) return (PyObject *)self;
    if (parsed) PyErr_SetString(PyExc_ValueError, "the program is malformed");
    return Py_DECREF(self), NULL;
}

static void dealloc(Program *self) {
    Py_XDECREF(self->name);
    free(self->code), free(self->blocks);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject ProgramType = {
    TYPE("Program", Program),
    .tp_new = new,
    .tp_dealloc = (destructor)dealloc,
    .tp_members = (PyMemberDef[]){MEMBER(Program, name, T_OBJECT, READONLY), {0}},
};
