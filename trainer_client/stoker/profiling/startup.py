"""Start-up, as the log shows it: imports, set-up and the pickle."""

from dataclasses import dataclass

from stoker.profiling import functions
from stoker.profiling.figures import Attribute, Import, Pickle, Startup
from stoker.profiling.functions import Stacks
from stoker.profiling.spans import FRESH, HERE, Log, Process, Span
from stoker_worker.profiling.events import Defined, Pickling, Work

FRAMEWORKS = ("torch", "jax", "tensorflow")
_OURS = ("stoker", "stoker_protocol", "stoker_worker")
_ROWS = 10
_SET_UP = (Work.FIND, Work.UNPICKLE, Work.BUILD)
_IN_EXECUTOR = (Work.WORKER_INIT, Work.SET_EPOCH, Work.OPEN)


@dataclass
class Module:
    span: Span
    row: Import
    stacks: Stacks


class Start:
    """Of the process that was through set-up first, or else got furthest."""

    def __init__(self, log: Log) -> None:
        roots = {
            process: found
            for process, spans in log.roots.items()
            if (found := [span for span in spans if span.work in _SET_UP])
        }
        fresh = [span for process in roots if process.machine == FRESH for span in roots[process]]
        candidates = [process for process in roots if process.machine != FRESH]
        chosen = min(candidates, key=lambda process: _rank(process, roots[process]), default=None)
        self.machine = chosen and chosen.machine
        self.repeats = sum(process.machine == self.machine for process in candidates)
        spans = [span for root in fresh + (roots[chosen] if chosen else []) for span in root.family()]
        built = [span for span in spans if span.work in (Work.UNPICKLE, Work.BUILD)]
        self.setup = functions.stacks_of(built)
        self.setup_seconds = sum(span.own_seconds for span in built)
        self.through = all(span.finished for span in spans)
        self.modules = [self._module(span, log.notes(Defined)) for span in spans if span.work is Work.IMPORT]
        self.executor = max(_executors(log), key=lambda found: sum(s.seconds for s in found), default=[])
        self.keys = max(log.spans(Work.KEYS), key=lambda span: span.seconds, default=None)
        self.pickled = next((span for span in log.spans(Work.PICKLE) if span.parent is None), None)
        self._problem = next((note.problem for note in log.notes(Pickling)), "was cut short")

    def figures(self) -> Startup:
        rows = [module.row for module in self.modules]
        imports, in_executor = sum(row.self_seconds for row in rows), sum(s.seconds for s in self.executor)
        # By its own time, a package of a thousand quick modules would not show.
        shown = [module.row for module in self.modules if not _is_ours(module.span)]
        shown = [row for row in shown if row.seconds >= max(1e-3, imports / 100) and not _is_inner(row)]
        # An import that was cut short may have been building the source.
        begun = [entry for module in self.modules if not module.span.finished for entry in module.stacks]
        return Startup(
            seconds=imports + self.setup_seconds + in_executor,
            import_seconds=imports,
            setup_seconds=self.setup_seconds,
            executor_seconds=in_executor,
            imports=sorted(shown, key=lambda row: -row.seconds)[:_ROWS],
            functions=functions.slowest(self.setup + begun + functions.stacks_of(self.executor)),
            pickle=self._pickle(self.pickled) if self.pickled else None,
        )

    def _module(self, span: Span, defined: list[Defined]) -> Module:
        """Moves the statement that builds a named source from its module's import over to set-up."""
        lines = next((range(d.first, d.last + 1) for d in defined if d.module == span.name), range(0))
        stacks, moved = [], 0.0
        for stack, seconds in functions.stacks_of([span]):
            if stack and stack[0].line in lines:
                self.setup.append((stack, seconds))
                moved += seconds
            else:
                stacks.append((stack, seconds))
        self.setup_seconds += moved
        parent = span.parent
        while parent and (parent.work is not Work.IMPORT or str(parent.name).startswith(f"{span.name}.")):
            parent = parent.parent  # a package is imported on the way to its module, and not by it
        own, whole = max(0.0, span.own_seconds - moved), max(0.0, span.seconds - moved)
        return Module(span, Import(str(span.name), str(parent.name) if parent else None, own, whole), stacks)

    def _pickle(self, root: Span) -> Pickle:
        def matters(span: Span) -> bool:
            return span.size >= max(1000, root.size / 50) or span.seconds >= max(0.005, root.seconds / 50)

        spans = list(root.family())
        refused = [span for span in spans if span.error][:_ROWS]
        large = sorted(filter(matters, spans[1:]), key=lambda span: -span.size)[: 2 * _ROWS]
        listed = [attribute_of(span) for span in spans if span in refused or span in large]
        size = root.size or sum(child.size for child in root.children)
        return Pickle(size, root.seconds, listed, self._problem)


def attribute_of(span: Span) -> Attribute:
    cls, _, path = str(span.name).partition(" ")
    return Attribute(path, cls, span.size, span.seconds, span.error)


def _rank(process: Process, roots: list[Span]) -> tuple[bool, bool, float]:
    last = roots[-1]
    through = last.work is Work.BUILD and last.finished and not last.error
    return not through, process.machine == HERE, last.end if through else -last.seconds


def _executors(log: Log) -> list[list[Span]]:
    """What each did before it could make samples."""
    return [
        [span for root in roots for span in (root, *root.children) if span.work in _IN_EXECUTOR]
        for roots in log.roots.values()
    ]


def _is_ours(span: Span) -> bool:
    """Whether it is of Stoker, or of a library that Stoker brings in, other than a framework."""
    packages = {str(each.name).partition(".")[0] for each in span.lineage() if each.work is Work.IMPORT}
    return not packages.isdisjoint(_OURS) and packages.isdisjoint(FRAMEWORKS)


def _is_inner(row: Import) -> bool:
    """Whether it only passes time on within one package."""
    package = row.module.partition(".")[0]
    return (row.imported_by or "").partition(".")[0] == package and row.self_seconds < row.seconds / 2
