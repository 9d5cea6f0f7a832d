"""Whole models: rules that give each tensor a layout, and plans that move all of them.

Names load on first use, so reading rules never imports the search.
"""

from typing import TYPE_CHECKING

from planner import lazy

if TYPE_CHECKING:
    from planner.model.plans.plan import plan_model as plan_model
    from planner.model.plans.value import ModelPlan as ModelPlan
    from planner.model.plans.zero import GroupSharded as GroupSharded
    from planner.model.plans.zero import group_sharded as group_sharded
    from planner.model.rules.rules import Rules as Rules
    from planner.model.stored.state import shard_state as shard_state

_HOMES = {
    "GroupSharded": "plans.zero",
    "ModelPlan": "plans.value",
    "Rules": "rules.rules",
    "group_sharded": "plans.zero",
    "plan_model": "plans.plan",
    "shard_state": "stored.state",
}

lazy.export(__name__, _HOMES)
