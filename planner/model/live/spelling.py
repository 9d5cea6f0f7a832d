"""The logical tensors in one that transformers 5 holds in memory under another name.

Logical tensors have the names of Hugging Face's files. transformers renames some as it loads them,
and stacks the experts of a layer into two tensors:

    mlp.experts.gate_up_proj  [experts, 2 * ffn, hidden]  each expert's gate rows, then its up rows
    mlp.experts.down_proj     [experts, hidden, ffn]

These facts are from transformers' conversion_mapping.py.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from planner.model.live.held import Contents, Shape
from planner.model.pieces import Piece

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv)?")
_USUAL = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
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
        if self._is_mixtral:
            name = name.replace(".mlp.", ".block_sparse_moe.")
        for in_memory, on_disk in _MULTIMODAL.items() if self._is_multimodal else ():
            if name.startswith(in_memory):
                name = on_disk + name.removeprefix(in_memory)
        stack = _STACK.fullmatch(name)
        if stack and len(shape) == 3 and self._unstacks and name not in self._other:
            parts = (_MIXTRAL if self._is_mixtral else _USUAL)[stack[2]]
            if shape[1] % len(parts) == 0:
                return _unstacked(stack[1], [f"{it}.weight{stack[3] or ''}" for it in parts], shape)
        return Contents.one(name, shape)


def _unstacked(prefix: str, parts: list[str], shape: Shape) -> Contents:
    experts, rows, columns = shape[0], shape[1] // len(parts), shape[2]
    pieces = [
        Piece(
            f"{prefix}.{expert}.{part}", ((0, rows), (0, columns)), (expert, at * rows, 0), (1, 2)
        )
        for expert in range(experts)
        for at, part in enumerate(parts)
    ]
    return Contents({piece.tensor: (rows, columns) for piece in pieces}, pieces)
