"""The worker's server: the job table, and the traffic between feeds and executors. It runs no user code."""

import functools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from stoker_protocol.messages.local import Attach, Detach, Drop, Hold, Kept
from stoker_protocol.messages.tasks import Broken, Done, Lost, Notice, Ready, Report, Result, Returned, Task
from stoker_protocol.messages.windows import Chore, Items
from stoker_protocol.system import machine
from stoker_protocol.system.loop import Loop
from stoker_worker.process.status_page import ROW, TASK
from stoker_worker.server.fair_queue import FairQueue
from stoker_worker.server.job_processes import Executor, JobProcesses
from stoker_worker.server.shared_tasks import SharedTasks, Sharer
from stoker_worker.server.timeouts import SampleTimer
from stoker_worker.server.window_store import WindowStore

# How long the task of a closed feed may go on, on an executor that other feeds need.
_ORPHAN_SECONDS = 1.0
_TICK_SECONDS = 0.25
_NAP_SECONDS = 0.003
_CROWD_SECONDS, _LONGEST_CROWD_SECONDS = 0.1, 1.0


@dataclass
class _Feed:
    job: int
    ring: int  # a descriptor, which the receiver owns
    workers: int
    timeout: float | None
    report: Callable[[Report, list[int]], None]
    owner: Hashable
    priority: float
    shared: SharedTasks | None = None  # once it has shared a task
    store: WindowStore | None = None  # once it has asked for a window


class Server:
    """Jobs and feeds are named by the caller. Every task ends in one Done, Lost or Returned."""

    def __init__(self, loop: Loop, memory_budget: int, memory: int | None = None) -> None:
        """`memory_budget` is for the growth of a job's executors, and `memory` for all jobs together."""
        self.restarts: Counter[str] = Counter()  # of executors, by reason
        self._loop = loop
        self._memory_budget = memory_budget
        self._memory = memory or 4 * machine.memory_share()
        self._queue = FairQueue()
        self._timer = SampleTimer()
        self._jobs: dict[int, JobProcesses] = {}  # equal jobs share their processes
        self._by_digest: dict[str, JobProcesses] = {}
        self._fresh: set[JobProcesses] = set()
        self._closing: set[JobProcesses] = set()
        self._feeds: dict[int, _Feed] = {}
        self._executors: dict[int, tuple[JobProcesses, Executor]] = {}
        self._shared: dict[JobProcesses, SharedTasks] = {}
        self._stores: dict[JobProcesses, WindowStore] = {}
        self._ticking = False

    @property
    def empty(self) -> bool:
        return not self._jobs and not self._closing

    def open_job(self, job: int, fd: int | None, *, fresh: bool = False) -> JobProcesses:
        """Takes over `fd`, the channel to the job's snapshot. A fresh job never joins an equal one."""
        processes = self._jobs[job] = JobProcesses(self._loop, self, fd, self._memory * 3 // 4)
        if fresh:
            self._fresh.add(processes)
        return processes

    def close_job(self, job: int) -> None:
        for feed in [feed for feed, entry in self._feeds.items() if entry.job == job]:
            self.close_feed(feed)
        processes = self._jobs.pop(job)
        if processes not in self._jobs.values():
            self._by_digest = {
                digest: other for digest, other in self._by_digest.items() if other is not processes
            }
            self._fresh.discard(processes)
            self._closing.add(processes)
            processes.close(lambda: self._closing.discard(processes))

    def close(self) -> None:
        for job in list(self._jobs):
            self.close_job(job)

    def open_feed(
        self,
        feed: int,
        job: int,
        ring: int,
        workers: int,
        timeout: float | None,
        report: Callable[[Report, list[int]], None],
        owner: Hashable = None,
        priority: float = 1.0,
    ) -> None:
        """Owners share the executors' time by their feeds' priorities. A feed without one is its own."""
        self._feeds[feed] = _Feed(job, ring, workers, timeout, report, owner, priority)
        self._join(feed)

    def close_feed(self, feed: int) -> None:
        entry = self._feeds.pop(feed, None)
        if entry is None:
            return
        if entry.shared:
            entry.shared.leave(feed)
            self._shared = {processes: shared for processes, shared in self._shared.items() if shared.members}
        self._queue.remove_feed(feed)
        if entry.store:
            entry.store.leave(feed)
            self._stores = {processes: store for processes, store in self._stores.items() if store.leases}
        for _, executor in self._executors.values():
            if feed in executor.feeds:
                executor.feeds.remove(feed)
                executor.link.send(Detach(feed))
        self._loop.soon(self._dispatch)

    def submit(self, task: Task) -> None:
        if task.share and task.feed in self._feeds:
            self._shared_of(task.feed).submit(task)
        elif isinstance(task.order, Chore | Items) and task.feed in self._feeds:
            self._store_of(task.feed).submit(task)
        elif task.feed in self._feeds:
            self._enqueue(task)

    def cancel(self, feed: int) -> None:
        if feed in self._feeds:
            if shared := self._feeds[feed].shared:
                shared.cancel(feed)
            if store := self._feeds[feed].store:
                store.cancel(feed)
            for task in self._queue.cancel(feed):
                self._ended(task, Returned(task.id), [])

    def running(self) -> list[Task]:
        return [task for executor in self._executors if (task := self._queue.running(executor))]

    def backlog(self) -> int:
        return self._queue.not_begun()

    def oldest_running(self, feed: int) -> tuple[Task, int, float] | None:
        """The feed's oldest running task, its executor's row, and the seconds spent on that row."""
        now = time.monotonic()
        shared = self._feeds[feed].shared if feed in self._feeds else None
        found = [
            (own, executor.status.words[ROW], self._timer.seconds(executor, now))
            for _, executor in self._executors.values()
            if (task := self._queue.running(executor.id))
            and (own := task if task.feed == feed else shared and shared.waiting_for(task, feed))
        ]
        return min(found, key=lambda entry: (entry[0].number, entry[0].first), default=None)

    # What each job's processes report.

    def shipped(self, processes: JobProcesses, digest: str) -> bool:
        twin = self._by_digest.get(digest)
        if twin is None or processes in self._fresh or isinstance(twin.verdict, Broken):
            self._by_digest[digest] = processes
            return True
        jobs = [job for job, other in self._jobs.items() if other is processes]
        self._jobs.update(dict.fromkeys(jobs, twin))
        for feed, entry in self._feeds.items():
            if entry.job in jobs:
                waiting = self._queue.cancel(feed)
                self._queue.remove_feed(feed)
                entry.report(Notice(logging.INFO, "shares the set-up of an equal job; see refresh()"), [])
                self._join(feed)
                for task in waiting:
                    self.submit(task)
        return False

    def announce(self, processes: JobProcesses, report: Ready | Broken | Notice) -> None:
        for feed, entry in list(self._feeds.items()):
            if feed in self._feeds and self._jobs[entry.job] is processes:
                entry.report(report, [])

    def executor_up(self, processes: JobProcesses, executor: Executor) -> None:
        self._executors[executor.id] = processes, executor
        self._queue.add_executor(executor.id, processes, exclusive=processes.exclusive)
        self._grow_for_all_readers(processes)
        self._loop.soon(self._dispatch)

    def executor_down(self, processes: JobProcesses, executor: Executor, how: str) -> None:
        self._executors.pop(executor.id, None)
        self._timer.forget(executor)
        words = executor.status.words
        for number, task in enumerate(self._queue.remove_executor(executor.id, processes)):
            entry = self._feeds.get(task.feed)
            if entry is None or isinstance(processes.verdict, Broken):
                continue
            if number == 0 and not executor.retiring and (words[TASK] == task.id or executor.killed_for):
                self._ended(task, Lost(task.id, words[ROW], how, executor.status.stack()), [])
            else:
                self._queue.submit(task)
        self._loop.soon(self._dispatch)

    def executor_exited(self, executor: Executor) -> None:
        self.restarts[executor.restart_reason] += 1

    def executor_grew(self, processes: JobProcesses) -> None:
        executors = [executor for executor in processes.executors.values() if executor.up]
        if any(executor.retiring for executor in executors):
            return
        if sum(executor.growth for executor in executors) <= self._memory_budget:
            return
        free = [executor for executor in executors if not self._queue.holds_stream(executor.id)]
        if fattest := max(free, key=lambda executor: executor.growth, default=None):
            fattest.retiring, fattest.restart_reason = True, "memory"
            self._queue.close_executor(fattest.id)
            if self._queue.running(fattest.id) is None:
                processes.retire(fattest)

    def task_done(self, processes: JobProcesses, executor: Executor, done: Done, fds: list[int]) -> None:
        task = self._queue.finish(executor.id, done.seconds) if executor.id in self._executors else None
        if task and task.feed in self._feeds:
            self._ended(task, done, fds)
        else:
            for fd in fds:
                os.close(fd)
        if executor.retiring and self._queue.running(executor.id) is None:
            processes.retire(executor)
        self._loop.soon(self._dispatch)

    def shared_bytes(self, processes: JobProcesses) -> int:
        return sum(kept[processes].size for kept in (self._shared, self._stores) if processes in kept)

    def window_kept(self, executor: Executor, kept: Kept, fds: list[int]) -> None:
        task = self._queue.running(executor.id)
        executor.windows.discard(kept.key)
        if task and (entry := self._feeds.get(task.feed)) and entry.store:
            entry.store.keep(task, kept, fds[0] if fds else None)
        elif fds:
            os.close(fds[0])

    def _enqueue(self, task: Task) -> None:
        self._queue.submit(task)
        self._loop.soon(self._dispatch)

    def _ended(self, task: Task, result: Result, fds: list[int]) -> None:
        entry = self._feeds[task.feed]
        if entry.store:
            entry.store.ended(task.feed, task.id, result)
        entry.report(result, fds)

    def _store_of(self, feed: int) -> WindowStore:
        entry = self._feeds[feed]
        processes = self._jobs[entry.job]

        def tell(feed: int, report: Report) -> None:
            """Later, since the feed may be submitting."""
            self._loop.soon(lambda: self._feeds[feed].report(report, []) if feed in self._feeds else None)

        def dropped(key: bytes) -> None:
            for executor in processes.executors.values():
                if key in executor.windows:
                    executor.windows.remove(key)
                    executor.link.send(Drop(key))

        if processes not in self._stores:
            self._stores[processes] = WindowStore(self._memory // 2, self._enqueue, tell, dropped)
        entry.store = self._stores[processes]
        return entry.store

    def _shared_of(self, feed: int) -> SharedTasks:
        entry = self._feeds[feed]
        if entry.shared is None:
            processes = self._jobs[entry.job]
            shared = entry.shared = self._shared.get(processes) or SharedTasks(self._loop, self, self._memory)
            self._shared[processes] = shared
            shared.join(feed, Sharer(entry.ring, entry.timeout, entry.report))
            report = functools.partial(shared.ended, feed)
            self.open_feed(
                ~feed,
                entry.job,
                shared.view.fd,
                entry.workers,
                entry.timeout,
                report,
                entry.owner,
                entry.priority,
            )
        return entry.shared

    def _join(self, feed: int) -> None:
        entry = self._feeds[feed]
        processes = self._jobs[entry.job]
        self._queue.add_feed(feed, processes, entry.workers, entry.owner, entry.priority)
        for report in (*processes.notices, processes.verdict):
            if report is not None and feed in self._feeds:
                entry.report(report, [])
        self._grow(feed, time.monotonic() + _LONGEST_CROWD_SECONDS)
        self._grow_for_all_readers(processes)

    def _grow(self, feed: int, deadline: float) -> None:
        """Jobs that start together share the cores, so each gets one executor before any gets more."""
        if entry := self._feeds.get(feed):
            processes, now = self._jobs[entry.job], time.monotonic()
            others = [other for other in self._jobs.values() if other is not processes]
            if now < deadline and any(now - other.opened < _CROWD_SECONDS for other in others):
                processes.grow_to(1)
                self._loop.later(_CROWD_SECONDS / 2, lambda: self._grow(feed, deadline))
            else:
                processes.grow_to(entry.workers)

    def _grow_for_all_readers(self, processes: JobProcesses) -> None:
        if processes.exclusive:
            processes.grow_to(
                sum(self._jobs[each.job] is processes and each.ring >= 0 for each in self._feeds.values())
            )

    def _dispatch(self) -> None:
        for executor_id, task in self._queue.assign(time.monotonic()):
            executor = self._executors[executor_id][1]
            if task.feed not in executor.feeds:
                executor.feeds.add(task.feed)
                executor.link.send(Attach(task.feed), [os.dup(self._feeds[task.feed].ring)])
            store = self._feeds[task.feed].store
            for key, fd in store.descriptors(task) if store else ():
                if key not in executor.windows:
                    executor.windows.add(key)
                    executor.link.send(Hold(key), [os.dup(fd)])
            executor.link.send(task)
            if not self._ticking:
                self._tick_later()
        if not self._ticking and self._queue.awaits_executors():
            self._tick_later()
        # Waking for each tiny task would take a tenth of a core from the executors.
        if (backlog := self._queue.backlog()) > _NAP_SECONDS:
            self._loop.nap(min(backlog / 2, _NAP_SECONDS))

    def _tick_later(self) -> None:
        timeouts = [entry.timeout / 4 for entry in self._feeds.values() if entry.timeout]
        self._ticking = True
        self._loop.later(max(0.005, min([_TICK_SECONDS, *timeouts])), self._tick)

    def _tick(self) -> None:
        """Runs only while tasks do, so that an idle server never wakes."""
        self._ticking = False
        now = time.monotonic()
        for processes, executor in self._executors.values():
            task = self._queue.running(executor.id)
            if task is None:
                continue
            if not self._ticking:
                self._tick_later()
            entry = self._feeds.get(task.feed)
            limit = entry.timeout if entry else _ORPHAN_SECONDS
            if entry and processes.awaits_packages:  # that time is not the sample's
                self._timer.forget(executor)
            elif self._timer.overdue(executor, task, limit, now) and executor.killed_for is None:
                self._queue.close_executor(executor.id)
                executor.retiring, executor.restart_reason = False, "timeout" if entry else "routine"
                if entry:
                    processes.kill(executor, f"timed out (sample_timeout is {limit:g} s) and was killed")
                else:
                    processes.unwind(executor)
        self._dispatch()
