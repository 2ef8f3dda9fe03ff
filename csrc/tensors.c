/* Ordinary torch tensors as arrays, with no Python in between. groupcomm/values/leaves.py takes the rest. */
#include "tree.h"

/* As much of DLPack's ABI, version 1, as is used here. One call of its table replaces six of torch's methods. */
#define DLPACK_CPU 1
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint32_t dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

typedef struct {
    uint32_t major, minor;
    void *earlier, *unused[3];
    int (*describe)(void *tensor, DLTensor *description);
} DLPackExchange;

static struct {
    PyObject *tensor, *parameter, *storage, *exchange, *dtypes, *note_write;
} torch;
static const DLPackExchange *exchange;

enum Question { DTYPE, IS_NEG, STORAGE, NBYTES, QUESTIONS };
static PyObject *names[QUESTIONS];

/* know_tensors(Tensor, Parameter, UntypedStorage, exchange, dtypes, note_write). `dtypes` may grow later.
 * `exchange` is the capsule of DLPack's table, or None on an older torch, whose tensors Python converts. */
PyObject *know_tensors(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    static const char *const TEXTS[QUESTIONS] = {"dtype", "is_neg", "untyped_storage", "nbytes"};
    if (count != sizeof torch / sizeof(PyObject *) || !PyDict_Check(args[4])) return PyErr_BadArgument(), NULL;
    for (int i = 0; i < QUESTIONS; i++)
        if (!names[i] && !(names[i] = PyUnicode_InternFromString(TEXTS[i]))) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) Py_XSETREF(((PyObject **)&torch)[i], Py_NewRef(args[i]));
    exchange = PyCapsule_IsValid(torch.exchange, "dlpack_exchange_api") ? PyCapsule_GetPointer(torch.exchange, "dlpack_exchange_api") : NULL;
    if (exchange && (exchange->major != 1 || !exchange->describe)) exchange = NULL;
    Py_RETURN_NONE;
}

int is_tensor(PyObject *value) { return (PyObject *)Py_TYPE(value) == torch.tensor || (PyObject *)Py_TYPE(value) == torch.parameter; }

int is_over_storage(PyObject *array) {
    PyObject *owner = PyArray_BASE((PyArrayObject *)array);
    return owner && (PyObject *)Py_TYPE(owner) == torch.storage;
}

static PyObject *call(PyObject *object, int question) { return PyObject_CallMethodNoArgs(object, names[question]); }

static int answers_no(PyObject *object, int question) {
    PyObject *answer = call(object, question);
    int is_no = answer && !PyObject_IsTrue(answer);
    return Py_XDECREF(answer), is_no;
}

/* Fills `shape`, and gives the address if the tensor is contiguous in host memory. */
static char *locate(PyObject *tensor, npy_intp *shape, int *ndim) {
    DLTensor found;
    if (exchange->describe(tensor, &found)) return PyErr_Clear(), NULL; /* a sparse one, for example */
    if (found.device_type != DLPACK_CPU || !found.data || found.ndim > NPY_MAXDIMS) return NULL;
    int64_t stride = 1;
    for (int axis = (*ndim = found.ndim) - 1; axis >= 0; stride *= shape[axis--])
        if ((shape[axis] = found.shape[axis]) != 1 && found.strides[axis] != stride) return NULL;
    return found.data + found.byte_offset;
}

/* The array keeps the storage, since the program may give the tensor another while a call is under way. */
PyObject *tensor_as_array(PyObject *tensor, int is_flat) {
    npy_intp shape[NPY_MAXDIMS];
    int ndim;
    if (!(exchange && is_tensor(tensor) && answers_no(tensor, IS_NEG))) return NULL;
    char *data = locate(tensor, shape, &ndim);
    PyObject *storage = data ? call(tensor, STORAGE) : NULL;
    /* FSDP frees a storage under its tensors. */
    PyObject *kind = storage && !answers_no(storage, NBYTES) && !PyErr_Occurred() ? PyObject_GetAttr(tensor, names[DTYPE]) : NULL;
    PyObject *dtype = kind ? PyDict_GetItemWithError(torch.dtypes, kind) : NULL, *array = NULL;
    if (dtype && is_flat) shape[0] = PyArray_MultiplyList(shape, ndim), ndim = 1;
    if (dtype && PyArray_DescrCheck(dtype)) array = make_array((PyArray_Descr *)dtype, ndim, shape, data, storage);
    Py_XDECREF(storage), Py_XDECREF(kind);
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
