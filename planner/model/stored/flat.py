"""Flat buffers, as ZeRO keeps them: whole tensors end to end, padded, and cut at any element."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from placements import Layout, Placement, Replicate, Shard
from placements.regions import box_region, c_strides, flat_range, whole_box
from planner.errors import PlanError
from planner.model.pieces import Piece, StoredArray
from planner.model.rules.cuts import stretches_within
from planner.model.rules.forms import FlatForm
from planner.model.rules.stages import axis_named

MAX_ROWS = 2**24  # times the ranks, of a cut tensor that has to be described as flattened


class FlatBuffer:
    """One buffer on one mesh. `tensors` are in their order, each whole on that mesh."""

    def __init__(self, form: FlatForm, tensors: Mapping[str, Layout], dtype: np.dtype[Any]) -> None:
        self.name, self.tensors, self._dtype = form.name, tensors, dtype
        self.mesh = next(iter(tensors.values())).mesh
        self._axis = axis_named(self.mesh, form.axis)
        for name, layout in tensors.items():
            if layout.partial_axes or any(dim.blocks > 1 for dim in layout.dim_splits):
                raise PlanError(f"it holds whole tensors, and [tensors] gives {name!r} {layout}")
        sizes = [math.prod(layout.shape) for layout in tensors.values()]
        self._spans = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
        self._share = form.padding.share(sum(sizes), self.mesh.shape[self._axis])

    def layouts(self) -> Iterator[tuple[str, Layout]]:
        """Yield each tensor's layout: by rows, or of the flattened tensor if a row is cut."""
        placements: list[Placement] = [Replicate()] * self.mesh.ndim
        placements[self._axis] = Shard(0)
        for (name, whole), span in zip(self.tensors.items(), self._spans):
            shares = stretches_within(*span, self._share, self.mesh.shape[self._axis])
            shape, row = whole.shape, math.prod(whole.shape[1:])
            if len(shares) == 1 or not row:
                yield name, whole
                continue
            if not shape or any(share % row for share in shares):
                shape, row = (sum(shares),), 1
            sizes = {0: [share // row for share in shares]}
            yield name, Layout(self.mesh, placements, shape=shape, dtype=whole.dtype, sizes=sizes)

    def array(self, rank: int) -> StoredArray:
        """Return one rank's stretch of the buffer."""
        first = self.mesh.coords(rank)[self._axis] * self._share
        pieces = []
        for (name, layout), (start, stop) in zip(self.tensors.items(), self._spans):
            at, end = max(start, first), min(stop, first + self._share)
            whole = box_region(whole_box(layout.shape))
            for region in flat_range(whole, at - start, end - start):
                pieces.append(Piece(name, tuple(runs[0] for runs in region), (at - first,), None))
                at += math.prod(pieces[-1].shape)
        return StoredArray(self.name, (self._share,), self._dtype, tuple(pieces))


def flattened_layout(layout: Layout) -> Layout:
    """Return the layout that the same elements have in the flattened tensor.

    A 2 x 4 matrix cut by columns between two ranks is a vector of 8 that they take by turns, two
    elements at a time: a split factor of 2.
    """
    cut = [index for index, dim in enumerate(layout.dim_splits) if dim.blocks > 1]
    dims = layout.dim_splits[: max(cut, default=-1) + 1]
    blocks = math.prod(dim.blocks for dim in dims)
    if math.prod(layout.shape[: len(dims)][:-1]) * blocks > MAX_ROWS:
        raise PlanError(
            f"a flat buffer cuts a tensor of shape {list(layout.shape)} inside a row, and as "
            f"{layout} it has too many rows to be planned flattened; convert it as a checkpoint"
        )
    owners = np.zeros(1, np.int64)  # of each stretch of the flattened tensor, in order
    lengths = np.array([math.prod(layout.shape[len(dims) :])])
    for index, dim in enumerate(dims):
        bounds, owner = dim.segments()
        if index < len(dims) - 1:
            owner = np.repeat(owner, np.diff(bounds))
        else:
            lengths = np.tile(np.diff(bounds) * lengths[0], len(owners))
        owners = np.add.outer(owners * dim.blocks, owner).ravel()
    turn = np.cumsum(np.diff(owners, prepend=-1) <= 0)
    sizes = np.zeros((int(turn.max(initial=0)) + 1, blocks), np.int64)
    sizes[turn, owners] = lengths
    placements = [Replicate() if isinstance(it, Shard) else it for it in layout.placements]
    for order, each in enumerate(each for index in cut for each in dims[index].cuts):
        placements[each.axis] = Shard(0, shard_order=order, split_factor=len(sizes))
    return Layout(
        layout.mesh,
        placements,
        shape=(math.prod(layout.shape),),
        dtype=layout.dtype,
        sizes={0: sizes.ravel().tolist()} if cut else None,
    )


def flattened_pieces(
    pieces: Iterable[Piece], shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[Piece]:
    """Yield some pieces, with those of the tensors in `shapes` as pieces of the flattened ones."""
    for piece in pieces:
        if piece.tensor in shapes:
            yield from _flattened_piece(piece, shapes[piece.tensor])
        else:
            yield piece


def _flattened_piece(piece: Piece, shape: tuple[int, ...]) -> Iterator[Piece]:
    """Yield a piece of a tensor of `shape` as pieces of the flattened tensor, one for each row."""
    steps = c_strides(shape)
    first = sum(start * step for (start, _), step in zip(piece.box, steps))
    if piece.dims is None:  # what a flat buffer holds is consecutive in the tensor too
        yield piece._replace(box=((first, first + math.prod(piece.shape)),))
        return
    for row in itertools.product(*map(range, piece.shape[:-1])):
        start = list(piece.start)
        for (dim, _, step), index in zip(piece.along(), row):
            start[dim] += index * step
        at = first + sum(index * step for index, step in zip(row, steps))
        # A 0-d tensor has no dim to run along: its one element is where `start` says.
        run = at, at + math.prod(piece.shape[-1:])
        yield Piece(piece.tensor, (run,), tuple(start), piece.dims[-1:] or None, piece.steps[-1:])
