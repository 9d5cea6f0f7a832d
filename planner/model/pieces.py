"""The array that a rank stores, as a table of pieces of the model's logical tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placements.dtypes import is_float
from placements.regions import Region, Run, box_index, box_shape, flat_range
from planner.errors import PlanError
from planner.model.casts import cast_into

Box = tuple[Run, ...]


class Piece(NamedTuple):
    """A box of the logical tensor `tensor`, and where it lies in a stored array.

    `start` is the array's index of the box's first element, with a number for each of the array's
    dims. Dim `i` of the box runs along dim `dims[i]` of the array, so a transposed matrix has
    `dims=(1, 0)`, and one in a stack of experts has `dims=(1, 2)` and its place in `start[0]`.
    In a flat buffer `dims` is None: the box's elements follow `start[0]` in row-major order.

    Rows 4 and 5 of an expert's up_proj, as rows 2 and 3 of the second matrix of a stack:

    >>> piece = Piece("up_proj", box=((4, 6), (0, 3)), start=(1, 2, 0), dims=(1, 2))
    >>> piece.strided((12, 3, 1))
    (18, (3, 1))
    """

    tensor: str
    box: Box
    start: tuple[int, ...]
    dims: tuple[int, ...] | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the box."""
        return box_shape(self.box)

    @property
    def region(self) -> Region:
        """The box in the form of `Layout.owned`."""
        return tuple([(run,) for run in self.box])

    def strided(self, strides: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        """Return the offset of the box's first element, and a stride for each logical dim.

        `strides` are the array's own. The answer is in their unit, whether elements or bytes.
        """
        offset = sum([index * stride for index, stride in zip(self.start, strides)])
        if self.dims is not None:
            return offset, tuple([strides[dim] for dim in self.dims])
        shape, step = self.shape, strides[0] if strides else 0
        return offset, tuple([step * math.prod(shape[i + 1 :]) for i in range(len(shape))])

    def view(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return the box as a view of the stored array, with its dims in the logical order."""
        if self.dims is None:
            *outer, first = self.start or (0,)
            row: NDArray[Any] = np.atleast_1d(array)[tuple(outer)]
            return row[first : first + math.prod(self.shape)].reshape(self.shape)
        index: list[Any] = list(self.start)
        for dim, length in zip(self.dims, self.shape):
            index[dim] = slice(self.start[dim], self.start[dim] + length)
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

    def made_from(self, tensors: Mapping[str, Any]) -> NDArray[Any]:
        """Return a new array, filled from whole logical tensors."""
        array = np.zeros(self.shape, self.dtype)
        for piece in self.pieces:
            values = np.asarray(tensors[piece.tensor])[box_index(piece.box)]
            cast_into(piece.view(array), values, piece.tensor)
        return array


def place_of(piece: Piece) -> Box:
    """Return the box of the stored array that a piece fills."""
    lengths = {0: math.prod(piece.shape)} if piece.dims is None else {}
    lengths.update(zip(piece.dims or (), piece.shape))
    return tuple([(at, at + lengths.get(dim, 1)) for dim, at in enumerate(piece.start)])


def pieces_within(piece: Piece, part: Box) -> Iterator[Piece]:
    """Yield what a box of the stored array has of a piece, placed from that box's own corner."""
    shared = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(place_of(piece), part)]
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


def is_quantised(dtype: np.dtype[Any]) -> bool:
    """Tell whether weights of this type mean something only beside their scales."""
    return dtype.kind != "c" and (dtype.itemsize == 1 or not is_float(dtype))


def check_cast(name: str, old: np.dtype[Any], new: np.dtype[Any]) -> None:
    """Refuse a change of type other than from one ordinary float to another."""
    if old == new:
        return
    if is_quantised(new):
        raise PlanError(
            f"{name!r} cannot be cast from {old} to {new}: that is quantising, which needs new "
            "scales; quantise the model first, and its scales will follow their weights"
        )
    if is_quantised(old) or not (is_float(old) and is_float(new)):
        raise PlanError(
            f"{name!r} cannot be cast from {old} to {new}: only floats of 16 bits or more are "
            "cast, as a quantised weight would have to be multiplied by its scales"
        )
