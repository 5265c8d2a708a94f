"""A trainer's metrics of its pipeline's sources."""

from scraping import Scrape

import stoker.metrics
from stoker import Pipeline, mix


def test_each_source_has_its_counts_and_its_steps(load):
    sources = {"code": Pipeline([[1] * 3, [], [1] * 4]), 'we"b\n': Pipeline([[2] * 8])}
    loader = load(
        mix(sources, dict.fromkeys(sources, 1)).filter(len).pack(4), 4, steps=1, workers=0, name="lm"
    )
    assert len(list(loader)) == 1
    with stoker.metrics.serve(loader, port=0) as server:
        scrape = Scrape(server.port, "stoker_loader_")
    assert scrape("source_items_total", loader="lm") == 4
    assert scrape("source_records_total", source="code", kind="filtered") == 1
    assert scrape("source_tokens_total", source="code", kind="padding") == 1
    assert scrape("source_step_seconds_total", step="2 pack(4)") > 0
    scrape.check()
