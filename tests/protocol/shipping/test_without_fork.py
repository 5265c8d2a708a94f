"""Under a live JAX backend the trainer never forks. The mark that Stoker reads stands in for JAX."""

import pytest

pytestmark = pytest.mark.of_the_transport

LIVE_JAX = """
import types
sys.modules["jax._src.xla_bridge"] = types.SimpleNamespace(_backends={"cpu": object()})
os.register_at_fork(before=lambda: journal.note("fork"))

class Source(list):
    def __reduce__(self):
        journal.note("pickle")
        return list, ([1, 2, 3],)

with stoker.Loader(Source([1, 2, 3]), 3, key="numbers") as loader:
    print(*next(iter(loader)), loader.stats()["start"])
"""


@pytest.mark.parametrize(("start", "pickles"), [("spawn", 2), ("cluster", 1)])
@pytest.mark.long_after_first
def test_the_source_is_pickled_on_the_spot_or_not_at_all_if_it_is_warm(pod, script, journal, start, pickles):
    address = pod.address if start == "cluster" else ""
    for _ in range(2):
        assert script(LIVE_JAX, STOKER_ADDRESS=address).output() == f"1 2 3 {start}"
    assert (journal.count("fork"), journal.count("pickle")) == (0, pickles)
