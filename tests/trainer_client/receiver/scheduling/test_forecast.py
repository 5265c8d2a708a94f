"""How batches are cut into tasks, and how much room and how deep a window they get, from finished tasks."""

import itertools

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from scheduler_simulation import LAYOUT, settings

from stoker.receiver.scheduling.forecast import MAX_WINDOW, TASK_SECONDS, Forecast
from stoker_protocol.messages.orders import Span, segment_bounds
from stoker_protocol.messages.tasks import Done, Fault, Form, Layout, Task

MB = 1_000_000
OTHER_LAYOUT = Layout(b"other", 8, (8,))


def finish(forecast, row_seconds=0.01, row_bytes=0, form=Form.BATCH, parts=None, **more):
    """Tell of a task of 4 rows."""
    task = Task(0, 0, 0, settings().recipe, Span(0, 0, 4), 0, 4, forecast.layout, None, None, None, parts)
    forecast.learn(task, Done(0, form, size=4 * row_bytes, count=4, seconds=4 * row_seconds, **more))


def taught(workers=2, prefetch=None, **task):
    forecast = Forecast(settings(workers=workers, prefetch=prefetch))
    finish(forecast, **task)
    return forecast


@hypothesis_settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 5000), st.integers(1, 200), st.integers(1, 200), st.integers(-7, 1), st.booleans())
def test_tasks_cover_the_batch_and_split_no_segment(rows, workers, largest_worker, exponent, large):
    forecast = taught(workers, row_seconds=10.0**exponent, row_bytes=MB * large, form=Form.SAMPLES)
    forecast.largest_worker = min(largest_worker, workers)
    bounds = forecast.cut(rows)
    assert (bounds[0], bounds[-1]) == (0, rows)
    assert all(first < stop for first, stop in itertools.pairwise(bounds))
    assert set(bounds) <= set(segment_bounds(rows))


def test_samples_that_were_never_timed_are_taken_as_slow():
    assert Forecast(settings(workers=2)).cut(64) == (0, 16, 32, 48, 64)
    assert Forecast(settings(workers=8)).cut(64) == segment_bounds(64)


@pytest.mark.parametrize(
    ("workers", "batch_seconds", "tasks"),
    [(2, 0.001, 1), (2, 0.9 * TASK_SECONDS, 1), (2, 3.5 * TASK_SECONDS, 4), (2, 60, 16), (1, 60, 1)],
)
def test_a_batch_is_cut_by_its_cost(workers, batch_seconds, tasks):
    assert len(taught(workers, row_seconds=batch_seconds / 64).cut(64)) == tasks + 1


@pytest.mark.parametrize(("batch_seconds", "tasks"), [(0.02, 8), (0.0035, 3), (0.0015, 1)])
def test_a_shallow_window_cuts_finer_to_fill_the_pool_but_not_below_a_millisecond(batch_seconds, tasks):
    assert len(taught(16, prefetch=2, row_seconds=batch_seconds / 64).cut(64)) == tasks + 1


@pytest.mark.parametrize(
    ("rows", "row_bytes", "layout", "tasks"),
    [(64, MB, None, 4), (2, MB, None, 2), (64, 8, None, 16), (64, MB, LAYOUT, 16)],
    ids=["large and loose", "fewer rows than executors", "small", "written in place"],
)
def test_only_large_loose_samples_are_kept_to_the_executors_of_one_pod(rows, row_bytes, layout, tasks):
    forecast = taught(8, row_seconds=1, row_bytes=row_bytes, form=Form.SAMPLES, layout=layout)
    forecast.largest_worker = 4
    assert len(forecast.cut(rows)) == tasks + 1


@pytest.mark.parametrize("odd", [{"parts": []}, {"ended": True}, {"fault": Fault("failed")}], ids=str)
def test_a_task_that_did_not_make_its_rows_counts_as_work_but_times_no_sample(odd):
    forecast = taught(row_seconds=0.01)
    finish(forecast, row_seconds=5, **odd)
    assert (forecast.row_seconds, forecast.worked) == pytest.approx((0.01, 20.04))


def test_the_mean_cost_rides_out_noise_and_follows_a_real_change():
    forecast = Forecast(settings())
    for seconds in [0.01, 0.03] * 20:
        finish(forecast, seconds)
    assert (forecast.mean_row_seconds, forecast.task_seconds) == pytest.approx((0.02, 0.08), rel=0.05)
    for _ in range(20):
        finish(forecast, 0.0001)
    assert forecast.mean_row_seconds < 0.001


def test_the_first_layout_is_trusted_and_another_only_when_it_comes_twice_running():
    forecast, trusted = Forecast(settings()), []
    for layout in (LAYOUT, OTHER_LAYOUT, LAYOUT, OTHER_LAYOUT, OTHER_LAYOUT):
        finish(forecast, layout=layout)
        trusted.append(forecast.layout)
    assert trusted == [LAYOUT, None, None, None, OTHER_LAYOUT]


def test_room_is_reserved_for_the_largest_samples_of_late():
    forecast = taught(row_bytes=MB)
    finish(forecast, row_bytes=10)
    assert 8 * MB < forecast.spare(Form.BATCH, 8) == forecast.spare(Form.SAMPLES, 8) < 12 * MB
    assert forecast.spare(Form.ROWS, 8) == 0
    for _ in range(1000):
        finish(forecast, row_bytes=10)
    assert (forecast.spare(Form.BATCH, 8), forecast.inline(8)) == (0, 80)


def test_the_window_is_deep_for_small_batches_and_only_keeps_the_pool_busy_for_large_ones():
    forecast, windows = taught(8), []
    for tasks, size in [(1, 1000), (1, 1000 * MB), (16, 1000 * MB)]:
        forecast.fit_window(tasks, size)
        windows.append(forecast.window)
    assert windows == [64, 14, 3]


def test_a_widened_window_stays_wide_and_has_a_limit():
    forecast = taught()
    assert not all(forecast.widen() for _ in range(100))
    forecast.fit_window(1, 1000 * MB)
    assert forecast.window == MAX_WINDOW


def test_the_users_window_never_changes():
    forecast = taught(prefetch=3)
    forecast.fit_window(1, 1000)
    assert (forecast.widen(), forecast.window) == (False, 3)
