"""MPIBackend, and the Transport that it runs on."""

from __future__ import annotations

from collections.abc import Iterable
from operator import methodcaller
from typing import Any

from planner.backends.mpi.agreement import Agreement
from planner.backends.mpi.style import LIBRARY_OPS, mpi_style
from planner.backends.mpi.wire import Wire
from planner.backends.numpy_arrays import Array, NumpyArrays
from planner.backends.running import Backend, checked_options
from planner.backends.transport import Arrays, Messages
from planner.cost.custom import CustomCollective
from planner.errors import PlanError
from planner.program.instructions import BYTE, Call, Slots
from planner.program.jobs import Subject

_LAST_TAG = 32767  # the most that every MPI library must allow
_CALLS = {
    "all_to_all": "Ialltoallv",
    "all_gather": "Iallgatherv",
    "reduce_scatter": "Ireduce_scatter_block",
    "all_reduce": "Iallreduce",
}


class MPIBackend(Backend):
    """Runs plans over a communicator, COMM_WORLD by default. Making one is collective over it.

    A rank that waits `timeout` seconds for another raises PlanError; None waits for ever.
    `reductions="library"` lets MPI add in an order of its own, where "ordered" has the emulator's
    bits. Use a backend, and the plans that it prepared, from one thread at a time.
    """

    def __init__(
        self,
        comm: Any = None,
        *,
        timeout: float | None = 1800.0,
        collectives: Iterable[CustomCollective] = (),
        reductions: str = "ordered",
    ) -> None:
        customs, library_reductions = checked_options(collectives, reductions)
        super().__init__(MPITransport(Wire(comm, timeout), library_reductions), customs)


class MPITransport:
    """numpy arrays over a private copy of a communicator."""

    on_host = True

    def __init__(self, wire: Wire, library_reductions: bool) -> None:
        self.wire, self._library_reductions = wire, library_reductions
        self.rank, self.size, self.close = wire.rank, wire.size, wire.close
        self.arrays: Arrays = NumpyArrays(shares_scratch=True)

    def channel(self, subject: Subject) -> MPIChannel:
        return MPIChannel(self.wire, subject, self._library_reductions)

    def check_open(self) -> None:
        if self.wire.unusable:
            raise PlanError(self.wire.unusable)


class MPIChannel:
    """One job's messages. With a tag of its own, a job called out of turn takes no other's data."""

    def __init__(self, wire: Wire, subject: Subject, library_reductions: bool) -> None:
        self._wire, self._agreement = wire, Agreement(wire, subject)
        self._tag = 1 + int.from_bytes(subject.digest) % _LAST_TAG
        self._option = " with reductions='library'" * library_reductions
        one_host = len({wire.hosts[rank] for rank in subject.ranks}) == 1
        self.style = mpi_style(one_host=one_host, library_reductions=library_reductions)

    def agree(self, complaint: str | None, option: str, wish: bool) -> bool:
        return self._agreement.reach(complaint, option + self._option, wish)

    def move(self, sends: Messages, receives: Messages, *, exactly: bool = False) -> None:
        (self._wire.move_exactly if exactly else self._wire.move)(self._tag, sends, receives)

    def call(self, call: Call, send: Array, receive: Array) -> None:
        mpi = self._wire.mpi
        arguments: tuple[Any, ...]
        if call.op is None:
            arguments = self._as_bytes(send, call.sent), self._as_bytes(receive, call.received)
        else:
            arguments = send, receive, getattr(mpi, LIBRARY_OPS[call.op])
        if call.in_place:
            arguments = mpi.IN_PLACE, *arguments[1:]
        self._wire.collective(self._tag, call.ranks, methodcaller(_CALLS[call.kind], *arguments))

    def _as_bytes(self, array: Array, slots: Slots | None) -> list[Any]:
        """Describe an array to mpi4py as bytes, since MPI lacks some dtypes."""
        places = () if slots is None else (slots.counts, slots.starts)
        scaled = [[n * array.itemsize for n in numbers] for numbers in places]
        return [array.view(BYTE), *scaled, self._wire.mpi.BYTE]

    def abandon(self) -> None:
        self._wire.abandon(())
