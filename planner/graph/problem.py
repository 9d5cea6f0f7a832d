"""A choice of one state for each node, with costs on nodes and on pairs, and how to shrink it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from planner.graph.prices import Floats, Indices

Choice = dict[int, int]  # each node's state


@dataclass
class Problem:
    """`own[a][i]` is the cost of node a in state i, and `pairs[a][b][i, j]` that of b in j too.

    A pair is listed under both of its nodes, and counts once. No array is changed in place.
    """

    own: dict[int, Floats] = field(default_factory=dict)
    pairs: dict[int, dict[int, Floats]] = field(default_factory=dict)
    fixed: float = 0.0

    def add_node(self, node: int, costs: Floats) -> None:
        """Add a node, or more costs to one."""
        self.own[node] = self.own[node] + costs if node in self.own else costs
        self.pairs.setdefault(node, {})

    def add_pair(self, a: int, b: int, costs: Floats) -> None:
        """Add costs to a pair. A node that is paired with itself has one state on both sides."""
        if a == b:
            self.add_node(a, costs.diagonal())
            return
        total = self.pairs[a][b] + costs if b in self.pairs[a] else costs
        self.pairs[a][b], self.pairs[b][a] = total, total.T

    def edges(self) -> list[tuple[int, int, Floats]]:
        """Return each pair once."""
        return [(a, b, c) for a, near in self.pairs.items() for b, c in near.items() if a < b]

    def cost(self, choice: Choice) -> float:
        """Return the total for a choice."""
        own = sum([costs[choice[node]] for node, costs in self.own.items()])
        return float(self.fixed + own + sum([c[choice[a], choice[b]] for a, b, c in self.edges()]))

    def copy(self) -> Problem:
        """Return a problem that can be changed apart from this one."""
        return Problem(dict(self.own), {a: dict(p) for a, p in self.pairs.items()}, self.fixed)

    def only(self, states: Mapping[int, Indices]) -> Problem:
        """Return the problem with only these states, numbered afresh."""
        smaller = Problem(fixed=self.fixed)
        for node, costs in self.own.items():
            smaller.add_node(node, costs[states[node]])
        for a, b, costs in self.edges():
            smaller.add_pair(a, b, costs[states[a]][:, states[b]])
        return smaller


class Contraction:
    """A problem without its chains: the nodes that have one state, or at most two neighbours.

    In a - b - c, the best state of b follows from those of a and c. So b goes, and the pair a - c
    gets the least cost over b's states. Nothing is lost, and most of a network's ops go this way.
    """

    def __init__(self, problem: Problem) -> None:
        self.core = core = problem.copy()
        self._gone: list[tuple[int, Floats, dict[int, Floats]]] = []
        waiting = list(core.own)
        while waiting:
            node = waiting.pop()
            if node not in core.own or (len(core.pairs[node]) > 2 and len(core.own[node]) > 1):
                continue
            own, near = core.own.pop(node), core.pairs.pop(node)
            self._gone.append((node, own, near))
            for other in near:
                del core.pairs[other][node]
            waiting += near
            if len(own) == 1 or not near:
                core.fixed += float(own.min())
                for other, costs in near.items():
                    core.add_node(other, costs[0])
            elif len(near) == 1:
                ((other, costs),) = near.items()
                core.add_node(other, (costs + own[:, None]).min(0))
            else:
                (a, to_a), (b, to_b) = near.items()
                core.add_pair(a, b, _least_through(to_a + own[:, None], to_b))

    def expanded(self, choice: Choice) -> Choice:
        """Return the best choice for all nodes, given one for those of `core`."""
        choice = dict(choice)
        for node, own, near in reversed(self._gone):
            costs = sum([costs[:, choice[other]] for other, costs in near.items()], own)
            choice[node] = int(costs.argmin())
        return choice


def _least_through(first: Floats, second: Floats) -> Floats:
    """Return, for each i and j, the least over k of first[k, i] + second[k, j]."""
    second = np.ascontiguousarray(second)
    rows = max(1, (1 << 16) // second.size)  # few enough for the sums to stay in the cache
    parts: Sequence[Floats] = [
        (first.T[at : at + rows, :, None] + second).min(1) for at in range(0, first.shape[1], rows)
    ]
    return np.concatenate(parts)
