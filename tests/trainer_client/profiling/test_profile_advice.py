"""What the profiler concludes from given logbooks and figures. No process runs."""

import msgspec
import pytest

from stoker.profiling import advice, driver, functions, text
from stoker.profiling.advice import Cost
from stoker.profiling.profile_run import ProfileRun
from stoker.profiling.report import report_of
from stoker.profiling.request import Request
from stoker.profiling.spans import HERE, Log
from stoker_worker.profiling.events import Began, Described, Ended, Frame, Ticks, Unpacked, Work
from stoker_worker.profiling.logbook import Cores

pytestmark = pytest.mark.long

STACK = (Frame("load", "data.py", 1),)


def fed(log, events):
    log.feed(HERE, b"".join(msgspec.json.encode(event) + b"\n" for event in events), 0.0)
    return log


def span(work, seconds, *inner, name="", place=(), cpu=None, count=0, at=0.0):
    ended = Ended(1, at + seconds, seconds, seconds if cpu is None else cpu, 0.0, count, 8 * count, None)
    return [Began(1, at, work, name, *place), *inner, ended]


def samples(seconds, count=40, stream=None, cpu=None):
    spans = (span(Work.SAMPLE, seconds, name=n, place=(n, stream), cpu=cpu, count=1) for n in range(count))
    return [event for events in spans for event in events]


def request_for(source, **options):
    defaults = {
        "batch_size": 10,
        "samples": 10_000,
        "seconds": 10,
        "timeout": 60,
        "collate": "stack",
        "workers": 4,
    }
    unset = dict.fromkeys(("step_time", "trace", "cluster", "worker_init", "env"))
    return Request(source=source, **defaults | unset | options)


def report(events, *, cores=4, pace=None, stopped=0.0, **options):
    """Of batches of 10 on 4 executors, which came every `pace` seconds."""
    profiled = ProfileRun(request_for("data:Data", **options))
    profiled.executors = {Cores("a", cores): profiled.request.workers}
    profiled.taken.waits = [(n * pace, (n + 1) * pace) for n in range(50 if pace else 0)]
    fed(profiled.log, events).settle(stopped)
    return report_of(profiled)


def causes(report):
    return [finding.cause for finding in report.findings]


def words(report):
    return " ".join(str(report).split())


KEYS = span(Work.BUILD, 0.16, *span(Work.KEYS, 0.16, count=100))


@pytest.mark.parametrize(
    ("events", "limit", "cause"),
    [(KEYS, "keys", "slow_keys"), ([Unpacked(2, 0.016)], "objects", "python_objects")],
)
def test_work_in_the_trainers_thread_adds_to_the_step(events, limit, cause):
    slowed = report(events + samples(1e-5), step_time=0.02)
    assert (slowed.advice.limit, causes(slowed)) == (limit, [cause])
    assert "44% of the time" in slowed.verdict and "keeps up" not in words(slowed)
    assert causes(report(events + samples(1e-5))) == [cause]
    assert "keeps up" in words(report(events + samples(1e-5), step_time=1))


def test_the_trainers_work_is_named_beside_too_few_workers():
    assert causes(report(KEYS + samples(0.1), step_time=0.02)) == ["too_few_workers", "slow_keys"]


@pytest.mark.parametrize("step_time", [0.02, None])
def test_the_slowest_stream_sets_the_pace(step_time):
    quick = [event for stream in (0, 1, 3) for event in samples(0.0005, 200, stream)]
    events = [Described(1, "streams", "Data", None, 4, False), *quick, *samples(0.01, 20, 2)]
    uneven = report(events, step_time=step_time)
    assert [(finding.cause, finding.subject) for finding in uneven.findings] == [("uneven_streams", 2)]
    assert uneven.advice.batch_seconds == pytest.approx(0.1 / 4)
    assert uneven.advice.executors_needed == (step_time and 2)


def test_executors_beyond_the_cores_do_not_compute():
    short = report(samples(0.005), workers=12, cores=2, step_time=0.01)
    assert (short.advice.limit, short.advice.batch_seconds) == ("workers", pytest.approx(0.025))
    assert "raise workers" not in short.findings[0].fix


def test_a_run_far_slower_than_its_samples_does_not_keep_up():
    slow = report(samples(0.004), pace=0.05, step_time=0.02)
    assert (causes(slow), slow.advice.delivered_seconds) == (["slow_delivery"], pytest.approx(0.05))
    assert "only every 50 ms" in words(slow) and "keeps up" not in words(slow)
    assert "keeps up" in words(report(samples(0.004), pace=0.05, step_time=0.1))
    assert report(samples(0.004), pace=0.012, step_time=0.011).advice.limit is None


def test_a_run_too_starved_for_batches_does_not_keep_up():
    spans = (span(Work.SAMPLE, 0.004, place=(n, None), count=1, at=n / 10) for n in range(9))
    assert causes(report([event for events in spans for event in events], step_time=0.02)) == [
        "slow_delivery"
    ]


def test_a_slow_first_batch_is_not_the_runs_pace():
    assert advice.delivered_pace([(0, 5), *((5 + n, 6 + n) for n in range(7))]) == 1
    assert advice.delivered_pace([(0, 5), (5, 10)]) is None


@pytest.mark.parametrize(
    ("queued", "heard", "stopped", "found"),
    [(0.99, 1, 1, []), (0, 0, 1, []), (0, 1, 1, ["slow_sample"]), (0, 0, 5, ["slow_sample"])],
    ids=["queued", "given no core", "running", "in native code"],
)
def test_an_unfinished_sample_is_not_blamed_for_its_queue(queued, heard, stopped, found):
    begun = [Began(2, 0, Work.TASK, ""), Began(2, 0, Work.SAMPLE, 40, 40)]
    ticks = [Ticks(2, heard, [(STACK, heard - queued)], STACK, [queued, queued])] if heard else []
    assert causes(report(samples(0.001) + begun + ticks, stopped=stopped)) == found


def test_more_executors_are_advised_for_waiting_only_on_condition():
    waiting = report(samples(0.02, cpu=0.001), step_time=0.01)
    assert causes(waiting) == ["too_few_workers", "waiting"]
    assert all(finding.fix.startswith("If the") for finding in waiting.findings)
    assert "only if their waits overlap" in words(waiting)
    assert not Cost(10, 0.2, 0.19, 80).mostly_waits


def test_drawing_keys_does_not_use_up_the_timeout():
    log = fed(Log(), [Began(1, 0, Work.BUILD, ""), Began(1, 1, Work.KEYS, "")])
    assert driver.overdue(log, 12.9, seconds=10, timeout=2) is None
    assert driver.overdue(log, 13.1, seconds=10, timeout=2).work is Work.KEYS
    fed(log, [Ended(1, 11, 10, 0, 0, 5, 0, None)])
    assert driver.overdue(log, 11.9, seconds=10, timeout=2) is None
    assert driver.overdue(log, 12.1, seconds=10, timeout=2).work is Work.BUILD


def test_an_import_that_is_cut_short_lists_its_functions():
    events = [
        Began(1, 0, Work.FIND, ""),
        Began(1, 0, Work.IMPORT, "data"),
        Ticks(1, 60, [(STACK, 60)], STACK, []),
    ]
    assert [(row.function, row.seconds) for row in report(events).startup.functions] == [("load", 60)]


def test_stokers_own_imports_are_not_listed():
    inner = span(Work.IMPORT, 0.1, name="zmq") + span(Work.IMPORT, 0.1, name="torch")
    events = span(
        Work.FIND, 0.4, *span(Work.IMPORT, 0.4, *span(Work.IMPORT, 0.3, *inner, name="stoker"), name="data")
    )
    assert [row.module for row in report(events).startup.imports] == ["data", "torch"]


def test_a_function_on_two_machines_is_listed_once():
    files = [
        "/home/a/pkg/data.py",
        "pkg/data.py",
        "/a/site-packages/fft.py",
        "/b/site-packages/fft.py",
        "/home/a/metadata.py",
    ]
    rows = functions.slowest([((Frame("load", file, 1),), 1.0) for file in files])
    assert [row.seconds for row in rows] == [2, 2, 1]


def test_the_title_says_where_executors_are():
    mixed = report([], workers=2)
    mixed.run.executors, mixed.run.workers = 5, ["tcp://a:1"]
    assert text.render(mixed).startswith(
        "data:Data: 3 executors on 1 worker and 2 executors on this machine\n"
    )


def test_the_time_of_copying_is_shown():
    assert "into the batch adds 2 ms a sample" in words(report(span(Work.TASK, 0.02, *samples(0, 10))))


def test_a_dataloader_stands_for_its_dataset():
    data = pytest.importorskip("torch.utils.data")
    dataset = list(range(8))
    given = [
        ({"batch_size": 3}, 3, "stack"),
        ({"batch_size": None}, None, "stack"),
        ({"batch_sampler": data.BatchSampler(dataset, 4, False), "collate_fn": sum}, 4, sum),
    ]
    for options, batch_size, collate in given:
        request = request_for(data.DataLoader(dataset, **options))
        assert (request.source, request.batch_size, request.collate) == (dataset, batch_size, collate)
