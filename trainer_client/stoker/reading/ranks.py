"""What a loader's `shard` comes to."""

import sys
from typing import Any, NamedTuple

from stoker_protocol import arguments
from stoker_protocol.system import launchers

_NON_GROUP_MEMBER = -100  # what torch's new_group returns to a rank that is not in the group


class Unsharded(NamedTuple):
    """The run around a loader that was given no `shard`."""

    rank: int = 0
    world: int = 1
    # Slurm's and MPI's ranks may be separate runs, as in a sweep, so they get no error.
    warning: str | None = None


def is_auto(shard: Any) -> bool:
    return isinstance(shard, str) and shard == "auto"


def of_shard(shard: Any, by_framework: tuple[int, int] | None) -> tuple[int, int]:
    if is_auto(shard):
        return by_framework or _told_by(launchers.placement())
    if found := _of_torch_group(shard):
        return found
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        error = ValueError if isinstance(shard, str | tuple | list) else TypeError
        raise error(
            'shard must be (rank, world_size), "auto", a ProcessGroup or a DeviceMesh, '
            f"not {arguments.show(shard)}"
        )
    world = arguments.integer("shard's world size", shard[1], 1)
    return arguments.integer("shard's rank", shard[0], 0, world - 1), world


def doubt() -> str | None:
    """About what `shard="auto"`, or the lack of `shard`, has been taken to mean."""
    return launchers.placement().doubt


def without_shard(by_framework: tuple[int, int] | None) -> Unsharded:
    if by_framework:
        return Unsharded(*by_framework)
    found = launchers.placement()
    if found.launcher not in (launchers.SLURM, launchers.MPI):
        return Unsharded(*_told_by(found))
    if found.world == 1 and not found.unclear:
        return Unsharded()
    return Unsharded(
        warning=f"shard is missing, though {found.launcher} has started "
        f"{'several' if found.unclear else found.world} ranks, so each gets the same samples. "
        'Pass shard="auto", or shard=(0, 1) if the source shards itself or every rank needs all'
    )


def _told_by(found: launchers.Placement) -> tuple[int, int]:
    if found.unclear:
        raise ValueError(
            f"shard cannot be told from {found.unclear}: mend them, or pass shard=(rank, world_size)"
        )
    return found.rank, found.world


def _of_torch_group(shard: Any) -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if not distributed or not distributed.is_available():
        return None
    if isinstance(shard, distributed.ProcessGroup):
        return shard.rank(), shard.size()
    if type(shard) is int and shard == _NON_GROUP_MEMBER:
        raise ValueError(
            "shard is a ProcessGroup that this rank is no member of: pass the group that it is in"
        )
    meshes = sys.modules.get("torch.distributed.device_mesh")
    if not meshes or not isinstance(shard, meshes.DeviceMesh):
        return None
    if shard.ndim != 1:
        raise ValueError(
            f"shard is a DeviceMesh of {shard.ndim} dimensions. Pass the one along which ranks get different "
            'data, as in mesh["dp"]'
        )
    if (coordinate := shard.get_coordinate()) is None:
        raise ValueError("shard is a DeviceMesh that this rank is no member of: pass the mesh that it is in")
    return coordinate[0], shard.size()
