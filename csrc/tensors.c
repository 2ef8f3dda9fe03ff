/* Ordinary torch tensors as arrays, with no Python in between. groupcomm/values/leaves.py takes the rest. */
#include "tree.h"

static struct {
    PyObject *tensor, *parameter, *storage, *strided, *dtypes, *note_write;
} torch;

enum Question { IS_CPU, LAYOUT, DTYPE, SHAPE, IS_NEG, IS_CONTIGUOUS, STORAGE, NBYTES, DATA_PTR, QUESTIONS };
static PyObject *names[QUESTIONS];

/* know_tensors(Tensor, Parameter, UntypedStorage, strided, dtypes, note_write). `dtypes` may grow later. */
PyObject *know_tensors(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    static const char *const TEXTS[QUESTIONS] = {"is_cpu", "layout", "dtype", "shape", "is_neg", "is_contiguous", "untyped_storage", "nbytes", "data_ptr"};
    if (count != sizeof torch / sizeof(PyObject *) || !PyDict_Check(args[4])) return PyErr_BadArgument(), NULL;
    for (int i = 0; i < QUESTIONS; i++)
        if (!names[i] && !(names[i] = PyUnicode_InternFromString(TEXTS[i]))) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) Py_XSETREF(((PyObject **)&torch)[i], Py_NewRef(args[i]));
    Py_RETURN_NONE;
}

int is_tensor(PyObject *value) { return (PyObject *)Py_TYPE(value) == torch.tensor || (PyObject *)Py_TYPE(value) == torch.parameter; }

int is_over_storage(PyObject *array) {
    PyObject *owner = PyArray_BASE((PyArrayObject *)array);
    return owner && (PyObject *)Py_TYPE(owner) == torch.storage;
}

static PyObject *ask(PyObject *object, int question) {
    return question <= SHAPE ? PyObject_GetAttr(object, names[question]) : PyObject_CallMethodNoArgs(object, names[question]);
}

static int answers(PyObject *tensor, int question, PyObject *expected) {
    PyObject *answer = ask(tensor, question);
    Py_XDECREF(answer);
    return answer == expected;
}

/* The array keeps the storage, since the program may give the tensor another while a call is under way. */
static PyObject *array_over_storage(PyObject *tensor, PyArray_Descr *dtype, int ndim, npy_intp *shape) {
    PyObject *storage = ask(tensor, STORAGE), *size = storage ? ask(storage, NBYTES) : NULL;
    PyObject *address = size && PyObject_IsTrue(size) ? ask(tensor, DATA_PTR) : NULL;
    char *data = address ? PyLong_AsVoidPtr(address) : NULL;
    PyObject *array = data ? make_array(dtype, ndim, shape, data, storage) : NULL;
    Py_XDECREF(storage), Py_XDECREF(size), Py_XDECREF(address);
    return array;
}

PyObject *tensor_as_array(PyObject *tensor, int is_flat) {
    if (!(is_tensor(tensor) && answers(tensor, IS_CPU, Py_True) && answers(tensor, LAYOUT, torch.strided) &&
          answers(tensor, IS_NEG, Py_False) && answers(tensor, IS_CONTIGUOUS, Py_True)))
        return NULL;
    PyObject *kind = ask(tensor, DTYPE), *dtype = kind ? PyDict_GetItemWithError(torch.dtypes, kind) : NULL;
    PyObject *sizes = dtype && PyArray_DescrCheck(dtype) ? ask(tensor, SHAPE) : NULL, *array = NULL;
    if (sizes && PyTuple_Check(sizes) && Py_SIZE(sizes) <= NPY_MAXDIMS) {
        npy_intp shape[NPY_MAXDIMS];
        int ndim = (int)Py_SIZE(sizes);
        for (int axis = 0; axis < ndim; axis++) shape[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(sizes, axis));
        if (is_flat) shape[0] = PyArray_MultiplyList(shape, ndim), ndim = 1;
        if (!PyErr_Occurred()) array = array_over_storage(tensor, (PyArray_Descr *)dtype, ndim, shape);
    }
    Py_XDECREF(kind), Py_XDECREF(sizes);
    return array;
}

/* So that autograd refuses a backward pass that needed the tensor's earlier values. */
int note_tensor_write(PyObject *tensor) {
    PyObject *noted = PyObject_CallOneArg(torch.note_write, tensor);
    Py_XDECREF(noted);
    return noted ? 0 : -1;
}

/* flat_array(tensor) gives a flat array over an ordinary tensor's memory, or else None. */
PyObject *flat_array(PyObject *Py_UNUSED(module), PyObject *tensor) {
    PyObject *array = tensor_as_array(tensor, 1);
    return array || PyErr_Occurred() ? array : Py_NewRef(Py_None);
}
