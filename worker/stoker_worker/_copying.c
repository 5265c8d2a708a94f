/* copying.py's commonest case, compiled. _copying.pyi describes the interface. */
#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <string.h>

/* All far below the limits of a sample, which are therefore left to Python. */
#define MOST_DEPTH 4
#define MOST_VALUES 1000
#define MOST_BYTES (256 << 10)

typedef struct {
    Py_ssize_t values, bytes;
} Count;

static int is_immutable(PyObject *value) {
    return PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || PyFloat_CheckExact(value) ||
           PyBytes_CheckExact(value) || PyBool_Check(value) || value == Py_None;
}

static PyObject *copy_array(PyArrayObject *array, Count *count) {
    if (!PyTypeNum_ISNUMBER(PyArray_TYPE(array)) || !PyArray_IS_C_CONTIGUOUS(array) ||
        (count->bytes += PyArray_NBYTES(array)) > MOST_BYTES)
        return NULL;
    PyObject *copy = PyArray_NewLikeArray(array, NPY_CORDER, NULL, 0);
    if (copy)
        memcpy(PyArray_DATA((PyArrayObject *)copy), PyArray_DATA(array), PyArray_NBYTES(array));
    return copy;
}

/* NULL, with no exception unless memory ran out, for a value that is not plain. A container is copied first and
 * its values are then replaced, since a collection may run code that changes the original. */
static PyObject *copy(PyObject *value, int depth, Count *count) {
    if (++count->values > MOST_VALUES || depth > MOST_DEPTH)
        return NULL;
    if (is_immutable(value))
        return Py_NewRef(value);
    if (PyArray_CheckExact(value))
        return copy_array((PyArrayObject *)value, count);
    int is_dict = PyDict_CheckExact(value), is_tuple = PyTuple_CheckExact(value);
    if (!(is_dict || is_tuple || PyList_CheckExact(value)) || PyObject_Size(value) > MOST_VALUES)
        return NULL;
    PyObject *made = is_dict ? PyDict_Copy(value) : is_tuple ? PyTuple_New(Py_SIZE(value)) : PySequence_List(value);
    PyObject *key, *item;
    for (Py_ssize_t at = 0; made && is_dict && PyDict_Next(made, &at, &key, &item);) {
        item = is_immutable(key) ? copy(item, depth + 1, count) : NULL;
        if (!item || PyDict_SetItem(made, key, item) < 0)
            Py_CLEAR(made);
        Py_XDECREF(item);
    }
    for (Py_ssize_t at = 0; made && !is_dict && at < Py_SIZE(made); at++) {
        item = copy(is_tuple ? PyTuple_GET_ITEM(value, at) : PyList_GET_ITEM(made, at), depth + 1, count);
        if (!item)
            Py_CLEAR(made);
        else if (is_tuple)
            PyTuple_SET_ITEM(made, at, item);
        else
            PyList_SetItem(made, at, item);
    }
    return made;
}

static PyObject *copy_plain(PyObject *module, PyObject *sample) {
    Count count = {0, 0};
    PyObject *made = copy(sample, 0, &count);
    return made ? Py_BuildValue("Nn", made, count.bytes) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *copy_each(PyObject *module, PyObject *args) {
    PyObject *get, *keys, *key, *copies, *missed = NULL;
    Py_ssize_t row, word, most, total = 0;
    Py_buffer note;
    if (!PyArg_ParseTuple(args, "OOnw*nO!n", &get, &keys, &row, &note, &word, &PyList_Type, &copies, &most))
        return NULL;
    if (word < 0 || word >= note.len / 8)
        keys = PyErr_Format(PyExc_ValueError, "the note has no word %zd", word);
    else
        keys = PyObject_GetIter(keys);
    for (; keys && !missed && !PyErr_Occurred() && (key = PyIter_Next(keys)); row++) {
        ((volatile npy_int64 *)note.buf)[word] = row;
        Count count = {0, 0};
        PyObject *sample = PyObject_CallOneArg(get, key), *made = sample ? copy(sample, 0, &count) : NULL;
        if (made && count.bytes <= most && PyList_Append(copies, made) == 0)
            total += count.bytes;
        else if (sample) {
            PyErr_Clear(); /* Python copies it, and reports the lack of memory as Stoker's and not the callback's */
            missed = PyTuple_Pack(1, sample);
        }
        Py_XDECREF(made);
        Py_XDECREF(sample);
        Py_DECREF(key);
    }
    Py_XDECREF(keys);
    PyBuffer_Release(&note);
    return PyErr_Occurred() ? NULL : Py_BuildValue("nN", total, missed ? missed : Py_NewRef(Py_None));
}

static PyObject *dict_version(PyObject *module, PyObject *table) {
#if PY_VERSION_HEX < 0x030E0000 && !defined(Py_GIL_DISABLED)
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    if (PyDict_Check(table))
        return PyLong_FromUnsignedLongLong(((PyDictObject *)table)->ma_version_tag);
#endif
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"dict_version", dict_version, METH_O, NULL},
    {"copy_plain", copy_plain, METH_O, NULL},
    {"copy_each", copy_each, METH_VARARGS, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stoker_worker._copying", NULL, -1, functions};

PyMODINIT_FUNC PyInit__copying(void) {
    import_array();
    return PyModule_Create(&definition);
}
