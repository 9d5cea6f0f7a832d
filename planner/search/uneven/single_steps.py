"""The cheapest single step between two layouts, checked against their cut points and priced."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from placements import Layout
from planner.search.memory import OnDemand
from planner.search.request import Request, Route, best_of
from planner.steps.kinds import KINDS
from planner.steps.step import Step, regular_step


class SingleSteps:
    """Keeps each step that it has priced. Searches with and without exchanges share one."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._steps = OnDemand(self._priced)

    def _priced(self, key: tuple[Layout, Layout, str]) -> Route | None:
        """Return a step of the given kind, or else any regular step, if it is valid and safe."""
        (before, after, kind), request = key, self._request
        if not kind:
            step = regular_step(before, after, request.tiers)
        elif KINDS[kind].action(before, after):
            step = Step(kind, before, after, request.tiers)
        else:
            step = None
        if step is None or step.may_overflow:
            return None
        steps = (request.best_form(step),)
        return Route(request.cost_of(steps), steps)

    def between(self, before: Layout, after: Layout, kind: str, exchange: bool) -> Route | None:
        """Return the cheapest step. `kind` is that of the stand-in's step here, if it has one."""
        if before == after:
            return Route(0, ())
        regular = self._steps[before, after, ""]
        if kind == "all_to_all" and not (regular and regular.steps[0].kind != "permute"):
            # `regular_step` does not look for an all_to_all within one dim.
            regular = best_of(regular, self._steps[before, after, kind])
        # An exchange may beat a collective in time, but not in bytes.
        may_lose = regular is None or (self._request.topology and regular.cost)
        if exchange and may_lose:
            return best_of(regular, self._steps[before, after, "exchange"])
        return regular

    def along(self, layouts: Sequence[Layout], kinds: Sequence[str]) -> Route | None:
        """Return the route through some layouts, with an exchange only where `kinds` has one."""
        parts = []
        for (before, after), kind in zip(itertools.pairwise(layouts), kinds):
            if (part := self.between(before, after, kind, kind == "exchange")) is None:
                return None
            parts.append(part)
        return Route.joined(parts)
