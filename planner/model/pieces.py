"""The array that a rank stores, as a table of pieces of the model's logical tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placements.regions import (
    Box,
    Region,
    Run,
    box_region,
    box_shape,
    c_strides,
    flat_range,
    relative_box,
    whole_box,
)
from planner.errors import PlanError

_FEW_TO_TRY = 8


class Piece(NamedTuple):
    """A box of the logical tensor `tensor`, and where it lies in a stored array.

    `start` is the array's index of the box's first element, with a number for each of the array's
    dims. Dim `i` of the box runs along dim `dims[i]` of the array, so a transposed matrix has
    `dims=(1, 0)`, and one in a stack of experts has `dims=(1, 2)` and its place in `start[0]`.
    In a flat buffer `dims` is None: the box's elements follow `start[0]` in row-major order.
    With `steps`, neighbours along dim `i` of the box are `steps[i]` apart in the array, as where
    the two halves of a head take turns.

    Rows 4 and 5 of an expert's up_proj, as rows 2 and 3 of the second matrix of a stack:

    >>> piece = Piece("up_proj", box=((4, 6), (0, 3)), start=(1, 2, 0), dims=(1, 2))
    >>> piece.strided((12, 3, 1))
    (18, (3, 1))
    """

    tensor: str
    box: Box
    start: tuple[int, ...]
    dims: tuple[int, ...] | None
    steps: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the box."""
        return box_shape(self.box)

    @property
    def region(self) -> Region:
        """The box in the form of `Layout.owned`."""
        return box_region(self.box)

    def along(self) -> Iterator[tuple[int, int, int]]:
        """Yield, for each dim of the box, the array's dim, the length and the step."""
        return zip(self.dims or (), self.shape, self.steps or itertools.repeat(1))

    def at(self, dim: int, number: int) -> Piece:
        """Return the slice at one place along a dim of the box, which keeps that dim."""
        first = self.box[dim][0] + number
        return self.narrowed((*self.box[:dim], (first, first + 1), *self.box[dim + 1 :]))

    def narrowed(self, box: Box) -> Piece:
        """Return the piece for a part of the box. The array must not be a flat buffer."""
        start = list(self.start)
        for (skipped, _), (dim, _, step) in zip(relative_box(box, self.box), self.along()):
            start[dim] += skipped * step
        return self._replace(box=box, start=tuple(start))

    def strided(self, strides: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        """Return the offset of the box's first element, and a stride for each logical dim.

        `strides` are the array's own. The answer is in their unit, whether elements or bytes.
        """
        offset = sum([index * stride for index, stride in zip(self.start, strides)])
        if self.dims is not None:
            return offset, tuple([strides[dim] * step for dim, _, step in self.along()])
        step = strides[0] if strides else 0
        return offset, tuple([step * stride for stride in c_strides(self.shape)])

    def view(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return the box as a view of the stored array, with its dims in the logical order."""
        if self.dims is None:
            *outer, first = self.start or (0,)
            row: NDArray[Any] = np.atleast_1d(array)[tuple(outer)]
            return row[first : first + math.prod(self.shape)].reshape(self.shape)
        index: list[Any] = list(self.start)
        for dim, length, step in self.along():
            index[dim] = slice(self.start[dim], self.start[dim] + length * step, step)
        in_order = sorted(self.dims)
        return array[(*index, ...)].transpose([in_order.index(dim) for dim in self.dims])


class StoredArray(NamedTuple):
    """One array of one rank. No piece is empty or overlaps another, and the rest is zero padding.

    Where `dtype` is not that of a piece's logical tensor, the values are cast.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    pieces: tuple[Piece, ...]

    @property
    def is_padded(self) -> bool:
        """Whether some element is in no piece."""
        return sum(math.prod(piece.shape) for piece in self.pieces) < math.prod(self.shape)


def whole_piece(tensor: str, shape: Sequence[int]) -> Piece:
    """Return the piece of an array that is just the tensor."""
    return Piece(tensor, whole_box(shape), (0,) * len(shape), tuple(range(len(shape))))


def place_of(piece: Piece) -> Box:
    """Return the smallest box of the stored array that has all of a piece."""
    lengths = {0: math.prod(piece.shape)} if piece.dims is None else {}
    lengths.update({dim: (length - 1) * step + 1 for dim, length, step in piece.along()})
    return tuple([(at, at + lengths.get(dim, 1)) for dim, at in enumerate(piece.start)])


def pieces_within(piece: Piece, part: Box) -> Iterator[Piece]:
    """Yield what a box of the stored array has of a piece, placed from that box's own corner."""
    place = place_of(piece)
    shared = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(place, part)]
    start = [low - corner for (low, _), (corner, _) in zip(shared, part)]
    if tuple(shared) == place:  # all of it, as for most of the experts in a stack
        yield Piece(piece.tensor, piece.box, tuple(start), piece.dims, piece.steps)
        return
    if any(low >= high for low, high in shared):
        return
    within = [(low - at, high - at) for (low, high), at in zip(shared, piece.start)]
    if piece.dims is None:
        for region in flat_range(piece.region, *within[0]):
            box = tuple([runs[0] for runs in region])
            yield piece._replace(box=box, start=tuple(start))
            start[0] += math.prod(box_shape(box))
        return
    runs = []
    for (corner, _), (dim, _, step) in zip(piece.box, piece.along()):
        low, high = within[dim]
        first, stop = -(-low // step), -(-high // step)
        if first == stop:
            return
        runs.append((corner + first, corner + stop))
        start[dim] += first * step - low
    yield piece._replace(box=tuple(runs), start=tuple(start))


def carried(piece: Piece, outer: Piece) -> Iterator[Piece]:
    """Yield where a piece lies, once its array is itself a part of another array.

    `outer` says which box of the first array lies where in the second. Say that rows 4:8 of a fused
    matrix are up_proj, and that a shard has rows 6:9 of that matrix:

    >>> up, shard = Piece("up_proj", ((0, 4),), (4,), (0,)), Piece("fused", ((6, 9),), (0,), (0,))
    >>> [(it.box, it.start) for it in carried(up, shard)]
    [(((2, 4),), (0,))]
    """
    if piece.dims is None or outer.dims is None:
        raise PlanError(f"{outer.tensor!r} is a flat buffer; pass it as a plain tensor")
    moves = list(outer.along())
    for part in pieces_within(piece, outer.box):
        start = list(outer.start)
        for at, (dim, _, step) in zip(part.start, moves):
            start[dim] += at * step
        dims = tuple([moves[dim][0] for dim in piece.dims])
        steps = tuple([step * moves[dim][2] for dim, _, step in part.along()])
        yield Piece(part.tensor, part.box, tuple(start), dims, steps if set(steps) - {1} else ())


def without_steps(piece: Piece) -> Iterator[Piece]:
    """Yield a piece as several whose steps do not matter, as a manifest lists them."""
    apart = [dim for dim, step in enumerate(piece.steps) if step > 1 and piece.shape[dim] > 1]
    if not apart:
        yield piece
        return
    for number in range(piece.shape[apart[0]]):
        yield from without_steps(piece.at(apart[0], number))


def boxes_of(region: Region) -> Iterator[tuple[Box, tuple[int, ...]]]:
    """Yield the boxes of a region, each with its start in the array that holds just that region.

    >>> list(boxes_of((((0, 2), (6, 8)),)))
    [(((0, 2),), (0,)), (((6, 8),), (2,))]
    """
    placed = [
        zip(runs, itertools.accumulate([stop - start for start, stop in runs], initial=0))
        for runs in region
    ]
    for choice in itertools.product(*placed):
        if all(start < stop for (start, stop), _ in choice):
            yield tuple([run for run, _ in choice]), tuple([at for _, at in choice])


class Boxes:
    """Finds which of many boxes meet another, without a loop in Python over all of them."""

    def __init__(self, boxes: Sequence[Sequence[Run]]) -> None:
        self._count = len(boxes)
        self._edges = np.array(boxes) if len(boxes) > _FEW_TO_TRY and boxes[0] else None

    def meeting(self, box: Sequence[Run]) -> Sequence[int]:
        """Return the numbers of the boxes that may meet `box`: all of them, if they are few."""
        if self._edges is None:
            return range(self._count)
        low, high = np.array(box).T
        meets = (self._edges[..., 0] < high) & (self._edges[..., 1] > low)
        found: list[int] = np.flatnonzero(meets.all(axis=1)).tolist()
        return found
