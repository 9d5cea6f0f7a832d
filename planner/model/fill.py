"""Make a stored array from its logical tensors. Every copy inside one process is this loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placements.regions import Box, box_shape, whole_box
from planner.model.pieces import Boxes, Piece, StoredArray, pieces_within, place_of

# Copies a piece's box of its tensor into an array of that shape, and casts if the types differ.
Read = Callable[[Piece, NDArray[Any]], None]


def filled_parts(
    array: StoredArray, parts: Iterable[Box], read: Read, buffer: NDArray[Any] | None = None
) -> Iterator[tuple[Box, NDArray[Any]]]:
    """Yield the values in some boxes of an array. With a `buffer`, each overwrites the last."""
    boxes, is_padded = Boxes([place_of(piece) for piece in array.pieces]), array.is_padded
    for part in parts:
        values = np.ndarray(box_shape(part), array.dtype, buffer)
        if is_padded:
            values.reshape(-1).view(np.uint8)[...] = 0
        for number in boxes.meeting(part):
            for piece in pieces_within(array.pieces[number], part):
                read(piece, piece.view(values))
        yield part, values


def filled(array: StoredArray, read: Read) -> NDArray[Any]:
    """Return all of an array."""
    return next(filled_parts(array, [whole_box(array.shape)], read))[1]
