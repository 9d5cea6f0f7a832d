"""Follow stored forms: find the logical tensors in arrays that are fused, stacked or padded.

A piece says which box of a logical tensor lies where in a stored array, and a chunk says which
box of that array lies where in a file. Where the two meet is a chunk of the logical tensor, at
the array's strides, so logical tensors are read as any others are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from placements.regions import Region, Shape, box_shape, c_strides
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.slabs import slabs
from planner.checkpoint.chunks.table import Chunk
from planner.checkpoint.formats.tensorfile import data_size
from planner.model.pieces import Boxes, Piece, StoredArray, boxes_of, pieces_within, place_of


def add_pieces(contents: Contents, pieces: Sequence[Piece], chunks: Sequence[Chunk]) -> None:
    """Give the logical tensors in `contents` their chunks, from the located ones of one array."""
    parts = [tuple([(at, at + n) for at, n in zip(it.start, it.shape)]) for it in chunks]
    boxes = Boxes(parts)
    for piece in pieces:
        itemsize = data_size(contents.tensors[piece.tensor].code, ())
        for number in boxes.meeting(place_of(piece)):
            chunk = chunks[number]
            for part in pieces_within(piece, parts[number]):
                first, strides = part.strided(chunk.strides or c_strides(chunk.shape))
                start, offset = [low for low, _ in part.box], chunk.offset + first * itemsize
                contents.add_box(piece.tensor, chunk.file, offset, start, part.shape, strides)


def chunks_of_shard(
    region: Region, code: str, file: int, offset: int, strides: Shape
) -> Iterator[Chunk]:
    """Yield the chunks of a shard, which holds a region of its tensor as one array in a file.

    Rows 0:2 and 6:8 of a matrix of bytes with 3 columns are two chunks, 6 bytes apart:

    >>> rows, columns = ((0, 2), (6, 8)), ((0, 3),)
    >>> [(it.offset, it.start) for it in chunks_of_shard((rows, columns), "U8", 0, 100, (3, 1))]
    [(100, (0, 0)), (106, (6, 0))]
    """
    itemsize = data_size(code, ())
    for box, in_shard in boxes_of(region):
        skipped = sum([index * stride for index, stride in zip(in_shard, strides)])
        start = tuple([low for low, _ in box])
        yield Chunk(file, offset + skipped * itemsize, start, box_shape(box), strides)


def split_array(array: StoredArray, most: int) -> Iterator[tuple[Shape, StoredArray]]:
    """Yield the start of each slab of `most` elements, and the slab as an array of its own."""
    boxes = Boxes([place_of(piece) for piece in array.pieces])
    for slab in slabs(array.shape, most):
        pieces: list[Piece] = []
        for number in boxes.meeting(slab):
            pieces += pieces_within(array.pieces[number], slab)
        start = tuple([low for low, _ in slab])
        yield start, array._replace(shape=box_shape(slab), pieces=tuple(pieces))
