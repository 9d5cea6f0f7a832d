"""Turn a program and the numpy arrays of one run into a list of calls, to be made again.

Most of a small run's time goes on checking its arrays and making views of them. A loop brings the
same arrays each time, so the views can be kept, and a Copy is then one call of numpy.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from functools import partial

import numpy as np

from placements.reductions import REDUCTIONS
from planner.backends.interpreter import Offset, Operation, Program, Traffic
from planner.backends.numpy_arrays import ARRAYS, by_rows
from planner.backends.transport import Memory
from planner.program.instructions import Copy, Fill, Gather, Instruction, Reduce

# An action takes about 600 bytes, so those of a large plan add 4% to its traffic at most.
FEW_ACTIONS, BYTES_AN_ACTION = 256, 2**14

Action = Callable[[], object]


def actions(
    program: Program, memory: Memory, carry: Callable[[Traffic], Action], traffic: int
) -> list[Action] | None:
    """Return what does a program on this memory, or None if that is too long for its traffic.

    `carry` returns what sends a batch, or makes a collective.
    """
    if (listed := program.listed()) is None:
        return None
    pairs, offset = listed
    if len(pairs) > max(FEW_ACTIONS, traffic // BYTES_AN_ACTION):
        return None
    return [_action(*pair, memory, offset, carry) for pair in pairs]


def _action(
    instruction: Instruction,
    operation: Operation,
    memory: Memory,
    offset: Offset,
    carry: Callable[[Traffic], Action],
) -> Action:
    match instruction:
        case Copy(out, source) if out.buffer.dtype == source.buffer.dtype:
            there, here = (ARRAYS.viewer(view)(memory, offset()) for view in by_rows(instruction))
            return partial(there.__setitem__, ..., here)
        case Reduce(out, (first, second), op, 1, None):
            total, a, b = (ARRAYS.viewer(view)(memory, offset()) for view in (out, first, second))
            quiet = contextvars.Context()  # far quicker to enter than np.errstate
            quiet.run(np.seterr, all="ignore")
            return partial(quiet.run, REDUCTIONS[op].ufunc, a, b, out=total)
        case Copy():
            count = 2
        case Fill():
            count = 1
        case Gather(views):
            count = len(views)
        case Reduce(_, operands, _, _, wide):
            count = 1 + len(operands) + (wide is not None)
        case _:
            traffic = operation(memory, offset)
            assert traffic is not None
            return carry(traffic)
    offsets = [offset() for _ in range(count)]
    return lambda: operation(memory, iter(offsets).__next__)
