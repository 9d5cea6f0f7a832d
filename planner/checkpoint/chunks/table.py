"""Where the parts of one tensor lie in a checkpoint's files.

A chunk is a box of the tensor whose elements are in one file, at fixed strides. A checkpoint can
have a million chunks, so they are rows of integers, and become objects one tensor at a time.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placements.regions import Shape, box_region, c_strides, flat_range, region_shape, whole_box

# A row has these fields, and then the box's start and its shape.
FILE, OFFSET, LENGTH, STRIDES, FIELDS = range(5)


class Chunk(NamedTuple):
    """The box of `shape` elements that begins at `start` in its tensor.

    Its first element is at byte `offset` of file number `file`. `strides` count elements, and are
    None for C order. If `length` is not 0, the data is yet to be located: it is somewhere in
    that many bytes from `offset`.
    """

    file: int
    offset: int
    start: Shape
    shape: Shape
    strides: Shape | None = None
    length: int = 0


class Chunks:
    """A tensor's safetensors type, its whole shape, and its chunks.

    Chunks with the same box are copies of each other. Any other overlap is refused.
    """

    __slots__ = ("_rows", "_strides", "code", "shape")

    def __init__(self, code: str, shape: Shape) -> None:
        self.code, self.shape = code, shape
        self._rows = array("q")
        self._strides: list[Shape] | None = None  # few chunks have any; rows count these from 1

    def __len__(self) -> int:
        return len(self._rows) // (FIELDS + 2 * len(self.shape))

    def __iter__(self) -> Iterator[Chunk]:
        middle = FIELDS + len(self.shape)
        width = middle + len(self.shape)
        for at in range(0, len(self._rows), width):
            row = self._rows[at : at + width]
            strides = self._strides[row[STRIDES] - 1] if self._strides and row[STRIDES] else None
            box = tuple(row[FIELDS:middle]), tuple(row[middle:])
            yield Chunk(row[FILE], row[OFFSET], *box, strides, row[LENGTH])

    def append(
        self,
        file: int,
        offset: int,
        start: Sequence[int],
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        length: int = 0,
    ) -> None:
        """Add a chunk, given the fields of a `Chunk`."""
        number = 0
        if strides is not None and not in_c_order(shape, strides):
            self._strides = self._strides or []
            kept = tuple(array("q", strides))  # which refuses a stride of over 64 bits
            if not self._strides or self._strides[-1] != kept:  # most are like the last
                self._strides.append(kept)
            number = len(self._strides)
        self._rows.fromlist([file, offset, length, number, *start, *shape])

    def is_transposed(self) -> bool:
        """Tell whether, in some chunk, neighbours in a row are not neighbours in the file."""
        return any(strides[-1] > 1 for strides in self._strides or ())

    def table(self) -> NDArray[Any]:
        """Return a copy of the rows, for checks that look at all of them at once."""
        return np.array(self._rows, np.int64).reshape(-1, FIELDS + 2 * len(self.shape))


def chunk_bytes(dims: int) -> int:
    """Return how much memory a chunk of so many dims takes."""
    return 8 * (FIELDS + 2 * dims)


def in_c_order(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Tell whether an array's elements are consecutive. A dim of length 1 may have any stride."""
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, c_strides(shape), strict=True))


def boxes_of_stretch(shape: Shape, first: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Yield the start and shape of the boxes that make up a stretch of a flattened array.

    Elements 2 to 9 of a 3 x 4 array are the end of row 0, all of row 1, and the start of row 2:

    >>> list(boxes_of_stretch((3, 4), 2, 9))
    [((0, 2), (1, 2)), ((1, 0), (1, 4)), ((2, 0), (1, 1))]
    """
    for region in flat_range(box_region(whole_box(shape)), first, stop):
        yield tuple([runs[0][0] for runs in region]), region_shape(region)
