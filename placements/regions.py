"""Arithmetic on regions: for each dim, sorted [start, stop) runs of global indices."""

import bisect
import math
from collections.abc import Iterator

from placements.layout import region_shape
from placements.split import Region, Runs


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
