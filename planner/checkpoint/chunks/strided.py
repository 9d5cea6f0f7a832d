"""Read a part of an array that lies in a file at any strides, touching only the bytes of that part.

The part is read a window at a time. A window is a box whose stretch of the file fits in a buffer.
The buffer mirrors that stretch, so numpy can view it with the file's own strides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from placements.regions import Stretch, box_shape, run_indices
from planner.checkpoint.chunks.slabs import Array, Slab, copy_spans

# Strides may repeat elements, as torch's `expand` does. This limits the bytes made that way.
MAX_REPEATED_BYTES = 2**30


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements there are from an array's first to its last, with both."""
    return 1 + sum([(length - 1) * stride for length, stride in zip(shape, strides)])


def read_spans(
    read: Callable[[int, Array], None],
    strides: Sequence[int],
    spans: list[list[Stretch]],
    out: Array,
    buffer: Array,
    gap: int,
) -> None:
    """Copy spans of a stored array to `out`. Gaps of under `gap` bytes are read through.

    `read(offset, into)` fills a buffer from a byte offset in the array. `strides` count elements.
    """
    steps = [stride * out.itemsize for stride in strides]
    hull = tuple([(on_dim[0][0], on_dim[-1][0] + on_dim[-1][2]) for on_dim in spans])
    for window in _windows(hull, strides, buffer.size // out.itemsize):
        if all(needed := _clipped(spans, window)):
            corner = sum([low * step for (low, _), step in zip(window, steps)])
            for start, stop in _byte_ranges(needed, steps, out.itemsize, gap):
                read(corner + start, buffer[start:stop])
            copy_spans(out, np.ndarray(box_shape(window), out.dtype, buffer, 0, steps), needed)


def _windows(box: Slab, strides: Sequence[int], most: int) -> Iterator[Slab]:
    """Cut a box, along its dims of the largest strides, until each part spans `most` elements.

    >>> list(_windows(((0, 4), (1, 3)), (10, 1), 12))
    [((0, 2), (1, 3)), ((2, 4), (1, 3))]
    """
    shape = box_shape(box)
    if (spanned := extent(shape, strides)) <= most:
        yield box
        return
    dim = max([d for d, length in enumerate(shape) if length > 1], key=strides.__getitem__)
    within = spanned - (shape[dim] - 1) * strides[dim]
    step = max((most - within) // strides[dim] + 1, 1)
    for low in range(*box[dim], step):
        run = low, min(low + step, box[dim][1])
        yield from _windows((*box[:dim], run, *box[dim + 1 :]), strides, most)


def _clipped(spans: list[list[Stretch]], window: Slab) -> list[list[Stretch]]:
    """Return the parts of spans that are in a window, counted from its corner."""
    found: list[list[Stretch]] = []
    for on_dim, (low, high) in zip(spans, window):
        found.append([])
        for at, to, length in on_dim:
            start, stop = max(at, low), min(at + length, high)
            if start < stop:
                found[-1].append((start - low, to + start - at, stop - start))
    return found


def _byte_ranges(
    spans: list[list[Stretch]], steps: list[int], itemsize: int, gap: int
) -> Iterator[tuple[int, int]]:
    """Yield the [start, stop) bytes that hold some spans of an array with these byte strides.

    >>> list(_byte_ranges([[(0, 0, 2)], [(1, 0, 2)]], [40, 4], 4, 8))
    [(4, 12), (44, 52)]
    """
    starts, stops = np.array([0]), np.array([itemsize])
    for dim in sorted(range(len(steps)), key=steps.__getitem__):
        runs, step = tuple([(at, at + length) for at, _, length in spans[dim]]), steps[dim]
        if len(starts) == 1 and step - (stops[0] - starts[0]) < gap:  # neighbours join up
            first, last = np.array(runs).T
            starts, stops = starts + first * step, stops + (last - 1) * step
        else:
            moves = run_indices(runs) * step
            starts, stops = np.add.outer(moves, starts).ravel(), np.add.outer(moves, stops).ravel()
    order = np.argsort(starts, kind="stable")
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    breaks = starts[1:] - stops[:-1] >= gap
    yield from zip(
        starts[np.append(True, breaks)].tolist(), stops[np.append(breaks, True)].tolist()
    )
