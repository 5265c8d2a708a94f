"""Lightning, Fabric, Accelerate and the Hugging Face Trainer: see under_frameworks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch_datasets
from coordination import free_port

pytestmark = pytest.mark.long


@pytest.mark.timeout(240)
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_stays_stokers_and_shards_and_resumes(tmp_path, ranks):
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    launcher = [*torchrun, f"--master-port={free_port()}"] if ranks > 1 else []
    result = subprocess.run(
        [sys.executable, *launcher, Path(__file__).with_name("under_frameworks.py"), tmp_path],
        env=os.environ
        | {
            "PYTHONPATH": str(Path(torch_datasets.__file__).parent),
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
        },
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    assert result.stdout.count("is well") == 4 * ranks
