"""The race: its peers, its checks and its verdicts. Nothing here depends on how fast anything is."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks.race import check, isolation, results, schedule, table, trial  # noqa: E402
from benchmarks.race.contestants import CONTESTANTS  # noqa: E402
from benchmarks.race.workloads import RATE, WORKLOADS, Batches  # noqa: E402
from benchmarks.runner import UnavailableError  # noqa: E402

pytestmark = pytest.mark.long


def race(*arguments: object, status: int = 0, **env: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "benchmarks.race", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | env)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def record(workload: str, **figures: float) -> dict:
    document = schedule.describe(
        [workload], ["stoker", "dataloader", "ceiling"], repeats=1, seconds=1, quick=False
    )
    for name, figure in figures.items():
        contestant, _, variant = name.partition("_")
        values = {WORKLOADS[workload].headline: figure}
        document["trials"].append(
            {"workload": workload, "contestant": contestant, "variant": variant, "values": values}
        )
    return document


@pytest.mark.timeout(300)
def test_every_contestant_runs_and_the_record_alone_gives_the_report(tmp_path):
    path, picture = tmp_path / "race.json", tmp_path / "race.svg"
    output = race("text", "--quick", "--json", path).stdout
    document = json.loads(path.read_text())
    if skipped := [about["skipped"] for about in document["contestants"].values() if "skipped" in about]:
        pytest.skip(skipped[0])
    assert [
        (each["contestant"], each["variant"]) for each in document["trials"] if each["values"][RATE] > 0
    ] == [
        (name, variant)
        for name in sorted(CONTESTANTS, key=schedule.has_service)
        for variant in CONTESTANTS[name].variants(WORKLOADS["text"])
    ]
    assert "Ray Data does not keep the order" in output
    assert race("--render", path, "--plot", picture).stdout == output
    assert "Ray Data" in picture.read_text()


def test_a_peer_that_fails_is_shown_and_the_others_still_run(tmp_path):
    (tmp_path / "torch.py").write_text("")
    result = race("tiny", "--quick", "--only", "dataloader,ceiling", status=1, PYTHONPATH=str(tmp_path))
    assert "DataLoader failed on tiny (pickled arrays): ModuleNotFoundError" in result.stdout
    assert "tiny, ceiling (bare processes)" in result.stderr
    assert "The run took" in result.stdout and "cut off" not in result.stdout


def flip(number, batch):
    batch[0][-1, -1] += 1
    return batch


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (flip, "differs"),
        (lambda _, batch: [batch[0].astype(np.int64), *batch[1:]], "differs"),
        (lambda _, batch: [leaf[:-1] for leaf in batch], "differs|3 samples"),
        (lambda _, batch: batch[1:], "2 arrays"),
        (lambda number, batch: [*batch[:-1], batch[-1] * (number != 1)], "twice"),
    ],
)
def test_a_wrong_batch_fails_the_trial(spoil, complaint, ordered):
    workload = dataclasses.replace(WORKLOADS["text"], batch_size=4)

    @contextlib.contextmanager
    def opener(source, workload, variant):
        batches = (spoil(number, Batches(source, workload)[number]) for number in itertools.count())
        yield lambda: contextlib.nullcontext(batches)

    tree = SimpleNamespace(megabytes=float, cpu_clock=lambda: float)
    contestant = SimpleNamespace(opener=opener, ORDERED=ordered)
    with pytest.raises(AssertionError, match=complaint), trial.run(contestant, "", workload, 0.001, tree):
        pass


def test_only_an_unordered_peer_may_change_the_order():
    check.order([0, 8, 4], 4, ordered=False)
    with pytest.raises(AssertionError, match="out of order"):
        check.order([0, 8, 4], 4, ordered=True)


@pytest.mark.parametrize("name", ["ready", "tiny", "text", "arrays", "nrrd"])
def test_the_fast_collates_match_a_plain_one(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workload = WORKLOADS[name]
    source = workload.make_source()
    check.contents(Batches(source, workload)[2], source, workload, 2 * workload.batch_size)


@pytest.mark.parametrize(
    ("workload", "figures", "place", "met"),
    [
        ("tiny", {"stoker": 150, "dataloader_a": 20, "dataloader_b": 100}, "first", True),
        ("tiny", {"stoker": 149, "dataloader_a": 100, "dataloader_b": 20}, "first", False),
        ("jpeg", {"stoker": 98, "dataloader": 100, "ceiling": 103}, "tied", True),
        ("jpeg", {"stoker": 96, "dataloader": 100, "ceiling": 103}, "BEHIND", False),
        ("cold", {"stoker": 1, "dataloader_a": 2, "dataloader_b": 9}, "first", True),
        ("cold", {"stoker": 2, "dataloader": 1}, "BEHIND", False),
        ("cold", {"stoker": 0.02, "dataloader": 0.01}, "tied", False),
        ("tiny", {"dataloader": 1}, None, None),
    ],
)
def test_stoker_is_judged_against_the_best_variant(workload, figures, place, met):
    (row,) = results.rows(record(workload, **figures))
    assert (row.place, row.met) == (place, met)


def test_a_run_that_was_cut_off_says_so():
    assert "was cut off" in table.render(record("tiny", stoker=1))


def test_ray_is_skipped_without_a_namespace_and_a_missing_peer_too(monkeypatch):
    def version(package):
        if package == "grain":
            raise importlib.metadata.PackageNotFoundError(package)
        return "1"

    def wrapper():
        raise UnavailableError("no namespace")

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(isolation, "wrapper", wrapper)
    output = table.render(schedule.describe(["tiny"], ["grain", "ray"], repeats=1, seconds=1, quick=False))
    assert "Grain was skipped: grain is not installed" in output
    assert "Ray Data was skipped: no namespace" in output


def test_ray_refuses_to_start_outside_its_namespace(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that this test starts nothing, even when it fails
    with pytest.raises(RuntimeError, match="only in the network namespace"):
        CONTESTANTS["ray"].start()


def test_the_namespace_has_nothing_but_loopback():
    try:
        wrapper = isolation.wrapper()
    except UnavailableError as error:
        pytest.skip(str(error))
    script = "import psutil; print(*(name for name, link in psutil.net_if_stats().items() if link.isup))"
    assert subprocess.check_output([*wrapper, sys.executable, "-c", script], text=True) == "lo\n"


def test_bad_arguments_are_refused(tmp_path):
    assert "no contestant is named rae" in race("--only", "rae", status=2).stderr
    (tmp_path / "other.json").write_text("[]")
    assert "is not the record of a race" in race("--render", tmp_path / "other.json", status=2).stderr
