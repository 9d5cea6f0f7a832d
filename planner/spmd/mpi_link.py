"""The MPI backend: one private communicator for all groups, so making a group costs nothing."""

from __future__ import annotations

import os
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from types import TracebackType
from typing import Any

from planner.backends.mpi.finalizing import call_before_finalize
from planner.backends.mpi.style import MAX_MESSAGE_BYTES
from planner.backends.mpi.wire import (
    RANK_VARIABLES,
    SIZE_VARIABLES,
    check_communicator,
    check_launcher,
    load_mpi,
    yield_cpu,
)
from planner.errors import PlanError
from planner.spmd.link import Link, Message, flush_output

_NOTES = 0  # the tag of notes; each running call has another for its messages
_GRACE_SECONDS = 0.5  # a rank that left because it is failing gets to print its own error first
_SPIN_SECONDS = 0.002
_SMALL_BYTES = 2**15  # a message of this size needs only a few polls
_closing: list[MPILink] = []


def under_mpiexec() -> bool:
    """Tell whether an MPI launcher started this process."""
    return any(name in os.environ for name in SIZE_VARIABLES + RANK_VARIABLES)


def world_communicator() -> Any:
    """Return COMM_WORLD, or None for a lone process that has no MPI."""
    try:
        comm = load_mpi().COMM_WORLD
    except PlanError:
        if under_mpiexec():
            raise
        return None
    check_launcher(comm)
    return comm


class MPILink(Link):
    """Making one is collective over `comm`. `finish` is called before MPI ends."""

    name = "mpi"
    max_message_bytes = MAX_MESSAGE_BYTES
    times_out = True

    def __init__(self, comm: Any, finish: Callable[[], None]) -> None:
        mpi = self._mpi = load_mpi()
        check_communicator(comm)
        super().__init__(comm.Get_rank(), comm.Get_size())
        self._comm = comm.Dup()
        self.allows_threads = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        self._posted: list[Any] = []
        self._left: dict[int, float] = {}
        self._large_under_way = 0  # batches that have a large message
        self.clean = True
        _closing[:] = [old for old in _closing if not old.release()]
        _guard_exit(finish)

    def post(self, peer: int, key: Hashable, note: Any) -> None:
        self._posted.append(self._comm.isend((self.rank, key, note), peer, _NOTES))

    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], bool]:
        comm, byte = self._comm, self._mpi.BYTE
        requests = [comm.Irecv((data, byte), peer, tag) for peer, tag, data in receives]
        requests += [comm.Isend((data, byte), peer, tag) for peer, tag, data in sends]
        large = any(len(data) > _SMALL_BYTES for _, _, data in (*sends, *receives))
        if large:
            self._large_under_way += 1

        def finished() -> bool:
            done: bool = self._mpi.Request.Testall(requests)
            if done and large:
                self._large_under_way -= 1
            return done

        return finished

    def poll(self) -> None:
        while (message := self._comm.improbe(tag=_NOTES)) is not None:
            sender, key, note = message.recv()
            if key is None:
                self._left[sender] = time.monotonic()
            else:
                self.notes.put((sender, key), note)
        if self._posted:
            self._posted = [request for request in self._posted if not request.Test()]

    def idle(self, seconds: float, waiting_for: Callable[[], str]) -> None:
        # MPI moves bytes only while it is called, so a large message allows no sleep.
        if seconds < _SPIN_SECONDS or self._large_under_way:
            yield_cpu()
        else:
            time.sleep(min(seconds / 20, 0.002))

    def has_left(self, peer: int) -> bool:
        return peer in self._left and time.monotonic() - self._left[peer] > _GRACE_SECONDS

    def close(self, *, cleanly: bool) -> None:
        self.clean = cleanly
        for peer in range(self.size):
            self.post(peer, None, None)
        _closing.append(self)

    def release(self) -> bool:
        """Free the communicator if every rank has left it, so that no note is still to come."""
        self.poll()
        if len(self._left) < self.size or self._posted or not self.clean:
            return False
        self._comm.Free()
        return True


@cache
def _guard_exit(finish: Callable[[], None]) -> None:
    """See that however this process ends, no other rank is left waiting for it."""
    mpi, process, previous = load_mpi(), os.getpid(), sys.excepthook

    def abort() -> None:
        flush_output()
        if mpi.COMM_WORLD.Get_size() > 1:
            time.sleep(0.1)  # the launcher drops output that it has not yet passed on
            mpi.COMM_WORLD.Abort(1)
        os._exit(1)

    def running() -> bool:
        return os.getpid() == process and not mpi.Is_finalized()

    def on_error(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        previous(kind, error, trace)
        if running() and mpi.COMM_WORLD.Get_size() > 1:
            print(f"rank {mpi.COMM_WORLD.Get_rank()} failed, which ends the run", file=sys.stderr)
            abort()

    def on_exit() -> None:
        if not running():
            return
        try:
            finish()
        except Exception:
            traceback.print_exc()
            abort()
        if not all(old.clean for old in _closing):
            abort()
        while _closing:
            _closing[:] = [old for old in _closing if not old.release()]
            time.sleep(0.001)

    sys.excepthook = on_error
    call_before_finalize(mpi, on_exit)
