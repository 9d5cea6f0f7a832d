"""The sockets and the arguments of EngineSync, on loopback. They need no framework."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from planner import PlanError
from planner.interop.vllm import EngineSync
from planner.interop.vllm.control import Server, checked_url
from planner.interop.vllm.links import Deadline, Listener, Lost, dial, exchange

SECRET = b"shared"


@pytest.fixture
def listener():
    with contextlib.closing(Listener("127.0.0.1", SECRET, 30)) as made:
        yield made


@pytest.fixture
def ends(listener):
    near = dial(listener.address, SECRET, "worker", "the listener", 30)
    label, far = listener.accept(Deadline(30), "a worker")
    assert label == "worker"
    with contextlib.closing(near), contextlib.closing(far):
        yield near, far


def test_both_ends_send_more_than_a_socket_holds_at_once(ends):
    def swap(link, byte):
        sent, received = memoryview(byte * 2**23), bytearray(2**23)
        exchange([(link, sent)], [(link, memoryview(received))], Deadline(30))
        return received

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(swap, ends, [b"a", b"b"])) == [b"b" * 2**23, b"a" * 2**23]


def test_a_wait_ends_with_its_timeout_or_its_peer(ends):
    with pytest.raises(Lost, match=r"timed out after 0\.05 s of waiting for the listener"):
        ends[0].receive(Deadline(0.05))
    ends[1].close()
    with pytest.raises(Lost, match="lost the connection to the listener"):
        ends[0].receive(Deadline(30))


def test_peers_without_the_secret_are_turned_away_and_hold_up_nobody(listener):
    with socket.create_connection(listener.address):  # it says nothing
        with pytest.raises(Lost):
            dial(listener.address, b"another", "stranger", "the listener", 30)
        with contextlib.closing(dial(listener.address, SECRET, "worker", "the listener", 30)):
            label, link = listener.accept(Deadline(30), "a worker")
            link.close()
    assert label == "worker"
    with pytest.raises(Lost, match="timed out"):
        listener.accept(Deadline(0.05), "another")


def test_a_listener_without_the_secret_is_not_believed():
    def answer():
        with server.accept()[0] as connection:
            connection.sendall(bytes(48))
            while connection.recv(100):
                pass

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as threads:
        threads.submit(answer)
        with pytest.raises(Lost, match="does not have the secret"):
            dial(server.getsockname(), SECRET, "worker", "the trainer", 30)


@pytest.mark.parametrize("url", ["a:8000", "ftp://a", "http://a:x", "http://u:p@a", "http://a?x"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(PlanError, match="an engine's URL"):
        checked_url(url)


@pytest.mark.parametrize(
    ("path", "status", "body", "message"),
    [
        ("", 200, "<html>", "not vLLM's answer to /get_world_size: '<html>'"),
        ("/v1", 200, "{}", "not vLLM's answer"),
        ("/v1", 404, "", "has no /get_world_size; start vLLM with VLLM_SERVER_DEV_MODE=1"),
        ("/v1/completions", 404, "", "the URL must end at the server's root"),
    ],
)
def test_a_url_that_is_not_vllms_root_is_named_as_the_cause(path, status, body, message):
    def answer():
        with server.accept()[0] as connection:
            connection.sendall(f"HTTP/1.0 {status} -\r\n\r\n{body}".encode())
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(1000):
                pass

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as threads:
        threads.submit(answer)
        with pytest.raises(PlanError, match=message):
            Server(f"http://127.0.0.1:{server.getsockname()[1]}{path}", 30).count_workers()


@pytest.mark.parametrize("timeout", [0, None, float("inf"), "300"])
def test_every_wait_has_a_timeout(timeout):
    with pytest.raises(PlanError, match="positive number of seconds"):
        EngineSync({}, timeout=timeout)
