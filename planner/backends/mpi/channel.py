"""One job's line to its other ranks, over MPI."""

from __future__ import annotations

from functools import partial
from operator import methodcaller
from typing import Any

from planner.backends.interpreter import Batch, Traffic
from planner.backends.mpi.agreement import Agreement
from planner.backends.mpi.neighbours import Neighbours
from planner.backends.mpi.shared import SharedMemory
from planner.backends.mpi.style import LIBRARY_OPS, mpi_style
from planner.backends.mpi.wire import Wire
from planner.backends.numpy_arrays import Array
from planner.backends.replay import Action
from planner.backends.transport import Messages
from planner.backends.verdict import LIBRARY_OPTION
from planner.program.instructions import BYTE, Call, Slots
from planner.program.jobs import Subject

_LAST_TAG = 32767  # the most that every MPI library must allow


class MPIChannel:
    """One job's messages. With a tag of its own, a job called out of turn takes no other's data."""

    def __init__(
        self, wire: Wire, shared: SharedMemory, subject: Subject, library_reductions: bool
    ) -> None:
        self.wire, self.shared, self._ranks = wire, shared, subject.ranks
        self._agreement = Agreement(wire, subject)
        self._neighbours: Neighbours | None = None
        self._tag = 1 + int.from_bytes(subject.digest) % _LAST_TAG
        self._option = LIBRARY_OPTION if library_reductions else ""
        one_host = len({wire.hosts[rank] for rank in subject.ranks}) == 1
        self.style = mpi_style(one_host=one_host, library_reductions=library_reductions)

    def agree(self, complaint: str | None, option: str, wish: bool) -> bool:
        return self._agreement.reach(complaint, option + self._option, wish)

    def move(self, sends: Messages, receives: Messages, *, exactly: bool = False) -> None:
        (self.wire.move_exactly if exactly else self.wire.move)(self._tag, sends, receives)

    def carrier(self, traffic: Traffic) -> Action:
        """Return what does `move` or `call` for this traffic, any number of times."""
        if isinstance(traffic, Batch):
            return self.wire.mover(self._tag, traffic.sends, traffic.receives)
        return partial(self.call, *traffic)

    def neighbours(self) -> Neighbours | None:
        """Return the job's ranks on this host, if there are others and they can share memory."""
        if (arena := self.shared.arena) is None:
            return None
        if self._neighbours is None:
            self._neighbours = Neighbours(self.wire, self.shared, arena, self._tag, self._ranks)
        return self._neighbours if len(self._neighbours.ranks) > 1 else None

    def call(self, call: Call, send: Array, receive: Array) -> None:
        mpi = self.wire.mpi
        if call.op is None:
            sent, received = self._slots(call, send.size)
            arrays = self._as_bytes(send, sent), self._as_bytes(receive, received)
            start = methodcaller("Ialltoallv", *arrays)
        else:
            name = "Iallreduce" if call.kind == "all_reduce" else "Ireduce_scatter_block"
            op = getattr(mpi, LIBRARY_OPS[call.op])
            start = methodcaller(name, mpi.IN_PLACE if call.in_place else send, receive, op)
        self.wire.collective(self._tag, call.ranks, start)

    def _slots(self, call: Call, count: int) -> tuple[Slots, Slots]:
        """Return what to send and receive. An all_gather sends its one piece to every member.

        MPI's own Iallgatherv passes pieces on in stages, and in each a late rank holds up the rest.
        With more ranks than cores, MPICH's took up to 16 times the CPU of plain messages.
        """
        assert call.received is not None
        if call.sent is not None:
            return call.sent, call.received
        sent, received = [count] * len(call.ranks), list(call.received.counts)
        if call.in_place:
            me = call.ranks.index(self.wire.rank)
            sent[me] = received[me] = 0
        return Slots((0,) * len(sent), tuple(sent)), Slots(call.received.starts, tuple(received))

    def _as_bytes(self, array: Array, slots: Slots) -> list[Any]:
        """Describe an array to mpi4py as bytes, since MPI lacks some dtypes.

        Open MPI takes two arrays at one address to mean MPI_IN_PLACE, even if one is empty. So each
        is given from its first slot in use, and an unused one is replaced.
        """
        size, byte = array.itemsize, self.wire.mpi.BYTE
        counts = [count * size for count in slots.counts]
        first = min([start for start, count in zip(*slots) if count], default=0)
        starts = [(start - first) * size if count else 0 for start, count in zip(*slots)]
        return [array[first:].view(BYTE) if any(counts) else bytearray(1), counts, starts, byte]

    def abandon(self, *borrowed: object) -> None:
        """`borrowed` are arrays that unfinished messages use and do not hold."""
        self.wire.abandon(borrowed)
        if self.shared.arena is not None:
            self.shared.arena.give_up()
