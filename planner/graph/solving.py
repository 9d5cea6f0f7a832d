"""Find the cheapest choice of a Problem: contract it, bound it, prune it, and solve the rest.

Chains are contracted exactly. Message passing on the dual of the linear program then gives a lower
bound, and shows which states cannot beat the best choice so far. HiGHS solves what remains, as a
linear program first. No step depends on the clock, so that all processes of a job agree.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from planner.graph import highs
from planner.graph.prices import Indices
from planner.graph.problem import Choice, Contraction, Problem
from planner.graph.relaxation import Relaxation

# Each round is some sweeps of the relaxation, then a program of at most so many variables.
ROUNDS = ((12, 2_500), (24, 8_000), (48, 25_000))
GOOD_ENOUGH = 1e-4  # the gap at which no further round is begun


def cheapest(problem: Problem, rounds: int = len(ROUNDS)) -> tuple[Choice, float]:
    """Return the best choice found, and a cost that no choice is below."""
    contraction = Contraction(problem)
    core = contraction.core
    relaxation = Relaxation(core)
    best: Choice = {}
    bound = 0.0
    for sweeps, size in ROUNDS[:rounds]:
        relaxation.improve(sweeps)
        best = min(best or relaxation.best, relaxation.best, key=core.cost)
        cost, bound = core.cost(best), max(bound, relaxation.bound)
        if cost - bound > highs.TOLERANCE * cost:
            states, least_dropped = _promising(core, relaxation, best, size)
            rest = Contraction(core.only(states))
            known = to_subset(best, states)
            found, floor = highs.solve(rest.core, {node: known[node] for node in rest.core.own})
            best = from_subset(rest.expanded(found), states)
            # The best choice of all either is among those tried, or has a state that was dropped.
            cost, bound = core.cost(best), max(bound, min(floor, relaxation.bound + least_dropped))
        if cost - bound <= GOOD_ENOUGH * cost:
            break
    return contraction.expanded(best), min(bound, cost)


def _promising(
    problem: Problem, relaxation: Relaxation, best: Choice, size: int
) -> tuple[dict[int, Indices], float]:
    """Return the states of least excess that fit a program, and the least excess of the others."""
    excess = relaxation.excess
    levels = np.unique(np.concatenate([*excess.values()]))
    # A state whose excess is more than this is in no choice that beats the best one.
    useful = levels[levels <= max(problem.cost(best) - relaxation.bound, 0)]
    ordered = {node: np.sort(own) for node, own in excess.items()}
    counts = {node: np.searchsorted(own, useful, "right") for node, own in ordered.items()}
    sizes = sum([counts[a] * counts[b] for a, b, _ in problem.edges()], np.zeros(len(useful)))
    last = max(int(np.searchsorted(sizes, size, "right")) - 1, 0)
    states = {
        node: np.union1d(np.flatnonzero(own <= levels[last]), [best[node]])
        for node, own in excess.items()
    }
    return states, float(levels[last + 1]) if last + 1 < len(levels) else np.inf


def to_subset(choice: Choice, states: Mapping[int, Indices]) -> Choice:
    """Renumber a choice for `Problem.only(states)`."""
    return {node: int(np.searchsorted(states[node], state)) for node, state in choice.items()}


def from_subset(choice: Choice, states: Mapping[int, Indices]) -> Choice:
    """Undo `to_subset`."""
    return {node: int(states[node][state]) for node, state in choice.items()}
