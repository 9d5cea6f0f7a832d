"""Pass messages between emulated ranks. Seeing them all, the hub can prove a deadlock."""

from __future__ import annotations

import pickle
import selectors
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from planner.spmd.errors import DeadlockError, RankError, by_rank
from planner.spmd.hub_link import BLOCKED, HEADER, HUB, RAISED

_CHECK_SECONDS = 0.01


class Line:
    """The hub's end of one rank: its socket, and a function that gives its exit status."""

    def __init__(self, rank: int, end: socket.socket, status: Callable[[], int | None]) -> None:
        self.rank, self.socket, self.status = rank, end, status
        self.open, self.exited, self.writing = True, False, False
        self.frame, self.filled, self.has_header = bytearray(HEADER.size), 0, False
        self.outbox: deque[memoryview] = deque()
        self.frames_given = 0
        self.blocked: tuple[int, str] | None = None  # frames that it had read, and its wait
        self.result: bytes | None = None

    @property
    def stuck(self) -> bool:
        """Whether the rank waits, and has already read all that was ever sent to it."""
        return self.blocked is not None and self.blocked[0] == self.frames_given


class Hub:
    """Never blocks on one rank, so a rank can always send."""

    def __init__(self, lines: Sequence[Line]) -> None:
        self._lines = lines
        self._selector = selectors.DefaultSelector()
        for line in lines:
            line.socket.setblocking(False)
            self._selector.register(line.socket, selectors.EVENT_READ, line)

    def serve(self) -> None:
        """Return when every rank has exited, or raise at the first failure."""
        checked = 0.0
        with self._selector:
            while True:
                for key, events in self._selector.select(_CHECK_SECONDS):
                    if events & selectors.EVENT_WRITE:
                        self._write(key.data)
                    if events & selectors.EVENT_READ:
                        self._read(key.data)
                if time.monotonic() - checked >= _CHECK_SECONDS:
                    if self._all_exited():
                        return
                    checked = time.monotonic()

    def _all_exited(self) -> bool:
        for line in self._lines:
            if not line.exited and (status := line.status()) is not None:
                self._read(line)
                line.exited = True
                if status:
                    raise RankError(f"rank {line.rank} {_exit_text(status)}", line.rank)
        running = [line for line in self._lines if not line.exited]
        for line in running:  # one may have stopped waiting since the last look
            self._read(line)
        if running and all(line.stuck for line in running):
            states = {line.rank: "has finished" for line in self._lines}
            states |= {line.rank: f"in {line.blocked[1]}" for line in running if line.blocked}
            raise DeadlockError(f"deadlock: no rank can go on{by_rank(states)}")
        return not running

    def _read(self, line: Line) -> None:
        while line.open:
            try:
                got = line.socket.recv_into(memoryview(line.frame)[line.filled :])
            except BlockingIOError:
                return
            except ConnectionError:
                got = 0
            if not got:
                line.open = False
                line.outbox.clear()
                self._selector.unregister(line.socket)
                return
            line.filled += got
            if line.filled == HEADER.size and not line.has_header:
                header, line.has_header = line.frame, True
                line.frame = bytearray(HEADER.size + HEADER.unpack(header)[2])
                line.frame[: HEADER.size] = header
            if line.filled == len(line.frame):
                frame = line.frame
                line.frame, line.filled, line.has_header = bytearray(HEADER.size), 0, False
                self._route(line, frame)

    def _route(self, line: Line, frame: bytearray) -> None:
        peer, tag, length = HEADER.unpack_from(frame)
        if peer != HUB:
            target = self._lines[peer]
            if target.open:
                HEADER.pack_into(frame, 0, line.rank, tag, length)
                target.frames_given += 1
                target.outbox.append(memoryview(frame))
                self._write(target)
            return
        value = pickle.loads(memoryview(frame)[HEADER.size :])
        if tag == BLOCKED:
            line.blocked = value
        elif tag == RAISED:
            text, pickled = value
            raise RankError(f"rank {line.rank} {text}", line.rank) from _revived(pickled)
        else:
            line.result = value

    def _write(self, line: Line) -> None:
        try:
            while line.outbox:
                sent = line.socket.send(line.outbox[0])
                if rest := line.outbox.popleft()[sent:]:
                    line.outbox.appendleft(rest)
        except BlockingIOError:
            pass
        except ConnectionError:
            line.outbox.clear()
        if line.open and line.writing != bool(line.outbox):
            line.writing = bool(line.outbox)
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if line.writing else 0)
            self._selector.modify(line.socket, events, line)


def _revived(pickled: bytes | None) -> BaseException | None:
    error: Any = None
    if pickled is not None:
        with suppress(Exception):  # its class may exist only in the rank
            error = pickle.loads(pickled)
    return error if isinstance(error, BaseException) else None


def _exit_text(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
