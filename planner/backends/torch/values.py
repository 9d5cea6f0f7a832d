"""Questions about a tensor's values, answered in little memory on any device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import xxhash

from planner.extras import load

Tensor = Any

_SLAB_ELEMENTS = 2**20


def checksum(tensor: Tensor, dtype: Any = None) -> bytes:
    """Return 8 bytes that depend on the elements' bits in row-major order, after any cast."""
    digest, byte = xxhash.xxh3_64(), load("torch").uint8
    for slab in _slabs(tensor.detach()):
        flat = slab.new_empty(slab.numel(), dtype=dtype, device="cpu")
        flat.view(slab.shape).copy_(slab)
        digest.update(flat.view(byte).numpy())
    return digest.digest()


def varies(tensor: Tensor, own_checksum: bytes) -> bool:
    """Tell whether a tensor has two elements that differ, given its checksum."""
    first = tensor[(slice(1),) * tensor.ndim]
    return own_checksum != checksum(first.expand_as(tensor))


def overflows(tensor: Tensor, dtype: Any) -> bool:
    """Tell whether a cast to the float type `dtype` would make a finite element infinite."""
    if tensor.is_meta or not tensor.numel():
        return False
    limit = load("torch").finfo(dtype).max
    # aminmax would copy all of a tensor that has gaps.
    for part in [tensor] if tensor.is_contiguous() else _slabs(tensor):
        low, high = part.aminmax()
        if -limit <= low.item() and high.item() <= limit:
            continue
        # The extreme may be a NaN, be infinite already, or round down to the limit.
        if any((slab.to(dtype).isinf() & slab.isfinite()).any() for slab in _slabs(part)):
            return True
    return False


def _slabs(tensor: Tensor) -> Iterator[Tensor]:
    """Yield small views that make up a tensor, in row-major order."""
    if tensor.numel() > _SLAB_ELEMENTS:
        for part in tensor.chunk(2) if len(tensor) > 1 else [tensor[0]]:
            yield from _slabs(part)
    elif tensor.numel():
        yield tensor
