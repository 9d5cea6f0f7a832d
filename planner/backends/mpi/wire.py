"""Messages over a private copy of a communicator. mpi4py is imported only when one is made."""

from __future__ import annotations

import contextlib
import numbers
import os
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from placements.errors import brief
from placements.ranks import ranks_text
from planner.backends.mpi import style
from planner.backends.transport import Messages, in_parts
from planner.errors import PlanError

_POLLS_BEFORE_YIELD = range(8)
_LONGEST_NAP_S = 1e-3
_yield: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))

# MPI may still read or write the buffers of unfinished requests, so these are never released.
_stranded: list[Any] = []

# The copies of communicators that are not yet freed, by a name that all their ranks share.
_copies: dict[bytes, tuple[dict[tuple[int, ...], Any], weakref.ref[Wire]]] = {}
MANY_BACKENDS = 1000  # MPICH has room for about 2,000 communicators


def load_mpi() -> Any:
    """Return mpi4py's MPI module, or say how to get it."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise PlanError(
            f"running on MPI needs mpi4py and an MPI library ({str(error).splitlines()[0]}); "
            "in the checkout run: pip install '.[mpi]', and pip install mpich if you have no MPI"
        ) from None
    return MPI


def finish(request: Any) -> None:
    """Wait for a request. Unlike MPI's own waits, this lets other ranks have the core."""
    while not request.Test():
        _yield()


def _free_dropped(votes: Counter[bytes]) -> None:
    """Free the communicators of backends that all their ranks have dropped without closing.

    Freeing is collective, so the garbage collector cannot do it: it runs when it likes on each
    rank. Making a backend is collective too, so that is when the ranks compare notes.
    """
    for name, count in votes.items():
        if name in _copies and count == len(next(iter(_copies[name][0]))):
            _free(_copies.pop(name)[0])


def _free(groups: dict[tuple[int, ...], Any]) -> None:
    for _, comm in sorted(groups.items()):
        comm.Free()


def check_communicator(comm: Any) -> None:
    """Refuse anything but a communicator on which this rank can send."""
    mpi = load_mpi()
    if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise PlanError(
            "comm must be an mpi4py intracommunicator that this rank is part of, "
            f"such as MPI.COMM_WORLD, not {brief(comm)}"
        )


def _in_parts(messages: Messages) -> Messages:
    return in_parts(messages, style.MAX_MESSAGE_BYTES)


class Wire:
    """A duplicate of `comm`, so no message here can match one of the caller's."""

    def __init__(self, comm: Any, timeout: float | None) -> None:
        mpi = self.mpi = load_mpi()
        if not mpi.Is_initialized() or mpi.Is_finalized():
            raise PlanError("MPI is not running; make the backend between MPI.Init and Finalize")
        comm = mpi.COMM_WORLD if comm is None else comm
        check_communicator(comm)
        number = isinstance(timeout, numbers.Real) and not isinstance(timeout, bool)
        if timeout is not None and not (number and timeout > 0):
            raise PlanError(f"timeout must be some seconds above 0, or None, not {brief(timeout)}")
        self.timeout = float("inf") if timeout is None else float(timeout)
        self.comm = comm.Dup()
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        dropped = [name for name, (_, wire) in _copies.items() if wire() is None]
        told = self.comm.allgather((mpi.Get_processor_name(), os.urandom(16), dropped))
        self.hosts: list[str] = [host for host, _, _ in told]
        self.unusable: str | None = None
        self._test = mpi.Request.Testall
        self._name: bytes = told[0][1]
        self._groups = {tuple(range(self.size)): self.comm}  # by their ranks, this copy first
        _copies[self._name] = self._groups, weakref.ref(self)
        _free_dropped(Counter(name for _, _, names in told for name in names))
        if len(_copies) == MANY_BACKENDS:
            warnings.warn(
                f"{MANY_BACKENDS} MPIBackends are open, and MPI will run out of communicators; "
                "close() each when you are done with it, or reuse one",
                RuntimeWarning,
                stacklevel=3,
            )

    def close(self) -> None:
        """Free the communicator, unless stray messages could reach one that took its place."""
        if self.unusable is None:
            self.unusable = "this MPIBackend is closed"
            del _copies[self._name]
            if not self.mpi.Is_finalized():
                _free(self._groups)

    def abandon(self, requests: Sequence[Any]) -> None:
        """Refuse all further use, as messages are left that a later call could take for its own."""
        self.unusable = "this MPIBackend was stopped in the middle of a call; make a new one"
        _copies.pop(self._name, None)
        _stranded.extend(requests)

    def move(
        self,
        tag: int,
        sends: Sequence[tuple[int, Any]],
        receives: Sequence[tuple[int, Any]],
        statuses: list[Any] | None = None,
    ) -> None:
        """Start all of these messages, as (peer, bytes), and wait for them.

        Sends go first. A long message waits for the receiver's go-ahead. If a late rank gave that
        before announcing its own message, the answer to it would queue behind the peer's data, and
        the two directions of a link would take turns.
        """
        comm, requests = self.comm, []
        try:
            for peer, data in (sends := _in_parts(sends)):
                requests.append(comm.Isend(data, peer, tag))
            for peer, data in (receives := _in_parts(receives)):
                requests.append(comm.Irecv(data, peer, tag))
            if not self._test(requests, statuses) and not self.wait(requests, statuses):
                messages = zip([*sends, *receives], requests)
                late = [peer for (peer, _), request in messages if not request.Test()]
                raise self.timed_out(late, "in the middle of a plan")
        except BaseException:
            self.abandon(requests)
            for request in filter(None, requests[len(sends) :]):
                with contextlib.suppress(self.mpi.Exception):
                    request.Cancel()
            raise

    def move_exactly(
        self, tag: int, sends: Sequence[tuple[int, Any]], receives: Sequence[tuple[int, Any]]
    ) -> None:
        """Move messages whose sizes a user chose. MPI itself lets a short one pass in silence."""
        mpi = self.mpi
        sends, receives = (
            _in_parts([(peer, data.view("u1")) for peer, data in side if data.size])
            for side in (sends, receives)
        )
        statuses = [mpi.Status() for _ in (*sends, *receives)]
        arrivals = list(zip(receives, statuses[len(sends) :]))
        try:
            self.move(tag, sends, receives, statuses)
        except mpi.Exception:
            for (peer, data), status in arrivals:
                if mpi.Get_error_class(status.Get_error()) == mpi.ERR_TRUNCATE:
                    raise self._misfit(peer, "more", data.nbytes) from None
            raise
        for (peer, data), status in arrivals:
            if (count := status.Get_count()) != data.nbytes:
                self.abandon(())
                raise self._misfit(peer, str(count), data.nbytes)

    def group(self, ranks: tuple[int, ...], tag: int) -> Any:
        """Return a communicator for some ranks, in this order. Only they take part in making it."""
        if ranks not in self._groups:
            everyone = self.comm.Get_group()
            members = everyone.Incl(ranks)
            self._groups[ranks] = self.comm.Create_group(members, tag)
            members.Free()
            everyone.Free()
        return self._groups[ranks]

    def finish_collective(self, request: Any, ranks: Iterable[int]) -> None:
        """Wait for a collective. MPI can neither cancel one nor say who is late for it."""
        try:
            if not self.wait([request]):
                raise self.timed_out(set(ranks) - {self.rank}, "in a collective")
        except BaseException:
            self.abandon([request])
            raise

    def _misfit(self, peer: int, sent: str, expected: int) -> PlanError:
        return PlanError(
            f"in a custom collective, rank {self.rank} expects {expected} bytes from rank {peer}, "
            f"which sends {sent}"
        )

    def wait(self, requests: list[Any], statuses: list[Any] | None = None) -> bool:
        """Tell whether the requests end in time. It never sleeps: polling is what moves data."""
        test, deadline = self._test, time.monotonic() + self.timeout
        while True:
            for _ in _POLLS_BEFORE_YIELD:
                if test(requests, statuses):
                    return True
            if time.monotonic() > deadline:
                return False
            _yield()

    def pause(self, since: float) -> float:
        """Leave the core to others, and return the time waited. Naps add at most 2% to it."""
        waited = time.monotonic() - since
        if waited < 5e-3:
            _yield()
        else:
            time.sleep(min(waited / 100, _LONGEST_NAP_S))
        return waited

    def timed_out(self, late: Iterable[int], when: str) -> PlanError:
        """Return the error for ranks that never answered."""
        return PlanError(
            f"rank {self.rank} waited {self.timeout:g} s for {ranks_text(late)} {when}; all the "
            "ranks of a plan must run it, and run their plans in the same order. If they are only "
            "slow, give MPIBackend a longer timeout"
        )
