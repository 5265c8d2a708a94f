"""Simulate the ranks of one mix on a pool, with the recorded costs. Only the CPU figures are real."""

import argparse

from benchmarks.simulation.mix.deep_state import deep_state
from benchmarks.simulation.mix.scenario import Mix
from benchmarks.simulation.mix.world import World
from benchmarks.simulation.scenario import RECORDED


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulation.mix", description=__doc__)
    parser.add_argument("ranks", type=int)
    for name in ("workers", "batch_size", "warm_up", "steps", "step_seconds", "prefetch"):
        default = getattr(Mix, name)
        parser.add_argument(
            f"--{name.replace('_', '-')}", type=type(default), default=default, help=f"default: {default}"
        )
    parser.add_argument("--loses-a-worker", action="store_true", help="the busiest, before the first step")
    parser.add_argument("--resumed", action="store_true", help="from far into the run")
    settings = vars(parser.parse_args())
    resumed, mix = settings.pop("resumed"), Mix(**settings)
    if min(mix.ranks, mix.workers - mix.loses_a_worker, mix.batch_size, mix.steps, mix.prefetch) < 1:
        parser.error("it takes at least one rank, row, step and batch ahead, and a worker that stays")
    if not (mix.warm_up >= 0 and 0.001 <= mix.step_seconds <= 60):
        parser.error("--warm-up must be at least 0, and --step-seconds from 0.001 to 60")
    for name, value in World(mix, RECORDED, deep_state(mix, RECORDED) if resumed else None).run().items():
        print(f"{name:42}{value:.4g}")


if __name__ == "__main__":
    main()
