"""The benchmarks of pipelines: their contestants, checks and verdicts. Nothing here depends on any speed."""

import importlib.util
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import stoker

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks.corpus.documents import END  # noqa: E402
from benchmarks.race import results, schedule, table, verdicts  # noqa: E402
from benchmarks.race.__main__ import GROUP, parse_arguments  # noqa: E402
from benchmarks.race.pipelines import check, trial  # noqa: E402
from benchmarks.race.pipelines.contestants import CONTESTANTS  # noqa: E402
from benchmarks.race.pipelines.job import ROW  # noqa: E402
from benchmarks.race.workloads import WORKLOADS  # noqa: E402
from benchmarks.rows import _opens, _store  # noqa: E402

pytestmark = pytest.mark.long

# One host for all the contestants spares six imports of torch. Each trial checks what it is given.
TRIALS = """
import importlib, json, os, sys
from benchmarks.race import host
from benchmarks.race.pipelines.contestants import CONTESTANTS, ENVIRONMENT, SHARED_IMPORTS
from benchmarks.race.workloads import WORKLOADS
from benchmarks.tree import Tree

os.environ |= ENVIRONMENT
sys.modules["jax"] = None  # which Grain does without
tree = Tree()
for name, workload in json.loads(sys.argv[1]):
    contestant = CONTESTANTS[name]
    for module in *SHARED_IMPORTS, *contestant.IMPORTS:
        importlib.import_module(module)
    variant = contestant.variants(WORKLOADS[workload])[0]
    call = {"workload": workload, "variant": variant, "quick": True, "seconds": 1e-3}
    print(json.dumps([name, workload, host.attempt_in_fork(contestant, call, tree)]), flush=True)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    env = os.environ | {"XDG_CACHE_HOME": str(folder), "PYTHONPATH": str(ROOT)}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=env)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run


@pytest.mark.timeout(400)
def test_each_contestant_delivers_the_right_rows_and_images(python):
    """A resume is of the text, so it covers that workload's loader too."""
    for module in CONTESTANTS.values():
        if not importlib.util.find_spec(module.PACKAGE):
            pytest.skip(f"{module.PACKAGE} is not installed")
    cases = [
        *(["stoker", workload] for workload in ("pack", "tar", "resume")),
        *(["ceiling", workload] for workload in ("tokenise", "pack", "tar")),
        *([name, "resume"] for name in ("zephon", "litdata", "datasets")),
        *([name, "tar"] for name in ("litdata", "datasets", "webdataset")),
        ["grain", "pack"],
    ]
    result = python("-c", TRIALS, json.dumps(cases))
    answers = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("[")]
    assert [answer[:2] for answer in answers] == cases
    for name, workload, values in answers:
        assert values.get(WORKLOADS[workload].headline, 0) > 0, (name, workload, result.stderr)


@pytest.mark.timeout(300)
def test_the_rows_on_packing_and_on_ranks_judge_every_figure(python):
    pytest.importorskip("tokenizers")
    assert " of 6 targets met" in python("-m", "benchmarks", "packing", "ranks", "--quick").stdout


class Corpus:
    def __init__(self):
        lengths = np.random.default_rng(0).integers(50, 1500, 20)
        ends = np.cumsum(lengths)
        self.samples = [np.append(np.arange(a, b), END) for a, b in zip(ends - lengths, ends, strict=True)]

    def joined(self):
        return np.concatenate(self.samples).astype(np.uint16)

    def batch(self):
        rows = list(stoker.Pipeline(self.samples).pack(ROW))
        return [np.stack([row[name] for row in rows]) for name in ("tokens", "positions", "segments")]


def test_right_rows_pass_and_their_padding_is_not_counted():
    corpus = Corpus()
    batch = corpus.batch()
    check.rows(batch, corpus, len(batch[0]))
    assert check.count_tokens(batch) == len(corpus.joined()) < batch[0].size


@pytest.mark.parametrize(
    ("field", "where", "value", "complaint"),
    [
        (0, 9, 40_000, "no document has"),
        (0, 9, END, "no document has"),
        (1, 9, 0, "positions"),
        (2, 9, 2, "segments"),
        (2, -1, 0, "padded in the middle"),
    ],
)
def test_a_wrong_row_is_refused(field, where, value, complaint):
    corpus = Corpus()
    batch = corpus.batch()
    batch[field][1, where] = value
    with pytest.raises(AssertionError, match=complaint):
        check.rows(batch, corpus, len(batch[0]))


def test_a_resume_must_go_on_from_its_state():
    saved = trial.Saved(None, first={1, 2}, following={3, 4, 5, 6})
    trial.check_resumed({3, 5}, saved, exact=True)
    trial.check_resumed({7, 8}, saved, exact=False)
    with pytest.raises(AssertionError, match="would have come next"):
        trial.check_resumed({3, 7}, saved, exact=True)
    with pytest.raises(AssertionError, match="began anew"):
        trial.check_resumed({1, 2}, saved, exact=False)


def record(workload, **figures):
    document = schedule.describe([workload], list(CONTESTANTS), seconds=1, quick=False)
    document["trials"] = [
        {
            "workload": workload,
            "contestant": name,
            "variant": CONTESTANTS[name].variants(WORKLOADS[workload])[0],
            "round": number,
            "values": {WORKLOADS[workload].headline: figure},
        }
        for name, figure in figures.items()
        for number in (1, 2, 3)
    ]
    return document


@pytest.mark.parametrize(
    ("workload", "figures", "result"),
    [
        ("tokenise", {"stoker": 96, "grain": 96, "ceiling": 100}, "met"),
        ("tokenise", {"stoker": 94, "grain": 80, "ceiling": 100}, "MISSED"),
        ("tokenise", {"stoker": 96, "grain": 97, "ceiling": 100}, "MISSED"),
        ("tokenise", {"stoker": 96, "ceiling": 100}, "undecided"),
        ("resume", {"stoker": 1, "grain": 2, "ceiling": 1}, "met"),
        ("resume", {"stoker": 1.5, "grain": 2, "ceiling": 1}, "MISSED"),
        ("resume", {"stoker": 1, "grain": 2, "litdata": 0.5, "ceiling": 1}, "MISSED"),
    ],
)
def test_a_target_in_two_parts_needs_both(workload, figures, result):
    (row,) = results.rows(record(workload, **figures))
    assert verdicts.headline(row).result == result


def test_the_report_has_the_unit_and_says_what_a_peer_does_not_do():
    runs = record("pack", stoker=3, zephon=1), record("resume", stoker=1, grain=2)
    output = table.render(results.merge(runs))
    assert "Ready tokens, packed, tokens/s" in output
    assert "Zephon gives no segments" in output
    assert "Resume: Grain cannot change the world size" in output


def test_pipelines_run_only_when_named_and_apart_from_the_others(monkeypatch, capsys):
    def parsed(*arguments):
        monkeypatch.setattr(sys, "argv", ["race", *arguments])
        return parse_arguments()

    assert not set(parsed().workloads) & set(GROUP)
    assert (parsed("pipelines").workloads, parsed("tar").only) == (GROUP, list(CONTESTANTS))
    with pytest.raises(SystemExit):
        parsed("tar", "jpeg")
    assert "race them apart" in capsys.readouterr().err


def test_the_store_counts_the_bytes_that_it_sends(tmp_path):
    (tmp_path / "digits").write_text("0123456789")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with _store.serving(tmp_path) as store:
        for headers, content in ({}, b"0123456789"), ({"Range": "bytes=7-20"}, b"789"):
            with opener.open(urllib.request.Request(f"{store.url}/digits", headers=headers)) as response:
                assert response.read() == content
    assert store.sent == 13


def test_only_distinct_files_that_were_opened_are_counted(tmp_path):
    for name in "abc":
        (tmp_path / name).touch()
    with _opens.watching([tmp_path]) as opened:
        for path in tmp_path.iterdir():
            path.stat()
        assert opened() == 0
        for name in "aba":
            (tmp_path / name).read_bytes()
        assert opened() == 2
