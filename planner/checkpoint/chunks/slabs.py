"""Cut a tensor into slabs that fit in memory, and find each shard's piece of a slab.

A slab is consecutive in the whole tensor, and a shard keeps its elements in the tensor's order.
So a shard's piece of a slab is consecutive in the shard and starts where the last one ended,
whatever the layout: every file is read or written once, from front to back.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placements import Layout
from placements.regions import (
    Box,
    Region,
    Shape,
    Stretch,
    box_index,
    box_shape,
    region_shape,
    whole_box,
)

Array = NDArray[Any]
Slab = Box

_FEW_BOXES, _BATCH = 32, 512
_SHORT_BOX = 64  # elements; a longer box is quicker to copy as a slice


class Holding(NamedTuple):
    """One distinct shard: its region, its coordinates on the Partial axes, and its replicas."""

    region: Region
    shape: Shape
    addend: tuple[int, ...]
    ranks: list[int]


def extra_runs(layout: Layout) -> int:
    """Return about how many runs `holdings` lists for split factors, beyond one a shard and dim."""
    shards = math.prod(dim.blocks for dim in layout.dim_splits)
    shards *= math.prod(layout.mesh.shape[axis] for axis in layout.partial_status)
    return sum(
        max(dim.most_runs - dim.blocks, 0) * shards // dim.blocks for dim in layout.dim_splits
    )


@lru_cache(maxsize=64)
def holdings(layout: Layout) -> list[Holding]:
    """Return a layout's distinct shards, in the mesh order of their first holders."""
    partial = list(layout.partial_status)
    telling = partial + [axis for axes in layout.multi_dims_mapping for axis in axes]
    found: dict[tuple[int, ...], Holding] = {}
    for rank in layout.mesh.process_ids:
        coords = layout.mesh.coords(rank)
        key = tuple([coords[axis] for axis in telling])
        if key not in found:
            region = layout.owned(rank)
            found[key] = Holding(region, region_shape(region), key[: len(partial)], [])
        found[key].ranks.append(rank)
    return list(found.values())


def slabs(shape: Shape, most: int) -> Iterator[Slab]:
    """Yield boxes of at most `most` elements that cover an array in its storage order.

    >>> list(slabs((2, 3), 2))
    [((0, 1), (0, 2)), ((0, 1), (2, 3)), ((1, 2), (0, 2)), ((1, 2), (2, 3))]
    """
    if 0 in shape:
        return
    whole = whole_box(shape)
    if math.prod(shape) <= most:
        yield whole
        return
    dim = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) <= most)
    step = most // math.prod(shape[dim + 1 :])
    for number in range(math.prod(shape[:dim])):
        above = [(int(i), int(i) + 1) for i in np.unravel_index(number, shape[:dim])] if dim else []
        for start in range(0, shape[dim], step):
            yield (*above, (start, min(start + step, shape[dim])), *whole[dim + 1 :])


def slabs_of_box(box: Slab, most: int) -> Iterator[Slab]:
    """Yield the `slabs` of a box of an array, with the array's own indices.

    >>> list(slabs_of_box(((4, 6), (1, 3)), 2))
    [((4, 5), (1, 3)), ((5, 6), (1, 3))]
    """
    for slab in slabs(box_shape(box), most):
        yield tuple([(at + low, at + high) for (at, _), (low, high) in zip(box, slab)])


def copy_spans(out: Array, source: Array, spans: list[list[Stretch]]) -> None:
    """Copy from each span's first position in `source` to its second in `out`."""
    if math.prod(map(len, spans)) <= _FEW_BOXES:
        _copy_boxes(out, source, spans)
        return
    # A split factor makes many short spans. Lists of indices move those in one call of numpy,
    # and batches keep the lists small.
    batches = [[dim[at : at + _BATCH] for at in range(0, len(dim), _BATCH)] for dim in spans]
    for batch in itertools.product(*batches):
        lengths = [sum([length for _, _, length in dim]) for dim in batch]
        if math.prod(lengths) > _SHORT_BOX * math.prod(map(len, batch)):
            _copy_boxes(out, source, batch)
        else:
            first, second = zip(*map(_indices, batch))
            out[np.ix_(*second)] = source[np.ix_(*first)]


def _copy_boxes(out: Array, source: Array, spans: Sequence[list[Stretch]]) -> None:
    for box in itertools.product(*spans):
        first = box_index([(at, at + length) for at, _, length in box])
        out[box_index([(at, at + length) for _, at, length in box])] = source[first]


def _indices(spans: list[Stretch]) -> tuple[Array, Array]:
    """List every position of some spans, in the first array and in the second.

    >>> [side.tolist() for side in _indices([(4, 0, 2), (9, 2, 1)])]
    [[4, 5, 9], [0, 1, 2]]
    """
    first, second, lengths = np.array(spans).T
    within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.repeat(first, lengths) + within, np.repeat(second, lengths) + within


class SlabPart(NamedTuple):
    """A shard's part of a slab: for each dim, spans in the slab and in the packed piece."""

    spans: list[list[Stretch]]
    shape: Shape

    def view(self, slab: Array) -> Array | None:
        """Return the piece in place, if it is consecutive in the slab."""
        if any([len(spans) > 1 for spans in self.spans]):  # noqa: C419
            return None
        found: Array = slab[box_index([(at, at + length) for ((at, _, length),) in self.spans])]
        return found if found.flags.c_contiguous else None


def part_of(slab: Slab, region: Region) -> SlabPart | None:
    """Return the part of a slab that is in a region, if there is any.

    Of rows 4 to 8, a shard with rows 0 to 5 and 7 to 9 has the first and the last:

    >>> part_of(((4, 8),), (((0, 5), (7, 9)),))
    SlabPart(spans=[[(0, 0, 1), (3, 1, 1)]], shape=(2,))
    """
    found, shape = [], []
    for (low, high), runs in zip(slab, region):
        if len(runs) == 1:  # the usual case, which a checkpoint of small tensors meets very often
            start, stop = runs[0]
            start, stop = start if start > low else low, stop if stop < high else high
            if start >= stop:
                return None
            found.append([(start - low, 0, stop - start)])
            shape.append(stop - start)
            continue
        spans, packed = [], 0
        for index in range(max(bisect_right(runs, (low, low)) - 1, 0), len(runs)):
            start, stop = runs[index]
            if start >= high:
                break
            if stop > low:
                start, stop = max(start, low), min(stop, high)
                spans.append((start - low, packed, stop - start))
                packed += stop - start
        if not spans:
            return None
        found.append(spans)
        shape.append(packed)
    return SlabPart(found, tuple(shape))


def bits(array: Array) -> Array:
    """View an array as unsigned integers, which numpy copies fast and never reinterprets."""
    return array.view(f"u{array.dtype.itemsize}")


def shaped(buffer: Array, shape: Shape, itemsize: int) -> Array:
    """View the start of a byte buffer as an array of unsigned integers."""
    return np.ndarray(shape, f"u{itemsize}", buffer)
