"""A layout: which part of a tensor each rank of a mesh holds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from placements import reading
from placements.drawing import grid, svg
from placements.dtypes import as_dtype
from placements.errors import PlacementError, brief
from placements.holdings import hold_the_same
from placements.kept import kept
from placements.mesh import ProcessMesh
from placements.placement import Partial, Placement, Replicate, Shard, StridedShard
from placements.reductions import check_op
from placements.regions import Region
from placements.split import DimSplit
from placements.text.layout_writing import layout_text

Axis = int | str


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Layout:
    """A tensor of one shape and dtype, spread over a mesh.

    >>> from placements import Partial, Shard
    >>> mesh = ProcessMesh.from_shape({"x": 2, "y": 2})
    >>> Layout(mesh, [Shard(0), Partial()], shape=(8, 6)).owned(3)
    (((4, 8),), ((0, 6),))
    """

    mesh: ProcessMesh
    dtype: np.dtype[Any]
    dim_splits: tuple[DimSplit, ...]  # each dim's length and the axes that cut it, major first
    partial_axes: reading.Partials  # (axis, op) for each Partial axis of more than one rank

    def __init__(
        self,
        mesh: ProcessMesh,
        placements: Sequence[Placement] = (),
        *,
        shape: Sequence[int],
        dtype: Any = "float32",
        split: str = "chunk",
        sizes: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        dtype = as_dtype(dtype)
        lengths = reading.read_shape(shape, dtype.itemsize)
        cuts, partials = reading.read_placements(mesh, placements, lengths)
        for _, op in partials:
            check_op(op, dtype)
        self.__dict__.update(
            mesh=mesh,
            dtype=dtype,
            dim_splits=reading.read_splits(lengths, cuts, split, sizes),
            partial_axes=tuple((axis, op) for axis, op in partials if mesh.shape[axis] > 1),
        )

    @classmethod
    def from_dims_mapping(
        cls,
        mesh: ProcessMesh,
        dims_mapping: Sequence[Axis | Sequence[Axis] | None],
        *,
        shape: Sequence[int],
        dtype: Any = "float32",
        partial: Mapping[Any, str] | Sequence[Axis] | None = None,
        split_factor: Mapping[Any, int] | None = None,
        strided: bool = False,
        split: str = "chunk",
        sizes: Mapping[int, Sequence[int]] | None = None,
    ) -> Layout:
        """Build a layout from the mesh axes on each dim, by index or name, major first.

        -1, None and [] leave a dim whole. `partial` maps axes to ops, or lists sum axes.
        """
        lengths = reading.read_shape(shape, 1)
        placements = reading.read_mapping(
            mesh, dims_mapping, lengths, partial, split_factor, strided
        )
        return cls(mesh, placements, shape=lengths, dtype=dtype, split=split, sizes=sizes)

    @staticmethod
    def from_splits(
        mesh: ProcessMesh,
        dtype: np.dtype[Any],
        dims: tuple[DimSplit, ...],
        partials: reading.Partials,
    ) -> Layout:
        """Build a layout from its canonical form, unchecked."""
        layout = object.__new__(Layout)
        layout.__dict__.update(mesh=mesh, dtype=dtype, dim_splits=dims, partial_axes=partials)
        return layout

    # A search looks layouts up thousands of times, so a few figures are kept once worked out.
    @kept
    def _hash(self) -> int:
        return hash((self.mesh, self.dtype, self.dim_splits, self.partial_axes))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self is other or (
            self.dim_splits == other.dim_splits
            and self.partial_axes == other.partial_axes
            and (self.mesh is other.mesh or self.mesh == other.mesh)
            and self.dtype == other.dtype
        )

    # A hash is true only in the process that computed it, so no kept value crosses a pickle.
    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @kept
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor."""
        return tuple([dim.length for dim in self.dim_splits])

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return len(self.dim_splits)

    @kept
    def nbytes(self) -> int:
        """The size of the whole tensor."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def split(self) -> str:
        """The rule by which uneven dims are cut."""
        return self.dim_splits[0].rule if self.dim_splits else "chunk"

    @property
    def sizes(self) -> dict[int, tuple[int, ...]]:
        """The explicit block sizes, by dim."""
        return {
            index: dim.sizes for index, dim in enumerate(self.dim_splits) if dim.sizes is not None
        }

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One placement for each axis. Shard orders appear only where mesh order is not enough."""
        found: list[Placement] = [Replicate()] * self.mesh.ndim
        for index, dim in enumerate(self.dim_splits):
            in_mesh_order = list(dim.cuts) == sorted(dim.cuts)
            for order, cut in enumerate(dim.cuts):
                block = dim.block_size(order)
                found[cut.axis] = (StridedShard if cut.strided else Shard)(
                    index,
                    shard_order=None if in_mesh_order else order,
                    split_factor=1 if block else cut.factor,
                    block_size=block or None,
                )
        for axis, op in self.partial_axes:
            found[axis] = Partial(op)
        return tuple(found)

    @property
    def multi_dims_mapping(self) -> tuple[tuple[int, ...], ...]:
        """The mesh axes on each dim, major first."""
        return tuple(tuple(cut.axis for cut in dim.cuts) for dim in self.dim_splits)

    @property
    def _fuller_form(self) -> str:
        """The attributes that hold all the cuts. Only placements show a stride or a block size."""
        dims = self.dim_splits
        special = any(cut.strided or dim.block_sizes for dim in dims for cut in dim.cuts)
        return "placements" if special else "multi_dims_mapping and split_factors"

    @property
    def dims_mapping(self) -> tuple[int, ...]:
        """The mesh axis on each dim, or -1. Refused where that form would lose something."""
        mapping = self.multi_dims_mapping
        if self.deals_in_turn or any(len(axes) > 1 for axes in mapping):
            raise PlacementError(
                f"a flat dims_mapping cannot hold {self}, as it has room for one axis a dim and "
                f"no split factor or block size; use {self._fuller_form}"
            )
        return tuple(axes[0] if axes else -1 for axes in mapping)

    @property
    def sharding_specs(self) -> tuple[str | tuple[str, ...] | None, ...]:
        """The axis name on each dim, as in Paddle's DistAttr; a tuple of names for several."""
        if self.deals_in_turn:
            raise PlacementError(
                f"axis names cannot hold the split factor or block size of {self}; "
                f"use {self._fuller_form}"
            )
        named = [tuple(self.mesh.dim_names[a] for a in axes) for axes in self.multi_dims_mapping]
        return tuple(names[0] if len(names) == 1 else names or None for names in named)

    @property
    def partial_status(self) -> dict[int, str]:
        """The op of each Partial axis."""
        return dict(self.partial_axes)

    @property
    def split_factors(self) -> dict[int, int]:
        """The split factor of each axis that has one. With a block size, it counts the turns."""
        return {
            cut.axis: cut.factor for dim in self.dim_splits for cut in dim.cuts if cut.factor > 1
        }

    @property
    def deals_in_turn(self) -> bool:
        """Whether any axis has a split factor or a block size."""
        return bool(self.split_factors) or any(dim.block_sizes for dim in self.dim_splits)

    def owned(self, rank: int) -> Region:
        """Return, for each dim, the [start, stop) runs that `rank` holds, in storage order."""
        return tuple([dim.runs(block) for dim, block in self._blocks_of(rank)])

    def local_shape(self, rank: int) -> tuple[int, ...]:
        """Return the shape of the array that `rank` holds."""
        return tuple([int(dim.lengths()[block]) for dim, block in self._blocks_of(rank)])

    def _blocks_of(self, rank: int) -> list[tuple[DimSplit, int]]:
        coords = self.mesh.coords(rank)
        found = []
        for dim in self.dim_splits:
            block = 0
            for cut in dim.cuts:
                block = block * cut.size + coords[cut.axis]
            found.append((dim, block))
        return found

    @kept
    def largest_shape(self) -> tuple[int, ...]:
        """The longest that any shard is on each dim."""
        return tuple([dim.largest for dim in self.dim_splits])

    @kept
    def largest_size(self) -> int:
        """The elements in the largest shard."""
        return math.prod(self.largest_shape)

    def equivalent(self, other: Layout) -> bool:
        """Tell whether every rank holds the same data in both, however they are described."""
        if not isinstance(other, Layout):
            raise PlacementError(f"a Layout can be compared with a Layout, not {brief(other)}")
        return self == other or hold_the_same(self, other)

    def _repr_html_(self) -> str:
        return svg.figure(grid.Grid(self), f"{self.dtype.name}{list(self.shape)}")

    def __str__(self) -> str:
        return layout_text(self)

    def __repr__(self) -> str:
        options = "" if self.split == "chunk" else f", split={self.split!r}"
        options += f", sizes={self.sizes}" if self.sizes else ""
        return (
            f"Layout({self.mesh!r}, {list(self.placements)}, shape={self.shape}, "
            f"dtype={self.dtype.name!r}{options})"
        )
