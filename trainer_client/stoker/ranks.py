"""Which rank this process is."""

import os
import sys
from typing import Any

from stoker_protocol import arguments


def of_torch() -> tuple[int, int] | None:
    """The rank and world size, if torch.distributed has been initialised."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def detected() -> tuple[int, int]:
    """The rank and world size from torch.distributed, else from the environment, else (0, 1)."""
    if found := of_torch():
        return found
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if world in ("", "1"):
        return 0, 1
    if not (rank.isdecimal() and world.isdecimal() and int(rank) < int(world)):
        raise ValueError(
            f"shard cannot be told from RANK={arguments.show(rank)} and WORLD_SIZE={arguments.show(world)}: "
            "mend them, or pass shard=(rank, world_size)"
        )
    return int(rank), int(world)


def of_shard(shard: Any, by_framework: tuple[int, int] | None) -> tuple[int, int]:
    if isinstance(shard, str) and shard == "auto":
        return by_framework or detected()
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        error = ValueError if isinstance(shard, str | tuple | list) else TypeError
        raise error(f'shard must be (rank, world_size) or "auto", not {arguments.show(shard)}')
    world = arguments.integer("shard's world size", shard[1], 1)
    return arguments.integer("shard's rank", shard[0], 0, world - 1), world
