/* The loop of rows.py, compiled: checks each sample against a layout, and copies it into its row.
 *
 * It knows only the commonest case of each step. For all others it calls the step's `fallback`, so the rules
 * are written once, in Python. _rows.pyi describes the interface.
 */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum Kind { SEQUENCE, DICT, CONTAINER, ARRAY, SCALAR, OTHER, RAGGED };
enum Outcome { FAILED = -1, MISSED = 0, MATCHED = 1 };

/* A slot this large leaves the cache before anyone reads it, so its rows are written past the cache. That
 * spares reading each line before it is overwritten. */
#define STREAMED_SLOT (8 << 20)
#define STREAMED_ROW (16 << 10)

/* The references are borrowed from Writer.source. */
typedef struct {
    int kind;
    PyObject *cls;
    PyObject *detail; /* a container's keys, an array's shape */
    PyObject *fallback;
    PyArray_Descr *dtype; /* the column's */
    Py_ssize_t width;     /* bytes in a row; for a container, its number of children */
    char *column;         /* from the first row of the task */
    PyObject *values;     /* for OTHER; borrowed from Writer.others */
} Step;

typedef struct {
    PyObject_HEAD
    PyObject *source, *others;
    Py_buffer memory;
    Step *steps, *end;
    Py_ssize_t first, stop;
    Py_ssize_t free; /* where the room behind the columns starts */
    int streamed;
} Writer;

static void copy_row(const Writer *self, char *to, const char *from, Py_ssize_t size) {
#ifdef __SSE2__
    if (self->streamed && size >= STREAMED_ROW) {
        Py_ssize_t at = -(uintptr_t)to & 63;
        memcpy(to, from, at);
        for (; at + 64 <= size; at += 64)
            for (int i = 0; i < 64; i += 16)
                _mm_stream_si128((__m128i *)(to + at + i), _mm_loadu_si128((const __m128i *)(from + at + i)));
        _mm_sfence();
        to += at, from += at, size -= at;
    }
#endif
    memcpy(to, from, size);
}

static int has_shape(PyArrayObject *array, PyObject *shape) {
    return PyArray_NDIM(array) * (Py_ssize_t)sizeof(npy_intp) == PyBytes_GET_SIZE(shape) &&
           (!PyArray_NDIM(array) || !memcmp(PyArray_DIMS(array), PyBytes_AS_STRING(shape), PyBytes_GET_SIZE(shape)));
}

static int fits(const Step *step, PyObject *value) {
    return PyArray_CheckExact(value) && has_shape((PyArrayObject *)value, step->detail);
}

/* Of numbers in native order, as the column's are. */
static int is_plain(const Step *step, PyArrayObject *array) {
    return PyArray_TYPE(array) == step->dtype->type_num && step->cls != Py_None && PyArray_ISNOTSWAPPED(array);
}

static int put_scalar(PyObject *value, char *place) {
    int overflow = 0;
    if (PyBool_Check(value))
        *place = value == Py_True;
    else if (PyLong_CheckExact(value))
        *(npy_int64 *)place = PyLong_AsLongLongAndOverflow(value, &overflow);
    else if (PyFloat_CheckExact(value))
        *(double *)place = PyFloat_AS_DOUBLE(value);
    else
        PyArray_ScalarAsCtype(value, place);
    return overflow ? MISSED : MATCHED;
}

static int put_array(const Writer *self, const Step *step, PyArrayObject *array, char *place) {
    if (PyArray_IS_C_CONTIGUOUS(array) && is_plain(step, array)) {
        copy_row(self, place, PyArray_DATA(array), step->width);
        return MATCHED;
    }
    Py_INCREF(step->dtype);
    PyObject *row = PyArray_NewFromDescr(&PyArray_Type, step->dtype, PyArray_NDIM(array), PyArray_DIMS(array), NULL,
                                         place, NPY_ARRAY_WRITEABLE, NULL);
    int failed = !row || PyArray_CopyInto((PyArrayObject *)row, array) < 0;
    Py_XDECREF(row);
    return failed ? FAILED : MATCHED;
}

/* The array goes behind the columns, and its row says where that is and how long. `detail` has its other axes. */
static int put_ragged(Writer *self, const Step *step, PyObject *value, npy_int64 *place) {
    PyArrayObject *array = (PyArrayObject *)value;
    Py_ssize_t axes = PyBytes_GET_SIZE(step->detail);
    if (!PyArray_CheckExact(value) || !is_plain(step, array) || !PyArray_IS_C_CONTIGUOUS(array) ||
        (PyArray_NDIM(array) - 1) * (Py_ssize_t)sizeof(npy_intp) != axes ||
        memcmp(PyArray_DIMS(array) + 1, PyBytes_AS_STRING(step->detail), axes))
        return MISSED;
    Py_ssize_t size = PyArray_NBYTES(array);
    if (size > self->memory.len - self->free)
        return MISSED;
    memcpy((char *)self->memory.buf + self->free, PyArray_DATA(array), size);
    place[0] = self->free, place[1] = PyArray_DIM(array, 0);
    self->free += (size + 15) & ~(Py_ssize_t)15;
    return MATCHED;
}

static int put_leaf(Writer *self, const Step *step, PyObject *value, Py_ssize_t row) {
    char *place = step->kind == OTHER ? NULL : step->column + (row - self->first) * step->width;
    if (step->kind == SCALAR)
        return (PyObject *)Py_TYPE(value) == step->cls ? put_scalar(value, place) : MISSED;
    if (step->kind == RAGGED && PyArray_CheckExact(value))
        return put_ragged(self, step, value, (npy_int64 *)place);
    if (step->kind == ARRAY && fits(step, value) && is_plain(step, (PyArrayObject *)value))
        return put_array(self, step, (PyArrayObject *)value, place);
    if (step->kind == OTHER && (PyUnicode_CheckExact(value) || PyBytes_CheckExact(value) || value == Py_None))
        return PyList_Append(step->values, value) < 0 ? FAILED : MATCHED;

    PyObject *made = PyObject_CallOneArg(step->fallback, value);
    int outcome = !made ? FAILED : MISSED;
    if (made && made != Py_NotImplemented) {
        if (step->kind == OTHER)
            outcome = PyList_Append(step->values, made) < 0 ? FAILED : MATCHED;
        else if (step->kind == RAGGED)
            outcome = put_ragged(self, step, made, (npy_int64 *)place);
        else if (fits(step, made))
            outcome = put_array(self, step, (PyArrayObject *)made, place);
    }
    Py_XDECREF(made);
    return outcome;
}

static int put(Writer *self, const Step **next, PyObject *value, Py_ssize_t row);

/* A fallback may run the user's code, which may change any container: hence the references, and the sizes that
 * are read again for each child. */
static int put_child(Writer *self, const Step **next, PyObject *child, Py_ssize_t row) {
    Py_INCREF(child);
    int outcome = put(self, next, child, row);
    Py_DECREF(child);
    return outcome;
}

static int put_items(Writer *self, const Step **next, PyObject *items, Py_ssize_t count, Py_ssize_t row) {
    int outcome = (PyTuple_Check(items) || PyList_Check(items)) && Py_SIZE(items) == count;
    for (Py_ssize_t i = 0; outcome == MATCHED && i < count; i++)
        outcome = Py_SIZE(items) == count ? put_child(self, next, PySequence_Fast_GET_ITEM(items, i), row) : MISSED;
    return outcome;
}

static int put_values(Writer *self, const Step **next, PyObject *dict, PyObject *keys, Py_ssize_t row) {
    int outcome = PyDict_GET_SIZE(dict) == PyTuple_GET_SIZE(keys);
    PyObject *key, *value;
    for (Py_ssize_t i = 0, position = 0; outcome == MATCHED && i < PyTuple_GET_SIZE(keys); i++) {
        if (!PyDict_Next(dict, &position, &key, &value))
            return MISSED;
        Py_INCREF(key);
        Py_INCREF(value);
        outcome = PyObject_RichCompareBool(key, PyTuple_GET_ITEM(keys, i), Py_EQ);
        if (outcome == MATCHED)
            outcome = put(self, next, value, row);
        Py_DECREF(key);
        Py_DECREF(value);
    }
    return outcome;
}

static int put(Writer *self, const Step **next, PyObject *value, Py_ssize_t row) {
    if (*next == self->end)
        return MISSED;
    const Step *step = (*next)++;
    if (step->kind >= ARRAY)
        return put_leaf(self, step, value, row);
    if ((PyObject *)Py_TYPE(value) != step->cls)
        return MISSED;
    if (step->kind == SEQUENCE)
        return put_items(self, next, value, step->width, row);
    if (step->kind == DICT)
        return put_values(self, next, value, step->detail, row);
    PyObject *items = PyObject_CallOneArg(step->fallback, value);
    int outcome = items ? put_items(self, next, items, step->width, row) : FAILED;
    Py_XDECREF(items);
    return outcome;
}

static PyObject *fill(Writer *self, PyObject *args) {
    PyObject *get, *keys, *key, *result = NULL;
    Py_ssize_t row, word;
    Py_buffer note;
    if (!PyArg_ParseTuple(args, "OOnw*n", &get, &keys, &row, &note, &word))
        return NULL;
    int outcome = MATCHED;
    if (word < 0 || word >= note.len / 8)
        keys = PyErr_Format(PyExc_ValueError, "the note has no word %zd", word);
    else
        keys = PyObject_GetIter(keys);
    for (; keys && outcome == MATCHED && (key = PyIter_Next(keys)); row++) {
        ((volatile npy_int64 *)note.buf)[word] = row;
        PyObject *sample = row < self->first || row >= self->stop
                               ? PyErr_Format(PyExc_ValueError, "row %zd is not the task's", row)
                               : PyObject_CallOneArg(get, key);
        const Step *next = self->steps;
        outcome = sample ? put(self, &next, sample, row) : FAILED;
        if (outcome == MISSED)
            result = PyTuple_Pack(1, sample);
        Py_XDECREF(sample);
        Py_DECREF(key);
    }
    Py_XDECREF(keys);
    PyBuffer_Release(&note);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

/* `offset` is that of the next column. `skipped` rows of each column come before the task's. */
static int read_step(Writer *self, Step *step, PyObject *item, Py_ssize_t rows, Py_ssize_t skipped, Py_ssize_t *offset) {
    if (!PyTuple_Check(item) || PyTuple_GET_SIZE(item) != 6)
        return PyErr_SetString(PyExc_TypeError, "a step is a tuple of six"), -1;
    PyObject **fields = &PyTuple_GET_ITEM(item, 0);
    *step = (Step){PyLong_AsLong(fields[0]), fields[1], fields[2], fields[3], (PyArray_Descr *)fields[4],
                   PyLong_AsSsize_t(fields[5]), NULL, NULL};
    if (PyErr_Occurred())
        return -1;
    if (step->kind == OTHER) {
        step->values = PyList_New(0);
        int failed = !step->values || PyList_Append(self->others, step->values) < 0;
        Py_XDECREF(step->values);
        return -failed;
    }
    if (step->kind < ARRAY)
        return 0;
    if (step->width < 0 || step->width > (self->memory.len - *offset) / rows)
        return PyErr_SetString(PyExc_ValueError, "the rows do not fit their slot"), -1;
    step->column = (char *)self->memory.buf + *offset + skipped * step->width;
    *offset += (rows * step->width + 63) & ~(Py_ssize_t)63; /* messages.ALIGNMENT */
    return 0;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Writer *self = (Writer *)type->tp_alloc(type, 0);
    PyObject *source;
    Py_ssize_t rows, skipped, offset = 0;
    if (!self || !PyArg_ParseTuple(args, "O!w*nnnn", &PyTuple_Type, &source, &self->memory, &rows, &skipped,
                                   &self->first, &self->stop))
        goto failed;
    self->source = Py_NewRef(source);
    if (skipped < 0 || self->first < 0 || self->stop <= self->first || self->stop - self->first > rows - skipped) {
        PyErr_SetString(PyExc_ValueError, "the task's rows are not among the slot's");
        goto failed;
    }
    if (!(self->others = PyList_New(0)) || !(self->steps = PyMem_New(Step, PyTuple_GET_SIZE(source)))) {
        PyErr_NoMemory();
        goto failed;
    }
    self->end = self->steps + PyTuple_GET_SIZE(source);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(source); i++)
        if (read_step(self, self->steps + i, PyTuple_GET_ITEM(source, i), rows, skipped, &offset) < 0)
            goto failed;
    self->free = offset;
    self->streamed = offset >= STREAMED_SLOT;
    return (PyObject *)self;
failed:
    Py_XDECREF(self);
    return NULL;
}

static void destroy(Writer *self) {
    PyBuffer_Release(&self->memory);
    PyMem_Free(self->steps);
    Py_XDECREF(self->source);
    Py_XDECREF(self->others);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *others(Writer *self, PyObject *nothing) {
    return PyList_GetSlice(self->others, 0, PY_SSIZE_T_MAX);
}

static PyMethodDef methods[] = {
    {"fill", (PyCFunction)fill, METH_VARARGS, NULL},
    {"others", (PyCFunction)others, METH_NOARGS, NULL},
    {NULL},
};

static PyTypeObject writer_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "stoker_worker._rows.Writer",
    .tp_basicsize = sizeof(Writer),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_methods = methods,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "stoker_worker._rows", .m_size = -1};

PyMODINIT_FUNC PyInit__rows(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &writer_type) < 0)
        Py_CLEAR(module);
    return module;
}
