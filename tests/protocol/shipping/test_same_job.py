"""One table of what makes two jobs the same, which holds embedded and on a cluster."""

import argparse
import dataclasses
import functools
import operator
import os
import secrets

import numpy as np
import pytest
from oracle import flat

import stoker

pytestmark = pytest.mark.of_the_transport


@dataclasses.dataclass
class Config:
    size: int
    table: object = None


def last(thing):
    if isinstance(thing, Config | argparse.Namespace):
        return thing.size
    return thing([0, 1, 2]) if callable(thing) else thing[-1]


def build(thing):
    """Its second sample tells one set-up from another."""
    return [last(thing), int.from_bytes(os.urandom(7))]


class Builder:
    def __init__(self, size):
        self.size = size

    def __call__(self):
        return build([self.size])


def closing_over(thing):
    return stoker.Factory(lambda: build(thing))


# From a number to a source that gives it.
COUNTS = {
    "a dataclass": lambda n: stoker.Factory(build, (Config(n),)),
    "a large array": lambda n: stoker.Factory(build, (np.append(np.zeros(100_000, int), n),)),
    "a long list": lambda n: stoker.Factory(build, kwargs={"thing": [0] * 5000 + [n]}),
    "a library's callable": lambda n: stoker.Factory(build, (operator.itemgetter(n),)),
    "a partial's argument": lambda n: stoker.Factory(functools.partial(build, Config(n))),
    "a callable's attribute": lambda n: stoker.Factory(Builder(n)),
    "a closure's dataclass": lambda n: closing_over(Config(n)),
    "a closure's small array": lambda n: closing_over(np.array([n])),
    "a setting beside a large table": lambda n: closing_over(Config(n, np.zeros(100_000))),
    "parsed arguments beside one": lambda n: closing_over(
        argparse.Namespace(size=n, table=np.zeros(100_000))
    ),
}
VOUCHED_FOR = {
    "what the source holds": lambda n: build([n]),
    "a large value that its code reads": lambda n: closing_over(np.full(100_000, n)),
}


@pytest.fixture(params=["embedded", pytest.param("cluster", marks=pytest.mark.long)])
def samples(request, load):
    """Of a loader that stays open."""
    place = (
        {"workers": 1} if request.param == "embedded" else {"cluster": request.getfixturevalue("pod").address}
    )
    return lambda source, **options: flat(load(source, 2, **place, **options))


@pytest.mark.parametrize("keyed", [True, False], ids=["key", "no key"])
@pytest.mark.parametrize("case", COUNTS)
@pytest.mark.long_after_first
def test_what_counts(samples, case, keyed):
    key = secrets.token_hex() if keyed else None
    first, again, changed = (samples(COUNTS[case](n), key=key) for n in (1, 1, 2))
    assert first == again
    assert (first[0], changed[0]) == (1, 2)


@pytest.mark.parametrize("case", VOUCHED_FOR)
def test_what_a_key_vouches_for(samples, case):
    key = secrets.token_hex()
    first, changed, other = (
        samples(VOUCHED_FOR[case](n), key=key) for n, key in ((1, key), (2, key), (2, f"{key}!"))
    )
    assert first == changed and (first[0], other[0]) == (1, 2)


@pytest.mark.parametrize("key", ["k", None])
def test_an_argument_that_was_changed_in_place(samples, key):
    argument = functools.partial(max, key=operator.neg)
    first = samples(stoker.Factory(build, (argument,)), key=key)
    argument.keywords["key"] = operator.pos
    assert (first[0], samples(stoker.Factory(build, (argument,)), key=key)[0]) == (0, 2)


@pytest.mark.parametrize("key", ["scaled", None])
def test_a_class_attribute_that_was_changed(samples, key):
    class Scaled:
        _SCALE = 1

    source = stoker.Factory(lambda: build([Scaled._SCALE]))
    first = samples(source, key=key)
    Scaled._SCALE = 2
    assert (first[0], samples(source, key=key)[0]) == (1, 2)


def test_embedded_a_key_trusts_the_same_object_that_has_no_pickle(load, tmp_path):
    def sized(file):
        return build([len(file.name)])

    with open(tmp_path / "a", "w") as one, open(tmp_path / "bb", "w") as other:
        first, again, changed = (
            flat(load(stoker.Factory(sized, (file,)), 2, key="k", workers=1)) for file in (one, one, other)
        )
    assert first == again and changed[0] == first[0] + 1


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return 0


@pytest.mark.long_after_first
@pytest.mark.parametrize(
    ("make", "options", "named"),
    [
        (lambda n: Holder(rows=list(range(9999)), config=Config(n), same=1), {}, ", at source.config.size"),
        (lambda n: Holder(rows=[*range(9999), n], same=1), {}, ", perhaps at source.rows"),
        (lambda n: stoker.Factory(build, (Config(n),)), {"key": "k"}, ", at args[0].size"),
    ],
)
def test_a_cold_jobs_log_names_the_attribute(pod, load, caplog, make, options, named):
    for n in 31, 32:
        flat(load(make(n), cluster=pod.address, **options))
    assert [text for text in caplog.messages if "is cold" in text][-1].endswith(named)
