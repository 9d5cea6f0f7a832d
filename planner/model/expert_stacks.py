"""The two tensors in which transformers 5 holds all the experts of a layer in memory.

    mlp.experts.gate_up_proj  [experts, 2 * ffn, hidden]  each expert's gate rows, then its up rows
    mlp.experts.down_proj     [experts, hidden, ffn]

Hugging Face's files have a matrix for each expert and projection, and those are our logical
tensors. These facts are from transformers' conversion_mapping.py.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from planner.model.pieces import Piece

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv)?")
_USUAL = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def name_on_disk(name: str, is_mixtral: bool) -> str:
    """Return a tensor's name with the MLP called as in the model's files."""
    return name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name


def matrices_in(name: str, shape: Sequence[int], is_mixtral: bool) -> list[Piece]:
    """Return where each expert's matrices lie in a stack, or nothing for any other tensor.

    >>> [(it.tensor, it.start) for it in matrices_in("h.mlp.experts.gate_up_proj", (1, 6, 8), True)]
    ... # doctest: +NORMALIZE_WHITESPACE
    [('h.block_sparse_moe.experts.0.w1.weight', (0, 0, 0)),
     ('h.block_sparse_moe.experts.0.w3.weight', (0, 3, 0))]
    """
    stack = _STACK.fullmatch(name_on_disk(name, is_mixtral))
    if not stack or len(shape) != 3:
        return []
    prefix, parts, scale = stack[1], (_MIXTRAL if is_mixtral else _USUAL)[stack[2]], stack[3] or ""
    rows, left_over = divmod(shape[1], len(parts))
    box = (0, rows), (0, shape[2])
    return [
        Piece(f"{prefix}.{expert}.{part}.weight{scale}", box, (expert, at * rows, 0), (1, 2))
        for expert in range(0 if left_over else shape[0])
        for at, part in enumerate(parts)
    ]
