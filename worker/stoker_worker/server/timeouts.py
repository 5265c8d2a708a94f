"""Times samples from outside, by seeing that an executor's status page has not changed.

So an executor reads no clock for each sample. A sample is timed up to a tick too short, never too long.
"""

from stoker_protocol.messages.tasks import COLLATING, IDLE, WHOLE_BATCH, Task
from stoker_worker.process.status_page import ROW, TASK, TICK
from stoker_worker.server.job_processes import Executor

# Added to the time limit of an executor that is in Stoker's own code, such as copying a large batch.
_OWN_WORK_SECONDS = 5.0


class SampleTimer:
    def __init__(self) -> None:
        self._seen: dict[Executor, tuple[tuple[int, ...], float]] = {}

    def overdue(self, executor: Executor, task: Task, limit: float | None, now: float) -> bool:
        """Looks at the status page of an executor that has `task`, whose samples may take `limit` seconds
        each."""
        words = executor.status.words
        row = words[ROW]
        state = task.id, words[TASK], row, words[TICK]
        if executor not in self._seen or self._seen[executor][0] != state:
            self._seen[executor] = state, now
        if limit is None:
            return False
        if row in (WHOLE_BATCH, COLLATING):
            limit *= task.order.rows
        elif row == IDLE:
            limit += _OWN_WORK_SECONDS
        return self.seconds(executor, now) >= limit

    def seconds(self, executor: Executor, now: float) -> float:
        return now - self._seen[executor][1] if executor in self._seen else 0.0

    def forget(self, executor: Executor) -> None:
        self._seen.pop(executor, None)
