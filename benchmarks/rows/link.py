"""Ready-made images at batch 32 over a link of 1 Gbit/s, beside a plain TCP socket on the same link.

The trainer and the worker each have a network namespace, and tc's token bucket shapes the veth pair between
them. Only the batches' own bytes count, so headers keep even the ceiling to about 0.96. The shaper alone
sets the pace, so each runs once. Batches half received when the clock starts or stops blur it by 1 or 2%.
"""

from benchmarks import network, plain_tcp, sources, throughput
from benchmarks.contestants import CEILING, STOKER, WORKERS
from benchmarks.pool import Pool
from benchmarks.report import Figure, Target, versus
from benchmarks.runner import Runner, Values

BATCH_SIZE = 32
RATE = "Gbit/s"


def measure(runner: Runner) -> list[Figure]:
    wrapper, seconds = network.isolation(), 0.3 if runner.quick else 4
    results = runner.compare(
        trial, [STOKER, CEILING], once=[STOKER, CEILING], wrapper=wrapper, seconds=seconds
    )
    return [versus(results, RATE, CEILING, Target("value", ">=", 0.9))]


def trial(contestant: str, seconds: float) -> Values:
    with network.shaped_link() as on_far, Pool() as pool:
        if contestant == CEILING:
            values = plain_tcp.ceiling(network.NEAR, BATCH_SIZE, seconds, wrapper=on_far)
        else:
            source, worker = sources.Ready(), pool.start(WORKERS, network.FAR, wrapper=on_far)
            with pool.warm_loader([worker], source, BATCH_SIZE) as loader:
                values = throughput.steady(loader, source, BATCH_SIZE, seconds)
    return {RATE: values["GB/s"] * 8}
