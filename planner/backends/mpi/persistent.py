"""Persistent requests, which are set up once and are then quicker to start than new messages.

They must be freed by hand: each keeps its communicator in use, and MPICH prints a line for every
one that is left at the end. The garbage collector may run on any thread, so it only marks them.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

from planner.backends.mpi.finalizing import call_before_finalize

MOST_REQUESTS = 2**13  # in a process. An MPI library that runs out of them ends the job


class _Requests:
    """All the persistent requests of this process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # each thread may have a backend
        # By the id of each list of requests: its backend, the list, and its length when it came.
        self._batches: dict[int, tuple[bytes, list[Any], int]] = {}
        self._dropped: list[int] = []  # the keys of the batches whose user has gone
        self._count = 0
        self._is_hooked = False  # whether the end of MPI will call `free`

    def has_room(self, count: int) -> bool:
        """Tell whether this many more may be made."""
        self.free_dropped()
        return self._count + count <= MOST_REQUESTS

    def keep(self, mpi: Any, backend: bytes, requests: list[Any], user: object) -> None:
        """Free requests some time after their user has gone, or when their backend closes."""
        with self._lock:
            self._batches[id(requests)] = backend, requests, len(requests)
            self._count += len(requests)
            weakref.finalize(user, self._dropped.append, id(requests)).atexit = False
            if not self._is_hooked:
                call_before_finalize(mpi, self.free)
                self._is_hooked = True

    def free_dropped(self) -> None:
        """Free those whose user has gone."""
        with self._lock:
            while self._dropped:
                _, requests, count = self._batches.pop(self._dropped.pop())
                self._count -= count
                _free(requests)

    def free(self, backend: bytes | None = None) -> None:
        """Free those of one backend, or of all."""
        with self._lock:
            for owner, requests, _ in self._batches.values():
                if backend in (None, owner):
                    _free(requests)


def _free(requests: list[Any]) -> None:
    while requests:
        requests.pop().Free()


REQUESTS = _Requests()
