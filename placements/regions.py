"""Regions of a tensor, and all the arithmetic on them.

A region has, for each dim, sorted [start, stop) runs of global indices. Rows 0, 1, 4 and 5 of an
8 x 3 tensor are `(((0, 2), (4, 6)), ((0, 3),))`, and a rank stores them as one 4 x 3 array. A box
is the simple case, with one run for each dim: `((0, 2), (0, 3))`.
"""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Run = tuple[int, int]
Box = tuple[Run, ...]
Runs = tuple[Run, ...]
Region = tuple[Runs, ...]
Stretch = tuple[int, int, int]  # (start in one array, start in another, length)


def region_shape(region: Region) -> tuple[int, ...]:
    """Return the shape of the array that holds a region."""
    return tuple([sum([stop - start for start, stop in runs]) for runs in region])


def region_size(region: Region) -> int:
    """Return the number of elements."""
    return math.prod(region_shape(region))


def intersect_runs(a: Runs, b: Runs) -> Runs:
    """Return the indices that are in both.

    >>> intersect_runs(((0, 4), (8, 12)), ((2, 10),))
    ((2, 4), (8, 10))
    """
    if len(a) > len(b):
        a, b = b, a
    found = []
    for start, stop in a:
        at = bisect.bisect_right(b, start, key=lambda run: run[1])
        while at < len(b) and b[at][0] < stop:
            found.append((max(start, b[at][0]), min(stop, b[at][1])))
            at += 1
    return tuple(found)


def intersect(a: Region, b: Region) -> Region:
    """Return the elements that are in both."""
    return tuple([intersect_runs(*pair) for pair in zip(a, b)])


def _stored_between(runs: Runs, start: int, stop: int) -> Runs:
    """Return the global indices of stored indices `start` to `stop`."""
    found = []
    for first, last in runs:
        if start < last - first and stop > 0:
            found.append((first + max(start, 0), min(first + stop, last)))
        start, stop = start - (last - first), stop - (last - first)
    return tuple(found)


def flat_range(region: Region, start: int, stop: int) -> Iterator[Region]:
    """Yield, in order, the few regions that make up row-major elements `start` to `stop`.

    >>> list(flat_range((((0, 3),), ((0, 4),)), 2, 8))
    [(((0, 1),), ((2, 4),)), (((1, 2),), ((0, 4),))]
    """
    if start >= stop:
        return
    if not region:
        yield ()
        return
    rows, rest = region[0], region[1:]
    width = region_size(rest)
    while start < stop:
        row, offset = divmod(start, width)
        if offset == 0 and (count := (stop - start) // width):
            yield (_stored_between(rows, row, row + count), *rest)
            start += count * width
        else:
            end = min(width, offset + stop - start)
            for part in flat_range(rest, offset, end):
                yield (_stored_between(rows, row, row + 1), *part)
            start += end - offset


def elements_before(region: Region, index: int, part: Region) -> int:
    """Count the elements of `part` that come before row-major element `index` of `region`."""
    return sum(region_size(intersect(box, part)) for box in flat_range(region, 0, index))


def stored_starts(runs: Runs, held: Runs) -> Iterator[int]:
    """Yield where each run starts in an array that stores `held`."""
    at = stored = 0
    for start, _ in runs:
        while held[at][1] <= start:
            stored += held[at][1] - held[at][0]
            at += 1
        yield stored + start - held[at][0]


def stored_runs(runs: Runs, held: Runs) -> list[list[int]]:
    """Return runs of global indices as runs of indices into an array that stores `held`.

    >>> stored_runs(((2, 4), (8, 9)), ((0, 4), (8, 12)))
    [[2, 5]]
    """
    found: list[list[int]] = []
    for (start, stop), at in zip(runs, stored_starts(runs, held)):
        if found and found[-1][1] == at:
            found[-1][1] += stop - start
        else:
            found.append([at, at + stop - start])
    return found


def box_shape(box: Sequence[Run]) -> tuple[int, ...]:
    """Return the shape of the array that holds a box."""
    return tuple([stop - start for start, stop in box])


def box_index(box: Sequence[Run]) -> Any:
    """Return the index that views a box. The ellipsis keeps a 0-d array an array."""
    return (*[slice(start, stop) for start, stop in box], ...)


def whole_box(shape: Sequence[int]) -> Box:
    """Return the box that is all of a tensor."""
    return tuple([(0, length) for length in shape])


def box_region(box: Sequence[Run]) -> Region:
    """Return a box in the form of `Layout.owned`."""
    return tuple([(run,) for run in box])


def shared_box(one: Box, other: Box) -> Box | None:
    """Return what two boxes have in common, or None if that is no element."""
    shared = tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other)])
    return shared if all(low < high for low, high in shared) else None


def relative_box(part: Box, box: Box) -> Box:
    """Return a part of a box, counted from the box's own corner."""
    return tuple([(low - first, high - first) for (low, high), (first, _) in zip(part, box)])


def hull(region: Region) -> Box:
    """Return the smallest box around a region that is not empty.

    >>> hull((((0, 2), (6, 8)), ((1, 3),)))
    ((0, 8), (1, 3))
    """
    return tuple([(runs[0][0], runs[-1][1]) for runs in region])


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of an array in C order, in elements."""
    return tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])


def common_stretches(first: Runs, second: Runs) -> list[Stretch]:
    """Return what two sets of runs share, by position in the arrays that hold them.

    >>> common_stretches(((0, 2), (6, 8)), ((1, 7),))
    [(1, 0, 1), (2, 5, 1)]
    """
    found = []
    i = j = in_first = in_second = 0
    while i < len(first) and j < len(second):
        (a, a_stop), (b, b_stop) = first[i], second[j]
        start, stop = max(a, b), min(a_stop, b_stop)
        if start < stop:
            found.append((in_first + start - a, in_second + start - b, stop - start))
        if a_stop <= b_stop:
            i, in_first = i + 1, in_first + a_stop - a
        else:
            j, in_second = j + 1, in_second + b_stop - b
    return found


def run_indices(runs: Runs) -> NDArray[np.int64]:
    """List every index of some runs."""
    return np.concatenate([np.arange(*run) for run in runs or [(0, 0)]])


def region_index(region: Region) -> Any:
    """Return the numpy index of a region in the whole tensor. That of a box gives a view."""
    if all(len(runs) == 1 for runs in region):
        return box_index([runs[0] for runs in region])
    return np.ix_(*map(run_indices, region))


def cut_out(tensor: NDArray[Any], region: Region) -> NDArray[Any]:
    """Return a copy of a region of the whole tensor, in C order."""
    for dim, runs in enumerate(region):
        parts = [tensor[(*[slice(None)] * dim, slice(*run))] for run in runs or [(0, 0)]]
        tensor = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=dim)
    return np.array(tensor, order="C")
