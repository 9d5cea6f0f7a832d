"""Give each expert its own tensors, where a checkpoint has them as transformers 5 does in memory.

A trainer saves the `state_dict()`, with the stacks that `planner.model.expert_stacks` describes.
On disk, transformers has a matrix for each expert and projection, and version 4 loads nothing else.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from placements.regions import box_shape
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.laid_out import LaidOut
from planner.checkpoint.chunks.pieces import add_pieces
from planner.checkpoint.chunks.reading import located
from planner.checkpoint.chunks.slabs import holdings
from planner.checkpoint.chunks.source import Source, whole_tensor
from planner.checkpoint.chunks.table import Chunk, c_strides
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.tensorfile import byte_count
from planner.checkpoint.inputs.selection import rename
from planner.checkpoint.storage.checksums import Expected
from planner.errors import PlanError
from planner.model.expert_stacks import matrices_in, name_on_disk
from planner.model.families import Family
from planner.model.pieces import boxes_of

if TYPE_CHECKING:
    from planner.model.rules.rules import Rules


def stacks_in(source: Source) -> list[str]:
    """Return the names of the stacks of experts."""
    return [
        name for name, it in source.tensors.items() if matrices_in(name, it.layout.shape, False)
    ]


def unstack_experts(source: Source, family: Family | None, to: Rules | None = None) -> None:
    """Replace each stack of experts by its matrices; with `to`, only if those rules need that."""
    contents = source.contents
    is_mixtral = family is not None and any("block_sparse_moe" in it for it in family.templates)
    names = {name: name for name in source.tensors}
    for name in stacks_in(source):
        tensor, stored = source.tensors[name], source.origins.get(name, name)
        matrices = matrices_in(name, tensor.layout.shape, is_mixtral)
        if to is not None and (_has_rule(to, name) or not _has_rule(to, matrices[0].tensor)):
            continue
        if name.endswith("_scale_inv") or f"{name}_scale_inv" in names:
            raise CheckpointError(
                f"{tensor_named(name)} is part of a quantised stack of experts, which is not taken "
                "apart; save the model with save_pretrained, or give --from its rules"
            )
        pieces = []
        for matrix in matrices:
            own = f"{stored}/{matrix.tensor}"
            contents.add_tensor(own, contents.tensors[stored].code, matrix.shape)
            source.tensors[own], names[own] = whole_tensor(tensor.code, matrix.shape), matrix.tensor
            pieces.append(matrix._replace(tensor=own))
        add_pieces(contents, pieces, list(_chunks_of(contents, stored)))
        del names[name]
        if (router := f"{name.rpartition('.experts.')[0]}.gate.weight") in names:
            names[router] = name_on_disk(router, is_mixtral)
    rename(source, names)


def _has_rule(rules: Rules, name: str) -> bool:
    try:
        rules.rule_index(name)
    except PlanError:
        return False
    return True


def _chunks_of(contents: Contents, name: str) -> Iterator[Chunk]:
    """Yield every copy of every box of a tensor. Its shards' checksums become those of arrays."""
    tensor = contents.tensors[name]
    if not isinstance(tensor, LaidOut):
        yield from (located(contents, name, chunk) for chunk in tensor)
        return
    if tensor.layout.partial_status:
        raise CheckpointError(f"{tensor_named(name)} is a stack of addends; --merge it first")
    checksums = iter(tensor.checksums.split())
    for shard in holdings(tensor.layout):
        checksum, size = next(checksums, ""), byte_count(tensor.code, shard.shape)
        for file, offset, strides in map(tensor.place, shard.ranks) if size else ():
            if checksum:
                contents.add_checksum(
                    file, Expected(name, offset, offset + size, int(checksum, 16))
                )
            strides = strides or c_strides(shard.shape)
            for box, at in boxes_of(shard.region):
                skipped = byte_count(tensor.code, ()) * sum(a * b for a, b in zip(at, strides))
                start = tuple([low for low, _ in box])
                yield Chunk(file, offset + skipped, start, box_shape(box), strides)
