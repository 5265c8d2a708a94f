"""Measure Stoker, torch's DataLoader and the ceiling in turn, and print each figure beside its target.

The exit status is 1 if a row could not be measured because a trial failed. A missed target is only reported.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from benchmarks import machine, report
from benchmarks.rows import ROWS
from benchmarks.runner import Runner, TrialError, UnavailableError, compile_stoker


def parse_arguments() -> argparse.Namespace:
    summaries = [f"  {name:9}{module.__doc__.splitlines()[0]}" for name, module in ROWS.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["rows:", *summaries]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument(
        "--quick", action="store_true", help="a smoke run, too short for its figures to count"
    )
    parser.add_argument("--repeats", type=int, metavar="N", help="default: 3, or 1 with --quick")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report and every trial")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in ROWS]:
        parser.error(f"no row is named {unknown[0]}; the rows are {', '.join(ROWS)}")
    if args.repeats is None:
        args.repeats = 1 if args.quick else 3
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: {args.json.parent} is not a folder")
    return args


def measure_row(name: str, runner: Runner) -> report.Row:
    print(f"{name}:", file=sys.stderr)
    try:
        return report.Row(name, ROWS[name].measure(runner))
    except UnavailableError as error:
        return report.Row(name, [], "skipped", str(error))
    except TrialError as error:
        print(error.output, file=sys.stderr)
        return report.Row(name, [], "failed", str(error))


def main() -> int:
    args = parse_arguments()
    compile_stoker()
    runner = Runner(args.repeats, args.quick)
    setting = machine.describe() | {"repeats": args.repeats, "quick": args.quick}
    started = time.perf_counter()
    rows = [measure_row(name, runner) for name in dict.fromkeys(args.rows or ROWS)]
    setting["seconds"] = round(time.perf_counter() - started)

    print(report.render(setting, rows))
    if args.json:
        document = {"setting": setting, "rows": [row.as_json() for row in rows], "trials": runner.trials}
        args.json.write_text(json.dumps(document, indent=2) + "\n")
    return int(any(row.status == "failed" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
