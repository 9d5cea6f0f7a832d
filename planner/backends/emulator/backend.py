"""Run a job in one process, with real messages between the ranks' own arrays."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from placements.errors import brief
from placements.holdings import Holdings
from planner.backends.custom import functions_for
from planner.backends.emulator.network import Network
from planner.backends.interpreter import SCRATCH
from planner.backends.mpi.style import mpi_style
from planner.backends.numpy_arrays import ARRAYS, Array
from planner.backends.part import Part, checked_order
from planner.cost.custom import CustomCollective, declared
from planner.errors import PlanError
from planner.plan.value import Plan
from planner.program.jobs import Job, PlanJob, checked_plan
from planner.units import bytes_text


class Emulator:
    """Runs the programs that MPIBackend would on one host, and counts the bytes between ranks.

    After a run, `sent_bytes[i]` and `received_bytes[i]` hold each rank's bytes in step i.
    """

    def __init__(self, *, collectives: Iterable[CustomCollective] = ()) -> None:
        self._collectives = declared(collectives)
        self.style = mpi_style(one_host=True)
        self.sent_bytes: list[Counter[int]] = []
        self.received_bytes: list[Counter[int]] = []

    @property
    def traffic_bytes(self) -> int:
        """The last run's traffic, as counted: over the steps, the most that a rank moved."""
        steps = zip(self.sent_bytes, self.received_bytes)
        return sum(max([0, *sent.values(), *received.values()]) for sent, received in steps)

    def run(self, plan: Plan, shards: Mapping[int, Any], *, order: str = "C") -> dict[int, Array]:
        """Return new arrays for the target's ranks, given one for each of the source's.

        `order` is the results' memory order, "C" or "F".
        """
        src = checked_plan(plan).src
        if not isinstance(shards, Mapping):
            raise PlanError(
                f"shards must be a dict from rank to array, not {type(shards).__name__}"
            )
        for rank, array in shards.items():
            if rank not in src.mesh and array is not None:
                raise PlanError(
                    f"a shard was given for rank {brief(rank)}, "
                    f"which is not in the source mesh {brief(str(src.mesh))}"
                )
        copies = [Holdings(layout) for layout in plan.layouts[1:] or [plan.dst]]
        check_memory(src.nbytes * max(held.replicas * held.addends for held in copies))
        return self.run_job(PlanJob(plan), shards, None, checked_order(order))

    def run_job(
        self, job: Job, given: Mapping[int, Any], out: Mapping[int, Any] | None, order: str = "C"
    ) -> dict[int, Any]:
        """Return the result of each rank that has one, given each rank's arguments."""
        parts = [Part(job, rank, ARRAYS) for rank in job.subject.ranks]
        bounds = [
            part.bind(given.get(part.rank), None if out is None else out.get(part.rank, {}), order)
            for part in parts
        ]
        network = Network(job.steps, functions_for(job.customs, self._collectives))
        wishes = (part.suits_column_major(bound.strides) for part, bound in zip(parts, bounds))
        column_major = job.order_bytes > 0 and all(wishes)
        programs = {}
        for part, bound in zip(parts, bounds):
            program = part.program(bound.strides, self.style, column_major)
            bound.memory[SCRATCH] = ARRAYS.scratch(program.scratch_bytes or 0, None, 0)
            programs[part.rank] = program.run(bound.memory)
        self.sent_bytes, self.received_bytes = network.sent, network.received
        network.run(programs)
        return {
            part.rank: job.result(part.ports[1], bound.targets)
            for part, bound in zip(parts, bounds)
            if bound.targets
        }


def memory_bytes() -> int | None:
    """Return the most memory that this process could have, where the system says."""
    try:
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (ImportError, OSError, ValueError):
        return None
    return installed if limit == resource.RLIM_INFINITY else min(limit, installed)


def check_memory(needed: int) -> None:
    """Refuse a run whose arrays alone cannot fit, before the system ends the process."""
    if (available := memory_bytes()) is not None and needed > available:
        raise PlanError(
            f"emulating this plan needs at least {bytes_text(needed)}, and there is "
            f"{bytes_text(available)} of memory; use a smaller shape, or run it on MPI"
        )
