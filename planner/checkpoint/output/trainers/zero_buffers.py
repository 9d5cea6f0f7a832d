"""Where DeepSpeed puts each parameter in ZeRO's flat buffers, on a given number of ranks.

formats/deepspeed_buffers.py has a picture of both ways to cut. It reads the order from the files.
A writer has to work the order out, since two settings make it depend on the number of ranks.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from placements.regions import Shape
from planner.checkpoint.formats.flat_buffers import share_of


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
        held += share_of([shape], ranks)
    return found
