"""Which rank this process is, and how many share its machine, as told by whatever launched it.

Launchers nest, as in `srun torchrun`, and each leaves its variables behind. The innermost counts: torchrun
and others that set RANK, then Lightning, then MPI, then Slurm.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stoker_protocol.arguments import show

TORCH, LIGHTNING, MPI, SLURM = "torch", "Lightning", "MPI", "Slurm"

# For Open MPI, MVAPICH, Cray's, and MPICH or Intel MPI: the rank, the world's size, and both on this node.
_MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# Slurm numbers the steps that srun did not start (batch, extern, interactive) from here on, or below zero.
_SPECIAL_STEPS = 0xFFFFFFF0
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "fish", "csh", "tcsh", "ksh"})
_LOOPBACK = r"localhost|127(\.\d+){3}|::1"


class Placement(NamedTuple):
    launcher: str | None = None
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    on_node: int = 1  # ranks
    variable: str | None = None  # one that the ranks have, and their launcher has not
    cores: int | None = None  # of all ranks on this node, if the launcher says
    unclear: str | None = None  # why `rank` and `world` cannot be told
    doubt: str | None = None  # why they may be wrong


def of_torch() -> tuple[int, int] | None:
    """The rank and world size, if torch.distributed has been initialised."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def placement() -> Placement:
    """It changes while a program runs: Lightning's first rank gets its variables only in `fit`."""
    outer = _mpi() or _slurm() or Placement()
    found = _torchrun_or_lightning(outer) or outer
    if group := of_torch():
        if found.world != group[1]:  # as under torch.multiprocessing.spawn
            found = Placement(on_node=_guess_on_node(group[1], outer))
        found = found._replace(launcher=TORCH, rank=group[0], world=group[1], unclear=None, doubt=None)
    return found._replace(
        local_rank=_number("LOCAL_RANK") or found.local_rank,
        on_node=_number("LOCAL_WORLD_SIZE") or max(1, found.on_node),
    )


def launchers_mask(found: Placement) -> set[int]:
    """The cores that the launcher itself may use. It may have bound each rank to some of them."""
    mask = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        for pid in _self_and_ancestors() if found.variable else ():
            mask = mask | os.sched_getaffinity(pid)
            if f"\0{found.variable}=".encode() not in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                break
    return mask


def _torchrun_or_lightning(outer: Placement) -> Placement | None:
    if not os.environ.get("WORLD_SIZE"):
        return None
    rank, world, local_rank = map(_number, ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    if world == outer.world and (rank == outer.rank or not (os.environ.get("RANK") or local_rank)):
        return outer._replace(launcher=TORCH)  # a script has passed the outer launcher's numbers on to torch
    doubt = None
    if world and local_rank is None and 1 < outer.world >= world:  # no launcher inside it would set so little
        doubt = (
            f"{_quoted('RANK', 'WORLD_SIZE')} count, though {outer.launcher} has started this process "
            "as rank "
            f"{outer.rank} of {outer.world}, so ranks may get the same samples. If they are "
            "inherited, unset them"
        )
    if world == 1:
        return Placement(TORCH, doubt=doubt)
    if world and not os.environ.get("RANK") and (local_rank is not None or os.environ.get("NODE_RANK")):
        return _lightning(world, local_rank or 0, outer)
    if rank is None or world is None or rank >= world:
        return Placement(TORCH, unclear=_quoted("RANK", "WORLD_SIZE"))
    return Placement(TORCH, rank, world, local_rank or 0, _guess_on_node(world, outer), "RANK", doubt=doubt)


def _lightning(world: int, local_rank: int, outer: Placement) -> Placement:
    """Its own launcher sets no RANK, and does not say how many ranks a node has."""
    if world == outer.world and local_rank == outer.local_rank:
        return outer._replace(launcher=TORCH)
    node = _number("NODE_RANK") or _number("GROUP_RANK") or 0
    on_node = _number("LOCAL_WORLD_SIZE")
    most = world // (node + 1)
    guess = on_node or max(local_rank + 1, most if _master_is_here() else min(most, _gpus() or most))
    found = Placement(LIGHTNING, node * guess + local_rank, world, local_rank, guess, "LOCAL_RANK")
    if node and not on_node:
        return found._replace(
            unclear=f"{_quoted('NODE_RANK', 'LOCAL_RANK', 'WORLD_SIZE')}, which leave out the ranks a node "
            "(under Lightning, build the loader in train_dataloader(), or set LOCAL_WORLD_SIZE)"
        )
    return found if found.rank < world else found._replace(unclear=_quoted("LOCAL_RANK", "WORLD_SIZE"))


def _mpi() -> Placement | None:
    present = [names for names in _MPI_VARIABLES if os.environ.get(names[1])]
    if not present:
        return None
    names = next((names for names in present if os.environ.get(names[3])), present[0])
    rank, world, local_rank, on_node = map(_number, names)
    if rank is None or world is None or rank >= world:
        return Placement(MPI, unclear=_quoted(*names[:2]))
    if on_node is None and world == _number("SLURM_STEP_NUM_TASKS"):
        return None  # they are those of srun --mpi=pmi2, and may be inherited
    return Placement(
        MPI, rank, world, local_rank or 0, on_node or _guess_on_node(world, Placement()), names[0]
    )


def _slurm() -> Placement | None:
    """A batch script has SLURM_PROCID=0 and the job's SLURM_NTASKS too, but it is one process."""
    if not os.environ.get("SLURM_PROCID"):
        return None
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID")
    rank, tasks = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS")
    if step is None and tasks is None:
        text = f"{_quoted('SLURM_PROCID')} without srun's SLURM_STEP_ID or SLURM_STEP_NUM_TASKS"
        return Placement(SLURM, unclear=None if rank == 0 else text)
    if (step and not (step.isdecimal() and int(step) < _SPECIAL_STEPS)) or (rank == 0 and _is_lone_task()):
        return Placement(SLURM)
    world = tasks or _number("SLURM_NTASKS")
    if rank is None or world is None or rank >= world:
        return Placement(SLURM, unclear=_quoted("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
    on_node, each = _tasks_on_node(world), _number("SLURM_CPUS_PER_TASK")
    cores = each * on_node if each else _number("SLURM_CPUS_ON_NODE")
    return Placement(SLURM, rank, world, _number("SLURM_LOCALID") or 0, on_node, "SLURM_PROCID", cores)


def _tasks_on_node(world: int) -> int:
    """Slurm writes the counts of nodes 0 to 3 as in "2(x3),1"."""
    counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    node = _number("SLURM_NODEID") or 0
    for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        if (node := node - int(times or 1)) < 0:
            return min(int(count), world)
    nodes = _number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES") or 1
    return min(_number("SLURM_NTASKS_PER_NODE") or -(-world // nodes), world)


def _is_lone_task() -> bool:
    """Two have the variables of a step of many tasks: a command in the shell of `srun --pty bash`, and a
    batch script that was submitted from within a step."""
    task = _number("SLURM_TASK_PID")
    with contextlib.suppress(OSError):
        if task and os.environ.get("SLURM_PTY_PORT"):
            if os.getpgid(task) != os.getpgrp():  # only an interactive shell gives a command its own group
                return True
            program, *arguments = _command(task)
            if Path(program).name.lstrip("-") in _SHELLS and all(word[:1] == "-" for word in arguments):
                return True
        return bool(task and re.match(r"slurmstepd.*\.batch\]", " ".join(_command(_parent(task)))))
    return False


def _guess_on_node(world: int, outer: Placement) -> int:
    if _master_is_here():
        return world
    if outer.world > 1 and not world % outer.world:  # each of its tasks has started as many ranks
        return outer.on_node * world // outer.world
    local_rank = _number("LOCAL_RANK")
    return 1 if local_rank is None else max(local_rank + 1, min(world, _gpus()))


def _master_is_here() -> bool:
    """No other node could reach a master on loopback."""
    return bool(re.fullmatch(_LOOPBACK, os.environ.get("MASTER_ADDR", "")))


def _gpus() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(
        list(Path("/dev").glob("nvidia[0-9]*") if visible is None else filter(None, visible.split(",")))
    )


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def _quoted(*names: str) -> str:
    return " and ".join(f"{name}={show(os.environ.get(name, ''))}" for name in names)


def _self_and_ancestors() -> Iterator[int]:
    pid = os.getpid()
    while pid:
        yield pid
        pid = _parent(pid)


def _parent(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _command(pid: int) -> list[str]:
    return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).rstrip("\0").split("\0")
