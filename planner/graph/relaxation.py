"""A lower bound on a Problem, and on each of its states, from the dual of its linear program.

The method is Kolmogorov's sequential tree-reweighted message passing (TRW-S; IEEE PAMI 28, 2006).
It shifts costs between nodes and pairs without changing any choice's total, so that the sum of the
parts' least costs rises. A sweep takes milliseconds, where the simplex method takes seconds.
"""

from __future__ import annotations

import numpy as np

from planner.graph.prices import Floats
from planner.graph.problem import Choice, Problem


class Relaxation:
    """No choice costs less than `bound`, nor one with node a in state i less than that plus
    `excess[a][i]`. `best` is the cheapest choice met on the way, and costs `cost`.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._order = sorted(problem.own)
        # _inbox[a][k] is the cost shifted to node a from its pair with its k-th neighbour.
        self._inbox = {
            node: np.zeros((len(problem.pairs[node]), len(own)))
            for node, own in problem.own.items()
        }
        slots = {a: {b: k for k, b in enumerate(near)} for a, near in problem.pairs.items()}
        self._links = {
            a: [
                (b, self._inbox[a][slots[a][b]], self._inbox[b][slots[b][a]], costs.copy())
                for b, costs in near.items()
            ]
            for a, near in problem.pairs.items()
        }
        self.bound, self.cost = -np.inf, np.inf
        self.best: Choice = {}
        self.excess: dict[int, Floats] = {}

    def improve(self, sweeps: int) -> None:
        """Sweep forwards and backwards so many times, and look for a better choice."""
        for _ in range(sweeps):
            self.bound = self._sweep(True)
            self._sweep(False)  # its excesses hold for the bound that it started from
        choice: Choice = {}
        for node in self._order:
            costs = self._problem.own[node]
            for other, received, _, pair in self._links[node]:
                costs = costs + (pair[:, choice[other]] if other < node else received)
            choice[node] = int(costs.argmin())
        if (cost := self._problem.cost(choice)) < self.cost:
            self.best, self.cost = choice, cost

    def _sweep(self, forwards: bool) -> float:
        bound = self._problem.fixed
        for node in self._order if forwards else reversed(self._order):
            links = self._links[node]
            ahead = [link for link in links if (link[0] > node) == forwards]
            belief = self._problem.own[node] + self._inbox[node].sum(0)
            least = belief.min()
            self.excess[node] = excess = belief - least
            bound += least
            share = excess / max(len(ahead), len(links) - len(ahead), 1)
            for _, received, sent, pair in ahead:
                np.minimum.reduce(pair + (share - received)[:, None], 0, out=sent)
        return float(bound)
