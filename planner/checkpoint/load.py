"""Load one rank's shards from a checkpoint in any other layout, reading only what it needs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from placements import Layout
from placements.errors import whole
from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.addends import filler
from planner.checkpoint.chunks.foresight import foresee
from planner.checkpoint.chunks.slabs import Array, bits
from planner.checkpoint.chunks.source import PieceReader, open_source
from planner.checkpoint.inputs.given import Input
from planner.checkpoint.inputs.translation import translate_for
from planner.checkpoint.output.targets import Layouts, as_rules, layouts_for
from planner.checkpoint.storage.files import PathLike, one_view
from planner.model.fill import filled

if TYPE_CHECKING:
    from planner.model.pieces import StoredArray


@one_view()
def load_sharded(
    path: PathLike,
    layouts: Layouts,
    *,
    rank: int,
    check_all: bool = False,
    allow_partial: bool = False,
) -> dict[str, Array]:
    """Return `rank`'s shard of each tensor whose mesh it is in. Ranks do not communicate.

    `layouts` is a dict from name to Layout, for some or all of the tensors, or rules. Rules with
    stored forms give the rank's arrays, under their stored names. A stored shard's checksum is
    checked when all of it is read; `check_all` reads whole every stored shard that this rank needs
    any of. With rules, a part of a model is refused without `allow_partial`.
    """
    given, rank = Input(path), whole(rank, "rank", 0)
    wanted = layouts if isinstance(layouts, Mapping) else as_rules(layouts, given.config)
    source = open_source(given.path, Budget())
    source.inputs.thorough = check_all

    def array_of(array: StoredArray) -> Array:
        values = filled(array, read := PieceReader(source, rank))
        if check_all:
            read.finish()
        return values

    def shard_of(name: str, layout: Layout) -> Array:
        coords, shape = layout.mesh.coords(rank), layout.local_shape(rank)
        fill = filler(layout, tuple([coords[axis] for axis in layout.partial_status]))
        if fill is not None:
            return np.full(shape, fill).view(layout.dtype)
        reader, out = source.reader(name, rank), np.empty(shape, layout.dtype)
        reader.read(layout.owned(rank), bits(out))
        if check_all:
            reader.finish()
        return out

    with closing(source.inputs):
        by_name = isinstance(wanted, Mapping)  # the caller says which tensors there must be
        model = given.check(source, wanted, allow_partial=allow_partial or by_name).model
        translate_for(source, model, wanted)
        if not isinstance(wanted, Mapping) and wanted.has_forms:
            from planner.model.stored.both_ways import stored_model

            arrays = stored_model(source.specs(), wanted, allow_partial=True).arrays(rank)
            foresee(source, arrays.values(), rank)
            found = {name: array_of(array) for name, array in arrays.items()}
        else:
            placed = layouts_for(wanted, source.tensors, given.path)
            own = {name: it for name, it in placed.items() if rank in it.mesh}
            foresee(source, ((name, it.owned(rank)) for name, it in own.items()), rank)
            found = {name: shard_of(name, it) for name, it in own.items()}
        source.inputs.finish()
    return found
