"""What one real worker counts."""

import time

import numpy as np
import pytest
from coordination import hang
from networks import ANOTHER_PYTHON, Proxy
from scraping import HOSTILE, HOSTILE_SHOWN, Trainer, scrape_when
from sources import SLOW, Indexed, dying_once, failing_at, row

import stoker


def changes_type(index):
    return np.full(4096, index, np.float64 if index == 37 else np.float32)


def several(index):
    return [index] * (1 + index % 3)


COUNTED = {
    "whole tasks": (Indexed(64), {}),
    "split batches": (Indexed(64, row, SLOW), {}),
    "a collate task": (Indexed(64, row, SLOW), {"collate": np.stack}),
    "rows and then a collate task": (Indexed(64, changes_type, SLOW), {"prefetch": 1}),
    "concat": (Indexed(64, several, SLOW), {"collate": "concat"}),
    "skipped samples": (Indexed(64, failing_at(3, 40), SLOW), {"on_error": "skip"}),
}


@pytest.mark.parametrize("case", COUNTED)
@pytest.mark.long_after_first
def test_the_counters_agree_with_what_was_delivered(pod, connect, load, case):
    source, options = COUNTED[case]
    # Nothing is prefetched past the end of a sampler.
    loader = load(source, 8, cluster=connect(pod), name=case, sampler=range(64), **options)
    assert len(list(loader)) == 8
    stats = loader.stats()
    found = scrape_when(pod, "samples_total", lambda count: count >= stats["samples"], loader=case)
    assert found("samples_total", loader=case) == stats["samples"]
    assert found("batch_bytes_total", loader=case) == pytest.approx(stats["bytes"], rel=0.01)
    assert found("busy_seconds_total", loader=case) >= 64 * source.delay
    if case == "split batches":
        assert found("sample_seconds_count", loader=case) == 64
        assert found("sample_seconds_bucket", loader=case, le="0.01") == 0
        assert found("sample_seconds_sum", loader=case) >= 64 * SLOW


def test_a_worker_starts_at_zero_and_counts_what_goes_wrong(serve, connect, load, journal):
    worker = serve("--metrics-port", 0)
    first = scrape_when(worker, "ready", bool)
    counters = [sample for each in first.families if each.type != "gauge" for sample in each.samples]
    assert {sample.value for sample in counters} == {0}
    assert first("samples_total") == 0
    assert first("executors") == 2

    def hangs_once(index):
        return hang() if index == 1 and journal.first_time("hang") else index

    def fails_to_set_up():
        raise OSError("no such data set")

    cluster = connect(worker)
    once = {"cluster": cluster, "sampler": range(4)}
    list(load(Indexed(4, dying_once(journal, 1, 2)), **once))
    list(load(Indexed(4, hangs_once), sample_timeout=0.5, **once))
    failing = Indexed(4, failing_at(0, 3))
    list(load(failing, on_error="skip", **once))
    with pytest.raises(stoker.SampleError):
        list(load(failing, cluster=cluster, sampler=[0]))
    with pytest.raises(stoker.SourceError):
        list(load(stoker.Factory(fails_to_set_up), **once))
    cluster.evict(failing)
    with pytest.raises(stoker.AuthError):
        connect(worker, token="another token of enough length")

    found = scrape_when(worker, "refused_connections_total", bool, reason="auth")

    def counts(name):
        return {next(iter(each.labels.values())): each.value for each in found.series(name) if each.value}

    assert counts("executor_restarts_total") == {"crash": 2, "timeout": 1}
    assert counts("errors_total") == {"forgiven": 2, "sample": 1, "job": 1}
    assert counts("starts_total") == {"cold": 4, "warm": 1}
    assert counts("job_evictions_total") == {"asked_for": 1}
    assert counts("jobs") == {"warm": 3}
    assert found("setup_seconds_count") == 3
    assert found("job_memory_bytes", source="Indexed", state="active") > 3 << 20
    assert found("job_memory_bytes", state="idle") == 0


def test_a_worker_that_cannot_serve_says_so(serve, connect):
    worker = serve("--metrics-port", 0, "--preload", "nowhere:data", files=ANOTHER_PYTHON)
    with pytest.raises(stoker.ClusterError):
        connect(worker)
    worker.wait_for("job_failed")
    scrape_when(worker, "refused_connections_total", bool, reason="mismatch")
    found = scrape_when(worker, "errors_total", bool, kind="job")
    assert found("ready") == found("starts_total") == found("refused_connections_total", reason="auth") == 0


def test_a_job_that_outgrows_the_memory_is_counted(serve, connect, load):
    worker = serve("--metrics-port", 0, "--memory", 1 << 20)
    with pytest.raises(stoker.SourceError, match="memory"):
        list(load(Indexed(10**6, delay=SLOW), cluster=connect(worker)))
    # One that got ready before it was weighed is set up again, and a reading may be from between the two.
    found = scrape_when(
        worker, "job_evictions_total", lambda count: count == len(worker.events("job_failed")) > 0
    )
    assert found("job_evictions_total", reason="too_large") == found("job_evictions_total")
    assert found("job_memory_limit_bytes") == 1 << 20


@pytest.mark.long
def test_a_profile_leaves_no_trace(serve, connect):
    worker = serve("--metrics-port", 0)
    assert stoker.profile(range(3), cluster=connect(worker)).error is None
    worker.wait_for("job_evicted", 2)
    with pytest.raises(stoker.AuthError):  # which shows when the readings are newer than the profile
        connect(worker, token="another token of enough length")
    found = scrape_when(worker, "refused_connections_total", bool, reason="auth")
    counters = [sample for each in found.families if each.type != "gauge" for sample in each.samples]
    assert {sample.name for sample in counters if sample.value} == {"stoker_worker_refused_connections_total"}
    assert "profil" not in found.text


def test_tasks_that_never_end_show_as_busy(pod, connect, load):
    source = Indexed(16, lambda index: hang())
    load(source, 16, cluster=connect(pod), name="hangs").start_async_prefetch()
    found = scrape_when(pod, "busy_seconds_total", lambda seconds: seconds > 0.5, loader="hangs")
    assert found("busy_executors") == 2
    assert found("trainers") == 1
    assert found("samples_total", loader="hangs") == 0


def test_a_name_stays_text(pod, connect, load, monkeypatch):
    monkeypatch.setenv("STOKER_RUN", HOSTILE)
    source = type('Odd\nclass"', (Indexed,), {})(4)
    list(load(source, cluster=connect(pod), name=HOSTILE, sampler=range(4)))
    found = scrape_when(pod, "samples_total", lambda count: count == 4, loader=HOSTILE_SHOWN)
    assert found("samples_total", run=HOSTILE_SHOWN) == 4
    assert found.series("job_memory_bytes", source='Odd\\nclass"')
    found.check()


def test_a_wait_for_set_up_is_told_from_a_wait_for_samples(pod, connect, load, journal, closing):
    def set_up():
        journal.wait("go")
        return Indexed(10**6, delay=SLOW)

    closing(Trainer(load(stoker.Factory(set_up), 4, cluster=connect(pod), name="cold")))
    waited = "trainer_wait_seconds_total"
    found = scrape_when(pod, waited, lambda seconds: seconds > 0.5, loader="cold")
    assert found(waited, loader="cold") == found(waited, loader="cold", cause="setup")
    assert found("jobs", state="warming") == 1
    journal.note("go")
    found = scrape_when(pod, waited, bool, loader="cold", cause="workers")
    later = scrape_when(pod, waited, lambda seconds: seconds > found(waited, loader="cold"), loader="cold")
    assert later(waited, loader="cold", cause="setup") == found(waited, loader="cold", cause="setup")
    scrape_when(pod, "backlog_tasks", bool)


def test_a_slow_link_is_named_and_raises_no_demand(pod, connect, load, closing):
    def slowly(chunk):
        time.sleep(len(chunk) / 4e6)
        return chunk

    cluster = connect(closing(Proxy(pod, slowly)))
    cluster.warm(source := Indexed(10**6, row))
    closing(Trainer(load(source, 16, cluster=cluster, name="far", prefetch=8)))
    waited = "trainer_wait_seconds_total"
    found = scrape_when(pod, waited, lambda seconds: seconds > 1.5, loader="far")
    assert found(waited, loader="far", cause="network") > 2 * found(waited, loader="far", cause="workers")
    assert found("demand_seconds_total", loader="far") == found("busy_seconds_total", loader="far") > 0
    scrape_when(pod, "unsent_bytes", bool)
