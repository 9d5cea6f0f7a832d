"""Tensors of any device as a program's memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from planner.backends.interpreter import SCRATCH
from planner.backends.numpy_arrays import overlaps_itself
from planner.backends.torch.values import overflows
from planner.backends.transport import Memory, Viewer
from planner.errors import PlanError
from planner.extras import load
from planner.program.instructions import Copy, Sizes, View
from planner.program.jobs import Port
from planner.program.views import row_major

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


def as_bytes(flat: Tensor) -> Tensor:
    """View a flat, contiguous tensor as bytes. One of a single element may have any stride."""
    if flat.stride() != (1,):
        flat = flat.as_strided(flat.shape, (1,))
    return flat.view(load("torch").uint8)


class TorchArrays:
    """The `Arrays` of torch. New tensors go beside the run's others, or else on `device`.

    `check_device` refuses a device that the transport cannot send from. It is None for a transport
    that stages its messages, whose tensors may each be on any device.
    """

    def __init__(self, device: Any, check_device: Callable[[Any], None] | None) -> None:
        self._torch, self._device, self._check_device = load("torch"), device, check_device

    def source(self, port: Port, array: Tensor, like: Tensor) -> Tensor:
        if type(array).__name__ == "AsyncCollectiveTensor":  # what DTensor's collectives return
            array = array.wait()
        shard = self._checked(port, array, like, "shard")
        return (shard.detach() if shard.requires_grad else shard).resolve_conj().resolve_neg()

    def target(self, port: Port, array: Tensor, source: Tensor, like: Tensor) -> Tensor:
        out = self._checked(port, array, like, "out")
        if out.requires_grad:
            fault = "requires grad; pass out.detach()"
        elif out.is_inference() and not self._torch.is_inference_mode_enabled():
            fault = "is an inference tensor, which only inference mode may write"
        elif out.is_conj() or out.is_neg():
            fault = "is a conjugate or negative view; pass a plain tensor"
        elif not out.is_contiguous() and overlaps_itself(tuple(out.shape), out.stride(), 1):
            fault = "has elements that share memory, as after expand(); pass a plain tensor"
        elif source is not None and overlap(source, out):
            fault = "overlaps its shard in memory; pass a separate tensor"
        else:
            return out
        raise PlanError(f"rank {port.rank}'s out {fault}")

    def _checked(self, port: Port, tensor: Tensor, like: Tensor, what: str) -> Tensor:
        torch, dtype = self._torch, torch_dtype(port.buffer.dtype)
        if not isinstance(tensor, torch.Tensor):
            found = "None" if tensor is None else f"a {type(tensor).__name__}"
        elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            found = f"a {type(tensor).__name__} (for a DTensor, pass its to_local())"
        elif tensor.layout != torch.strided or tensor.is_nested:
            found = "a sparse or nested one"
        elif tensor.shape != port.shape or tensor.dtype != dtype:
            found = f"{tensor.dtype}{list(tensor.shape)}"
        elif self._check_device is None:
            return tensor
        elif like is not None and tensor.device != like.device:
            raise PlanError(
                f"rank {port.rank}'s {what} is on {tensor.device}, and its other tensors on "
                f"{like.device}; they need one device"
            )
        else:
            self._check_device(tensor.device)
            return tensor
        raise PlanError(
            f"rank {port.rank}'s {what} must be a plain tensor of {dtype}{list(port.shape)}, "
            f"not {found}"
        )

    def plain_memory(self, ports: tuple[Port, Port], shard: Any, out: Any) -> None:
        """torch's own calls take far longer than a shortcut could save."""

    def empty(self, port: Port, order: str, like: Tensor) -> Tensor:
        shape, device = port.shape, self._device if like is None else like.device
        strides = row_major(shape, 1) if order == "C" else row_major(shape[::-1], 1)[::-1]
        dtype = torch_dtype(port.buffer.dtype)
        return self._torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def memory_of(self, array: Tensor) -> tuple[Tensor, Sizes | None]:
        if array.is_contiguous():
            return array, None
        return array, tuple([stride * array.itemsize for stride in array.stride()])

    def scratch(self, nbytes: int, like: Tensor, spare: int) -> Tensor:
        """Its length is a multiple of 16, so that it can be viewed as any dtype."""
        return like.new_empty(nbytes + -nbytes % 16 or 16, dtype=self._torch.uint8)

    def viewer(self, view: View) -> Viewer:
        (name, dtype), _, shape, _ = view
        size, typed = dtype.itemsize, torch_dtype(dtype)
        strides = [stride // size for stride in view.strides]
        if name == SCRATCH:
            return lambda memory, at: (
                memory[name].view(typed).as_strided(shape, strides, at // size)
            )
        return lambda memory, at: (tensor := memory[name]).as_strided(
            shape, strides, tensor.storage_offset() + at // size
        )

    def bytes_viewer(self, view: View) -> Viewer:
        """NCCL lacks int16, among others, so messages are bytes."""
        typed, byte = self.viewer(view), self._torch.uint8
        return lambda memory, at: typed(memory, at).view(byte)

    def copier(self, copy: Copy) -> Callable[[Memory, int, int], None]:
        out, source = map(self.viewer, copy)

        def run(memory: Memory, to: int, at: int) -> None:
            out(memory, to).copy_(source(memory, at))

        return run

    def overflows(self, array: Tensor, dtype: np.dtype[Any]) -> bool:
        return overflows(array, torch_dtype(dtype))

    def fill(self, out: Tensor, value: complex) -> None:
        out.fill_(value)

    def reduce(
        self, out: Tensor, operands: list[Tensor], op: str, divisor: int, wide: Tensor
    ) -> None:
        if not out.ndim:
            out, *operands = [tensor.view(1) for tensor in (out, *operands)]
        _reduce(out, operands, op, divisor, wide)


def overlap(a: Tensor, b: Tensor) -> bool:
    """Tell whether the address ranges of two tensors meet."""
    if a.is_meta or not (a.numel() and b.numel()):
        return False
    return bool(a.data_ptr() < _end(b) and b.data_ptr() < _end(a))


def _end(tensor: Tensor) -> Any:
    """Return the address that follows a tensor's last element."""
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    last = sum(stride * (length - 1) for stride, length in zip(tensor.stride(), tensor.shape))
    return tensor.data_ptr() + tensor.itemsize * (last + 1)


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
