"""What the next batches will cost and look like, judged by the last ones; and how far ahead to work."""

from stoker.receiver.messages import Settings
from stoker.receiver.scheduling.credit import Distance
from stoker_protocol.messages.orders import segment_bounds
from stoker_protocol.messages.tasks import INLINE_BYTES, Done, Form, Layout, Task

# Long enough that a task's messages cost under 1%, and short enough to even out skew.
TASK_SECONDS = 0.025
_LEAST_TASK_SECONDS = 0.001
_HEADROOM = 1.25
_PICKLE_BYTES = 4096
# Small batches are worth a deep window from the start: a slow sample cannot be hidden after it has come.
_CHEAP_BYTES = 128 << 20
_CHEAP_BATCHES = 64
MAX_WINDOW = 1024
# The window grows when one batch has held up all others for this long, and for what its slot's first use may
# take: new pages are slow, so each widening would otherwise cause the next.
_HELD_UP_SECONDS = 0.05
_NEW_PAGES_A_SECOND = 200e6  # bytes
# The mean cost is of so many tasks. It starts again when the last few differ from it by this factor.
_MEAN_TASKS = 16
_CHANGE = 5


class Forecast:
    def __init__(self, settings: Settings) -> None:
        self.workers = self.largest_worker = settings.workers
        self.distance = Distance()
        self._prefetch, self._inline = settings.prefetch, settings.inline
        self._widened = self._timed = 0
        self._seen: Layout | None = None
        self._row_bytes: dict[Form, float] = {}
        self.row_seconds: float | None = None
        self.mean_row_seconds = self.task_seconds = 0.0  # steadier, since workers share their time by it
        self.worked = 0.0  # executors' seconds, in all
        self.layout: Layout | None = None
        self.window = settings.first_window
        self.patience = _HELD_UP_SECONDS

    def learn(self, task: Task, done: Done) -> None:
        self.worked += done.seconds
        if done.form is Form.ROWS:
            self._seen = task.layout
        elif done.layout is not None:
            # Trust the first layout, and after that one that shows up twice running.
            self.layout = done.layout if self._seen in (None, done.layout) else None
            self._seen = done.layout
        if done.count:
            rows = task.stop - task.first
            # The largest of late, since a blob that outgrows its slot costs an extra copy.
            self._row_bytes[done.form] = max(done.size / rows, 0.98 * self._row_bytes.get(done.form, 0))
        if task.parts is None and not done.ended and done.fault is None:
            seconds = done.seconds / (task.stop - task.first)
            before = seconds if self.row_seconds is None else self.row_seconds
            self.row_seconds = before + (seconds - before) / 4
            self._learn_mean(seconds, self.row_seconds)
            self.task_seconds = self.mean_row_seconds * (task.stop - task.first)

    def _learn_mean(self, seconds: float, of_late: float) -> None:
        self._timed = min(self._timed + 1, _MEAN_TASKS)
        self.mean_row_seconds += (seconds - self.mean_row_seconds) / self._timed
        if not self.mean_row_seconds / _CHANGE <= of_late <= self.mean_row_seconds * _CHANGE:
            self.mean_row_seconds, self._timed = of_late, 1

    def spare(self, form: Form, rows: int) -> int:
        """The bytes to reserve for a blob; 0 for one that will fit its message."""
        per_row = self._row_bytes.get(form)
        if per_row is None and form is not Form.ROWS:
            per_row = self._row_bytes.get(Form.BATCH if form is Form.SAMPLES else Form.SAMPLES)
        size = (per_row or 0) * rows
        return 0 if size <= INLINE_BYTES * 0.9 else int(size * _HEADROOM) + _PICKLE_BYTES

    def inline(self, rows: int) -> int:
        """The bytes of a batch that needs no slot."""
        return int(self._row_bytes.get(Form.BATCH, 0) * rows)

    def cut(self, rows: int) -> tuple[int, ...]:
        """Where a batch's tasks start, and its end. Until samples have been timed, they are taken as slow."""
        bounds = segment_bounds(rows)
        if self.row_seconds is None:
            return _in_parts(bounds, 1 if self._inline else 2 * self.workers)
        seconds = self.row_seconds * rows
        if seconds < 2 * _LEAST_TASK_SECONDS:
            return 0, rows
        to_fill_pool = min(-(-self.workers // self.window), int(seconds / _LEAST_TASK_SECONDS))
        segments = len(bounds) - 1
        tasks = max(to_fill_pool, int(seconds / TASK_SECONDS) + 1) if self.workers > 1 else 1
        # Large loose samples stay within one worker.
        tasks = min(
            tasks,
            segments if self.layout or not self.spare(Form.SAMPLES, rows) else self._within_worker(segments),
        )
        return _in_parts(bounds, tasks)

    def _within_worker(self, segments: int) -> int:
        return segments if self.largest_worker == self.workers else min(segments, self.largest_worker)

    def fit_window(self, tasks: int, size: int, overlap: int = 0) -> None:
        """For batches of so many tasks and bytes, of which an executor works on `overlap` at once."""
        self.patience = _HELD_UP_SECONDS + size / _NEW_PAGES_A_SECOND
        if self._prefetch is None and self.row_seconds is not None:
            busy = -(-(3 + 2 * overlap) * self.workers // (2 * tasks)) + 2
            cheap = min(max(_CHEAP_BATCHES, 8 * self.workers), _CHEAP_BYTES // max(size, 1))
            in_transit = int(self.workers * self.distance.in_transit(self.task_seconds) / tasks)
            self.window = max(max(busy, cheap) + min(in_transit, MAX_WINDOW), self._widened)

    def widen(self) -> bool:
        """False if the window cannot grow."""
        if self._prefetch is not None or self.window >= MAX_WINDOW:
            return False
        self.window = self._widened = min(MAX_WINDOW, self.window * 3 // 2)
        return True


def _in_parts(bounds: tuple[int, ...], most: int) -> tuple[int, ...]:
    segments = len(bounds) - 1
    tasks = min(most, segments)
    return tuple([bounds[i * segments // tasks] for i in range(tasks + 1)])
