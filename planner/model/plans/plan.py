"""`plan_model`: from a model and two sets of rules to a plan."""

from __future__ import annotations

from typing import Any

from planner.cost.topology import Topology
from planner.errors import PlanError
from planner.model.from_config import as_config, config_specs
from planner.model.plans.ends import Ends
from planner.model.plans.value import ModelPlan
from planner.model.rules.rules import Placing, Rules, layouts_of
from planner.model.stored.both_ways import StoredModel, stored_model
from planner.model.tensors import model_specs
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
    Where rules give stored forms, the names and shapes in `model` are the logical ones. If
    `model` is a config, rules that have none take it.
    """
    limit = scratch_limit(topology, max_scratch)
    config = as_config(model)
    if not (specs := model_specs(model) if config is None else config_specs(config)):
        raise PlanError("the model has no tensors")

    def end(placing: Placing, what: str) -> tuple[Placing, StoredModel]:
        if not isinstance(placing, Rules):
            return placing, StoredModel(specs, layouts_of(specs, placing, what))
        if config is not None:
            placing = placing.for_config(config)
            placing.check_sizes(specs, config, allow_partial=allow_partial)
        return placing, stored_model(specs, placing, allow_partial=allow_partial)

    (src, old), (dst, new) = end(src, "src"), end(dst, "dst")
    return ModelPlan(Ends(old, new, (src, dst)), topology, limit)


def scratch_limit(topology: Topology | None, max_scratch: int | str) -> int:
    """Check a model plan's two options, and return the limit in bytes."""
    checked_request("any", topology)
    limit = checked_limit(max_scratch)
    return 2**62 if limit is None else min(limit, 2**62)
