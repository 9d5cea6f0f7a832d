"""What a rank reports of one tensor, and the pieces of logical tensors in its shard."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from placements import Layout
from placements.regions import Region, Shape, box_region, whole_box
from planner.model.pieces import Boxes, Piece, StoredArray, boxes_of, carried, place_of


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
    flat: tuple[int, ...] = ()  # where a rank has only a range of the elements: its start and stop

    @staticmethod
    def plain(shape: Shape, dtype: np.dtype[Any]) -> Held:
        """Return the report of a tensor that says nothing of how it is cut."""
        return Held(shape, dtype, shape, box_region(whole_box(shape)))


Side = Mapping[int, Mapping[str, Held]]  # by rank, for the ranks that have this side


class Shards:
    """Finds the pieces in ranks' shards. `pieces_in` gives those of a whole array."""

    def __init__(self, pieces_in: Callable[[str, Shape], Sequence[Piece]]) -> None:
        self._pieces_in = pieces_in
        self._wholes: dict[str, tuple[Sequence[Piece], Boxes]] = {}

    def of(self, name: str, held: Held) -> StoredArray:
        """Return a rank's shard of an array."""
        if name not in self._wholes:
            pieces = self._pieces_in(name, held.whole)
            self._wholes[name] = pieces, Boxes([place_of(piece) for piece in pieces])
        pieces, boxes = self._wholes[name]
        found = [
            part
            for box, at in boxes_of(held.region)
            for number in boxes.meeting(box)
            for part in carried(pieces[number], Piece(name, box, at, tuple(range(len(box)))))
        ]
        return StoredArray(name, held.shape, held.dtype, tuple(found))


def as_placed(held: Held, layout: Layout, rank: int, cut: str) -> Held:
    """Give a plain shard the place that rules put it in, as if it were a DTensor."""
    return held._replace(whole=layout.shape, region=layout.owned(rank), cut=cut)


def names_in(side: Side) -> set[str]:
    """Return the names that any rank of a side holds."""
    return {name for tensors in side.values() for name in tensors}


def twins_in(side: Side) -> dict[str, str]:
    """Return the twin of each name that has one. An empty shard cannot tell, so any rank may."""
    return {name: it.twin for tensors in side.values() for name, it in tensors.items() if it.twin}


def has_dtensors(side: Side) -> bool:
    """Tell whether any tensor of a side says how it is cut."""
    return any(it.cut for tensors in side.values() for it in tensors.values())
