/* The walk over a value's containers, which every use of a nested value goes through. */
#include "tree.h"

static int is_container(int node) { return node >= N_LIST && node <= N_ORDERED; }

int mix_text(uint64_t *hash, PyObject *text) {
    Py_ssize_t length;
    const char *bytes = PyUnicode_AsUTF8AndSize(text, &length);
    if (!bytes) return -1;
    uint64_t word;
    *hash = mix(*hash, (uint64_t)length);
    for (; length >= 8; bytes += 8, length -= 8) memcpy(&word, bytes, 8), *hash = mix(*hash, word);
    for (word = 0; length; length--) word = word << 8 | (unsigned char)bytes[length - 1];
    *hash = mix(*hash, word);
    return 0;
}

/* Tasks match keys by how they print, since a key may be any object. */
static int mix_key(uint64_t *hash, PyObject *key) {
    if (PyUnicode_Check(key) && Py_TYPE(key)->tp_repr == PyUnicode_Type.tp_repr && PyUnicode_IS_ASCII(key)) return mix_text(hash, key);
    PyObject *text = PyObject_Repr(key);
    *hash = mix(*hash, N_OTHER);
    int failed = !text || mix_text(hash, text);
    Py_XDECREF(text);
    return -failed;
}

/* Gives the value's node, and in `plain` the built-in object or the array that stands for it. */
static int classify(Walk *walk, PyObject *value, PyObject **plain) {
    PyTypeObject *type = Py_TYPE(value);
    int node = -1, purpose = walk->purpose;
    if (type == &PyArray_Type) {
        if (purpose == CONTAINERS || element_of(PyArray_DESCR((PyArrayObject *)value)) != OTHER_ELEMENT) node = N_NUMPY;
    } else if (type == &PyDict_Type) node = N_DICT;
    else if (type == &PyList_Type) node = N_LIST;
    else if (type == &PyTuple_Type) node = N_TUPLE;
    else if (type == &PyFloat_Type) node = N_FLOAT;
    else if (type == &PyLong_Type) node = N_INT;
    else if (type == &PyBool_Type) node = value == Py_True ? N_TRUE : N_FALSE;
    else if (type == &PyComplex_Type) node = N_COMPLEX;
    else if (purpose != REDUCING)
        node = value == Py_None ? N_NONE : type == &PyUnicode_Type ? N_STR : type == &PyBytes_Type ? N_BYTES : -1;
    if (node < 0 && walk->map && walk->leaves && walk->next < COUNT(Leaf, *walk->leaves) &&
        ITEMS(Leaf, *walk->leaves)[walk->next].object == value)
        node = N_OTHER;
    if (node >= 0) return *plain = Py_NewRef(value), node;
    if (is_tensor(value) && purpose == CONTAINERS) return *plain = Py_NewRef(value), N_OTHER;
    if ((*plain = tensor_as_array(value, 0)) || PyErr_Occurred()) return *plain ? N_TORCH : -1;
    PyObject *pair = PyObject_CallFunction(hooks.convert, "Oi", value, purpose);
    if (!pair) return -1;
    node = (int)PyLong_AsLong(PyTuple_GET_ITEM(pair, 0));
    *plain = Py_NewRef(PyTuple_GET_ITEM(pair, 1));
    Py_DECREF(pair);
    return node;
}

int count_bytes(size_t *total, size_t itemsize, int ndim, const npy_intp *shape, size_t *nbytes) {
    size_t extent = itemsize ? itemsize : 1;
    int empty = !itemsize;
    for (int axis = 0; axis < ndim; axis++) {
        empty |= !shape[axis];
        if (shape[axis] && __builtin_mul_overflow(extent, (size_t)shape[axis], &extent)) return refuse("size");
    }
    *nbytes = empty ? 0 : extent;
    return extent > MAX_VALUE_BYTES || (*total += *nbytes) > MAX_VALUE_BYTES ? refuse("size") : 0;
}

static int visit_leaf(Walk *walk, int node, PyObject *value, PyObject *plain, uint64_t hash, PyObject *out,
                      const Path *path) {
    if (walk->description && describe_leaf(walk, node, plain)) return -1;
    int is_array = node >= N_NUMPY && node <= N_SCALAR;
    if (walk->purpose != REDUCING && (!is_array || node == N_SCALAR)) return 0;
    Leaf *leaf = vector_add(walk->leaves, sizeof(Leaf));
    if (!leaf) return -1;
    *leaf = (Leaf){.object = value, .source = Py_NewRef(plain), .path = hash, .node = node};
    PyArrayObject *array = (PyArrayObject *)plain;
    if (is_array && count_bytes(&walk->nbytes, (size_t)PyArray_ITEMSIZE(array), PyArray_NDIM(array),
                                PyArray_DIMS(array), &leaf->nbytes))
        return -1;
    if (!out) return 0;
    if (!is_array || node == N_SCALAR) return refuse("number for out");
    PyArray_Descr *dtype = walk->widens && element_of(PyArray_DESCR(array)) <= U64 ? dtype_of(F64) : PyArray_DESCR(array);
    leaf->target = out_array(out, out == value ? plain : NULL, dtype, PyArray_NDIM(array), PyArray_DIMS(array), path);
    return leaf->target ? 0 : -1;
}

static PyObject *visit(Walk *, PyObject *value, uint64_t hash, PyObject *out, const Path *, int depth);

/* Puts what the walk gives for each entry of `plain` into `built`, if that is set. */
static int visit_entries(Walk *walk, PyObject *plain, uint64_t hash, PyObject *out, const Path *path, int depth,
                         PyObject *built) {
    PyObject *key, *entry;
    Py_ssize_t position = 0, left = PyDict_GET_SIZE(plain);
    PyObject *outs = out ? out_mapping(out, left) : NULL;
    int failed = out && !outs;
    while (!failed && left && PyDict_Next(plain, &position, &key, &entry)) {
        Py_INCREF(key), Py_INCREF(entry), left--;
        uint64_t inner = hash;
        if (walk->description) {
            walk->in_key++;
            PyObject *written = visit(walk, key, 0, NULL, NULL, depth);
            walk->in_key--;
            failed = !written;
            Py_XDECREF(written);
        } else if (walk->purpose == REDUCING) failed = mix_key(&inner, key);
        PyObject *place = outs && !failed ? out_entry(outs, key) : NULL;
        PyObject *part = failed || (outs && !place) ? NULL : visit(walk, entry, inner, place, &(Path){path, key, 0}, depth);
        failed = !part || (built && PyDict_SetItem(built, key, part));
        Py_XDECREF(part), Py_XDECREF(place), Py_DECREF(key), Py_DECREF(entry);
    }
    Py_XDECREF(outs);
    if (failed && !PyErr_Occurred()) refuse_out(out, Py_NewRef(plain), path);
    return failed ? -1 : left ? refuse("changed") : 0;
}

static int visit_items(Walk *walk, PyObject *plain, uint64_t hash, PyObject *out, const Path *path, int depth,
                       PyObject *built) {
    Py_ssize_t count = Py_SIZE(plain);
    PyObject *outs = out ? out_items(out, count, path) : NULL;
    int failed = out && !outs;
    for (Py_ssize_t i = 0; i < count && !failed; i++) {
        if ((failed = Py_SIZE(plain) != count && refuse("changed"))) break;
        PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(plain, i));
        PyObject *part = visit(walk, item, mix(hash, (uint64_t)i), outs ? PyTuple_GET_ITEM(outs, i) : NULL,
                               &(Path){path, NULL, i}, depth);
        failed = !part || (built && PyList_Append(built, part));
        Py_XDECREF(part), Py_DECREF(item);
    }
    Py_XDECREF(outs);
    return -failed;
}

static PyObject *visit_container(Walk *walk, int node, PyObject *value, PyObject *plain, uint64_t hash,
                                 PyObject *out, const Path *path, int depth) {
    int keyed = node >= N_DICT;
    Py_ssize_t count = keyed ? PyDict_GET_SIZE(plain) : Py_SIZE(plain);
    if (depth >= MAX_DEPTH) return refuse("depth"), NULL;
    if (walk->description && (put_number(walk->description, (uint64_t)node) || put_number(walk->description, (uint64_t)count)))
        return NULL;
    hash = mix(hash, keyed ? N_DICT : N_LIST);
    walk->structure += mix(hash, (uint64_t)count), walk->has_dict |= keyed;
    PyObject *built = !walk->map ? NULL : keyed ? PyDict_New() : PyList_New(0), *result;
    if ((walk->map && !built) || (keyed ? visit_entries : visit_items)(walk, plain, hash, out, path, depth + 1, built))
        result = NULL;
    else if (!built) result = Py_NewRef(Py_None);
    else if (walk->on_container) result = PyObject_CallOneArg(walk->on_container, built);
    else if (value != plain) result = PyObject_CallFunctionObjArgs(hooks.rebuild, value, built, NULL);
    else result = node == N_TUPLE ? PyList_AsTuple(built) : Py_NewRef(built);
    Py_XDECREF(built);
    return result;
}

static PyObject *visit(Walk *walk, PyObject *value, uint64_t hash, PyObject *out, const Path *path, int depth) {
    PyObject *plain, *result;
    int node = classify(walk, value, &plain);
    if (node < 0) return NULL;
    if (is_container(node)) result = visit_container(walk, node, value, plain, hash, out, path, depth);
    else if (walk->map) result = walk->map(walk, value);
    else result = visit_leaf(walk, node, value, plain, hash, out, path) ? NULL : Py_NewRef(Py_None);
    Py_DECREF(plain);
    return result;
}

PyObject *walk_value(Walk *walk, PyObject *value, PyObject *out) { return visit(walk, value, 0, out, NULL, 0); }

void free_leaves(Vector *leaves) {
    for (size_t i = 0; i < COUNT(Leaf, *leaves); i++) {
        Py_XDECREF(ITEMS(Leaf, *leaves)[i].source);
        Py_XDECREF(ITEMS(Leaf, *leaves)[i].target);
    }
    vector_free(leaves);
}

static PyObject *same_leaf(Walk *Py_UNUSED(walk), PyObject *leaf) { return Py_NewRef(leaf); }
static PyObject *call_on_leaf(Walk *walk, PyObject *leaf) { return PyObject_CallOneArg(walk->context, leaf); }

PyObject *copy_containers(PyObject *value) {
    return walk_value(&(Walk){.purpose = CONTAINERS, .map = same_leaf}, value, NULL);
}

/* tree_map(value, on_leaf[, on_container]) */
PyObject *tree_map(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *value;
    Walk walk = {.purpose = CONTAINERS, .map = call_on_leaf};
    if (!PyArg_ParseTuple(args, "OO|O", &value, &walk.context, &walk.on_container)) return NULL;
    return walk_value(&walk, value, NULL);
}

/* describe(value) gives the description and the arrays. */
PyObject *tree_describe(PyObject *Py_UNUSED(module), PyObject *value) {
    Vector leaves = {0}, description = {0};
    PyObject *walked = walk_value(&(Walk){.purpose = MOVING, .leaves = &leaves, .description = &description}, value, NULL);
    PyObject *arrays = walked ? PyList_New((Py_ssize_t)COUNT(Leaf, leaves)) : NULL;
    for (size_t i = 0; arrays && i < COUNT(Leaf, leaves); i++)
        PyList_SET_ITEM(arrays, (Py_ssize_t)i, Py_NewRef(ITEMS(Leaf, leaves)[i].source));
    PyObject *pair = arrays ? Py_BuildValue("y#N", description.bytes, (Py_ssize_t)description.length, arrays) : NULL;
    Py_XDECREF(walked);
    free_leaves(&leaves), vector_free(&description);
    return pair;
}
