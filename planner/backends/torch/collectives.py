"""Which steps are torch's own collectives, and how each is called. NCCL has all of these calls."""

from __future__ import annotations

from typing import Any

import numpy as np

from planner.backends.torch.arrays import Tensor, as_bytes
from planner.extras import load
from planner.program.instructions import Call, Style

_OPS = {"sum": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN", "any": "MAX", "all": "MIN"}
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = ("bool", "int8", "uint8", "int32", "int64")  # those that both gloo and NCCL reduce


def can_reduce(op: str, dtype: np.dtype[Any]) -> bool:
    """Tell whether the libraries have a reduction."""
    if dtype.kind == "c":
        return op in ("sum", "avg")
    if dtype.kind == "b" or op in ("any", "all"):
        return dtype.kind == "b" and op in ("any", "all", "max", "min")
    return dtype.name in _FLOATS + _INTEGERS


def can_reduce_keeping_nans(op: str, dtype: np.dtype[Any]) -> bool:
    """The same, but for the max and min of floats, in which a library may drop a NaN."""
    return can_reduce(op, dtype) and not (op in ("max", "min") and dtype.name in _FLOATS)


def torch_style(library: str | None, wanted: Style) -> Style:
    """Return `wanted` as far as a library allows. Without one for collectives, ranks only send."""
    if library is None:
        return Style()
    # gloo's reduce-scatter is a whole all-reduce: twice the bytes of an all-to-all and a local sum.
    return wanted._replace(least_group=2, dense=True, library_scatters=library != "gloo")


def call_collective(call: Call, send: Tensor, receive: Tensor, group: Any, library: str) -> None:
    """Make one call. What is not reduced travels as bytes, as NCCL lacks int16, among others."""
    dist, size = load("torch.distributed"), send.itemsize
    if call.kind == "all_to_all":
        assert call.sent is not None and call.received is not None
        splits = [[n * size for n in slots.counts] for slots in (call.received, call.sent)]
        dist.all_to_all_single(as_bytes(receive), as_bytes(send), *splits, group=group)
    elif call.kind == "all_gather" and library == "gloo" and len(call.ranks) == 2:
        _swap(as_bytes(send), as_bytes(receive), group, call.in_place)
    elif call.kind == "all_gather":
        all_gather(as_bytes(receive), as_bytes(send), group)
    else:
        op = getattr(dist.ReduceOp, _OPS[call.op or ""])
        if call.kind == "all_reduce":
            dist.all_reduce(_as_numbers(receive), op, group=group)
        else:
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            scatter(_as_numbers(receive), _as_numbers(send), op, group=group)


def all_gather(receive: Tensor, send: Tensor, group: Any) -> None:
    """Gather flat tensors of one size, under whichever name this torch has for that."""
    dist = load("torch.distributed")
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(receive, send, group=group)


def _swap(send: Tensor, receive: Tensor, group: Any, in_place: bool) -> None:
    """Gather between two ranks. gloo's own gather would fill a new buffer, and copy from that."""
    me, halves = group.rank(), receive.chunk(2)
    splits = [len(send), 0] if me else [0, len(send)]
    dist = load("torch.distributed")
    work = dist.all_to_all_single(halves[1 - me], send, splits, splits, group=group, async_op=True)
    if not in_place:
        halves[me].copy_(send)
    work.wait()


def _as_numbers(flat: Tensor) -> Tensor:
    """View bools as bytes, and complex numbers as pairs of real ones."""
    torch = load("torch")
    if flat.dtype == torch.bool:
        return as_bytes(flat)
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
