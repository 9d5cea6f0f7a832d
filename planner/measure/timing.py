"""Time a collective call."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from planner.backends.mpi.backend import MPIBackend
from planner.backends.mpi.wire import finish, load_mpi
from planner.plan.value import Plan


def largest(comm: Any, values: list[float]) -> list[float]:
    """Return the largest of each value over the ranks."""
    mpi, array = load_mpi(), np.array(values, np.float64)
    finish(comm.Iallreduce(mpi.IN_PLACE, array, mpi.MAX))
    return [float(value) for value in array]


def timed(comm: Any, call: Callable[[], object], repeat: int) -> list[float]:
    """Return the seconds of each of `repeat` calls, from a barrier until the last rank is done."""
    seconds = []
    for _ in range(repeat):
        finish(comm.Ibarrier())
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return largest(comm, seconds)


def blank_run(backend: MPIBackend, plan: Plan) -> Callable[[], object]:
    """Return a function that runs a plan on arrays of ones."""
    local, out = (
        np.ones(end.local_shape(backend.rank), end.dtype) if backend.rank in end.mesh else None
        for end in (plan.src, plan.dst)
    )
    prepared = backend.prepare(plan)
    return lambda: prepared(local, out=out)
