"""The one check of a model against its config: `findings`, which `judged` raises or notes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from planner.model.check.finding import Disagreement, Finding, Kind, judged
from planner.model.check.presence import (
    beyond_the_last,
    by_usual_names,
    has_other_names,
    missing_tensors,
    none_of_it,
    unused_weights,
)
from planner.model.check.shapes import Cuts, ShapeCheck, unloadable
from planner.model.logical import Model

__all__ = ["Disagreement", "findings", "judged"]


def findings(
    model: Model, config: Mapping[str, Any], cuts: Cuts = list, *, from_rules: bool = False
) -> Iterator[Finding]:
    """Compare a model with its family. `from_rules` says that its shapes came from shards."""
    family = model.family
    yield from (Finding(Kind.WRONG, text) for text in model.misshapen if config)
    if family.unknown:
        yield from by_usual_names(model, config)
    if not family.unknown and has_other_names(model):
        yield none_of_it(model)
    elif config:
        yield from beyond_the_last(model)
        yield from ShapeCheck(model, config, from_rules).findings(cuts)
        # An adapter's file has only what was trained, beside the config of the whole model.
        if model.untraced:
            note = "some tensors are computed as they are saved, so their presence was not checked"
            yield Finding(Kind.UNLOADABLE, model.untraced[0], note)
        elif not all(".lora_" in name for name in model.tensors):
            yield from missing_tensors(model, config)
        yield from unloadable(model, config)
        if not family.unknown:
            yield from unused_weights(model, config)
    if family.unknown:
        note = f"{family.unknown}, so nothing shows whether this is a whole model"
        yield Finding(Kind.UNCHECKED, note=note)
