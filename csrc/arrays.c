/* NumPy arrays as the leaves of a value, and the checks that `out` must pass. */
#include "tree.h"

static const int TYPE_NUMBERS[ELEMENTS] = {
    NPY_BOOL,   NPY_INT8, NPY_INT16, NPY_INT32,   NPY_INT64,   NPY_UINT8,     NPY_UINT16,     NPY_UINT32,
    NPY_UINT64, NPY_HALF, NPY_VOID,  NPY_FLOAT32, NPY_FLOAT64, NPY_COMPLEX64, NPY_COMPLEX128, NPY_INT64,
};

int classify_dtype(PyArray_Descr *dtype) {
    if ((PyObject *)dtype == hooks.bfloat16) return BF16;
    if (!PyArray_ISNBO(dtype->byteorder) || dtype->type_num >= NPY_NTYPES_LEGACY) return OTHER_ELEMENT;
    int size = (int)PyDataType_ELSIZE(dtype), step = size == 1 ? 0 : size == 2 ? 1 : size == 4 ? 2 : 3;
    switch (dtype->kind) {
    case 'b': return BOOL;
    case 'i': return I8 + step;
    case 'u': return U8 + step;
    case 'f': return size == 2 ? F16 : size == 4 ? F32 : size == 8 ? F64 : OTHER_ELEMENT;
    case 'c': return size == 8 ? C64 : size == 16 ? C128 : OTHER_ELEMENT;
    default: return OTHER_ELEMENT;
    }
}

PyArray_Descr *dtype_of(int element) {
    static PyArray_Descr *dtypes[ELEMENTS];
    if (element == BF16) return (PyArray_Descr *)hooks.bfloat16;
    return dtypes[element] ? dtypes[element] : (dtypes[element] = PyArray_DescrFromType(TYPE_NUMBERS[element]));
}

size_t element_bytes(int element) { return (size_t)PyDataType_ELSIZE(dtype_of(element)); }

static PyObject *array_over(PyArray_Descr *dtype, int ndim, const npy_intp *shape, const npy_intp *strides, char *data,
                            int flags, PyObject *owner) {
    Py_INCREF(dtype);
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, strides, data, data ? flags : 0, NULL);
    if (array && owner && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(owner))) Py_CLEAR(array);
    return array;
}

PyObject *make_array(PyArray_Descr *dtype, int ndim, const npy_intp *shape, char *data, PyObject *owner) {
    static char nothing[1];
    /* NumPy would widen strings of no width if it allocated them itself. */
    if (!data && !PyDataType_ELSIZE(dtype)) data = nothing;
    return array_over(dtype, ndim, shape, NULL, data, NPY_ARRAY_WRITEABLE, owner);
}

PyObject *row_of(PyArrayObject *array, npy_intp row) {
    return array_over(PyArray_DESCR(array), PyArray_NDIM(array) - 1, PyArray_DIMS(array) + 1, PyArray_STRIDES(array) + 1,
                      PyArray_BYTES(array) + row * PyArray_STRIDE(array, 0), PyArray_FLAGS(array) & NPY_ARRAY_WRITEABLE,
                      (PyObject *)array);
}

PyObject *restore(int node, PyObject *array) {
    if (!array || (node == N_NUMPY && !PyDataType_HASFIELDS(PyArray_DESCR((PyArrayObject *)array)))) return array;
    return PyObject_CallFunction(hooks.restore, "iN", node, array);
}

/* out */

/* Takes over `wanted`, which stands for the result at that place. */
PyObject *refuse_out(PyObject *out, PyObject *wanted, const Path *path) {
    PyObject *keys = wanted ? PyList_New(0) : NULL;
    for (; keys && path; path = path->parent) {
        PyObject *key = path->key ? Py_NewRef(path->key) : PyLong_FromSsize_t(path->index);
        if (!key || PyList_Insert(keys, 0, key)) Py_CLEAR(keys);
        Py_XDECREF(key);
    }
    if (keys) Py_XDECREF(PyObject_CallFunctionObjArgs(hooks.refuse_out, keys, out, wanted, NULL));
    Py_XDECREF(keys), Py_XDECREF(wanted);
    return NULL;
}

/* An array over the memory of `out`, or None. `converted` spares a second conversion. */
static PyObject *as_target(PyObject *out, PyObject *converted) {
    if (PyArray_CheckExact(out) && element_of(PyArray_DESCR((PyArrayObject *)out)) != OTHER_ELEMENT)
        return Py_NewRef(out);
    /* An array from `converted` is over the tensor's own memory unless Python has had to copy that. */
    int is_own = converted && is_tensor(out) && is_over_storage(converted);
    PyObject *array = is_own ? Py_NewRef(converted) : tensor_as_array(out, 0);
    if (array && note_tensor_write(out)) Py_CLEAR(array);
    if (array || PyErr_Occurred()) return array;
    return PyObject_CallFunctionObjArgs(hooks.as_target, out, converted ? converted : Py_None, NULL);
}

PyObject *out_items(PyObject *out, Py_ssize_t count, const Path *path) {
    int listed = PyList_Check(out) || PyTuple_Check(out);
    PyObject *found = listed ? PySequence_Tuple(out) : as_target(out, NULL), *rows;
    if (!found || (listed && PyTuple_GET_SIZE(found) == count)) return found;
    PyArrayObject *array = (PyArrayObject *)found;
    if (!PyArray_Check(found) || !PyArray_NDIM(array) || PyArray_DIM(array, 0) != count)
        rows = refuse_out(out, PyObject_CallFunction((PyObject *)&PyRange_Type, "n", count), path);
    else rows = PyTuple_New(count);
    for (Py_ssize_t i = 0; rows && i < count; i++) {
        PyObject *row = row_of(array, i);
        if (row) PyTuple_SET_ITEM(rows, i, row);
        else Py_CLEAR(rows);
    }
    Py_DECREF(found);
    return rows;
}

/* These two give NULL with no exception if `out` has other keys, which the caller explains. */
PyObject *out_mapping(PyObject *out, Py_ssize_t count) {
    PyObject *pair = PyDict_Check(out) ? NULL : PyObject_CallFunction(hooks.convert, "Oi", out, CONTAINERS);
    PyObject *plain = PyDict_Check(out) ? out : pair ? PyTuple_GET_ITEM(pair, 1) : NULL;
    plain = plain && PyDict_Check(plain) && PyDict_GET_SIZE(plain) == count ? Py_NewRef(plain) : NULL;
    Py_XDECREF(pair);
    return plain;
}

PyObject *out_entry(PyObject *out, PyObject *key) { return Py_XNewRef(PyDict_GetItemWithError(out, key)); }

static int is_expanded(PyArrayObject *array) {
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        if (PyArray_DIM(array, axis) > 1 && !PyArray_STRIDE(array, axis)) return array_bytes(array) > 0;
    return 0;
}

PyArrayObject *out_array(PyObject *out, PyObject *converted, PyArray_Descr *dtype, int ndim, const npy_intp *shape,
                         const Path *path) {
    PyObject *found = as_target(out, converted);
    PyArrayObject *array = (PyArrayObject *)found;
    if (!found) return NULL;
    if (PyArray_Check(found) && PyArray_NDIM(array) == ndim && PyArray_CompareLists(PyArray_DIMS(array), shape, ndim) &&
        (dtype == PyArray_DESCR(array) || PyArray_EquivTypes(dtype, PyArray_DESCR(array))) &&
        PyArray_ISWRITEABLE(array) && !is_expanded(array))
        return array;
    static const npy_intp still[NPY_MAXDIMS];
    PyObject *item = PyArray_ZEROS(1, &(npy_intp){PyDataType_ELSIZE(dtype) + 1}, NPY_UINT8, 0);
    refuse_out(out, item ? array_over(dtype, ndim, shape, still, PyArray_DATA((PyArrayObject *)item), 0, item) : NULL, path);
    Py_XDECREF(item);
    Py_DECREF(found);
    return NULL;
}

/* array_at(address, dtype, shape, owner) gives a contiguous array over memory that `owner` keeps. */
PyObject *array_at(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    npy_intp shape[NPY_MAXDIMS];
    if (count != 4 || !PyArray_DescrCheck(args[1]) || !PyTuple_Check(args[2]) || Py_SIZE(args[2]) > NPY_MAXDIMS) return PyErr_BadArgument(), NULL;
    for (Py_ssize_t axis = 0; axis < Py_SIZE(args[2]); axis++) shape[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(args[2], axis));
    char *data = PyLong_AsVoidPtr(args[0]);
    return PyErr_Occurred() ? NULL : make_array((PyArray_Descr *)args[1], (int)Py_SIZE(args[2]), shape, data, args[3]);
}
