"""`stoker.profile` names the cause that was planted, and none where there is none."""

import json
import random
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import profile_sources as planted
import pytest
from profile_sources import PLANTED, Calling

import stoker
from stoker.profiling import figures, profile_run

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def no_second_import(monkeypatch):
    """Timing the import of `profile_sources` would cost each test an interpreter."""
    monkeypatch.setattr(profile_run, "_AT_HAND", profile_run._AT_HAND | {"profile_sources"})


def profile(source, batch_size=8, workers=2, **options):
    return stoker.profile(source, batch_size, workers=workers, **options)


def only_finding(report):
    assert report.error is None, report
    assert len(report.findings) == 1, report
    assert report.verdict == report.findings[0].summary
    return report.findings[0]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("instance", "indexed"),
        ("Whole", "indexed"),
        ("build", "indexed"),
        ("factory", "indexed"),
        ("callback", "callback"),
        ("batch_callback", "callback"),
        ("mapped", "map"),
        ("cached", "map"),
        ("Iterable", "iterable"),
        ("generator", "iterable"),
        ("streams", "streams"),
    ],
)
def test_a_healthy_source_of_any_kind_gets_no_alarm(name, kind):
    report = profile(f"profile_sources:{name}")
    assert (report.error, report.findings) == (None, []), report
    assert (report.source.kind, report.samples.count, report.samples.mean_bytes) == (kind, 40, 1008)
    assert "No fault found" in str(report)


@pytest.mark.parametrize("source", [stoker.Factory(planted.SlowInit), planted.SlowRestore()])
def test_slow_set_up(source):
    report = profile(source)
    finding = only_finding(report)
    assert finding.cause == "slow_setup" and "read_index" in finding.summary
    assert report.startup.functions[0].function == "read_index"
    assert report.startup.setup_seconds > 0.8 * PLANTED > report.startup.import_seconds


def test_a_fat_attribute_is_named_by_its_path_and_counted_once():
    report = profile(planted.Fat())
    finding = only_finding(report)
    assert (finding.cause, finding.subject) == ("fat_attribute", "source.table.columns['pixels']")
    assert "Factory" in finding.fix and "key" in finding.fix
    assert report.startup.pickle.bytes == pytest.approx(40e6, rel=0.01)


def test_an_unpicklable_attribute_is_no_failure():
    report = profile(planted.Locked())
    finding = only_finding(report)
    assert (finding.cause, finding.subject) == ("unpicklable", "source.cache['lock']")
    assert report.samples.count == 40


def test_one_slow_index_and_a_pickle_that_crashes():
    report = profile(planted.CrashesWhenPickled())
    found = [(finding.cause, finding.subject) for finding in report.findings]
    assert (report.error, found) == (None, [("slow_sample", 23), ("unpicklable", "source")]), report


def test_one_slow_sample_is_named_by_its_key():
    report = profile(stoker.Map(planted.names(), planted.one_slow))
    finding = only_finding(report)
    assert (finding.cause, finding.subject) == ("slow_sample", "file-23")
    assert "fetch_from_tape" in finding.summary
    assert report.samples.p90_seconds < PLANTED / 10 < 0.8 * PLANTED < report.samples.max_seconds


def test_a_slow_first_call_is_not_blamed_on_its_sample():
    assert only_finding(profile(planted.Lazy(), workers=1)).cause == "slow_first_sample"


def test_waiting():
    report = profile(Calling(planted.waits), workers=4)
    assert only_finding(report).cause == "waiting"
    assert report.samples.waiting_seconds > 4 * report.samples.cpu_seconds


def test_computing_is_not_taken_for_waiting_where_cores_are_short():
    report = profile(Calling(planted.computes), workers=6)
    assert report.findings == [], report
    assert report.samples.cpu_seconds == pytest.approx(0.01, rel=0.2)
    assert report.samples.waiting_seconds < report.samples.cpu_seconds / 2
    assert report.samples.functions[0].function == "burn"


def test_time_in_a_last_operator_counts_for_the_callback():
    assert profile(stoker.Map(range(8), planted.one_operator)).samples.functions[0].function == "one_operator"


def test_step_time_advice():
    report = profile(Calling(planted.computes, 16), workers=1, step_time=0.01)
    advice = report.advice
    assert only_finding(report).cause == "too_few_workers"
    assert advice.limit == "workers" and 7 <= advice.cores_needed <= 12 and advice.executors_needed >= 7
    assert advice.bandwidth_needed == pytest.approx(8 * 1008 / 0.01)
    relaxed = profile(Calling(planted.waits, 8), step_time=10)
    assert (relaxed.findings, relaxed.advice.limit, relaxed.advice.executors_needed) == ([], None, 1)


def test_one_slow_stream_names_map():
    finding = only_finding(profile(planted.waiting_stream))
    assert finding.cause == "too_few_streams" and "stoker.Map" in finding.fix


def test_unpickling_objects_adds_to_the_step():
    report = profile(Calling(planted.annotated, 24), step_time=0.2)
    assert only_finding(report).cause == "python_objects"
    assert report.advice.trainer_seconds == pytest.approx(8 * 0.002, rel=0.4)
    assert "Return arrays" in str(report) and "keeps up" not in str(report)


def test_a_subprocess_counts_as_cpu():
    assert profile(Calling(planted.computes_in_a_child, 2)).samples.cpu_seconds > 0.04


def test_a_source_may_open_a_loader_of_its_own():
    report = profile(planted.nested, None)
    assert (report.error, report.samples.count) == (None, 2), report


def test_a_loader_stands_for_what_it_loads():
    with stoker.Loader(planted.Healthy(), 5, collate=planted.summed, workers=0) as loader:
        report = profile(loader)
        assert (report.source.name, report.run.batch_size, report.samples.count) == ("Healthy", 5, 40), report
        assert report.samples.collate_seconds > 0 and next(iter(loader)) == 5
    assert "Name its dataset" in profile(planted.a_loader).error.message


def test_a_long_set_up_is_cut_short_with_its_functions_so_far():
    report = profile(stoker.Factory(planted.endless_index), timeout=1)
    assert report.error.cut_short and report.verdict.startswith("Cut short: set-up"), report
    assert "--timeout 1800" in report.verdict and report.startup.functions[0].function == "burn"


def test_a_slow_collate():
    assert only_finding(profile(planted.Healthy(16), collate=planted.slow_collate)).cause == "slow_collate"


def test_ragged_samples_do_not_end_the_profile():
    report = profile(Calling(planted.ragged))
    assert only_finding(report).cause == "ragged_samples" and report.samples.count == 40


def test_sampling_stacks_does_not_slow_samples():
    bare = statistics.median(planted.many_calls(0) for _ in range(8))
    assert profile(Calling(planted.many_calls, 8), workers=1).samples.cpu_seconds < 2 * bare


def test_it_is_bounded():
    assert profile(planted.Healthy(10**12), samples=50).samples.count == 50
    started = time.monotonic()
    report = profile(stoker.Callback(planted.waits), batch_size=10_000, seconds=0.3)
    assert report.error is None and 0 < report.samples.count < 1000 and time.monotonic() - started < 30


def test_the_callers_source_and_generators_are_unchanged():
    source, items = planted.Drawing(), planted.generator()
    before = random.getstate(), np.random.get_state()[1].tolist(), source.generator.getstate(), sys.path[:]
    assert profile(source).samples.count == profile(items).samples.count == 40
    after = random.getstate(), np.random.get_state()[1].tolist(), source.generator.getstate(), sys.path
    assert after == before and source.seen == [] and len(list(items)) == 40


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("raises", "ValueError"),
        ("crashes", "SIGSEGV"),
        ("hangs", "--timeout"),
        ("hangs_with_the_gil", "--timeout"),
    ],
)
def test_a_failing_sample_leaves_the_report_so_far(function, words):
    timeout = 1 if words == "--timeout" else 60
    report = profile(stoker.Map(range(40), getattr(planted, function)), timeout=timeout)
    error = report.error
    assert (error.stage, error.index) == ("samples", 23), report
    assert words in error.message and f"in {function}" in error.traceback
    assert "stoker_worker" not in error.traceback
    assert report.samples.count >= 16 and "\x1b" not in str(report)


def test_the_trace_is_a_timeline_of_tasks_on_executors(tmp_path):
    profile(Calling(planted.waits, 24), trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tasks, samples, waits = ([e for e in events if e.get("cat") == cat] for cat in ("task", "sample", "wait"))
    assert sorted(event["name"] for event in samples) == sorted(f"sample {index}" for index in range(24))
    assert len(waits) == 3 and all(tracks[task["tid"]].startswith("executor") for task in tasks)
    for sample in samples:
        assert sample["dur"] >= 20_000 and sample["ts"] + sample["dur"] <= waits[-1]["ts"] + waits[-1]["dur"]
        assert any(
            task["tid"] == sample["tid"] and 0 <= sample["ts"] - task["ts"] <= task["dur"] - sample["dur"]
            for task in tasks
        )


def test_the_docs_name_every_key():
    page = (Path(__file__).parents[3] / "docs/profiler.md").read_text()
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    keys = {key for part in vars(figures).values() for key in getattr(part, "__struct_fields__", ())}
    assert "p99_seconds" in keys and keys <= quoted


@pytest.mark.parametrize(
    "wrong",
    [{"samples": 0}, {"seconds": -1}, {"workers": 0}, {"step_time": float("inf")}, {"collate": "heap"}],
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        profile(planted.instance, **wrong)


def test_importing_stoker_does_not_load_the_profiler():
    code = "import sys, stoker.cli.profile; print([name for name in sys.modules if 'profiling' in name])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
