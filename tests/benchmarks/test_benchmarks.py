"""The benchmark command, its report and its instruments. Nothing here depends on how fast anything is."""

import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import stoker

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks import gpu, network, sources, throughput, trainer  # noqa: E402
from benchmarks.pool import Pool  # noqa: E402
from benchmarks.report import Figure, Target  # noqa: E402
from benchmarks.rows import _delay, failure, spread, wire  # noqa: E402
from benchmarks.runner import Runner, execute  # noqa: E402

pytestmark = pytest.mark.long


def python(*arguments: object, status: int = 0, **env: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | env)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def test_a_quick_run_reports_both_contestants(tmp_path):
    output = python("-m", "benchmarks", "spread", "--quick", "--json", tmp_path / "report.json").stdout
    document = json.loads((tmp_path / "report.json").read_text())
    busy = {each["call"]["contestant"]: each["values"][spread.BUSY] for each in document["trials"]}
    ((figure,),) = [row["figures"] for row in document["rows"]]
    assert (figure["rival"], figure["ratio"]) == ("DataLoader", busy["Stoker"] / busy["DataLoader"])
    (line,) = [line for line in output.splitlines() if "DataLoader: " in line]
    assert f"| {busy['Stoker']} " in line
    assert "value = 4" in line
    assert ("met" if busy["Stoker"] == 4 else "MISSED") in line
    assert f"numpy {np.__version__}" in output
    assert "smoke run" in output


@pytest.mark.parametrize("contestant", ["Stoker", "ceiling"])
def test_rates_on_the_wire_count_the_samples_bytes_alone(contestant):
    values = Runner(repeats=1, quick=True).run(wire.trial, contestant, seconds=0.01)
    assert values["GB/s"] * 1e9 / values["samples/s"] == pytest.approx(3 * 224 * 224 + 8)


@pytest.mark.timeout(300)
def test_the_rows_on_epochs_leaves_and_latency_judge_every_figure():
    assert " of 10 targets met" in python("-m", "benchmarks", "epochs", "leaves", "latency", "--quick").stdout


def test_the_delaying_proxy_keeps_every_byte_and_passes_on_the_end():
    data = os.urandom(1 << 20)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with _delay.proxy([port], 0.01):
            with socket.create_connection((_delay.HOST, port)) as near:
                near.sendall(data)
            with server.accept()[0] as far, far.makefile("rb") as received:
                assert received.read() == data


def test_a_trial_that_crashes_fails_the_run(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('this torch is broken')")
    result = python("-m", "benchmarks", "idle", "--quick", status=1, PYTHONPATH=str(tmp_path))
    assert "idle failed: Stoker exited with status 1" in result.stdout
    assert "this torch is broken" in result.stderr


def test_a_row_that_cannot_run_here_says_so(tmp_path):
    output = python("-m", "benchmarks", "limits", "link", PATH=str(tmp_path)).stdout
    assert "limits skipped: a private /dev/shm needs the unshare command" in output
    assert "link skipped: a shaped link needs these commands: unshare, nsenter, ip, tc" in output
    assert "0 of 0 targets met" in output


def test_gpu_rows_are_skipped_without_one_and_give_no_figure():
    output = python("-m", "benchmarks", "transfer", "ahead", "training", CUDA_VISIBLE_DEVICES="").stdout
    for name in ("transfer", "ahead", "training"):
        assert f"{name} skipped: it needs a GPU, and torch " in output
    assert "0 of 0 targets met" in output


def test_the_report_names_the_gpus(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Some Card (UUID: GPU-1)'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert "\nGPUs: Some Card\n" in python("-m", "benchmarks", "limits", PATH=str(tmp_path)).stdout


def test_the_gpu_rows_code_runs_on_the_cpu():
    script = """
import json, torch
from benchmarks.resnet import resnet
from benchmarks.rows import GPU, training
from benchmarks.runner import Runner, describe_call

class OneProcess(Runner):  # spares six imports of torch
    def run(self, trial, contestant, *, wrapper, **arguments):
        call, values = describe_call(trial, contestant, arguments), trial(contestant, **arguments)
        self.trials.append(json.loads(json.dumps({"call": call, "values": values})))

training.CASES = training.CASES[:1]  # the others differ only in size
figures = [figure for row in GPU for figure in row.figures(OneProcess(repeats=1, quick=True), "cpu")]
assert all(figure.ratio > 0 for figure in figures)
print(*(figure.target for figure in figures if figure.target), sep=", ")
for model in (resnet(18), resnet(50)):
    print(sum(map(torch.numel, model.parameters())), *model[:-3](torch.zeros(1, 3, 224, 224)).shape[1:])
"""
    targets, *models = python("-c", script, OMP_NUM_THREADS="1").stdout.splitlines()
    assert targets == "value >= 40, ratio >= 10, value < 0.1, ratio >= 0.99"
    assert models == ["11689512 512 7 7", "25557032 2048 7 7"]  # as in torchvision


def test_a_rate_on_a_gpu_includes_the_work_that_is_still_queued(monkeypatch):
    clock = SimpleNamespace(now=0.0, queued=0.0)

    def step():
        clock.now, clock.queued = clock.now + 1, clock.queued + 3

    def synchronize(_device):
        clock.now, clock.queued = clock.now + clock.queued, 0.0

    for module in (gpu, throughput):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(gpu, "synchronize", synchronize)
    assert gpu.rate("cuda", 10, step) == 1 / 4


def test_an_unknown_row_is_refused():
    assert "no row is named tinny" in python("-m", "benchmarks", "tinny", status=2).stderr


@pytest.mark.parametrize(
    ("target", "result"),
    [
        (Target("value", "<", 7), "met"),
        (Target("value", "<", 6), "MISSED"),
        (Target("ratio", ">=", 3), "met"),
        (Target("ratio", ">=", 4), "MISSED"),
        (Target("excess", "<=", 4), "met"),
        (Target("excess", "<=", 3), "MISSED"),
    ],
)
def test_figures_are_judged_by_their_targets(target, result):
    assert Figure("seconds", 6, "rival", 2, target).result == result


def test_contestants_take_turns_and_give_medians(monkeypatch):
    order, figures = [], iter([1, 50, 7, 20, 2, 90, 30])

    def execute(command, _log):
        order.append(json.loads(command[-2])["contestant"])
        Path(command[-1]).write_text(json.dumps({"figure": next(figures)}))

    monkeypatch.setattr("benchmarks.runner.execute", execute)
    results = Runner(repeats=3, quick=False).compare(trainer.touch, ["a", "b", "slow"], once=["slow"])
    assert order == ["a", "b", "slow", "b", "a", "a", "b"]
    assert results == {"a": {"figure": 2}, "b": {"figure": 30}, "slow": {"figure": 7}}


def test_trials_cache_bytecode_and_keep_off_the_users_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("STOKER_ADDRESS", f"ipc://{tmp_path}/socket")
    script = "import os, sys; print(sys.dont_write_bytecode, os.getenv('STOKER_ADDRESS'))"
    assert execute([sys.executable, "-c", script], tmp_path / "log") is None
    assert (tmp_path / "log").read_text() == "False None\n"


def test_a_worker_that_cannot_start_is_not_waited_for():
    with Pool() as pool, pytest.raises(RuntimeError, match="status 1 before it listened"):
        pool.start(1, wrapper=["false"]).address()


def test_a_network_in_use_is_not_shaped(monkeypatch):
    monkeypatch.setattr(network.psutil, "net_if_stats", lambda: {"eth0": SimpleNamespace(isup=True)})
    monkeypatch.setenv("PATH", "")  # so that this test changes no network, even when it fails
    with pytest.raises(RuntimeError, match="needs a new one"), network.shaped_link():
        pass


def test_other_random_draws_than_an_inline_runs_are_refused(tmp_path, monkeypatch):
    def digests(seed: int) -> list[str]:
        with stoker.Loader(sources.Noisy(0), failure.BATCH_SIZE, seed=seed, workers=0, steps=2) as loader:
            return [failure.digest(batch) for batch in loader]

    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError, match="frozen, the batches differ"):
        failure.compare_with_inline({"killed": digests(0), "frozen": digests(1)})


def test_each_set_up_is_counted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        sources.Costly(1, 0)
    assert (tmp_path / sources.Costly.BEGUN).stat().st_size == 2


def test_a_wrong_batch_is_refused():
    source = sources.Tiny()
    batch = source.items[4:8].copy(), np.arange(4, 8)
    trainer.verify(batch, source, 4, 4)
    batch[0][3, 15] += 1
    with pytest.raises(AssertionError, match="differs"):
        trainer.verify(batch, source, 4, 4)


def test_pickles_of_the_frame_are_counted(tmp_path):
    pickle.dumps(sources.Frame([], str(tmp_path / "tally")))
    assert (tmp_path / "tally").stat().st_size == 1


def test_memory_includes_a_memfd_that_nobody_maps():
    script = """
import os
from benchmarks.tree import Tree
from stoker_protocol.system.syscalls import memfd_create
tree = Tree()
before = tree.megabytes()
os.posix_fallocate(memfd_create("ring"), 0, 50_000_000)
print(tree.megabytes() - before)
"""
    assert float(python("-c", script).stdout) == pytest.approx(50, abs=5)
