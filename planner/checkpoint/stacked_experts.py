"""Give each expert its own tensors, where a checkpoint has them as transformers 5 does in memory.

A trainer saves the `state_dict()`, with the stacks that `planner.model.expert_stacks` describes.
On disk, transformers has a matrix for each expert and projection, and version 4 loads nothing else.
"""

from __future__ import annotations

from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.laid_out import LaidOut
from planner.checkpoint.reading import located
from planner.checkpoint.selection import rename
from planner.checkpoint.source import Source, whole_tensor
from planner.checkpoint.stored_forms import add_pieces
from planner.model.expert_stacks import matrices_in, name_on_disk
from planner.model.families import Family


def unstack_experts(source: Source, family: Family) -> None:
    """Replace each stack of experts by its matrices."""
    contents = source.contents
    is_mixtral = any("block_sparse_moe" in template for template in family.templates)
    names = {name: name for name in source.tensors}
    for name in list(names):
        tensor, stored = source.tensors[name], source.origins.get(name, name)
        matrices = matrices_in(name, tensor.layout.shape, is_mixtral)
        if not matrices or name.endswith("_scale_inv"):
            continue
        chunks = contents.tensors[stored]
        if isinstance(chunks, LaidOut) or f"{name}_scale_inv" in names:
            raise CheckpointError(
                f"{tensor_named(name)} is a stack of experts, which is taken apart only if it is "
                "not quantised and not cut by rules; --merge it first, or give --from its rules"
            )
        pieces = []
        for matrix in matrices:
            own = f"{stored}/{matrix.tensor}"
            contents.add_tensor(own, chunks.code, matrix.shape)
            source.tensors[own], names[own] = whole_tensor(tensor.code, matrix.shape), matrix.tensor
            pieces.append(matrix._replace(tensor=own))
        add_pieces(contents, pieces, [located(contents, stored, chunk) for chunk in chunks])
        del names[name]
        if (router := f"{name.rpartition('.experts.')[0]}.gate.weight") in names:
            names[router] = name_on_disk(router, is_mixtral)
    rename(source, names)
