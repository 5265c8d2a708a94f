"""Serve trainers, and keep their jobs warm."""

import argparse

from stoker_protocol import arguments
from stoker_protocol.limits import MAX_WORKERS
from stoker_protocol.net import addresses, data_threads
from stoker_protocol.sources import Factory
from stoker_protocol.system import compiled_loops, machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", required=True, action="append", metavar="ADDRESS", help="tcp://host:port or ipc://path")
    add("--executors", type=int, metavar="N", help="how many run at once (default: the usable cores)")
    add(
        "--data-port",
        type=int,
        default=0,
        metavar="P",
        help="where batches are fetched (default: a free one)",
    )
    add("--metrics-port", type=int, metavar="P", help="serves /metrics, /healthz and /readyz")
    add("--preload", action="append", default=[], metavar="module:name", help="a job to set up now, and keep")
    add("--memory", type=int, metavar="BYTES", help="for all jobs (default: 80%% of the usable memory)")
    add("--disk", type=int, metavar="BYTES", help="for shipped code and packages (default: 8 GiB)")
    add("--no-shipped-packages", action="store_true", help="take no installed packages from trainers")
    add("--idle-seconds", type=float, default=21_600, metavar="S", help="how long an unused job stays")
    add("--drain-seconds", type=float, default=25, metavar="S", help="how long a drain may take")


def run(args: argparse.Namespace) -> int:
    from stoker_worker.service.jobs import DEFAULT_DISK
    from stoker_worker.service.main import Config, serve

    executors = machine.usable_cores() if args.executors is None else args.executors
    memory = machine.usable_memory() * 4 // 5 if args.memory is None else args.memory
    try:
        config = Config(
            listen=[addresses.parse("--listen", text, listening=True).endpoints[0] for text in args.listen],
            executors=arguments.integer("--executors", executors, 1, MAX_WORKERS),
            data_port=arguments.integer("--data-port", args.data_port, 0, 65535),
            metrics_port=args.metrics_port
            and arguments.integer("--metrics-port", args.metrics_port, 0, 65535),
            preload=[_checked_target(target) for target in args.preload],
            memory=arguments.integer("--memory", memory, 1),
            idle_seconds=arguments.seconds("--idle-seconds", args.idle_seconds, zero=True),
            drain_seconds=arguments.seconds("--drain-seconds", args.drain_seconds, zero=True),
            compiled=compiled_loops.why_missing() is None,
            disk=arguments.integer("--disk", DEFAULT_DISK if args.disk is None else args.disk, 1),
            packages=not args.no_shipped_packages,
        )
        data_threads.asked()
    except ValueError as error:
        args.parser.error(str(error))
    serve(config)
    return 0


def _checked_target(target: str) -> str:
    try:
        Factory(target)
    except ValueError:
        raise ValueError(f"--preload must be module:name, not {arguments.show(target)}") from None
    return target
