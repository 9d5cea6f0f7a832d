"""MPIBackend, and the Transport that it runs on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from placements import Layout
from planner.backends.mpi.channel import MPIChannel
from planner.backends.mpi.prepared import MPIPrepared
from planner.backends.mpi.shared import SharedMemory
from planner.backends.mpi.wire import Wire
from planner.backends.numpy_arrays import NumpyArrays
from planner.backends.running import Backend, checked_options
from planner.backends.transport import Arrays
from planner.cost.custom import CustomCollective
from planner.errors import PlanError
from planner.program.jobs import Subject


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
        transport = MPITransport(Wire(comm, timeout), library_reductions)
        self._shared = transport.shared
        super().__init__(transport, customs, MPIPrepared)

    def empty(self, layout: Layout | Mapping[str, Any], *, order: str = "C") -> Any:
        """Return this rank's shard of a layout, not yet filled, in memory that its host shares.

        Every rank of the communicator calls this, and one outside the mesh gets None. When a plan
        runs on such arrays, the ranks of a host copy and sum straight from one another's:

            local, out = mpi.empty(plan.src), mpi.empty(plan.dst)
            local[...] = values
            mpi.run(plan, local, out=out)

        For a model, give a dict from name to Layout, and get this rank's dict of arrays. In place
        of a Layout it may have an array of this rank's, whose shape and dtype are taken.
        """
        self.transport.check_open()
        return self._shared.empty(layout, order)


class MPITransport:
    """numpy arrays over a private copy of a communicator."""

    on_host = True

    def __init__(self, wire: Wire, library_reductions: bool) -> None:
        self.wire, self._library_reductions = wire, library_reductions
        self.rank, self.size, self.shared = wire.rank, wire.size, SharedMemory(wire)
        self.arrays: Arrays = NumpyArrays(shares_scratch=True)

    def channel(self, subject: Subject) -> MPIChannel:
        return MPIChannel(self.wire, self.shared, subject, self._library_reductions)

    def check_open(self) -> None:
        if self.wire.unusable:
            raise PlanError(self.wire.unusable)

    def close(self) -> None:
        self.wire.close()
        self.shared.close()
