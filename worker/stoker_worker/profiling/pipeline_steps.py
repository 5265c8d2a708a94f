"""What the runner of a profiled pipeline records beside its samples."""

from collections.abc import Callable, Mapping

from stoker_protocol.faults import clipped
from stoker_protocol.files.description import shown
from stoker_protocol.messages.tasks import Done
from stoker_protocol.messages.windows import Chore, Summary
from stoker_protocol.steps.description import Plan
from stoker_worker.profiling.events import Stepped, Work
from stoker_worker.profiling.recorder import Recorder

Result = tuple[Done, list[int]]


def timed_chore(recorder: Recorder, plan: Plan, chore: Chore, run: Callable[[], Result]) -> Result:
    window = chore.window
    source = plan.sources[window.source if window else 0]
    name = clipped(shown(window.block.file.path) or source.name, 200) if window else "the list of files"
    with recorder.span(Work.WINDOW, name):
        done, spilled = run()
    made = done.finding
    # Making a window counts the time that reading it took.
    if isinstance(made, Summary) and (chore.read or not source.window_steps):
        _note(recorder, source.name, True, made.items, made.counts)
    return done, spilled


def note_item_steps(recorder: Recorder, done: Done) -> None:
    for source, counts in (done.tallies or {}).items():
        _note(recorder, source, False, int(counts["items"]), counts)


def _note(recorder: Recorder, source: str, in_window: bool, items: int, counts: Mapping[str, float]) -> None:
    seconds = {label: value for label, value in counts.items() if label[0].isdigit()}
    recorder.pen.write(Stepped(recorder.pid, source, in_window, items, seconds))
