/* groupcomm._native: the module, and the small things that its parts share. */
#define IMPORTS_NUMPY
#include "engine.h"

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

Hooks hooks;

int refuse(const char *reason) {
    Py_XDECREF(PyObject_CallFunction(hooks.refuse, "s", reason));
    return -1;
}

PyObject *take_error(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(type), Py_XDECREF(traceback);
    return error;
}

/* Takes over `error`, and returns NULL. */
PyObject *raise_error(PyObject *error) {
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, PyException_GetTraceback(error));
    return NULL;
}

int vector_grow(Vector *vector, size_t more) {
    size_t capacity = Py_MAX(2 * vector->capacity, vector->length + more);
    char *bytes = realloc(vector->on_heap ? vector->bytes : NULL, capacity);
    if (!bytes) return PyErr_Format(PyExc_MemoryError, "there is no memory for %zu bytes", capacity), -1;
    if (!vector->on_heap && vector->length) memcpy(bytes, vector->bytes, vector->length);
    *vector = (Vector){bytes, vector->length, capacity, 1};
    return 0;
}

/* set_hooks(...) takes the fields of Hooks, in order. */
static PyObject *set_hooks(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != sizeof hooks / sizeof(PyObject *)) return PyErr_BadArgument(), NULL;
    for (Py_ssize_t i = 0; i < count; i++) Py_XSETREF(((PyObject **)&hooks)[i], Py_NewRef(args[i]));
    Py_RETURN_NONE;
}

/* A Python that was built against an old C library, as conda's are, has no os.memfd_create. */
static PyObject *anonymous_file(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
#ifdef SYS_memfd_create
    long descriptor = syscall(SYS_memfd_create, "groupcomm", 1U /* MFD_CLOEXEC */);
    if (descriptor >= 0) return PyLong_FromLong(descriptor);
#else
    errno = ENOSYS;
#endif
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *count_sums_not_finite(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromUnsignedLongLong(sums_not_finite);
}

/* copy_past_cache(target, source) copies one contiguous buffer into another of its length. */
static PyObject *copy_buffer(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer target, source;
    if (!PyArg_ParseTuple(args, "w*y*", &target, &source)) return NULL;
    int fits = target.len == source.len;
    Py_BEGIN_ALLOW_THREADS
    if (fits) copy_past_cache(target.buf, source.buf, (size_t)source.len);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&target), PyBuffer_Release(&source);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the buffers' lengths differ");
}

#ifdef __GLIBC__
static void fail_unless_failed(int status, void *Py_UNUSED(argument)) {
    if (!(status & 0xff)) fflush(NULL), _exit(1);
}

/* fail_at_exit() turns an exit code of 0 into 1, and keeps any other. */
static PyObject *fail_at_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return on_exit(fail_unless_failed, NULL) ? PyErr_NoMemory() : Py_NewRef(Py_None);
}
#endif

static PyMethodDef functions[] = {
    METHOD("set_hooks", set_hooks, METH_FASTCALL), METHOD("memfd_create", anonymous_file, METH_NOARGS),
    METHOD("tree_map", tree_map, METH_VARARGS),    METHOD("describe", tree_describe, METH_O),
    METHOD("read", tree_read, METH_VARARGS),       METHOD("array_at", array_at, METH_FASTCALL),
    METHOD("count_sums_not_finite", count_sums_not_finite, METH_NOARGS),
    METHOD("know_tensors", know_tensors, METH_FASTCALL), METHOD("flat_array", flat_array, METH_O),
    METHOD("copy_past_cache", copy_buffer, METH_VARARGS), METHOD("have_items", have_items, METH_VARARGS),
#ifdef __GLIBC__
    METHOD("fail_at_exit", fail_at_exit, METH_NOARGS),
#endif
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "groupcomm._native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyTypeObject *types[] = {&EventType,  &GuardType, &ProgramType, &CommitStateType, &OperationType,
                             &EngineType, &InboxType, &OutboxType,  &MessageType, &TlsStreamType};
    import_array();
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof types / sizeof *types; i++)
        if (PyModule_AddType(module, types[i])) Py_CLEAR(module);
    return module;
}
