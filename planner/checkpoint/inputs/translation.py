"""Give an open checkpoint its logical tensors, by changing only where their bytes are said to be.

A tensor that is a part of a stack, or several arrays joined, gets chunks of its own within theirs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from placements.regions import Box, box_shape, c_strides, whole_box
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.laid_out import LaidOut
from planner.checkpoint.chunks.pieces import add_pieces, chunks_of_shard
from planner.checkpoint.chunks.reading import located
from planner.checkpoint.chunks.slabs import holdings, slabs_of_box
from planner.checkpoint.chunks.source import PieceReader, Source, whole_tensor
from planner.checkpoint.chunks.table import Chunk
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.tensorfile import data_size
from planner.checkpoint.inputs.selection import keep_only, names_text, rename
from planner.checkpoint.storage.checksums import RangeChecksum
from planner.model.logical import Model
from planner.model.names import is_optimizer_state, is_training_state
from planner.model.pieces import Piece

if TYPE_CHECKING:
    from planner.model.rules.rules import Placing, Rules
    from planner.model.stored.both_ways import StoredModel

CANNOT_RESUME = "left out the optimizer's state, so training cannot resume from the output"


def translate(source: Source, model: Model) -> None:
    """Replace the source's tensors by those of its model."""
    contents = source.contents
    names = {held: name for held, name in model.renamed.items() if name in model.tensors}
    if model.pieces:
        source.attach_all()
    for held, pieces in model.pieces.items():
        stored, code = source.origin(held), source.tensors[held].code
        kept = [piece for piece in pieces if piece.tensor in model.tensors]
        for name in {piece.tensor: None for piece in kept}:
            own, shape = f"logical/{name}", model.tensors[name][0]  # apart from the files' names
            contents.add_tensor(own, contents.tensors[stored].code, shape)
            source.tensors[own], names[own] = whole_tensor(code, shape), name
        own_pieces = [piece._replace(tensor=f"logical/{piece.tensor}") for piece in kept]
        add_pieces(contents, own_pieces, list(_chunks_of(contents, stored)))
    rename(source, names)


def translate_for(source: Source, model: Model, placing: Placing) -> list[str]:
    """Give the source the names that some rules speak of. Return notes on what they leave out."""
    from planner.model.rules.naming import named_for

    if (named := named_for([placing], source.specs(), model, with_optimizer=True)) is None:
        return []
    translate(source, named)
    return left_out_notes(named.aside)


def left_out_notes(names: Collection[str]) -> list[str]:
    """Say which arrays were not written."""
    state = list(filter(is_optimizer_state, names))
    others = [name for name in names if not is_training_state(name)]
    notes = [f"left out what is not a part of the model: {names_text(others)}"] if others else []
    if state:
        notes.append(CANNOT_RESUME)
    return notes


def have_same_values(
    source: Source, first: str, second: str, boxes: list[Box] | None = None
) -> bool:
    """Compare two tensors, or some boxes of them, in the narrower of their types."""
    if source.origin(first) == source.origin(second):
        return True
    one, other = source.tensors[first].layout, source.tensors[second].layout
    if one.shape != other.shape:
        return False
    read = PieceReader(source, None if boxes is None else 0)
    dtype = min(one.dtype, other.dtype, key=lambda it: it.itemsize)
    for box in [whole_box(one.shape)] if boxes is None else boxes:
        for part in slabs_of_box(box, source.buffers.size // 8):
            both = np.empty((2, *box_shape(part)), dtype)
            for number, name in enumerate((first, second)):
                read(Piece(name, part, (), ()), both[number, ...])
            if both[0].tobytes() != both[1].tobytes():
                return False
    if boxes is None:
        read.finish()
    return True


def store_tied_once(source: Source, ties: Mapping[str, str], *, may_differ: bool = False) -> None:
    """Keep each tied tensor under one name: the one that `ties` leads to.

    Copies that differ are refused, or with `may_differ` both kept.
    """
    names, kept = {name: name for name in source.tensors}, {it: it for it in source.tensors}
    for name, origin in ties.items():
        if name not in names:
            continue
        if origin not in kept:
            names[name], kept[origin] = origin, name
        elif have_same_values(source, name, kept[origin]):
            del names[name]
        elif not may_differ:
            held = source.origin(name)
            raise CheckpointError(
                f"the config ties {tensor_named(name)} to {tensor_named(origin)}, and they differ; "
                'give a --config with "tie_word_embeddings": false, or keep the second '
                f"alone with --drop {held!r}"
            )
    rename(source, names)


def fit_to_forms(source: Source, rules: Rules) -> tuple[StoredModel, list[str]]:
    """Keep only the tensors that rules with stored forms put in their arrays.

    Return those arrays as a model, and the names that the rules drop.
    """
    from planner.model.stored.both_ways import stored_model

    model = stored_model(source.specs(), rules, allow_partial=True)
    store_tied_once(source, {it: to for it, to in model.aliases.items() if to in model.specs})
    dropped = [it for it in source.tensors if it not in model.specs and it not in model.aliases]
    keep_only(source, model.specs)
    return model, dropped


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
        checksum, size = next(checksums, ""), data_size(tensor.code, shard.shape)
        if not size:
            continue
        for file, offset, strides in map(tensor.place, shard.ranks):
            if checksum:
                contents.add_checksum(
                    file, RangeChecksum(name, offset, offset + size, int(checksum, 16))
                )
            strides = strides or c_strides(shard.shape)
            yield from chunks_of_shard(shard.region, tensor.code, file, offset, strides)
