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

# A program may always have FEW_ACTIONS, and more if its traffic is large. An action takes about
# 600 bytes, so they then take at most 4% as much memory as the plan moves.
FEW_ACTIONS = 256
TRAFFIC_BYTES_PER_ACTION = 2**14

Action = Callable[[], object]


def actions(
    program: Program, memory: Memory, carry: Callable[[Traffic], Action], traffic_bytes: int
) -> list[Action] | None:
    """Return the calls that run a program on this memory, or None if they would be too many.

    Given a batch or a collective, `carry` returns the call that does it.
    """
    if (listed := program.listed()) is None:
        return None
    pairs, offset = listed
    if len(pairs) > max(FEW_ACTIONS, traffic_bytes // TRAFFIC_BYTES_PER_ACTION):
        return None
    return [_action(*pair, memory, offset, carry) for pair in pairs]


def _action(
    instruction: Instruction,
    operation: Operation,
    memory: Memory,
    offset: Offset,
    carry: Callable[[Traffic], Action],
) -> Action:
    """A plain copy, or a reduction of two operands, becomes one call of numpy on ready views.

    Any other local instruction runs as in the interpreter, with its views' offsets kept.
    """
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
            view_count = 2
        case Fill():
            view_count = 1
        case Gather(views):
            view_count = len(views)
        case Reduce(_, operands, _, _, wide):
            view_count = 1 + len(operands) + (wide is not None)
        case _:
            traffic = operation(memory, offset)
            assert traffic is not None
            return carry(traffic)
    offsets = [offset() for _ in range(view_count)]
    return lambda: operation(memory, iter(offsets).__next__)
