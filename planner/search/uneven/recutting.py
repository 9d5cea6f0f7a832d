"""Cut a layout further, or make its dims whole. This works on any layout, even or not."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from placements import Layout
from placements.limits import MAX_BLOCKS
from placements.spans import Span, axis_spans, edges_of, refined
from placements.split import Cut, DimSplit
from planner.steps.routing import shares


def _freed(layout: Layout, spans: Sequence[Span]) -> tuple[Layout, list[int]]:
    """Make each span, which must cut no dim, a replicated axis of its own. Return those axes too.

    Freeing the span (2, 4) of P(sum) on x=4 gives P(sum),R on x_0=2,x_1=2, and the axes [1].
    """
    mesh = refined(layout.mesh, [edge for span in spans for edge in span])
    old, new = edges_of(layout.mesh), edges_of(mesh)
    parents: list[int] = []
    axis = 0
    for hi in new[1:]:
        parents.append(axis)
        axis += hi == old[axis + 1]
    axes = [new.index(hi) - 1 for _, hi in spans]
    ops = layout.partial_status
    partials = tuple((a, ops[was]) for a, was in enumerate(parents) if was in ops and a not in axes)
    dims = tuple(
        dim._replace(cuts=tuple(cut._replace(axis=parents.index(cut.axis)) for cut in dim.cuts))
        for dim in layout.dim_splits
    )
    return Layout.from_splits(mesh, layout.dtype, dims, partials), axes


def _by_axis(
    layout: Layout, spans: Sequence[Span], labels: Sequence[int]
) -> list[tuple[Span, int]]:
    """Join neighbouring spans of one axis that have the same label."""
    edges = edges_of(layout.mesh)
    joined: list[tuple[Span, int]] = []
    for (lo, hi), label in zip(spans, labels):
        if joined and joined[-1][0][1] == lo and joined[-1][1] == label and lo not in edges:
            lo = joined.pop()[0][0]
        joined.append(((lo, hi), label))
    return joined


def replicated(layout: Layout, spans: Sequence[Span]) -> Layout:
    """Return the layout with Partial spans replicated."""
    return _freed(layout, [span for span, _ in _by_axis(layout, spans, [0] * len(spans))])[0]


def _cut_further(dim: DimSplit, axis: int, size: int) -> DimSplit:
    """Cut each block of a dim into `size` parts, leaving the old cut points where they are.

    The blocks of 4 and 3 rows, each cut in two, become 2, 2, 2 and 1.
    """
    if not dim.cuts or dim.cuts_in_turn:
        return dim._replace(cuts=(*dim.cuts, Cut(axis, size)))
    bounds = dim.cell_bounds()
    assert bounds is not None
    sizes = shares(np.diff(bounds)[:, None], size, np.arange(size)).ravel()
    cut = Cut(axis, size, dim.cells // dim.blocks)
    return dim._replace(cuts=(*dim.cuts, cut), sizes=tuple(sizes.tolist()))


def scattered(layout: Layout, spans: Sequence[Span], dim: int | None) -> Layout | None:
    """Return the layout with replicated or Partial spans cutting `dim`, or None if they cannot.

    Scattering y on dim 0 turns S(0),P(sum) into S(0),S(0). With no dim given, each span cuts the
    one that leaves the largest shard smallest.
    """
    if not layout.ndim:
        return None
    lengths = list(layout.largest_shape)
    chosen = []
    for lo, hi in spans:
        cut = [-(-length // (hi // lo)) for length in lengths]
        left = [math.prod(lengths) // (old or 1) * new for old, new in zip(lengths, cut)]
        chosen.append(left.index(min(left)) if dim is None else dim)
        lengths[chosen[-1]] = cut[chosen[-1]]
    parts = _by_axis(layout, spans, chosen)
    layout, axes = _freed(layout, [span for span, _ in parts])
    dims = list(layout.dim_splits)
    for axis, (_, index) in zip(axes, parts):
        if dims[index].cells * layout.mesh.shape[axis] > MAX_BLOCKS:
            return None
        dims[index] = _cut_further(dims[index], axis, layout.mesh.shape[axis])
    return Layout.from_splits(layout.mesh, layout.dtype, tuple(dims), layout.partial_axes)


def gathered(layout: Layout, dims: Collection[int]) -> Layout:
    """Return the layout with `dims` whole."""
    kept = tuple(
        DimSplit(dim.length, (), dim.rule) if index in dims else dim
        for index, dim in enumerate(layout.dim_splits)
    )
    return Layout.from_splits(layout.mesh, layout.dtype, kept, layout.partial_axes)


def without_idle_cuts(layout: Layout) -> Layout:
    """Return the layout without the last cuts of each dim that leave its largest block as it was.

    With one row, S(0),S(1) becomes R,S(1). A slice then leads back, and no shard is larger.
    """
    dims = []
    for dim in layout.dim_splits:
        while dim.cuts and dim.cuts_in_turn and dim.is_contiguous:
            if (fewer := dim._replace(cuts=dim.cuts[:-1])).largest > dim.largest:
                break
            dim = fewer
        dims.append(dim)
    return Layout.from_splits(layout.mesh, layout.dtype, tuple(dims), layout.partial_axes)


def parked(layout: Layout, dims: Collection[int]) -> Layout:
    """Return the layout with `dims` whole, and the axes that cut them on the longest other dim.

    Parking dim 0 turns S(0),P(sum) into S(1),P(sum), so the shards stay about the same size.
    """
    whole, lengths = gathered(layout, dims), layout.largest_shape
    axes = sorted(cut.axis for dim in dims for cut in layout.dim_splits[dim].cuts if cut.size > 1)
    others = [dim for dim in range(layout.ndim) if dim not in dims]
    if not (axes and others):
        return whole
    spans = axis_spans(layout.mesh, axes)
    return scattered(whole, spans, max(others, key=lengths.__getitem__)) or whole
