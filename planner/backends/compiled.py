"""A rank's program with all index work done: every view is a shape, strides and a byte offset.

The rounds of a plan mostly differ only in their offsets. So they share their operations, and a
round adds one number for each view to the memory that a prepared plan holds.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from placements.layout import region_shape
from planner.backends.local import Array, reduce_into
from planner.backends.lowering import Lowering
from planner.backends.program import Communicate, Copy, Fill, Instruction, Reduce, Reshape, View
from planner.cost.scratch import Buffer

MAX_MESSAGE_BYTES = 2**30  # longer ones are split, as MPI 3 counts are C ints
MAX_STORED_ROUNDS = 4096  # with more, each round is compiled as it runs

Sizes = tuple[int, ...]
Messages = list[tuple[int, Array]]
Move = Callable[[Messages, Messages], None]
Offsets = Callable[[], int]

_BYTE, _WIDE = np.dtype(np.uint8), np.dtype(np.float32)


def in_parts(messages: Iterable[tuple[int, Array]]) -> Messages:
    """Return flat contiguous arrays as messages of bytes that are each short enough for MPI 3."""
    return [
        (peer, data.view(_BYTE)[at : at + MAX_MESSAGE_BYTES])
        for peer, data in messages
        for at in range(0, data.nbytes, MAX_MESSAGE_BYTES)
    ]


class _Box(NamedTuple):
    """A view, but for its offset."""

    buffer: int
    shape: Sizes
    strides: Sizes
    dtype: np.dtype[Any]

    def at(self, memory: list[Any], offset: int) -> Array:
        buffer, shape, strides, dtype = self
        return np.ndarray(shape, dtype, memory[buffer], offset, strides)


class _Copy(NamedTuple):
    out: _Box
    source: _Box

    def run(self, memory: list[Any], offset: Offsets, move: Move) -> None:
        out = self.out.at(memory, offset())
        out[...] = self.source.at(memory, offset())


class _Fill(NamedTuple):
    out: _Box
    value: complex

    def run(self, memory: list[Any], offset: Offsets, move: Move) -> None:
        self.out.at(memory, offset()).fill(self.value)


class _Reduce(NamedTuple):
    boxes: tuple[_Box, ...]  # the result, the operands, and then the wide buffer if there is one
    op: str
    divisor: int
    is_wide: bool

    def run(self, memory: list[Any], offset: Offsets, move: Move) -> None:
        out, *operands = [box.at(memory, offset()) for box in self.boxes]
        wide = operands.pop() if self.is_wide else None
        reduce_into(out, operands, self.op, self.divisor, wide)


class _Communicate(NamedTuple):
    messages: tuple[tuple[bool, int, int, int], ...]  # (is a receive, peer, buffer, bytes)

    def run(self, memory: list[Any], offset: Offsets, move: Move) -> None:
        sends: Messages = []
        receives: Messages = []
        for incoming, peer, buffer, length in self.messages:
            start = offset()
            (receives if incoming else sends).append((peer, memory[buffer][start : start + length]))
        move(sends, receives)


_Operation = _Copy | _Fill | _Reduce | _Communicate


class Program:
    """One rank's part in a plan, for shards with the given strides. None means C-contiguous.

    `scratch` lists the bytes needed in each buffer, or nothing if the rounds are not stored.
    """

    def __init__(self, lowering: Lowering, source: Sizes | None, target: Sizes | None) -> None:
        self._lowering, self._strides = lowering, (source, target)
        self.scratch: dict[Buffer, int] = {}
        self._stored = lowering.plan.rounds <= MAX_STORED_ROUNDS
        self._rounds: list[tuple[_Operation, ...]] = []
        self._offsets = array("q")
        seen: dict[Any, Any] = {}
        for operations, offsets, scratch in self._compiled() if self._stored else ():
            shared = tuple([seen.setdefault(operation, operation) for operation in operations])
            self._rounds.append(seen.setdefault(shared, shared))
            self._offsets.extend(offsets)
            for buffer, size in scratch.items():
                self.scratch[buffer] = max(size, self.scratch.get(buffer, 0))

    def _compiled(self) -> Iterator[tuple[list[_Operation], list[int], dict[Buffer, int]]]:
        compiler = _Compiler(self._lowering, self._strides)
        source, target = (strides is None for strides in self._strides)
        for instructions, scratch in self._lowering.rounds(
            source_contiguous=source, target_contiguous=target
        ):
            compiler.offsets = []
            operations = [compiler.operation(instruction) for instruction in instructions]
            sizes = {b: count * compiler.dtype(b).itemsize for b, count in scratch.items()}
            yield [operation for operation in operations if operation], compiler.offsets, sizes

    def run(self, memory: list[Any], move: Move) -> None:
        """Run on buffers of bytes, listed by Buffer number. `move` sends and receives."""
        offset = iter(self._offsets).__next__
        for operations in self._rounds:
            for operation in operations:
                operation.run(memory, offset, move)
        if not self._stored:
            self._stream(memory, move)

    def _stream(self, memory: list[Any], move: Move) -> None:
        for operations, offsets, scratch in self._compiled():
            for buffer, size in scratch.items():
                if memory[buffer] is None or memory[buffer].size < size:
                    memory[buffer] = None  # free the old one first
                    memory[buffer] = np.empty(size, _BYTE)
            offset = iter(offsets).__next__
            for operation in operations:
                operation.run(memory, offset, move)


def memory_of(shard: Array) -> tuple[Array, Sizes | None]:
    """Return the bytes from a shard's lowest address to its highest, and strides for Program."""
    if shard.flags.c_contiguous:
        return shard.ravel().view(_BYTE), None
    lowest = shard[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in shard.strides)]
    span = sum((n - 1) * abs(stride) for n, stride in zip(shard.shape, shard.strides))
    return as_strided(lowest.ravel().view(_BYTE), (span + shard.itemsize,), (1,)), shard.strides


class _Compiler:
    """Turns instructions into operations, and lists their offsets in the order of use."""

    def __init__(self, lowering: Lowering, strides: tuple[Sizes | None, Sizes | None]) -> None:
        self._rank, self._dtype = lowering.rank, lowering.plan.src.dtype
        self.offsets: list[int] = []
        self._shards = []
        for region, given in zip((lowering.owned[0], lowering.owned[-1]), strides):
            shape = region_shape(region)
            steps = given or [
                math.prod(shape[dim + 1 :]) * self._dtype.itemsize for dim in range(len(shape))
            ]
            first = sum((1 - n) * stride for n, stride in zip(shape, steps) if stride < 0)
            self._shards.append((first, shape, tuple(steps)))

    def dtype(self, buffer: Buffer) -> np.dtype[Any]:
        return _WIDE if buffer == Buffer.WIDE else self._dtype

    def operation(self, instruction: Instruction) -> _Operation | None:
        match instruction:
            case Copy(out, source):
                return _Copy(*_by_rows(self._box(out), self._box(source)))
            case Fill(out, value):
                return _Fill(self._box(out), value)
            case Reduce(out, operands, op, divisor, wide):
                views = [out, *operands] + ([] if wide is None else [wide])
                return _Reduce(
                    tuple([self._box(view) for view in views]), op, divisor, wide is not None
                )
            case Communicate():
                return self._messages(instruction)

    def _messages(self, batch: Communicate) -> _Communicate | None:
        messages = []
        for incoming, views in ((True, batch.receives), (False, batch.sends)):
            # Each rank starts with the next one up, so that they do not all queue for rank 0.
            for peer, view in sorted(views, key=lambda item: (item[0] < self._rank, item[0])):
                buffer, (count,), _, dtype = self._box(view)
                start, length = self.offsets.pop(), count * dtype.itemsize
                for at in range(0, length, MAX_MESSAGE_BYTES):
                    messages.append((incoming, peer, buffer, min(MAX_MESSAGE_BYTES, length - at)))
                    self.offsets.append(start + at)
        return _Communicate(tuple(messages)) if messages else None

    def _box(self, view: View) -> _Box:
        dtype = self.dtype(view.buffer)
        scratch = (0, (2**62,), (dtype.itemsize,))
        offset, shape, strides = self._shards[view.buffer] if view.buffer < 2 else scratch
        for move in view.path:
            if isinstance(move, Reshape):
                wanted = (math.prod(shape),) if move.shape == (-1,) else move.shape
                shape, strides = wanted, _reshaped(shape, strides, wanted)
            else:
                offset += sum([(cut.start or 0) * stride for cut, stride in zip(move, strides)])
                shape = tuple([len(range(n)[cut]) for cut, n in zip(move, shape, strict=True)])
        self.offsets.append(offset)
        return _Box(int(view.buffer), shape, strides, dtype)


def _reshaped(shape: Sizes, strides: Sizes, wanted: Sizes) -> Sizes:
    """Return the strides after a reshape that needs no copy."""
    dims = _merged(shape, [strides])
    found, length, stride = [], 1, 0
    for count in reversed(wanted):
        if length == 1 and count > 1:
            length, (stride,) = dims.pop()
        assert length % count == 0, "a Reshape never copies"
        found.append(stride)
        length, stride = length // count, stride * count
    return tuple(reversed(found))


def _merged(shape: Sizes, strides: Sequence[Sizes]) -> list[tuple[int, Sizes]]:
    """Return (length, stride in each array) for the fewest dims that cover the same elements."""
    dims: list[tuple[int, Sizes]] = []
    for length, steps in zip(shape, zip(*strides)):
        if dims and dims[-1][1] == tuple([length * step for step in steps]):
            length *= dims.pop()[0]
        if length > 1:
            dims.append((length, steps))
    return dims


def _by_rows(*boxes: _Box) -> list[_Box]:
    """Treat a short contiguous row as one element, as numpy is slow to start on each row."""
    dims, size = _merged(boxes[0].shape, [box.strides for box in boxes]), boxes[0].dtype.itemsize
    if dims and dims[-1][0] * size <= 1024 and set(dims[-1][1]) == {size}:
        size *= dims.pop()[0]
    shape, element = tuple([length for length, _ in dims]), np.dtype((np.void, size))
    return [
        _Box(box.buffer, shape, tuple([steps[index] for _, steps in dims]), element)
        for index, box in enumerate(boxes)
    ]
