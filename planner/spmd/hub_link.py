"""The emulator backend, as a rank sees it: one socket to the hub in the launching process."""

from __future__ import annotations

import pickle
import selectors
import socket
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from planner.backends.numpy_arrays import Array
from planner.spmd.errors import DeadlockError
from planner.spmd.link import Link, Message, Queues, flush_output

HEADER = struct.Struct("<iiQ")  # the other rank, a tag, and the bytes that follow
HUB = -1
NOTES = 0
BLOCKED, RETURNED, RAISED = 1, 2, 3  # tags of what a rank tells the hub
_PATIENCE_SECONDS = 0.02  # most waits are shorter, and the hub need not hear of them


class HubLink(Link):
    """One emulated rank. With no socket it is a world of one."""

    name = "emulator"
    max_message_bytes = 2**20  # the hub passes a message on only when it has all of it

    def __init__(self, rank: int = 0, size: int = 1, hub: socket.socket | None = None) -> None:
        super().__init__(rank, size)
        self._hub = hub
        self._selector: selectors.BaseSelector | None = None
        if hub is not None:
            self._selector = selectors.PollSelector()
            self._selector.register(hub, selectors.EVENT_READ)
        self._arrived: Queues[bytearray] = Queues()
        self._expected: Queues[tuple[Array, list[int]]] = Queues()
        self._frames_read = 0
        self.spoiled = False

    def tell_hub(self, tag: int, value: Any) -> None:
        """Report to the launcher."""
        self._send(HUB, tag, pickle.dumps(value))

    def _send(self, peer: int, tag: int, data: Any) -> None:
        if peer == self.rank:
            self._deliver(peer, tag, bytearray(data))
            return
        assert self._hub is not None
        header = HEADER.pack(peer, tag, len(data))
        for part in [header + data] if len(data) < 2**14 else [header, data]:
            self._hub.sendall(part)

    def post(self, peer: int, key: Hashable, note: Any) -> None:
        self._send(peer, NOTES, pickle.dumps((key, note)))

    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], bool]:
        missing = [0]
        for peer, tag, data in receives:
            missing[0] += 1
            self._expected.put((peer, tag), (data, missing))
            if (peer, tag) in self._arrived:
                self._deliver(peer, tag, self._arrived.take((peer, tag)))
        for peer, tag, data in sends:
            self._send(peer, tag, data.data)
        return lambda: not missing[0]

    def _deliver(self, sender: int, tag: int, payload: bytearray) -> None:
        if tag == NOTES:
            key, note = pickle.loads(payload)
            self.notes.put((sender, key), note)
        elif (sender, tag) in self._expected:
            data, missing = self._expected.take((sender, tag))
            if len(data) == len(payload):  # else the call fails, on the note that told the size
                data.data[:] = payload
                missing[0] -= 1
        else:
            self._arrived.put((sender, tag), payload)

    def _read(self, count: int) -> bytearray:
        assert self._hub is not None
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            if not (got := self._hub.recv_into(rest)):
                raise SystemExit("the launcher has gone")
            rest = rest[got:]
        return data

    def poll(self) -> None:
        while self._selector is not None and self._selector.select(0):
            sender, tag, length = HEADER.unpack(self._read(HEADER.size))
            self._deliver(sender, tag, self._read(length))
            self._frames_read += 1

    def idle(self, seconds: float, waiting_for: Callable[[], str]) -> None:
        if self._selector is None:
            raise DeadlockError(f"deadlock: the only rank is in {waiting_for()}")
        if not self._selector.select(_PATIENCE_SECONDS):
            flush_output()
            try:
                self.tell_hub(BLOCKED, (self._frames_read, waiting_for()))
                self._selector.select()
            except BaseException:  # such as an interrupt: no frame woke it, so the hub cannot tell
                self.tell_hub(BLOCKED, None)
                raise

    def close(self, *, cleanly: bool) -> None:
        self.spoiled |= not cleanly  # the socket stays open, for the next world
