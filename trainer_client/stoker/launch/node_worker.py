"""Says which worker `cluster="node"` means for this process, and how to start it.

A worker is named by all that it inherits. So a variable is either part of its name or kept from it, and no
trainer is served with another's.
"""

import contextlib
import fnmatch
import hashlib
import importlib.util
import os
import re
import sys
from pathlib import Path

from stoker.receiver.messages import NodeWorker
from stoker_protocol import arguments
from stoker_protocol.errors import ClusterError
from stoker_protocol.inspection import origins
from stoker_protocol.net import node_files
from stoker_protocol.version import RELEASE

_IDLE_VARIABLE = "STOKER_NODE_IDLE_SECONDS"
_IDLE_SECONDS = 600.0

# The variables that differ between ranks or between runs, and do not say where data is.
_WITHHELD = {
    "ranks": "RANK *_RANK *WORLD_SIZE ROLE_NAME *MASTER_ADDR *MASTER_PORT CROSS_SIZE LOCAL_SIZE",
    "launchers": "TORCHELASTIC_* RDZV_* PET_RDZV_* ACCELERATE_* PL_GLOBAL_SEED PL_SEED_WORKERS HOROVOD_* "
    "JAX_COORDINATOR_* JAX_PROCESS_ID",
    "Slurm": "SLURM_* SLURMD_* SRUN_*",
    "MPI": "OMPI_* OPAL_* ORTE_* PRTE_* PMI_* PMIX_* MPI_LOCAL* MPIR_* MV2_* I_MPI_* HYDRA_CONTROL_FD HYDI_* "
    "PALS_* HFI_NO_BACKTRACE IPATH_NO_BACKTRACE",
    "threads": "*_NUM_THREADS OMP_* GOMP_* KMP_* __KMP_* OPENCV_FOR_THREADS_NUM",
    "GPUs": "*_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK CUDA_DEVICE_* CUDA_MODULE_LOADING NCCL_* "
    "TORCH_NCCL_* GLOO_* JAX_PLATFORMS TORCHINDUCTOR_* TRITON_CACHE_DIR",
    "runs": "STOKER_RUN RUN_ID *_RUN_ID RUN_NAME WANDB_SERVICE _WANDB_* WANDB_RUN_* WANDB_NAME WANDB_SWEEP_* "
    "MLFLOW_EXPERIMENT_* PYTEST_CURRENT_TEST PYTHONHASHSEED",
    "shells": "_ PWD OLDPWD SHLVL TERM TERM_PROGRAM* TERM_SESSION_ID TMUX TMUX_PANE STY WINDOWID GPG_TTY "
    "SSH_CLIENT SSH_CONNECTION SSH_TTY XDG_SESSION_* VSCODE_* JPY_* INVOCATION_ID JOURNAL_STREAM",
    "Stoker": "STOKER_ADDRESS STOKER_TOKEN STOKER_TOKEN_FILE STOKER_TRANSPORT STOKER_DATA_THREADS",
}
# Each Slurm job has cores and memory of its own, and so a worker of its own.
_OF_THE_SLURM_JOB = ("SLURM_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_SUBMIT_DIR", "SLURM_TMPDIR")


def to_look_at() -> NodeWorker:
    """Stands for all that are running, and starts none."""
    folder = node_files.folder()
    node_files.check(folder)
    return NodeWorker(str(folder))


def for_this_process() -> NodeWorker:
    idle_seconds, folder = _idle_seconds(), to_look_at().folder
    try:
        cwd = os.getcwd()
    except FileNotFoundError:
        raise ClusterError('cluster="node" needs a working directory, and this one was removed') from None
    roots = [_root_of(package) for package in ("stoker", "stoker_protocol", "stoker_worker")]
    path, variables = _import_path(roots), sorted((_variables() | {"PWD": cwd}).items())
    python = os.path.realpath(sys.executable), sys.prefix, sys.version, RELEASE, path, _installed(path)
    place = cwd, os.stat(".").st_ino, os.getegid(), sorted(os.getgroups())
    name = hashlib.sha256(ascii((python, place, variables)).encode()).hexdigest()[: node_files.NAME_LENGTH]
    script = os.path.join(roots[-1], "stoker_worker/service/node_script.py")
    return NodeWorker(
        folder,
        name,
        tuple(map(os.fsencode, (sys.executable, "-P", script, str(idle_seconds), os.pathsep.join(path)))),
        os.fsencode(cwd),
        tuple((os.fsencode(variable), os.fsencode(value)) for variable, value in variables),
    )


def _idle_seconds() -> float:
    text = os.environ.get(_IDLE_VARIABLE)
    try:
        seconds = float(text or _IDLE_SECONDS)
    except ValueError:
        raise ValueError(f"{_IDLE_VARIABLE} must be a number of seconds, not {text!r}") from None
    return arguments.seconds(_IDLE_VARIABLE, seconds, zero=True)


def _variables() -> dict[str, str]:
    withheld = re.compile("|".join(map(fnmatch.translate, " ".join(_WITHHELD.values()).split())))
    return {
        name: _without_repeats(value) if name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH") else value
        for name, value in os.environ.items()
        if name in _OF_THE_SLURM_JOB or not withheld.match(name)
    }


def _without_repeats(search_path: str) -> str:
    """Importing OpenCV adds to one, and does so again in the ranks that the first rank starts."""
    return os.pathsep.join(dict.fromkeys(search_path.split(os.pathsep)))


def _root_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    assert spec and spec.origin
    return str(Path(spec.origin).parents[1])


def _import_path(roots: list[str]) -> list[str]:
    """Without what was added at run time, as torch adds a temporary folder. Code from there is shipped."""
    named = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry}
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    kept = [
        entry
        for entry in entries
        if entry in named or (origins.is_installed(entry) and not origins.below_packages(f"{entry}/"))
    ]
    return list(dict.fromkeys([*(root for root in roots if root not in kept), *kept]))


def _installed(path: list[str]) -> list[tuple[str, int]]:
    """So that a run after `pip install` does not get the libraries from before it."""
    found = []
    for folder in path:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            found += [(each.name, each.inode()) for each in entries if each.name.endswith(".dist-info")]
    return sorted(found)
