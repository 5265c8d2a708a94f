"""The race: its peers, its checks and its verdicts. Nothing here depends on how fast anything is."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks.race import (  # noqa: E402
    check,
    interval,
    isolation,
    lineup,
    ranks,
    results,
    schedule,
    table,
    trial,
    verdicts,
)
from benchmarks.race.contestants import CONTESTANTS  # noqa: E402
from benchmarks.race.workloads import CUT_OFF, FIRST_BATCH, RATE, WORKLOADS, Batches  # noqa: E402
from benchmarks.runner import UnavailableError  # noqa: E402

pytestmark = pytest.mark.long


def race(*arguments: object, status: int = 0, **env: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "benchmarks.race", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | env)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def describe(workloads: list[str], contestants: list[str]) -> dict:
    return schedule.describe(workloads, contestants, repeats=3, seconds=1, finalists=2, quick=False)


def record(workload: str, **figures: list) -> dict:
    """Each CONTESTANT_VARIANT has its heat's figure and then each round's. A dict is all of a trial's
    values."""
    document = describe([workload], ["stoker", "dataloader", "dali", "grain", "spdl", "ceiling"])
    for about in document["contestants"].values():
        about.pop("skipped", None)
    for name, series in figures.items():
        contestant, _, variant = name.partition("_")
        ran = workload if contestant == "stoker" else WORKLOADS[workload].peers_from or workload
        for number, figure in enumerate(series):
            values = figure if isinstance(figure, dict) else {WORKLOADS[workload].headline: figure}
            call = {"workload": ran, "contestant": contestant, "variant": variant, "round": number}
            document["trials"] += [call | {"values": values}] if figure else []
    return document


def row_of(workload: str, **figures: list) -> results.Row:
    (row,) = results.rows(record(workload, **figures))
    return row


@pytest.mark.timeout(300)
def test_every_contestant_runs_and_the_record_alone_gives_the_report(tmp_path):
    path, picture = tmp_path / "race.json", tmp_path / "race.svg"
    output = race("text", "--quick", "--only", ",".join(CONTESTANTS), "--json", path).stdout
    document = json.loads(path.read_text())
    if skipped := [about["skipped"] for about in document["contestants"].values() if "skipped" in about]:
        pytest.skip(skipped[0])
    assert {
        (each["contestant"], each["variant"]) for each in document["trials"] if RATE in each["values"]
    } == {
        (name, variant) for name in CONTESTANTS for variant in CONTESTANTS[name].variants(WORKLOADS["text"])
    }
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


def test_the_interval_is_students_on_the_logarithms():
    ratio = interval.of([1, 2, 4])  # the logarithms to base 2 have a mean of 1 and a deviation of 1
    margin = 2 ** (4.303 / 3**0.5)
    assert dataclasses.astuple(ratio) == pytest.approx((2, 2 / margin, 2 * margin, 3))


STEADY = [None, 100, 100, 100]


@pytest.mark.parametrize(
    ("workload", "figures", "place", "result"),
    [
        ("tiny", {"stoker": [None, 210, 211, 212], "dali": STEADY}, "first", "met"),
        ("tiny", {"stoker": [None, 190, 191, 192], "dali": STEADY}, "first", "MISSED"),
        ("text", {"stoker": [None, 190, 191, 192], "dali": STEADY}, "first", "met"),
        ("tiny", {"stoker": [None, 195, 205, 215], "dali": STEADY}, "first", "undecided"),
        ("jpeg", {"stoker": [None, 90, 95, 101], "dali": STEADY}, "tied", "met"),
        ("jpeg", {"stoker": [None, 20, 40, 120], "dali": STEADY}, "tied", "undecided"),
        ("jpeg", {"stoker": [None, 97, 98, 98], "dali": STEADY}, "BEHIND", "MISSED"),
        ("jpeg", {"stoker": [None, 10], "dali": STEADY}, "undecided", "undecided"),
        # Pairing takes out the drift, and a lucky heat does not count.
        ("jpeg", {"stoker": [None, 55, 111, 222], "dali": [900, 50, 100, 200]}, "first", "met"),
        # The peer with the lower ratio is tied, but the other is surely ahead.
        (
            "jpeg",
            {"stoker": STEADY, "dali": [1, 90, 120, 160], "spdl": [1, 104, 105, 105]},
            "BEHIND",
            "MISSED",
        ),
        (
            "warm",
            {"stoker": [None, 50, 51, 52], "dali": STEADY, "spdl_threads": [1, 1, 1, 1]},
            "first",
            "met",
        ),
        ("cold", {"stoker": [None, 150, 151, 152], "dali": STEADY}, "BEHIND", "MISSED"),
        ("setup", {"stoker": [None, 6, 7, 7], "dali": [{FIRST_BATCH: 25, CUT_OFF: 3}]}, "first", "met"),
        ("tiny", {"dali": STEADY}, "", ""),
    ],
)
def test_stoker_is_judged_by_the_intervals(workload, figures, place, result):
    verdict = verdicts.headline(row_of(workload, **figures))
    assert (verdict.place, verdict.result) == (place, result)


@pytest.mark.parametrize(("processes", "result"), [(3, "met"), (1, "MISSED")])
def test_the_first_batch_is_judged_against_processes_alone(processes, result):
    seconds = {"stoker": 2, "dali": processes, "spdl_threads": 0.1}
    row = row_of("tiny", **{name: [None, *[{FIRST_BATCH: each}] * 3] for name, each in seconds.items()})
    assert verdicts.first_batch(row).result == result


def test_the_heat_chooses_who_runs_beside_stoker():
    heat = {"dataloader_a": (1, 1), "dali_a": (7, 2), "spdl_a": (8, 3), "spdl_threads": (9, 0.1)}
    document = record("tiny", **{name: [{RATE: rate, FIRST_BATCH: s}] for name, (rate, s) in heat.items()})
    turns = lineup.paired(document, "tiny", 1)
    assert [turn[1:] for turn in turns] == [
        ("spdl", "threads", True),
        ("stoker", "defaults", True),
        ("dali", "a", True),
        ("dataloader", "a", False),
        ("ceiling", "bare processes", True),
    ]
    assert lineup.paired(document, "tiny", 2) == turns[::-1]


@pytest.mark.parametrize(("minutes", "rounds"), [(None, 5), (1e-9, 3)])
def test_rounds_end_when_the_time_is_spent(minutes, rounds, tmp_path, monkeypatch):
    host = SimpleNamespace(ask=lambda _: {RATE: 1}, close=lambda: None)
    monkeypatch.setattr(schedule, "Host", lambda *_: host)
    document = describe(["tiny", "text"], ["stoker"])
    document["setting"] |= {"repeats": 5, "minutes": minutes}
    schedule.Race(document, tmp_path, None).run()
    assert [each["workload"] for each in document["trials"]] == ["tiny", "text"] * rounds


def test_merged_runs_are_paired_within_each_run():
    runs = record("tiny", stoker=STEADY, dali=STEADY), record("tiny", stoker=[None, 20], spdl=[None, 10])
    (row,) = results.rows(results.merge(runs))
    assert [ratio.estimate for _, ratio in row.ratios(RATE)] == [1, 2]


def test_the_training_loops_ceiling_is_the_fastest_step_of_the_round():
    ours, alone = {RATE: 90, trial.STALLED: 10}, {RATE: 80, trial.STALLED: 0}
    row = row_of("training", stoker=[None, ours], ceiling=[None, alone])
    assert row.share_of_ceiling.estimate == pytest.approx(0.9)


def test_a_ceiling_that_is_beaten_is_reported():
    output = table.render(
        record("jpeg", stoker=[None, 110, 111, 112], dali=[1, 90, 105, 120], ceiling=STEADY)
    )
    assert "Stoker beat the ceiling" in output
    assert "DALI beat" not in output


def test_ranks_that_are_late_are_stopped_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr(ranks, "CUT_OFF_SECONDS", 0.01)
    stuck = SimpleNamespace(opener=lambda *_: signal.pause())
    with ranks.run(stuck, "", WORKLOADS["setup"].shrunk()) as values:
        output = table.render(record("setup", dali_a=[values]))
    assert "DALI was stopped on setup (a) after 0.01 s. Ranks without a batch: 2." in output
    assert ">0.01*" in output


@pytest.mark.timeout(300)
def test_ranks_run_cold_and_warm_beside_a_peer_that_spawns(tmp_path):
    pytest.importorskip("spdl")
    race("setup", "setup-warm", "--quick", "--only", "stoker,spdl", "--json", tmp_path / "race.json")
    for row in results.rows(json.loads((tmp_path / "race.json").read_text())):
        assert [peer.variant for peer, _ in row.ratios(FIRST_BATCH)] == ["subprocesses"]


def test_a_run_that_was_cut_off_says_so():
    assert "was cut off" in table.render(record("tiny", stoker=[None, 1]))


def test_ray_is_skipped_without_a_namespace_and_a_missing_peer_too(monkeypatch):
    def version(package):
        if package == "grain":
            raise importlib.metadata.PackageNotFoundError(package)
        return "1"

    def wrapper():
        raise UnavailableError("no namespace")

    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(isolation, "wrapper", wrapper)
    output = table.render(describe(["tiny"], ["grain", "ray"]))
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
