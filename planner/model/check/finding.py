"""What a check can find, and which of that a caller accepts."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from planner.errors import PlanError
from planner.model.tensors import ON_PURPOSE

GIVE_RULES = "give --from with rules that say so"


class Kind(enum.Enum):
    """What a finding means for the model."""

    WRONG = "it contradicts its config"
    MISSING = "it is only a part of a model, which --allow-partial accepts"
    UNLOADABLE = "it may be whole, but not in a form that transformers loads"
    UNCHECKED = "nothing shows whether it is whole"


class Finding(NamedTuple):
    """`text` is the error, if the finding is one. `note` is what is said of it otherwise."""

    kind: Kind
    text: str = ""
    note: str = ""


class Disagreement(PlanError):
    """The tensors contradict the config."""


def judged(findings: Iterable[Finding], *, allow_partial: bool, to_load: bool = False) -> str:
    """Raise Disagreement, or return what could not be checked, which is "" if all could.

    `to_load` asks for a model that transformers loads as it is.
    """
    notes: dict[str, None] = {}
    for kind, text, note in findings:
        if kind is Kind.MISSING and to_load:
            raise Disagreement(
                f"transformers would load this model without some weights: {text}; --hf writes "
                "only whole models, so for a part use --merge --allow-partial"
            )
        if kind is Kind.MISSING and not allow_partial:
            raise Disagreement(f"{text}; {ON_PURPOSE}")
        if kind is Kind.WRONG or (kind is Kind.UNLOADABLE and to_load):
            raise Disagreement(text)
        notes[note] = None
    return "; ".join(filter(None, notes))


def quantisation(config: Mapping[str, Any]) -> Any:
    """Return what a config says of its quantisation, or None."""
    return config.get("quantization_config") or config.get("quantization")
