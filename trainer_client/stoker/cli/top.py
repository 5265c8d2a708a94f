"""Show a cluster's trainers, jobs and workers, live."""

import argparse
import os
import signal
import sys
import time

from stoker.cluster import Cluster
from stoker.launch.cluster_options import check_cluster
from stoker_protocol import arguments

_DIAL_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", nargs="?", metavar="ADDRESS", help="default: STOKER_ADDRESS")
    add("--once", action="store_true", help="print one plain snapshot, as when the output is no terminal")
    add("--interval", type=float, default=1, metavar="S", help="between updates (default: 1)")


def run(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.live import Live

    from stoker.reporting import top_view

    try:
        if not (address := args.address or os.environ.get("STOKER_ADDRESS")):
            raise ValueError("ADDRESS is missing, and STOKER_ADDRESS is not set")
        interval = min(arguments.seconds("--interval", args.interval), 1e6)
        options = check_cluster("ADDRESS", address, timeout=_DIAL_SECONDS, only_looking=True)
    except ValueError as error:
        args.parser.error(str(error))
    with Cluster(options) as cluster:
        answer, console = cluster._request("glance"), Console()
        if args.once or not sys.stdout.isatty() or console.is_dumb_terminal:
            print(top_view.plain(cluster.address, answer))
            return 0 if answer.workers else 1
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # and give the screen back
        with Live(console=console, screen=True, auto_refresh=False) as screen:
            while True:
                screen.update(top_view.view(cluster.address, answer, console.height), refresh=True)
                time.sleep(interval)
                answer = cluster._request("glance")
