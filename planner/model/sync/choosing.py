"""Try a few ways to route a model's flows, and keep the best."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from placements.mesh import Ints
from placements.split import totals
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.model.sync.flows import Flows
from planner.model.sync.routes import Router
from planner.model.sync.schedule import Phase

_AS_GOOD = 1000  # within one part in this many, the plan with shorter phases wins


class Schedule(NamedTuple):
    """Phases that run in turn, and what each seat sends and receives in the whole model."""

    phases: list[Phase]
    sent: Ints
    received: Ints

    @property
    def busiest(self) -> int:
        """The most bytes that a rank sends or receives."""
        return int(max(self.sent.max(), self.received.max()))


def best_schedule(
    flows: Flows, given: Schedule, floor: int, topology: Topology | None, limit: int
) -> Schedule:
    """Return `given`, which has no phases, with those that move the flows."""
    if not flows.needers.any():
        return given
    found: list[Schedule] = []
    refusal = None
    for unit in sorted({1, *(topology.units if topology else ())}):
        try:
            for schedule in _schedules(flows, unit, given, floor):
                if all(phase.least_scratch <= limit for phase in schedule.phases) or not found:
                    for phase in schedule.phases:
                        phase.fit(limit)
                    found.append(schedule)
                if topology is None and schedule.busiest <= floor + floor // _AS_GOOD:
                    break
        except PlanError as error:  # one way may be past a limit that another keeps to
            refusal = refusal or error
    if refusal and not found:
        raise refusal
    if topology is not None:
        return min(found, key=lambda way: sum(phase.ticks(topology) for phase in way.phases))
    least = min(way.busiest for way in found)
    good = [way for way in found if way.busiest <= least + least // _AS_GOOD]
    return min(good, key=lambda way: sum(phase.busiest for phase in way.phases))


def _schedules(flows: Flows, unit: int, given: Schedule, floor: int) -> Iterator[Schedule]:
    """Yield direct sends alone, then all that can be relayed, then only what must be."""
    router = Router(flows, unit, given.sent)

    def routed(relayed: NDArray[np.float64]) -> Schedule:
        routes = enumerate(router.routes(relayed))
        phases = [Phase(flows, rows, index > 0) for index, rows in routes if len(rows.flow)]
        sent = sum((phase.sent for phase in phases), given.sent)
        return Schedule(phases, sent, sum((phase.received for phase in phases), given.received))

    yield (direct := routed(np.zeros(len(flows.length))))
    if flows.needers.max() > 1:
        yield (relayed := routed(np.ones(len(flows.length))))
        for target in sorted({floor, (floor + min(direct.busiest, relayed.busiest)) // 2}):
            fractions = _enough_to_relay(flows, direct.sent, target)
            if ((fractions > 0) & (fractions < 1)).any() or fractions.min() < fractions.max():
                yield routed(fractions)


def _enough_to_relay(flows: Flows, sent: Ints, target: int) -> NDArray[np.float64]:
    """Return the fraction of each flow to relay, for its holders to send no more than `target`."""
    count = len(flows.sets)
    index, seats = flows.sets.members(np.arange(count))
    excess = totals(index, np.maximum(sent[seats] - target, 0), count)
    repeats = totals(flows.holders, flows.length * np.maximum(flows.needers - 1, 0), count)
    return np.minimum(excess / np.maximum(repeats, 1), 1.0)[flows.holders]
