/* collate.py's commonest padding, compiled. _padding.pyi describes the interface. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define STREAMED_BATCH (128 << 10)
#define WAYSIDE (32 << 10)

static int is_plain(PyObject *value) {
    PyArrayObject *array = (PyArrayObject *)value;
    return PyArray_CheckExact(value) && PyArray_NDIM(array) && PyTypeNum_ISNUMBER(PyArray_TYPE(array)) &&
           PyArray_ISNOTSWAPPED(array) && PyArray_IS_C_CONTIGUOUS(array);
}

/* Whether the value is like `model` without its first `skipped` axes, in all but its length. */
static int is_like(PyObject *value, PyArrayObject *model, int skipped) {
    PyArrayObject *array = (PyArrayObject *)value;
    return is_plain(value) && PyArray_TYPE(array) == PyArray_TYPE(model) &&
           PyArray_NDIM(array) == PyArray_NDIM(model) - skipped &&
           !memcmp(PyArray_DIMS(array) + 1, PyArray_DIMS(model) + skipped + 1,
                   (PyArray_NDIM(array) - 1) * sizeof(npy_intp));
}

static PyObject *measure(PyObject *module, PyObject *args) {
    PyObject *arrays;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &arrays))
        return NULL;
    if (!Py_SIZE(arrays) || !is_plain(PyTuple_GET_ITEM(arrays, 0)))
        Py_RETURN_NONE;
    PyArrayObject *first = (PyArrayObject *)PyTuple_GET_ITEM(arrays, 0);
    npy_intp longest = 0, shape[] = {Py_SIZE(arrays), PyArray_NDIM(first)};
    PyArrayObject *table = (PyArrayObject *)PyArray_SimpleNew(2, shape, NPY_INT64);
    for (npy_intp row = 0; table && row < shape[0]; row++) {
        PyObject *array = PyTuple_GET_ITEM(arrays, row);
        if (!is_like(array, first, 0) || PyArray_NDIM(first) != shape[1]) {
            Py_DECREF(table);
            Py_RETURN_NONE;
        }
        for (int axis = 0; axis < shape[1]; axis++)
            *(npy_int64 *)PyArray_GETPTR2(table, row, axis) = PyArray_DIM((PyArrayObject *)array, axis);
        longest = Py_MAX(longest, PyArray_DIM((PyArrayObject *)array, 0));
    }
    return table ? Py_BuildValue("Nn", table, longest) : NULL;
}

static void fill_row(char *place, npy_intp width, const char *data, npy_intp size, const char *blank, int left) {
    memcpy(left ? place + width - size : place, data, size);
    if (blank)
        memcpy(left ? place : place + size, blank, width - size);
    else
        memset(left ? place : place + size, 0, width - size);
}

/* Past the cache, from which a batch that is mostly padding would drive the source's own data. */
static void stream(char *to, const char *from, npy_intp size) {
#ifdef __SSE2__
    npy_intp at = Py_MIN((npy_intp)(-(uintptr_t)to & 63), size);
    memcpy(to, from, at);
    for (; at + 64 <= size; at += 64)
        for (int i = 0; i < 64; i += 16)
            _mm_stream_si128((__m128i *)(to + at + i), _mm_loadu_si128((const __m128i *)(from + at + i)));
    _mm_sfence();
    to += at, from += at, size -= at;
#endif
    memcpy(to, from, size);
}

static PyObject *pad_runs(PyObject *module, PyObject *args) {
    Py_buffer memory;
    PyArrayObject *runs, *out;
    const char *blank = NULL;
    Py_ssize_t blank_size = 0;
    int left = 0;
    if (!PyArg_ParseTuple(args, "y*O!O!z#p", &memory, &PyArray_Type, &runs, &PyArray_Type, &out, &blank, &blank_size, &left))
        return NULL;
    int fits = is_plain((PyObject *)out) && PyArray_ISWRITEABLE(out) && PyArray_NDIM(out) > 1 && PyArray_SIZE(out) &&
               is_plain((PyObject *)runs) && PyArray_TYPE(runs) == NPY_INT64 && PyArray_SIZE(runs) == 2 * PyArray_DIM(out, 0);
    npy_intp width = fits ? PyArray_NBYTES(out) / PyArray_DIM(out, 0) : 0, step = fits ? width / PyArray_DIM(out, 1) : 0;
    char wayside[WAYSIDE];
    npy_intp waiting = 0;
    int streamed = PyArray_NBYTES(out) >= STREAMED_BATCH && width <= WAYSIDE;
    for (npy_intp row = 0; fits && row < PyArray_DIM(out, 0); row++) {
        const npy_int64 *run = (npy_int64 *)PyArray_DATA(runs) + 2 * row;
        fits = run[0] >= 0 && run[1] >= 0 && run[1] <= PyArray_DIM(out, 1) && run[0] <= memory.len - run[1] * step &&
               (!blank || blank_size == width);
        char *place = PyArray_BYTES(out) + row * width;
        if (fits)
            fill_row(streamed ? wayside + waiting : place, width, (char *)memory.buf + run[0], run[1] * step, blank, left);
        if (fits && streamed && ((waiting += width) + width > WAYSIDE || row + 1 == PyArray_DIM(out, 0))) {
            stream(place + width - waiting, wayside, waiting);
            waiting = 0;
        }
    }
    PyBuffer_Release(&memory);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the arrays do not fit their rows");
}

static PyObject *pad_into(PyObject *module, PyObject *args) {
    PyObject *arrays;
    PyArrayObject *out;
    const char *blank = NULL;
    Py_ssize_t blank_size = 0;
    int left = 0;
    if (!PyArg_ParseTuple(args, "O!O!|z#p", &PyTuple_Type, &arrays, &PyArray_Type, &out, &blank, &blank_size, &left))
        return NULL;
    int fits = is_plain((PyObject *)out) && PyArray_ISWRITEABLE(out) && PyArray_DIM(out, 0) == Py_SIZE(arrays);
    for (Py_ssize_t row = 0; fits && row < Py_SIZE(arrays); row++) {
        PyArrayObject *array = (PyArrayObject *)PyTuple_GET_ITEM(arrays, row);
        npy_intp width = PyArray_NBYTES(out) / Py_SIZE(arrays);
        if ((fits = is_like((PyObject *)array, out, 1) && PyArray_NBYTES(array) <= width && (!blank || blank_size == width))) {
            fill_row(PyArray_BYTES(out) + row * width, width, PyArray_DATA(array), PyArray_NBYTES(array), blank, left);
        }
    }
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the arrays do not fit their rows");
}

static PyMethodDef functions[] = {
    {"measure", measure, METH_VARARGS, NULL},
    {"pad_into", pad_into, METH_VARARGS, NULL},
    {"pad_runs", pad_runs, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stoker_protocol._padding", NULL, -1, functions};

PyMODINIT_FUNC PyInit__padding(void) {
    import_array();
    return PyModule_Create(&definition);
}
