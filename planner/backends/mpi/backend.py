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
        if call.op is None:
            sent, received = self._slots(call, send.size)
            arrays = self._as_bytes(send, sent), self._as_bytes(receive, received)
            start = methodcaller("Ialltoallv", *arrays)
        else:
            name = "Iallreduce" if call.kind == "all_reduce" else "Ireduce_scatter_block"
            op = getattr(mpi, LIBRARY_OPS[call.op])
            start = methodcaller(name, mpi.IN_PLACE if call.in_place else send, receive, op)
        self._wire.collective(self._tag, call.ranks, start)

    def _slots(self, call: Call, count: int) -> tuple[Slots, Slots]:
        """Return what to send and receive. An all_gather sends its one piece to every member.

        MPI's own Iallgatherv passes pieces on in stages, and in each a late rank holds up the rest.
        """
        assert call.received is not None
        if call.sent is not None:
            return call.sent, call.received
        sent, received = [count] * len(call.ranks), list(call.received.counts)
        if call.in_place:
            me = call.ranks.index(self._wire.rank)
            sent[me] = received[me] = 0
        return Slots((0,) * len(sent), tuple(sent)), Slots(call.received.starts, tuple(received))

    def _as_bytes(self, array: Array, slots: Slots) -> list[Any]:
        """Describe an array to mpi4py as bytes, since MPI lacks some dtypes.

        Open MPI takes two arrays at one address to mean MPI_IN_PLACE, even if one is empty. So each
        is given from its first slot in use, and an unused one is replaced.
        """
        size, byte = array.itemsize, self._wire.mpi.BYTE
        counts = [count * size for count in slots.counts]
        first = min([start for start, count in zip(*slots) if count], default=0)
        starts = [(start - first) * size if count else 0 for start, count in zip(*slots)]
        return [array[first:].view(BYTE) if any(counts) else bytearray(1), counts, starts, byte]

    def abandon(self) -> None:
        self._wire.abandon(())
