"""`to="jax"`.

JAX keeps an array that `device_put` was given for as long as it reads it, which on the CPU may be for good.
That keeps its slot from being reused.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from stoker.outputs import cupy_runtime, gpus, shardings
from stoker.outputs.base import Batching, Converter, Output
from stoker.outputs.leases import Leases
from stoker.outputs.pinning import Registrar
from stoker.outputs.staging import Running, StagingConverter, Twin
from stoker_protocol.arguments import show
from stoker_protocol.arrays import Array
from stoker_protocol.errors import DeviceError
from stoker_protocol.leaves import Unconvertible, dense, is_numeric, map_leaves, with_parts
from stoker_protocol.tree import Node, flatten, node_of, split


def output_for(device: Any) -> Output:
    return _Jax(device)


class _Jax(Output):
    def __init__(self, device: Any) -> None:
        super().__init__()
        self._device = device
        self._name = gpus.parse(device)
        places: list[Any] = []
        flatten(None if self._name else device, places)
        self._places = [place for place in places if place is not None]
        if not places or not all(isinstance(p, jax.sharding.Sharding | jax.Device) for p in self._places):
            raise TypeError(
                'device must be a name such as "cuda:0", a jax.Device, a Sharding or a tree of them, '
                f"not {show(device)}"
            )
        self._group = shardings.group_of(self._places)
        self._rows: set[int] | None = None  # the sizes that a batch has on every process or on none

    def ranks(self) -> tuple[int, int] | None:
        return self._group or shardings.process()

    def check(self, batching: Batching, samples: int | None) -> None:
        if self._name and self._name[0] != "cpu":
            self._named_device()
        if self._group:
            self._rows = shardings.agreed_rows(self._group, batching, samples)

    def converter(self, leases: Leases) -> Converter:
        return StagingConverter(leases, lambda: self)

    # As a device.

    def registrar(self) -> Registrar | None:
        places = [self._named_device()] if self._name else self._places or jax.local_devices()
        first = next(iter(getattr(places[0], "addressable_devices", places)))
        return cupy_runtime.registrar_if_usable(first.local_hardware_id) if first.platform == "gpu" else None

    def start(self, batch: Any, rows: int, twin: Twin) -> tuple[Callable[[], Any], Running]:
        if self._rows is not None and rows not in self._rows:
            raise Unconvertible(
                f"has {rows} samples, and may have more or fewer on another process, which a global array "
                'cannot hold: pass drop_last=True, and on_error="replace" rather than "skip"'
            )
        copies = _Copies()

        def put(leaf: Any, place: Any) -> Any:
            leaf = np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf
            if not is_numeric(leaf):
                return leaf
            array = _narrowed(dense(leaf))
            array = array if (pinned := twin(array)) is None else pinned
            if isinstance(place, jax.sharding.Sharding):
                return copies.note(shardings.global_array(place, array))
            return copies.note(jax.device_put(array, place))

        place = self._named_device() if self._name else self._device
        batch = (
            _along(batch, place, put, "") if place is not None else map_leaves(batch, lambda x: put(x, None))
        )
        return lambda: batch, copies

    def close(self) -> None:
        pass

    def _named_device(self) -> Any:
        assert self._name
        kind, index = self._name
        try:
            devices, why = jax.local_devices(backend="gpu" if kind == "cuda" else kind), ""
        except RuntimeError as error:
            devices, why = [], str(error)
        if kind == "cuda":
            gpus.require(self._device, index, len(devices), "JAX", why)
        elif len(devices) <= (index or 0):
            raise DeviceError(
                f"device={show(self._device)} is not there: {why or f'JAX sees {len(devices)}'}"
            )
        return devices[index or 0]


class _Copies:
    """An array that the user has dropped or donated is no longer waited for."""

    def __init__(self) -> None:
        self._arrays: list[weakref.ref[Any]] = []

    def note(self, array: Any) -> Any:
        self._arrays.append(weakref.ref(array))
        return array

    def ended(self) -> bool:
        return all(array.is_ready() for array in self._living())

    def wait(self) -> None:
        for array in self._living():
            array.block_until_ready()

    def _living(self) -> list[Any]:
        return [array for ref in self._arrays if (array := ref()) is not None and not array.is_deleted()]


def _narrowed(array: Array) -> Array:
    """Without jax_enable_x64, `device_put` would let large integers wrap around."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    narrow = array.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(narrow, array):
        raise ValueError(f"it has values beyond {dtype}, which is JAX's widest unless jax_enable_x64 is set")
    return narrow


def _along(batch: Any, places: Any, put: Callable[[Any, Any], Any], path: str) -> Any:
    """`places` is a tree that may end sooner than the batch's. None leaves a part on the host."""
    node, batch_node = node_of(type(places)), node_of(type(batch))  # type: ignore[arg-type]
    if node is None:
        return batch if places is None else map_leaves(batch, lambda leaf: put(leaf, places))
    wanted, inner = split(places, node)
    keys, parts = split(batch, batch_node) if batch_node else ((), ())
    by_position = Node.SEQUENCE in (node, batch_node) and len(wanted) == len(keys)
    by_key = dict(zip(keys if by_position else wanted, inner, strict=True))
    if batch_node is None or set(by_key) != set(keys):
        has = show(list(keys)) if batch_node else "one leaf"
        raise Unconvertible(
            f"has {has} where device{path} has {show(list(wanted))}. "
            "Give each part a Sharding, or None to leave it on the host"
        )
    placed = [
        _along(part, by_key[key], put, f"{path}[{show(key)}]") for key, part in zip(keys, parts, strict=True)
    ]
    return with_parts(batch, keys, placed)
