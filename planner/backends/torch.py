"""Run plans on torch.distributed, which is imported only when a backend is made."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Self

from placements.errors import brief
from planner.backends.agreement import digest
from planner.backends.custom import functions_for, run_parts
from planner.backends.local import check_plan
from planner.backends.torch_agreement import agree
from planner.backends.torch_local import Tensor
from planner.backends.torch_program import RankProgram
from planner.backends.torch_wire import Wire
from planner.cost.custom import CustomCollective, declared
from planner.errors import PlanError
from planner.extras import load
from planner.plan import Plan

CACHED_PLANS = 256


class TorchBackend:
    """Runs plans over a process group, by default the world. Making one is collective over it.

    Mesh rank ids are ranks of the group. A result is on the device of `local`. On a rank that has
    no source shard it is on `device`: by default the current accelerator, or the CPU under gloo.
    """

    def __init__(
        self, group: Any = None, *, device: Any = None, collectives: Iterable[CustomCollective] = ()
    ) -> None:
        self._collectives = declared(collectives)
        wire = Wire(group)
        try:
            self.device = wire.default_device() if device is None else load("torch").device(device)
        except (RuntimeError, TypeError):
            raise PlanError(f"{brief(device)} is not a device, such as 'cpu' or 'cuda:0'") from None
        wire.connect(self.device)
        self._wire: Wire | None = wire
        self.rank, self.size = wire.rank, wire.size
        self._part = functools.lru_cache(CACHED_PLANS)(functools.partial(_part, wire))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        """Refuse further runs. The process group stays the caller's to destroy."""
        self._wire = None
        self._part.cache_clear()

    def _open_wire(self) -> Wire:
        if self._wire is None:
            raise PlanError("this TorchBackend is closed")
        return self._wire

    def prepare(self, plan: Plan, *, check: bool = False) -> PreparedPlan:
        """Agree on the plan and do its index work. Return a function to run it.

        The function checks its own rank's tensors, and raises on that rank alone. With `check`, it
        also agrees with the other ranks at each call, as `run` does, and so waits for the device.
        """
        prepared = PreparedPlan(self, plan, bool(check))
        if prepared._program.takes_part:
            prepared._agree(None)
        return prepared

    def run(self, plan: Plan, local: Tensor | None, *, out: Tensor | None = None) -> Tensor | None:
        """Return this rank's target shard. A rank outside a mesh passes or gets None.

        If the ranks bring different plans, or one has a wrong tensor, all raise the same PlanError.
        """
        return PreparedPlan(self, plan, True)(local, out=out)


def _part(wire: Wire, plan: Plan) -> tuple[RankProgram, bytes]:
    return RankProgram(plan, wire.rank, wire.size), digest(plan)


class PreparedPlan:
    """A plan made ready on one rank. Call it with the local shard. Autograd does not see it."""

    def __init__(self, backend: TorchBackend, plan: Plan, check: bool) -> None:
        backend._open_wire()
        self._program, plan_digest = backend._part(check_plan(plan))
        self._backend, self._check = backend, check or plan._is_custom
        self._custom = plan if plan._is_custom else None
        self._ticket = plan_digest + bytes([check])

    def __call__(self, local: Tensor | None, *, out: Tensor | None = None) -> Tensor | None:
        """Return this rank's target shard: `out` if that is given, and else a new tensor."""
        wire, program = self._backend._open_wire(), self._program
        if not program.takes_part:
            return None
        try:
            source, out = program.bind(wire, local, out, self._backend.device)
        except (PlanError, RuntimeError) as error:  # torch runs out of memory with a RuntimeError
            if self._check:
                self._agree(
                    str(error) if isinstance(error, PlanError) else f"rank {wire.rank}: {error}"
                )
            raise
        if self._check:
            self._agree(None)
        if self._custom is not None:
            empty = (source if out is None else out).new_empty
            return run_parts(self._custom, self._backend, source, out, empty, wire.move)
        return program.run(wire, source, out)

    def _agree(self, complaint: str | None) -> None:
        backend = self._backend
        if self._custom is not None:
            try:
                functions_for(self._custom, backend._collectives)
            except PlanError as error:
                complaint = str(error)
        agree(backend._open_wire(), backend.device, self._program.ranks, self._ticket, complaint)
