/* Whether many dicts are as they were. A training step asks that of its modules when they have left the cache. */
#include "native.h"

#define AHEAD 8

static int is_text(PyObject *key, PyObject *text) { return PyUnicode_Check(key) && PyUnicode_Check(text) && !PyUnicode_Compare(key, text); }

static int has_items(PyObject *dict, PyObject *const *items, Py_ssize_t count, PyObject *ignored) {
    PyObject *key, *value;
    if (2 * PyDict_GET_SIZE(dict) != count) return 0;
    for (Py_ssize_t position = 0; count && PyDict_Next(dict, &position, &key, &value); items += 2)
        if (key != items[0] || (value != items[1] && !is_text(key, ignored))) return 0;
    return 1;
}

/* have_items(dicts, items, ignored), as in groupcomm/reference/dicts.py. It compares addresses, and so reads few objects. */
PyObject *have_items(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *dicts, *items, *ignored;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyTuple_Type, &dicts, &PyTuple_Type, &items, &ignored)) return NULL;
    if (Py_SIZE(dicts) != Py_SIZE(items)) return PyErr_BadArgument(), NULL;
    for (Py_ssize_t i = 0; i < Py_SIZE(dicts); i++) {
        if (i + AHEAD < Py_SIZE(dicts)) __builtin_prefetch(PyTuple_GET_ITEM(dicts, i + AHEAD)), __builtin_prefetch(PyTuple_GET_ITEM(items, i + AHEAD));
        PyObject *dict = PyTuple_GET_ITEM(dicts, i), *own = PyTuple_GET_ITEM(items, i);
        if (!PyDict_Check(dict) || !PyTuple_Check(own) || !has_items(dict, &PyTuple_GET_ITEM(own, 0), Py_SIZE(own), ignored)) Py_RETURN_FALSE;
    }
    Py_RETURN_TRUE;
}
