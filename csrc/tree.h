/* Values: the one walk over nested containers, and the descriptions that travel with their arrays.
 * docs/protocol.md gives the format of a description. */
#pragma once
#include "native.h"

#include "kernels.h"

#define MAX_VALUE_BYTES ((size_t)1 << 40)
#define MAX_DESCRIPTION_BYTES ((size_t)4 << 30)
#define MAX_DEPTH 512
#define OTHER_ELEMENT 255

/* As `Node` in groupcomm/values/leaves.py. */
enum Node {
    N_NONE, N_FALSE, N_TRUE, N_INT, N_BIG_INT, N_FLOAT, N_COMPLEX, N_STR, N_BYTES,
    N_LIST, N_TUPLE, N_DICT, N_ORDERED, N_NUMPY, N_TORCH, N_JAX, N_SCALAR, N_OTHER,
};
/* What a walk is for, which decides the leaves that it accepts. */
enum Purpose { MOVING, REDUCING, CONTAINERS, ARRAYS };

typedef struct {
    PyObject *object;       /* as it was found; only compared, and so not owned */
    PyObject *source;       /* the leaf as an array or a plain number */
    PyArrayObject *target;  /* where the result goes */
    char *staged;           /* where the result waits for the commit, if not in the target */
    uint64_t path;          /* a hash of the keys and indexes that lead here */
    size_t nbytes;
    int node, element, segment;
} Leaf;

/* The way from the top of a value to a part of it, for error messages. */
typedef struct Path {
    const struct Path *parent;
    PyObject *key;
    Py_ssize_t index;
} Path;

typedef struct Walk Walk;
struct Walk {
    int purpose;
    Vector *leaves;      /* if set, collects the arrays, and in a reduction the numbers too */
    Vector *description; /* if set, the value is written here, but for its arrays' bytes */
    size_t nbytes;       /* of the arrays */
    uint64_t structure;  /* a hash of the containers, whatever the order of a dict's keys */
    int has_dict, in_key;
    int widens; /* the result of an array of integers is of float64 */
    /* If set, the walk returns the same containers around what this gives for each leaf. */
    PyObject *(*map)(Walk *walk, PyObject *leaf);
    PyObject *on_container; /* if set, it is called in place of rebuilding a container */
    void *context;
    size_t next; /* with `map` and `leaves`, the leaves are those of an earlier walk */
};

/* With `out`, each leaf also gets its target from the same place in `out`. */
PyObject *walk_value(Walk *walk, PyObject *value, PyObject *out);

typedef struct Reader Reader;
struct Reader {
    const char *at, *end;
    size_t nbytes; /* of the arrays so far */
    /* Returns the array for one leaf. It borrows `dtype`. `target` is the leaf's place in `out`. */
    PyObject *(*array)(Reader *reader, int node, PyArray_Descr *dtype, int ndim, npy_intp *shape, size_t nbytes,
                       PyArrayObject *target);
    void *context;
};

/* Reads a whole description. With `out`, it checks `out` against it in place of building a value. */
PyObject *read_value(Reader *reader, PyObject *out, const Path *path);

/* For `out` in the place of a list of `count` items: the list that it is, or that of its rows. */
PyObject *out_items(PyObject *out, Py_ssize_t count, const Path *path);
PyObject *out_mapping(PyObject *out, Py_ssize_t count);
PyObject *out_entry(PyObject *out, PyObject *key);
PyArrayObject *out_array(PyObject *out, PyObject *converted, PyArray_Descr *dtype, int ndim, const npy_intp *shape,
                         const Path *path);
PyObject *refuse_out(PyObject *out, PyObject *wanted, const Path *path);

int classify_dtype(PyArray_Descr *dtype);
/* The commonest type is told with no call, as a small reduction asks four times. */
static inline int element_of(PyArray_Descr *dtype) { return dtype->type_num == NPY_FLOAT32 && dtype->byteorder == '=' ? F32 : classify_dtype(dtype); }
PyArray_Descr *dtype_of(int element); /* borrowed */
size_t element_bytes(int element);
/* `array` as the kind of leaf that `node` names. Takes over the reference. */
PyObject *restore(int node, PyObject *array);
/* An array over memory of `owner`, or over new memory if `data` is NULL. */
PyObject *array_at(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *make_array(PyArray_Descr *dtype, int ndim, const npy_intp *shape, char *data, PyObject *owner);
PyObject *row_of(PyArrayObject *array, npy_intp row);
void free_leaves(Vector *leaves);

/* A tensor's memory as an array. NULL with no exception if Python must convert the value. */
PyObject *tensor_as_array(PyObject *value, int is_flat);
int is_over_storage(PyObject *array);
int is_tensor(PyObject *value);
int note_tensor_write(PyObject *tensor);
PyObject *know_tensors(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *flat_array(PyObject *module, PyObject *tensor);

int put_number(Vector *to, uint64_t number);
int get_number(Reader *reader, uint64_t *number);
int describe_leaf(Walk *walk, int node, PyObject *plain);

static inline uint64_t mix(uint64_t hash, uint64_t more) {
    hash = (hash ^ more) * 0x9e3779b97f4a7c15u + 1;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93u;
    return hash ^ hash >> 29;
}
int mix_text(uint64_t *hash, PyObject *text);

static inline size_t array_bytes(PyArrayObject *array) {
    size_t bytes = (size_t)PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) bytes *= (size_t)PyArray_DIM(array, axis);
    return bytes;
}

/* Adds an array to a value's size. An empty axis does not excuse the others. -1 past the limit. */
int count_bytes(size_t *total, size_t itemsize, int ndim, const npy_intp *shape, size_t *nbytes);

PyObject *copy_containers(PyObject *value);
PyObject *tree_map(PyObject *module, PyObject *args);
PyObject *tree_describe(PyObject *module, PyObject *value);
PyObject *tree_read(PyObject *module, PyObject *args);
