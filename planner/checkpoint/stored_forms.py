"""Follow stored forms: find the logical tensors in arrays that are fused, stacked or padded.

A piece says which box of a logical tensor lies where in a stored array, and a chunk says which
box of that array lies where in a file. Where the two meet is a chunk of the logical tensor, at
the array's strides, so logical tensors are read as any others are.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from placements.regions import flat_range
from planner.checkpoint.formats.chunks import Chunk, c_strides
from planner.checkpoint.formats.contents import Contents
from planner.checkpoint.slabs import Boxes, Slab
from planner.checkpoint.tensorfile import byte_count

if TYPE_CHECKING:
    from planner.model.pieces import Piece


def box_in_array(piece: Piece) -> Slab:
    """Return the box of its stored array that a piece fills."""
    if piece.dims is None:
        return ((piece.start[0], piece.start[0] + math.prod(piece.shape)),)
    lengths = dict(zip(piece.dims, piece.shape))
    return tuple([(at, at + lengths.get(dim, 1)) for dim, at in enumerate(piece.start)])


def pieces_within(piece: Piece, part: Slab) -> Iterator[Piece]:
    """Yield what a box of the stored array has of a piece, placed from that box's own corner."""
    shared = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(box_in_array(piece), part)]
    if any(low >= high for low, high in shared):
        return
    start = tuple([low - corner for (low, _), (corner, _) in zip(shared, part)])
    within = [(low - at, high - at) for (low, high), at in zip(shared, piece.start)]
    if piece.dims is not None:
        ends = [(low, within[dim]) for (low, _), dim in zip(piece.box, piece.dims)]
        yield piece._replace(box=tuple([(at + a, at + b) for at, (a, b) in ends]), start=start)
        return
    for region in flat_range(piece.region, *within[0]):
        yield (found := piece._replace(box=tuple([runs[0] for runs in region]), start=start))
        start = (start[0] + math.prod(found.shape),)


def add_pieces(contents: Contents, pieces: Sequence[Piece], chunks: Sequence[Chunk]) -> None:
    """Give the logical tensors in `contents` their chunks, from the located ones of one array."""
    parts = [tuple([(at, at + n) for at, n in zip(it.start, it.shape)]) for it in chunks]
    boxes = Boxes(parts)
    for piece in pieces:
        itemsize = byte_count(contents.tensors[piece.tensor].code, ())
        for number in boxes.meeting(box_in_array(piece)):
            chunk = chunks[number]
            for part in pieces_within(piece, parts[number]):
                first, strides = part.strided(chunk.strides or c_strides(chunk.shape))
                start, offset = [low for low, _ in part.box], chunk.offset + first * itemsize
                contents.add_box(piece.tensor, chunk.file, offset, start, part.shape, strides)
