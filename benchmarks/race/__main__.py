"""Race Stoker, at its default settings, against each peer, tuned, and the ceiling. Prints Markdown.

The exit status is 1 if a trial failed. A missed target and a peer that cannot run here are only reported.
"""

import argparse
import json
import signal
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from benchmarks.race import results, schedule, table
from benchmarks.race.fields import FIELDS, INDEXED, PIPELINES, field_of
from benchmarks.race.workloads import WORKLOADS
from benchmarks.runner import compile_stoker

USUAL_WORKLOADS = [name for name, workload in WORKLOADS.items() if not (workload.ranks or workload.data)]
GROUP = [name for name in WORKLOADS if field_of(name) == PIPELINES]
ROUNDS = 12
MINUTES, SECONDS = {INDEXED: 7.5, PIPELINES: 4}, {INDEXED: 0.6, PIPELINES: 1.0}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"any of {' '.join(WORKLOADS)}, or {PIPELINES} for {' '.join(GROUP)}; "
        f"default: {' '.join(USUAL_WORKLOADS)}",
    )
    add(
        "--only",
        metavar="A,B",
        help=f"contestants among {','.join(FIELDS[INDEXED])}, or for {PIPELINES} among "
        f"{','.join(FIELDS[PIPELINES])}; default: all but ray",
    )
    add("--repeats", type=int, metavar="N", help=f"paired rounds; default: {ROUNDS}, or 1 with --quick")
    add(
        "--minutes",
        type=float,
        metavar="M",
        help=f"after {schedule.LEAST_ROUNDS} rounds, begin none that would end later; "
        f"default: {MINUTES[INDEXED]}, {MINUTES[PIPELINES]} for {PIPELINES}, or no limit with --repeats",
    )
    add(
        "--seconds",
        type=float,
        metavar="S",
        help=f"on the clock in each trial; default: {SECONDS[INDEXED]}, {SECONDS[PIPELINES]} for "
        f"{PIPELINES}, or 0.1 with --quick",
    )
    add("--finalists", type=int, default=2, metavar="N", help="peers in the rounds; default: %(default)s")
    add("--quick", action="store_true", help="a smoke run on small batches, whose figures do not count")
    add("--json", type=Path, metavar="FILE", help="write the record there after every trial")
    add("--plot", type=Path, metavar="FILE", help="draw the results in a .png or .svg file")
    add(
        "--render",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="run nothing, and report on these records as one",
    )
    args = parser.parse_args()

    def chosen(kind: str, names: list[str], known: Collection[str]) -> list[str]:
        if unknown := [name for name in names if name not in known]:
            parser.error(f"no {kind} is named {unknown[0]}; the {kind}s are {', '.join(known)}")
        return [name for name in known if name in names]

    named = [each for name in args.workloads for each in (GROUP if name == PIPELINES else [name])]
    args.workloads = chosen("workload", named or USUAL_WORKLOADS, WORKLOADS)
    field, *others = set(map(field_of, args.workloads))
    if others:
        parser.error(f"{', '.join(GROUP)} have contestants of their own: race them apart from the others")
    usual = [name for name in FIELDS[field] if not schedule.has_service(name)]
    args.only = chosen("contestant", usual if args.only is None else args.only.split(","), FIELDS[field])
    if args.repeats is None:
        args.repeats = 1 if args.quick else ROUNDS
        args.minutes = MINUTES[field] if args.minutes is None else args.minutes
    if args.seconds is None:
        args.seconds = 0.1 if args.quick else SECONDS[field]
    if min(args.repeats, args.finalists) < 1 or not 0 < args.seconds <= 60:
        parser.error("--repeats and --finalists must be at least 1, and --seconds above 0 and at most 60")
    if args.minutes is not None and not args.minutes > 0:
        parser.error("--minutes must be above 0")
    for path in filter(None, (args.json, args.plot)):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is not a folder")
    if args.plot and args.plot.suffix not in (".png", ".svg"):
        parser.error("--plot must end in .png or .svg")
    records = []
    for path in args.render or ():
        try:
            records.append(json.loads(path.read_text()))
            table.render(records[-1])
        except (OSError, ValueError, LookupError, TypeError) as error:
            parser.error(f"--render: {path} is not the record of a race ({error!r})")
    args.document = results.merge(records) if records else None
    return args


def interrupt(*_: object) -> None:
    """Only once, so that the contestants' processes are all ended."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def race(args: argparse.Namespace) -> schedule.Document:
    compile_stoker()
    document = schedule.describe(
        args.workloads,
        args.only,
        repeats=args.repeats,
        minutes=args.minutes,
        seconds=args.seconds,
        finalists=args.finalists,
        quick=args.quick,
    )
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, interrupt)
    with tempfile.TemporaryDirectory(prefix="race") as folder:
        try:
            schedule.Race(document, Path(folder), args.json).run()
        except KeyboardInterrupt:
            print("Interrupted: this is what was measured.", file=sys.stderr)
    return document


def main() -> int:
    args = parse_arguments()
    document = args.document if args.render else race(args)
    print(table.render(document))
    if args.plot:
        from benchmarks.race import plot

        plot.draw(document, args.plot)
    failed = not document["setting"]["finished"] or any("error" in each for each in document["trials"])
    return int(failed and not args.render)


if __name__ == "__main__":
    sys.exit(main())
