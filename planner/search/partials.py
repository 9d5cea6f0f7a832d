"""Which factors of a state may be reduced, made Partial or scaled in one step."""

from collections.abc import Sequence

from placements.placement import OPS
from planner.search.digits import OP_CODES, REPLICATED, State
from planner.steps.inference import may_go_first

SUM, AVG, PROD = OP_CODES["sum"], OP_CODES["avg"], OP_CODES["prod"]


def reducible(state: State, headroom: bool) -> list[list[int]]:
    """Return the factors that may be reduced next, one list for each op."""
    found: dict[int, list[int]] = {}
    earlier: set[str] = set()
    for factor, held in enumerate(state):
        if held < 0:
            if all(may_go_first(OPS[-1 - held], other, headroom) for other in earlier):
                found.setdefault(held, []).append(factor)
            earlier.add(OPS[-1 - held])
    return list(found.values())


def can_become(held: int, op: int) -> bool:
    """Tell whether a factor can become Partial locally. A shard cannot be an avg unscaled."""
    return held == REPLICATED or (held > 0 and op != AVG)


def one_fill(state: State, factors: Sequence[int], ops: Sequence[int]) -> list[int]:
    """Return the first of `factors` that one step can make Partial, each with its op in `ops`."""
    run = list(factors[:1])
    for factor in factors[1:]:
        op = ops[run[0]]
        if ops[factor] != op or any(op != held < 0 for held in state[run[-1] : factor]):
            break
        run.append(factor)
    return run


def scalable(state: State) -> list[int]:
    """Return the avg factors that division makes into sums. It does not pass through a prod."""
    end = state.index(PROD) if PROD in state else len(state)
    return [factor for factor in range(end) if state[factor] == AVG]
