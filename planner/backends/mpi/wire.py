"""Messages over a private copy of a communicator. mpi4py is imported only when one is made."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from placements.errors import brief, is_number
from placements.ranks import ranks_text
from planner.backends.custom import nonempty_bytes, wrong_size
from planner.backends.mpi import groups, style
from planner.backends.mpi.persistent import REQUESTS
from planner.backends.numpy_arrays import address_of, bytes_at
from planner.backends.transport import Messages, doubling_hops, in_parts
from planner.errors import PlanError
from planner.extras import installing

SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")  # set by launchers
RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK")
_POLLS_BEFORE_YIELD = range(8)
_LONGEST_NAP_S = 1e-3
yield_cpu: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))

# MPI may still read or write the buffers of unfinished requests, so these are never released.
_stranded: list[Any] = []


def load_mpi() -> Any:
    """Return mpi4py's MPI module, or say how to get it."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise PlanError(
            f"running on MPI needs mpi4py and an MPI library ({str(error).splitlines()[0]}); "
            f"for the mpi extra, run: {installing('mpi')}, and pip install mpich if you have no MPI"
        ) from None
    return MPI


def finish(request: Any) -> None:
    """Wait for a request. Unlike MPI's own waits, this lets other ranks have the core."""
    while not request.Test():
        yield_cpu()


def check_communicator(comm: Any) -> None:
    """Refuse anything but a communicator on which this rank can send."""
    mpi = load_mpi()
    if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise PlanError(
            "comm must be an mpi4py intracommunicator that this rank is part of, "
            f"such as MPI.COMM_WORLD, not {brief(comm)}"
        )


def check_launcher(world: Any, variables: Sequence[str] = SIZE_VARIABLES) -> None:
    """Refuse a COMM_WORLD of one in a run of several, as under another MPI library's mpiexec."""
    started = next((os.environ[name] for name in variables if name in os.environ), "1")
    if started != "1" and world.Get_size() == 1:
        raise PlanError(
            f"the launcher started {brief(started)} ranks, and MPI sees only this one; "
            "use the mpiexec of the MPI library that mpi4py loads, "
            "or choose that with MPI4PY_LIBMPI"
        )


class Wire:
    """A duplicate of `comm`, so no message here can match one of the caller's."""

    def __init__(self, comm: Any, timeout: float | None) -> None:
        mpi = self.mpi = load_mpi()
        if not mpi.Is_initialized() or mpi.Is_finalized():
            raise PlanError("MPI is not running; make the backend between MPI.Init and Finalize")
        if comm is None:
            comm = mpi.COMM_WORLD
            check_launcher(comm)
        check_communicator(comm)
        if timeout is not None and not (is_number(timeout) and timeout > 0):
            raise PlanError(f"timeout must be some seconds above 0, or None, not {brief(timeout)}")
        self.timeout = float("inf") if timeout is None else float(timeout)
        self.comm = comm.Dup()
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        told = self.comm.allgather((mpi.Get_processor_name(), os.urandom(16), groups.dropped()))
        self.hosts: list[str] = [host for host, _, _ in told]
        self.unusable: str | None = None
        self._test = mpi.Request.Testall
        self.name: bytes = told[0][1]  # random, and the same on all ranks
        self._comms = groups.Communicators(self.name, self.comm, self)
        REQUESTS.free_dropped()
        groups.free_dropped(Counter(name for _, _, names in told for name in names))

    def close(self) -> None:
        """Free the communicators, unless stray messages could reach one that took their place."""
        if self.unusable is None:
            self.unusable = "this MPIBackend is closed"
            if not self.mpi.Is_finalized():
                REQUESTS.free(self.name)
                self._comms.free()

    def abandon(self, requests: Sequence[Any]) -> None:
        """Refuse all further use, as messages are left that a later call could take for its own."""
        self.unusable = "this MPIBackend was stopped in the middle of a call; make a new one"
        self._comms.forget()
        _stranded.extend(requests)

    def move(
        self, tag: int, sends: Messages, receives: Messages, statuses: list[Any] | None = None
    ) -> None:
        """Start all of these messages, as (peer, bytes), and wait for them.

        Sends go first. A long message waits for the receiver's go-ahead. If a late rank gave that
        before announcing its own message, the answer to it would queue behind the peer's data, and
        the two directions of a link would take turns.
        """
        comm, most, requests = self.comm, style.MAX_MESSAGE_BYTES, []
        try:
            for peer, data in (sends := in_parts(sends, most)):
                requests.append(comm.Isend(data, peer, tag))
            for peer, data in (receives := in_parts(receives, most)):
                requests.append(comm.Irecv(data, peer, tag))
            if not self.wait(requests, statuses):
                raise self._late([*sends, *receives], requests)
        except BaseException:
            self._stop(requests, len(sends))
            raise

    def mover(self, tag: int, sends: Messages, receives: Messages) -> Callable[[], None]:
        """Return what does `move` for these messages, any number of times."""
        sends, receives = (in_parts(side, style.MAX_MESSAGE_BYTES) for side in (sends, receives))
        if not REQUESTS.has_room(len(sends) + len(receives)):
            return functools.partial(self.move, tag, sends, receives)
        # A request may be freed long after the function has gone, so it must not hold the arrays.
        requests = [
            make(bytes_at(address_of(data), len(data)), peer, tag)
            for make, side in ((self.comm.Send_init, sends), (self.comm.Recv_init, receives))
            for peer, data in side
        ]
        starts, test = [request.Start for request in requests], self._test

        def move() -> None:
            try:
                for start in starts:  # Startall may take them in any order
                    start()
                for _ in _POLLS_BEFORE_YIELD:
                    if test(requests):
                        return
                if not self.wait(requests):
                    raise self._late([*sends, *receives], requests)
            except BaseException:
                self._stop(requests, len(sends))
                _stranded.extend([sends, receives])
                requests.clear()  # so that they are never freed
                raise

        REQUESTS.keep(self.mpi, self.name, requests, move)
        return move

    def _late(self, messages: Messages, requests: list[Any]) -> PlanError:
        late = [peer for (peer, _), request in zip(messages, requests) if not request.Test()]
        return self.timed_out(late, "in the middle of a plan")

    def _stop(self, requests: list[Any], sends: int) -> None:
        """Give up on a batch, and cancel its receives, which follow its `sends` sends."""
        self.abandon(requests)
        for request in filter(None, requests[sends:]):
            with contextlib.suppress(self.mpi.Exception):
                request.Cancel()

    def move_exactly(self, tag: int, sends: Messages, receives: Messages) -> None:
        """Move messages whose sizes a user chose. MPI itself lets a short one pass in silence."""
        mpi, most = self.mpi, style.MAX_MESSAGE_BYTES
        sends, receives = (in_parts(nonempty_bytes(side), most) for side in (sends, receives))
        statuses = [mpi.Status() for _ in (*sends, *receives)]
        arrivals = list(zip(receives, statuses[len(sends) :]))
        try:
            self.move(tag, sends, receives, statuses)
        except mpi.Exception:
            for (peer, data), status in arrivals:
                if mpi.Get_error_class(status.Get_error()) == mpi.ERR_TRUNCATE:
                    raise wrong_size(self.rank, peer, "more", data.nbytes) from None
            raise
        for (peer, data), status in arrivals:
            if (count := status.Get_count()) != data.nbytes:
                self.abandon(())
                raise wrong_size(self.rank, peer, str(count), data.nbytes)

    def collective(self, tag: int, ranks: tuple[int, ...], start: Callable[[Any], Any]) -> None:
        """Do one of MPI's collectives. `start` begins it on a communicator of `ranks`.

        A collective has no tag, so it would match that of a plan which is called out of turn. Each
        member therefore first hears from the one before it, under the plan's own tag.
        """
        kept, me = self._comms.kept, ranks.index(self.rank)
        if (comm := kept.get(ranks)) is not None:
            self._pass_on(tag, ranks[(me + 1) % len(ranks)], ranks[me - 1], True)
        else:
            # Making a communicator has no timeout, so first learn that all members have come,
            # and whether they all have room to keep it.
            has_room = groups.has_room()
            for above, below in doubling_hops(ranks, self.rank):
                has_room = self._pass_on(tag, above, below, has_room)
            comm = self._comms.make(ranks, tag)
            if has_room:
                kept[ranks] = comm
        requests = [start(comm)]
        try:
            if not self.wait(requests):  # MPI can neither cancel it nor say who is late
                raise self.timed_out(set(ranks) - {self.rank}, "in a collective")
        except BaseException:
            self.abandon(requests)
            raise
        if ranks not in kept:
            comm.Free()

    def _pass_on(self, tag: int, above: int, below: int, flag: bool) -> bool:
        """Send a flag to `above`. Return whether it and the one from `below` are both set."""
        heard = bytearray(1)
        self.move(tag, [(above, bytes([flag]))], [(below, heard)])
        return flag and bool(heard[0])

    def wait(self, requests: list[Any], statuses: list[Any] | None = None) -> bool:
        """Tell whether the requests end in time. It never sleeps: polling is what moves data."""
        if self._test(requests, statuses):
            return True
        test, deadline = self._test, time.monotonic() + self.timeout
        while True:
            for _ in _POLLS_BEFORE_YIELD:
                if test(requests, statuses):
                    return True
            if time.monotonic() > deadline:
                return False
            yield_cpu()

    def pause(self, since: float) -> float:
        """Leave the core to others, and return the time waited. Naps add at most 2% to it."""
        waited = time.monotonic() - since
        if waited < 5e-3:
            yield_cpu()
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
