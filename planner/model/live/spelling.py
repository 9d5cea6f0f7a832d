"""The logical tensors in one that transformers 5 holds in memory under another name.

Logical tensors have the names of Hugging Face's files. transformers renames some as it loads them,
and stacks the experts of a layer (see `planner.model.expert_stacks`).
These facts are from transformers' conversion_mapping.py.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from planner.model.expert_stacks import matrices_in, name_on_disk
from planner.model.live.held import Contents, Shape

_LIKE_MIXTRAL = ("mixtral", "minimax", "minimax_m2")
_STACKED_ON_DISK = ("gpt_oss", "llama4", "llama4_text", "qwen3_vl_moe", "qwen3_vl_moe_text")
# Gemma 3, LLaVA and other multimodal models: how a name starts in memory, and how on disk.
_MULTIMODAL = {
    "model.language_model.": "language_model.model.",
    "model.vision_tower.": "vision_tower.",
    "model.multi_modal_projector.": "multi_modal_projector.",
    "lm_head.": "language_model.lm_head.",
}


class Spelling:
    """Reads the names of one side. A name that the `other` side has too is taken as it stands."""

    def __init__(self, other: Collection[str], config: Mapping[str, Any]) -> None:
        self._other, kind = other, config.get("model_type")
        self._unstacks = kind not in _STACKED_ON_DISK
        self._is_mixtral = kind in _LIKE_MIXTRAL or any(".block_sparse_moe." in n for n in other)
        self._is_multimodal = any(name.startswith("language_model.model.") for name in other)

    def contents(self, name: str, shape: Shape) -> Contents:
        """Return what the whole tensor of this name and shape is made of.

        >>> spelling = Spelling(other=(), config={"model_type": "mixtral"})
        >>> spelling.contents("h.0.mlp.experts.down_proj", (1, 8, 3)).shapes
        {'h.0.block_sparse_moe.experts.0.w2.weight': (8, 3)}
        """
        if name in self._other:
            return Contents.one(name, shape)
        name = name_on_disk(name, self._is_mixtral)
        for in_memory, on_disk in _MULTIMODAL.items() if self._is_multimodal else ():
            if name.startswith(in_memory):
                name = on_disk + name.removeprefix(in_memory)
        may_unstack = self._unstacks and name not in self._other
        if may_unstack and (pieces := matrices_in(name, shape, self._is_mixtral)):
            return Contents({piece.tensor: piece.shape for piece in pieces}, pieces)
        return Contents.one(name, shape)
