"""`stoker.metrics`: a trainer's own export."""

import gc
import subprocess
import sys

import pytest
from coordination import wait_until
from scraping import HOSTILE, HOSTILE_SHOWN, Scrape
from sources import SLOW, Indexed, failing_at

import stoker
from stoker import metrics


def scrape(server):
    return Scrape(server.port, "stoker_loader_")


def test_it_exports_the_loaders_stats(load, closing, monkeypatch):
    monkeypatch.setenv("STOKER_RUN", "first")
    loader = load(Indexed(10**6, failing_at(5), SLOW), 4, workers=2, on_error="skip", name=HOSTILE)
    server = closing(metrics.serve(loader, port=0))
    first = scrape(server)
    assert first("samples_total") == first("wait_seconds_total") == first("limit") == 0
    assert first("info", loader=HOSTILE_SHOWN, run="first") == 1
    assert not first.series("first_batch_seconds")

    batches = iter(loader)
    wait_until(lambda: next(batches)[0] > 8 and loader.stats()["limit"] == "workers", "a starved trainer")
    found, stats = scrape(server), loader.stats()
    assert found("samples_total", loader=HOSTILE_SHOWN) == stats["samples"] == 4 * stats["batches"] - 1
    assert found("skipped_samples_total") == 1
    assert found("wait_seconds_total") == pytest.approx(stats["wait_seconds"])
    assert found("limit", limit="workers") == found("limit") == 1
    found.check()


def test_loaders_of_one_name_stay_apart_and_none_is_kept_alive(closing):
    first, second = (stoker.Loader(range(size), workers=0) for size in (3, 5))
    server = closing(metrics.serve(first, second, port=0))
    list(first), list(second)
    assert scrape(server)("samples_total", loader="range") == 3
    second.close()
    del first
    gc.collect()
    assert [(each.labels, each.value) for each in scrape(server).series("samples_total")] == [
        ({"loader": "range #2"}, 5)
    ]
    server.close()
    with pytest.raises(ConnectionRefusedError):
        scrape(server)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match=r"stoker\.Loader"):
        metrics.serve([1], port=0)
    with pytest.raises(ValueError, match="port"):
        metrics.serve(port=70_000)


def test_only_those_who_ask_pay_for_the_imports():
    code = "import sys, stoker, stoker.cli.top; print({'prometheus_client', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
