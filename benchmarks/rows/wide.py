"""Ready-made images into one trainer from 8 workers over loopback, on a machine with 16 cores or more.

Each worker has one executor. UCX's TCP is measured too where the ucx extra is installed.
"""

from benchmarks.report import Figure, Target
from benchmarks.rows import transports
from benchmarks.runner import Runner, UnavailableError, Values
from stoker_protocol.net.ucx import devices
from stoker_protocol.system import machine

CORES = 16
WORKERS = 8


def measure(runner: Runner) -> list[Figure]:
    if (cores := machine.usable_cores()) < CORES:
        raise UnavailableError(f"it needs {CORES} cores for the workers and the receiver, and has {cores}")
    return figures(runner, WORKERS)


def figures(runner: Runner, workers: int) -> list[Figure]:
    ways = ["zmq", "ucx"] if devices.installed() else ["zmq"]
    results = runner.compare(trial, ways, workers=workers, seconds=0.2 if runner.quick else 3)
    return [
        figure
        for way in ways
        for figure in (
            Figure(f"GB/s, {way}", results[way]["GB/s"], target=Target("value", ">=", 10)),
            Figure(f"cores of the receiver, {way}", results[way]["cores"], target=Target("value", ">=", 2)),
        )
    ]


def trial(contestant: str, workers: int, seconds: float) -> Values:
    return transports.fetch(contestant, seconds, workers, executors=1)
