"""k8s:// from outside: real workers that only the API server's port forwarding leads to.

Their addresses in the slices are on loopback too, where nobody listens.
"""

import contextlib
import json
import logging
import socket
import subprocess

import numpy as np
import psutil
import pytest
from api_server import ADDRESS, ApiServer, slice_of
from coordination import PATIENCE, wait_until
from networks import Proxy
from oracle import assert_same, flat
from sources import Indexed, worker_label
from workers import STOKER, TOKEN, long_lived

import stoker
from stoker.launch.cluster_options import check_cluster
from stoker_protocol.net import addresses

AFAR = "127.0.0.9"
OTHER = "another-token-of-sound-length"


@pytest.fixture
def api(closing, monkeypatch, tmp_path):
    server = closing(contextlib.closing(ApiServer(tmp_path)))
    monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("STOKER_TUNNEL", raising=False)
    server.objects["services/pool"] = {"metadata": {"name": "pool"}}
    return server


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pods")
    with long_lived(folder, executors=1) as one, long_lived(folder, executors=1) as two:
        yield one, two


def enlist(api, host=AFAR, **workers):
    api.pods.update(workers)
    api.put(*(slice_of(name, worker.port, host) for name, worker in workers.items()))


def reason_for_no_worker(words):
    def told():
        with pytest.raises(stoker.ClusterError) as caught:
            cluster.warm(range(3))
        return words in str(caught.value) and str(caught.value)

    with stoker.Cluster(check_cluster("address", ADDRESS, timeout=0.2)) as cluster:
        return wait_until(told, f"word of {words!r}")


def test_a_kubeconfig_is_all_that_it_takes(api, pods, audit, monkeypatch, caplog):
    monkeypatch.delenv("STOKER_TOKEN")
    api.keep_token(TOKEN)
    enlist(api, one=pods[0], two=pods[1])
    run = audit(ADDRESS)
    run.until_served_by(*pods)
    audit(ADDRESS).take()
    (warning,) = [each for each in caplog.records if "slower" in each.getMessage()]
    assert warning.levelno == logging.WARNING
    assert f"API server https://127.0.0.1:{api.server_port}" in warning.getMessage()

    with stoker.connect(ADDRESS) as cluster:
        assert {each.address for each in cluster.workers()} == {f"tcp://{AFAR}:{pod.port}" for pod in pods}
        sockets = psutil.Process(cluster._receiver.process.pid).net_connections("all")
    assert not [each for each in sockets if each.status == "LISTEN"]

    api.cut_tunnels()
    wait_until(lambda: run.take() and caplog.text.count("its tunnel was cut") >= 2, "word of both losses")
    run.take(20)
    run.until_served_by(*pods)
    run.close()


def test_pods_that_can_be_reached_get_no_tunnel(api, pods, closing):
    enlist(api, "127.0.0.1", one=pods[0])
    answer = closing(stoker.connect(ADDRESS, timeout=PATIENCE))._request("workers")
    assert "API server" not in answer.workers[0].data_path
    assert ("one", pods[0].listening["data_port"]) not in api.forwards


def test_a_pod_whose_address_is_silent_gets_a_tunnel(api, pods, closing):
    closing(socket.create_server((AFAR, pods[0].port)))
    enlist(api, one=pods[0])
    with stoker.connect(ADDRESS, timeout=PATIENCE) as cluster:
        assert "API server" in cluster._request("workers").workers[0].data_path
    wait_until(lambda: not api.tunnels, "the tunnels to close")


def test_the_variable_forces_or_forbids_the_tunnel(api, pods, monkeypatch):
    enlist(api, one=pods[0])
    monkeypatch.setenv("STOKER_TUNNEL", "never")
    assert "STOKER_TUNNEL=always" in reason_for_no_worker("refuses connections")
    assert not api.forwards
    enlist(api, "127.0.0.1", one=pods[0])
    monkeypatch.setenv("STOKER_TUNNEL", "always")
    with stoker.connect(ADDRESS, timeout=PATIENCE) as cluster:
        assert "API server" in cluster._request("workers").workers[0].data_path
    monkeypatch.setenv("STOKER_TUNNEL", "yes")
    with pytest.raises(ValueError, match="STOKER_TUNNEL must be one of"):
        stoker.connect(ADDRESS)


def test_neither_ucx_nor_a_pods_own_account_tunnels_unasked(api, monkeypatch, tmp_path):
    def tunnel(**options):
        return addresses.service_of(check_cluster("address", ADDRESS, **options).settings.address).tunnel

    monkeypatch.setattr("stoker_protocol.net.ucx.devices.installed", lambda: True)
    assert (tunnel(), tunnel(transport="ucx")) == ("auto", "never")
    (tmp_path / "token").touch()
    monkeypatch.setattr(addresses, "POD_ACCOUNT", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.delenv("KUBECONFIG")
    assert tunnel() == "never"
    monkeypatch.setenv("STOKER_TUNNEL", "always")
    assert tunnel() == "always"
    with pytest.raises(ValueError, match="passes no tunnel"):
        tunnel(transport="ucx")


def test_each_reason_for_having_no_tunnel_is_told(api, pods, closing):
    enlist(api, one=pods[0])
    api.forbidden.add("pods/portforward")
    reason = reason_for_no_worker('User "dev" cannot get')
    assert "get and create on pods/portforward in the namespace ml" in reason
    api.forbidden.clear()
    deaf = closing(socket.socket())
    deaf.bind(("127.0.0.1", 0))
    api.put(slice_of("one", deaf.getsockname()[1], AFAR))
    reason_for_no_worker("error forwarding port")
    api.pods.clear()
    reason_for_no_worker("404 pods/one/portforward not found")


def test_the_token_comes_from_the_secret_that_the_service_names(api, monkeypatch):
    def reason():
        with pytest.raises(
            stoker.AuthError, match="needs its token: pass token=, or set STOKER_TOKEN"
        ) as caught:
            check_cluster("address", ADDRESS)
        return str(caught.value)

    assert check_cluster("address", ADDRESS).settings.tokens == (TOKEN,)
    monkeypatch.delenv("STOKER_TOKEN")
    assert "existingSecret" in reason()
    notes = {"stoker.dev/token-secret": "ours", "stoker.dev/token-key": "key"}
    service = api.objects.pop("services/pool") | {"metadata": {"annotations": notes}}
    assert "has no Service pool" in reason()
    api.objects["services/pool"] = service
    api.keep_token(OTHER, "ours")
    assert "Secret ours in the namespace ml has nothing under the key key" in reason()
    api.keep_token("short", "ours", "key")
    assert "too short" in reason()
    api.keep_token(f"{OTHER},{TOKEN}\n", "ours", "key")
    api.forbidden.add("secrets")
    assert 'cannot get resource "secrets"' in reason()
    api.fail("hang up")
    assert "Kubernetes cannot be asked" in reason()
    api.fail(None)
    api.forbidden.clear()
    assert check_cluster("address", ADDRESS).settings.tokens == (OTHER, TOKEN)
    monkeypatch.setenv("KUBECONFIG", "absent")
    assert "KUBECONFIG names 'absent'" in reason()


@pytest.mark.long
def test_batches_flow_through_a_rollout_an_outage_and_new_credentials(api, pods, serve, audit):
    old = serve(executors=1)
    enlist(api, old=old)
    run = audit(ADDRESS)
    run.until_served_by(old)
    enlist(api, new=pods[0])
    run.until_served_by(old, pods[0])
    api.put(slice_of("old", old.port, AFAR, terminating=True))
    old.drain()
    run.until_served_only_by(pods[0])
    assert old.wait() == 0

    asked = len(api.forwards)
    api.fail(503)
    wait_until(lambda: len(api.forwards) > asked, "another try")
    api.issue("second")
    api.fail(None)
    assert run.take(40) == {pods[0].label}


@pytest.mark.long
@pytest.mark.parametrize("encrypt", [False, True])
def test_large_jobs_and_batches_pass_unchanged(api, pods, load, closing, encrypt):
    enlist(api, one=pods[0])
    source = list(np.random.default_rng(0).integers(0, 256, (8, 1_500_001), np.uint8))
    cluster = closing(stoker.connect(ADDRESS, encrypt=encrypt, timeout=PATIENCE))
    assert_same(list(load(source, 2, cluster=cluster)), list(load(source, 2, workers=0)))


@pytest.mark.long
def test_keys_are_found_or_refused_though_each_hang_up_takes_a_second(api, serve):
    api.linger = 1.0
    enlist(api, one=serve(executors=1, env={"STOKER_TOKEN": f"{OTHER},{TOKEN}"}))
    for token in (TOKEN, OTHER, f"{TOKEN[::-1]},{OTHER}"):
        stoker.connect(ADDRESS, token=token, timeout=PATIENCE).close()
    with pytest.raises(stoker.AuthError, match="did not accept the token"):
        stoker.connect(ADDRESS, token=TOKEN[::-1], timeout=PATIENCE)


@pytest.mark.long
@pytest.mark.own_receiver
def test_an_idle_data_tunnel_is_kept_alive(api, pods, load, patch_receiver):
    patch_receiver("from stoker.receiver.remote.transports import zmtp; zmtp.KEEP_ALIVE_SECONDS = 0.02")
    enlist(api, one=pods[0])
    with stoker.connect(ADDRESS, timeout=PATIENCE) as cluster:
        wait_until(lambda: api.sent_up[pods[0].listening["data_port"]] > 10, "signs of life")
        forwards = list(api.forwards)
        with load(Indexed(2, worker_label), cluster=cluster) as loader:
            assert flat(loader) == [pods[0].label] * 2
    assert api.forwards == forwards


@pytest.mark.long
def test_the_commands_work(api, pods, monkeypatch, tmp_path):
    def output(*arguments):
        run = subprocess.run([*STOKER, *arguments], capture_output=True, text=True, cwd=tmp_path)
        assert run.returncode == 0, run.stdout + run.stderr
        assert TOKEN not in run.stdout + run.stderr
        return run.stdout + run.stderr

    monkeypatch.delenv("STOKER_TOKEN")
    monkeypatch.setenv("STOKER_ADDRESS", ADDRESS)
    api.keep_token(TOKEN)
    enlist(api, one=pods[0], two=pods[1])
    report = output("connect")
    assert report.count("MB/s over zmq (through the Kubernetes API server)") == 2
    assert report.count("slower") == 1
    report = output("top", "--once")
    assert all(f"{AFAR}:{pod.port}" in report for pod in pods)
    (tmp_path / "squares.py").write_text("def build():\n    return [n * n for n in range(64)]\n")
    assert "2 workers" in output("profile", "squares:build", "--seconds", "0.5")


class Gateway(Proxy):
    """An HTTP proxy, which leads only to the API server."""

    def __init__(self, api):
        self.requests = []
        self._api = api
        super().__init__(type("Port", (), {"port": 0}), data=False)
        self.url = "http://{}:{}".format(*self._listeners[0].getsockname())

    def _accept(self, listener, port, tamper):
        with contextlib.suppress(OSError):
            while True:
                self._connections.append(caller := listener.accept()[0])
                with caller.makefile("rb", 0) as lines:
                    self.requests.append(lines.readline().decode())
                    while lines.readline().strip():
                        pass
                self._connections.append(server := socket.create_connection(self._api.server_address))
                caller.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                for ends in ((caller, server), (server, caller)):
                    self._run(self._pumps, self._pump, *ends, bytes, bytearray())


@pytest.mark.long
@pytest.mark.own_receiver
def test_tunnels_take_the_kubeconfigs_proxy(api, pods, load, closing, monkeypatch):
    gateway, config = closing(Gateway(api)), json.loads(api.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["proxy-url"] = gateway.url
    api.kubeconfig.write_text(json.dumps(config))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    enlist(api, one=pods[0])
    with load(Indexed(2, worker_label), cluster=ADDRESS) as loader:
        assert flat(loader) == [pods[0].label] * 2
    assert len(gateway.requests) > len(api.forwards) >= 3
    assert all(line.startswith(f"CONNECT 127.0.0.1:{api.server_port} ") for line in gateway.requests)
