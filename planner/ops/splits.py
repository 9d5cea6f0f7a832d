"""Translate between the cuts on a dim and the cuts on its factors. Each is a DimSplit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from placements import Layout, ProcessMesh
from placements.limits import MAX_BLOCKS
from placements.reading import Partials
from placements.split import Cut, DimSplit


def _sized(like: DimSplit, sizes: Sequence[int]) -> DimSplit:
    """Return the cuts of `like` with these cell sizes, left out if its rule gives them."""
    ruled = DimSplit(sum(sizes), like.cuts, like.rule)
    bounds = ruled.cell_bounds()
    follows = bounds is not None and np.diff(bounds).tolist() == list(sizes)
    return ruled if follows else ruled.with_sizes(sizes)


def joined(parts: Sequence[DimSplit]) -> DimSplit | None:
    """Return the split of a dim from those of its factors, or None if a Layout cannot say it.

    When (4, 6) is flattened with its columns cut in two, a rank has half of each of the 4 rows.
    That is a split factor of 4:

    >>> joined([DimSplit(4), DimSplit(6, (Cut(0, size=2),))]).cuts
    (Cut(axis=0, size=2, factor=4, strided=False),)
    """
    if len(parts) == 1:
        return parts[0]
    length = math.prod(part.length for part in parts)
    if not any(part.cuts for part in parts):
        return DimSplit(length)
    if not length:
        return None
    if not all(part.is_even for part in parts):
        if any(part.cuts for part in parts[1:]) or (bounds := parts[0].cell_bounds()) is None:
            return None
        return _sized(parts[0], (np.diff(bounds) * (length // parts[0].length)).tolist())
    cuts, rows = [], 1
    for part in parts:
        cuts += [Cut(cut.axis, cut.size, cut.factor * rows) for cut in part.cuts]
        rows *= part.largest
    dim = DimSplit(length, tuple(cuts))
    return dim if dim.cells <= MAX_BLOCKS else None


def parted(dim: DimSplit, lengths: Sequence[int]) -> list[DimSplit] | None:
    """Undo `joined`: return the splits of a dim's factors, or None if a cut falls across two."""
    if len(lengths) == 1:
        return [dim]
    if not lengths or not dim.length:
        return None
    return (_parted_evenly(dim, lengths) if dim.is_even else None) or _by_rows(dim, lengths)


def _parted_evenly(dim: DimSplit, lengths: Sequence[int]) -> list[DimSplit] | None:
    parts = [DimSplit(length) for length in lengths]
    for cut in dim.cuts:
        turns = cut.factor
        for at, part in enumerate(parts):
            if part.largest % (turns * cut.size) == 0:
                parts[at] = part._replace(cuts=(*part.cuts, Cut(cut.axis, cut.size, turns)))
                break
            if turns % part.largest:
                return None
            turns //= part.largest
        else:
            return None
    return parts


def _by_rows(dim: DimSplit, lengths: Sequence[int]) -> list[DimSplit] | None:
    """Put all the cuts on the first factor, if each falls between two of its indices."""
    row, bounds = math.prod(lengths[1:]), dim.cell_bounds()
    if bounds is None or (bounds % row).any():
        return None
    return [_sized(dim, (np.diff(bounds) // row).tolist()), *map(DimSplit, lengths[1:])]


def narrowed(dim: DimSplit, window: range) -> DimSplit | None:
    """Return the split that is left when each rank keeps its own indices of an ascending range.

    >>> narrowed(DimSplit(8, (Cut(0, size=2),)), range(3, 8)).sizes
    (1, 4)
    """
    if not dim.cuts:
        return DimSplit(len(window))
    if (bounds := dim.cell_bounds()) is None:
        return None
    before = np.clip(-((window.start - bounds) // window.step), 0, len(window))
    return _sized(dim, np.diff(before).tolist())


def layout_of(
    mesh: ProcessMesh, dims: Sequence[DimSplit], partials: Partials, dtype: np.dtype[Any], rule: str
) -> Layout | None:
    """Return a layout under `rule` if it can be. A dim that follows another gets explicit sizes."""
    ruled = [dim for dim in dims if dim.sizes is None and not dim.is_even]
    if ruled and all(dim.rule != rule for dim in ruled):
        rule = ruled[0].rule
    settled = []
    for dim in dims:
        if dim in ruled and dim.rule != rule:
            if (bounds := dim.cell_bounds()) is None:
                return None
            dim = dim.with_sizes(np.diff(bounds).tolist())
        settled.append(dim if dim.rule == rule else dim._replace(rule=rule))
    return Layout.from_splits(mesh, dtype, tuple(settled), partials)
