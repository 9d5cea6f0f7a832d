"""The sockets and the arguments of EngineSync, on loopback. They need no framework."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from planner import PlanError
from planner.interop.vllm import EngineSync
from planner.interop.vllm.control import checked_url
from planner.interop.vllm.links import Listener, Lost, Patience, dial, exchange

SECRET = b"shared"


@pytest.fixture
def listener():
    with contextlib.closing(Listener("127.0.0.1", SECRET, 30)) as made:
        yield made


@pytest.fixture
def ends(listener):
    near = dial(listener.address, SECRET, "worker", "the listener", 30)
    label, far = listener.accept(Patience(30), "a worker")
    assert label == "worker"
    with contextlib.closing(near), contextlib.closing(far):
        yield near, far


def test_both_ends_send_more_than_a_socket_holds_at_once(ends):
    def swap(link, byte):
        sent, received = memoryview(byte * 2**23), bytearray(2**23)
        exchange([(link, sent)], [(link, memoryview(received))], Patience(30))
        return received

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(swap, ends, [b"a", b"b"])) == [b"b" * 2**23, b"a" * 2**23]


def test_a_wait_ends_with_its_timeout_or_its_peer(ends):
    with pytest.raises(Lost, match=r"timed out after 0\.05 s of waiting for the listener"):
        ends[0].receive(Patience(0.05))
    ends[1].close()
    with pytest.raises(Lost, match="lost the connection to the listener"):
        ends[0].receive(Patience(30))


def test_peers_without_the_secret_are_turned_away_and_hold_up_nobody(listener):
    with socket.create_connection(listener.address):  # it says nothing
        with pytest.raises(Lost):
            dial(listener.address, b"another", "stranger", "the listener", 30)
        with contextlib.closing(dial(listener.address, SECRET, "worker", "the listener", 30)):
            label, link = listener.accept(Patience(30), "a worker")
            link.close()
    assert label == "worker"
    with pytest.raises(Lost, match="timed out"):
        listener.accept(Patience(0.05), "another")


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


@pytest.mark.parametrize("timeout", [0, None, float("inf"), "300"])
def test_every_wait_has_a_timeout(timeout):
    with pytest.raises(PlanError, match="positive number of seconds"):
        EngineSync({}, timeout=timeout)
