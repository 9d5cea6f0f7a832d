"""Follow stored forms: find the logical tensors in arrays that are fused, stacked or padded.

A piece says which box of a logical tensor lies where in a stored array, and a chunk says which
box of that array lies where in a file. Where the two meet is a chunk of the logical tensor, at
the array's strides, so logical tensors are read as any others are.
"""

from __future__ import annotations

from collections.abc import Sequence

from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.table import Chunk, c_strides
from planner.checkpoint.formats.tensorfile import byte_count
from planner.model.pieces import Boxes, Piece, pieces_within, place_of


def add_pieces(contents: Contents, pieces: Sequence[Piece], chunks: Sequence[Chunk]) -> None:
    """Give the logical tensors in `contents` their chunks, from the located ones of one array."""
    parts = [tuple([(at, at + n) for at, n in zip(it.start, it.shape)]) for it in chunks]
    boxes = Boxes(parts)
    for piece in pieces:
        itemsize = byte_count(contents.tensors[piece.tensor].code, ())
        for number in boxes.meeting(place_of(piece)):
            chunk = chunks[number]
            for part in pieces_within(piece, parts[number]):
                first, strides = part.strided(chunk.strides or c_strides(chunk.shape))
                start, offset = [low for low, _ in part.box], chunk.offset + first * itemsize
                contents.add_box(piece.tensor, chunk.file, offset, start, part.shape, strides)
