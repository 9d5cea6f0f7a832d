"""Flat buffers, in which ZeRO and FSDP1 keep many parameters end to end, cut into equal shares.

The readers and the writers of those trainers' files both go by the arithmetic here.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from placements.regions import Shape
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.chunks.table import in_c_order
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.formats.tensorfile import data_size
from planner.checkpoint.formats.unpickling.torch_file import TorchFile


class Flat(NamedTuple):
    """Consecutive elements in a file."""

    file: int
    offset: int
    code: str
    length: int


class ZeroGroup(NamedTuple):
    """ZeRO's stages 1 and 2: a group's parameters end to end, with `gaps` elements after each."""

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
        """How many elements each rank has. The buffer is padded to make that even."""
        return -(-self.used // (2 * self.ranks)) * 2

    def padding(self, rank: int) -> int:
        """Return how much of a rank's share is past the last parameter."""
        return min(max((rank + 1) * self.share - self.used, 0), self.share)


def share_of(shapes: Iterable[Shape], ranks: int) -> int:
    """Return how many elements each rank has of tensors that lie end to end, with any padding.

    ZeRO's stage 3 cuts each parameter by itself, and FSDP1 all those of a module together.

    >>> share_of([(2, 3), (4,)], 4)
    3
    """
    return -(-sum(map(math.prod, shapes)) // ranks)


def flat_buffer(file: int, saved: TorchFile, value: Any, name: str) -> Flat:
    """Return where a tensor is whose elements must be consecutive."""
    view = saved.view(value, name)
    if 0 not in view.shape and not in_c_order(view.shape, view.strides):
        raise CheckpointError(f"{tensor_named(name)} in {saved.what} is not a flat buffer")
    return Flat(file, view.offset, view.code, math.prod(view.shape))


def add_part(contents: Contents, name: str, flat: Flat, at: int, first: int, size: int) -> None:
    """Note that `size` elements of a buffer, from `at` on, are a tensor's from `first` on."""
    if size > 0:
        offset = flat.offset + data_size(flat.code, (at,))
        contents.add_stretch(name, flat.file, offset, first, size)
