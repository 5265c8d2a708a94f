"""A remote feed's ring on the worker. Executors write there, and results wait until they are fetched."""

import heapq
import os
from collections.abc import Callable

from msgspec.structs import replace

from stoker_protocol.messages.tasks import Broken, Done, Form, Report, Returned, Slot, Task
from stoker_protocol.messages.wire import Run, Sending
from stoker_protocol.net import encryption
from stoker_protocol.ring import memfd
from stoker_protocol.ring.file import RingFile
from stoker_protocol.ring.memfd import RingView
from stoker_protocol.system import machine
from stoker_worker.service.data_sender import DataSender

# A trainer's tasks stop starting once this many of its bytes wait for it.
UNSENT_BYTES = 256 << 20
_WARM_BYTES = 2 * UNSENT_BYTES


class Budget:
    """What the result rings of one trainer share."""

    def __init__(self) -> None:
        self.unsent = 0
        self.result_rings: list[ResultRing] = []

    def change(self, size: int) -> None:
        self.unsent += size
        for result_ring in self.result_rings if size < 0 else ():
            result_ring.admit()


class ResultRing:
    """The trainer's credit bounds the tasks, and each task's slots are sized as the trainer's are."""

    def __init__(
        self,
        feed: int,
        budget: Budget,
        data_sender: DataSender,
        submit: Callable[[Task], None],
        tell: Callable[[Report | Sending], None],
    ) -> None:
        self._feed = feed
        self._budget = budget
        self._data_sender = data_sender
        self._submit = submit
        self._tell = tell
        self.view = RingView(memfd.create("results", memfd.FIRST_REGION))
        self._file = RingFile(self.view.fd, min(_WARM_BYTES, machine.largest_ring()))
        self._waiting: list[tuple[int, int, Run, dict[int, int]]] = []
        self._running: dict[int, tuple[Run, Task, list[Slot]]] = {}
        self._held: dict[int, tuple[int, Slot]] = {}  # by task, with its batch's number
        self._closed = False
        budget.result_rings.append(self)

    def run(self, run: Run, uploads: dict[int, int]) -> None:
        """Takes over `uploads`: a descriptor for each offset of the trainer's ring that the task reads."""
        heapq.heappush(self._waiting, (run.task.number, run.task.id, run, uploads))
        self.admit()

    def admit(self) -> None:
        while self._waiting and self._budget.unsent < UNSENT_BYTES:
            self._start(*heapq.heappop(self._waiting)[2:])

    def cancel(self) -> None:
        while self._waiting:
            _, task_id, _, uploads = self._waiting.pop()
            for fd in uploads.values():
                os.close(fd)
            self._tell(Returned(task_id))

    def forget(self, before: int) -> None:
        for task_id in [task_id for task_id, (number, _) in self._held.items() if number < before]:
            self._free([self._held.pop(task_id)[1]])

    def ended(self, report: Report, task_id: int, fds: list[int]) -> None:
        """The task's Done, Lost or Returned."""
        run, task, slots = self._running.pop(task_id)
        if not isinstance(report, Done):
            self._free(slots)
            self._tell(report)
            return
        if fds:
            slots.append(self._file.allocator.allocate(report.size))
            self._file.move_in(fds[0], report.size, slots[-1])
            report.blob = slots[-1]
            if self._file.overflow:
                self._tell(Broken(self._file.overflow))
                return
        self._free([self._held.pop(held)[1] for _, held in run.held if held in self._held])
        blob = report.blob if isinstance(report.blob, Slot) else None
        if blob:
            report.blob = None
        if blob and run.hold and report.form is Form.SAMPLES:
            slots.remove(blob)
            self._held[task_id], blob = (task.number, blob), None
        self._send(report, task, blob, slots)

    def close(self) -> None:
        self._closed = True
        self._budget.result_rings.remove(self)
        self.cancel()
        self._file.drop_mappings()
        self.view.close()

    def _start(self, run: Run, uploads: dict[int, int]) -> None:
        task, allocator = run.task, self._file.allocator
        slots: list[Slot] = []

        def allocate(size: int) -> Slot:
            slots.append(allocator.allocate(size))
            return slots[-1]

        here = {offset: self._held[held][1] for offset, held in run.held if held in self._held}
        for offset, fd in uploads.items():
            size = os.fstat(fd).st_size
            here[offset] = allocate(size)
            self._file.move_in(fd, size, here[offset])
        if len(here) < len(run.held) + len(uploads):  # it was cancelled, and its samples forgotten
            self._free(slots)
            self._tell(Returned(task.id))
            return
        for slot in here.values():
            if slot not in slots:
                allocator.share(slot)  # a Forget must not free it under the task
                slots.append(slot)
        task = replace(task, spare=task.spare and allocate(task.spare.size))
        if task.parts is None:
            task.slot = allocate(task.layout.size(task.stop - task.first)) if task.layout else None
            task.compact = True
        else:
            task.slot = task.slot and here.get(task.slot.offset)
            task.parts = [
                replace(p, blob=here[p.blob.offset]) if isinstance(p.blob, Slot) else p for p in task.parts
            ]
        self._file.fit()
        if self._file.overflow:
            self._tell(Broken(self._file.overflow))
            return
        self._running[task.id] = run, task, slots
        self._submit(task)

    def _send(self, done: Done, task: Task, blob: Slot | None, slots: list[Slot]) -> None:
        rows = self._rows(task) if done.form is Form.ROWS else []
        packed = self._view(blob, done.size) if blob else memoryview(b"")
        views = [view for view in (*rows, packed) if len(view)]
        size = sum(map(len, views))
        if not size:
            self._free(slots)
            self._tell(done)
            return
        start = encryption.pickle_start(packed)
        digest = encryption.digest_of_pickle(packed, start)
        spans = tuple(map(len, views)) if self._data_sender.ucx else ()
        self._tell(Sending(self._feed, done, size - len(packed), len(packed), start, digest, spans))

        def release() -> None:
            self._free(slots)
            self._budget.change(-size)

        self._budget.change(size)
        self._data_sender.send(views, release)

    def _rows(self, task: Task) -> list[memoryview]:
        if not (task.layout and task.slot):
            return []
        view = self._view(task.slot, task.layout.offsets(task.stop - task.first)[-1])
        if not self._data_sender.ucx:
            return [view]
        return [view[own : own + size] for own, _, size in task.stretches(task.layout)]

    def _view(self, slot: Slot, size: int) -> memoryview:
        return self._file.mapping_of(slot, size) if self._data_sender.ucx else self.view.view(slot)[:size]

    def _free(self, slots: list[Slot]) -> None:
        if not self._closed:
            for slot in slots:
                self._file.allocator.free(slot)
            self._file.fit()
