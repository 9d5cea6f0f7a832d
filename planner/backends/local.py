"""The local half of a rank's program, on numpy arrays. The emulator and MPI both run this."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placements import Layout
from placements.errors import brief
from placements.reductions import REDUCTIONS
from planner.backends.program import Communicate, Copy, Fill, Reduce, Round
from planner.cost.scratch import Buffer
from planner.errors import PlanError
from planner.plan import Plan

Array = NDArray[Any]

_OVERLAP_WORK: Any = 10**6  # candidates that numpy may try: the exact question is NP-complete


def check_plan(plan: object) -> Plan:
    """Return a plan whose steps are known to be valid."""
    if not isinstance(plan, Plan):
        raise PlanError(f"expected a Plan, from plan_reshard or Plan.from_json, not {brief(plan)}")
    return plan._checked


def checked_shard(layout: Layout, rank: int, array: object, what: str = "shard") -> Array:
    """Return a rank's array if it has the layout's shape and dtype. Nothing is ever cast."""
    shape = layout.local_shape(rank)
    wanted = f"{layout.dtype.name}{list(shape)}"
    if array is None:
        raise PlanError(f"rank {rank} has no {what}; it needs one of {wanted}")
    if not isinstance(array, np.ndarray | np.generic) or hasattr(array, "mask"):
        raise PlanError(
            f"rank {rank}'s {what} must be a plain numpy array of {wanted}, "
            f"not a {type(array).__name__}"
        )
    if array.shape != shape or array.dtype != layout.dtype:
        raise PlanError(f"rank {rank}'s {what} is {array.dtype}{list(array.shape)}, not {wanted}")
    return np.asarray(array)


def checked_out(layout: Layout, rank: int, array: object) -> Array:
    """Return an array for a rank's result, if each of its elements can be written on its own."""
    out = checked_shard(layout, rank, array, "out")
    if isinstance(array, np.generic) or not out.flags.writeable:
        raise PlanError(f"rank {rank}'s out is read-only; pass a writable array, or no out")
    reach = out.itemsize
    for stride, length in sorted(zip(map(abs, out.strides), out.shape)):
        if out.size and length > 1 and stride < reach:
            raise PlanError(
                f"rank {rank}'s out has strides {out.strides}, so its elements may overlap; "
                "pass an ordinary array or a slice of one"
            )
        reach += (length - 1) * stride
    return out


def check_apart(rank: int, shard: Array, out: Array) -> None:
    """Refuse an `out` that overlaps the input, which would change while it is being sent."""
    try:
        apart = not np.shares_memory(shard, out, _OVERLAP_WORK)
    except np.exceptions.TooHardError:
        apart = False
    if not apart:
        raise PlanError(
            f"rank {rank}'s out overlaps its input; pass a copy of the input, or another out"
        )


def reduce_into(
    out: Array, operands: list[Array], op: str, divisor: int, wide: Array | None
) -> None:
    """Combine operands in order. This is the Reduce instruction."""
    total = operands[0]
    work = out if wide is None else wide
    with np.errstate(all="ignore"):  # a warning turned into an error would strand the other ranks
        for operand in operands[1:]:
            total = REDUCTIONS[op].ufunc(total, operand, out=work, dtype=work.dtype)
        if divisor > 1:
            np.divide(total, divisor, out=work, dtype=work.dtype)
        if wide is not None:
            np.copyto(out, wide, casting="unsafe")


class Workspace:
    """One rank's buffers, by Buffer number. Scratch grows as the rounds ask for it."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self.buffers: list[Any] = [None] * len(Buffer)

    def attach(self, source: Array | None, target: Array | None) -> None:
        """Set the two shards."""
        self.buffers[:2] = [None if a is None else np.atleast_1d(a) for a in (source, target)]

    def reserve(self, scratch: dict[Buffer, int]) -> None:
        """Make sure that each scratch buffer has at least this many elements."""
        for buffer, elements in scratch.items():
            if self.buffers[buffer] is None or self.buffers[buffer].size < elements:
                self.buffers[buffer] = None  # free the old one first
                dtype = np.dtype(np.float32) if buffer == Buffer.WIDE else self._dtype
                self.buffers[buffer] = np.empty(elements, dtype)

    def run(self, rounds: Iterable[Round]) -> Iterator[Communicate]:
        """Do the local instructions, and yield each batch of messages for the caller to move."""
        buffers = self.buffers
        for instructions, scratch in rounds:
            self.reserve(scratch)
            for instruction in instructions:
                match instruction:
                    case Copy(out, source):
                        np.copyto(out.of(buffers), source.of(buffers))
                    case Fill(out, value):
                        out.of(buffers).fill(value)
                    case Reduce(out, operands, op, divisor, wide):
                        reduce_into(
                            out.of(buffers),
                            [operand.of(buffers) for operand in operands],
                            op,
                            divisor,
                            None if wide is None else wide.of(buffers),
                        )
                    case Communicate():
                        yield instruction
