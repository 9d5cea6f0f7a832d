"""`plan_model`: from a model and two sets of rules to a plan."""

from __future__ import annotations

from typing import Any

from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.model.from_config import specs_of
from planner.model.plans.ends import Ends
from planner.model.plans.value import ModelPlan
from planner.model.rules.rules import Placing, Rules, layouts_of
from planner.model.stored.both_ways import StoredModel, stored_model
from planner.search.reshard import checked_limit, checked_request

DEFAULT_SCRATCH = 2**30


def plan_model(
    model: Any,
    src: Placing,
    dst: Placing,
    *,
    topology: Topology | None = None,
    max_scratch: int | str = DEFAULT_SCRATCH,
    allow_partial: bool = False,
) -> ModelPlan:
    """Plan to move a model: a dict from name to an array or to a (shape, dtype) pair, or a config.

    `src` and `dst` are each Rules, or a dict from name to Layout. The plan keeps the busiest rank's
    bytes least, or with a topology the estimated time. `allow_partial` is as in `Rules.layouts`.
    Where rules give stored forms, the names and shapes in `model` are the logical ones.
    """
    limit = scratch_limit(topology, max_scratch)
    if not (specs := specs_of(model)):
        raise PlanError("the model has no tensors")
    old, new = (
        StoredModel(specs, layouts_of(specs, placing, what))
        if not isinstance(placing, Rules)
        else stored_model(specs, placing, allow_partial=allow_partial)
        for placing, what in ((src, "src"), (dst, "dst"))
    )
    return ModelPlan(Ends(old, new, (src, dst)), topology, limit)


def scratch_limit(topology: Topology | None, max_scratch: int | str) -> int:
    """Check a model plan's two options, and return the limit in bytes."""
    checked_request("any", topology)
    limit = checked_limit(max_scratch)
    return 2**62 if limit is None else min(limit, 2**62)
