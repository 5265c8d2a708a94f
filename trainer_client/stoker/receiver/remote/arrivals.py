"""One loader's results that are on their way from pods: where they land, and when they no longer may."""

import time
from collections.abc import Callable

from stoker.receiver.intake import Intake
from stoker.receiver.remote.pod import Pod
from stoker.receiver.remote.router import Router
from stoker.receiver.remote.transfer import Stretch, Transfer, row_stretches, size_of
from stoker_protocol import sealing, wire
from stoker_protocol.messages import Done, Slot, Task
from stoker_protocol.shared_memory import RingView


class Arrivals:
    """`is_over` says whether the loader is closed or broken."""

    def __init__(
        self,
        intake: Intake,
        ring: RingView,
        router: Router,
        largest: int,
        finished: Callable[[Pod, Done, list[int]], None],
        advance_soon: Callable[[], None],
        is_over: Callable[[], bool],
    ) -> None:
        self._intake = intake
        self._ring = ring
        self._router = router
        self._largest = largest  # bytes of a batch
        self._finished = finished
        self._advance_soon = advance_soon
        self._is_over = is_over
        self._transfers: dict[int, tuple[Pod, Transfer]] = {}  # by task

    def place(self, pod: Pod, task: Task, sending: wire.Sending) -> Transfer | None:
        """None if there is no room for it yet."""
        done, file = sending.done, self._intake.file
        ucx = pod.way is not None and pod.way.transport == "ucx"
        slots: list[Slot] = []
        stretches: list[Stretch] = []
        if sending.row_bytes and task.layout and task.slot:
            view = (file.window if ucx else self._ring.view_to_fill)(
                task.slot, task.layout.size(task.order.rows)
            )
            stretches = row_stretches(task, task.layout, view, padded=not ucx)
            slots.append(task.slot)
        sizes = [*map(size_of, stretches), sending.blob_bytes]
        if (
            sum(sizes[:-1]) != sending.row_bytes
            or sending.blob_bytes > self._largest
            or (ucx and tuple(filter(None, sizes)) != sending.spans)
        ):
            raise ValueError("a result of the wrong size")
        blob = memoryview(b"")
        if size := sending.blob_bytes:
            fits = task.spare and task.spare.size >= size
            if not fits and self._intake.scheduler and self._intake.scheduler.postpone(done):
                self._router.finished(task.id, time.monotonic())
                return None
            done.blob = task.spare if fits and task.spare else self._intake.room_for(task.id, size)
            if file.overflow:
                return None
            blob = file.window(done.blob, size) if ucx else self._ring.view(done.blob)[:size]
            slots.append(done.blob)

        def ended(whole: bool) -> None:
            transfer.ended = lambda _: None  # or a cycle keeps the blob registered until a collection
            for slot in slots:
                file.books.unpin(slot, tainted=transfer.writing > 0)
            self._advance_soon()
            if whole and not transfer.revoked and not self._is_over():
                if sealing.digest_of_pickle(blob, sending.pickle_start) != sending.digest:
                    raise ValueError("a batch was changed on its way")
                del self._transfers[task.id]
                self._finished(pod, done, [])

        for slot in slots:
            file.books.pin(slot)
        transfer = Transfer([*stretches, blob], ended)
        self._transfers[task.id] = pod, transfer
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
