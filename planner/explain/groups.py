"""Warnings about a group of devices, which leave out the dims that both ends cut alike.

XLA sets such dims aside, reshards within each group, and prints one group, renumbered. So
[4,1,4] to [4,2,1] on 16 devices is reported as [1,1,4] to [1,2,1] on 4. Newer versions
also reshape a dim into two, to set aside the tiles that both ends have in common: [4,2] to [2,4]
may be reported as [1,2,1,1] to [1,1,1,2], on a copy of a reshape.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from placements import Layout, ProcessMesh
from placements.spans import prime_factors


def tile_counts(layout: Layout) -> list[int]:
    """Return the number of tiles on each dim."""
    return [dim.blocks for dim in layout.dim_splits]


def uncut_dims(src: Layout, dst: Layout) -> list[int]:
    """Return the dims that may have been set aside."""
    pairs = zip(tile_counts(src), tile_counts(dst))
    return [dim for dim, pair in enumerate(pairs) if pair == (1, 1)]


def added_dims(src: Layout, dst: Layout) -> list[int]:
    """Return the dims that XLA's reshape may have added, to set aside part of the next dim."""
    first, last = tile_counts(src), tile_counts(dst)
    return [
        dim
        for dim in uncut_dims(src, dst)
        if dim + 1 < src.ndim
        and src.shape[dim] == 1
        and (first[dim + 1], last[dim + 1]).count(1) == 1
    ]


def without(layout: Layout, dims: Sequence[int]) -> Layout:
    """Drop some uncut dims of length 1."""
    kept = tuple(dim for index, dim in enumerate(layout.dim_splits) if index not in dims)
    return Layout.from_splits(layout.mesh, layout.dtype, kept, layout.partial_axes)


def cuts_between(group: Sequence[Layout], whole: Sequence[Layout]) -> list[int] | None:
    """Return the tiles set aside on each dim, if these are a group's two ends and the job's."""
    sources, targets = (list(zip(tile_counts(a), tile_counts(b))) for a, b in zip(whole, group))
    if any(big % small for big, small in targets):
        return None
    cuts = [big // small for big, small in targets]
    # XLA may have gathered a dim of the source before it gave up.
    fits = all(big % (cut * small) == 0 for cut, (big, small) in zip(cuts, sources))
    return cuts if fits and math.prod(cuts) * group[0].mesh.size == whole[0].mesh.size else None


def guessed_cuts(
    src: Layout, dst: Layout, groups: int, parted: list[int], shape: Sequence[int] | None
) -> dict[int, int]:
    """Return the tiles set aside on each dim: by the global shape, or else on the likeliest dims.

    Those are the `parted` dims, which XLA reshaped into two, or else the first uncut one.
    """
    if shape is not None and len(shape) == src.ndim:
        cuts = {dim: -(-shape[dim] // (src.shape[dim] or 1)) for dim in range(src.ndim)}
        if math.prod(cuts.values()) == groups:
            return {dim: count for dim, count in cuts.items() if count > 1}
    cuts = {}
    for dim, prime in zip(
        itertools.cycle(parted or uncut_dims(src, dst)[:1]), prime_factors(groups)
    ):
        cuts[dim] = cuts.get(dim, 1) * prime
    return cuts


def widened(layout: Layout, cuts: dict[int, int]) -> Layout:
    """Return the layout of all the groups, with a new major axis for each dim set aside."""
    starts = np.arange(math.prod(cuts.values()))[:, None] * layout.mesh.size
    ranks = (starts + layout.mesh.mesh.ravel()).reshape(*cuts.values(), *layout.mesh.shape)
    mapping = [[len(cuts) + axis for axis in axes] for axes in layout.multi_dims_mapping]
    for axis, dim in enumerate(cuts):
        mapping[dim].insert(0, axis)
    return Layout.from_dims_mapping(
        ProcessMesh(ranks),
        mapping,
        shape=[length * cuts.get(dim, 1) for dim, length in enumerate(layout.shape)],
        dtype=layout.dtype,
        partial=[len(cuts) + axis for axis in layout.partial_status],
        split=layout.split,
    )
