"""Assign a model's layers to pipeline stages and virtual pipeline (VPP) chunks."""

from planner.pipeline.plan import Pipeline, plan_pipeline

__all__ = ["Pipeline", "plan_pipeline"]
