"""An array that is described as parts of other arrays, and is not made until an op needs it.

Slices, pads, joins and updates only rearrange elements, so a chain of them is one list of patches.
`roll(x, 1)` of 8 rows is `concatenate([x[7:], x[:7]])`. Neither slice is ever made:

    patch    box      offset    so that
    x        0 to 1   7         result[0] = x[7]
    x        1 to 8   -1        result[i] = x[i - 1]

A graph cuts dims evenly, so a length such as that of `x[1:-1]` is stored in a longer *frame*, with
the true elements in its middle and anything at all around them. That is a patchwork too.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from placements.regions import Shape
from planner.graph.description import Value

Box = tuple[range, ...]


class Patch(NamedTuple):
    """In `box`, the element at index i is the source's at i + offset. A scalar fills its box."""

    source: Value
    box: Box
    offsets: tuple[int, ...]


class Patchwork(NamedTuple):
    """Later patches lie on top of earlier ones."""

    shape: Shape
    patches: tuple[Patch, ...]
    frame: Shape  # the shape in which it is best stored
    ranks: Shape  # how many ranks may cut each dim
    eqn: Any  # the equation whose result it is


Traced = Value | Patchwork  # what a variable of a jaxpr stands for


def margin(length: int, frame: int) -> int:
    """Return where the true elements begin in a frame.

    In the middle, `x[1:-1]` lies on the same ranks as those elements of x do, and costs nothing.
    """
    return (frame - length) // 2


def overlap(first: range, second: range) -> range:
    """Return the indices that two ranges share."""
    return range(max(first.start, second.start), min(first.stop, second.stop))


def covers(outer: range, inner: range) -> bool:
    """Tell whether one range has all the indices of another."""
    return outer.start <= inner.start and inner.stop <= outer.stop


def shifted(indices: range, by: int) -> range:
    """Return a range with a number added to each index."""
    return range(indices.start + by, indices.stop + by)


def framed(value: Value, shape: Shape) -> Patch:
    """Return the patch of an array of some true shape, which a value holds in its middle."""
    return Patch(value, tuple(map(range, shape)), tuple(map(margin, shape, value.shape)))


def moved(patches: Iterable[Patch], by: Sequence[int], shape: Shape) -> list[Patch]:
    """Shift patches within an array of some shape, and drop what then lies outside it."""
    found = []
    for source, box, offsets in patches:
        box = tuple(overlap(shifted(own, n), range(end)) for own, n, end in zip(box, by, shape))
        if all(box):
            found.append(Patch(source, box, tuple(own - n for own, n in zip(offsets, by))))
    return found


def visible(patches: Sequence[Patch]) -> tuple[Patch, ...]:
    """Drop the patches that a later one hides."""
    return tuple(
        patch
        for at, patch in enumerate(patches)
        if not any(all(map(covers, later.box, patch.box)) for later in patches[at + 1 :])
    )


def joined(patches: Sequence[Patch]) -> list[Patch]:
    """Make one patch of two that continue each other, if need be around the end of their source.

    The two patches of a roll become one, whose indices are taken modulo the source's length. The
    last rank then sends to the first in the same step in which the others send to their neighbours.
    """
    found: list[Patch] = []
    for patch in patches:
        while found and (both := _continued(found[-1], patch)):
            patch = both
            found.pop()
        found.append(patch)
    return found


def _continued(first: Patch, second: Patch) -> Patch | None:
    if first.source is not second.source or not first.source.shape:
        return None
    differ = [dim for dim, own in enumerate(first.box) if own != second.box[dim]]
    pairs = zip(first.offsets, second.offsets, first.source.shape)
    if len(differ) != 1 or any((a - b) % length for a, b, length in pairs):
        return None
    (dim,) = differ
    if first.box[dim].stop != second.box[dim].start:
        return None
    both = range(first.box[dim].start, second.box[dim].stop)
    return first._replace(box=(*first.box[:dim], both, *first.box[dim + 1 :]))
