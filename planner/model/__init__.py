"""Whole models: rules that give each tensor a layout, and plans that move all of them.

Names load on first use, so reading rules never imports the search.
"""

from typing import TYPE_CHECKING

from planner import lazy

if TYPE_CHECKING:
    from planner.model.plan import ModelPlan as ModelPlan
    from planner.model.plan import plan_model as plan_model
    from planner.model.rules import Rules as Rules
    from planner.model.state import shard_state as shard_state
    from planner.model.zero import GroupSharded as GroupSharded
    from planner.model.zero import group_sharded as group_sharded

_HOMES = {
    "GroupSharded": "zero",
    "ModelPlan": "plan",
    "Rules": "rules",
    "group_sharded": "zero",
    "plan_model": "plan",
    "shard_state": "state",
}

lazy.export(__name__, _HOMES)
