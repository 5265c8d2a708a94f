"""One module a row. Each has `measure(runner)`, which returns figures, and its method in its docstring."""

from benchmarks.rows import (
    ahead,
    cold,
    cpu,
    dropin,
    failure,
    frame,
    idle,
    jpeg,
    limits,
    link,
    memory,
    metrics,
    model,
    ready,
    scale,
    simulated,
    skew,
    spread,
    startup,
    tiny,
    training,
    transfer,
    transports,
    warm,
    wide,
    wire,
)

EMBEDDED = ready, tiny, jpeg, skew, spread, frame, startup, cpu, idle, memory, limits, dropin
CLUSTER = warm, cold, wire, link, scale, failure, metrics, transports, wide, model, simulated
GPU = transfer, ahead, training

ROWS = {module.__name__.rpartition(".")[2]: module for module in (*EMBEDDED, *CLUSTER, *GPU)}
