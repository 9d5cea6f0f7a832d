"""Try a few ways to route a model's flows, and keep the best."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from placements.mesh import Ints
from placements.split import totals
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.model.sync.balance import balanced_shares
from planner.model.sync.flows import Flows
from planner.model.sync.phases import Phase
from planner.model.sync.rank_sets import ByNode, distinct
from planner.model.sync.routes import Router

_AS_GOOD = 1000  # within one part in this many, the plan with shorter phases wins
_MOST_TO_MIX = 2**17  # pairs of a flow and a receiver; a mix is worked out flow by flow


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
    """Return the cheapest schedule for the flows, in which no rank needs over `limit` of scratch.

    `given` has no phases, only the bytes that reductions already put on each seat. We route once
    with no regard to nodes, and once for each level of the topology. With a topology the least
    estimated time wins, and without one the fewest bytes through the busiest rank.
    """
    if not flows.receiver_count.any():
        return given
    found: list[Schedule] = []
    needs: list[int] = []
    fractions = cache(lambda: _best_fractions(flows, given.sent))  # the same for every unit
    for unit in sorted({1, *(topology.units if topology else ())}):
        try:
            for schedule in _schedules(flows, unit, given, fractions):
                needs.append(max(phase.least_scratch for phase in schedule.phases))
                if needs[-1] > limit:
                    continue
                for phase in schedule.phases:
                    phase.fit(limit)
                found.append(schedule)
                if topology is None and schedule.busiest <= floor + floor // _AS_GOOD:
                    break
        except PlanError:  # routing by node may be past a limit that plain routing keeps to
            if unit == 1:
                raise
    if not found:
        raise PlanError(f"max_scratch is {limit} bytes, and this model needs at least {min(needs)}")
    if topology is not None:
        return min(found, key=lambda way: sum(phase.ticks(topology) for phase in way.phases))
    least = min(way.busiest for way in found)
    good = [way for way in found if way.busiest <= least + least // _AS_GOOD]
    return min(good, key=lambda way: sum(phase.busiest for phase in way.phases))


def _schedules(
    flows: Flows, unit: int, given: Schedule, fractions: Callable[[], NDArray[np.float64]]
) -> Iterator[Schedule]:
    """Yield three schedules: with no relays, with all that can be relayed, and with a mix.

    The last two are left out if no byte has two receivers, as there is then nothing to relay.
    """
    router = Router(flows, unit, given.sent)

    def routed(relayed: NDArray[np.float64], exact: bool = False) -> Schedule:
        routes = enumerate(router.routes(relayed, exact=exact))
        phases = [Phase(flows, rows, index > 0) for index, rows in routes if len(rows.flow)]
        sent = sum((phase.sent for phase in phases), given.sent)
        return Schedule(phases, sent, sum((phase.received for phase in phases), given.received))

    yield routed(np.zeros(len(flows.length)))
    if flows.receiver_count.max() > 1:
        yield routed(np.ones(len(flows.length)))
        if len(flows.deliveries[0]) <= _MOST_TO_MIX:
            yield routed(fractions(), exact=True)


def _best_fractions(flows: Flows, base: Ints) -> NDArray[np.float64]:
    """Return the fraction of each flow to relay, so that all the senders are equally busy.

    The first copy of a byte must come from a holder. Each further copy may come from a holder or
    from a target that has received it. We balance both kinds of work together, and the part of the
    further copies that falls to targets is the fraction to relay.

    Say that ranks 0 and 1 hold 12 bytes, and four other ranks want them. That is 48 bytes to send,
    or 8 for each of the six ranks. The targets send 32 of the 36 bytes of further copies, so the
    fraction is 8/9.
    """
    sets = flows.sets
    moving, repeated = (np.flatnonzero(flows.receiver_count > count) for count in (0, 1))
    anyone = sets.number(
        sorted({*sets.listed(holders), *sets.listed(targets)})
        for holders, targets in zip(flows.holders[repeated], flows.targets[repeated])
    )
    first, index = distinct(flows.holders[moving])
    repeats = (flows.length * (flows.receiver_count - 1))[repeated]
    amounts = np.concatenate([repeats, totals(index, flows.length[moving], len(first))])
    parts = balanced_shares(sets, np.concatenate([anyone, first]), amounts, base)[0]
    index, seats = sets.members(anyone)
    relays = ByNode(sets, flows.ranks).group_on_node_of(flows.holders[repeated][index], seats) < 0
    fractions = np.zeros(len(flows.length))
    fractions[repeated] = totals(index, parts[: len(index)] * relays, len(repeats)) / repeats
    return fractions
