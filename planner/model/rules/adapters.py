"""The names that PEFT gives a module's tensors, and how each is cut when its weight is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

Side = Literal["out", "in"]

# For each tensor, its dims that are the module's output or input features. lora_A is [r, in] and
# lora_B is [out, r], whichever way round the weight itself is stored.
_OF_LINEAR: dict[str, dict[Side, int]] = {
    "lora_A.*weight": {"in": 1},
    "lora_B.*weight": {"out": 0},
    "lora_B.*bias": {"out": 0},
    "lora_magnitude_vector*": {"out": 0},
}
_OF_EMBEDDING: dict[str, dict[Side, int]] = {
    "lora_embedding_A*": {"in": 1},
    "lora_embedding_B*": {"out": 0},
}
_WRAPPERS = ("base_layer", "original_module", "modules_to_save.*")


def wrapped_names(module: str, leaf: str) -> list[str]:
    """Return the patterns of a module's own tensor once PEFT has wrapped the module.

    >>> wrapped_names("q_proj", "weight")[0]
    'q_proj.base_layer.weight'
    """
    return [f"{module}.{wrapper}.{leaf}" for wrapper in _WRAPPERS]


def lora_cuts(module: str, side: Side | None, embedding: bool) -> Iterator[tuple[str, int | None]]:
    """Yield the pattern of each LoRA tensor, with its dim to cut if the weight is cut on `side`.

    A rank then has the matching part of `lora_B @ lora_A` for its part of the weight.
    """
    for name, dims in (_OF_EMBEDDING if embedding else _OF_LINEAR).items():
        yield f"{module}.{name}", dims.get(side) if side else None
