"""What Paddle adds to "check, agree, run": a call's tensors, and a short cut for small ones."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

from planner.backends.interpreter import SCRATCH, Calling
from planner.backends.paddle.arrays import CallTensors, PaddleArrays, Tensor, paddle_dtype
from planner.backends.paddle.channel import PaddleChannel
from planner.backends.part import Part
from planner.backends.replay import actions
from planner.backends.running import Prepared
from planner.backends.transport import Channel
from planner.extras import load
from planner.program.instructions import BYTE

SMALL_BYTES = 2**15  # of a rank's two shards together


class PaddlePrepared(Prepared):
    """Keeps track of each call's tensors. From its second call on, a small plan has a short cut.

    That sends just what `Prepared` does, so one rank may take it while another does not.
    """

    _channel: PaddleChannel | None
    _small: _SmallPlan | None = None

    def __call__(self, local: Any, *, out: Any = None) -> Any:
        if self._small is not None and out is None and self._small.takes(local):
            self._transport.check_open()
            return self._small.run(local)
        arrays = self._part.arrays
        assert isinstance(arrays, PaddleArrays)
        # A custom function may run a plan inside another, whose tensors must then be put back.
        outer, arrays.tensors = arrays.tensors, CallTensors()
        try:
            result = super().__call__(local, out=out)
            arrays.tensors.finish()
        finally:
            arrays.tensors = outer
        if self._small is None and self._channel is not None and self._is_small():
            self._small = _SmallPlan(self._part, self._channel)
        return result

    def _run_custom(self, channel: Channel, calling: Calling) -> None:
        assert self._channel is not None
        self._channel.wire.connect(calling.call.ranks)
        super()._run_custom(channel, calling)

    def _is_small(self) -> bool:
        if self._always_agrees or self._order != "C" or not self._job.can_replay:
            return False
        ports = [port for side in self._part.ports for port in side]
        sizes = [math.prod(port.shape) * port.buffer.dtype.itemsize for port in ports]
        return len(sizes) == 2 and all(sizes) and sum(sizes) <= SMALL_BYTES


class _SmallPlan:
    """A plan that runs on two arrays of its own, by calls that are made ready once.

    To copy a small shard in and out is far quicker than to check and view each call's tensors.
    """

    def __init__(self, part: Part, channel: PaddleChannel) -> None:
        paddle = load("paddle")
        [source], [target] = part.ports
        self._channel, self._tensor_class, self._cpu = channel, paddle.Tensor, paddle.CPUPlace()
        self._source_shape, self._target_shape = source.shape, target.shape
        self._dtype = paddle_dtype(source.buffer.dtype)
        self._empty = paddle._C_ops.empty  # noqa: SLF001 (paddle.empty takes three times as long)
        program = part.program(part.contiguous, channel.style)
        self._memory = {
            port.buffer.name: np.empty(port.shape, port.buffer.dtype).reshape(-1).view(BYTE)
            for port in (source, target)
        }
        # Each array's address and length in bytes.
        self._source, self._target = [(it.ctypes.data, len(it)) for it in self._memory.values()]
        self._memory[SCRATCH] = np.empty(program.scratch_bytes or 0, BYTE)
        self._actions = actions(program, self._memory, channel.carrier, traffic_bytes=0)

    def takes(self, local: Any) -> bool:
        """Tell whether this is a shard that can be copied in as it lies."""
        return (
            self._actions is not None
            and type(local) is self._tensor_class
            and local.is_dense()
            and local._is_initialized()  # noqa: SLF001
            and (tuple(local.shape), local.dtype) == (self._source_shape, self._dtype)
            and local.is_contiguous()
            and local.place.is_cpu_place()
        )

    def run(self, local: Tensor) -> Tensor:
        """Return a new tensor with the result."""
        (source, source_bytes), (target, target_bytes) = self._source, self._target
        result = self._empty(self._target_shape, self._dtype, self._cpu)
        ctypes.memmove(source, local.data_ptr(), source_bytes)
        try:
            for action in self._actions or ():
                action()
        except BaseException:
            self._channel.abandon()
            raise
        ctypes.memmove(result.data_ptr(), target, target_bytes)
        return result
