"""The error for tensors that contradict their model's config, and the words that it shares."""

from __future__ import annotations

import re

from planner.errors import PlanError

ON_PURPOSE = "if a part of the model is what you want, add --allow-partial (allow_partial=True)"
OTHER_TOWER = re.compile("vision|visual|audio|image|encoder|projector|connector")


class Disagreement(PlanError):
    """The tensors contradict the config."""


def lacking(what: str) -> Disagreement:
    """Return the refusal of a part of a model."""
    return Disagreement(f"{what}; a file or a pipeline stage is probably missing; {ON_PURPOSE}")


def shape_text(shape: tuple[int | None, ...]) -> str:
    """Return an expected shape, in which None is any length."""
    return f"[{', '.join('any' if length is None else str(length) for length in shape)}]"
