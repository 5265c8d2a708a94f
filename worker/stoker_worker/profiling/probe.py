"""The Factory's target that sets a job up as usual, but under the recorder."""

import ast
import contextlib
import importlib
import inspect
import os
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

from stoker_protocol.adapting import Adapter, WithRunner
from stoker_protocol.sources import COLLATES, Factory, Job, Map
from stoker_worker.executor import job_setup
from stoker_worker.profiling import imports, survey
from stoker_worker.profiling.events import Defined, Pickling, Work
from stoker_worker.profiling.logbook import Pen
from stoker_worker.profiling.recorder import Recorder
from stoker_worker.profiling.timing import TimedRunner


@dataclass(frozen=True)
class Plan:
    run: str
    logbooks: tuple[str, ...]
    samples: int
    seconds: float
    timeout: float

    def recorder(self, *, stacks: bool) -> Recorder:
        return Recorder(Pen(self.run, self.logbooks), min(1.0, self.timeout / 2) if stacks else None)


class Probe(Adapter):
    """It is pickled ahead of the job, and so sees that being unpickled."""

    def __init__(self, plan: Plan, name: str) -> None:
        self._plan = plan
        self.name = name
        self._watching = contextlib.ExitStack()
        self._recorder: Recorder | None = None
        self._job: Job

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self._plan, self.name)

    def __call__(self, job: Job) -> WithRunner:
        """The job's source and collate may be "module:name"."""
        unpickled = self._recorder is not None
        recorder = self._recorder or self._watch()
        with self._watching:
            if unpickled:
                recorder.end()
            named = isinstance(job.source, str)
            source = _find(recorder, job.source) if named else job.source
            if isinstance(job.collate, str) and job.collate not in COLLATES:
                job = replace(job, collate=_find(recorder, job.collate))
            prepared, given = self._build(recorder, job, source, named, unpickled and not named)
        self._recorder, self._job = None, prepared.job
        if given is not None:
            self._weigh(given)
        return WithRunner(prepared.source, lambda status: TimedRunner(prepared, status, self._in_executor()))

    def initialise_executor(self) -> None:
        with self._in_executor().span(Work.WORKER_INIT):
            job_setup.initialise_executor(self._job)

    def _build(
        self, recorder: Recorder, job: Job, source: Any, named: bool, unpickled: bool
    ) -> tuple[job_setup.Prepared, Any]:
        """With what a trainer would pickle, if none has."""
        unseen = named or survey.is_builder(source)
        with recorder.span(Work.BUILD):
            if survey.is_builder(source):
                source, unpickled = _built(source), False
            if survey.is_loader(source):
                raise TypeError(
                    "it is a loader, and not a source. Name its dataset, with --batch-size and --collate, or "
                    "pass the loader itself to stoker.profile in Python"
                )
            job = job.with_source(source)
            given = source = job.source
            if isinstance(source, Factory) and isinstance(source.target, str):
                _find(recorder, source.target)
            if isinstance(source, Map):
                keys = survey.first_keys(recorder, source, self._plan.samples, self._plan.seconds)
                source = Map(keys, source.fn)
            prepared = job_setup.prepare(replace(job, source=source), unpickled=unpickled)
            if isinstance(prepared.source, Map):  # a Factory's Map looks its keys up by position
                prepared = job_setup.prepare(
                    replace(prepared.job, source=_giving(prepared.source)), unpickled=True
                )
            factory = isinstance(given, Factory)
            survey.describe(
                recorder, prepared.source if factory else given, prepared.info.length, factory=factory
            )
        return prepared, given if unseen else None

    def _weigh(self, source: Any) -> None:
        with contextlib.closing(self._plan.recorder(stacks=False)) as recorder:
            problem = survey.in_fork(
                lambda: survey.weigh(self._plan.recorder(stacks=False), source), self._plan.timeout
            )
            if problem:
                recorder.pen.write(Pickling(recorder.pid, time.monotonic(), [], problem))

    def _watch(self) -> Recorder:
        self._recorder = self._watching.enter_context(contextlib.closing(self._plan.recorder(stacks=True)))
        self._watching.enter_context(imports.timed(self._recorder))
        return self._recorder

    def _in_executor(self) -> Recorder:
        if self._recorder is None or self._recorder.pid != os.getpid():
            self._recorder = self._plan.recorder(stacks=True)
        return self._recorder


def import_all(plan: Plan, modules: list[str]) -> tuple[()]:
    """An empty source, whose set-up is the imports that the trainer was through with before the profile."""
    with contextlib.closing(plan.recorder(stacks=True)) as recorder, imports.timed(recorder):
        for module in modules:
            with contextlib.suppress(ImportError), recorder.span(Work.FIND, module):
                importlib.import_module(module)
    return ()


def _arrived(plan: Plan, name: str) -> Probe:
    probe = Probe(plan, name)
    probe._watch().begin(Work.UNPICKLE)
    return probe


def _giving(source: Any) -> Factory:
    return Factory(lambda: source)


def _built(builder: Any) -> Any:
    with contextlib.suppress(ValueError):  # it has no signature to be seen
        try:
            inspect.signature(builder).bind()
        except TypeError as error:
            raise TypeError(
                f"it cannot be called without arguments to build a source ({error}). Name an instance, or a "
                "function that builds one; wrap a function that makes a sample in stoker.Callback or Map"
            ) from None
    return builder()


def _find(recorder: Recorder, target: str) -> Any:
    module, _, name = target.partition(":")
    with recorder.span(Work.FIND, target):
        found = job_setup.target_of(Factory(target))
    if not survey.is_builder(found):
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            for statement in ast.parse(inspect.getsource(sys.modules[module])).body:
                if _assigns(statement, name.partition(".")[0]):
                    last = statement.end_lineno or statement.lineno
                    recorder.pen.write(Defined(recorder.pid, module, statement.lineno, last))
    return found


def _assigns(statement: ast.stmt, name: str) -> bool:
    return isinstance(statement, ast.Assign | ast.AnnAssign) and any(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
        for node in ast.walk(statement)
    )
