"""Which factors of a state may be reduced, made Partial or scaled in one step."""

from collections.abc import Sequence

from placements.reductions import OPS, due_together, may_go_first
from planner.search.even.states import OP_CODES, REPLICATED, State
from planner.steps.kinds import KINDS

SUM, AVG, PROD = OP_CODES["sum"], OP_CODES["avg"], OP_CODES["prod"]


def reducible(state: State, headroom: bool) -> list[list[int]]:
    """Return the factors that may be reduced next, one list for each op.

    An op waits for those on earlier factors, unless they commute. `headroom` says that the dtype
    has the range to sum before it averages.

    >>> reducible((SUM, PROD, SUM), True), reducible((SUM, AVG, SUM), True)
    ([[0]], [[0, 2], [1]])
    """
    found: dict[int, list[int]] = {}
    earlier: set[str] = set()
    for factor, held in enumerate(state):
        if held < 0:
            if all(may_go_first(OPS[-1 - held], other, headroom) for other in earlier):
                found.setdefault(held, []).append(factor)
            earlier.add(OPS[-1 - held])
    return list(found.values())


def may_overflow(before: State, kind: str, after: State) -> bool:
    """Tell whether a move leaves a sum or product half done, which float16 and float8 forbid."""
    if not KINDS[kind].reduces:
        return False
    ops = [OPS[-1 - held] for held in before if held < 0]
    reduced = [OPS[-1 - was] for was, now in zip(before, after) if was < 0 <= now]
    return bool(reduced) and len(reduced) < due_together(ops, reduced[0])


def can_become(held: int, op: int) -> bool:
    """Tell whether a factor can become Partial locally.

    A shard cannot become an avg. Its owner would have to scale the values up, which may overflow.
    """
    return held == REPLICATED or (held > 0 and op != AVG)


def one_fill(state: State, factors: Sequence[int], ops: Sequence[int]) -> list[int]:
    """Return the leading `factors` that one to_partial step can make Partial.

    `ops` has the op that each factor is to get. A step brings in one op, and cannot reach across a
    factor that is Partial in another.

    >>> one_fill((REPLICATED, REPLICATED, PROD, REPLICATED), [0, 1, 3], [SUM] * 4)
    [0, 1]
    """
    run = list(factors[:1])
    for factor in factors[1:]:
        op = ops[run[0]]
        if ops[factor] != op or any(op != held < 0 for held in state[run[-1] : factor]):
            break
        run.append(factor)
    return run


def scalable(state: State) -> list[int]:
    """Return the avg factors that dividing turns into sums: those ahead of the first prod."""
    end = state.index(PROD) if PROD in state else len(state)
    return [factor for factor in range(end) if state[factor] == AVG]
