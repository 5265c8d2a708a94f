from stoker.receiver.forecast import Forecast
from stoker_protocol.messages import Form
from unit.simulation import settings


def test_no_task_is_empty_where_a_pod_has_more_executors_than_the_batch_has_rows():
    forecast = Forecast(settings(workers=8))
    forecast.largest_pod, forecast.row_seconds, forecast._row_bytes[Form.SAMPLES] = 4, 1.0, 1e6
    assert forecast.cut(2) == (0, 1, 2)
