"""What MPI or the emulator must supply. All else is shared, so the two give the same bits.

A backend's Transport runs one job at a time, and waits for it. A Link never waits, so that a rank
can have many calls under way.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from planner.backends.numpy_arrays import Array

Message = tuple[int, int, Array]  # peer, the receiver's tag, flat bytes
T = TypeVar("T")


def flush_output() -> None:
    """Write out what was printed, since the launcher may end this process at any time."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


class Queues(Generic[T]):
    """First-in, first-out queues by key. An empty queue takes no memory."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[T]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._queues

    def put(self, key: Hashable, item: T) -> None:
        """Add to the end of a queue."""
        self._queues.setdefault(key, deque()).append(item)

    def take(self, key: Hashable) -> T:
        """Remove and return the oldest item."""
        queue = self._queues[key]
        if len(queue) == 1:
            del self._queues[key]
        return queue.popleft()


class Link(ABC):
    """Moves small Python values (notes) and raw bytes (messages), each in the order sent."""

    name: str
    max_message_bytes: int
    allows_threads = True
    times_out = False

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.notes: Queues[Any] = Queues()  # by (sender, key)

    @abstractmethod
    def post(self, peer: int, key: Hashable, note: Any) -> None:
        """Send a note, without waiting for the peer."""

    @abstractmethod
    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], bool]:
        """Start messages, and return a function that tells whether they have all finished."""

    @abstractmethod
    def poll(self) -> None:
        """Take in whatever has arrived."""

    @abstractmethod
    def idle(self, seconds: float, waiting_for: Callable[[], str]) -> None:
        """Pass the time until something may have arrived. Nothing has for `seconds`."""

    def has_left(self, peer: int) -> bool:
        """Tell whether a peer is known to have sent its last note."""
        return False

    @abstractmethod
    def close(self, *, cleanly: bool) -> None:
        """Stop, without waiting for any peer. If not `cleanly`, messages may be under way."""
