"""Load one rank's shards from a checkpoint in any other layout, reading only what it needs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from placements import Layout
from placements.errors import whole
from placements.regions import region_shape
from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.addends import filler
from planner.checkpoint.chunks.slabs import Array
from planner.checkpoint.chunks.source import Source, open_source
from planner.checkpoint.folders.run_folders import model_folder
from planner.checkpoint.inputs.against_model import check_source
from planner.checkpoint.output.targets import Layouts, as_rules, layouts_for
from planner.checkpoint.storage.files import PathLike, path_text
from planner.model.casts import cast_into

if TYPE_CHECKING:
    from planner.model.pieces import StoredArray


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
    path, rank = path_text(path), whole(rank, "rank", 0)
    wanted = (
        layouts if isinstance(layouts, Mapping) else as_rules(layouts, model_folder(path) or ".")
    )
    source = open_source(path, Budget())
    source.inputs.thorough = check_all
    with closing(source.inputs):
        by_name = isinstance(wanted, Mapping)  # the caller says which tensors there must be
        check_source(path, source, to=wanted, allow_partial=allow_partial or by_name)
        if not isinstance(wanted, Mapping) and wanted.has_forms:
            from planner.model.stored.both_ways import stored_model

            arrays = stored_model(source.specs(), wanted, allow_partial=True).arrays(rank)
            found = {name: _array(source, it, rank, check_all) for name, it in arrays.items()}
        else:
            found = {
                name: _shard(source, name, layout, rank, check_all)
                for name, layout in layouts_for(wanted, source.tensors, path).items()
                if rank in layout.mesh
            }
        source.inputs.finish()
    return found


def _shard(source: Source, name: str, layout: Layout, rank: int, check_all: bool) -> Array:
    region, coords = layout.owned(rank), layout.mesh.coords(rank)
    fill = filler(layout, tuple([coords[axis] for axis in layout.partial_status]))
    if fill is not None:
        return np.full(region_shape(region), fill).view(layout.dtype)
    return source.read(name, region, rank=rank, check_all=check_all)


def _array(source: Source, array: StoredArray, rank: int, check_all: bool) -> Array:
    out = np.zeros(array.shape, array.dtype)
    for piece in array.pieces:
        values = source.read(piece.tensor, piece.region, rank=rank, check_all=check_all)
        cast_into(piece.view(out), values, piece.tensor)
    return out
