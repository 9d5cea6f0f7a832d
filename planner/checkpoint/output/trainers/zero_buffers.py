"""Where DeepSpeed puts each parameter in ZeRO's flat buffers, on a given number of ranks.

formats/deepspeed_buffers.py has a picture of both ways to cut. It reads the order from the files.
A writer has to work the order out, since two settings make it depend on the number of ranks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from planner.checkpoint.formats.tensorfile import Shape


class Group(NamedTuple):
    """Stages 1 and 2: a group's parameters end to end, with `gaps` elements after each."""

    shapes: dict[str, Shape]
    gaps: list[int]
    ranks: int

    def starts(self) -> Iterator[tuple[str, int]]:
        """Yield each parameter with its place in the whole buffer."""
        at = 0
        for (name, shape), gap in zip(self.shapes.items(), self.gaps):
            yield name, at
            at += math.prod(shape) + gap

    @property
    def used(self) -> int:
        """The buffer's length before it is padded."""
        return sum(map(math.prod, self.shapes.values())) + sum(self.gaps)

    @property
    def share(self) -> int:
        """How many elements each rank has, which is even."""
        return -(-self.used // (2 * self.ranks)) * 2

    def padding(self, rank: int) -> int:
        """Return how much of a rank's share is past the last parameter."""
        return min(max((rank + 1) * self.share - self.used, 0), self.share)


def round_robin(count: int, ranks: int) -> list[int]:
    """Return the order that `round_robin_gradients` gives to a group's parameters.

    >>> round_robin(7, 3)
    [0, 3, 6, 1, 4, 2, 5]
    """
    return sorted(range(count), key=lambda number: number % ranks)


def aligned_gaps(shapes: Sequence[Shape], multiple: int) -> list[int]:
    """Return the gaps of `parameter_alignment`, which starts each parameter at such a multiple.

    >>> aligned_gaps([(3,), (2, 4), (5,)], 4)
    [1, 0, 0]
    """
    return [-math.prod(shape) % multiple for shape in shapes[:-1]] + [0]


def share_of(shape: Shape, ranks: int) -> int:
    """Stage 3: return how many elements of a parameter each rank has, with any padding."""
    return -(-math.prod(shape) // ranks)


def sub_groups(
    shapes: Mapping[str, Shape], dtypes: Mapping[str, str], ranks: int, size: int
) -> list[dict[str, Shape]]:
    """Stage 3: split a group into buffers. One ends when a rank has `size` elements of it.

    >>> sub_groups({"a": (8,), "b": (8,), "c": (2,)}, {}, 2, 5)
    [{'a': (8,), 'b': (8,)}, {'c': (2,)}]
    """
    found: list[dict[str, Shape]] = []
    held, dtype = 0, None
    for name, shape in shapes.items():
        if not found or held >= size or dtypes.get(name) != dtype:
            found.append({})
            held, dtype = 0, dtypes.get(name)
        found[-1][name] = shape
        held += share_of(shape, ranks)
    return found
