"""Overlap the compilation of a jax.jit step with the loader's set-up and prefetch, and measure what it saves.

Each run is a fresh process, timed from after its imports to the end of its first training step. Set-up
imports scikit-learn and reads the digits, and XLA compiles the step of train_jax.py. At best, overlap saves
the shorter of the two. It needs a core for each, and on a busy machine it may save nothing.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

ORDERS = ("in sequence", "overlapped")


def start_up(overlap: bool) -> dict[str, float]:
    import digits
    import jax
    import numpy as np
    import train_jax

    import stoker

    started = time.perf_counter()
    # A Factory moves set-up to the worker. Built before JAX's backend starts, the loader can fork.
    source = stoker.Factory(digits.Digits, kwargs={"train": True})
    with stoker.Loader(source, digits.BATCH_SIZE, shuffle=True, to="jax", prefetch=8) as loader:
        loader.start_async_prefetch()
        if not overlap:
            loader.block_till_ready_async_prefetch()

        compiling = time.perf_counter()
        state = train_jax.initial_state()
        images = jax.ShapeDtypeStruct((digits.BATCH_SIZE, digits.SIDE, digits.SIDE), np.float32)
        labels = jax.ShapeDtypeStruct((digits.BATCH_SIZE,), np.int32)
        step = train_jax.step.lower(state, images, labels).compile()
        compiled = time.perf_counter()

        loader.block_till_ready_async_prefetch()
        state, loss = jax.block_until_ready(step(state, *next(iter(loader))))
        return {
            "total": time.perf_counter() - started,
            "compiling": compiled - compiling,
            "loss": float(loss),
        }


def in_fresh_process(order: str) -> dict[str, float]:
    """JAX keeps what it has compiled, and Python what it has imported."""
    command = [sys.executable, __file__, "--only", order]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="runs in each order, whose medians are shown")
    parser.add_argument("--only", choices=ORDERS, help="make one run, and print its figures as JSON")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.only:
        print(json.dumps(start_up(overlap=args.only == "overlapped")))
        return

    runs: dict[str, list[dict[str, float]]] = {order: [] for order in ORDERS}
    for _ in range(args.repeats):
        for order in reversed(ORDERS):  # so that a cold disk cache counts against the overlap
            runs[order].append(in_fresh_process(order))
    totals = []
    for order, results in runs.items():
        total, compiling, loss = (statistics.median(each[name] for each in results) for name in results[0])
        print(f"{order}: {total:.2f} s, of which compiling {compiling:.2f} s; first loss {loss:.6f}")
        totals.append(total)
    print(f"time saved: {totals[0] - totals[1]:.2f} s")


if __name__ == "__main__":
    main()
