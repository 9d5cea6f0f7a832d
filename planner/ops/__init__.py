"""Infer the layouts of an op's results, and the cheapest reshards that make its operands fit."""

from planner.ops import families
from planner.ops.factors import Factor, Linear, OpFactors
from planner.ops.inference import infer
from planner.ops.plan import OpPlan
from planner.ops.rule import Call, register

__all__ = ["Call", "Factor", "Linear", "OpFactors", "OpPlan", "families", "infer", "register"]
