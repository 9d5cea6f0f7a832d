"""Check the arrays that a caller hands over, and find each member's piece in them."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from placements.dtypes import as_dtype
from placements.errors import brief
from placements.regions import Shape
from planner.backends.numpy_arrays import Array, overlap, repeats_memory
from planner.errors import PlanError

DType = np.dtype[Any]
# Where pieces are to go: one array's shape, a list's shapes, or neither for an empty list.
Room = tuple[Shape | None, tuple[Shape, ...] | None]
_CHECKSUM_BATCH = 2**16  # elements
_KEEP_A_COPY = "set x = numpy.array(x) before the call, and read the result from x"


@lru_cache(maxsize=128)
def dtype_name(dtype: DType) -> str:
    """Return the name of a dtype that a Layout would take."""
    if as_dtype(dtype) != dtype:
        raise PlanError(
            f"dtype {dtype.str} is not in this machine's byte order; "
            f"use astype({dtype.newbyteorder('=').name!r})"
        )
    return dtype.name


def array_text(array: Array) -> str:
    """Return text such as float32[2, 3]."""
    return f"{dtype_name(array.dtype)}{list(array.shape)}"


def checksum_of(array: Array) -> int:
    """Return a checksum of an array's values, whatever its order in memory."""
    total = 0
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    part: Any
    for part in np.nditer(array, flags, order="C", buffersize=_CHECKSUM_BATCH):
        if part.dtype.char in "gG":  # long doubles have padding bytes, which hold anything
            with np.errstate(all="ignore"):
                part = part.astype(np.complex128)
        total = zlib.crc32(np.ascontiguousarray(part).view(np.uint8).data, total)
    return total


def readable(value: object, what: str, dtype: DType | None = None) -> Array:
    """Return an argument as a plain array, with no copy and no cast."""
    if not isinstance(value, np.ndarray | np.generic) or hasattr(value, "mask"):
        hint = "; its shard is .local" if hasattr(value, "local") else ""
        raise PlanError(f"{what} must be a plain numpy array, not {type(value).__name__}{hint}")
    dtype_name(value.dtype)
    if dtype is not None and value.dtype != dtype:
        raise PlanError(f"{what} must be {dtype} like the other arrays, not {value.dtype}")
    return np.asarray(value)


def writable(value: object, what: str, dtype: DType | None = None) -> Array:
    """Return an argument as an array in which the caller will see the result."""
    array = readable(value, what, dtype)
    if isinstance(value, np.generic):
        raise PlanError(f"{what} is a scalar, which cannot hold a result; {_KEEP_A_COPY}")
    if not array.flags.writeable:
        raise PlanError(f"{what} is read-only, so it cannot hold a result; {_KEEP_A_COPY}")
    if not array.flags.forc and repeats_memory(array):
        raise PlanError(f"{what} has elements that may share memory; {_KEEP_A_COPY}")
    return array


def _one_each(value: object, count: int, what: str) -> Sequence[object]:
    if not isinstance(value, list | tuple):
        raise PlanError(f"{what} must be a list of arrays or one array, not {brief(value)}")
    if len(value) != count:
        raise PlanError(f"{what} must have {count} arrays, one a rank, and has {len(value)}")
    return value


def pieces_of(value: object, count: int, what: str, like: Array | None = None) -> list[Array]:
    """Return a piece for each rank: a list's arrays, or equal parts of an array's first dim."""
    dtype = None if like is None else like.dtype
    if not isinstance(value, np.ndarray):
        items = _one_each(value, count, what)
        dtype = readable(items[0], f"{what}[0]", dtype).dtype
        return [readable(item, f"{what}[{at}]", dtype) for at, item in enumerate(items)]
    array = readable(value, what, dtype)
    if like is not None and array.shape == (count, *like.shape):
        return [array[at, ...] for at in range(count)]
    if not array.ndim:
        raise PlanError(f"{what} has no dims to cut; pass a list of {count} arrays, one a rank")
    if len(array) % count:
        raise PlanError(
            f"the first dim of {what}, {array_text(array)}, must divide among {count} ranks; "
            "for unequal pieces pass a list, such as numpy.array_split gives, and give each "
            "piece an output of its own shape"
        )
    step = len(array) // count
    return [array[at * step : (at + 1) * step] for at in range(count)]


class Destination:
    """Where one piece from each rank goes: an array, a list of arrays, or an empty list."""

    def __init__(self, value: object, count: int, what: str, dtype: DType) -> None:
        self._dtype = dtype
        self._empty: list[Array] = []
        self.arrays: list[Array] = []
        self.room: Room = (None, None)
        if isinstance(value, np.ndarray):
            self.arrays = [writable(value, what, dtype)]
            self.room = (value.shape, None)
        elif isinstance(value, list) and not value:
            self._empty = value
        else:
            items = enumerate(_one_each(value, count, what))
            self.arrays = [writable(item, f"{what}[{at}]", dtype) for at, item in items]
            self.room = (None, tuple([array.shape for array in self.arrays]))
            _check_apart(self.arrays, what)

    def places(self, shapes: Sequence[Shape]) -> list[Array]:
        """Return an array for each piece, given shapes that fit."""
        whole, listed = self.room
        if listed is not None:
            return self.arrays
        if whole is None:
            self._empty[:] = places = [np.empty(shape, self._dtype) for shape in shapes]
            return places
        [array] = self.arrays
        if len(whole) > len(shapes[0]):
            return [array[at, ...] for at in range(len(shapes))]
        ends = itertools.accumulate([shape[0] for shape in shapes], initial=0)
        return [array[start:stop] for start, stop in itertools.pairwise(ends)]


def _check_apart(arrays: Sequence[Array], what: str) -> None:
    reaching: list[tuple[int, int]] = []
    for (low, high), at in sorted((byte_bounds(a), at) for at, a in enumerate(arrays) if a.size):
        reaching = [(end, other) for end, other in reaching if end > low]
        for _, other in reaching:
            if overlap(arrays[at], arrays[other]):
                raise PlanError(
                    f"{what}[{other}] and {what}[{at}] share memory; pass separate arrays or []"
                )
        reaching.append((high, at))


def misfit(room: Room, shapes: Sequence[Shape]) -> str | None:
    """Say why pieces do not fit a destination, or return None if they do."""
    whole, listed = room
    if whole is None:
        if listed is None or listed == tuple(shapes):
            return None
        return f"has room for shapes {brief(list(listed))}, and is sent {brief(list(shapes))}"
    if len(set(shapes)) == 1 and whole == (len(shapes), *shapes[0]):
        return None
    alike = whole and all(shape and shape[1:] == whole[1:] for shape in shapes)
    if alike and sum(shape[0] for shape in shapes) == whole[0]:
        return None
    return (
        f"has an array of shape {whole}, which is not shapes {brief(list(shapes))} "
        "stacked or joined along the first dim"
    )
