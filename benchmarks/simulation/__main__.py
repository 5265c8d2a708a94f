"""Simulate one pool with the recorded costs, so that the result depends on no machine or load."""

import argparse

from benchmarks.simulation import scenario
from benchmarks.simulation.world import World


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("workers", type=int, help="there is a trainer for every two")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=120, help="that are measured; default: 120")
    parser.add_argument("--speed", type=float, default=1, help="make samples this many times quicker")
    args = parser.parse_args()
    if args.workers < 2 or not (args.seconds > 0 and args.speed > 0):
        parser.error("it takes at least 2 workers, and --seconds and --speed above 0")
    described = scenario.mixed(args.workers, seconds=args.seconds, speed=args.speed, seed=args.seed)
    print(f"recorded {scenario.RECORDED}")
    for name, value in World(described, scenario.RECORDED).run().items():
        print(f"{name:28}{value:.4g}")


if __name__ == "__main__":
    main()
