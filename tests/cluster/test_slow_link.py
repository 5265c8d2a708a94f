"""`stats()` tells a slow link from slow workers, on the same link."""

import json

from networks import Host, require

SHAPE = "tc qdisc add dev lo root tbf rate 160mbit burst 256k latency 50ms"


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
