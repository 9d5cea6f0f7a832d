"""Where a rank's program finds each logical tensor in the arrays that the rank stores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from placements.regions import (
    Box,
    Region,
    box_region,
    intersect,
    region_size,
    shared_box,
    whole_box,
)
from planner.model.pieces import Piece, StoredArray, place_of
from planner.program.instructions import View
from planner.program.jobs import Port, Strides
from planner.program.views import Holder
from planner.program.writer import Writer

# For each tensor, the holders that together have a rank's shard. A plain shard has one. The rows
# of q_proj in a matrix that is grouped by KV head have one for each group.
Holders = Mapping[str, Sequence[Holder]]


def whole_array(port: Port, strides: Strides) -> Holder:
    """Return a holder of a stored array, in the array's own indices."""
    return port.holder(box_region(whole_box(port.shape)), strides)


def piece_holder(array: Holder, piece: Piece) -> Holder:
    """Return the part of `whole_array` that is a piece, in the logical tensor's indices."""
    offset, strides = piece.strided(array.strides)
    return Holder(array.buffer, piece.region, array.offset + offset, strides)


def sharing(region: Region, holders: Sequence[Holder]) -> list[tuple[Region, Holder]]:
    """Return the holders that have some of a region of their shard, each with its part."""
    if len(holders) == 1:
        return [(region, holders[0])]
    parts = [(intersect(region, holder.region), holder) for holder in holders]
    return [(part, holder) for part, holder in parts if region_size(part)]


def copy_between(
    writer: Writer, region: Region, outs: Sequence[Holder], sources: Sequence[Holder]
) -> None:
    """Copy a region from wherever its parts are to wherever they belong."""
    for wanted, out in sharing(region, outs):
        for part, source in sharing(wanted, sources):
            writer.copy(part, out, source)


def in_one_piece(region: Region, holders: Sequence[Holder]) -> View | None:
    """Return a region as a flat view, if one holder has all of it side by side."""
    found = sharing(region, holders)
    return found[0][1].flat(region) if len(found) == 1 else None


def padding(array: StoredArray) -> list[Region]:
    """Return the parts of an array that no piece covers, in the array's own indices.

    >>> rows = Piece("embedding", box=((8, 11), (0, 2)), start=(0, 0), dims=(0, 1))
    >>> padding(StoredArray("embedding", (4, 2), None, (rows,)))
    [(((3, 4),), ((0, 2),))]
    """
    if not array.is_padded:
        return []
    left = [whole_box(array.shape)]
    for taken in sorted(map(place_of, array.pieces)):
        left = [rest for box in left for rest in _without(box, taken)]
    return [box_region(box) for box in left]


def _without(box: Box, taken: Box) -> Iterator[Box]:
    """Yield boxes that make up what is left of `box`: dim by dim, the slices before and after."""
    if (shared := shared_box(box, taken)) is None:
        yield box
        return
    for dim, ((first, last), (start, stop)) in enumerate(zip(box, shared)):
        for run in ((first, start), (stop, last)):
            if run[0] < run[1]:
                yield (*shared[:dim], run, *box[dim + 1 :])
