"""A worker's bound on what it holds for one trainer."""

import contextlib

import scheduler_simulation as simulation

from stoker_protocol.messages import wire
from stoker_protocol.messages.orders import Span
from stoker_protocol.messages.tasks import Done, Form, Layout, Slot, Task
from stoker_worker.service.data_sender import DataSender
from stoker_worker.service.result_ring import UNSENT_BYTES, Budget, ResultRing

ROW = 16 << 20


def test_tasks_stop_starting_while_a_trainer_fetches_nothing_and_go_on_when_it_does():
    started, sent, layout = [], [], Layout(b"", ROW, (ROW,))
    data_sender = DataSender(lambda frame: sent.append(len(frame)), b"")
    with contextlib.closing(
        ResultRing(0, Budget(), data_sender, started.append, lambda report: None)
    ) as result_ring:
        for number in range(40):
            recipe, count = simulation.settings().recipe, len(started)
            task = Task(number, 0, number, recipe, Span(0, number, 1), 0, 1, layout, Slot(0, ROW), None, 0.1)
            result_ring.run(wire.Run(task), {})
            if len(started) > count:
                result_ring.ended(Done(number, Form.ROWS, count=1), number, [])
        assert len(started) == UNSENT_BYTES // ROW
        assert sum(sent) == wire.DATA_WINDOW
        data_sender.acknowledged(sum(sent))
        assert sum(sent) == 2 * wire.DATA_WINDOW
        assert [task.number for task in started] == list(range(40))
