"""One module a row. Each has `measure(runner)`, which returns figures, and its method in its docstring."""

from benchmarks.rows import (
    ahead,
    cached,
    cold,
    collates,
    dropin,
    epochs,
    failure,
    frame,
    idle,
    latency,
    leaves,
    limits,
    link,
    many,
    memory,
    metrics,
    model,
    objects,
    packages,
    packing,
    ranks,
    saving,
    scale,
    shards,
    shared,
    simulated,
    simulated_mix,
    spread,
    startup,
    training,
    transfer,
    transports,
    warm,
    wide,
    wire,
)

EMBEDDED = spread, frame, startup, idle, memory, limits, dropin, epochs, leaves, collates, saving
CLUSTER = (
    warm,
    cold,
    packages,
    wire,
    link,
    latency,
    scale,
    failure,
    metrics,
    transports,
    wide,
    model,
    simulated,
)
REUSE = cached, shared
PIPELINES = shards, packing, ranks, objects, many, simulated_mix
GPU = transfer, ahead, training

ROWS = {
    module.__name__.rpartition(".")[2]: module for module in (*EMBEDDED, *CLUSTER, *REUSE, *PIPELINES, *GPU)
}
