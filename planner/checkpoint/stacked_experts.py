"""Give each expert its own tensors, where a checkpoint has them as transformers 5 does in memory.

A trainer saves the `state_dict()`, in which `mlp.experts.gate_up_proj` is [experts, gate then up,
hidden] and `mlp.experts.down_proj` is [experts, hidden, ffn]. On disk, transformers has a matrix
for each expert and projection, and version 4 loads nothing else.
"""

from __future__ import annotations

import re

from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.laid_out import LaidOut
from planner.checkpoint.reading import located
from planner.checkpoint.selection import rename
from planner.checkpoint.source import Source, whole_tensor
from planner.checkpoint.stored_forms import add_pieces
from planner.model.families import Family
from planner.model.pieces import Piece

_STACK = re.compile(r"(.*)\.mlp\.experts\.(gate_up_proj|down_proj)")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL_PARTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def unstack_experts(source: Source, family: Family) -> None:
    """Replace each stack of experts by its matrices."""
    contents = source.contents
    is_mixtral = any("block_sparse_moe" in template for template in family.templates)
    module, parts = ("block_sparse_moe", _MIXTRAL_PARTS) if is_mixtral else ("mlp", _PARTS)
    names = {name: name for name in source.tensors}
    for name in list(names):
        tensor, stored = source.tensors[name], source.origins.get(name, name)
        if not (match := _STACK.fullmatch(name)) or tensor.layout.ndim != 3:
            continue
        chunks = contents.tensors[stored]
        if isinstance(chunks, LaidOut) or f"{name}_scale_inv" in names:
            raise CheckpointError(
                f"{tensor_named(name)} is a stack of experts, which is taken apart only if it is "
                "not quantised and not cut by rules; --merge it first, or give --from its rules"
            )
        experts, rows, columns = tensor.layout.shape
        rows, pieces = rows // len(parts[match[2]]), []
        for expert in range(experts):
            for number, part in enumerate(parts[match[2]]):
                new = f"{match[1]}.{module}.experts.{expert}.{part}.weight"
                contents.add_tensor(
                    own := f"{stored}/{expert}/{part}", chunks.code, (rows, columns)
                )
                source.tensors[own], names[own] = whole_tensor(tensor.code, (rows, columns)), new
                box = (0, rows), (0, columns)
                pieces.append(Piece(own, box, (expert, number * rows, 0), (1, 2)))
        add_pieces(contents, pieces, [located(contents, stored, chunk) for chunk in chunks])
        del names[name]
        if (router := f"{match[1]}.mlp.gate.weight") in names:
            names[router] = f"{match[1]}.{module}.gate.weight"
    rename(source, names)
