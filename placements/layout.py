"""A layout: which part of a tensor each rank of a mesh holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from placements import reading
from placements.base_layout import BaseLayout
from placements.drawing import grid, svg
from placements.dtypes import as_dtype
from placements.errors import PlacementError, brief
from placements.holdings import hold_the_same
from placements.mesh import ProcessMesh
from placements.placement import Placement
from placements.reductions import check_op
from placements.split import DimSplit
from placements.text.layout_writing import layout_text

Axis = int | str


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Layout(BaseLayout):
    """A tensor of one shape and dtype, spread over a mesh.

    >>> from placements import Partial, Shard
    >>> mesh = ProcessMesh.from_shape({"x": 2, "y": 2})
    >>> Layout(mesh, [Shard(0), Partial()], shape=(8, 6)).owned(3)
    (((4, 8),), ((0, 6),))
    """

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
