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
