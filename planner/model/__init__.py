"""Whole models: rules that give each tensor a layout, and plans that move all of them."""

from planner.model.rules import Rules

__all__ = ["Rules"]
