"""A user's own implementation of a collective, and the choice between it and the built-in one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from placements.errors import brief, is_number
from planner.cost.estimate import step_ticks
from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.steps.kinds import kind_names
from planner.steps.step import Step

MAX_SECONDS = 1e9


@dataclasses.dataclass(frozen=True)
class CustomCollective:
    """Declares an all_reduce, all_gather, reduce_scatter or all_to_all of your own.

    `applies(step)` and `cost(step)`, in seconds, are asked about steps of that kind whose pieces
    are equal. `function(send, out, group)` runs on every member. Pass the declaration to
    `plan_reshard` and to the backend: plans keep only its name.
    """

    name: str
    kind: str
    _: dataclasses.KW_ONLY
    function: Callable[[Any, Any, Any], object]
    cost: Callable[[Step], float]
    applies: Callable[[Step], bool] = lambda step: True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise PlanError(
                f"a collective's name must be a non-empty string, not {brief(self.name)}"
            )
        if self.kind not in (kinds := kind_names("grouped")):
            raise PlanError(
                f"a custom collective is one of {', '.join(kinds)}, not {brief(self.kind)}"
            )
        for field in ("function", "cost", "applies"):
            if not callable(value := getattr(self, field)):
                raise PlanError(f"{field} of {self.name!r} must be callable, not {brief(value)}")


def declared(collectives: Iterable[CustomCollective]) -> tuple[CustomCollective, ...]:
    """Return a user's collectives as a tuple, once it is known that each has a name of its own."""
    found = tuple(collectives) if isinstance(collectives, Iterable) else None
    if found is None or not all(isinstance(item, CustomCollective) for item in found):
        raise PlanError(f"collectives must be a list of CustomCollective, not {brief(collectives)}")
    names = [item.name for item in found]
    if len(set(names)) < len(names):
        raise PlanError(f"custom collectives need different names, and have {brief(names)}")
    return found


def checked_seconds(seconds: object, name: str) -> float:
    """Return a custom step's cost, if it is a time."""
    if not (is_number(seconds) and 0 <= seconds <= MAX_SECONDS):
        raise PlanError(
            f"the cost of {brief(name)} must be 0 or more seconds, not {brief(seconds)}"
        )
    return float(seconds)


def cheapest_form(step: Step, topology: Topology, collectives: Iterable[CustomCollective]) -> Step:
    """Return the step as it is, or naming the custom collective that does it in less time."""
    forms = [step]
    for custom in collectives:
        if custom.kind == step.kind and step.has_equal_pieces and custom.applies(step):
            seconds = checked_seconds(custom.cost(step), custom.name)
            forms.append(dataclasses.replace(step, custom=custom.name, custom_seconds=seconds))
    return min(forms, key=lambda form: step_ticks(form, topology)) if forms[1:] else step
