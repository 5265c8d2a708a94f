"""One module a contestant, with its settings. None imports its library until a trial needs it.

Each has:

- `TITLE`, `PACKAGE` and `IMPORTS`: its name in tables, what to install, and what to import off the clock.
- `variants(workload)`: the names of the settings that could be the best for it. A heat chooses one.
  The variant that works in the trainer's own process is named `THREADS`.
- `opener(source, workload, variant)`: a context for what is off the clock. It gives a function that starts a
  loader, as a context that gives the iterator. Or else `trial(workload, seconds, tree)`.

It may have `node(workload)`, for `ranks.py`. It may have `ORDERED = False`, and `start()` if its trials share
a service, which then runs in a network namespace. Such trials are not forked.
"""

from benchmarks.race.contestants import ceiling, dali, dataloader, grain, ray, spdl, stoker

STOKER, CEILING = "stoker", "ceiling"

CONTESTANTS = {
    module.__name__.rpartition(".")[2]: module
    for module in (stoker, dataloader, dali, grain, spdl, ray, ceiling)
}
