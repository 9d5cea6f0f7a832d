"""Test data that each rank can make and check alone, so that none holds the whole tensor."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from placements import Layout
from planner.backends.numpy_arrays import Array
from planner.plan.value import Plan
from planner.verify import addend_shape, are_close, largest_addend, reduced, rounding_error

_AT_ONCE = 2**17  # elements, over all addends


def _mixed(keys: Array) -> Array:
    """Return 16 scrambled bits for each key, so that data in a wrong place looks wrong."""
    keys = keys * np.uint64(0x9E3779B97F4A7C15)
    keys ^= keys >> np.uint64(31)
    keys *= np.uint64(0xD1342543DE82EF95)
    return (keys >> np.uint64(48)).astype(np.int32)


def _addend(layout: Layout, rank: int) -> int:
    """Return the row-major number of a rank's addend."""
    number, coords = 0, layout.mesh.coords(rank)
    for axis in layout.partial_status:
        number = number * layout.mesh.shape[axis] + coords[axis]
    return number


def _slabs(layout: Layout, rank: int, length: int) -> Iterator[tuple[slice, Array]]:
    """Yield parts of a rank's flattened shard, each with its elements' numbers in the tensor."""
    owned, shape = layout.owned(rank), layout.local_shape(rank)
    size = math.prod(shape)
    starts = [np.cumsum([0] + [stop - start for start, stop in runs])[:-1] for runs in owned]
    shifts = [np.array([run[0] for run in runs]) - at for runs, at in zip(owned, starts)]
    for first in range(0, size, length):
        rest = np.arange(first, min(size, first + length))
        numbers, stride = np.zeros(len(rest), np.uint64), 1
        for dim in reversed(range(layout.ndim)):
            rest, stored = np.divmod(rest, shape[dim])
            run = 0 if len(starts[dim]) == 1 else starts[dim].searchsorted(stored, "right") - 1
            numbers += (stored + shifts[dim][run]).astype(np.uint64) * np.uint64(stride)
            stride *= layout.shape[dim]
        yield slice(first, first + length), numbers


class Pattern:
    """Small whole numbers that depend on the element and the addend, for a plan's source."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._ops = plan, set(plan.src.partial_status.values())
        self._addends = math.prod(addend_shape(plan.src))
        self._high = largest_addend(plan.src.dtype)

    def _values(self, numbers: Array, addend: Any) -> Array:
        bits, dtype = _mixed(numbers * np.uint64(self._addends) + addend), self._plan.src.dtype
        values: Any
        if dtype.kind == "b":
            values = (bits % (self._addends + 1) == 0) ^ bool(self._ops & {"all", "min", "prod"})
        elif "prod" in self._ops:
            values = bits % 2 * 2 - 1
        elif self._ops:
            values = bits % (2 * self._high + 1) - self._high
        else:
            values = bits % 127 + 1
        return np.asarray(values).astype(dtype)

    def shard(self, rank: int) -> Array | None:
        """Return a rank's source shard."""
        src = self._plan.src
        if rank not in src.mesh:
            return None
        shard = np.empty(src.local_shape(rank), src.dtype)
        for part, numbers in _slabs(src, rank, _AT_ONCE):
            shard.reshape(-1)[part] = self._values(numbers, np.uint64(_addend(src, rank)))
        return shard

    def fault(self, comm: Any, result: Array | None) -> str | None:
        """Say on every rank what is wrong with the results, if anything is. This is collective."""
        dst, rank = self._plan.dst, comm.Get_rank()
        first, block = rank, None  # the holders of one array's addends check it together
        if rank in dst.mesh:
            coords = dst.mesh.coords(rank)
            origin = tuple(0 if a in dst.partial_status else c for a, c in enumerate(coords))
            first = int(dst.mesh.mesh[origin])
            block = tuple(c for c, p in zip(coords, dst.placements) if not p.is_replicated())
        holders = comm.Split(first, 0 if block is None else _addend(dst, rank))
        right, bits = True, None
        if result is not None:
            right = self._matches(holders, rank, result.reshape(-1))
            padded = result.dtype.char in "gG"  # a long double's spare bytes may hold anything
            bits = hashlib.sha256(b"" if padded else result.ravel().view(np.uint8).data).digest()
        holders.Free()
        seen: dict[Any, tuple[int, bytes]] = {}
        findings = comm.allgather((right, block, bits))
        for other, (right, block, bits) in enumerate(findings):
            if not right:
                return f"rank {other}'s values differ from those of the tensor"
            if bits is not None and (twin := seen.setdefault(block, (other, bits)))[1] != bits:
                return f"rank {other} differs from its replica, rank {twin[0]}"
        return None

    def _matches(self, holders: Any, rank: int, flat: Array) -> bool:
        src, dst = self._plan.src, self._plan.dst
        addends = np.arange(self._addends, dtype=np.uint64).reshape((*addend_shape(src), 1))
        length, right = max(1, _AT_ONCE // max(self._addends, holders.Get_size())), True
        for part, numbers in _slabs(dst, rank, length):
            pieces = holders.gather(flat[part]) if dst.partial_status else [flat[part]]
            if pieces is not None:
                found = reduced(dst, np.stack(pieces).reshape((*addend_shape(dst), -1)))
                wanted = reduced(src, self._values(numbers, addends))
                allowed = rounding_error(src, len(self._plan.steps), wanted)
                right &= are_close(found, wanted, allowed)
        return right
