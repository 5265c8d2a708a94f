"""A GPU whose streams run only when the test says so, or when the host waits for them.

It stands behind the parts of `cupy` and `torch.cuda` that Stoker calls, and follows their rules: a freed
block goes straight back to its stream's pool, and a registration keeps the pages that were there at the time.
"""

import collections
import contextlib
import ctypes
import mmap
import sys
import types
import weakref

import numpy as np
import torch

from stoker_protocol.arrays import as_array


def at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def is_mapped_in(address):
    """False once the page that this process had touched there has been taken from the file."""
    with open("/proc/self/pagemap", "rb", buffering=0) as pages:
        pages.seek(address // mmap.PAGESIZE * 8)
        return bool(pages.read(8)[7] & 0x80)


class Event:
    def __init__(self, stream):
        self.stream, self.done = stream, False

    def query(self):
        return self.done

    def synchronize(self):
        self.stream.gpu.host_waits += not self.done
        self.stream.run(until=self)


class Stream:
    def __init__(self, gpu, eager=False):
        self.gpu, self.eager = gpu, eager
        self.queue = collections.deque()
        self.pool = collections.defaultdict(list)

    def launch(self, work):
        self.queue.append(work)
        if self.eager:
            self.run()

    def run(self, until=None):
        while self.queue and not (until and until.done):
            self.queue.popleft()()

    def record(self):
        event = Event(self)
        self.launch(lambda: setattr(event, "done", True))
        return event

    record_event = record

    def wait_event(self, event):
        self.launch(lambda: event.stream.run(until=event))

    def __enter__(self):
        self.gpu.entered.append(self)

    def __exit__(self, *_):
        self.gpu.entered.pop()


class Block:
    """Device memory, until it is collected."""

    def __init__(self, gpu, size):
        stream = gpu.entered[-1]
        free = [entry for entry in stream.pool[size] if all(event.done for event in entry[1])]
        stream.pool[size] = [entry for entry in stream.pool[size] if not free or entry is not free[-1]]
        memory = free[-1][0] if free else np.zeros(size, np.uint8)
        gpu.allocated += not free
        self.ptr, self.readers = memory.ctypes.data, []
        self.__array_interface__ = memory.__array_interface__
        weakref.finalize(self, self._free, stream, memory, self.readers)

    @staticmethod
    def _free(stream, memory, readers):
        stream.pool[len(memory)].append((memory, [reader.record() for reader in readers]))


class Gpu:
    def __init__(self, *, eager_copies=False, can_register=True):
        self.entered = [Stream(self)]
        self.side = Stream(self, eager_copies)
        self.registered, self.pinned = {}, weakref.WeakValueDictionary()
        self.can_register = can_register
        self.copies = self.host_waits = self.allocated = self.registrations = self.staged_bytes = 0

    def register(self, address, size, flags):
        if not self.can_register:
            raise RuntimeError("operation not supported")
        assert address not in self.registered
        at(address, size)[:: mmap.PAGESIZE].sum()
        self.registered[address] = size
        self.registrations += 1

    def unregister(self, address):
        del self.registered[address]

    def is_registered(self, address):
        return any(0 <= address - start < size for start, size in self.registered.items())

    def alloc_pinned(self, size):
        memory = np.zeros(size, np.uint8)
        self.pinned[memory.ctypes.data] = memory
        self.staged_bytes += size
        return memory

    def copy(self, target, source, size, stream):
        def work():
            assert source in self.pinned or self.is_registered(source), "the source is pageable, or gone"
            assert source in self.pinned or is_mapped_in(source), "the registered pages have been replaced"
            ctypes.memmove(target, source, size)

        assert stream is self.side
        self.copies += 1
        stream.launch(work)

    def read_later(self, array):
        """A kernel on the current stream, which holds no reference. The list gets its result."""
        on_device = as_array(array) if isinstance(array, torch.Tensor) else array.view
        address, size, result = on_device.ctypes.data, on_device.nbytes, []
        form = on_device.shape, on_device.dtype
        strides = on_device.strides
        self.entered[-1].launch(
            lambda: result.append(np.ndarray(*form, at(address, size), 0, strides).copy())
        )
        return result

    def as_cupy(self, monkeypatch):
        gpu, space = self, types.SimpleNamespace

        class Device(contextlib.nullcontext):
            pass

        class Array:
            def __init__(self, shape, dtype, memptr, order):
                self.data = memptr
                memory = at(memptr.mem.ptr, memptr.mem.size)
                self.view = np.ndarray(shape, dtype, memory, memptr.ptr - memptr.mem.ptr, order=order)

        def pointer(memory, offset):
            address = memory.ptr + offset
            return space(mem=memory, ptr=address, copy_from_host_async=lambda *copy: gpu.copy(address, *copy))

        cupy = types.ModuleType("cupy")
        cupy.ndarray = Array
        cupy.cuda = space(
            Device=Device,
            Stream=lambda non_blocking: self.side,
            get_current_stream=lambda index: self.entered[-1],
            alloc=lambda size: Block(self, size),
            alloc_pinned_memory=self.alloc_pinned,
            UnownedMemory=lambda ptr, size, owner, index: space(ptr=ptr, size=size, owner=owner),
            MemoryPointer=pointer,
            runtime=space(
                getDeviceCount=lambda: 1,
                getDevice=lambda: 0,
                hostRegister=self.register,
                hostUnregister=self.unregister,
            ),
        )
        monkeypatch.setitem(sys.modules, "cupy", cupy)

    def as_torch(self, monkeypatch):
        blocks = weakref.WeakValueDictionary()

        def on(memory, like):
            return torch.from_numpy(memory).view(like.dtype).as_strided(like.shape, like.stride())

        def to(tensor, device, non_blocking=False):
            if tensor.data_ptr() in blocks or not non_blocking:
                return tensor
            block = Block(self, tensor.nbytes)
            blocks[block.ptr] = block
            self.copy(block.ptr, tensor.data_ptr(), tensor.nbytes, self.entered[-1])
            return on(np.asarray(block), tensor)

        def record_stream(tensor, stream):
            blocks[tensor.untyped_storage().data_ptr()].readers.append(stream)

        def call(function):
            def with_code(*arguments):
                try:
                    return function(*arguments) or 0
                except RuntimeError:
                    return 801

            return with_code

        runtime = types.SimpleNamespace(
            cudaHostRegister=call(self.register), cudaHostUnregister=call(self.unregister)
        )
        for name, value in {
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "device": contextlib.nullcontext,
            "Stream": lambda index: self.side,
            "stream": lambda stream: stream,
            "current_stream": lambda device: self.entered[-1],
            "cudart": lambda: runtime,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        for name, value in {
            "to": to,
            "pin_memory": lambda tensor: on(self.alloc_pinned(tensor.nbytes), tensor).copy_(tensor),
            "record_stream": record_stream,
        }.items():
            monkeypatch.setattr(torch.Tensor, name, value)
        monkeypatch.setattr(torch, "ones", lambda size, device: None)
