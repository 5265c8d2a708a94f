"""Run trainers on real workers on this machine, under random faults, and check every batch.

The exit status is 1 for a wrong, lost or repeated sample, a hang, a leak, or anything left behind.
The logs are then kept.
"""

import argparse
import math
import os
import secrets
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.soak import cast, report
from benchmarks.soak.run import Soak


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    names = cast.runnable()
    parser.add_argument("trainers", nargs="*", metavar="TRAINER", help=f"default: {', '.join(names)}")
    parser.add_argument("--minutes", type=float, default=20, help="default: 20")
    parser.add_argument("--seed", type=int, metavar="N", help="of the faults and the data (default: random)")
    args = parser.parse_args()
    if unknown := [name for name in args.trainers if name not in names]:
        parser.error(f"no trainer that can run here is named {unknown[0]}; there are {', '.join(names)}")
    if not 0 < args.minutes < math.inf:
        parser.error("--minutes must be more than 0")
    if args.seed is None:
        args.seed = secrets.randbelow(10**6)
    if not 0 <= args.seed < 2**64:
        parser.error("--seed must be from 0 to 2**64 - 1")
    args.trainers = list(dict.fromkeys(args.trainers or names))
    return args


def main() -> int:
    args = parse_arguments()
    for name in [name for name in os.environ if name.startswith("STOKER_")]:
        del os.environ[name]  # STOKER_ADDRESS would send the embedded trainers to a real cluster
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Seed {args.seed}. Logs are in {folder}", flush=True)
    soak = Soak(args.trainers, args.seed, folder)
    soak.run(args.minutes * 60)
    print(report.render(soak))
    if not soak.failures:
        shutil.rmtree(folder)
    return int(bool(soak.failures))


if __name__ == "__main__":
    sys.exit(main())
