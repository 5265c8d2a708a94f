"""Which worker `cluster="node"` means, and the folder of its socket. No process starts here."""

import os
import sys

import node_workers
import pytest

import stoker
from stoker.launch.node_worker import for_this_process
from stoker_protocol.net import node_files

node = node_workers.node

OF_A_RANK_OR_RUN = (
    "STOKER_RUN RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK ROLE_RANK MASTER_PORT "
    "TORCHELASTIC_RUN_ID TORCHELASTIC_ERROR_FILE SLURM_PROCID SLURM_STEP_ID OMPI_COMM_WORLD_RANK PMIX_RANK "
    "PMI_FD OMP_NUM_THREADS MKL_NUM_THREADS CUDA_VISIBLE_DEVICES WANDB_RUN_ID STOKER_TOKEN STOKER_ADDRESS "
    "OLDPWD"
)


def test_ranks_and_reruns_mean_one_worker_that_has_none_of_their_variables(monkeypatch, tmp_path):
    before = for_this_process()
    for name in OF_A_RANK_OR_RUN.split():
        monkeypatch.setenv(name, "7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{os.environ['PATH']}")
    assert for_this_process() == before


@pytest.mark.parametrize(
    "name", ["AWS_SECRET_ACCESS_KEY", "HF_HOME", "DATA_ROOT", "PGPORT", "PYTHONPATH", "SLURM_JOB_ID"]
)
def test_any_other_variable_names_another_worker_which_has_it(monkeypatch, name):
    before = for_this_process()
    monkeypatch.setenv(name, "/another")
    after = for_this_process()
    assert after.name != before.name
    assert (name.encode(), b"/another") in after.variables
    assert "/another" not in repr(after)


@pytest.mark.parametrize(
    "attribute", ["sys.executable", "sys.prefix", "sys.version", "stoker.launch.node_worker.RELEASE"]
)
def test_another_python_or_release_names_another_worker(monkeypatch, attribute):
    before = for_this_process().name
    monkeypatch.setattr(attribute, "another")
    assert for_this_process().name != before


def test_installing_a_package_names_another_worker(monkeypatch, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(packages)])
    before = for_this_process().name
    (packages / "__pycache__").mkdir()
    assert for_this_process().name == before
    (packages / "pillow-12.0.dist-info").mkdir()
    assert for_this_process().name != before


def test_a_working_directory_that_was_made_anew_names_another_worker(monkeypatch, tmp_path):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    before = for_this_process().name
    work.rename(tmp_path / "old")
    work.mkdir()
    monkeypatch.chdir(work)
    assert for_this_process().name != before
    work.rmdir()
    with pytest.raises(stoker.ClusterError, match="working directory"):
        stoker.connect("node")


@pytest.mark.parametrize("flaw", ["is a link", "is open to other users", "belongs to another user"])
def test_a_folder_that_others_could_use_is_refused(node, monkeypatch, tmp_path, flaw):
    if flaw == "belongs to another user":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    folder = node_files.folder()
    if flaw == "is a link":
        tmp_path.chmod(0o700)
        folder.symlink_to(tmp_path)
    else:
        folder.mkdir()
        folder.chmod(0o750 if "open" in flaw else 0o700)
    with pytest.raises(stoker.ClusterError, match=f"{flaw}.*TMPDIR"):
        stoker.Loader(range(4), cluster="node")
    with pytest.raises(stoker.ClusterError, match=flaw):
        node_files.lock(folder / "worker.sock")
    assert not list(folder.iterdir())


def test_no_tmpdir_overflows_the_path_of_the_socket(node, monkeypatch):
    parents = set()
    for length in range(1, 120):
        (temporary := node.temporary / ("t" * length)).mkdir()
        monkeypatch.setenv("TMPDIR", str(temporary))
        folder = node_files.folder()
        assert len(f"{folder}/{'n' * node_files.NAME_LENGTH}.sock") <= 107
        parents.add("TMPDIR" if folder.parent == temporary else str(folder.parent))
    assert parents == {"TMPDIR", "/tmp"}


def test_only_the_files_of_dead_workers_are_stale(node):
    living, dead = node.folder / "living.sock", node.folder / "dead.sock"
    held = node_files.lock(living)
    assert node_files.lock(living) is None
    os.close(node_files.lock(dead))
    dead.touch()
    node_files.remove_stale(node.folder)
    assert os.listdir(node.folder) == ["living.log"]
    os.close(held)
    node_files.remove_stale(node.folder)
    assert not node.folder.exists()


@pytest.mark.parametrize("text", ["soon", "-1", "nan"])
def test_a_wrong_idle_time_is_named(monkeypatch, text):
    monkeypatch.setenv("STOKER_NODE_IDLE_SECONDS", text)
    with pytest.raises(ValueError, match="STOKER_NODE_IDLE_SECONDS"):
        stoker.Loader(range(4), cluster="node")
