"""Which tests a run has. Each is in one of three suites, and `--ucx` keeps the cases that cross a transport.

long        what is marked so, and the cases that repeat an embedded test on a cluster: `make test-long`
frameworks  the rest of the folders torch and outputs, and of any file that imports a framework at its top:
`make test` core        all others: `make test`

Files are told apart by their text, so that a run imports only its own. Loaders fork the test's process, and
that takes several times as long once torch is in it.

Mark a case `long` if it takes over 3 seconds of CPU, unless nothing cheaper covers its feature. A fresh
interpreter, for a script, a worker or a cold job, takes about 0.4.
"""

import re

import pytest

SUITES = ("core", "frameworks", "long")
ALL_LONG = re.compile(r"^pytestmark = .*\bmark\.long\b", re.MULTILINE)
FRAMEWORK = re.compile(
    r"^(import|from) (torch|jax|nvidia|dali_pipelines|stoker\.(torch|dali))\b", re.MULTILINE
)
CLUSTERS = ("ipc", "tcp")
MARKS = {
    "long": "belongs to `make test-long`",
    "long_after_first": "its first case belongs to `make test`, and the others are long",
    "of_the_transport": "its whole file is about workers on tcp://, and runs again under --ucx",
    "ucx": "needs UCX, and so runs only under --ucx",
    "not_ucx": "is about ZeroMQ's data connection, or opens no data connection",
    "everywhere": "run embedded, over ipc:// and over tcp://",
}


def pytest_addoption(parser):
    parser.addoption("--suite", choices=SUITES, help="run only this suite")
    parser.addoption(
        "--ucx", action="store_true", help="run only the transport's tests, with tcp:// over UCX"
    )


def pytest_configure(config):
    for name, meaning in MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("everywhere"):
        metafunc.parametrize("transport", ("embedded", *CLUSTERS))


def quick_suite_of(path, text):
    if ALL_LONG.search(text):
        return None
    return "frameworks" if path.parent.name in ("torch", "outputs") or FRAMEWORK.search(text) else "core"


def pytest_ignore_collect(collection_path, config):
    if not collection_path.match("test_*.py"):
        return None
    text, suite = collection_path.read_text(), config.getoption("suite")
    if suite in ("core", "frameworks") and suite != quick_suite_of(collection_path, text):
        return True
    if config.getoption("ucx"):
        return not re.search(r"mark\.(everywhere|ucx|of_the_transport)\b|\btransport\b", text) or None
    return None


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def is_wanted(item, ucx):
    params = parameters(item)
    about_embedded_workers = params.get("workers") == 0 or params.get("start") == "spawn"
    if about_embedded_workers and params.get("transport") in CLUSTERS:
        return False
    if not ucx:
        return not item.get_closest_marker("ucx")
    if item.get_closest_marker("not_ucx") or "ipc" in [v for v in params.values() if isinstance(v, str)]:
        return False
    return item.get_closest_marker("of_the_transport") or params.get("transport") == "tcp"


def long_among(items):
    """A file that the quick suites pass over counts whatever its marks are, so that no test is in none."""
    passed_over = {path for path in {item.path for item in items} if ALL_LONG.search(path.read_text())}
    seen = set()
    for item in items:
        function = item.path, item.originalname
        later_case = function in seen and item.get_closest_marker("long_after_first")
        on_a_cluster = parameters(item).get("transport") in CLUSTERS
        if item.get_closest_marker("long") or item.path in passed_over or later_case or on_a_cluster:
            yield item
        seen.add(function)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if is_wanted(item, config.getoption("ucx"))]
    if suite := config.getoption("suite"):
        long = set(long_among(items))
        items[:] = [item for item in items if (item in long) == (suite == "long")]
