"""Assign a model's layers to pipeline stages and virtual pipeline (VPP) chunks."""
