"""The local half of a rank's program, on torch tensors of any device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from planner.backends.program import Communicate, Copy, Fill, Reduce, Reshape, Round, View
from planner.cost.scratch import Buffer
from planner.errors import PlanError
from planner.extras import load

Tensor = Any

_FUNCTIONS = {
    "sum": "add",
    "avg": "add",
    "max": "maximum",
    "min": "minimum",
    "prod": "mul",
    "any": "logical_or",
    "all": "logical_and",
}


@cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    """Return torch's name for a layout's dtype."""
    torch = load("torch")
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise PlanError(f"torch has no dtype {dtype.name}")
    return found


@cache
def _signed(dtype: Any) -> Any:
    """Return the signed twin of an unsigned type for which torch has no arithmetic, or None."""
    torch = load("torch")
    twins = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
    return twins.get(dtype)


def resolve(view: View, buffers: list[Tensor]) -> Tensor:
    """Return the tensor that a view names. Unlike `reshape`, `view` can never copy."""
    tensor = buffers[view.buffer]
    for move in view.path:
        tensor = tensor.view(move.shape) if isinstance(move, Reshape) else tensor[move]
    return tensor


def run_local(
    rounds: Iterable[Round], source: Tensor | None, target: Tensor | None
) -> Iterator[tuple[list[tuple[int, Tensor]], list[tuple[int, Tensor]]]]:
    """Do the local instructions, and yield each batch of (sends, receives) for the caller to move.

    Scratch lives for one run. torch's allocator caches it, and knows which stream used it.
    """
    like: Tensor = source if target is None else target
    buffers: list[Tensor] = [t if t is None or t.ndim else t.view(1) for t in (source, target)]
    buffers += [None] * (len(Buffer) - 2)
    for instructions, scratch in rounds:
        for buffer, elements in scratch.items():
            if buffers[buffer] is None or len(buffers[buffer]) < elements:
                buffers[buffer] = None  # free the old one first
                dtype = load("torch").float32 if buffer == Buffer.WIDE else like.dtype
                buffers[buffer] = like.new_empty(elements, dtype=dtype)
        for instruction in instructions:
            match instruction:
                case Copy(out, operand):
                    resolve(out, buffers).copy_(resolve(operand, buffers))
                case Fill(out, value):
                    resolve(out, buffers).fill_(value)
                case Reduce(out, operands, op, divisor, wide):
                    _reduce(
                        resolve(out, buffers),
                        [resolve(operand, buffers) for operand in operands],
                        op,
                        divisor,
                        None if wide is None else resolve(wide, buffers),
                    )
                case Communicate(_, sends, receives):
                    yield (
                        [(peer, resolve(view, buffers)) for peer, view in sends],
                        [(peer, resolve(view, buffers)) for peer, view in receives],
                    )


def _reduce(out: Tensor, operands: list[Tensor], op: str, divisor: int, wide: Tensor) -> None:
    combine = getattr(load("torch"), _FUNCTIONS[op])
    # torch itself does one operation on 16-bit floats in float32, and rounds once.
    if wide is not None and (out.itemsize, len(operands), divisor) != (2, 2, 1):
        _reduce_wide(out, operands, combine, divisor, wide.view(-1))
        return
    if (signed := _signed(out.dtype)) is not None:
        out, *operands = [tensor.view(signed) for tensor in (out, *operands)]
        if op in ("max", "min"):
            combine = _on_unsigned(combine, load("torch").iinfo(signed).min)
    total = operands[0]
    for operand in operands[1:]:
        total = combine(total, operand, out=out)
    _divide(total, divisor, out)


def _on_unsigned(combine: Any, sign: int) -> Any:
    """Make a comparison of signed integers order their bits as unsigned ones."""
    return lambda a, b, out: combine(a ^ sign, b ^ sign, out=out).bitwise_xor_(sign)


def _divide(total: Tensor, divisor: int, out: Tensor) -> None:
    if divisor > 1:
        # Given a Python number, a GPU multiplies by its inverse, which rounds differently.
        load("torch").div(total, out.new_full((), divisor), out=out)


def _reduce_wide(
    out: Tensor, operands: list[Tensor], combine: Any, divisor: int, wide: Tensor
) -> None:
    """Accumulate in one half of `wide` and cast each operand in the other, part by part.

    Left to cast the operands, torch would allocate for it, and refuse float8.
    """
    if not out.numel():
        return
    if len(wide) < 2:
        wide = wide.new_empty(2)
    dim = max(range(out.ndim), key=out.size)
    length = max(1, out.size(dim) // 2)
    for part, first, *others in zip(*[tensor.split(length, dim) for tensor in (out, *operands)]):
        total, cast = wide[: 2 * part.numel()].view(2, *part.shape)
        total.copy_(first)
        for other in others:
            combine(total, cast.copy_(other), out=total)
        _divide(total, divisor, total)
        part.copy_(total)
