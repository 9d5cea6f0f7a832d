"""What a search is asked for, and what it gives back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from planner.cost.custom import CustomCollective, cheapest_form
from planner.cost.estimate import step_cost
from planner.cost.topology import Topology
from planner.steps.kinds import KINDS, LOCAL_KINDS
from planner.steps.step import Step

Merit = tuple[int, bool, int, int]
# The kinds that `ops="regular"` leaves out: their messages differ in size even if shards do not.
EXCHANGES = {name for name, kind in KINDS.items() if not (kind.is_local or kind.even_traffic)}


class Request(NamedTuple):
    """The options that decide which plan is the cheapest."""

    exchange: bool
    topology: Topology | None = None
    collectives: tuple[CustomCollective, ...] = ()

    def best_form(self, step: Step) -> Step:
        """Return a step as it is, or done by a custom collective if that is faster."""
        if not (self.collectives and self.topology):
            return step
        return cheapest_form(step, self.topology, self.collectives)

    def cost_of(self, steps: Iterable[Step]) -> int:
        """Return the bytes of some steps, or their ticks on a topology."""
        return sum([step_cost(step, self.topology) for step in steps])

    @property
    def tiers(self) -> tuple[int, ...]:
        """The ranks in a unit at each level, such as a node. Steps use it to pick near senders."""
        return self.topology.units if self.topology else ()


class Route(NamedTuple):
    """Some steps, and their cost in bytes, or in ticks on a topology."""

    cost: int
    steps: tuple[Step, ...]
    stopped_early: bool = False

    @staticmethod
    def joined(parts: Sequence[Route]) -> Route:
        """Return the route that takes some others in turn."""
        steps = tuple([step for part in parts for step in part.steps])
        early = any(part.stopped_early for part in parts)
        return Route(sum([part.cost for part in parts]), steps, early)

    @property
    def has_exchange(self) -> bool:
        return any(step.kind in EXCHANGES for step in self.steps)

    @property
    def merit(self) -> Merit:
        """What routes compare by, least first: cost, any exchange, collectives, then all steps."""
        kinds = [step.kind for step in self.steps if step.kind not in LOCAL_KINDS]
        return self.cost, not EXCHANGES.isdisjoint(kinds), len(kinds), len(self.steps)


def best_of(*routes: Route | None) -> Route | None:
    """Return the route of the best merit, and of equals the first."""
    return min(filter(None, routes), key=lambda route: route.merit, default=None)
