"""Whole models: rules that give each tensor a layout, and plans that move all of them.

Names load on first use, so reading rules never imports the search.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from planner.model.plan import ModelPlan, plan_model
    from planner.model.rules import Rules
    from planner.model.state import shard_state
    from planner.model.zero import GroupSharded, group_sharded

_FILES = {
    "GroupSharded": "zero",
    "ModelPlan": "plan",
    "Rules": "rules",
    "group_sharded": "zero",
    "plan_model": "plan",
    "shard_state": "state",
}

__all__ = ["GroupSharded", "ModelPlan", "Rules", "group_sharded", "plan_model", "shard_state"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if file := _FILES.get(name):
            return getattr(importlib.import_module(f"planner.model.{file}"), name)
        raise AttributeError(f"planner.model has no {name!r}; it has {', '.join(__all__)}")

    def __dir__() -> list[str]:
        return [*globals(), *_FILES]
