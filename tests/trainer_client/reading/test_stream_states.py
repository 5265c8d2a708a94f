"""What `resume="state"` keeps, and how a stream that it does not restore is found out."""

import collections
import json

import numpy as np
import pytest
from coordination import wait_until
from oracle import warnings_in

import stoker
from stoker_protocol.determinism import tagged_json

# The text is part of the format of saved states.
SAMPLES = {
    '{"$Counter":{"a":2}}': collections.Counter("aa"),
    '{"$Counter":{"$dict":[[1,1]]}}': collections.Counter([1]),
    '{"$OrderedDict":{"b":1,"a":{"$frozenset":[2]}}}': collections.OrderedDict(b=1, a=frozenset([2])),
    '{"$defaultdict":["list",{"a":[1]}]}': collections.defaultdict(list, a=[1]),
    '{"$deque":[[1,{"$tuple":[2]}],5]}': collections.deque([1, (2,)], 5),
    '{"$dict":[["$Counter",1]]}': {"$Counter": 1},
}


@pytest.mark.parametrize("text", SAMPLES)
def test_containers_keep_their_types(text):
    assert tagged_json.dumps(SAMPLES[text]) == text
    assert repr(tagged_json.loads(text)) == repr(SAMPLES[text])


class Buffered:
    """Reads ten ahead."""

    def __init__(self, saves_buffer, extra=None):
        self.read, self.buffer, self.saves_buffer, self.extra = 0, [], saves_buffer, extra

    def __iter__(self):
        return self

    def __next__(self):
        while len(self.buffer) < 10:
            self.buffer.append(self.read)
            self.read += 1
        return self.buffer.pop(0)

    def state_dict(self):
        return {"read": self.read, "buffer": self.buffer if self.saves_buffer else [], "extra": self.extra}

    def load_state_dict(self, state):
        self.read, self.buffer = state["read"], state["buffer"]


def streams(*arguments, count=2):
    return stoker.Streams(lambda *_: Buffered(*arguments), count, resume="state")


@pytest.mark.everywhere
@pytest.mark.parametrize("saves_buffer", [True, False])
def test_a_restored_stream_is_checked_against_what_it_yielded_next(load, caplog, saves_buffer):
    first, second = load(streams(saves_buffer), 4), load(streams(saves_buffer), 3)
    batches = iter(first)
    next(batches)
    wait_until(lambda: "following" in first.state_dict()["streams"][0], "the stream's next batch")
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    resumed = iter(second)
    assert (next(resumed)[0], next(resumed)[0]) == (0, 4 if saves_buffer else 13)
    assert ["samples may be lost" in text for text in warnings_in(caplog)] == [True] * (not saves_buffer)


def test_a_saved_digest_of_the_next_item_still_matches(load, caplog):
    loader = load(streams(True, count=1), 4, workers=0)
    saved = {"index": 0, "position": 4, "saved": '{"read":4,"buffer":[]}', "following": 7363178699429875}
    loader.load_state_dict(loader.state_dict() | {"step": 1, "position": 4, "streams": [saved]})
    assert np.array_equal(next(iter(loader)), [4, 5, 6, 7]) and not warnings_in(caplog)


def test_a_dict_whose_class_cannot_be_kept_is_warned_of(load, caplog):
    next(iter(load(streams(True, collections.defaultdict(lambda: 1)), 4)))
    (warning,) = warnings_in(caplog)
    assert "holds a defaultdict, which load_state_dict will get as a plain dict" in warning
