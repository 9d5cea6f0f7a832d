"""Paddle's tensors as a program's memory.

A program works on numpy views of the tensors' own bytes, so nothing is converted, every dtype has
all its ops, and sums have the emulator's bits. A tensor on an accelerator has a copy on the host
stand in for it.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from planner.backends.numpy_arrays import Array, NumpyArrays, bytes_at
from planner.errors import PlanError
from planner.extras import load
from planner.program.instructions import Sizes
from planner.program.jobs import Port

Tensor = Any


@cache
def paddle_dtype(dtype: np.dtype[Any]) -> Any:
    """Return Paddle's name for a layout's dtype."""
    paddle = load("paddle")
    found = getattr(paddle, dtype.name, None)
    if not isinstance(found, paddle.dtype):
        raise PlanError(f"Paddle has no dtype {dtype.name}")
    return found


def is_on_host(tensor: Tensor) -> bool:
    """Tell whether numpy can reach a tensor's memory."""
    return bool(tensor.place.is_cpu_place())


class CallTensors:
    """The tensors of one call."""

    def __init__(self) -> None:
        self.place: Any = None  # of its sources, and so of its new results
        self.views: dict[int, Array] = {}  # of its new results, by their id
        self.held: list[Tensor] = []  # a view does not keep its tensor alive
        self.stand_ins: list[tuple[Tensor, Tensor]] = []  # (a result, its copy on the host)

    def finish(self) -> None:
        """Copy the results that were made on the host to their device."""
        for tensor, stand_in in self.stand_ins:
            tensor.copy_(stand_in, True)


class PaddleArrays(NumpyArrays):
    """The `Arrays` of Paddle. Whoever uses it sets new `tensors` for each call."""

    def __init__(self) -> None:
        super().__init__()
        self._paddle, self.tensors = load("paddle"), CallTensors()

    def source(self, port: Port, array: Tensor, like: Any) -> Array:
        self._check(port, array, "shard")
        if 0 in port.shape:  # Paddle gives such a tensor no memory, and no place
            return np.empty(port.shape, port.buffer.dtype)
        self.tensors.place = array.place
        return self._view(port, array if is_on_host(array) else array.cpu())

    def target(self, port: Port, array: Tensor, source: Array | None, like: Any) -> Array:
        self._check(port, array, "out")
        if not array.stop_gradient:
            raise PlanError(f"rank {port.rank}'s out needs a gradient; pass out.detach()")
        view = super().target(port, self._written(port, array), source, like)
        if view.size:  # so that autograd knows, if it has saved this tensor
            array._bump_inplace_version()  # noqa: SLF001
        return view

    def plain_memory(self, ports: tuple[Port, Port], shard: Any, out: Any) -> None:
        """The shortcut is for numpy's own arrays."""

    def empty(self, port: Port, order: str, like: Any) -> Tensor:
        shape = list(port.shape if order == "C" else port.shape[::-1])
        tensor = self._paddle.empty(
            shape, paddle_dtype(port.buffer.dtype), device=self.tensors.place
        )
        if order == "F" and len(shape) > 1:
            tensor = tensor.transpose(list(reversed(range(len(shape)))))
        self.tensors.views[id(tensor)] = self._written(port, tensor)
        return tensor

    def memory_of(self, array: Any) -> tuple[Array, Sizes | None]:
        return super().memory_of(self.tensors.views.get(id(array), array))

    def _check(self, port: Port, tensor: Tensor, what: str) -> None:
        dtype = paddle_dtype(port.buffer.dtype)
        if not isinstance(tensor, self._paddle.Tensor):
            found = "None" if tensor is None else f"a {type(tensor).__name__}"
        elif tensor.is_dist():
            found = "a distributed one (planner.interop.paddle.reshard moves those)"
        elif not tensor.is_dense():
            found = "a sparse one"
        elif tuple(tensor.shape) != port.shape or tensor.dtype != dtype:
            found = f"{tensor.dtype.name.lower()}{list(tensor.shape)}"
        elif 0 not in port.shape and not tensor._is_initialized():  # noqa: SLF001
            found = "one that has no memory yet"
        else:
            return
        raise PlanError(
            f"rank {port.rank}'s {what} must be a plain Paddle tensor of "
            f"{port.buffer.dtype.name}{list(port.shape)}, not {found}"
        )

    def _written(self, port: Port, tensor: Tensor) -> Array:
        """Return the view through which a result is written."""
        if 0 in port.shape:
            return np.empty(port.shape, port.buffer.dtype)
        if is_on_host(tensor):
            return self._view(port, tensor)
        if not tensor.is_contiguous():
            raise PlanError(f"rank {port.rank}'s result on {tensor.place} must be in C order")
        stand_in = self._paddle.empty(tensor.shape, tensor.dtype, device="cpu")
        self.tensors.stand_ins.append((tensor, stand_in))
        return self._view(port, stand_in)

    def _view(self, port: Port, tensor: Tensor) -> Array:
        self.tensors.held.append(tensor)
        shape, dtype = port.shape, port.buffer.dtype
        strides = [stride * dtype.itemsize for stride in tensor.strides]
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides)]
        below = -sum([reach for reach in reaches if reach < 0])  # a reversed dim starts at its top
        memory = bytes_at(tensor.data_ptr() - below, sum(map(abs, reaches)) + dtype.itemsize)
        return np.ndarray(shape, dtype, memory, below, strides)
