"""Sources with one planted fault each, and healthy ones of each kind."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np

import stoker

PLANTED = 0.7  # seconds, where the profiler speaks up at 0.5


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def row(key):
    return np.zeros(250, np.float32), 1


class Healthy:
    def __init__(self, length=40):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return row(index)


class Whole(Healthy):
    def __getitems__(self, indices):
        return [row(index) for index in indices]


class Iterable:
    def __iter__(self):
        return map(row, range(40))


def generator():
    yield from Iterable()


def build():
    return Healthy()


def ends_by_itself(info):
    if info.idx_in_epoch >= 40:
        raise StopIteration
    return row(info)


def names():
    return (f"file-{number}" for number in range(40))


instance = Healthy()
callback = stoker.Callback(ends_by_itself)
batch_callback = stoker.Callback(lambda info: [row(info)] * 8, batch=True, length=5)
mapped = stoker.Map(names(), row)
cached = stoker.Cached(stoker.Map(names(), str.upper), then=row)
streams = stoker.Streams(lambda index, count: map(row, range(10)), 4)
factory = stoker.Factory(Healthy, (40,))


def read_index():
    time.sleep(PLANTED)


class SlowInit(Healthy):
    def __init__(self):
        super().__init__()
        read_index()


class SlowRestore(Healthy):
    def __setstate__(self, state):
        read_index()
        vars(self).update(state)


class Table:
    def __init__(self):
        self.name = "small"
        self.columns = {"ids": np.zeros(1000), "pixels": np.zeros(40_000_000, np.uint8)}


class Fat(Healthy):
    def __init__(self):
        super().__init__()
        self.table = Table()
        self.table.owner = self
        self.alias = self.table.columns["pixels"]


class Locked(Healthy):
    def __init__(self):
        super().__init__()
        self.cache = {"lock": threading.Lock(), "hits": 0}


def fetch_from_tape():
    time.sleep(PLANTED)


def one_slow(key):
    if key in (23, "file-23"):
        fetch_from_tape()
    return row(key)


class Calling(Healthy):
    def __init__(self, function, length=40):
        super().__init__(length)
        self.function = function

    def __getitem__(self, index):
        return self.function(index)


def computes(index):
    burn(0.01)
    return row(index)


def one_operator(index):
    return 7 ** (200_000 + index) > 0


def waits(index):
    time.sleep(0.02)
    return row(index)


def waiting_stream():
    return (yield from map(waits, range(12)))


def many_calls(index):
    """A tracing profiler would make this several times slower."""
    started = time.thread_time()
    for _ in range(100_000):
        (lambda: None)()
    return time.thread_time() - started


class Lazy(Healthy):
    opened = False

    def __getitem__(self, index):
        if not self.opened:
            self.opened = read_index() is None
        return row(index)


class Drawing(Healthy):
    def __init__(self):
        super().__init__()
        self.generator, self.seen = random.Random(1), []

    def __getstate__(self):
        self.seen.append("pickled")
        return vars(self)

    def __getitem__(self, index):
        self.seen.append(index)
        return self.generator.random() + random.random() + np.random.random()


def raises(index):
    if index in (23, "file-23"):
        raise ValueError("a bad \x1b[31m[red]file")
    return row(index)


def crashes(index):
    if index == 23:
        os.kill(os.getpid(), signal.SIGSEGV)
    return row(index)


def hangs(index):
    if index == 23:
        threading.Event().wait()
    return row(index)


def hangs_with_the_gil(index):
    if index == 23:
        lock = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(lock)
    return row(index)


def ragged(index):
    return np.zeros(index + 1)


def slow_collate(samples):
    time.sleep(0.2)
    return len(samples)


def large(index):
    return np.zeros(1_000_000, np.uint8)


class CrashesWhenPickled(Healthy):
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def __getitem__(self, index):
        return one_slow(index)


class Annotation:
    def __init__(self):
        self.boxes = [1, 2]

    def __setstate__(self, state):
        burn(0.002)
        vars(self).update(state)


def annotated(index):
    return np.zeros(3), Annotation()


def computes_in_a_child(index):
    code = "import time\nwhile time.process_time() < 0.05: pass"
    return subprocess.run([sys.executable, "-SIc", code]).returncode


def nested():
    with stoker.Loader(range(100, 108), 4, workers=1) as loader:
        yield from loader


def endless_index():
    while True:
        burn(0.01)


def summed(samples):
    return sum(label for _, label in samples)


def a_loader():
    return stoker.Loader(Healthy(), workers=0)
