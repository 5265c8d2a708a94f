"""What is wrong with start-up, if anything."""

from collections.abc import Iterator

from stoker.profiling import functions
from stoker.profiling.advice import FAT_BYTES, SLOW_SECONDS
from stoker.profiling.figures import Finding, Run, Source, Startup
from stoker.profiling.spans import Span
from stoker.profiling.startup import FRAMEWORKS, Module, Start, attribute_of
from stoker.profiling.units import duration, size
from stoker_worker.profiling.events import Work

# Libraries take their time, and the trainer cannot do without its framework.
_SLOW_LIBRARY_SECONDS = 2.0
_USUAL_BANDWIDTH = 1.25e9


def findings(start: Start, startup: Startup, source: Source, run: Run) -> Iterator[Finding]:
    yield from _imports(start, startup)
    yield from _set_up(start, source)
    if start.pickled and startup.pickle:
        yield from _pickle(start.pickled, startup, source, run)


def _imports(start: Start, startup: Startup) -> Iterator[Finding]:
    packages: dict[str, list[Module]] = {}
    for module in start.modules:
        if not _is_framework(module.span):
            packages.setdefault(module.row.module.partition(".")[0], []).append(module)
    for modules in packages.values():
        seconds = sum(module.row.self_seconds for module in modules)
        stacks = [entry for module in modules for entry in module.stacks]
        own = any(stack and functions.is_users(stack[0].file) for stack, _ in stacks)
        worst = max(modules, key=lambda module: module.row.self_seconds)
        if worst.row.self_seconds >= max(seconds / 2, SLOW_SECONDS if own else 2 * SLOW_SECONDS):
            row, seconds, where = worst.row, worst.row.self_seconds, functions.culprit(worst.stacks)
        elif seconds >= (2 * SLOW_SECONDS if own else _SLOW_LIBRARY_SECONDS):
            row, where = modules[0].row, None
        else:
            continue
        yield Finding(
            "slow_import",
            row.module,
            seconds,
            f"Importing {row.module} takes {duration(seconds)} of {duration(startup.seconds)} of start-up"
            + (f", in {where}" if where else "")
            + (f"; {row.imported_by} imports it." if row.imported_by else "."),
            "If samples need none of that, move it into the function that does. If they do, build the source "
            'with stoker.Factory("module:name"): a warm job on `stoker worker` imports once for all runs.',
        )


def _is_framework(span: Span | None) -> bool:
    while span and not (span.work is Work.IMPORT and str(span.name).partition(".")[0] in FRAMEWORKS):
        span = span.parent
    return span is not None


def _set_up(start: Start, source: Source) -> Iterator[Finding]:
    if start.setup_seconds >= SLOW_SECONDS:
        where = functions.culprit(start.setup)
        summary = f"Set-up takes {'over ' * (not start.through)}{duration(start.setup_seconds)}" + (
            f", most of all in {where}." if where else "."
        )
        fix = "Cache what it computes, or " + (
            "keep the job warm on `stoker worker`, with --preload or cluster.warm()."
            if source.factory
            else "build the source with stoker.Factory: set-up then overlaps with the trainer's start, and "
            "stays warm between runs on `stoker worker`."
        )
        if start.repeats > 1:
            fix = (
                "It leaves a thread or socket, and so runs again in each executor: make that in worker_init."
            )
        yield Finding("slow_setup", where, start.setup_seconds, summary, fix)
    if (seconds := sum(span.seconds for span in start.executor)) >= SLOW_SECONDS:
        work = max(start.executor, key=lambda span: span.seconds).work
        what = "Opening streams" if work is Work.OPEN else work.value
        where = functions.culprit(functions.stacks_of(start.executor))
        yield Finding(
            "slow_executor_start",
            where,
            seconds,
            f"{what} takes {duration(seconds)} in an executor"
            + (f", most of all in {where}." if where else "."),
            "Move what all executors and epochs can share into the source's set-up, which runs once.",
        )


def _pickle(root: Span, startup: Startup, source: Source, run: Run) -> Iterator[Finding]:
    pickle = startup.pickle
    assert pickle
    build = "pass the Factory a path instead" if source.factory else "build the source with stoker.Factory"
    when = 'A fork needs no pickle; a cluster, start="spawn" and a live JAX backend do.'
    if refused := [attribute for attribute in pickle.attributes if attribute.error]:
        first, others = refused[0], ", ".join(attribute.path for attribute in refused[1:])
        summary = f"{first.path} ({first.type}) cannot be pickled: {first.error}."
        summary += f" Nor can {others}." if others else ""
        yield Finding(
            "unpicklable", first.path, 0.0, summary, f"{when} Leave it out in __getstate__, or {build}."
        )
    elif pickle.problem and pickle.problem != "was cut short" and pickle.seconds < SLOW_SECONDS:
        path = attribute_of(_heaviest(root)).path
        yield Finding(
            "unpicklable", path, 0.0, f"Pickling {path} {pickle.problem}.", f"{when} For those, {build}."
        )
    if pickle.bytes >= FAT_BYTES or pickle.seconds >= SLOW_SECONDS:
        fat = attribute_of(_heaviest(root))
        yield Finding(
            "fat_attribute",
            fat.path,
            pickle.seconds + pickle.bytes / (run.bandwidth or _USUAL_BANDWIDTH),
            f"{fat.path} ({fat.type}) makes {size(fat.bytes)} of a pickle of {size(pickle.bytes)}, "
            f"and takes {duration(fat.seconds)} of its {duration(pickle.seconds)}"
            + (f"; pickling {pickle.problem}." if pickle.problem else "."),
            f"{when} For those, {build}, keep the data in a read-only np.memmap, or give the loader a key, "
            "which skips the pickle where the job is warm.",
        )


def _heaviest(span: Span) -> Span:
    """The innermost part that is a good share of the whole, or that pickling never came out of."""

    def weight(part: Span) -> float:
        return part.seconds + part.size / _USUAL_BANDWIDTH

    whole = weight(span)
    while span.children:
        heaviest = max(span.children, key=lambda part: (not part.finished, weight(part)))
        if heaviest.finished and weight(heaviest) < whole / 5:
            break
        span = heaviest
    return span
