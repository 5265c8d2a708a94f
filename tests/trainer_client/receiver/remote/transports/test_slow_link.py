"""A slow link is told from slow workers, and from frozen ones."""

import json
import os

import pytest
from networks import Host, require
from workers import address_of

pytestmark = [pytest.mark.long, pytest.mark.of_the_transport]

SHAPE = "tc qdisc add dev lo root tbf rate 160mbit burst 256k latency 50ms"


def test_a_link_so_slow_that_a_frame_takes_over_a_second(serve, script, closing):
    """Workers that are taken for frozen would take each other's tasks for ever."""
    host = closing(Host())
    rate = "48mbit" if os.environ.get("STOKER_TRANSPORT") == "ucx" else "12mbit"  # frames of 4 and of 1 MiB
    require(*host.prefix, *SHAPE.replace("160mbit", rate).split())
    workers = [serve(prefix=host.prefix, executors=1) for _ in range(2)]
    trainer = script(
        f"""
        import itertools, psutil
        size = {int(rate[:2])} // 6 << 20
        source = stoker.Map(range(4), lambda index: np.full(size, index, np.uint8))
        with stoker.Loader(source, None, cluster={address_of(*workers)!r}, prefetch=4) as loader:
            assert [batch.max() for batch in itertools.islice(loader, 3)] == [0, 1, 2]
        print(psutil.net_io_counters().bytes_sent / size)
        """,
        host.prefix,
    )
    assert float(trainer.output()) < 12  # batches' worth on the wire


def test_a_shaped_link_is_named(serve, script, closing):
    host = closing(Host())
    require(*host.prefix, *SHAPE.split())
    worker = serve(prefix=host.prefix)
    trainer = script(
        f"""
        import itertools, json, time

        def limit(size, seconds):
            source = stoker.Callback(lambda info: time.sleep(seconds) or np.zeros(size, np.uint8))
            with stoker.Loader(source, 4, cluster={worker.address!r}) as loader:
                list(itertools.islice(loader, 15))
                return loader.stats()

        print(json.dumps([limit(10_000, 0.02), limit(250_000, 0)]))
        """,
        host.prefix,
    )
    slow_samples, large_samples = json.loads(trainer.output())
    assert (slow_samples["limit"], large_samples["limit"]) == ("workers", "network")
    assert 0.4 < large_samples["network_wait_seconds"] <= large_samples["wait_seconds"]
