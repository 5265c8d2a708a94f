/* Makes a row of a packed window, as `Rows` in steps/row_packing.py does. _packed_rows.pyi has the interface. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    int64_t start, size;
} Piece;

static PyObject *names[2];

static int is_vector(PyObject *value) {
    return PyArray_CheckExact(value) && PyArray_NDIM((PyArrayObject *)value) == 1 &&
           PyArray_IS_C_CONTIGUOUS((PyArrayObject *)value);
}

/* The row owns it, and this returns its bytes. */
static char *add_array(PyObject *row, PyObject *name, PyArray_Descr *dtype, npy_intp length) {
    PyObject *array = PyArray_SimpleNewFromDescr(1, &length, dtype);
    int failed = !array || PyDict_SetItem(row, name, array);
    Py_XDECREF(array);
    return failed ? NULL : PyArray_BYTES((PyArrayObject *)array);
}

static int add_field(PyObject *row, PyObject *field, const Piece *pieces, Py_ssize_t count, npy_intp length) {
    PyObject *name, *values, *padding;
    if (!PyArg_ParseTuple(field, "OOS", &name, &values, &padding)) return -1;
    PyArrayObject *column = (PyArrayObject *)values;
    if (!is_vector(values) || !PyArray_ISNUMBER(column) || PyBytes_GET_SIZE(padding) != PyArray_ITEMSIZE(column)) {
        PyErr_SetString(PyExc_ValueError, "a field is no vector of numbers with its padding");
        return -1;
    }
    npy_intp width = PyArray_ITEMSIZE(column);
    char *out = add_array(row, name, (PyArray_Descr *)Py_NewRef(PyArray_DESCR(column)), length);
    if (!out) return -1;
    char *end = out + length * width;
    for (const Piece *piece = pieces; piece < pieces + count; out += piece++->size * width) {
        if (piece->start < 0 || piece->start > PyArray_SIZE(column) - piece->size) {
            PyErr_SetString(PyExc_ValueError, "a piece lies outside its field");
            return -1;
        }
        memcpy(out, PyArray_BYTES(column) + piece->start * width, piece->size * width);
    }
    for (; out < end; out += width) memcpy(out, PyBytes_AS_STRING(padding), width);
    return 0;
}

/* In vectors, which -O2 would not use by itself. */
static void number(int32_t *positions, int32_t *segments, int32_t size, int32_t segment) {
    typedef int32_t Four __attribute__((vector_size(16)));
    Four counting = {0, 1, 2, 3}, same = {segment, segment, segment, segment};
    int32_t at = 0;
    for (; at <= size - 4; at += 4, counting += 4) {
        memcpy(positions + at, &counting, sizeof counting);
        memcpy(segments + at, &same, sizeof same);
    }
    for (; at < size; at++) positions[at] = at, segments[at] = segment;
}

static PyObject *row_of(PyObject *module, PyObject *arguments) {
    PyObject *fields, *table;
    Py_ssize_t first, stop, length;
    if (!PyArg_ParseTuple(arguments, "O!Onnn", &PyTuple_Type, &fields, &table, &first, &stop, &length)) return NULL;
    int fits = is_vector(table) && PyArray_TYPE((PyArrayObject *)table) == NPY_INT64 && 0 <= first && first <= stop &&
               stop <= PyArray_SIZE((PyArrayObject *)table) / 2 && 0 < length && length <= INT32_MAX;
    const Piece *pieces = fits ? (Piece *)PyArray_DATA((PyArrayObject *)table) + first : NULL;
    Py_ssize_t count = stop - first, room = length;
    for (Py_ssize_t at = 0; fits && at < count; room -= pieces[at++].size) {
        fits = 0 <= pieces[at].size && pieces[at].size <= room;
    }
    if (!fits) return PyErr_Format(PyExc_ValueError, "the pieces do not fit their row");

    PyObject *row = PyDict_New();
    int32_t *positions = NULL, *segments = NULL;
    int failed = !row;
    for (Py_ssize_t at = 0; !failed && at < PyTuple_GET_SIZE(fields); at++) {
        failed = add_field(row, PyTuple_GET_ITEM(fields, at), pieces, count, length);
    }
    if (!failed) positions = (int32_t *)add_array(row, names[0], PyArray_DescrFromType(NPY_INT32), length);
    if (positions) segments = (int32_t *)add_array(row, names[1], PyArray_DescrFromType(NPY_INT32), length);
    if (!segments) {
        Py_XDECREF(row);
        return NULL;
    }
    for (Py_ssize_t at = 0; at < count; positions += pieces[at].size, segments += pieces[at++].size) {
        number(positions, segments, (int32_t)pieces[at].size, (int32_t)at + 1);
    }
    memset(positions, 0, room * sizeof *positions);
    memset(segments, 0, room * sizeof *segments);
    return row;
}

static PyMethodDef functions[] = {{"row_of", row_of, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stoker_protocol._packed_rows", NULL, -1, functions};

PyMODINIT_FUNC PyInit__packed_rows(void) {
    import_array();
    names[0] = PyUnicode_InternFromString("positions");
    names[1] = PyUnicode_InternFromString("segments");
    return names[0] && names[1] ? PyModule_Create(&definition) : NULL;
}
