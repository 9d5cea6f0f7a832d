"""Run plans on mpi4py, which is imported only when a backend is made."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Self

import numpy as np

from placements import Layout
from placements.errors import brief
from planner.backends.agreement import Agreement
from planner.backends.chunks import in_chunks
from planner.backends.compiled import Program, Sizes, in_parts, memory_of
from planner.backends.custom import Messages, functions_for, run_parts
from planner.backends.local import Array, check_apart, check_plan, checked_out, checked_shard
from planner.backends.lowering import Lowering
from planner.backends.wire import Wire
from planner.backends.wire import load_mpi as load_mpi
from planner.cost.custom import CustomCollective, declared
from planner.cost.scratch import Buffer
from planner.errors import PlanError
from planner.plan import Plan

CACHED_PLANS = 256
_CACHED_STRIDES = 8
_HUGE_PAGE = 2**21
_LAST_TAG = 32767  # the most that every MPI library must allow


class MPIBackend:
    """Runs plans over a communicator, COMM_WORLD by default. Making one is collective over it.

    A rank that waits `timeout` seconds for another raises PlanError; None waits for ever.
    Use a backend, and the plans that it prepared, from one thread at a time.
    """

    def __init__(
        self,
        comm: Any = None,
        *,
        timeout: float | None = 1800.0,
        collectives: Iterable[CustomCollective] = (),
    ) -> None:
        self._collectives = declared(collectives)
        wire = self._wire = Wire(comm, timeout)
        self.rank: int = wire.rank
        self.size: int = wire.size
        self._part = functools.lru_cache(CACHED_PLANS)(functools.partial(_Part, wire))
        self._scratch: _Pool = weakref.WeakValueDictionary()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        """Free the backend's own communicator. Its prepared plans stop working."""
        self._wire.close()
        self._part.cache_clear()

    def prepare(self, plan: Plan, *, check: bool = False) -> PreparedPlan:
        """Agree on the plan, do its index work and make its buffers. Return a function to run it.

        The function checks its own rank's arrays, and raises on that rank alone. With `check`, it
        also agrees with the other ranks at each call, as `run` does, so that they all raise.
        """
        prepared = self._prepared(plan, bool(check))
        prepared._get_ready()
        return prepared

    def run(self, plan: Plan, local: Array | None, *, out: Array | None = None) -> Array | None:
        """Return this rank's target shard. A rank outside a mesh passes or gets None.

        If the ranks bring different plans, or one has a wrong array, all raise the same PlanError.
        """
        return self._prepared(plan, True)(local, out=out)

    def _prepared(self, plan: Plan, check: bool) -> PreparedPlan:
        if self._wire.unusable:
            raise PlanError(self._wire.unusable)
        part = self._part(check_plan(plan))
        if plan._is_custom:
            return _PreparedParts(part, self)
        return PreparedPlan(part, self._scratch, check)


_Pool = weakref.WeakValueDictionary[tuple[Buffer, int], Array]


class _Part:
    """What a rank works out about a plan. It holds no buffer, so it is cheap to keep."""

    def __init__(self, wire: Wire, plan: Plan) -> None:
        self.wire, self.plan = wire, plan
        rank, ranks = wire.rank, plan._ranks
        self.fault = None
        if ranks[-1] >= wire.size:
            self.fault = f"the plan uses rank {ranks[-1]}, and there are only {wire.size} ranks"
            ranks = [member for member in ranks if member < wire.size]
        self.shapes = [
            end.local_shape(rank) if rank in end.mesh else None for end in (plan.src, plan.dst)
        ]
        self.agreement = None
        if self.shapes != [None, None]:
            self.agreement = Agreement(wire, plan, ranks)
            # With a tag of its own, a plan that is called out of turn cannot take another's data.
            self.tag = 1 + int.from_bytes(self.agreement.digest) % _LAST_TAG
            self.move = functools.partial(wire.move, self.tag)
            self._one_host = len({wire.hosts[member] for member in ranks}) == 1
        elif self.fault:
            raise PlanError(self.fault)
        self._programs: dict[tuple[Sizes | None, Sizes | None], Program] = {}

    def program(self, source: Sizes | None, target: Sizes | None) -> Program:
        """Return the program for shards with these strides."""
        if (program := self._programs.get((source, target))) is None:
            if self.fault:
                raise PlanError(self.fault)
            if len(self._programs) >= _CACHED_STRIDES:
                self._programs.popitem()
            plan = in_chunks(self.plan) if self._one_host else self.plan
            program = Program(Lowering(plan, self.wire.rank, share_rounds=True), source, target)
            self._programs[source, target] = program
        return program

    def has_room(self, program: Program) -> bool:
        """Tell whether the plan's scratch has room to pad each buffer out to huge pages."""
        padded = sum(max(size, _HUGE_PAGE) + _HUGE_PAGE for size in program.scratch.values())
        return self.plan.rounds == 1 and 2 * padded <= self.plan.scratch_bytes


class PreparedPlan:
    """A plan made ready on one rank. Call it with the local shard.

    It holds its scratch until it is dropped. Plans that need as much share the same buffers.
    """

    def __init__(self, part: _Part, pool: _Pool, check: bool) -> None:
        self._part, self._pool, self._check = part, pool, check
        self._scratch: list[Any] = [None] * len(Buffer)
        self._fitted: Program | None = None

    def __call__(self, local: Array | None, *, out: Array | None = None) -> Array | None:
        """Return this rank's target shard: `out` if that is given, and else a new array."""
        part = self._part
        if part.wire.unusable:
            raise PlanError(part.wire.unusable)
        if part.agreement is None:
            return None
        try:
            program, memory, out = self._bound(local, out)
        except Exception as error:
            if self._check:
                part.agreement.reach(_complaint(error, part.wire.rank))
            raise
        if self._check:
            part.agreement.reach(None)
        try:
            program.run(memory, part.move)
        except BaseException:
            part.wire.abandon(())
            raise
        return out

    def _get_ready(self) -> None:
        part, complaint = self._part, None
        if part.agreement is not None:
            try:
                self._fit(part.program(None, None))
            except Exception as error:
                complaint = _complaint(error, part.wire.rank)
            part.agreement.reach(complaint, " with check=True" if self._check else "")

    def _bound(self, local: Any, out: Any) -> tuple[Program, list[Any], Array | None]:
        """Check the arrays and get all the memory, so that nothing can fail once data moves."""
        part = self._part
        if part.fault:
            raise PlanError(part.fault)
        had, has = part.shapes
        src, dst, rank = part.plan.src, part.plan.dst, part.wire.rank
        source = target = source_strides = target_strides = None
        if had is not None:
            if type(local) is not np.ndarray or local.shape != had or local.dtype != src.dtype:
                local = checked_shard(src, rank, local)
            source, source_strides = memory_of(local)
        elif local is not None:
            raise PlanError(_not_a_source(src, rank))
        if has is None:
            out = None
        elif out is None:
            out = np.empty(has, dst.dtype)
            target, _ = memory_of(out)
        else:
            plain = out
            fits = type(out) is np.ndarray and out.shape == has and out.dtype == dst.dtype
            if not (fits and out.flags.carray):
                plain = checked_out(dst, rank, out)
            if local is not None:
                check_apart(rank, local, plain)
            target, target_strides = memory_of(plain)
        program = part.program(source_strides, target_strides)
        if program is not self._fitted:
            self._fit(program)
        memory = self._scratch.copy()
        memory[:2] = source, target
        return program, memory, out

    def _fit(self, program: Program) -> None:
        """Grow the scratch to what a program needs."""
        scratch, self._fitted = self._scratch, None
        for buffer, size in program.scratch.items():
            if scratch[buffer] is None or scratch[buffer].size < size:
                scratch[buffer] = None  # free the old one first
                scratch[buffer] = self._pool.get((buffer, size))
                if scratch[buffer] is None:
                    roomy = size >= _HUGE_PAGE // 2 and self._part.has_room(program)
                    scratch[buffer] = self._pool[buffer, size] = _allocated(size, roomy)
        self._fitted = program


class _PreparedParts(PreparedPlan):
    """A plan with custom collectives. It runs part by part, and agrees at every call."""

    def __init__(self, part: _Part, backend: MPIBackend) -> None:
        super().__init__(part, backend._scratch, True)
        self._backend = backend

    def __call__(self, local: Array | None, *, out: Array | None = None) -> Array | None:
        part = self._part
        if part.wire.unusable:
            raise PlanError(part.wire.unusable)
        if part.agreement is None:
            return None
        self._agree((local, out))
        empty = functools.partial(np.empty, dtype=part.plan.src.dtype)
        try:
            return run_parts(part.plan, self._backend, local, out, empty, self._move)  # type: ignore[no-any-return]
        except BaseException:
            part.wire.abandon(())
            raise

    def _get_ready(self) -> None:
        self._agree(None)

    def _agree(self, arrays: tuple[Any, Any] | None) -> None:
        part, complaint = self._part, self._part.fault
        if part.agreement is not None:
            try:
                functions_for(part.plan, self._backend._collectives)
                if arrays is not None:
                    _check_arrays(part.plan, part.wire.rank, *arrays)
            except PlanError as error:
                complaint = complaint or str(error)
            part.agreement.reach(complaint)

    def _move(self, sends: Messages, receives: Messages) -> None:
        self._part.wire.move_exactly(self._part.tag, in_parts(sends), in_parts(receives))


def _allocated(size: int, on_huge_pages: bool) -> Array:
    """Return scratch. MPI pins a large message page by page, so huge pages make it faster."""
    if not on_huge_pages:
        return np.empty(size, np.uint8)
    block = np.empty(max(size, _HUGE_PAGE) + _HUGE_PAGE, np.uint8)  # numpy asks from 4 MiB on
    start = -block.ctypes.data % _HUGE_PAGE
    return block[start : start + size]


def _check_arrays(plan: Plan, rank: int, local: Any, out: Any) -> None:
    if rank in plan.src.mesh:
        local = checked_shard(plan.src, rank, local)
    elif local is not None:
        raise PlanError(_not_a_source(plan.src, rank))
    if out is not None and rank in plan.dst.mesh:
        out = checked_out(plan.dst, rank, out)
        if local is not None:
            check_apart(rank, local, out)


def _not_a_source(src: Layout, rank: int) -> str:
    return f"rank {rank} is not in the source mesh {brief(str(src.mesh))}, so it must pass None"


def _complaint(error: Exception, rank: int) -> str:
    if isinstance(error, PlanError):
        return str(error)
    cause = "ran out of memory" if isinstance(error, MemoryError) else "could not start the plan"
    return f"rank {rank} {cause}: {type(error).__name__}: {error}"
