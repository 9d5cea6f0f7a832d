"""Give a quantised weight's scales the layout that keeps each scale beside its elements."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from placements import Layout, Replicate, Shard
from planner.errors import PlanError
from planner.model.tensors import Spec

# The last part of a name that holds any of these goes with the weight of its module.
SCALE_WORDS = re.compile("scale|zero_point|zeros|weight_offset|biases|g_idx|absmax|SCB")
PACKED_WEIGHTS = ("qweight", "weight_packed", "W_q")
_WEIGHTS = ("weight", *PACKED_WEIGHTS)
# Stacked experts have no module each: gate_up_proj_scale_inv goes with gate_up_proj.
_OF_STACK = re.compile(r"(.+?)_(?:weight_|input_)?(?:scale(?:s|_inv|_2)?|zero_point|zeros)")
# These have an element for each input feature. The number is the weight's dim of those.
_PER_INPUT = {"g_idx": 0, "weight_g_idx": -1, "pre_quant_scale": -1, "smooth_scale": -1}
BLOCK_LENGTHS = tuple(2**power for power in range(13))  # how many elements may share a scale
_USUAL_BLOCKS = (128, *BLOCK_LENGTHS)
Block = tuple[int, ...]


def weight_of(name: str, names: Container[str]) -> str | None:
    """Return the weight that a tensor is the scale of, if it is one and the weight is there."""
    last = name.rpartition(".")[2]
    if not SCALE_WORDS.search(last):
        return None
    module = name.removesuffix(last).removesuffix("weight." if last == "absmax" else "")
    stack = _OF_STACK.fullmatch(last)
    choices = [stack[1], f"{stack[1]}_blocks"] if stack and not SCALE_WORDS.search(stack[1]) else []
    return next((module + it for it in (*choices, *_WEIGHTS) if module + it in names), None)


def configured_block(config: Mapping[str, Any]) -> Block | None:
    """Return the rows and columns that share a scale, if a model's config gives them."""
    table = config.get("quantization_config")
    block = table.get("weight_block_size") if isinstance(table, Mapping) else None
    if isinstance(block, list | tuple) and all(type(n) is int and n > 0 for n in block):
        return tuple(block) if len(block) == 2 else None
    return None


def block_counts(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """Return the shape of a weight's scales. The last block of a dim may be short."""
    return tuple(-(-length // each) for length, each in zip(shape, block))


def block_of(
    name: str, weight: tuple[int, ...], scale: tuple[int, ...], configured: Block | None
) -> Block | None:
    """Return how many elements share a scale on each dim, or None if the shapes do not tell.

    >>> block_of("weight_scale_inv", (576, 256), (5, 2), None)
    (128, 128)
    >>> block_of("weight_scale", (6, 4), (6,), None)  # one scale for each row
    (1, 4)
    """
    if name in _PER_INPUT:
        return None
    scale = tuple(count // each for count, each in zip(scale, _packing(weight, scale)))
    scale += (1,) * (len(weight) - len(scale))
    if len(scale) != len(weight) or 0 in scale + weight or name.endswith("absmax"):
        return None  # bitsandbytes scales runs of the flattened weight, which no cut respects
    exact = tuple(length // count or 1 for length, count in zip(weight, scale))
    squares = [(side, side) for side in (*_USUAL_BLOCKS, exact[-1])] if weight else []
    choices = [(1,) * (len(weight) - 2) + it for it in ([configured] if configured else squares)]
    if not name.endswith("_inv"):  # only that name is always for blocks
        choices.insert(1 if configured else 0, exact)
    return next((block for block in choices if block_counts(weight, block) == scale), None)


def _packing(weight: tuple[int, ...], scale: tuple[int, ...]) -> tuple[int, ...]:
    """Return the scales for one element of each dim: 8 where AWQ packs 8 columns in an int32."""
    if len(weight) != len(scale):
        return (1,) * len(scale)
    return tuple(
        n // length if 0 < length < n and n % length == 0 else 1 for length, n in zip(weight, scale)
    )


@lru_cache(maxsize=4096)  # so that equal scales share one Layout
def following(name: str, spec: Spec, weight: Layout, configured: Block | None) -> Layout:
    """Return the layout of a weight's scales.

    With blocks of 128, a weight whose rows are cut 256/128 has its rows of scales cut 2/1.
    """
    shape, dtype = spec
    cut = [index for index, dim in enumerate(weight.dim_splits) if dim.blocks > 1]
    sizes = {}
    if name in _PER_INPUT:
        if cut and _PER_INPUT[name] % len(weight.shape) in cut:
            raise PlanError(
                "it has an element for each input feature, and its weight is cut along those; "
                "keep that weight whole, or give this tensor and the scales the rules that the "
                "engine which will load them needs"
            )
    elif cut and any(count > 1 for count in shape):
        if (block := block_of(name, weight.shape, shape, configured)) is None:
            raise PlanError(
                f"scales of shape {list(shape)} are not one for each row or block of a weight of "
                f"shape {list(weight.shape)}, so that weight cannot be cut; keep it whole"
            )
        for index in cut:
            if index < len(shape) and shape[index] > 1:
                each = _packing(weight.shape, shape)[index]
                sizes[index] = [each * n for n in _blocks_in(weight, index, block[index])]
    placements = [
        it if isinstance(it, Shard) and it.dim in sizes else Replicate() for it in weight.placements
    ]
    uneven = {index: counts for index, counts in sizes.items() if min(counts) < max(counts)}
    return Layout(
        weight.mesh, placements, shape=shape, dtype=dtype, split=weight.split, sizes=uneven
    )


@lru_cache(maxsize=4096)
def check_beside(name: str, scales: Layout, weight: Layout, configured: Block | None) -> None:
    """Refuse a layout of scales that gives some rank other scales than its elements have."""
    if block_of(name, weight.shape, scales.shape, configured) is None:
        return  # of a kind that only the author of the rule knows
    right = following(name, (scales.shape, scales.dtype), weight, configured)
    if any(r not in scales.mesh or scales.owned(r) != right.owned(r) for r in weight.mesh.rank_ids):
        raise PlanError(
            f"its rule gives {scales} and its weight is {weight}, which parts elements from their "
            "scales; remove that rule, and the scales follow their weight"
        )


def _blocks_in(weight: Layout, index: int, block: int) -> list[int]:
    """Return the number of blocks in each piece of a dim."""
    ends = np.cumsum(weight.dim_splits[index].lengths())
    if len(inside := ends[(ends % block > 0) & (ends < weight.shape[index])]):
        raise PlanError(
            f"its weight is cut at {inside[0]} on dim {index}, inside a block of {block} that "
            f"shares one scale; use a number of ranks that leaves each a multiple of {block}"
        )
    return [int(count) for count in np.diff(-(-ends // block), prepend=0)]
