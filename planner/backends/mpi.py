"""Run plans on mpi4py, which is imported only when a backend is made."""

from __future__ import annotations

from collections.abc import Iterable
from types import TracebackType
from typing import Any, Self

import numpy as np

from planner.backends.local import Array, Workspace, check_plan, checked_shard
from planner.backends.lowering import Lowering
from planner.backends.program import Communicate, Round
from planner.errors import PlanError
from planner.plan import Plan

MAX_MESSAGE_BYTES = 2**30  # MPI 3 counts are C ints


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


class MPIBackend:
    """Runs plans over a communicator, COMM_WORLD by default. Making one is collective over it."""

    def __init__(self, comm: Any = None) -> None:
        self._mpi = load_mpi()
        self._comm = (self._mpi.COMM_WORLD if comm is None else comm).Dup()
        self.rank: int = self._comm.Get_rank()
        self.size: int = self._comm.Get_size()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        """Free the backend's own communicator."""
        if self._comm is not None:
            self._comm.Free()
            self._comm = None

    def prepare(self, plan: Plan) -> PreparedPlan:
        """Do the index work once, and return a function that runs the plan."""
        highest = max(max(end.mesh._ranks) for end in (check_plan(plan).src, plan.dst))
        if highest >= self.size:
            raise PlanError(f"the plan uses rank {highest}, and there are only {self.size} ranks")
        return PreparedPlan(self, plan)

    def run(self, plan: Plan, local: Array | None, *, out: Array | None = None) -> Array | None:
        """Return this rank's target shard. A rank outside a mesh passes or gets None."""
        return self.prepare(plan)(local, out=out)

    def _move(self, batch: Communicate, buffers: list[Any]) -> None:
        if self._comm is None:
            raise PlanError("this MPIBackend is closed")
        requests = []
        for start, messages in (
            (self._comm.Irecv, batch.receives),
            (self._comm.Isend, batch.sends),
        ):
            for peer, view in messages:
                data = view.of(buffers).view(np.uint8)
                for at in range(0, len(data), MAX_MESSAGE_BYTES):
                    requests.append(start(data[at : at + MAX_MESSAGE_BYTES], peer, 0))
        self._mpi.Request.Waitall(requests)


class PreparedPlan:
    """A plan made ready on one rank. Call it with the local shard."""

    def __init__(self, backend: MPIBackend, plan: Plan) -> None:
        self._backend, self._plan = backend, plan
        self._lowering = Lowering(plan, backend.rank)
        self._space = Workspace(plan.src.dtype)
        self._rounds: dict[tuple[bool, bool], list[Round]] = {}

    def __call__(self, local: Array | None, *, out: Array | None = None) -> Array | None:
        plan, rank = self._plan, self._backend.rank
        source = checked_shard(plan.src, rank, local) if rank in plan.src.mesh else None
        if rank not in plan.dst.mesh:
            out = None
        elif out is None:
            out = np.empty(plan.dst.local_shape(rank), plan.dst.dtype)
        else:
            checked_shard(plan.dst, rank, out, "out")
        if source is None and out is None:
            return None
        self._space.attach(source, out)
        for batch in self._space.run(self._program(source, out)):
            self._backend._move(batch, self._space.buffers)
        self._space.attach(None, None)
        return out

    def _program(self, source: Array | None, out: Array | None) -> Iterable[Round]:
        first, second = (array is None or array.flags.c_contiguous for array in (source, out))
        rounds = self._lowering.rounds(source_contiguous=first, target_contiguous=second)
        if self._plan.rounds > 1:
            return rounds
        if (first, second) not in self._rounds:
            self._rounds[first, second] = list(rounds)
        return self._rounds[first, second]
