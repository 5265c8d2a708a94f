"""Corrects the cheap count of each job's memory by the kernel's exact one, taken now and then in a thread."""

import time
from collections.abc import Sequence

from stoker_protocol.system.loop import Loop
from stoker_worker.process import proportional_size
from stoker_worker.server.job_processes import JobProcesses

_SHARE_OF_TIME = 0.01
_UNCHANGED_SECONDS = 60.0


class Weighing:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._busy = False
        self._due = 0.0
        self._last: dict[JobProcesses, tuple[float, object]] = {}  # when, and how things stood

    def look(self, jobs: Sequence[JobProcesses]) -> None:
        """Call it often. It weighs at most one of `jobs`, and one that is new without delay."""
        now = time.monotonic()
        self._last = {job: self._last[job] for job in jobs if job in self._last}
        for job in () if self._busy else sorted(jobs, key=lambda job: self._last.get(job, (0.0,))[0]):
            when, stood = self._last.get(job, (0.0, None))
            if stood is not None and now < self._due:
                return
            # Jobs share libraries, so each one's part follows their number.
            stands = job.rough_memory() >> 20, job.pids(), len(jobs)
            if stands != stood or now - when > _UNCHANGED_SECONDS:
                self._last[job] = now, stands
                self._weigh(job)
                return

    def _weigh(self, job: JobProcesses) -> None:
        pids, before = job.pids(), job.rough_memory()

        def work() -> tuple[int | None, float]:
            started = time.thread_time()
            return proportional_size.of(pids), time.thread_time() - started

        def then(result: tuple[int | None, float]) -> None:
            size, seconds = result
            self._busy, self._due = False, time.monotonic() + seconds / _SHARE_OF_TIME
            if size is not None and job.pids() == pids:
                job.uncounted = size - max(before, job.rough_memory())

        self._busy = True
        self._loop.in_thread(work, then)
