"""Check the way to a cluster: workers, versions, warm jobs, real batches and bandwidth."""

import argparse
import contextlib
import os
import time

import numpy as np

import stoker
from stoker.cluster import Cluster, WorkerInfo, workers_in
from stoker.launch.cluster_options import ClusterOptions, check_cluster
from stoker_protocol.arguments import show
from stoker_protocol.pattern import Pattern
from stoker_protocol.system.compiled_loops import HOW_TO_COMPILE

_BATCH = 16
_SECONDS = 0.5
_LOOPS = {True: ", loops compiled", False: ", loops not compiled", None: ""}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "address",
        nargs="?",
        default=os.environ.get("STOKER_ADDRESS"),
        metavar="ADDRESS",
        help="default: STOKER_ADDRESS",
    )
    add("--transport", choices=("auto", "zmq", "ucx"), default="auto", help="how batches travel")
    add("--encrypt", action="store_true", help="encrypt batches too")
    add("--timeout", type=float, default=10, metavar="S", help="how long to wait for workers (default: 10)")


def run(args: argparse.Namespace) -> int:
    try:
        if args.address is None:
            raise ValueError("ADDRESS is missing, and STOKER_ADDRESS is not set")
        given = {"encrypt": args.encrypt, "timeout": args.timeout, "outage_timeout": args.timeout}
        options = check_cluster("ADDRESS", args.address, transport=args.transport, only_looking=True, **given)
    except ValueError as error:
        args.parser.error(str(error))
    with Cluster(options) as cluster:
        answer = cluster._request("workers")
        workers, problems = workers_in(answer), list(answer.problems)
        data_paths = {worker.address: worker.data_path for worker in answer.workers}
        for worker in workers:
            _describe(worker)
            try:
                if not worker.draining:
                    print(f"  {_try_batches(worker, options)} over {data_paths[worker.address]}", flush=True)
            except stoker.StokerError as error:
                problems.append(f"worker {worker.address} answers, but gives no batch: {error}")
    for problem in problems:
        print(f"PROBLEM: {problem}")
    print(f"{len(workers)} worker(s) answer, with {sum(w.executors for w in workers)} executor(s).")
    return 1 if problems or not workers else 0


def _describe(worker: WorkerInfo) -> None:
    print(
        f"{worker.address} ({show(worker.name)}): Stoker {worker.version}, Python {worker.python}, "
        f"{worker.executors} executor(s), {len(worker.jobs)} job(s){_LOOPS[worker.compiled]}"
    )
    if worker.compiled is False:
        print(f"  Small samples cost several times as much there. {HOW_TO_COMPILE}.")
    for job in worker.jobs:
        state = ("warm" if job.ready else "setting up") + ", preloaded" * job.preloaded
        use = f"{job.memory >> 20} MiB, {job.loaders} loader(s)"
        print(f"  job {show(job.name)}: {state}, {job.age:.0f} s old, {use}")


def _try_batches(worker: WorkerInfo, options: ClusterOptions) -> str:
    settings = options.settings
    source = Pattern()
    with (
        Cluster(options.only([worker.address])) as alone,
        stoker.Loader(source, _BATCH, cluster=alone, shard=(0, 1)) as loader,
    ):
        try:
            started = time.perf_counter()
            loader.block_till_ready_async_prefetch(max(30.0, settings.timeout))
            batches = iter(loader)
            if not np.array_equal(next(batches), np.stack([source[index] for index in range(_BATCH)])):
                raise stoker.ClusterError("its first batch has wrong bytes")
            first, size, started = time.perf_counter() - started, 0, time.perf_counter()
            while (elapsed := time.perf_counter() - started) < _SECONDS:
                size += next(batches).nbytes
        except TimeoutError:
            raise stoker.ClusterError("none came in time. Is it overloaded?") from None
        finally:
            with contextlib.suppress(stoker.StokerError):
                alone.evict(source)
    rate = f"{size / elapsed / 1e6:,.0f} MB/s"
    encrypted = settings.encrypt and not worker.address.startswith("ipc:")
    return f"first batch of a cold job in {first:.2f} s; bandwidth {rate}" + ", encrypted," * encrypted
