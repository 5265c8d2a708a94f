"""The suite runs against the cluster that KUBECONFIG names, in namespaces that it makes and deletes.

That must have one node, with this machine's architecture.
"""

import contextlib
import os
import shutil

import pytest
from images import tag_of
from kube import Namespace, Release
from trainers import Trainer


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        for _, line in report.user_properties:
            terminalreporter.write_line(line)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [(f"namespace {each.name}", each.state()) for each in Namespace.open]
    return report


@pytest.fixture
def figure(record_property):
    """Prints a line at the end. Times depend on the machine, so no test asserts on them."""
    return lambda line: record_property("figure", line)


@pytest.fixture(scope="session", autouse=True)
def chosen_cluster():
    if not os.environ.get("KUBECONFIG"):
        pytest.exit("set KUBECONFIG to a cluster that these tests may use, such as a kind cluster", 2)
    if missing := [name for name in ("helm", "kubectl") if not shutil.which(name)]:
        pytest.exit(f"install {' and '.join(missing)}", 2)


@pytest.fixture(scope="session")
def worker_image():
    return tag_of("worker")


@pytest.fixture(scope="session")
def team_image():
    return tag_of("team")


@pytest.fixture(scope="session")
def pool(team_image):
    """The release that most tests share. Each begins with an `apply`, which undoes what others changed."""
    with contextlib.closing(Namespace()) as namespace:
        yield Release(namespace, "stoker", team_image, preload=["catalog:crops"], minReadySeconds=2)


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def elsewhere(closing):
    return closing(Namespace())


@pytest.fixture
def train(closing, pool, team_image):
    def start(script, namespace=pool.namespace, address=pool.address):
        return closing(Trainer(namespace, team_image, script, address))

    return start
