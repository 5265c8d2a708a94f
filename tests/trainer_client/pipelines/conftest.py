import corpora
import pytest

import stoker


@pytest.fixture
def corpus(tmp_path):
    """Makes a pipeline of JSON Lines files with small windows, whose `id`s count up from 0."""

    def make(files=4, each=25, name="corpus", extension="jsonl"):
        corpora.shards(tmp_path / name, extension, files, each)
        return stoker.read(tmp_path / name).windows(records=8, per_round=3)

    return make


@pytest.fixture(scope="session", autouse=True)
def event_loop_of_async_maps():
    """It lasts as long as its process, and so is not something that the first test to use it leaves
    behind."""

    async def same(item):
        return item

    assert list(stoker.Pipeline([1]).map(same)) == [1]
