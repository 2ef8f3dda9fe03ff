/* Where a result waits. An input is never written before its call has committed. */
#include "engine.h"

void copy_bytes(char *to, const char *from, size_t length) {
    PyThreadState *thread = length > QUICK_BYTES ? PyEval_SaveThread() : NULL;
    if (length) copy_cached(to, from, length);
    if (thread) PyEval_RestoreThread(thread);
}

/* Moves the engine's spare buffer to the operation if it is large enough: a new one costs page faults. */
char *take_buffer(PyObject **held, PyObject **spare, size_t nbytes) {
    if (*spare && (size_t)PyArray_DIM((PyArrayObject *)*spare, 0) < nbytes) Py_CLEAR(*spare);
    PyObject *buffer = *spare ? *spare : make_array(dtype_of(U8), 1, &(npy_intp){(npy_intp)nbytes}, NULL, NULL);
    *spare = NULL;
    Py_XSETREF(*held, buffer);
    return buffer ? PyArray_DATA((PyArrayObject *)buffer) : NULL;
}

char *take_staging(Operation *op, size_t nbytes) {
    return nbytes <= sizeof op->storage.staging ? op->storage.staging : take_buffer(&op->staging, &op->engine->spare_staging, nbytes);
}

typedef struct {
    char *start, *end;
} Extent;

int note_input(Operation *op, PyArrayObject *array) {
    if (!array_bytes(array)) return 0;
    Extent *extent = vector_add(&op->extents, sizeof(Extent));
    if (!extent) return -1;
    *extent = (Extent){PyArray_BYTES(array), PyArray_BYTES(array) + PyArray_ITEMSIZE(array)};
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
        *(reach < 0 ? &extent->start : &extent->end) += reach;
    }
    return 0;
}

static int by_start(const void *a, const void *b) {
    const Extent *one = a, *other = b;
    return (one->start > other->start) - (one->start < other->start);
}

/* Whether the result can go straight into `target`, which must be contiguous and overlap no input. */
int can_write_early(Operation *op, PyArrayObject *target) {
    Extent *extents = ITEMS(Extent, op->extents);
    size_t count = COUNT(Extent, op->extents), low = 0;
    if (!PyArray_IS_C_CONTIGUOUS(target)) return 0;
    if (count > 1 && op->sorted_extents != count) {
        qsort(extents, op->sorted_extents = count, sizeof(Extent), by_start);
        for (size_t i = 1; i < count; i++) extents[i].end = Py_MAX(extents[i].end, extents[i - 1].end);
    }
    char *start = PyArray_BYTES(target), *end = start + array_bytes(target);
    for (size_t high = count, middle; low < high;) {
        if (extents[middle = (low + high) / 2].start < end) low = middle + 1;
        else high = middle;
    }
    return !low || extents[low - 1].end <= start;
}

/* Copies what has waited for the commit into `out`. */
int deliver(Operation *op) {
    for (Leaf *leaf = ITEMS(Leaf, op->leaves), *end = leaf + COUNT(Leaf, op->leaves); leaf < end; leaf++) {
        PyArrayObject *target = leaf->target;
        if (!target || !leaf->staged) continue;
        if (PyArray_IS_C_CONTIGUOUS(target)) {
            copy_bytes(PyArray_DATA(target), leaf->staged, leaf->nbytes);
            continue;
        }
        PyObject *staged = make_array(PyArray_DESCR(target), PyArray_NDIM(target), PyArray_DIMS(target), leaf->staged, NULL);
        int failed = !staged || PyArray_CopyInto(target, (PyArrayObject *)staged);
        Py_XDECREF(staged);
        if (failed) return -1;
    }
    return 0;
}
