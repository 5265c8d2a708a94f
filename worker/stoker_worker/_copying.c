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

static PyMethodDef functions[] = {{"copy_plain", copy_plain, METH_O, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "stoker_worker._copying", NULL, -1, functions};

PyMODINIT_FUNC PyInit__copying(void) {
    import_array();
    return PyModule_Create(&definition);
}
