/* guarded: a decorator for a method that makes a collective call on its object's `_engine`.
 *
 * A signal handler can raise before a Python function's first line and after its last, where no
 * `try` reaches. This catches those too, so that no exception leaves a task one call behind. */
#include "engine.h"

#define CALL_ARGUMENTS 8

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *function, *attributes;
    /* For a method that only passes its arguments on to `_call`: their names there and their defaults,
     * the places of the positional ones, and how many of those it needs. */
    PyObject *names, *defaults;
    Py_ssize_t places[2], positional, required;
    PyObject *vote; /* for `sync`: the arguments of the vote of a task that has nothing to report */
} Guard;

static PyObject *call_name, *engine_name;

/* Puts the arguments in `_call`'s order. False leaves anything unusual to the method itself. */
static int arrange(Guard *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords, PyObject **arranged) {
    if (!self->names || count <= self->required || count > self->positional + 1) return 0;
    unsigned given = 0;
    memcpy(arranged, &PyTuple_GET_ITEM(self->defaults, 0), CALL_ARGUMENTS * sizeof *arranged);
    for (Py_ssize_t i = 1; i < count; i++) arranged[self->places[i - 1]] = args[i], given |= 1u << self->places[i - 1];
    for (Py_ssize_t i = 0, place; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        for (place = 1; place < CALL_ARGUMENTS && PyTuple_GET_ITEM(self->names, place) != PyTuple_GET_ITEM(keywords, i);) place++;
        if (place == CALL_ARGUMENTS || given >> place & 1) return 0;
        arranged[place] = args[count + i];
    }
    return 1;
}

static PyObject *pass_on(PyObject *object, PyObject *const *arranged) {
    PyObject *target = PyObject_GetAttr(object, call_name);
    PyObject *result = target ? PyObject_Vectorcall(target, arranged, CALL_ARGUMENTS, NULL) : NULL;
    return Py_XDECREF(target), result;
}

/* The group's engine, or NULL if the task has something to report. */
static Engine *quiet_engine(PyObject *group) {
    PyObject *engine = PyObject_GetAttr(group, engine_name);
    if (!engine) return PyErr_Clear(), NULL;
    CommitState *state = Py_IS_TYPE(engine, &EngineType) ? ((Engine *)engine)->state : NULL;
    if (state && state->is_steady && state->connected && !state->retiring && !state->has_pending) return (Engine *)engine;
    return Py_DECREF(engine), NULL;
}

/* If all vote as this task does, the safe point is over. Takes over the engine. */
static PyObject *vote(Guard *self, Engine *engine, PyObject *group, PyObject *state) {
    PyObject **arguments = &PyTuple_GET_ITEM(self->vote, 0), *votes = engine_call(engine, arguments, CALL_ARGUMENTS);
    int agrees = votes ? PyObject_RichCompareBool(votes, arguments[1], Py_EQ) : -1;
    PyObject *result = agrees < 0 ? NULL : agrees ? Py_NewRef(state) : PyObject_CallMethod(group, "_sync", "OO", state, votes);
    return Py_XDECREF(votes), Py_DECREF(engine), result;
}

static PyObject *call(Guard *self, PyObject *const *args, size_t count, PyObject *keywords) {
    PyObject *arranged[CALL_ARGUMENTS];
    /* The method's own frame would take a sixth of a small call, and half of a `sync`. */
    Engine *quiet = self->vote && PyVectorcall_NARGS(count) == 2 && !keywords ? quiet_engine(args[0]) : NULL;
    int skips = quiet || arrange(self, args, PyVectorcall_NARGS(count), keywords, arranged);
    PyObject *result = quiet   ? vote(self, quiet, args[0], args[1])
                       : skips ? pass_on(args[0], arranged)
                               : PyObject_Vectorcall(self->function, args, count, keywords);
    if (result || !PyVectorcall_NARGS(count)) return result;
    PyObject *error = take_error(), *traceback = PyException_GetTraceback(error);
    /* With no traceback the function never began: its arguments did not fit its signature. */
    int misfit = !skips && !traceback && PyErr_GivenExceptionMatches(error, PyExc_TypeError);
    PyObject *engine = misfit ? NULL : PyObject_GetAttr(args[0], engine_name);
    PyErr_Clear();
    raise_error(error);
    if (engine && Py_IS_TYPE(engine, &EngineType)) leave_unless_shared((Engine *)engine);
    Py_XDECREF(engine), Py_XDECREF(traceback);
    return NULL;
}

static PyObject *bind(PyObject *self, PyObject *object, PyObject *Py_UNUSED(type)) {
    return object && object != Py_None ? PyMethod_New(self, object) : Py_NewRef(self);
}

/* Guard(function[, names, defaults, places, required]), or Guard(function, vote=...) */
static PyObject *new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *KEYWORDS[] = {"", "", "", "", "", "vote", NULL};
    PyObject *function, *names = NULL, *defaults = NULL, *vote = NULL;
    const char *places = "";
    Py_ssize_t positional = 0, required = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|O!O!y#nO!", KEYWORDS, &function, &PyTuple_Type, &names, &PyTuple_Type, &defaults, &places,
                                     &positional, &required, &PyTuple_Type, &vote))
        return NULL;
    int fits = positional <= 2 && (!names || (defaults && Py_SIZE(names) == CALL_ARGUMENTS && Py_SIZE(defaults) == CALL_ARGUMENTS));
    for (Py_ssize_t i = 0; i < positional; i++) fits &= places[i] > 0 && places[i] < CALL_ARGUMENTS;
    if (!fits || (vote && Py_SIZE(vote) != CALL_ARGUMENTS)) return PyErr_BadArgument(), NULL;
    if (!call_name && !(call_name = PyUnicode_InternFromString("_call"))) return NULL;
    if (!engine_name && !(engine_name = PyUnicode_InternFromString("_engine"))) return NULL;
    Guard *self = (Guard *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->function = Py_NewRef(function), self->vote = Py_XNewRef(vote), self->vectorcall = (vectorcallfunc)call;
    self->names = Py_XNewRef(names), self->defaults = Py_XNewRef(defaults), self->positional = positional, self->required = required;
    for (Py_ssize_t i = 0; i < positional; i++) self->places[i] = places[i];
    return (PyObject *)self;
}

static void dealloc(Guard *self) {
    Py_XDECREF(self->function), Py_XDECREF(self->attributes), Py_XDECREF(self->names), Py_XDECREF(self->defaults), Py_XDECREF(self->vote);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject GuardType = {
    TYPE("Guard", Guard),
    .tp_flags = Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE,
    .tp_vectorcall_offset = offsetof(Guard, vectorcall),
    .tp_dictoffset = offsetof(Guard, attributes),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = bind,
    .tp_new = new,
    .tp_dealloc = (destructor)dealloc,
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict, NULL, NULL, NULL}, {0}},
};
