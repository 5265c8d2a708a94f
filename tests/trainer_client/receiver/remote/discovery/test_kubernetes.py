"""k8s://, with real workers and the real client, against an API server on loopback. e2e/ has a real one."""

import contextlib
import socket
import sys

import psutil
import pytest
from api_server import ADDRESS, ApiServer, slice_of
from coordination import PATIENCE, wait_until
from workers import long_lived

import stoker
from stoker.launch.cluster_options import check_cluster

pytestmark = pytest.mark.of_the_transport


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def api(closing, monkeypatch, tmp_path):
    server = closing(contextlib.closing(ApiServer(tmp_path)))
    monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
    return server


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pods")
    with long_lived(folder) as one, long_lived(folder) as two:
        yield one, two


@pytest.fixture
def deaf_port(closing):
    bound = closing(socket.socket())
    bound.bind(("127.0.0.1", 0))
    return bound.getsockname()[1]


@pytest.fixture
def cluster(api, pods, closing):
    """Of the first pod, and watched."""
    api.put(slice_of("one", pods[0].port))
    cluster = closing(stoker.connect(ADDRESS, timeout=PATIENCE))
    wait_until(lambda: api.watches, "a watch")
    return cluster


def until_it_has(cluster, *pods):
    addresses = sorted(pod.address for pod in pods)
    wait_until(lambda: [each.address for each in cluster.workers()] == addresses, f"just {addresses}")


def test_work_follows_the_slices_and_stops_for_a_terminating_pod(api, pods, cluster, audit):
    one, two = pods
    assert cluster.address == ADDRESS
    run = audit(cluster)
    run.until_served_only_by(one)
    api.put(slice_of("two", two.port, ready=True))
    run.until_served_by(one, two)
    # So a Service with publishNotReadyAddresses shows it. The worker itself has had no signal.
    api.put(slice_of("one", one.port, ready=True, terminating=True))
    run.until_served_only_by(two)
    api.put(slice_of("one", one.port))
    api.announce("DELETED", slice_of("two", two.port))
    run.until_served_only_by(one)
    assert api.lists == 1


def test_a_watch_goes_on_from_its_bookmark_and_an_expired_one_lists_again(api, pods, cluster):
    one, two = pods
    with api.changed:
        api.put(slice_of("two", two.port))
        api.announce("BOOKMARK", {"metadata": {}})
    until_it_has(cluster, one, two)
    api.end_watches()
    wait_until(lambda: len(api.requests) == 3, "the next watch")
    assert api.requests[-1]["resourceVersion"] == "3"

    with api.changed:
        api.announce("DELETED", slice_of("one", one.port))
        api.end_watches(forget=True)
    until_it_has(cluster, two)
    assert api.lists == 2


@pytest.mark.long
def test_batches_flow_through_an_outage_and_new_credentials(api, pods, cluster, audit):
    one, two = pods
    run = audit(cluster)
    for failure in ("hang up", 503, 403):
        seen = len(api.requests)
        api.fail(failure)
        wait_until(lambda seen=seen: len(api.requests) > seen, "another try")
        assert run.take(20) == {one.label}
    api.issue("second")
    api.put(slice_of("two", two.port))
    api.fail(None)
    run.until_served_by(one, two)


@pytest.mark.not_ucx
def test_a_missing_permission_names_the_role_and_the_way_round(api):
    api.fail(403)
    expected = r"server's own words.*Role pool-discovery in the namespace ml.*dns://pool\.ml\.svc:7070"
    with pytest.raises(stoker.AuthError, match=expected):
        stoker.connect(ADDRESS, timeout=10 * PATIENCE)


def test_each_reason_for_having_no_worker_is_told(api, deaf_port, load):
    def reason():
        with pytest.raises(stoker.ClusterError, match=ADDRESS + " has had no worker") as caught:
            cluster.warm(range(3))
        return str(caught.value)

    with stoker.Cluster(check_cluster("address", ADDRESS, timeout=0.05)) as cluster:
        wait_until(lambda: "has no Service pool" in reason(), "word of the Service")
        api.put(slice_of("one", deaf_port, ready=False))
        wait_until(lambda: "--namespace ml logs one" in reason(), "word of the unready pod")
        api.put(slice_of("one", deaf_port))
        wait_until(lambda: "(pod one) refuses connections" in reason(), "word of the unreachable pod")
        assert "NetworkPolicy" in reason()
        api.fail(503)
        wait_until(
            lambda: f"API server https://127.0.0.1:{api.server_port}" in reason(), "word of the outage"
        )


def test_a_loader_warns_of_a_ready_pod_that_it_cannot_reach(api, cluster, deaf_port, load, caplog):
    api.put(slice_of("deaf", deaf_port))
    batches = iter(load(range(10**9), cluster=cluster))
    warning = f"goes without worker tcp://127.0.0.1:{deaf_port}, which is ready for Kubernetes but cannot"
    wait_until(lambda: next(batches) is not None and warning in caplog.text, "the warning")


@pytest.mark.own_receiver
def test_an_older_receiver_uses_the_kubeconfig_of_now_and_keeps_nothing(
    api, pods, closing, monkeypatch, tmp_path
):
    api.put(slice_of("one", pods[0].port))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("KUBECONFIG", "absent")
    receiver = psutil.Process(closing(stoker.connect(pods[1].address))._receiver.process.pid)
    descriptors = receiver.num_fds()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", "absent:kubeconfig")
    with stoker.connect(ADDRESS, timeout=PATIENCE) as cluster:
        until_it_has(cluster, pods[0])
        wait_until(lambda: api.watches, "a watch")
        assert not list((tmp_path / "tmp").iterdir())
    wait_until(lambda: receiver.num_fds() <= descriptors, "the watch and the keys to be closed")


@pytest.mark.not_ucx
def test_a_broken_kubeconfig_fails_at_once(api):
    api.kubeconfig.write_text("contexts: []")
    with pytest.raises(stoker.ClusterError, match=f"cannot use the kubeconfig {api.kubeconfig}"):
        stoker.connect(ADDRESS, timeout=10 * PATIENCE)


def test_what_is_missing_here_is_named(monkeypatch):
    with pytest.raises(stoker.ClusterError, match=r"no KUBECONFIG.*automountServiceAccountToken.*dns://"):
        stoker.connect(ADDRESS)
    monkeypatch.setenv("KUBECONFIG", "absent")
    with pytest.raises(stoker.ClusterError, match="KUBECONFIG names 'absent'"):
        stoker.connect(ADDRESS)
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    with pytest.raises(stoker.ClusterError, match=r"k8s extra.*dns://"):
        stoker.connect(ADDRESS)


@pytest.mark.parametrize(
    "rest", ["", "pool", "ml/", "ml/pool:7070", "ml/pool/x", "ML/pool", "../x", "ml/pool?00"]
)
@pytest.mark.not_ucx
def test_what_names_no_service_is_refused(rest):
    with pytest.raises(ValueError, match="address must be k8s://namespace/service"):
        stoker.connect(f"k8s://{rest}")
