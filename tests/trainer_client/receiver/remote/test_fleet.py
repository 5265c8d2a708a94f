"""A fleet's own books, on a router with no pods behind it."""

from unittest.mock import MagicMock, Mock

import pytest

from stoker.receiver.remote import fleet
from stoker_protocol.messages.orders import Recipe, Span
from stoker_protocol.messages.tasks import Task


@pytest.fixture
def subject(monkeypatch):
    for name in "RingView", "Router", "WaitReporter", "JobPlacement", "Arrivals", "os":
        monkeypatch.setattr(fleet, name, MagicMock())
    return fleet.Fleet(*[Mock() for _ in range(8)], fresh=False)


def test_a_task_of_scattered_rows_that_kills_workers_blames_its_own_first_row(subject):
    recipe = Recipe(0, False, 8, 0, "raise", False)
    task = Task(1, 0, 0, recipe, Span(0, 0, 8), 2, 4, None, None, None, None, rows=(5, 7))
    subject._router.remove.return_value, subject._router.tasks.return_value = [task], [task.id]
    for _ in range(fleet._MAX_DEATHS):
        subject._lose(Mock())
    ((done, _),) = [call.args for call in subject._intake.from_worker.call_args_list]
    assert done.fault.row == 5


def test_cancelled_tasks_are_forgotten_once_the_router_has_let_them_go(subject):
    for first in range(0, 100, 2):
        subject._router.tasks.return_value = [first, first + 1]
        subject.cancel()
    assert subject._cancelled == {98, 99}
