/* What all parts of the extension share: Python, NumPy, and the functions that Python supplies. */
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL groupcomm_numpy
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/ndarrayobject.h>

#include <pthread.h>
#include <stdint.h>
#include <string.h>

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}
#define MEMBER(Struct, name, type, flags) {#name, type, offsetof(Struct, name), flags, NULL}
#define TYPE(name, Struct) \
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "groupcomm._native." name, .tp_basicsize = sizeof(Struct)

/* Set from groupcomm/values/hooks.py, which says what each one is for. */
typedef struct {
    PyObject *convert, *restore, *rebuild, *as_target, *refuse_out, *refuse, *encode_dtype, *decode_dtype;
    PyObject *bfloat16, *is_shared, *ordered_dict, *deque;
} Hooks;
extern Hooks hooks;

/* Raises the error of a value that is past a limit or cannot be read. Returns -1. */
int refuse(const char *reason);

/* Takes the exception that is set, with its traceback, and the reverse. */
PyObject *take_error(void);
PyObject *raise_error(PyObject *error);

/* A growing run of bytes. It starts in storage that its owner provides. */
typedef struct {
    char *bytes;
    size_t length, capacity;
    int on_heap;
} Vector;

#define VECTOR_IN(storage) ((Vector){(char *)(storage), 0, sizeof(storage), 0})
#define ITEMS(Type, vector) ((Type *)(vector).bytes)
#define COUNT(Type, vector) ((vector).length / sizeof(Type))

int vector_grow(Vector *vector, size_t more);

/* Adds `length` bytes, and returns where they are, or NULL with MemoryError set. */
static inline void *vector_add(Vector *vector, size_t length) {
    if (length > vector->capacity - vector->length && vector_grow(vector, length)) return NULL;
    return vector->bytes + (vector->length += length) - length;
}

static inline void vector_free(Vector *vector) {
    if (vector->on_heap) free(vector->bytes);
    *vector = (Vector){0};
}

PyObject *have_items(PyObject *module, PyObject *args);

/* A counter that threads can wait on. No exception can leave it locked, unlike a Condition. */
typedef struct {
    PyObject_HEAD
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    unsigned long count;
    int sleepers;
} Event;

void event_set(Event *event);
/* Without the GIL, sleeps until the count is past `seen`. False if the time ran out. */
int event_sleep(Event *event, unsigned long seen, int64_t nanoseconds);

extern PyTypeObject EventType, GuardType, ProgramType, CommitStateType, OperationType, EngineType;
extern PyTypeObject InboxType, OutboxType, MessageType, TlsStreamType;
