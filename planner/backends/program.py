"""The small program that one rank runs: local copies, reductions, and batches of messages."""

from __future__ import annotations

from typing import Any, NamedTuple

from planner.cost.scratch import Buffer


class Reshape(NamedTuple):
    """A reshape that never copies: it splits dims, or the array is contiguous."""

    shape: tuple[int, ...]


class View(NamedTuple):
    """Part of a buffer, reached by slicing and reshaping in turn. It suits numpy and torch."""

    buffer: Buffer
    path: tuple[Reshape | tuple[slice, ...], ...]

    def of(self, buffers: Any) -> Any:
        """Return the array that this names, given the buffers by number."""
        array = buffers[self.buffer]
        for move in self.path:
            array = array.reshape(move.shape) if isinstance(move, Reshape) else array[move]
        return array


class Copy(NamedTuple):
    """out = source."""

    out: View
    source: View


class Fill(NamedTuple):
    """out = value."""

    out: View
    value: complex


class Reduce(NamedTuple):
    """out = op(op(operands[0], operands[1]), ...) / divisor.

    `out` may be one of the first two operands. With `wide`, the work is done there, in float32.
    """

    out: View
    operands: tuple[View, ...]
    op: str
    divisor: int
    wide: View | None


class Communicate(NamedTuple):
    """Start all of these messages, as (peer rank, flat contiguous view), and wait for them all.

    There is at most one each way for a peer, and the peer has its half in the same place.
    """

    step: int
    sends: tuple[tuple[int, View], ...]
    receives: tuple[tuple[int, View], ...]


Instruction = Copy | Fill | Reduce | Communicate


class Round(NamedTuple):
    """One pass through the plan, and the elements that it needs in each scratch buffer.

    Every rank has the same number of rounds, and the same number of Communicates in each.
    """

    instructions: tuple[Instruction, ...]
    scratch: dict[Buffer, int]
