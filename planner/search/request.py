"""What a search is asked for, and what it gives back."""

from typing import NamedTuple

from planner.cost.custom import CustomCollective, cheapest_form
from planner.cost.topology import Topology
from planner.steps.step import Step

Merit = tuple[int, bool, int, int]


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

    @property
    def tiers(self) -> tuple[int, ...]:
        """The unit sizes by which senders are chosen near their receivers."""
        return self.topology.units if self.topology else ()


class Route(NamedTuple):
    """Steps from the source to the target. Routes compare by `merit`: least is best."""

    cost: int
    steps: tuple[Step, ...]
    stopped_early: bool = False

    @property
    def merit(self) -> Merit:
        """Cost, then no exchange, then few communicating steps, then few steps."""
        kinds = [step.kind for step in self.steps if not step.is_local]
        return self.cost, "exchange" in kinds, len(kinds), len(self.steps)
