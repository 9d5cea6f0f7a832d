"""Run a plan in one process, with real messages between the ranks' own arrays."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from placements.errors import brief
from placements.holdings import Holdings
from planner.backends.custom import functions_for, parts_of
from planner.backends.local import Array, Workspace, check_plan, checked_shard
from planner.backends.lowering import Lowering
from planner.backends.program import Communicate
from planner.backends.threads import Meeting
from planner.cost.custom import CustomCollective, declared
from planner.errors import PlanError
from planner.plan import Plan
from planner.units import bytes_text


class Emulator:
    """Runs each rank's program in lockstep, and counts the bytes that pass between ranks.

    After a run, `sent_bytes[i]` and `received_bytes[i]` hold each rank's bytes in step i.
    """

    def __init__(self, *, collectives: Iterable[CustomCollective] = ()) -> None:
        self._collectives = declared(collectives)
        self.sent_bytes: list[Counter[int]] = []
        self.received_bytes: list[Counter[int]] = []

    @property
    def traffic_bytes(self) -> int:
        """The last run's traffic, as counted: over the steps, the most that a rank moved."""
        steps = zip(self.sent_bytes, self.received_bytes)
        return sum(max([0, *sent.values(), *received.values()]) for sent, received in steps)

    def run(self, plan: Plan, shards: Mapping[int, Any]) -> dict[int, Array]:
        """Return new arrays for the target's ranks, given one for each of the source's."""
        src = check_plan(plan).src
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
        sources = {rank: checked_shard(src, rank, shards.get(rank)) for rank in src.mesh._ranks}
        _check_memory(plan)
        functions = functions_for(plan, self._collectives)
        self.sent_bytes, self.received_bytes = [], []
        for part in parts_of(plan) if plan._is_custom else [plan]:
            if isinstance(part, Plan):
                sources = self._run_built_in(part, sources)
            else:
                meeting = Meeting(part, functions[part.custom or ""])
                sources = meeting.run(sources)
                self.sent_bytes.append(meeting.sent)
                self.received_bytes.append(meeting.received)
        return sources

    def _run_built_in(self, plan: Plan, sources: dict[int, Array]) -> dict[int, Array]:
        src, dst, first = plan.src, plan.dst, len(self.sent_bytes)
        targets = {rank: np.empty(dst.local_shape(rank), dst.dtype) for rank in dst.mesh._ranks}
        spaces, programs = {}, []
        for rank in sources | targets:
            source = sources.get(rank)
            space = spaces[rank] = Workspace(src.dtype)
            space.attach(source, targets.get(rank))
            contiguous = source is None or source.flags.c_contiguous
            programs.append(space.run(Lowering(plan, rank).rounds(source_contiguous=contiguous)))
        self.sent_bytes += [Counter() for _ in plan.steps]
        self.received_bytes += [Counter() for _ in plan.steps]
        for batches in zip(*programs, strict=True):
            self._deliver(dict(zip(spaces, batches)), spaces, first)
        return targets

    def _deliver(
        self, batches: dict[int, Communicate], spaces: dict[int, Workspace], first: int
    ) -> None:
        posted = {(rank, peer): view for rank, b in batches.items() for peer, view in b.sends}
        for receiver, batch in batches.items():
            for sender, view in batch.receives:
                message = posted.pop((sender, receiver)).of(spaces[sender].buffers)
                place = view.of(spaces[receiver].buffers)
                if place.shape != message.shape:
                    raise AssertionError(f"ranks {sender} and {receiver} disagree on a message")
                place[...] = message
                self.sent_bytes[first + batch.step][sender] += message.nbytes
                self.received_bytes[first + batch.step][receiver] += message.nbytes
        if posted:
            raise AssertionError(f"messages were never received: {brief(list(posted))}")


def memory_bytes() -> int | None:
    """Return the most memory that this process could have, where the system says."""
    try:
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (ImportError, OSError, ValueError):
        return None
    return installed if limit == resource.RLIM_INFINITY else min(limit, installed)


def _check_memory(plan: Plan) -> None:
    """Refuse a run whose arrays alone cannot fit, before the system ends the process."""
    copies = [Holdings(layout) for layout in plan._layouts[1:] or [plan.dst]]
    needed = plan.src.nbytes * max(held.replicas * held.addends for held in copies)
    if (available := memory_bytes()) is not None and needed > available:
        raise PlanError(
            f"emulating this plan needs at least {bytes_text(needed)}, and there is "
            f"{bytes_text(available)} of memory; use a smaller shape, or run it on MPI"
        )
