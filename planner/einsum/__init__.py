"""Infer the layout of an einsum's result, and the cheapest reshards that make its operands fit."""

from planner.einsum.choose import plan_einsum
from planner.einsum.plan import EinsumPlan

__all__ = ["EinsumPlan", "plan_einsum"]
