"""One loader's results that are on their way from workers: where they land, and when they no longer may."""

import time
from collections.abc import Callable

from stoker.receiver.intake import Intake
from stoker.receiver.remote.remote_worker import RemoteWorker
from stoker.receiver.remote.router import Router
from stoker.receiver.remote.transports.transfer import Stretch, Transfer, row_stretches, size_of
from stoker_protocol.messages import wire
from stoker_protocol.messages.tasks import Done, Slot, Task
from stoker_protocol.net import encryption
from stoker_protocol.ring.file import RingFile
from stoker_protocol.ring.memfd import RingView


class Arrivals:
    def __init__(
        self,
        intake: Intake,
        file: RingFile,
        ring: RingView,
        router: Router,
        finished: Callable[[RemoteWorker, Done], None],
        advance_soon: Callable[[], None],
    ) -> None:
        self._intake = intake
        self._file = file
        self._ring = ring
        self._router = router
        self._finished = finished
        self._advance_soon = advance_soon
        self._transfers: dict[int, tuple[RemoteWorker, Transfer]] = {}  # by task

    def place(self, worker: RemoteWorker, task: Task, sending: wire.Sending) -> Transfer | None:
        """None if there is no room for it yet."""
        done, file = sending.done, self._file
        ucx = worker.data_path is not None and worker.data_path.transport == "ucx"
        slots: list[Slot] = []
        stretches: list[Stretch] = []
        if sending.row_bytes and task.layout and task.slot:
            view = (file.mapping_of if ucx else self._ring.view_to_fill)(
                task.slot, task.layout.size(task.order.rows)
            )
            stretches = row_stretches(task, task.layout, view, padded=not ucx)
            slots.append(task.slot)
        sizes = [*map(size_of, stretches), sending.blob_bytes]
        if (
            sum(sizes[:-1]) != sending.row_bytes
            or sending.blob_bytes > self._intake.settings.largest_batch
            or (ucx and tuple(filter(None, sizes)) != sending.spans)
        ):
            raise ValueError("a result of the wrong size")
        blob = memoryview(b"")
        if size := sending.blob_bytes:
            fits = task.spare and task.spare.size >= size
            done.blob = task.spare if fits else self._intake.room_for(done, size)
            if done.blob is None:
                self._router.finished(task.id, time.monotonic())
                return None
            if file.overflow:
                return None
            blob = file.mapping_of(done.blob, size) if ucx else self._ring.view(done.blob)[:size]
            slots.append(done.blob)

        def ended(whole: bool) -> None:
            transfer.ended = lambda _: None  # or a cycle keeps the blob registered until a collection
            for slot in slots:
                file.allocator.end_transfer(slot, tainted=transfer.writing > 0)
            self._advance_soon()
            if whole and not transfer.revoked:
                if encryption.digest_of_pickle(blob, sending.pickle_start) != sending.digest:
                    raise ValueError("a batch was changed on its way")
                del self._transfers[task.id]
                self._finished(worker, done)

        for slot in slots:
            file.allocator.begin_transfer(slot)
        transfer = Transfer([*stretches, blob], ended)
        self._transfers[task.id] = worker, transfer
        return transfer

    def fence(self, *tasks: int) -> bool:
        """Call it whenever the router may have stopped wanting their transfers, before anyone else writes.

        False if one may write on. Its task is then made anew, in other slots.
        """
        stopped = True
        for task in tasks:
            if task not in self._transfers or self._router.may_write(self._transfers[task][0], task):
                continue
            if not self._transfers.pop(task)[1].revoke():
                self._router.spoil(task)
                self._advance_soon()
                stopped = False
        return stopped

    def fence_all(self) -> None:
        self.fence(*self._transfers)

    def close(self) -> None:
        self._router = Router()  # which wants none of them
        self.fence_all()
        self._file.drop_mappings()
