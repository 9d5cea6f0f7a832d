"""What a rank holds while each op runs, and the cheapest choice that keeps that under a limit.

While an op runs, a rank holds the graph's inputs, the outputs made so far, every value that this
op or a later one reads (in the layout that it is kept in), and this op's own operands and results.
An operand that is read as it is kept counts twice, and no op is fused, so the sum errs upwards.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from planner.errors import PlanError
from planner.graph import highs
from planner.graph.prices import Floats, Indices
from planner.graph.problem import Choice, Problem
from planner.graph.solving import cheapest, from_subset, to_subset
from planner.graph.space import Space
from planner.units import bytes_text

MAX_EXACT_VARIABLES = 30_000  # a larger problem keeps only the states that some price favoured
PRICE_ROUNDS = 8
MAX_PROGRAMS = 12


class Holding(NamedTuple):
    """Bytes that are held from op `start` up to op `stop`, by the state of a node."""

    node: int
    nbytes: Floats
    start: int
    stop: int


class Memory:
    """The holdings of a Space."""

    def __init__(self, space: Space) -> None:
        graph = space.graph
        self.moments = end = len(graph.ops)
        self.holdings: list[Holding] = []
        for at, op in enumerate(graph.ops):
            node, candidates = space.op_nodes[at], space.candidates[at]
            if op.pin is None:
                start, stop = at, at + 1
            elif op.results:  # an input
                start, stop = 0, end
            else:  # an output
                start, stop = at, end
            self.holdings.append(Holding(node, candidates.working_bytes, start, stop))
            for slot, value in enumerate(op.results):
                if not (readers := space.readers[value.index]):
                    continue
                tensor = space.tensors[value.index]
                start, stop = readers[0][0] if op.pin else at + 1, readers[-1][0] + 1
                for loop in graph.loops:
                    if at < loop.start < stop <= loop.stop:  # last read in the loop
                        stop = loop.stop
                    if (at in loop and stop > loop.stop) or (at < loop.start and start in loop):
                        start = loop.start  # filled by the loop, or first read in it
                kept = space.kept_nodes.get(value.index)
                sizes = tensor.shard_bytes
                if kept is None:  # it stays in the Cut that the op's strategy makes it in
                    sizes = sizes[candidates.writes[slot]]
                if op.pin is not None:  # kept as it came, an input needs no copy
                    sizes = sizes.copy()
                    sizes[0 if kept is None else tensor.number[op.pin]] = 0
                self.holdings.append(Holding(node if kept is None else kept, sizes, start, stop))

    def held(self, choice: Choice) -> Floats:
        """Return the bytes on a rank while each op runs."""
        changes = np.zeros(self.moments + 1)
        for node, nbytes, start, stop in self.holdings:
            changes[start] += nbytes[choice[node]]
            changes[stop] -= nbytes[choice[node]]
        return changes.cumsum()

    def at(self, moment: int) -> dict[int, Floats]:
        """Return what each node holds while one op runs."""
        found: dict[int, Floats] = {}
        for node, nbytes, start, stop in self.holdings:
            if start <= moment < stop:
                found[node] = found.get(node, 0) + nbytes
        return found

    def smallest(self, problem: Problem) -> dict[int, Indices]:
        """Return each node's smallest states. Any choice of them has the least peak there is."""
        sizes = {node: np.zeros(len(own)) for node, own in problem.own.items()}
        for holding in self.holdings:
            sizes[holding.node] = sizes[holding.node] + holding.nbytes
        return {node: np.flatnonzero(own == own.min()) for node, own in sizes.items()}

    def least(self, problem: Problem) -> Floats:
        """Return the fewest bytes that a rank can hold while each op runs."""
        return self.held({node: int(own[0]) for node, own in self.smallest(problem).items()})


def cheapest_within(space: Space, memory: Memory, limit: int) -> tuple[Choice, float]:
    """Return the best choice found whose peak is at most `limit`, and a lower bound."""
    problem = space.problem
    smallest = memory.smallest(problem)
    least = memory.least(problem)
    if (peak := int(least.max())) > limit:
        op = space.graph.ops[int(least.argmax())]
        raise PlanError(
            f"no layouts fit in max_memory={limit} ({bytes_text(limit)}); the least that can be "
            f"met is {peak} ({bytes_text(peak)}), with the peak at op {least.argmax()}, {op.name}"
        )
    large, bound = cheapest(problem)
    if memory.held(large).max() <= limit:
        return large, bound
    best = from_subset(cheapest(problem.only(smallest), 1)[0], smallest)
    tried = [large, best]
    moments: list[int] = []

    # Put a price on the bytes held at the fullest moments: the one at which the best choice that
    # fits and the last that did not cost the same. What is cheapest then replaces one of the two.
    for _ in range(PRICE_ROUNDS):
        over = memory.held(large)
        moments = sorted({*moments, int(over.argmax())})
        saved = (over - memory.held(best))[moments].sum()
        price = (problem.cost(best) - problem.cost(large)) / max(saved, 1)
        if price <= 0:
            break
        priced = problem.copy()
        for moment in moments:
            for node, nbytes in memory.at(moment).items():
                priced.add_node(node, nbytes * price)
        found, floor = cheapest(priced, 1)
        bound = max(bound, floor - price * limit * len(moments))
        if found in tried:
            break
        tried.append(found)
        if memory.held(found).max() > limit:
            large = found
        else:
            best = min(best, found, key=problem.cost)

    # Then mix them, or try everything, in a program with a row for each moment found too full.
    is_exact = highs.variables(problem) <= MAX_EXACT_VARIABLES
    states = {
        node: np.arange(len(own)) if is_exact else np.unique([one[node] for one in tried])
        for node, own in problem.own.items()
    }
    mixed = problem.only(states)
    for _ in range(MAX_PROGRAMS):
        rows = [
            {node: nbytes[states[node]] / (limit + 0.5) for node, nbytes in memory.at(at).items()}
            for at in moments
        ]
        found, floor = highs.solve(mixed, to_subset(best, states), rows)
        found = from_subset(found, states)
        if is_exact:  # otherwise the floor holds only for the states that were kept
            bound = max(bound, floor)
        held = memory.held(found)
        if held.max() <= limit:
            return found, bound
        fullest = [int(at) for at in np.argsort(-held, kind="stable")[:20] if held[at] > limit]
        moments = sorted({*moments, *fullest})
    return best, bound
