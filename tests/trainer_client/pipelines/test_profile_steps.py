"""What the profiler says of pipelines, whose times come from sleeps."""

import subprocess
import sys
import time

import numpy as np
import pytest
from workers import environment

import stoker
from stoker import Pipeline, mix


def tokenize(record):
    time.sleep(0.004)
    return np.arange(8)


def fetch(key):
    time.sleep(0.01)
    return key


def by_label(report):
    return {(step.source, step.step): step for step in report.steps}


def test_each_step_has_its_time_for_a_delivered_item(corpus):
    rows = mix(
        {"web": corpus().filter(bool).map(tokenize), "ready": Pipeline([[1] * 16])}, {"web": 1, "ready": 1}
    )
    report = stoker.profile(rows.pack(16).map(dict), 4, samples=40, step_time=0.001, workers=2)
    steps = by_label(report)
    assert (report.error, report.source.kind) == (None, "pipeline")
    labels = ["0 read", "1 filter(bool)", "2 map(tokenize)", "3 pack(16)", "4 map(dict)"]
    assert [label for source, label in steps if source == "web"] == labels
    slowest = max(report.steps, key=lambda step: step.share)
    assert slowest is steps["web", "2 map(tokenize)"]
    assert slowest.seconds > 0.003  # two records make a row, and half of the rows are the web's
    assert report.advice.executors_needed >= 12
    assert "tokenize" in [function.function for function in report.samples.functions]
    assert "2 map(tokenize)" in str(report) and "concurrency=" in str(report)
    assert report.to_dict()["steps"][0]["source"] == "ready"


@pytest.mark.long
def test_concurrent_maps_are_not_taken_for_copying():
    report = stoker.profile(Pipeline(range(64)).map(fetch, concurrency=2), 8, workers=1)
    assert report.samples.copy_seconds < 0.004 < by_label(report)["source", "1 map(fetch)"].seconds
    assert "most of all in step 1 map(fetch)" in report.verdict


@pytest.mark.long
def test_a_named_pipeline_of_buckets_needs_no_batch_size(tmp_path):
    (tmp_path / "clips.py").write_text(
        "import stoker\nclips = stoker.Pipeline([[1] * n for n in range(1, 9)]).bucket(16)"
    )
    command = [sys.executable, "-m", "stoker", "profile", "clips:clips", "--collate", "pad"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment({}), text=True)
    assert "1 bucket(16)" in output and "can deliver an item" in output


@pytest.mark.long
def test_a_window_that_hangs_or_fails_is_named(corpus):
    pipeline = corpus(1)
    hung = stoker.profile(pipeline.filter(lambda record: time.sleep(60)), timeout=1, seconds=1).error
    assert "0000.jsonl" in hung.message and "<lambda>" in hung.traceback
    assert "line 1 of" in stoker.profile(pipeline.filter(lambda record: 1 / 0)).error.message
