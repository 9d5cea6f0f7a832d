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


def with_adapters(
    pattern: str, cut: int | None, side: Side | None, *, is_embedding: bool
) -> Iterator[tuple[str, int | None]]:
    """Yield the patterns that PEFT makes of a module's tensor, each with its dim to cut.

    The tensor is cut on the dim `cut`, which is the module's `side`. A rank then has the matching
    part of `lora_B @ lora_A` for its part of the weight.

    >>> list(with_adapters("q_proj.weight", 0, "out", is_embedding=False))[3:5]
    [('q_proj.lora_A.*weight', None), ('q_proj.lora_B.*weight', 0)]
    """
    module, _, leaf = pattern.rpartition(".")
    if leaf in ("weight", "bias"):
        yield from ((f"{module}.{wrapper}.{leaf}", cut) for wrapper in _WRAPPERS)
    if leaf == "weight":
        for name, dims in (_OF_EMBEDDING if is_embedding else _OF_LINEAR).items():
            yield f"{module}.{name}", dims.get(side) if side else None
