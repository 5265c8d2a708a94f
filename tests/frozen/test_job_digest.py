"""A job has the digest that it had in release 0.1, so an upgrade leaves jobs and their caches warm."""

from unittest.mock import Mock

import pytest
from workers import TOKEN, long_lived

import stoker
from stoker.receiver.embedded import EmbeddedWorker
from stoker.receiver.remote.remote_worker import RemoteWorker
from stoker.receiver.scheduling.homes import Homes
from stoker_protocol.net.addresses import Endpoint

# The pickles of these hold only names and plain values, so they are the same on every Python.
JOBS = {
    "range": (range(10), {}),
    "list and collate": (["a", "b"], {"collate": "list"}),
    "factory": (stoker.Factory("builtins:range", (3,)), {}),
    "env": (stoker.Factory(range, (3,)), {"env": {"A": "b"}}),
    "map": (stoker.Map([1], abs), {}),
    "callback": (stoker.Callback(len, length=4), {}),
    "streams": (stoker.Streams(range, 2), {}),
    "cached": (stoker.Cached(range(4), abs, memory=1 << 20), {}),
    "worker_init": (range(10), {"worker_init": dict}),
    "key": (range(10), {"key": "v1"}),
}
DIGESTS = {
    "range": "1713941a83bc7f80d45f9baa889ecb81",
    "list and collate": "875c97050513e964ff677a542897d8ef",
    "factory": "db2e776da6b5f0a9cf5d0d5eac9091e1",
    "env": "8b874bf13affcf84cf2672d9ded5de46",
    "map": "7089d330d01b9ded40d92332da65d1e9",
    "callback": "3f3ed5f7e0293fd2795640d0431e4155",
    "streams": "b394b7e5895fb015a7a8f3ff138af041",
    "cached": "9103748893657f30a8cd445f07a815d0",
    "worker_init": "05a52f1d73b603424a8ee246d3f0177e",
    # As of 0.2. That of 0.1 left out parts of a job that must count, so a keyed job is cold once.
    "key": "3fdec99e629917d5a9812d5ec8792953",
}


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with long_lived(tmp_path_factory.mktemp("worker"), listen="ipc", executors=1) as worker:
        yield worker


@pytest.mark.parametrize("name", JOBS)
def test_the_digest_is_as_released(worker, name):
    source, options = JOBS[name]
    with stoker.connect(worker.address, token=TOKEN) as cluster:
        cluster.warm(source, **options)
        (job,) = cluster.workers()[0].jobs
        cluster.evict(source, **options)
    assert job.digest == DIGESTS[name]


def test_homes_have_the_names_that_trainers_of_all_releases_hash():
    worker = RemoteWorker(Mock(), Endpoint("10.0.0.1", 7070), Mock(tokens=("a",)), Mock())
    assert (worker.home, EmbeddedWorker.home) == ("worker tcp://10.0.0.1:7070", "this machine")
    homes = Homes()
    homes.set([worker.home, EmbeddedWorker.home])
    assert [homes.of_bucket(bucket) == worker.home for bucket in range(6)] == [
        False,
        True,
        False,
        True,
        True,
        False,
    ]
