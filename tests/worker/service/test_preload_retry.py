import pytest
from oracle import flat

import stoker

pytestmark = pytest.mark.of_the_transport

LATE = """
    with open("index") as file:
        LENGTH = int(file.read())

    def numbers():
        return range(LENGTH)
"""


def test_a_preload_whose_import_fails_is_tried_again(serve, connect, load):
    worker = serve("--preload", "late:numbers", files={"late.py": LATE})
    assert 'open("index")' in worker.wait_for("job_failed")[0]["traceback"]
    (worker.folder / "index").write_text("3")
    worker.wait_for("ready")
    assert flat(load(stoker.Factory("late:numbers"), cluster=connect(worker))) == [0, 1, 2]
