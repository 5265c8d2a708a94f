"""What a JAX Sharding means for a loader: which process reads which samples, and what all must agree on."""

import functools
from collections import defaultdict
from typing import Any

import jax

from stoker.outputs.base import Batching
from stoker_protocol import collations
from stoker_protocol.arrays import Array


def process() -> tuple[int, int] | None:
    """Asking before `jax.distributed.initialize` would start a backend."""
    return (jax.process_index(), jax.process_count()) if jax.distributed.is_initialized() else None


def group_of(places: list[Any]) -> tuple[int, int] | None:
    """This process's data-parallel group, and how many there are. None unless an array spans processes.

    Processes that hold the same rows are replicas of each other, and must read the same samples.
    """
    groups = {_group(place) for place in places if not getattr(place, "is_fully_addressable", True)}
    if len(groups) > 1:
        raise ValueError(
            "device has Shardings that divide the rows among processes in different ways, and each process "
            "has one set of samples: give all the same first axis, and reshard inside jit"
        )
    return groups.pop() if groups else None


def agreed_rows(group: tuple[int, int], batching: Batching, samples: int | None) -> set[int] | None:
    """The sizes of batch that all processes are sure to share. None if that is for the user to see to."""
    if batching.shard not in (None, group, (0, 1)):
        raise ValueError(
            f'shard={batching.shard} conflicts with the Sharding, which makes this {group}: use "auto"'
        )
    world, size = group[1], batching.size
    if world == 1 or size is None:
        return None
    if (collate := collations.name_of(batching.collate)) in ("pad", "list", "concat"):
        raise ValueError(
            f'collate="{collate}" gives each process other shapes, which a global array cannot hold: '
            "pad to a fixed size in the source"
        )
    if batching.drop_last or samples is None or batching.shard != group:
        return {size}
    left = samples % (world * size)
    if left % world:
        raise ValueError(
            f"the last {left} samples do not divide among {world} processes, which a global array needs: "
            "pass drop_last=True"
        )
    return {size, left // world}


def global_array(sharding: Any, local: Array) -> Any:
    """`local` has whole samples, even where the Sharding spreads their other axes over processes."""
    groups = 1 if sharding.is_fully_addressable else _group(sharding)[1]
    shape = (len(local) * groups, *local.shape[1:]) if local.ndim else ()
    try:
        return jax.make_array_from_process_local_data(sharding, local, shape)
    except ValueError as error:
        raise ValueError(f"{error} If this is a short last batch, pass drop_last=True") from None


@functools.lru_cache(64)
def _group(sharding: Any) -> tuple[int, int]:
    shape = (len(sharding.device_set),) * max(1, len(getattr(sharding, "spec", ())))
    starts = defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        starts[device.process_index].add(index[0].start or 0)
    groups = sorted({tuple(sorted(rows)) for rows in starts.values()})
    if sum(map(len, groups)) != len(set().union(*groups)) or len(set(map(len, groups))) > 1:
        raise ValueError("device has a Sharding that gives processes unequal or overlapping sets of rows")
    if jax.process_index() not in starts:
        raise ValueError("device has a Sharding with no device in this process")
    return groups.index(tuple(sorted(starts[jax.process_index()]))), len(groups)
