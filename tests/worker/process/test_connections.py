"""Connections that the trainer, or set-up, has opened before the fork."""

import http.client
import socket
import subprocess
import sys
from multiprocessing import connection

import pytest
from oracle import flat, warnings_in
from sources import Indexed

import stoker

ECHO = """
import http.server

class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_GET(self):
        number = self.path.rpartition("/")[2].encode()
        self.send_response(200)
        self.send_header("Content-Length", len(number))
        self.end_headers()
        self.wfile.write(number)

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo)
print(server.server_port, flush=True)
server.serve_forever()
"""
CLIENTS = {
    "requests": """
        import requests
        client = requests.Session()
        client.trust_env = False
        def get(index): return client.get(f"{url}/{index}", timeout=9).text
    """,
    "httpx": """
        import httpx
        client = httpx.Client(trust_env=False)
        def get(index): return client.get(f"{url}/{index}").text
    """,
    "boto3": """
        import boto3, botocore.config
        keys = dict(aws_access_key_id="dummy", aws_secret_access_key="dummy", region_name="none")
        client = boto3.client("s3", endpoint_url=url, config=botocore.config.Config(proxies={}), **keys)
        def get(index): return client.get_object(Bucket="bucket", Key=str(index))["Body"].read()
    """,
}


@pytest.fixture
def port():
    with subprocess.Popen(
        [sys.executable, "-c", ECHO], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        yield int(server.stdout.readline())
        server.kill()


def getter(client):
    def get(index):
        client.request("GET", f"/{index}")
        return int(client.getresponse().read()), client.sock.getsockname()[1]

    return get


def test_an_idle_http_connection_is_dialled_again_and_the_trainers_goes_on(load, port, caplog):
    client = http.client.HTTPConnection("127.0.0.1", port, timeout=9)
    get = getter(client)
    _, own = get(0)
    numbers, ports = zip(*load(Indexed(100, get), None), strict=True)
    assert numbers == tuple(range(100)) and own not in ports
    assert get(7) == (7, own)
    assert not warnings_in(caplog)
    client.close()


def test_set_up_that_leaves_only_such_a_connection_runs_once(load, port, journal):
    def build():
        journal.note("set-up")
        get = getter(http.client.HTTPConnection("127.0.0.1", port, timeout=9))
        get(0)
        return Indexed(100, lambda index: get(index)[0])

    assert flat(load(stoker.Factory(build), 5)) == list(range(100))
    assert journal.count("set-up") == 1


@pytest.mark.long
@pytest.mark.parametrize("client", CLIENTS)
def test_a_pool_that_the_trainer_has_used(script, port, client):
    pytest.importorskip(client)
    code = f"""
        url = "http://127.0.0.1:{port}"
        {CLIENTS[client]}
        assert int(get(0)) == 0
        with stoker.Loader(sources.Indexed(200, lambda index: int(get(index))), 4, workers=2) as loader:
            assert np.concatenate(list(loader)).tolist() == list(range(200))
        assert int(get(1)) == 1
    """
    run = script(
        code,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE="/dev/null",
        AWS_SHARED_CREDENTIALS_FILE="/dev/null",
    )
    run.output()
    assert not run.stderr


@pytest.fixture
def pair():
    ends = socket.socketpair()
    with ends[0], ends[1]:
        yield ends


@pytest.mark.parametrize("worker_init", [None, int])
def test_a_socket_that_no_search_finds_works_and_warns_when_it_is_read(
    load, caplog, pair, monkeypatch, worker_init
):
    monkeypatch.setattr(socket, "hidden", pair[0], raising=False)
    pair[1].sendall(bytes(range(4)))
    source = Indexed(4, lambda _: socket.hidden.recv(1)[0])
    assert flat(load(source, workers=1, worker_init=worker_init, sampler=range(4))) == [0, 1, 2, 3]
    (warning,) = warnings_in(caplog)
    assert "read from a socket" in warning and "worker_init" in warning


def test_the_trainers_other_sockets_are_not_warned_of(load, caplog, pair):
    assert flat(load(Indexed(4))) == [0, 1, 2, 3]
    assert not warnings_in(caplog)


@pytest.mark.parametrize("reconnects", [False, True])
def test_a_held_socket_is_warned_of_unless_worker_init_replaces_it(load, caplog, pair, reconnects):
    source = Indexed(4)
    source.client = pair[0]
    flat(load(source, worker_init=lambda: reconnects and setattr(source, "client", socket.socket())))
    assert len(warnings_in(caplog)) == (not reconnects)


def test_a_librarys_client_is_known_by_its_descriptor_and_a_pipe_is_left_alone(load, caplog, closing):
    listener = closing(connection.Listener(("127.0.0.1", 0)))
    source = Indexed(4)
    source.ends = [closing(end) for end in connection.Pipe()]
    source.remote = [[closing(connection.Client(listener.address))]]
    flat(load(source))
    assert "holds a Connection ('source.remote[0][0]')" in caplog.text
