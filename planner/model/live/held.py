"""What a rank reports of one tensor, and the pieces of logical tensors in its shard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from placements.regions import Region
from planner.errors import PlanError
from planner.model.pieces import Box, Piece, StoredArray, boxes_of, pieces_within, place_of

Shape = tuple[int, ...]


class Held(NamedTuple):
    """One rank's tensor: `region` of a whole tensor of shape `whole`.

    A plain tensor is all of itself, unless rules say otherwise.
    """

    shape: Shape
    dtype: np.dtype[Any]
    whole: Shape
    region: Region
    cut: str = ""  # a DTensor's placements and mesh shape; equal on the ranks that share it
    peers: Sequence[int] = ()  # the ranks of a DTensor's mesh
    twin: str = ""  # another name under which the rank has the same memory, as for tied weights

    @staticmethod
    def plain(shape: Shape, dtype: np.dtype[Any]) -> Held:
        """Return the report of a tensor that says nothing of how it is cut."""
        return Held(shape, dtype, shape, tuple([((0, length),) for length in shape]))


Side = Mapping[int, Mapping[str, Held]]  # by rank, for the ranks that have this side


class Contents:
    """The logical tensors in a whole tensor: their shapes, and where their pieces lie."""

    def __init__(self, shapes: Mapping[str, Shape], pieces: Sequence[Piece]) -> None:
        self.shapes, self.pieces = shapes, pieces
        ndim = len(pieces[0].start) if pieces else 0
        self._places = np.array([*map(place_of, pieces)], np.int64).reshape(len(pieces), ndim, 2)

    @staticmethod
    def one(name: str, shape: Shape) -> Contents:
        """Return the contents of a tensor that is just the logical tensor `name`."""
        box, dims = tuple([(0, length) for length in shape]), tuple(range(len(shape)))
        return Contents({name: shape}, [Piece(name, box, (0,) * len(shape), dims)])

    def shard(self, name: str, held: Held) -> StoredArray:
        """Return a rank's shard of the tensor, with the parts of the pieces that fall in it."""
        pieces = [it for box, at in boxes_of(held.region) for it in self._inside(name, box, at)]
        return StoredArray(name, held.shape, held.dtype, tuple(pieces))

    def _inside(self, name: str, box: Box, at: Shape) -> Iterator[Piece]:
        """Yield the pieces in one box of the whole tensor, which starts at `at` in the shard.

        Say that rows 4:8 are rows 0:4 of up_proj, and that the shard has rows 6:9. Then its rows
        0:2 are rows 2:4 of up_proj.
        """
        if not self.pieces:
            return
        edges = np.array(box, np.int64).reshape(len(box), 2)
        lows = np.maximum(self._places[..., 0], edges[:, 0])
        highs = np.minimum(self._places[..., 1], edges[:, 1])
        for index in np.flatnonzero((lows < highs).all(axis=1)).tolist():
            if self.pieces[index].dims is None:
                raise PlanError(f"{name!r} is a flat buffer; pass it as a plain tensor")
            for part in pieces_within(self.pieces[index], box):
                yield part._replace(start=tuple([a + b for a, b in zip(at, part.start)]))


def names_in(side: Side) -> set[str]:
    """Return the names that any rank of a side holds."""
    return {name for tensors in side.values() for name in tensors}


def twins_in(side: Side) -> dict[str, str]:
    """Return the twin of each name that has one. An empty shard cannot tell, so any rank may."""
    return {name: it.twin for tensors in side.values() for name, it in tensors.items() if it.twin}


def has_dtensors(side: Side) -> bool:
    """Tell whether any tensor of a side says how it is cut."""
    return any(it.cut for tensors in side.values() for it in tensors.values())
