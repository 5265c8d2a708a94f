"""Say where a source's start-up and samples spend their time, and what to change."""

import argparse
import contextlib
import os
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="module:name", help="a source, or a class or function that builds one")
    add("--step-time", type=float, metavar="S", help="seconds a training step takes: says what keeps up")
    add("--batch-size", type=_size, default=16, metavar="N", help="or `none` (default: 16)")
    add("--samples", type=int, default=10_000, metavar="N", help="stop after so many (default: 10000)")
    add("--seconds", type=float, default=10, metavar="S", help="stop after so much sampling (default: 10)")
    add("--timeout", type=float, default=60, metavar="S", help="for set-up, and one sample (default: 60)")
    add("--workers", type=int, metavar="N", help="executors on this machine (default: as for a Loader)")
    add("--cluster", metavar="ADDRESS", help="measure on its workers (default: STOKER_ADDRESS)")
    add("--collate", default="stack", metavar="HOW", help="stack, pad, list, concat, or module:name")
    add("--json", action="store_true", help="print the report as JSON")
    add("--trace", metavar="FILE", help="write a timeline for https://ui.perfetto.dev")


def run(args: argparse.Namespace) -> int:
    from stoker import profiling
    from stoker.profiling import termination
    from stoker.profiling.request import Request

    names = (
        "source",
        "batch_size",
        "samples",
        "seconds",
        "timeout",
        "step_time",
        "trace",
        "workers",
        "collate",
    )
    try:
        given = {name: getattr(args, name) for name in names}
        request = Request(**given, cluster=args.cluster, worker_init=None, env=None)
        if args.trace is not None:
            open(args.trace, "a").close()
    except ValueError as error:
        args.parser.error(str(error))
    except OSError as error:
        args.parser.error(f"--trace cannot be written: {error}")
    # Whatever the source prints, from Python or from C and whenever, goes to standard error.
    stdout = os.dup(1)
    os.dup2(2, 1)
    if sys.stderr.isatty():
        print("Profiling. Ctrl-C gives the report so far.", file=sys.stderr)
    with termination.deferred():
        report = profiling.run(request)
        with (
            contextlib.suppress(BrokenPipeError),
            open(stdout, "w", encoding=sys.stdout.encoding, errors="backslashreplace") as output,
        ):
            print(report.to_json() if args.json else report, file=output)
    return 130 if report.interrupted else 1 if report.error else 0


def _size(text: str) -> int | None:
    if text.lower() != "none" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a positive integer or `none`, not {text!r}")
    return int(text) if text.isdecimal() else None
