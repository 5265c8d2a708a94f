"""A real Slurm of two nodes, in namespaces of its own, for as long as one shell script runs.

STOKER_TEST_SLURM is a folder into which Debian's Slurm packages have been unpacked.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CORES = 2
CONFIGURATION = """
ClusterName=test
SlurmctldHost=gpu1(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
PluginDir={plugins}
PlugStackConfig=/dev/null
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=gpu1 NodeAddr=127.0.0.1 Port=6821 CPUs={cores}
NodeName=cpu1 NodeAddr=127.0.0.2 Port=6822 CPUs={cores}
PartitionName=gpu Nodes=gpu1 Default=YES
PartitionName=cpu Nodes=cpu1
"""
# All that it starts ends with it, since it is the first process of its namespace.
SESSION = """
set -eu
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname gpu1
printf '127.0.0.1 localhost gpu1\\n127.0.0.2 cpu1\\n' > hosts
mount --bind hosts /etc/hosts
mkdir state spool-gpu1 spool-cpu1
slurmctld-wlm -D -c > controller.log 2>&1 &
for node in gpu1 cpu1; do
    slurmd-wlm -D -N $node -d "$(command -v slurmstepd-wlm)" > $node.log 2>&1 &
done
until [ "$(sinfo -h -t idle -o %n 2>/dev/null | wc -l)" = 2 ]; do sleep 0.05; done
bash -eu script.sh
"""


def run(folder, script):
    """Returns what `script` printed."""
    if not (unpacked := os.environ.get("STOKER_TEST_SLURM")):
        pytest.skip("STOKER_TEST_SLURM does not name a folder with Slurm")
    if os.geteuid() or len(os.sched_getaffinity(0)) < CORES:
        pytest.skip(f"Slurm's nodes need root, and {CORES} cores")
    root = Path(unpacked)
    plugins = next(root.glob("usr/lib/*/slurm-wlm"))
    (folder / "slurm.conf").write_text(CONFIGURATION.format(plugins=plugins, folder=folder, cores=CORES))
    (folder / "script.sh").write_text(script)
    programs = [root / "usr/sbin", root / "usr/bin", Path(sys.executable).parent, os.environ["PATH"]]
    env = os.environ | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": os.pathsep.join(map(str, programs)),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, [plugins, plugins.parent])),
    }
    isolated = ["unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
    result = subprocess.run(
        [*isolated, "bash", "-c", SESSION], cwd=folder, env=env, capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
