"""A worker's bound on what it holds for one trainer."""

import contextlib

from stoker_protocol import wire
from stoker_protocol.messages import Done, Form, Layout, Slot, Task
from stoker_protocol.orders import Span
from stoker_worker.service.outflow import Outflow
from stoker_worker.service.outlet import UNSENT_BYTES, Budget, Outlet
from unit import simulation

ROW = 16 << 20


def test_tasks_stop_starting_while_a_trainer_fetches_nothing_and_go_on_when_it_does():
    started, sent, layout = [], [], Layout(b"", ROW, (ROW,))
    outflow = Outflow(lambda frame: sent.append(len(frame)), b"")
    with contextlib.closing(Outlet(0, Budget(), outflow, started.append, lambda report: None)) as outlet:
        for number in range(40):
            recipe, count = simulation.settings().recipe, len(started)
            task = Task(number, 0, number, recipe, Span(0, number, 1), 0, 1, layout, Slot(0, ROW), None, 0.1)
            outlet.run(wire.Run(task), {})
            if len(started) > count:
                outlet.ended(Done(number, Form.ROWS, count=1), number, [])
        assert len(started) == UNSENT_BYTES // ROW
        assert sum(sent) == wire.DATA_WINDOW
        outflow.acknowledged(sum(sent))
        assert sum(sent) == 2 * wire.DATA_WINDOW
        assert [task.number for task in started] == list(range(40))
