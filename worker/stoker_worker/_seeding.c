/* Seeds generators before each segment of a task, to the same states as their own `seed` methods give.
 *
 * Seeding a Mersenne Twister is a chain of up to 1,247 dependent steps. The segments' chains are independent,
 * so all of them are computed side by side in vector registers, and each is copied in at its segment's turn.
 * _seeding.pyi describes the interface.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

#define WORDS 624
#define LANES 16 /* orders.MAX_SEGMENTS */
#define ODD 0x9E3779B97F4A7C15u

enum Kind { CALL, PYTHON, NUMPY };
typedef uint32_t Half __attribute__((vector_size(LANES * 2), aligned(4)));
typedef union {
    Half half[2];
    uint32_t lane[LANES];
} Word;

/* The references are borrowed from Segments.plan. */
typedef struct {
    int kind, shift;
    uint64_t name;
    PyObject *seed, *owner, *core;
    uint32_t *state;
    int *position, *has_gauss;
    Word *words;
} Generator;

typedef struct {
    PyObject_HEAD
    PyObject *plan, *keys;
    Generator *generators;
    Py_ssize_t count, at, segment, segments, starts[LANES];
    uint64_t seeds[LANES];
} Segments;

static uint32_t python_start[WORDS];
static PyObject *gauss_next, *bit_generator;

static uint64_t seed_of(const Generator *generator, uint64_t seed) {
    return (seed ^ generator->name) * ODD >> generator->shift;
}

#define BOTH for (int h = 0; h < 2; h++)
#define MIXED(word) ((word) ^ (word) >> 30)

/* NumPy takes 32 bits as the first word. Python mixes one or two words of 32 bits into a fixed state, twice. */
static inline __attribute__((always_inline)) void compute(Word *restrict words, int kind, const Word *key) {
    Half last[2];
    if (kind == NUMPY) {
        BOTH words[0].half[h] = last[h] = key[0].half[h];
        for (uint32_t i = 1; i < WORDS; i++)
            BOTH words[i].half[h] = last[h] = MIXED(last[h]) * 1812433253u + i;
        return;
    }
    BOTH last[h] = (Half){0} + python_start[0];
    for (uint32_t i = 1; i < WORDS; i++)
        BOTH words[i].half[h] = last[h] = (MIXED(last[h]) * 1664525u ^ python_start[i]) + key[~i & 1].half[h];
    BOTH words[1].half[h] = last[h] = (MIXED(last[h]) * 1664525u ^ words[1].half[h]) + key[1].half[h];
    for (uint32_t i = 2; i < WORDS; i++)
        BOTH words[i].half[h] = last[h] = (MIXED(last[h]) * 1566083941u ^ words[i].half[h]) - i;
    BOTH words[1].half[h] = (MIXED(last[h]) * 1566083941u ^ words[1].half[h]) - 1;
    BOTH words[0].half[h] = (Half){0} + 0x80000000u;
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void compute_wide(Word *words, int kind, const Word *key) {
    compute(words, kind, key);
}
#endif

static void compute_states(const Segments *self, const Generator *generator) {
    Word key[2] = {0};
    for (Py_ssize_t lane = 0; lane < self->segments; lane++) {
        uint64_t seed = seed_of(generator, self->seeds[lane]);
        key[0].lane[lane] = (uint32_t)seed;
        key[1].lane[lane] = seed >> 32 ? (uint32_t)(seed >> 32) + 1 : (uint32_t)seed;
    }
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        compute_wide(generator->words, generator->kind, key);
        return;
    }
#endif
    compute(generator->words, generator->kind, key);
}

static int call_seed(const Generator *generator, uint64_t seed) {
    PyObject *number = PyLong_FromUnsignedLongLong(seed_of(generator, seed));
    PyObject *result = number ? PyObject_CallOneArg(generator->seed, number) : NULL;
    Py_XDECREF(number);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int seed(const Segments *self, const Generator *generator, Py_ssize_t lane) {
    if (generator->kind == CALL)
        return call_seed(generator, self->seeds[lane]);
    if (generator->kind == NUMPY) { /* whose bit generator the user may have replaced */
        PyObject *core = PyObject_GetAttr(generator->owner, bit_generator);
        Py_XDECREF(core);
        if (core != generator->core)
            return core ? call_seed(generator, self->seeds[lane]) : -1;
        *generator->has_gauss = 0;
        *(double *)(generator->has_gauss + 2) = 0.0;
    } else if (PyObject_SetAttr(generator->owner, gauss_next, Py_None) < 0)
        return -1;
    uint32_t *restrict state = generator->state;
    const uint32_t *restrict words = &generator->words[0].lane[lane];
#pragma GCC unroll 8
    for (int i = 0; i < WORDS; i++)
        state[i] = words[i * LANES];
    *generator->position = WORDS;
    return 0;
}

/* A signal's handler may call it again from within a `seed`, so it moves on before it calls anything. */
static PyObject *next(Segments *self) {
    Py_ssize_t at = self->at, lane = self->segment;
    if (at >= PySequence_Fast_GET_SIZE(self->keys))
        return NULL;
    self->at++;
    if (lane < self->segments && at == self->starts[lane]) {
        self->segment++;
        for (Py_ssize_t i = 0; i < self->count; i++)
            if (seed(self, self->generators + i, lane) < 0)
                return NULL;
    }
    return Py_NewRef(PySequence_Fast_GET_ITEM(self->keys, at));
}

static int read_generator(const Segments *self, Generator *generator, PyObject *item) {
    unsigned long long name, state = 0, position = 0, has_gauss = 0;
    if (!PyArg_ParseTuple(item, "OKi|iOOKKK", &generator->seed, &name, &generator->shift, &generator->kind,
                          &generator->owner, &generator->core, &state, &position, &has_gauss))
        return -1;
    generator->name = name;
    if (generator->kind == CALL)
        return 0;
    generator->state = (uint32_t *)(uintptr_t)state;
    generator->position = (int *)(uintptr_t)position;
    generator->has_gauss = (int *)(uintptr_t)has_gauss;
    if (!(generator->words = PyMem_New(Word, WORDS)))
        return PyErr_NoMemory(), -1;
    compute_states(self, generator);
    return 0;
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Segments *self = (Segments *)type->tp_alloc(type, 0);
    PyObject *plan, *keys, *starts, *seeds;
    if (!self || !PyArg_ParseTuple(args, "O!OO!O!", &PyTuple_Type, &plan, &keys, &PyList_Type, &starts, &PyList_Type, &seeds))
        goto failed;
    self->plan = Py_NewRef(plan);
    if ((self->segments = Py_SIZE(starts)) > LANES || Py_SIZE(seeds) != self->segments) {
        PyErr_SetString(PyExc_ValueError, "each of at most 16 segments needs a seed");
        goto failed;
    }
    for (Py_ssize_t lane = 0; lane < self->segments; lane++) {
        self->starts[lane] = PyLong_AsSsize_t(PyList_GET_ITEM(starts, lane));
        self->seeds[lane] = PyLong_AsUnsignedLongLong(PyList_GET_ITEM(seeds, lane));
        if (PyErr_Occurred())
            goto failed;
    }
    if (!(self->keys = PySequence_List(keys)))
        goto failed;
    if (!(self->generators = PyMem_Calloc(Py_SIZE(plan) + 1, sizeof(Generator)))) {
        PyErr_NoMemory();
        goto failed;
    }
    while (self->count < Py_SIZE(plan)) {
        Py_ssize_t i = self->count++;
        if (read_generator(self, self->generators + i, PyTuple_GET_ITEM(plan, i)) < 0)
            goto failed;
    }
    return (PyObject *)self;
failed:
    Py_XDECREF(self);
    return NULL;
}

static void destroy(Segments *self) {
    for (Py_ssize_t i = 0; i < self->count; i++)
        PyMem_Free(self->generators[i].words);
    PyMem_Free(self->generators);
    Py_XDECREF(self->plan);
    Py_XDECREF(self->keys);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject segments_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "stoker_worker._seeding.Segments",
    .tp_basicsize = sizeof(Segments),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)next,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "stoker_worker._seeding", .m_size = -1};

PyMODINIT_FUNC PyInit__seeding(void) {
    python_start[0] = 19650218u;
    for (uint32_t i = 1; i < WORDS; i++)
        python_start[i] = MIXED(python_start[i - 1]) * 1812433253u + i;
    if (!(gauss_next = PyUnicode_InternFromString("gauss_next")) || !(bit_generator = PyUnicode_InternFromString("_bit_generator")))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &segments_type) < 0)
        Py_CLEAR(module);
    return module;
}
