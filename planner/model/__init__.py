"""Whole models: rules that give each tensor a layout, and plans that move all of them.

Names load on first use, so reading rules never imports the search.
"""

from typing import TYPE_CHECKING

from planner import lazy

if TYPE_CHECKING:
    from planner.model.plan import ModelPlan, plan_model
    from planner.model.rules import Rules
    from planner.model.state import shard_state
    from planner.model.zero import GroupSharded, group_sharded

_HOMES = {
    "GroupSharded": "zero",
    "ModelPlan": "plan",
    "Rules": "rules",
    "group_sharded": "zero",
    "plan_model": "plan",
    "shard_state": "state",
}

__all__ = ["GroupSharded", "ModelPlan", "Rules", "group_sharded", "plan_model", "shard_state"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy.exports(__name__, _HOMES)
