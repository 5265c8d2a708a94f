"""One module a row. Each has `measure(runner)`, which returns figures, and its method in its docstring."""

from benchmarks.rows import cpu, frame, idle, jpeg, limits, memory, ready, skew, spread, startup, tiny

ROWS = {
    module.__name__.rpartition(".")[2]: module
    for module in (ready, tiny, jpeg, skew, spread, frame, startup, cpu, idle, memory, limits)
}
