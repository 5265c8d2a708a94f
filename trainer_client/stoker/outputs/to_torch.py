"""`to="torch"`: tensors on the slot itself, or on a GPU."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from stoker.outputs import cupy_runtime, gpus
from stoker.outputs.base import Converter, Output
from stoker.outputs.leases import Leases
from stoker.outputs.pinning import PORTABLE, Registrar
from stoker.outputs.staging import Running, StagingConverter, Twin
from stoker.outputs.stretches import Copier
from stoker_protocol.adapting import Verbatim
from stoker_protocol.arguments import show
from stoker_protocol.arrays import Array, as_array, as_tensor, is_tensor
from stoker_protocol.errors import DeviceError
from stoker_protocol.leaves import dense, is_numeric, map_leaves


def output_for(device: Any) -> Output:
    place = device_of(device)
    if place.type == "cuda":
        return _OnGpu(place)
    if place.type == "cpu":
        return Output(_on_host)
    return Output(lambda batch: _moved(_on_host(batch), place))


def device_of(device: Any) -> torch.device:
    """Checks that it is there. Counting GPUs does not start CUDA."""
    try:
        place = torch.device("cuda", device) if type(device) is int else torch.device(device or "cpu")
    except (RuntimeError, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f'device must be a torch device, such as "cuda:0", not {show(device)}') from None
    if place.type == "cuda":
        why = (
            "its driver finds no GPU" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
        )
        gpus.require(device, place.index, torch.cuda.device_count(), "torch", why)
    elif place.type != "cpu":
        try:
            torch.empty(0, device=place)
        except Exception as error:
            raise DeviceError(f"device={show(device)} is not there: {str(error).splitlines()[0]}") from None
    return place


def _tensor(leaf: Any) -> Any:
    if is_numeric(leaf):
        return as_tensor(dense(leaf))
    if type(leaf) is torch.nn.utils.rnn.PackedSequence:
        return tuple.__new__(type(leaf), map(_tensor, leaf))
    return leaf.value if type(leaf) is Verbatim else leaf


def _on_host(batch: Any) -> Any:
    return map_leaves(batch, _tensor)


def _can_move(leaf: Any) -> bool:
    return callable(getattr(leaf, "to", None))


def _moved(batch: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor | torch.nn.utils.rnn.PackedSequence):
            return leaf.to(
                device, non_blocking=device.type == "cuda"
            )  # it has read pageable memory on return
        moved = leaf.to(device) if _can_move(leaf) else None
        return leaf if moved is None else moved

    return map_leaves(batch, move)


class _OnGpu(Output):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def converter(self, leases: Leases) -> Converter:
        return StagingConverter(leases, functools.partial(_Gpu, self._device))


class _Copies(NamedTuple):
    event: Any
    sources: list[Any]

    def ended(self) -> bool:
        return bool(self.event.query())

    def wait(self) -> None:
        self.event.synchronize()


class _Gpu:
    """Tensors come from the side stream's pool. `record_stream` keeps them from going back to it too soon."""

    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", self._index)
        self._stream = _side_stream(self._index)

    def registrar(self) -> Registrar:
        return cupy_runtime.registrar_if_usable(self._index) or _Registrar(self._device)

    def start(self, batch: Any, rows: int, twin: Twin) -> tuple[Callable[[], Any], Running]:
        sources, tensors, unusual = [], [], []

        def copy_array(array: Array) -> Any:
            pinned = twin(array)
            sources.append(as_tensor(array).pin_memory() if pinned is None else as_tensor(pinned))
            tensors.append(sources[-1].to(self._device, non_blocking=True))
            return tensors[-1]

        def copy_tensor(leaf: Any) -> Any:
            array = as_array(leaf) if is_tensor(leaf) and not leaf.requires_grad else None
            if array is not None:
                return copy_array(array)
            unusual.append(_can_move(leaf))
            return leaf

        def copy(leaf: Any) -> Any:
            return copier.copy(dense(leaf)) if is_numeric(leaf) else map_leaves(_tensor(leaf), copy_tensor)

        def hand_over() -> Any:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(event)
            for tensor in tensors:
                tensor.record_stream(stream)
            # What moves itself does so on the user's stream, which then owns its memory.
            return _moved(batch, self._device) if any(unusual) else batch

        copier = Copier(batch, copy_array, _part)
        # The device comes first, or leaving the stream would start a context on GPU 0. The batch may be
        # taken in another mode than this one.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream), torch.inference_mode(False):
            batch = map_leaves(batch, copy)
            event = self._stream.record_event()
        return hand_over, _Copies(event, sources)

    def close(self) -> None:
        pass


def _part(block: Any, offset: int, array: Array) -> Any:
    """It is on the block's storage, so `record_stream` on either covers both.

    `.data` is no view to autograd, which would take a change to one part in place for a change to all.
    """
    size = array.itemsize
    return block.as_strided(array.shape, [stride // size for stride in array.strides], offset // size).data


@functools.cache
def _side_stream(index: int) -> Any:
    """One for all loaders, since torch keeps a pool of memory for each stream."""
    return torch.cuda.Stream(index)


class _Registrar:
    """For those without CuPy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def register(self, address: int, size: int) -> None:
        self._call("cudaHostRegister", address, size, PORTABLE)

    def unregister(self, address: int) -> None:
        with contextlib.suppress(RuntimeError):
            self._call("cudaHostUnregister", address)

    def _call(self, name: str, *arguments: int) -> None:
        with torch.cuda.device(self._device):
            code = int(getattr(torch.cuda.cudart(), name)(*arguments))
            if code:
                # The runtime keeps the error for the next kernel to report. Let that be this one.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=self._device)
                raise RuntimeError(f"{name} gave CUDA error {code}")
