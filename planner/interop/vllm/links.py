"""TCP connections whose two ends have proved that they know one secret, without sending it.

The end that dials names itself with a label, such as "worker". The proofs are HMACs of that label
and of a new random number from each end, so one that was overheard is of no use later:

    dialer   -> its number and its label
    listener -> its number
    dialer   -> proof
    listener -> proof, or it hangs up

Nothing else is read from a peer before that. What follows is not encrypted.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import queue
import secrets
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from planner.model.live.messages import decoded, encoded

TOKEN_VARIABLE = "RESHARD_SYNC_TOKEN"
Address = tuple[str, int]

_NUMBER_BYTES, _LABEL_BYTES, _PROOF_BYTES, _LENGTH_BYTES = 16, 64, 32, 8
_LONGEST_MESSAGE = 2**31
_MOST_STRANGERS = 512  # connections that have not proved themselves yet; the oldest gives way
_TICK_SECONDS = 0.1  # how often a wait looks whether it has become pointless


class Lost(Exception):
    """A peer has hung up or is silent. The cause may well be a failure somewhere else."""


def token() -> bytes:
    """Return the secret that a trainer shares with its servers, or b"" if none is set."""
    return os.fsencode(os.environ.get(TOKEN_VARIABLE, "").strip())


def proof(secret: bytes, *parts: Any) -> bytes:
    """Return what only a holder of the secret can make of these values."""
    return hmac.digest(secret, encoded(parts), "sha256")


class Deadline:
    """When one wait must end. `check` is called meanwhile, and may end the wait by raising."""

    def __init__(self, seconds: float, check: Callable[[], None] = lambda: None) -> None:
        self._seconds, self._check = seconds, check
        self._end = time.monotonic() + seconds

    def next_wait(self, awaited: str) -> float:
        """Return for how many seconds to go on waiting for `awaited`, before asking again."""
        self._check()
        if (left := self._end - time.monotonic()) <= 0:
            raise Lost(f"timed out after {self._seconds:g} s of waiting for {awaited}")
        return min(left, _TICK_SECONDS)


class Link:
    """One connection. `peer` is what errors call its other end."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.socket, self.peer = connection, peer

    @property
    def own_host(self) -> str:
        """The address at which the peer sees this machine."""
        return str(self.socket.getsockname()[0])

    def write(self, data: bytes, deadline: Deadline) -> None:
        """Send some bytes."""
        exchange([(self, memoryview(data))], [], deadline)

    def read(self, count: int, deadline: Deadline) -> bytes:
        """Receive just so many bytes."""
        exchange([], [(self, memoryview(data := bytearray(count)))], deadline)
        return bytes(data)

    def send(self, value: Any, deadline: Deadline) -> None:
        """Send a value, as JSON."""
        data = encoded(value)
        self.write(len(data).to_bytes(_LENGTH_BYTES) + data, deadline)

    def receive(self, deadline: Deadline) -> Any:
        """Receive what the peer gave to `send`."""
        if (length := int.from_bytes(self.read(_LENGTH_BYTES, deadline))) > _LONGEST_MESSAGE:
            raise Lost(f"{self.peer} sent something that is no message")
        return decoded(self.read(length, deadline))

    def close(self) -> None:
        """Hang up, even if a forked process, such as a data loader's, has the socket too."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


def readable(links: Iterable[Link], seconds: float = 0) -> list[Link]:
    """Return the links that have something to read, or have ended. Wait so long for the first."""
    return _ready(dict.fromkeys(links, select.POLLIN), seconds)


def _ready(events: Mapping[Link, int], seconds: float) -> list[Link]:
    poll, links = select.poll(), {link.socket.fileno(): link for link in events}
    for link, event in events.items():
        poll.register(link.socket, event)
    return [links[number] for number, _ in poll.poll(seconds * 1000)]


def exchange(
    sends: Sequence[tuple[Link, memoryview]],
    receives: Sequence[tuple[Link, memoryview]],
    deadline: Deadline,
) -> None:
    """Send and receive all these bytes, on all the links at once and in order on each."""
    waiting: dict[tuple[Link, int], deque[memoryview]] = {}
    for event, messages in ((select.POLLOUT, sends), (select.POLLIN, receives)):
        for link, data in messages:
            if len(data):
                waiting.setdefault((link, event), deque()).append(data)
    ready = {link for link, _ in waiting}
    while True:
        events: dict[Link, int] = {}
        for (link, event), views in waiting.items():
            if link in ready:
                _advance(link, views, is_sending=event == select.POLLOUT)
            if views:
                events[link] = events.get(link, 0) | event
        if not events:
            return
        ready = set(_ready(events, deadline.next_wait(next(iter(events)).peer)))


def _advance(link: Link, views: deque[memoryview], *, is_sending: bool) -> None:
    """Move as many bytes as the socket takes or has at present, and drop them from `views`."""
    move: Callable[[memoryview], int] = link.socket.send if is_sending else link.socket.recv_into
    while views:
        try:
            count = move(views[0])
        except BlockingIOError:
            return
        except OSError:
            count = 0
        if not count:
            raise Lost(f"lost the connection to {link.peer}")
        if count < len(views[0]):
            views[0] = views[0][count:]
            return
        views.popleft()


def dial(address: Address, secret: bytes, label: str, peer: str, seconds: float) -> Link:
    """Connect to a `Listener` that has the same secret."""
    deadline = Deadline(seconds)
    try:
        link = Link(socket.create_connection(address, seconds), peer)
    except OSError as error:
        raise Lost(f"cannot reach {peer} at {address[0]} port {address[1]}: {error}") from None
    try:
        opening = secrets.token_bytes(_NUMBER_BYTES) + label.encode().ljust(_LABEL_BYTES)
        link.write(opening, deadline)
        answer = link.read(_NUMBER_BYTES, deadline)
        link.write(proof(secret, "dialer", opening, answer), deadline)
        right = proof(secret, "listener", opening, answer)
        if not hmac.compare_digest(link.read(_PROOF_BYTES, deadline), right):
            raise Lost(f"what answered for {peer} does not have the secret")
    except BaseException:
        link.close()
        raise
    return link


class Listener:
    """A free port on one address. Peers that have the secret wait in line for `accept`."""

    def __init__(self, host: str, secret: bytes, seconds: float) -> None:
        family, *_, where = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        self._socket = socket.create_server(where, family=family, backlog=socket.SOMAXCONN)
        self.address: Address = self._socket.getsockname()[:2]
        self._secret, self._seconds = secret, seconds
        self._proved = queue.SimpleQueue[tuple[str, Link]]()
        self._strangers: dict[Link, None] = {}
        self._lock, self._is_closed = threading.Lock(), False
        threading.Thread(target=self._listen, daemon=True).start()

    def accept(self, deadline: Deadline, awaited: str) -> tuple[str, Link]:
        """Return the next peer's label, and the link to it."""
        seconds = 0.0
        while True:
            try:
                return self._proved.get(timeout=seconds)
            except queue.Empty:
                seconds = deadline.next_wait(awaited)

    def close(self) -> None:
        """Stop listening, and hang up on all who were not accepted."""
        with self._lock:
            self._is_closed = True
            for link in [self._socket, *(it.socket for it in self._strangers)]:
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)  # which wakes the thread that waits on it
            self._socket.close()
            while not self._proved.empty():
                self._proved.get()[1].close()

    def _listen(self) -> None:
        while not self._is_closed:
            try:
                link = Link(self._socket.accept()[0], "a stranger")
            except OSError:  # closed, or out of descriptors for now
                time.sleep(_TICK_SECONDS)
                continue
            with self._lock:
                if len(self._strangers) >= _MOST_STRANGERS:
                    del self._strangers[oldest := next(iter(self._strangers))]
                    with contextlib.suppress(OSError):
                        oldest.socket.shutdown(socket.SHUT_RDWR)
                self._strangers[link] = None
            # Each has a thread of its own, so that one who says nothing holds up nobody.
            threading.Thread(target=self._admit, args=(link,), daemon=True).start()

    def _admit(self, link: Link) -> None:
        label = None
        with contextlib.suppress(Lost):
            label = self._proved_label(link)
        with self._lock:
            self._strangers.pop(link, None)
            if label is None or self._is_closed:
                link.close()
            else:
                self._proved.put((label, link))

    def _proved_label(self, link: Link) -> str | None:
        deadline = Deadline(self._seconds)
        opening = link.read(_NUMBER_BYTES + _LABEL_BYTES, deadline)
        link.write(answer := secrets.token_bytes(_NUMBER_BYTES), deadline)
        right = proof(self._secret, "dialer", opening, answer)
        if not hmac.compare_digest(link.read(_PROOF_BYTES, deadline), right):
            return None
        link.write(proof(self._secret, "listener", opening, answer), deadline)
        return opening[_NUMBER_BYTES:].decode(errors="replace").strip()
